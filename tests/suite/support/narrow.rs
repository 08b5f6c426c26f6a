//! Columns that shrink when they are packed, and devices that pack them.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, StringViewArray};
use arrow_schema::{DataType, TimeUnit};
use pinframe::testing::Eagerness;
use pinframe::{Device, DeviceBuilder, Traffic};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::rig::defaults;
use super::schemas::dictionary;
use super::seeds::seeded;

/// What is packed as a whole, and on its own.
pub(crate) const BLOCK: usize = 8192;

/// What a block of [`small_integers`] takes on the link: a header, and a byte a row.
pub(crate) const PACKED_BLOCK: usize = 64 + BLOCK / 8;

/// Thresholds so low that buffers of 8 KiB are packed.
pub(crate) fn packing(eagerness: Eagerness) -> DeviceBuilder {
    defaults().threads(2).miniature_packing(eagerness)
}

/// Those thresholds, with a team lane of this many slots that takes every transfer that it can.
pub(crate) fn team(eagerness: Eagerness, slots: usize) -> DeviceBuilder {
    defaults().threads(2).miniature_team(eagerness, slots)
}

/// The packed and the wire bytes that `calls` add, going up and coming down.
pub(crate) fn traffic_of(device: &Device, calls: impl FnOnce()) -> [(usize, usize); 2] {
    let before = device.statistics();
    calls();
    let after = device.statistics();
    let added = |before: Traffic, after: Traffic| {
        let packed = after.packed_bytes - before.packed_bytes;
        (packed as usize, (after.wire_bytes - before.wire_bytes) as usize)
    };
    [added(before.uploads, after.uploads), added(before.downloads, after.downloads)]
}

/// Int64 from -100 to 100.
pub(crate) fn small_integers(seed: u64, bytes: usize) -> ArrayRef {
    let mut random = seeded(seed);
    Arc::new(Int64Array::from_iter_values((0..bytes / 8).map(|_| random.random_range(-100..=100))))
}

/// One column for each codec and width.
pub(crate) fn ordinary_columns(seed: u64, rows: usize) -> Vec<ArrayRef> {
    use DataType::*;
    let (numbers, mut random) = (small_integers(seed, 8 * rows), seeded(seed));
    let cast = |data_type| arrow_cast::cast(&numbers, &data_type).unwrap();
    let types = [
        Int16,
        Int32,
        Int64,
        Timestamp(TimeUnit::Second, None),
        Decimal128(30, 2),
        Decimal256(60, 2),
        Float32,
        Float64,
        dictionary(Int32, Int64),
        DataType::new_list(Int64, true),
        LargeUtf8,
    ];
    let modes = ["AIR", "", "DELIVER IN PERSON", "TAKE BACK RETURN"];
    let modes = (0..rows).map(|_| modes.choose(&mut random).unwrap());
    let remarks = (0..rows).map(|row| format!("{row:<width$}", width = 10 + row % 23));
    let views =
        [StringViewArray::from_iter_values(modes), StringViewArray::from_iter_values(remarks)];
    types.map(cast).into_iter().chain(views.map(|views| Arc::new(views) as ArrayRef)).collect()
}
