//! Inputs of a known shape, and the round trips and checks that most tests make with them.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::{DataType, Field, Schema};
use pinframe::testing::{Resources, Strict};
use pinframe::{Device, DeviceBuffer, DeviceColumn, DownloadOptions};

use super::arrays::{self, noise};
use super::image::{assert_holds, assert_holds_batch};
use super::oracle::{assert_same_array, assert_same_batch};
use super::rig::assert_clean;
use super::schemas::layouts;
use super::seeds::seeded;

/// A column of `bytes` random bytes, without nulls.
pub(crate) fn integers(seed: u64, bytes: usize) -> ArrayRef {
    let values = noise(&mut seeded(seed), bytes);
    Arc::new(Int64Array::new(values.into(), None))
}

/// Int64 columns named `c0`, `c1` and so on, with about half their rows null.
pub(crate) fn nullable_integers(columns: usize, rows: usize) -> RecordBatch {
    let random = &mut seeded(columns as u64);
    batch_of((0..columns).map(|_| {
        let validity = BooleanBuffer::new(noise(random, rows.div_ceil(8)), 0, rows);
        let values = noise(random, rows * 8).into();
        Arc::new(Int64Array::new(values, Some(NullBuffer::new(validity)))) as ArrayRef
    }))
}

/// One sliced column of every layout.
pub(crate) fn every_layout(seed: u64, rows: usize) -> RecordBatch {
    arrays::batch(&mut seeded(seed), &schema_of(layouts()), rows)
}

/// Names the columns `c0`, `c1` and so on.
pub(crate) fn batch_of(columns: impl IntoIterator<Item = ArrayRef>) -> RecordBatch {
    let columns: Vec<_> = columns.into_iter().collect();
    let types = columns.iter().map(|column| column.data_type().clone());
    RecordBatch::try_new(schema_of(types), columns).unwrap()
}

pub(crate) fn schema_of(types: impl IntoIterator<Item = DataType>) -> Arc<Schema> {
    let field = |(index, data_type)| Field::new(format!("c{index}"), data_type, true);
    let fields: Vec<_> = types.into_iter().enumerate().map(field).collect();
    Arc::new(Schema::new(fields))
}

pub(crate) fn to_ordinary_memory() -> DownloadOptions {
    DownloadOptions::new().pinned(false)
}

/// Uploads and downloads an array, checking it on the device and on return.
#[track_caller]
pub(crate) fn round_trip(device: &Device, strict: &Strict, source: &dyn Array) -> ArrayRef {
    let resident = device.upload(source).unwrap();
    assert_holds(strict, &resident, source);
    let back = device.download(&resident).unwrap();
    assert_same_array(&back, source);
    back
}

/// Uploads and downloads a batch, checking it on the device and on return.
#[track_caller]
pub(crate) fn round_trip_batch(
    device: &Device,
    strict: &Strict,
    source: &RecordBatch,
) -> RecordBatch {
    let resident = device.upload(source).unwrap();
    assert_holds_batch(strict, &resident, source);
    let back = device.download(&resident).unwrap();
    assert_same_batch(&back, source);
    back
}

/// The bytes that cross the link when `source` is uploaded.
pub(crate) fn bytes_sent(device: &Device, source: &dyn Array) -> usize {
    let before = device.statistics().uploads.bytes();
    device.upload(source).unwrap();
    (device.statistics().uploads.bytes() - before) as usize
}

/// The buffers of a column and of all its descendants.
pub(crate) fn all_buffers(column: &DeviceColumn) -> Vec<&DeviceBuffer> {
    let own = column.validity().into_iter().chain(column.buffers());
    own.chain(column.children().iter().flat_map(all_buffers)).collect()
}

/// Like [`assert_clean`], after results that outlived their device: those go in the background.
#[track_caller]
pub(crate) fn assert_clean_in_the_end(strict: &Strict) {
    let give_up = Instant::now() + Duration::from_secs(60);
    while strict.live() != Resources::default() && Instant::now() < give_up {
        thread::sleep(Duration::from_millis(2));
    }
    assert_clean(strict);
}
