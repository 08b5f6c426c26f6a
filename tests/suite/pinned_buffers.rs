//! Building arrays in the pool's own memory.

use arrow_array::{Decimal128Array, Int64Array};
use pinframe::{Error, MemoryKind};

use crate::support::MIB;
use crate::support::rig::{standard, with_device};
use crate::support::samples::round_trip;

#[test]
fn a_filled_buffer_goes_up_without_staging_and_returns_to_the_pool() {
    with_device(standard(), |device, strict| {
        let before = device.statistics().pinned.used;
        let mut values = device.allocate_pinned::<i64>(MIB).unwrap();
        assert!(values.is_pinned());
        values.iter_mut().zip(0..).for_each(|(value, row)| *value = row * row);
        let address = values.as_ptr();
        let array = Int64Array::new(values.into(), None);
        assert_eq!((array.values().as_ptr(), array.value(1000)), (address, 1_000_000));

        round_trip(device, strict, &array);
        let uploads = device.statistics().uploads;
        assert_eq!((uploads.direct_bytes, uploads.staged_bytes), (8 * MIB as u64, 0));
        drop(array);
        assert_eq!(device.statistics().pinned.used, before);
    });
}

#[test]
fn reused_memory_is_zeroed_whatever_the_length() {
    with_device(standard(), |device, strict| {
        for len in [1000, 1000, 3, 0] {
            let mut values = device.allocate_pinned::<i128>(len).unwrap();
            assert_eq!(*values, vec![0; len]);
            values.fill(-1);
            round_trip(device, strict, &Decimal128Array::new(values.into(), None));
        }
    });
}

#[test]
fn past_the_pinned_budget_it_is_ordinary_and_past_the_host_budget_an_error() {
    with_device(standard().pinned_budget(0).host_budget(32 * MIB), |device, _| {
        assert!(!device.allocate_pinned::<u8>(MIB).unwrap().is_pinned());
        for len in [4 * MIB, usize::MAX] {
            let error = device.allocate_pinned::<u64>(len).unwrap_err();
            assert!(
                matches!(error, Error::OutOfMemory { memory: MemoryKind::Host, .. }),
                "{error:?}"
            );
        }
    });
}
