//! Tables that make way, and come back.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use pinframe::arrow_array::RecordBatch;
use pinframe::testing::{Call, Fault};
use pinframe::{Device, DeviceBatch, Error, Spillable, WhenShort};

use crate::support::MIB;
use crate::support::oracle::assert_same_batch;
use crate::support::rig::standard;
use crate::support::samples::{batch_of, every_layout, integers};
use crate::with_device;

/// Three fit.
const BUDGET: usize = 7 * MIB;

fn source(seed: usize) -> RecordBatch {
    batch_of([integers(seed as u64, 2 * MIB)])
}

fn spillable(device: &Device, seed: usize) -> Spillable<DeviceBatch> {
    device.spillable(device.upload(&source(seed)).unwrap()).unwrap()
}

#[track_caller]
fn assert_holds(device: &Device, table: &Spillable<DeviceBatch>, expected: &RecordBatch) {
    assert_same_batch(&device.download(&*table.get(device).unwrap()).unwrap(), expected);
}

#[test]
fn the_least_recently_used_moves_and_comes_back() {
    with_device(standard().device_budget(BUDGET), |device, _| {
        let tables = [0, 1, 2].map(|seed| spillable(device, seed));
        let places = || tables.each_ref().map(Spillable::is_on_device);
        drop(tables[0].get(device).unwrap());
        let _fourth = device.upload(&source(3)).unwrap();
        assert_eq!(places(), [true, false, true]);
        assert_holds(device, &tables[1], &source(1));
        assert_eq!(places(), [true, true, false]);
    });
}

#[test]
fn a_table_in_use_never_moves() {
    with_device(standard().device_budget(BUDGET), |device, _| {
        let tables = [0, 1, 2].map(|seed| spillable(device, seed));
        let [first, second, third] = tables.each_ref().map(|table| table.get(device).unwrap());
        assert!(matches!(device.upload(&source(3)), Err(Error::OutOfMemory { .. })));
        drop(second);
        let _fourth = device.upload(&source(3)).unwrap();
        assert_eq!(tables.each_ref().map(Spillable::is_on_device), [true, false, true]);
        drop((first, third));
    });
}

#[test]
fn a_failed_move_loses_nothing() {
    with_device(standard().device_budget(BUDGET), |device, strict| {
        let tables = [0, 1, 2].map(|seed| spillable(device, seed));
        strict.fail_every(Call::CopyToHost, Fault::Transient);
        assert!(device.upload(&source(3)).is_err());
        strict.clear_faults();
        assert!(tables.iter().all(Spillable::is_on_device));

        drop(device.upload(&source(3)).unwrap());
        strict.fail_every(Call::CopyToDevice, Fault::Transient);
        assert!(tables[0].get(device).is_err());
        strict.clear_faults();
        (0..3).for_each(|seed| assert_holds(device, &tables[seed], &source(seed)));
    });
}

/// Runs `beside` while a patient handle's fetch of the table waits for the memory that it is given.
fn beside_a_waiting_fetch(beside: impl Fn(&Device, &Spillable<DeviceBatch>, [DeviceBatch; 3])) {
    with_device(standard().device_budget(BUDGET), |device, _| {
        let table = spillable(&device.when_short(WhenShort::Fail), 0);
        let others = [1, 2, 3].map(|seed| device.upload(&source(seed)).unwrap());
        assert!(matches!(table.get(device), Err(Error::OutOfMemory { .. })));
        let patient = device.when_short(WhenShort::WaitFor(Duration::from_secs(60)));
        thread::scope(|scope| {
            let asker = scope.spawn(|| assert_holds(&patient, &table, &source(0)));
            while device.statistics().waiting_for_memory == 0 && !asker.is_finished() {
                thread::yield_now();
            }
            beside(&patient, &table, others);
        });
    });
}

#[test]
fn a_table_comes_back_on_the_terms_of_each_handle_that_asks() {
    beside_a_waiting_fetch(|patient, table, _others| {
        for when_short in [WhenShort::Fail, WhenShort::WaitFor(Duration::from_millis(10))] {
            let failures = patient.statistics().uploads.failures;
            let outcome = table.get(&patient.when_short(when_short));
            assert!(matches!(outcome, Err(Error::OutOfMemory { can_fit: true, .. })));
            assert_eq!(patient.statistics().uploads.failures, failures + 1);
        }
    });
}

