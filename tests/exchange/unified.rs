//! Unified memory. No test asks the driver for more of it than the GPU has free.

use arrow_array::Int64Array;
use pinframe::testing::Call;
use pinframe::{Error, MemoryKind};

use crate::structs::reimport;
use crate::support::MIB;
use crate::support::oracle::{assert_same_array, assert_same_batch};
use crate::support::rig::standard;
use crate::support::samples::{every_layout, round_trip_batch};
use crate::{assert_refused, eventually, with_device};

#[test]
fn every_layout_travels_is_reshaped_and_is_exported() {
    with_device(standard().unified(true), |device, strict| {
        let source = every_layout(1, 300);
        round_trip_batch(device, strict, &source);
        let copy =
            device.contiguous(&device.upload(&source).unwrap().slice(7, 200).unwrap()).unwrap();
        let kind = if device.info().is_gpu() { 13 } else { 1 };
        let imported = reimport(device, &copy, |root| assert_eq!(root.device_type, kind)).unwrap();
        assert_same_batch(&device.download(&imported).unwrap(), &source.slice(7, 200));
        drop((copy, imported));
        eventually("all is given back", || {
            device.trim().is_ok() && device.statistics().device.cached == 0
        });
    });
}

#[test]
fn the_host_reads_and_writes_it_between_prefetches() {
    let rows = MIB as i64;
    with_device(standard().unified(true), |device, strict| {
        let mut column = device.upload(&Int64Array::from_iter_values(0..rows)).unwrap();
        device.prefetch_to_host(&column).unwrap();
        let loan = device.lend_to_host().unwrap();
        loan.values_mut::<i64>(&mut column).unwrap().iter_mut().for_each(|value| *value *= 3);
        loan.end().unwrap();
        device.prefetch_to_device(&column).unwrap();
        let narrow = device.download(&device.shrink(&column).unwrap()).unwrap();
        assert_same_array(
            &narrow,
            &arrow_array::Int32Array::from_iter_values((0..rows as i32).map(|it| 3 * it)),
        );
        assert_eq!(strict.count(Call::Prefetch), 2);
    });
    with_device(standard(), |device, _| {
        assert_refused(
            device.prefetch_to_host(&device.upload(&Int64Array::from(vec![1])).unwrap()),
            "`unified`",
        );
    });
}

#[test]
fn more_than_is_free_is_refused_before_the_driver_is_asked() {
    with_device(standard().unified(true), |device, strict| {
        let budget = device.settings().device_budget;
        assert!(device.info().is_unified() && budget <= device.info().total_memory());
        let refusal = device.allocate::<u8>(budget + 1);
        assert!(matches!(refusal, Err(Error::OutOfMemory { memory: MemoryKind::Device, .. })));
        assert_eq!(strict.count(Call::Allocate), 0);
    });
}
