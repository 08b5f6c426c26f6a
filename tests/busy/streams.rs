//! The `Stream` adapters: order, errors and how far they read ahead.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::Duration;

use arrow_array::{RecordBatch, RecordBatchIterator};
use arrow_schema::DataType;
use futures::channel::mpsc;
use futures::executor::block_on;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use pinframe::{Error, LoadOptions, Loader};

use crate::support::oracle::{assert_same_batch, assert_same_batches};
use crate::support::rig::standard;
use crate::support::routes::{Copies, Route};
use crate::support::samples::{batch_of, integers};
use crate::support::watch::{await_rest, eventually, on_device, used};
use crate::support::{KIB, MIB};

/// Small and empty batches follow large ones, and so finish before them.
fn batches(count: usize) -> Vec<RecordBatch> {
    let sizes = [3 * MIB, KIB, 0, 200 * KIB];
    (0..count).map(|index| batch_of([integers(index as u64, sizes[index % 4])])).collect()
}

#[test]
fn batches_come_back_in_order_and_the_polling_thread_never_meets_the_driver() {
    on_device(standard(), |device, strict| {
        let sources = batches(20);
        let chain = || {
            let uploads = device.upload_stream_async(stream::iter(sources.clone()));
            device.download_stream_async(uploads).try_collect::<Vec<_>>()
        };
        strict.reset_counts();
        assert_same_batches(&block_on(chain()).unwrap(), &sources);
        assert_eq!((strict.own_calls(), strict.waits()), (0, 0));

        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        assert_same_batches(&runtime.block_on(runtime.spawn(chain())).unwrap().unwrap(), &sources);
    });
}

#[test]
fn an_error_of_the_source_follows_the_batches_before_it_and_ends_the_stream() {
    on_device(standard(), |device, _| {
        let sources = batches(8);
        let mut items: Vec<_> = sources.iter().cloned().map(Ok).collect();
        items[5] = Err(io::Error::other("the client hung up"));
        let uploads = device.upload_stream_async(stream::iter(items));
        let mut results: Vec<_> = block_on(device.download_stream_async(uploads).collect());
        let error = results.pop().unwrap().unwrap_err();
        assert!(error.to_string().contains("the client hung up"), "{error}");
        let before: Vec<_> = results.into_iter().map(Result::unwrap).collect();
        assert_same_batches(&before, &sources[..5]);
    });
}

#[test]
fn a_failed_transfer_does_the_same() {
    on_device(standard().device_budget(2 * MIB), |device, _| {
        let at_rest = used(device);
        let mut uploads = device.upload_stream_async(stream::iter(batches(8).split_off(1)));
        let results: Vec<_> = block_on(uploads.by_ref().collect());
        assert!(
            matches!(results[..], [Ok(_), Ok(_), Ok(_), Err(Error::OutOfMemory { .. })]),
            "{results:?}"
        );
        drop(results);
        await_rest(device, at_rest);
    });
}

#[test]
fn it_reads_ahead_as_far_as_it_is_told_and_no_further() {
    on_device(standard(), |device, strict| {
        for (setting, limit) in [(Some(1), 1), (Some(3), 3), (None, 8)] {
            let read = AtomicUsize::new(0);
            let source = stream::iter(batches(12)).inspect(|_| {
                read.fetch_add(1, Ordering::Relaxed);
            });
            let mut uploads = device.upload_stream_async(source);
            if let Some(setting) = setting {
                uploads = uploads.in_flight(setting);
            }
            let held = strict.hold_copies();
            assert!(uploads.next().now_or_never().is_none());
            assert_eq!(read.load(Ordering::Relaxed), limit);
            drop(held);
            for handed_out in 1..=12 {
                block_on(uploads.next()).unwrap().unwrap();
                assert!(read.load(Ordering::Relaxed) <= handed_out + limit);
            }
            assert!(block_on(uploads.next()).is_none());
        }
    });
}

