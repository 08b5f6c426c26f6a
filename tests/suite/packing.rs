//! Packed transfers give the same bits, and send fewer.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int8Array, Int64Array};
use arrow_select::concat::{concat, concat_batches};
use pinframe::testing::{Call, Eagerness, Fault, Strict};
use pinframe::{DeviceBuilder, DownloadOptions, Error};
use rand::Rng;

use crate::support::arrays::{self, window};
use crate::support::image::{assert_holds, assert_holds_batch};
use crate::support::narrow::{
    BLOCK, PACKED_BLOCK, ordinary_columns, packing, small_integers, traffic_of,
};
use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rig::{defaults, standard, with_device, with_driver};
use crate::support::samples::{
    batch_of, every_layout, integers, round_trip, round_trip_batch, to_ordinary_memory,
};
use crate::support::seeds::{first_seed, for_each_seed, on_failure};
use crate::support::{MIB, schemas};

fn always() -> DeviceBuilder {
    packing(Eagerness::Always)
}

#[test]
fn ordinary_columns_shrink_both_ways_by_every_route() {
    with_device(always(), |device, strict| {
        for source in ordinary_columns(1, 6 * BLOCK) {
            let _note = on_failure(source.data_type().to_string());
            let resident = device.upload(&source).unwrap();
            for options in [DownloadOptions::new(), to_ordinary_memory()] {
                let [up, down] = traffic_of(device, || {
                    let back = device.download_with(&resident, &options).unwrap();
                    assert_same_array(&back, &source);
                    assert_holds(strict, &device.upload(&back).unwrap(), &source);
                });
                let (packed, wire) = up;
                assert_eq!(up, down);
                assert!(wire + packed * 2 / 5 < resident.bytes(), "{wire} of {}", resident.bytes());
            }
        }
    });
}

#[test]
fn every_length_of_the_tail_goes_raw_behind_the_whole_blocks() {
    let constant: ArrayRef = Arc::new(Int8Array::from(vec![7; 3 * BLOCK]));
    let numbers = small_integers(1, 6 * BLOCK);
    with_device(always(), |device, strict| {
        let rows_of_bytes = (2 * BLOCK - 66..2 * BLOCK + 66).map(|rows| (&constant, rows));
        let rows_of_words = (4 * BLOCK / 8..=5 * BLOCK / 8).map(|rows| (&numbers, rows));
        for (source, rows) in rows_of_bytes.chain(rows_of_words) {
            let _note = on_failure(format!("{rows} rows"));
            let source = source.slice(3, rows);
            let bytes = rows * source.data_type().primitive_width().unwrap();
            let [(up, _), (down, _)] =
                traffic_of(device, || drop(round_trip(device, strict, &source)));
            // A download takes the padding along.
            assert_eq!([up, down], [bytes, bytes.next_multiple_of(64)].map(|n| n / BLOCK * BLOCK));
        }
    });
}

#[test]
fn an_outlier_costs_only_a_line_of_its_block() {
    let mut values = small_integers(1, 20 * BLOCK).as_primitive::<Int64Type>().values().to_vec();
    values[7 * BLOCK / 8 + 5] = i64::MIN;
    with_device(always(), |device, strict| {
        let traffic =
            traffic_of(device, || drop(round_trip(device, strict, &Int64Array::from(values))));
        assert_eq!(traffic, [(20 * BLOCK, 20 * PACKED_BLOCK + 64); 2]);
    });
}

#[test]
fn every_layout_comes_back_with_the_garbage_under_its_nulls() {
    with_device(always(), |device, strict| {
        let source = every_layout(first_seed(), 2500);
        let traffic = traffic_of(device, || drop(round_trip_batch(device, strict, &source)));
        assert!(traffic.iter().all(|&(packed, _)| packed > 0));
    });
}

#[test]
fn random_batches_come_back_sliced_and_merged() {
    for eagerness in [Eagerness::Always, Eagerness::Measured] {
        check_random_batches(packing(eagerness));
    }
}

pub(crate) fn check_random_batches(builder: DeviceBuilder) {
    with_driver(builder, Strict::with_delays(first_seed()), |device, strict| {
        for_each_seed(8, |random| {
            let rows = random.random_range(1000..6000);
            let mut columns = ordinary_columns(random.random(), rows);
            let field = schemas::field(random, rows);
            columns.push(arrays::column(random, &field, rows));
            let source = batch_of(columns);
            let resident = device.upload(&source).unwrap();
            assert_holds_batch(strict, &resident, &source);

            let (start, len) = window(random, rows);
            let options = DownloadOptions::new().pinned(random.random());
            let back = device.download_with(&resident.slice(start, len).unwrap(), &options);
            assert_same_batch(&back.unwrap(), &source.slice(start, len));

            let plain = source.project(&[0, 2, 4, 7, 9, 10, 11, 12]).unwrap();
            let chunks = vec![plain.slice(start, len), plain.clone(), plain.slice(0, start)];
            let merged = device.download(&device.upload_merged(&chunks).unwrap()).unwrap();
            assert!(merged == concat_batches(plain.schema_ref(), &chunks).unwrap());
        });
    });
}

