//! Loads share their decoding threads. Each new thread would keep memory in another of glibc's arenas.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use pinframe::testing::Strict;
use pinframe::{DataLoader, DataLoaderOptions, Dataset, Decoder, Device, LoadOptions, Loader};

use crate::files::{parquet, parts, table};
use crate::heap::alone;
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

/// Passes a file to `work` many times. For each time, it returns the other threads that read the file once it was open.
fn readers_of(file: &[u8], rounds: usize, work: impl Fn(Dataset)) -> Vec<HashSet<ThreadId>> {
    let round = |_| {
        let readers = ThreadIds::default();
        let dataset = Loader::bytes(Watched(file.to_vec(), readers.clone())).open().unwrap();
        readers.lock().unwrap().clear();
        work(dataset);
        readers.lock().unwrap().drain().filter(|&id| id != thread::current().id()).collect()
    };
    (0..rounds).map(round).collect()
}

fn union(rounds: Vec<HashSet<ThreadId>>) -> HashSet<ThreadId> {
    rounds.into_iter().flatten().collect()
}

// These tests run alone, since threads that other tests hold up for long would be replaced.

#[test]
fn loads_and_training_loaders_decode_on_their_devices_threads() {
    let source = table(2000);
    let numbers = source.project(&[0, 1]).unwrap();
    let test = |device: &Device, _: &Strict| {
        let decoders = union(readers_of(&parquet(&parts(&numbers, 250)), 10, |dataset| {
            let loaded = device.load(dataset, &LoadOptions::new().decoder(Decoder::Host)).unwrap();
            assert_same_batch(&device.download(&loaded).unwrap(), &numbers);
        }));
        assert_eq!(decoders.len(), 1);

        // A training loader reads some rows of text to learn their size.
        let samplers = readers_of(&parquet(&parts(&source, 250)), 3, |dataset| {
            DataLoader::new(device, dataset, &DataLoaderOptions::new(100)).unwrap();
        });
        assert!(samplers.iter().all(|threads| threads.is_superset(&decoders)));
    };
    alone(|| with_device(standard().threads(1), test));
}

#[test]
fn reads_without_a_device_share_a_thread_for_each_core() {
    alone(|| {
        let source = table(2000);
        let cores = thread::available_parallelism().unwrap().get();
        let decoders = union(readers_of(&parquet(&parts(&source, 250)), cores + 1, |dataset| {
            assert_same_rows(dataset.read().map(Result::unwrap), &source);
        }));
        assert!((1..=cores).contains(&decoders.len()), "{decoders:?}");
    });
}
