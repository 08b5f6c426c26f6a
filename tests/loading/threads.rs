//! Loads share their decoding threads. Each new thread would keep memory in another of glibc's arenas.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use pinframe::{DataLoader, DataLoaderOptions, Dataset, Decoder, LoadOptions, Loader};

use crate::files::{parquet, parts, table};
use crate::memory::alone;
use crate::support::oracle::assert_same_batch;
use crate::support::rig::standard;
use crate::{assert_same_rows, with_device};

type ThreadIds = Arc<Mutex<HashSet<ThreadId>>>;

/// A file in memory, which notes each thread that reads it.
struct Watched(Vec<u8>, ThreadIds);

impl AsRef<[u8]> for Watched {
    fn as_ref(&self) -> &[u8] {
        self.1.lock().unwrap().insert(thread::current().id());
        &self.0
    }
}

/// Passes a file to `work` many times, and counts the other threads that have read it once it was open.
fn threads_that_read(file: &[u8], rounds: usize, work: impl Fn(Dataset)) -> usize {
    let mut all = HashSet::new();
    for _ in 0..rounds {
        let readers = ThreadIds::default();
        let dataset = Loader::bytes(Watched(file.to_vec(), readers.clone())).open().unwrap();
        readers.lock().unwrap().clear();
        work(dataset);
        all.extend(readers.lock().unwrap().drain());
    }
    all.remove(&thread::current().id());
    all.len()
}

#[test]
fn loads_decode_on_their_devices_threads() {
    let source = table(2000).project(&[0, 1]).unwrap();
    let file = parquet(&parts(&source, 250));
    with_device(standard().threads(2), |device, _| {
        let threads = threads_that_read(&file, 10, |dataset| {
            let loaded = device.load(dataset, &LoadOptions::new().decoder(Decoder::Host)).unwrap();
            assert_same_batch(&device.download(&loaded).unwrap(), &source);
        });
        assert!((1..=2).contains(&threads), "{threads}");
    });
}

#[test]
fn a_training_loader_samples_rows_on_its_devices_threads() {
    let file = parquet(&parts(&table(2000), 250));
    with_device(standard().threads(2), |device, _| {
        let rounds = 10;
        let threads = threads_that_read(&file, rounds, |dataset| {
            DataLoader::new(device, dataset, &DataLoaderOptions::new(100)).unwrap();
        });
        // Each loader may also open the file again on one new thread, which decodes nothing.
        assert!((1..=rounds + 2).contains(&threads), "{threads}");
    });
}

#[test]
fn reads_without_a_device_share_a_thread_for_each_core() {
    alone(|| {
        let source = table(2000);
        let file = parquet(&parts(&source, 250));
        let cores = thread::available_parallelism().unwrap().get();
        let threads = threads_that_read(&file, cores + 1, |dataset| {
            assert_same_rows(dataset.read().map(Result::unwrap), &source);
        });
        assert!((1..=cores).contains(&threads), "{threads}");
    });
}