#[test]
fn small_batches_travel_together() {
    on_device(standard(), |device, _| {
        let sources: Vec<_> = (0..64).map(|seed| batch_of([integers(seed, KIB)])).collect();
        // Each window holds its whole source, so the groups do not depend on timing.
        let uploads = device.upload_stream_async(stream::iter(&sources)).in_flight(256);
        let resident: Vec<_> = block_on(uploads.try_collect()).unwrap();
        let downloads = device.download_stream_async(stream::iter(&resident)).in_flight(256);
        assert_same_batches(&block_on(downloads.try_collect::<Vec<_>>()).unwrap(), &sources);
        let statistics = device.statistics();
        assert_eq!((statistics.uploads.transfers, statistics.downloads.transfers), (2, 2));
    });
}

#[test]
fn it_merges_as_a_blocking_stream_does() {
    on_device(standard(), |device, _| {
        let sources = batches(23);
        for (bytes, in_flight) in [(MIB, 1), (MIB, 8), (4 * MIB, 2), (usize::MAX, 8)] {
            let blocking = device.upload_stream(&sources).merge_up_to(bytes);
            let expected: Vec<_> = device.download_stream(blocking).map(Result::unwrap).collect();
            assert!(expected.len() < sources.len());
            let uploads = device.upload_stream_async(stream::iter(&sources));
            let merged = uploads.in_flight(in_flight).merge_up_to(bytes);
            let found: Vec<_> =
                block_on(device.download_stream_async(merged).try_collect()).unwrap();
            assert_same_batches(&found, &expected);
        }
    });
}

#[test]
fn it_can_be_shared_between_threads() {
    fn is_send_and_sync(_: &(impl Send + Sync)) {}
    on_device(standard(), |device, _| {
        let mut uploads = device.upload_stream_async(stream::iter(batches(1)));
        is_send_and_sync(&uploads);
        let uploaded = thread::scope(|scope| scope.spawn(|| block_on(uploads.next())).join());
        assert_eq!(uploaded.unwrap().unwrap().unwrap().num_rows(), 3 * MIB / 8);
    });
}

#[test]
fn a_source_that_waits_for_each_result_gets_it() {
    on_device(standard(), |device, _| {
        let (sender, source) = mpsc::unbounded::<RecordBatch>();
        let mut results = device.download_stream_async(device.upload_stream_async(source));
        for batch in batches(4) {
            assert!(results.next().now_or_never().is_none());
            sender.unbounded_send(batch.clone()).unwrap();
            assert_same_batch(&block_on(results.next()).unwrap().unwrap(), &batch);
        }
        drop(sender);
        assert!(block_on(results.next()).is_none());
    });
}

/// A waker may block, panic or drop the device, and none of those may happen to the link's thread.
#[test]
fn no_waker_runs_on_a_senders_thread() {
    #[derive(Default)]
    struct WakingThreads(Mutex<Vec<String>>);
    impl Wake for WakingThreads {
        fn wake(self: Arc<Self>) {
            self.0.lock().unwrap().push(thread::current().name().unwrap().to_owned());
        }
    }
    on_device(standard(), |device, strict| {
        let threads = Arc::new(WakingThreads::default());
        let waker = Waker::from(threads.clone());
        let wakes = || threads.0.lock().unwrap().len();
        let held = strict.hold_copies();
        let mut uploads = device.upload_stream_async(stream::iter(batches(1)));
        let mut poll = || uploads.poll_next_unpin(&mut Context::from_waker(&waker));
        assert!(poll().is_pending());
        Route::StagedUpload.await_queued(device, 3 * MIB);
        // The step that started the upload gets time to end, so that the next poll waits for the landing.
        thread::sleep(Duration::from_millis(100));
        let before = wakes();
        assert!(poll().is_pending());
        drop(held);
        eventually("the landing wakes the task", || wakes() > before);
        assert!(threads.0.lock().unwrap().iter().all(|name| name == "pinframe-call"));
    });
}

