//! Medium transfers, which their callers drive with a team of workers.

use std::thread;

use arrow_array::RecordBatch;
use pinframe::DeviceBuilder;
use pinframe::testing::{Call, Eagerness};

use crate::packing::{check_a_failure_at_each_call, check_random_batches};
use crate::support::narrow::{
    BLOCK, PACKED_BLOCK, ordinary_columns, small_integers, team, traffic_of,
};
use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rig::with_device;
use crate::support::samples::{
    batch_of, every_layout, integers, round_trip, round_trip_batch, to_ordinary_memory,
};
use crate::support::seeds::first_seed;

/// The first lane is so short that every transfer laps it. The second has more cells than a launch has pieces.
fn both_lanes(eagerness: Eagerness) -> [DeviceBuilder; 2] {
    [team(eagerness, 2), team(eagerness, 50)]
}

#[test]
fn every_layout_comes_back_with_the_garbage_under_its_nulls() {
    for builder in both_lanes(Eagerness::Always) {
        with_device(builder, |device, strict| {
            for rows in [1, 70, 2500] {
                round_trip_batch(device, strict, &every_layout(first_seed(), rows));
            }
            let statistics = device.statistics();
            assert!(statistics.uploads.packed_bytes > 0 && statistics.downloads.packed_bytes > 0);
            assert_eq!(statistics.uploads.small_transfers, 0);
        });
    }
}

#[test]
fn an_upload_is_carried_by_kernels_alone() {
    with_device(team(Eagerness::Always, 2), |device, strict| {
        let source = batch_of([small_integers(1, 30 * BLOCK + 128), integers(2, 30 * BLOCK + 128)]);
        let [up, down] = traffic_of(device, || drop(round_trip_batch(device, strict, &source)));
        let wire = 30 * PACKED_BLOCK + 30 * (64 + BLOCK) + 2 * 128;
        assert_eq!([up, down], [(60 * BLOCK, wire); 2]);
        assert_eq!(strict.count(Call::CopyToDevice), 0);
    });
}

#[test]
fn many_short_buffers_are_packed_together() {
    let rows = (BLOCK + 640) / 8;
    let source = batch_of((0..150).map(|seed| small_integers(seed, 8 * rows)));
    for builder in both_lanes(Eagerness::Always) {
        with_device(builder, |device, strict| {
            let traffic = traffic_of(device, || drop(round_trip_batch(device, strict, &source)));
            assert_eq!(traffic, [(150 * BLOCK, 150 * (PACKED_BLOCK + 640)); 2]);
        });
    }
}

#[test]
fn random_batches_come_back_sliced_and_merged() {
    for builder in [Eagerness::Always, Eagerness::Measured].into_iter().flat_map(both_lanes) {
        check_random_batches(builder);
    }
}

#[test]
fn a_download_shares_its_bytes_between_kernels_and_copies() {
    let source = batch_of(ordinary_columns(1, 2 * BLOCK));
    with_device(team(Eagerness::Measured, 2), |device, _| {
        let resident = device.upload(&source).unwrap();
        // The first may meet a device that is slow to answer, and leave it alone for a moment.
        let went_both_ways = |_| {
            let check = || assert_same_batch(&device.download(&resident).unwrap(), &source);
            let [_, (packed, _)] = traffic_of(device, check);
            0 < packed && packed < resident.bytes() * 9 / 10
        };
        assert!((0..20).any(went_both_ways));
    });
}

#[test]
fn a_download_of_very_many_buffers_takes_the_sender() {
    let source = batch_of((0..600).map(|seed| integers(seed, 64)));
    with_device(team(Eagerness::Measured, 2), |device, strict| {
        let resident = device.upload(&source).unwrap();
        let held = strict.hold_copies();
        let download = device.download_async(&resident);
        while device.statistics().downloads.queued_bytes == 0 {
            thread::yield_now();
        }
        drop(held);
        assert_same_batch(&download.wait().unwrap(), &source);
    });
}

#[test]
fn pinned_sources_and_ordinary_results_take_the_sender() {
    with_device(team(Eagerness::Measured, 2), |device, strict| {
        let source = integers(1, 40 * BLOCK);
        let resident = device.upload(&source).unwrap();
        let pinned = device.download(&resident).unwrap();
        let before = device.statistics().uploads.direct_bytes;
        round_trip(device, strict, &pinned);
        assert_eq!(device.statistics().uploads.direct_bytes - before, 40 * BLOCK as u64);

        let ordinary = device.download_with(&resident, &to_ordinary_memory()).unwrap();
        assert_same_array(&ordinary, &source);
        assert_eq!(device.statistics().downloads.staged_bytes, 40 * BLOCK as u64);
    });
}

#[test]
fn an_upload_goes_by_copies_while_the_gpu_does_not_answer() {
    let source = small_integers(1, 64 * BLOCK);
    with_device(team(Eagerness::Measured, 2), |device, strict| {
        let held = strict.hold_copies();
        let first = device.upload_async(&source);
        while device.statistics().uploads.queued_bytes == 0 {
            thread::yield_now();
        }
        // The trial ran, and perhaps the sender's probe. No kernel has any of the bytes.
        assert!(strict.count(Call::Launch) <= 2);
        drop(held);
        let resident = first.wait().unwrap();
        assert_eq!(device.statistics().uploads.packed_bytes, 0);
        assert_same_array(&device.download(&resident).unwrap(), &source);
    });
}

#[test]
fn a_download_that_is_dropped_on_its_way_stops_and_leaves_the_lane_usable() {
    let source = integers(1, 200 * BLOCK);
    with_device(team(Eagerness::Measured, 2), |device, strict| {
        let resident = device.upload(&source).unwrap();
        strict.reset_counts();
        let held = strict.hold_copies();
        let download = device.download_async(&resident);
        while strict.count(Call::CopyToHost) == 0 {
            thread::yield_now();
        }
        drop((download, held));
        while device.statistics().downloads.cancellations == 0 {
            thread::yield_now();
        }
        assert!(strict.count(Call::CopyToHost) < 10);
        round_trip(device, strict, &source);
    });
}

#[test]
fn threads_that_meet_on_the_lane_all_get_their_own_bytes() {
    with_device(team(Eagerness::Measured, 2), |device, _| {
        thread::scope(|scope| {
            for seed in 0..4 {
                scope.spawn(move || {
                    let source: RecordBatch = batch_of(ordinary_columns(seed, 3000));
                    for _ in 0..20 {
                        let back = device.download(&device.upload(&source).unwrap()).unwrap();
                        assert!(back == source);
                    }
                });
            }
        });
    });
}

#[test]
fn a_failure_at_each_call_is_an_error_and_leaves_nothing_behind() {
    check_a_failure_at_each_call(|| team(Eagerness::Always, 2));
}
