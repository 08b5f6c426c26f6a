//! Speed, as far as counts can show it: how often the driver is called and the caller waits.

use arrow_array::RecordBatch;
use pinframe::testing::{Call, Strict};
use pinframe::{MemoryKind, Traffic};

use crate::support::MIB;
use crate::support::oracle::{assert_same_array, assert_same_batch, assert_same_batches};
use crate::support::rig::{defaults, miniature, standard, with_device};
use crate::support::samples::{
    batch_of, every_layout, integers, nullable_integers, to_ordinary_memory,
};

/// Runs `transfer` with the counts at zero, and checks that this thread waited once.
#[track_caller]
fn waiting_once<T>(strict: &Strict, transfer: impl FnOnce() -> pinframe::Result<T>) -> T {
    strict.reset_counts();
    let result = transfer().unwrap();
    assert_eq!(strict.waits(), 1, "waits");
    result
}

#[track_caller]
fn assert_at_most(strict: &Strict, call: Call, most: u64) {
    let count = strict.count(call);
    assert!(count <= most, "{count} calls of {call:?}, not {most}");
}

#[test]
fn the_caller_waits_once_however_many_columns_or_bytes() {
    let sources = [
        nullable_integers(1, 128),
        nullable_integers(1_000, 10),
        nullable_integers(1_000, 1_024),
        every_layout(1, 1_000),
        // More than the staging ring holds.
        batch_of((0..5).map(|seed| integers(seed, 4 * MIB))),
    ];
    with_device(standard(), |device, strict| {
        for source in &sources {
            let resident = waiting_once(strict, || device.upload(source));
            let pinned = waiting_once(strict, || device.download(&resident));
            waiting_once(strict, || device.upload(&pinned));
            let options = to_ordinary_memory();
            waiting_once(strict, || device.download_with(&resident, &options));
        }
    });
}

#[test]
fn the_caller_waits_once_for_hundreds_of_pieces() {
    let sources = vec![every_layout(1, 200); 3];
    with_device(miniature(), |device, strict| {
        let table = waiting_once(strict, || device.upload(&sources));
        assert!(strict.count(Call::CopyToDevice) > 100);
        waiting_once(strict, || device.download(&table));
    });
}

#[test]
fn a_wide_batch_takes_a_handful_of_copies_and_allocations() {
    let source = nullable_integers(1_000, 1_024);
    with_device(defaults(), |device, strict| {
        let resident = waiting_once(strict, || device.upload(&source));
        assert_at_most(strict, Call::CopyToDevice, 16);
        assert_at_most(strict, Call::Allocate, 4);

        let back = waiting_once(strict, || device.download(&resident));
        assert_at_most(strict, Call::CopyToHost, 8);
        assert_at_most(strict, Call::Pin, 4);
        assert_same_batch(&back, &source);

        waiting_once(strict, || device.upload(&back));
        assert_at_most(strict, Call::CopyToDevice, 16);
    });
}

#[test]
fn a_thousand_short_columns_cost_what_one_long_column_does() {
    with_device(defaults(), |device, strict| {
        for source in [nullable_integers(1_000, 10), nullable_integers(1, 10_000)] {
            let resident = waiting_once(strict, || device.upload(&source));
            assert_eq!(strict.count(Call::CopyToDevice), 1);
            assert_at_most(strict, Call::Allocate, 1);
            let back = waiting_once(strict, || device.download(&resident));
            assert_eq!(strict.count(Call::CopyToHost), 1);
            assert_same_batch(&back, &source);
        }
    });
}

#[test]
fn a_thousand_batches_travel_together() {
    let whole = batch_of([integers(1, 1_000 * 8_192)]);
    let sources: Vec<RecordBatch> = (0..1_000).map(|n| whole.slice(n * 1_024, 1_024)).collect();
    with_device(defaults(), |device, strict| {
        let table = waiting_once(strict, || device.upload(&sources));
        assert_at_most(strict, Call::CopyToDevice, 16);
        assert_at_most(strict, Call::Allocate, 4);
        assert_at_most(strict, Call::Pin, 0);
        let back = waiting_once(strict, || device.download(&table));
        assert_at_most(strict, Call::CopyToHost, 8);
        assert_same_batches(&back, &sources);
    });
}

#[test]
fn a_warm_round_trip_pins_nothing_and_makes_no_stream() {
    for source in [integers(1, 1_024), integers(2, 12 * MIB)] {
        with_device(standard(), |device, strict| {
            let round_trip = || device.download(&device.upload(&source).unwrap()).unwrap();
            drop(round_trip());
            strict.reset_counts();
            for _ in 0..3 {
                assert_same_array(&round_trip(), &source);
            }
            for call in [Call::Pin, Call::Unpin, Call::CreateStream] {
                assert_at_most(strict, call, 0);
            }
        });
    }
}

#[test]
fn a_download_after_reserve_pins_nothing() {
    let source = batch_of((0..3).map(|seed| integers(seed, 3 * MIB)));
    with_device(standard(), |device, strict| {
        let resident = device.upload(&source).unwrap();
        device.reserve(MemoryKind::Pinned, resident.bytes()).unwrap();
        let back = waiting_once(strict, || device.download(&resident));
        assert_at_most(strict, Call::Pin, 0);
        assert_same_batch(&back, &source);
    });
}

#[test]
fn a_download_fills_its_result_directly_and_the_result_goes_back_unstaged() {
    let bytes = 12 * MIB;
    let source = integers(1, bytes);
    with_device(standard(), |device, strict| {
        let result = device.download(&device.upload(&source).unwrap()).unwrap();
        let before = device.statistics();
        let traffic = |traffic: &Traffic| {
            let (direct, staged) = (traffic.direct_bytes, traffic.staged_bytes);
            (traffic.transfers, direct as usize, staged as usize)
        };
        assert_eq!(traffic(&before.uploads), (1, 0, bytes));
        assert_eq!(traffic(&before.downloads), (1, bytes, 0));

        let resident = waiting_once(strict, || device.upload(&result));
        assert_eq!(traffic(&device.statistics().uploads), (2, bytes, bytes));
        assert_at_most(strict, Call::Pin, 0);
        assert_same_array(&device.download(&resident).unwrap(), &source);
    });
}

#[test]
fn downloading_one_column_of_a_block_leaves_its_neighbours_behind() {
    let source = nullable_integers(100, 1_024);
    with_device(standard(), |device, _| {
        let resident = device.upload(&source).unwrap();
        let ends = resident.project(&[0, 99]).unwrap();
        device.download(&ends).unwrap();
        assert_eq!(device.statistics().downloads.bytes() as usize, ends.bytes());
    });
}

#[test]
fn dropping_a_result_calls_no_driver() {
    with_device(standard(), |device, strict| {
        let resident = device.upload(&integers(1, 4 * MIB)).unwrap();
        let result = device.download(&resident).unwrap();
        strict.reset_counts();
        drop(result);
        assert_eq!(strict.total(), 0);
    });
}