#[test]
fn a_landed_batch_does_not_wait_for_the_memory_of_the_next() {
    on_device(standard().device_budget(4 * MIB), |device, strict| {
        let column = device.upload(&integers(1, MIB)).unwrap();
        let (sender, source) = mpsc::unbounded();
        let mut uploads = device.upload_stream_async(source);
        let held = strict.hold_copies();
        sender.unbounded_send(batch_of([integers(2, MIB)])).unwrap();
        assert!(uploads.next().now_or_never().is_none());
        Route::StagedUpload.await_queued(device, MIB);
        drop(held);
        eventually("the first batch lands", || device.statistics().uploads.in_flight == 0);

        // The second batch needs the memory that this kernel keeps.
        let held = strict.hold_copies();
        drop((device.cast_lossy(&column, &DataType::Float64).unwrap(), column));
        sender.unbounded_send(batch_of([integers(3, 2 * MIB)])).unwrap();
        let first = block_on(uploads.next()).unwrap().unwrap();
        drop(held);
        let second = block_on(uploads.next()).unwrap().unwrap();
        assert_eq!([first.num_rows(), second.num_rows()], [MIB / 8, 2 * MIB / 8]);
    });
}

#[test]
fn nor_does_a_landed_batch_of_the_loader() {
    on_device(standard().device_budget(4 * MIB), |device, strict| {
        let column = device.upload(&integers(1, MIB)).unwrap();
        let sources: Vec<_> = (0..4).map(|seed| batch_of([integers(seed, MIB)])).collect();
        let reader =
            RecordBatchIterator::new(sources.clone().into_iter().map(Ok), sources[0].schema());
        let options = LoadOptions::new().prefetch(2).batch_bytes(MIB);
        let mut loaded =
            device.load_batches(Loader::reader(reader).open().unwrap(), &options).unwrap();
        let now = || device.statistics();
        eventually("two batches land", || {
            now().device.used == 3 * MIB && now().uploads.in_flight == 0
        });

        // The third batch needs the memory that this kernel keeps.
        let held = strict.hold_copies();
        drop((device.cast_lossy(&column, &DataType::Float64).unwrap(), column));
        let first = loaded.next().unwrap().unwrap();
        eventually("the reader starts the third batch", || now().uploads.in_flight == 1);
        let second = loaded.next().unwrap().unwrap();
        drop(held);
        assert_same_batch(&device.download(&first).unwrap(), &sources[0]);
        assert_same_batch(&device.download(&second).unwrap(), &sources[1]);
    });
}

#[test]
fn dropping_it_cancels_what_it_read_ahead() {
    on_device(standard(), |device, strict| {
        let (at_rest, batch) = (used(device), batch_of([integers(1, 8 * MIB)]));
        let held = strict.hold_copies();
        let mut uploads = device.upload_stream_async(stream::repeat(batch)).in_flight(3);
        assert!(uploads.next().now_or_never().is_none());
        Route::StagedUpload.await_queued(device, 24 * MIB);
        drop((uploads, held));
        await_rest(device, at_rest);
        Route::StagedUpload.await_cancellations(device, 3);
        assert_eq!(device.statistics().uploads.transfers, 0);
    });
}

#[test]
fn so_does_dropping_a_blocking_stream() {
    on_device(standard(), |device, strict| {
        let (at_rest, batch) = (used(device), batch_of([integers(1, 32 * MIB)]));
        let (mut held, copies) = (None, Copies::record(strict, Route::StagedUpload));
        // The link stalls when the second batch is read, by which time the first has landed.
        let source = (0..2).map(|index| {
            if index == 1 {
                eventually("the first batch lands", || device.statistics().uploads.in_flight == 0);
                held = Some(strict.hold_copies());
            }
            batch.clone()
        });
        let mut uploads = device.upload_stream(source);
        uploads.next().unwrap().unwrap();
        drop(uploads);
        drop(held);
        await_rest(device, at_rest);
        let copied: usize = copies.lens().iter().sum();
        assert!(copied < 48 * MIB, "{copied} bytes were copied");
    });
}
