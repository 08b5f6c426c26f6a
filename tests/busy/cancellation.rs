//! Dropping a future, its source or its device while the transfer is on the link.

use std::mem;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use arrow_array::Int64Array;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_buffer::Buffer;
use arrow_schema::DataType;
use pinframe::testing::{Call, Strict};
use pinframe::{Device, DeviceColumn, Error, ErrorKind, MemoryKind, Result};

use crate::support::oracle::assert_same_array;
use crate::support::rig::{miniature, standard};
use crate::support::routes::{Copies, Route, on_each_route};
use crate::support::samples::{integers, round_trip};
use crate::support::watch::{
    WATCHDOG, await_rest, await_waiters, eventually, on_device, owning_device, used, within,
};
use crate::support::{KIB, MIB, PATIENTLY};

/// Memory that is overwritten when it is released, as its next tenant would.
struct Tracked {
    values: Vec<i64>,
    releases: Arc<AtomicUsize>,
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.values.fill(-1);
        std::hint::black_box(&self.values);
        self.releases.fetch_add(1, Ordering::SeqCst);
    }
}

/// A copy of `integers(1, bytes)`, and how often its memory has been released.
fn tracked(bytes: usize) -> (Int64Array, impl Fn() -> usize) {
    let releases = Arc::new(AtomicUsize::new(0));
    let mut values = integers(1, bytes).as_primitive::<Int64Type>().values().to_vec();
    let start = NonNull::new(values.as_mut_ptr().cast()).unwrap();
    let owner = Arc::new(Tracked { values, releases: releases.clone() });
    // SAFETY: the owner keeps these bytes, and changes them only when it is dropped.
    let buffer = unsafe { Buffer::from_custom_allocation(start, bytes, owner) };
    (Int64Array::new(buffer.into(), None), move || releases.load(Ordering::SeqCst))
}

#[test]
fn a_dropped_future_keeps_its_memory_until_its_copies_end_and_the_next_transfer_is_intact() {
    const BYTES: usize = 256 * MIB;
    let routes = [Route::StagedUpload, Route::DirectDownload];
    on_each_route(&routes, standard(), |route, device, strict| {
        let second = route.load(device, 2, 16 * MIB);
        let at_rest = used(device);
        let first = route.load(device, 1, BYTES);
        if !route.is_upload() {
            device.reserve(MemoryKind::Pinned, BYTES).unwrap();
        }
        let (copies, held) = (Copies::record(strict, route), strict.hold_copies());
        let mut dropped = first.send(device);
        route.await_queued(device, BYTES);
        copies.await_first();
        assert!(dropped.is_pending());
        drop((dropped, first));

        let kept = second.send(device);
        eventually("the second transfer has its memory beside the first's", || {
            let (on_device, on_host) = used(device);
            let target =
                if route.is_upload() { on_device - at_rest.0 } else { on_host - at_rest.1 };
            on_device >= at_rest.0 + BYTES && target == BYTES + 16 * MIB
        });
        drop(held);
        second.assert_arrives(device, kept);
        await_rest(device, at_rest);
    });
}

#[test]
fn pieces_that_were_not_sent_are_never_copied() {
    const BYTES: usize = 256 * KIB;
    on_each_route(&Route::ALL, miniature(), |route, device, strict| {
        let load = route.load(device, 1, BYTES);
        let (at_rest, before) = (used(device), route.traffic(device));
        let (copies, held) = (Copies::record(strict, route), strict.hold_copies());
        let trip = load.send(device);
        route.await_queued(device, BYTES);
        copies.await_first();
        drop((trip, held));
        await_rest(device, at_rest);

        let copied: usize = copies.lens().iter().sum();
        assert!(copied < BYTES / 16, "{copied} bytes were copied");
        route.await_cancellations(device, 1);
        assert_eq!(route.traffic(device).transfers, before.transfers);
        load.assert_arrives(device, load.send(device));
    });
}

#[test]
fn a_source_that_is_dropped_at_once_is_released_once_and_after_it_was_read() {
    on_device(standard(), |device, strict| {
        let (source, releases) = tracked(16 * MIB);
        let held = strict.hold_copies();
        let upload = device.upload_async(&source);
        drop(source);
        Route::StagedUpload.await_queued(device, 16 * MIB);
        assert_eq!(releases(), 0);
        drop(held);
        let resident = upload.wait().unwrap();
        eventually("the source is released", || releases() > 0);
        assert_same_array(&device.download(&resident).unwrap(), &integers(1, 16 * MIB));
        assert_eq!(releases(), 1);
    });
}

#[test]
fn a_cancelled_upload_releases_its_source() {
    on_device(standard(), |device, strict| {
        for bytes in [KIB, 16 * MIB] {
            let ((source, releases), at_rest) = (tracked(bytes), used(device));
            let (copies, held) =
                (Copies::record(strict, Route::StagedUpload), strict.hold_copies());
            let upload = device.upload_async(&source);
            copies.await_first();
            drop((source, upload, held));
            await_rest(device, at_rest);
            eventually("the source is released", || releases() == 1);
        }
    });
}

