//! The counters and gauges that a service watches.

use pinframe::testing::{Call, Fault};

use crate::support::rig::standard;
use crate::support::routes::{Route, on_each_route};
use crate::support::samples::integers;
use crate::support::watch::{await_rest, eventually, on_device, used};
use crate::support::{KIB, MIB};

#[test]
fn the_gauges_show_what_is_under_way() {
    on_each_route(&Route::ALL, standard(), |route, device, strict| {
        let load = route.load(device, 1, 2 * MIB);
        let (at_rest, before) = (used(device), route.traffic(device));
        let held = strict.hold_copies();
        let trips = [(); 3].map(|()| load.send(device));
        route.await_queued(device, 6 * MIB);
        let traffic = route.traffic(device);
        assert_eq!((traffic.in_flight, traffic.queued_bytes), (3, 6 << 20));
        assert_eq!(traffic.transfers, before.transfers);
        drop(held);
        trips.into_iter().for_each(|trip| load.assert_arrives(device, trip));
        await_rest(device, at_rest);

        let after = route.traffic(device);
        let moved =
            (after.direct_bytes - before.direct_bytes, after.staged_bytes - before.staged_bytes);
        let is_direct = matches!(route, Route::DirectUpload | Route::DirectDownload);
        assert_eq!(moved, if is_direct { (6 << 20, 0) } else { (0, 6 << 20) });
        assert_eq!((after.transfers - before.transfers, after.small_transfers), (3, 0));
    });
}

#[test]
fn each_transfer_counts_once_as_a_success_a_failure_or_a_cancellation() {
    let routes = [Route::StagedUpload, Route::DirectDownload];
    on_each_route(&routes, standard(), |route, device, strict| {
        let loads = [KIB, 2 * MIB].map(|bytes| route.load(device, 1, bytes));
        let at_rest = used(device);
        let copy = if route.is_upload() { Call::CopyToDevice } else { Call::CopyToHost };
        for load in &loads {
            load.assert_arrives(device, load.send(device));
            strict.fail_every(copy, Fault::Transient);
            load.send(device).finish(device).unwrap_err();
            strict.clear_faults();
        }
        let held = strict.hold_copies();
        let cancelled = loads[1].send(device);
        route.await_queued(device, 2 * MIB);
        drop((cancelled, held));
        await_rest(device, at_rest);
        route.await_cancellations(device, 1);

        let traffic = route.traffic(device);
        assert_eq!((traffic.transfers, traffic.small_transfers), (2, 1));
        assert_eq!(traffic.failures, 2);
        assert_eq!(traffic.bytes(), (2 * MIB + KIB) as u64);
    });
}

#[test]
fn a_transfer_counts_even_if_nobody_takes_its_result() {
    on_device(standard(), |device, _| {
        let upload = device.upload_async(&integers(1, 2 * MIB));
        eventually("the upload finishes", || upload.is_finished());
        drop(upload);
        eventually("it is counted", || {
            let traffic = device.statistics().uploads;
            traffic.transfers + traffic.cancellations == 1
        });
    });
}

/// Other programs share a GPU, so only bounds hold.
#[test]
fn free_device_memory_leaves_out_what_is_in_use() {
    on_device(standard(), |device, _| {
        let _resident = device.upload(&integers(1, 8 * MIB)).unwrap();
        let free = device.statistics().free_device_memory;
        assert!((1..=device.info().total_memory() - 8 * MIB).contains(&free), "{free} bytes");
    });
}