#[test]
fn a_column_that_does_not_shrink_is_never_packed() {
    with_device(packing(Eagerness::Measured), |device, strict| {
        let source = integers(1, 100 * BLOCK);
        let traffic = traffic_of(device, || drop(round_trip(device, strict, &source)));
        assert_eq!(traffic, [(0, 100 * BLOCK); 2]);
        assert_eq!(strict.kernels(), ["measure_blocks"]);
    });
}

#[test]
fn a_column_is_packed_where_it_shrinks() {
    let source = concat(&[&integers(1, 32 * BLOCK), &small_integers(2, 32 * BLOCK)]).unwrap();
    with_device(packing(Eagerness::Measured), |device, strict| {
        // The first may meet a device that is slow to answer, and leave it alone for a moment.
        let is_packed = |_| {
            let traffic = traffic_of(device, || drop(round_trip(device, strict, &source)));
            for (packed, wire) in traffic {
                assert_eq!(wire, 64 * BLOCK - packed / BLOCK * (BLOCK - PACKED_BLOCK));
            }
            traffic[0].0 > 0
        };
        assert!((0..10_000).any(is_packed));
    });
}

#[test]
fn turned_off_or_without_its_kernels_a_device_sends_every_byte() {
    let refusing = Strict::new();
    refusing.fail_every(Call::Load, Fault::Transient);
    let setups = [
        (always().packing(false), Strict::new()),
        (always(), refusing),
        (always().pinned_budget(0), Strict::new()),
        // Its slots are too short.
        (standard(), Strict::new()),
    ];
    for (builder, strict) in setups {
        with_driver(builder, strict, |device, strict| {
            assert!(!device.settings().packing);
            let source = small_integers(1, 9 * BLOCK);
            let traffic = traffic_of(device, || drop(round_trip(device, strict, &source)));
            assert_eq!((traffic, strict.count(Call::Launch)), ([(0, 9 * BLOCK); 2], 0));
        });
    }
}

#[test]
fn by_default_only_a_gpu_packs_and_no_short_transfer() {
    with_device(defaults().threads(4), |device, strict| {
        assert_eq!(device.settings().packing, device.info().is_gpu());
        let traffic =
            traffic_of(device, || drop(round_trip(device, strict, &small_integers(1, MIB))));
        assert_eq!(traffic, [(0, MIB); 2]);
        round_trip(device, strict, &small_integers(1, 80 * MIB));
        assert_eq!(strict.count(Call::Launch) > 0, device.info().is_gpu());
    });
}

#[test]
fn short_buffers_that_share_an_extent_are_packed_together() {
    let source = batch_of((0..30).map(|seed| small_integers(seed, 2 * BLOCK + 640)));
    with_device(always(), |device, strict| {
        let traffic = traffic_of(device, || drop(round_trip_batch(device, strict, &source)));
        assert_eq!(traffic, [(60 * BLOCK, 30 * (2 * PACKED_BLOCK + 640)); 2]);
    });
}

#[test]
fn the_caller_waits_once_and_no_device_memory_is_added() {
    with_device(always().device_budget(40 * BLOCK), |device, strict| {
        let resident = device.upload(&small_integers(1, 40 * BLOCK)).unwrap();
        strict.reset_counts();
        let _back = device.download(&resident).unwrap();
        assert_eq!([strict.waits(), strict.count(Call::Allocate)], [1, 0]);
        assert_eq!(device.statistics().downloads.packed_bytes, 40 * BLOCK as u64);
    });
}

#[test]
fn a_first_download_leaves_its_packed_columns_for_the_next_to_pin() {
    with_device(always().threads(8), |device, strict| {
        let source = small_integers(1, 2 * MIB);
        let resident = device.upload(&source).unwrap();
        for pins in [0, 1, 0] {
            strict.reset_counts();
            assert_same_array(&device.download(&resident).unwrap(), &source);
            assert_eq!(strict.count(Call::Pin), pins);
        }
        assert_eq!(device.statistics().pin_fallbacks, 0);
    });
    with_device(always().threads(8).pinned_budget(2 * MIB), |device, strict| {
        round_trip(device, strict, &small_integers(1, 2 * MIB));
        assert_eq!(device.statistics().pin_fallbacks, 1);
    });
}

#[test]
fn a_failure_at_each_call_is_an_error_and_leaves_nothing_behind() {
    check_a_failure_at_each_call(always);
}

pub(crate) fn check_a_failure_at_each_call(builder: fn() -> DeviceBuilder) {
    let source = batch_of([small_integers(1, 21 * BLOCK + 8), integers(2, 21 * BLOCK + 8)]);
    for fault in [Fault::Transient, Fault::Fatal] {
        let (mut call, mut reached) = (0, true);
        while reached {
            let _note = on_failure(format!("{fault:?} at call {call}"));
            with_device(builder().threads(1), |device, strict| {
                strict.fail_nth(call, fault);
                let back = device.upload(&source).and_then(|resident| device.download(&resident));
                strict.clear_faults();
                reached = strict.faults_injected() > 0;
                match back {
                    Ok(back) => assert_same_batch(&back, &source),
                    Err(Error::Driver { .. } | Error::DeviceLost { .. }) => assert!(reached),
                    Err(other) => panic!("{other:?}"),
                }
                if fault == Fault::Transient {
                    round_trip_batch(device, strict, &source);
                }
            });
            // Polling adds calls without end, so the later ones are sampled.
            call += 1 + call / 24;
        }
    }
}