#[test]
fn a_column_that_is_dropped_while_it_is_downloaded_is_not_reused_meanwhile() {
    on_device(standard(), |device, strict| {
        let (first, second) = (integers(1, 4 * MIB), integers(2, 4 * MIB));
        let resident = device.upload(&first).unwrap();
        let held = strict.hold_copies();
        let download = device.download_async(&resident);
        drop(resident);
        let upload = device.upload_async(&second);
        Route::StagedUpload.await_queued(device, 4 * MIB);
        assert_eq!(used(device).0, 8 * MIB);
        drop(held);
        assert_same_array(&download.wait().unwrap(), &first);
        assert_same_array(&device.download(&upload.wait().unwrap()).unwrap(), &second);
    });
}

/// Its result leaks, so only the rules are checked.
#[test]
fn a_forgotten_future_runs_to_its_end_and_hangs_nothing() {
    within(WATCHDOG, || {
        let (strict, (source, releases)) = (Strict::new(), tracked(8 * MIB));
        let device = standard().strict(&strict).build().unwrap();
        let held = strict.hold_copies();
        mem::forget(device.upload_async(&source));
        drop(source);
        Route::StagedUpload.await_queued(&device, 8 * MIB);
        drop(held);
        eventually("the source is released", || releases() == 1);
        round_trip(&device, &strict, &integers(2, 8 * MIB));
        drop(device);
        assert_eq!(strict.violations(), Vec::<String>::new());
    });
}

#[test]
fn futures_outlive_their_device() {
    owning_device(standard(), Strict::new(), |device, strict| {
        let source = integers(1, 8 * MIB);
        let resident = device.upload(&source).unwrap();
        let held = strict.hold_copies();
        let (upload, download) = (device.upload_async(&source), device.download_async(&resident));
        drop((device, resident, held));
        assert_eq!(upload.wait().unwrap().len(), source.len());
        assert_same_array(&download.wait().unwrap(), &source);
    });
}

#[test]
fn dropping_the_future_that_outlived_its_device_does_not_block() {
    for has_finished in [false, true] {
        owning_device(standard(), Strict::new(), move |device, strict| {
            let mut held = Some(strict.hold_copies());
            let upload = device.upload_async(&integers(1, 8 * MIB));
            Route::StagedUpload.await_queued(&device, 8 * MIB);
            drop(device);
            if has_finished {
                held = None;
                eventually("the upload finishes", || upload.is_finished());
            }
            strict.reset_counts();
            drop(upload);
            assert_eq!((strict.own_calls(), strict.waits()), (0, 0));
            drop(held);
        });
    }
}

#[test]
fn cancelling_ends_a_wait_for_the_kernel_that_writes_an_input() {
    let calls: [fn(&Device, &DeviceColumn) -> Result<()>; 3] = [
        |device, column| device.wait_for(column),
        |device, column| device.download(column).map(drop),
        |device, column| device.cast(column, &DataType::Int64).map(drop),
    ];
    for call in calls {
        on_device(standard(), move |device, strict| {
            let column = device.upload(&integers(1, 8 * KIB)).unwrap();
            let (at_rest, held) = (used(device), strict.hold_copies());
            let unfinished = device.cast_lossy(&column, &DataType::Float64).unwrap();
            let (report, news) = mpsc::channel();
            let job = device.spawn(move |device| {
                report.send(Ok(())).unwrap();
                report.send(call(device, &unfinished)).unwrap();
                Ok(())
            });
            news.recv().unwrap().unwrap();
            strict.reset_counts();
            eventually("it asks about the kernel", || strict.count(Call::QueryEvent) > 2);
            drop(job);
            let outcome = news.recv_timeout(WATCHDOG / 3).expect("the wait ends");
            assert!(matches!(outcome, Err(Error::Cancelled { .. })), "{outcome:?}");
            drop(held);
            await_rest(device, at_rest);
        });
    }
}

#[test]
fn a_spawned_job_is_cancelled_as_one() {
    on_device(standard(), |device, strict| {
        let (at_rest, held) = (used(device), strict.hold_copies());
        let (report, outcomes) = mpsc::channel();
        let job = device.spawn(move |device| {
            for bytes in [16 * MIB, KIB] {
                report.send(device.upload(&integers(1, bytes)).map(drop)).unwrap();
            }
            Ok(())
        });
        Route::StagedUpload.await_queued(device, 16 * MIB);
        drop((job, held));
        for _ in 0..2 {
            let error = outcomes.recv().unwrap().unwrap_err();
            assert!(matches!(error, Error::Cancelled { .. }), "{error:?}");
            assert_eq!(error.kind(), ErrorKind::Cancelled);
        }
        await_rest(device, at_rest);
    });
}

#[test]
fn a_future_that_a_spawned_job_starts_is_cancelled_with_it() {
    on_device(standard().device_budget(MIB), |device, _| {
        let _all = device.allocate::<u8>(MIB).unwrap();
        let (report, outcome) = mpsc::channel();
        let job = device.when_short(PATIENTLY).spawn(move |device| {
            report.send(device.upload_async(&integers(1, KIB)).wait().map(drop)).unwrap();
            Ok(())
        });
        await_waiters(device, 1);
        drop(job);
        assert!(matches!(outcome.recv().unwrap(), Err(Error::Cancelled { .. })));
    });
}