#[test]
fn a_cancelled_call_stops_waiting_for_another_that_fetches_the_table() {
    beside_a_waiting_fetch(|patient, table, _others| {
        let ((tell, told), table) = (mpsc::channel(), table.clone());
        let second = patient.spawn(move |device| {
            tell.send(None).unwrap();
            tell.send(table.get(device).err()).unwrap();
            Ok(())
        });
        told.recv().unwrap();
        drop(second);
        assert!(matches!(told.recv(), Ok(Some(Error::Cancelled { .. }))));
    });
}

#[test]
fn hundreds_that_wait_for_one_table_leave_a_thread_to_the_call_that_makes_room() {
    beside_a_waiting_fetch(|patient, table, others| {
        let askers = [(); 300].map(|()| {
            let table = table.clone();
            patient.spawn(move |device| Ok(table.get(device)?.num_rows()))
        });
        let make_room = move |_: &Device| {
            drop(others);
            Ok(())
        };
        patient.spawn(make_room).wait().unwrap();
        let rows = source(0).num_rows();
        askers.into_iter().for_each(|asker| assert_eq!(asker.wait().unwrap(), rows));
    });
}

#[test]
fn another_device_cannot_fetch_a_table() {
    with_device(standard(), |device, _| {
        let table = spillable(device, 0);
        let other = standard().build().unwrap();
        assert!(matches!(table.get(&other), Err(Error::WrongDevice { .. })));
        assert_holds(device, &table, &source(0));
    });
}

#[test]
fn slices_of_every_layout_come_back() {
    let batch = every_layout(0, 300);
    with_device(standard().device_budget(BUDGET), |device, _| {
        let table =
            device.spillable(device.upload(&batch).unwrap().slice(3, 200).unwrap()).unwrap();
        drop(device.upload(&batch_of([integers(0, BUDGET - 4096)])).unwrap());
        assert!(!table.is_on_device());
        assert_holds(device, &table, &batch.slice(3, 200));
    });
}

#[test]
fn threads_share_more_tables_than_fit() {
    with_device(standard().device_budget(BUDGET), |device, _| {
        let device = &device.when_short(WhenShort::WaitFor(Duration::from_secs(60)));
        let tables: Vec<_> = (0..8).map(|seed| (spillable(device, seed), source(seed))).collect();
        thread::scope(|scope| {
            for step in [1, 3, 5, 7] {
                let turns = tables.iter().cycle().step_by(step).take(24);
                scope.spawn(move || turns.for_each(|(table, it)| assert_holds(device, table, it)));
            }
        });
        assert!(device.statistics().device.peak <= BUDGET);
    });
}

#[test]
fn overlapping_slices_that_could_never_come_back_stay() {
    let rows = source(0).num_rows() - 64;
    let lags = [0, 16, 32, 48];
    with_device(standard().device_budget(BUDGET), |device, _| {
        let column = device.upload(source(0).column(0)).unwrap();
        let lagged = lags.map(|lag| (lag.to_string(), column.slice(lag, rows).unwrap()));
        let table = device.spillable(DeviceBatch::from_columns(lagged).unwrap()).unwrap();
        drop(column);
        assert!(matches!(device.allocate::<u8>(6 * MIB), Err(Error::OutOfMemory { .. })));
        let back = device.download(&*table.get(device).unwrap()).unwrap();
        for (lag, column) in lags.into_iter().zip(back.columns()) {
            assert_eq!(column, &source(0).column(0).slice(lag, rows));
        }
    });
}

#[test]
fn a_slice_that_has_come_back_counts_for_its_own_rows_alone() {
    let whole = batch_of([integers(0, 4 * MIB)]);
    with_device(standard().device_budget(BUDGET), |device, _| {
        let slice = device.upload(&whole).unwrap().slice(0, whole.num_rows() / 4).unwrap();
        let table = device.spillable(slice).unwrap();
        let _held = device.allocate::<u8>(4 * MIB).unwrap();
        assert!(!table.is_on_device());
        drop(table.get(device).unwrap());
        assert!(matches!(device.allocate::<u8>(4 * MIB), Err(Error::OutOfMemory { .. })));
        assert!(table.is_on_device(), "moving it could not have made the room");
    });
}
