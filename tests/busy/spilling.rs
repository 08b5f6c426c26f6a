//! Spillable tables that a kernel still writes.

use std::time::Duration;

use arrow_schema::DataType;
use pinframe::testing::{Call, CopiesHeld, Strict};
use pinframe::{Device, DeviceColumn, Error, Spillable, WhenShort};

use crate::support::MIB;
use crate::support::oracle::assert_same_array;
use crate::support::rig::standard;
use crate::support::samples::integers;
use crate::support::watch::{await_waiters, eventually, on_device};

/// Gives `test` a full budget, half of it a table whose kernel ends when the guard is dropped.
fn beside_a_kernel(test: fn(&Device, &Strict, &Spillable<DeviceColumn>, CopiesHeld)) {
    on_device(standard().device_budget(2 * MIB), move |device, strict| {
        let column = device.upload(&integers(1, MIB)).unwrap();
        let cast = || device.cast_lossy(&column, &DataType::Float64).unwrap();
        let expected = device.download(&cast()).unwrap();
        let held = strict.hold_copies();
        let table = device.spillable(cast()).unwrap();
        test(device, strict, &table, held);
        assert_same_array(&device.download(&*table.get(device).unwrap()).unwrap(), &expected);
    });
}

#[test]
fn a_deadline_holds_while_a_kernel_writes_the_only_table_that_could_move() {
    beside_a_kernel(|device, _, table, _held| {
        let brief = device.when_short(WhenShort::WaitFor(Duration::from_millis(10)));
        let outcome = brief.upload(&integers(2, MIB));
        assert!(matches!(outcome, Err(Error::OutOfMemory { can_fit: true, .. })), "{outcome:?}");
        assert!(table.is_on_device());
    });
}

#[test]
fn a_call_that_waits_for_that_kernel_keeps_nobody_from_the_table() {
    beside_a_kernel(|device, strict, table, held| {
        strict.reset_counts();
        let upload = device.upload_async(&integers(2, MIB));
        eventually("it asks about the kernel", || strict.count(Call::QueryEvent) > 2);
        drop(table.get(device).unwrap());
        drop(held);
        upload.wait().unwrap();
        assert!(!table.is_on_device());
    });
}

#[test]
fn a_patient_call_moves_the_table_once_its_kernel_has_ended() {
    beside_a_kernel(|device, _, table, held| {
        let patient = device.when_short(WhenShort::WaitFor(Duration::from_secs(600)));
        let upload = patient.upload_async(&integers(2, MIB));
        await_waiters(device, 1);
        drop(held);
        upload.wait().unwrap();
        assert!(!table.is_on_device());
    });
}
