//! Uploads a stream of host batches as one table, without holding the whole stream on the host.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{FieldRef, Schema, SchemaRef};

use crate::column::{DeviceBatch, DeviceColumn, DeviceTable};
use crate::compute::Compute;
use crate::error::{Error, MemoryKind, Result};
use crate::settings::Settings;
use crate::transfer::{Description, Dictionaries, UploadStream};

/// Uploads batches as they are read, and stops reading once they pass the device's budget. Neighbours
/// are merged up to `merge_up_to` bytes.
pub(crate) fn upload_all(
    compute: &Compute,
    settings: &Settings,
    schema: SchemaRef,
    batches: impl Iterator<Item = Result<RecordBatch>>,
    merge_up_to: usize,
) -> Result<DeviceTable> {
    let engine = &compute.engine;
    let mut read = 0_usize;
    let mut counted = Dictionaries::default();
    // Without this check, a call that waits for memory would wait for what it holds itself.
    let within_budget = |batch: Result<RecordBatch>| {
        let batch = batch?;
        read = read.saturating_add(Description::size_of(batch.columns(), &mut counted));
        if read > settings.device_budget {
            return Err(engine.pools.device.out_of_memory(read, 0));
        }
        Ok(batch)
    };
    let stream = UploadStream::new(engine, settings, batches.map(within_budget));
    let mut uploaded = Vec::new();
    for batch in stream.merge_up_to(merge_up_to) {
        match batch {
            Ok(batch) => uploaded.push(batch),
            Err(error) => {
                let held = DeviceTable::from_checked(schema, uploaded).retained_bytes();
                return Err(for_whole_call(error, held));
            }
        }
    }
    DeviceTable::try_new(schema, uploaded)
}

/// Restates an out-of-memory error for the whole call, which already held `held` bytes.
fn for_whole_call(mut error: Error, held: usize) -> Error {
    if let Error::OutOfMemory { memory: MemoryKind::Device, asked, free, budget, can_fit, .. } =
        &mut error
    {
        *free += held;
        if *can_fit {
            *asked = asked.saturating_add(held);
            *can_fit = *asked <= *budget;
        }
    }
    error
}

/// Joins one column's chunks, which must have the field's type.
pub(super) fn join_column(
    compute: &Compute,
    field: &FieldRef,
    chunks: &[DeviceColumn],
) -> Result<DeviceColumn> {
    let alone = Arc::new(Schema::new([field.clone()]));
    // SAFETY: each is a column of a batch with this field.
    let batch = |chunk: &DeviceColumn| unsafe {
        DeviceBatch::new(alone.clone(), Arc::new([chunk.clone()]), chunk.len())
    };
    let table = DeviceTable::from_checked(alone.clone(), chunks.iter().map(batch).collect());
    Ok(compute.join(&table)?.columns()[0].clone())
}

/// Joins a table's batches one column at a time, which needs room for only the largest column once
/// more. The batches stay apart if there is no such room, or a column's type cannot hold its rows.
#[cfg(feature = "bindings")]
pub(crate) fn join_if_possible(compute: &Compute, table: DeviceTable) -> Result<DeviceTable> {
    if table.batches().len() < 2 {
        return Ok(table);
    }
    let schema = table.schema().clone();
    let rows = table.num_rows();
    let lengths: Vec<usize> = table.batches().iter().map(DeviceBatch::num_rows).collect();
    let mut columns = vec![Vec::new(); schema.fields().len()];
    for batch in table.into_batches() {
        for (chunks, chunk) in columns.iter_mut().zip(batch.columns()) {
            chunks.push(chunk.clone());
        }
    }

    let mut joined = Vec::new();
    for (field, chunks) in schema.fields().iter().zip(&mut columns) {
        let whole = match join_column(compute, field, chunks) {
            Err(Error::CannotMerge { .. } | Error::OutOfMemory { .. }) => break,
            whole => whole?,
        };
        // Slices stand in for the chunks, whose memory the next column needs.
        let mut start = 0;
        for chunk in chunks {
            let end = start + chunk.len();
            *chunk = whole.slice_rows(start..end);
            start = end;
        }
        joined.push(whole);
    }

    // SAFETY: joining and slicing keep each column's type, and each has the rows that are named.
    let batch = |columns, rows| unsafe { DeviceBatch::new(schema.clone(), columns, rows) };
    if joined.len() == columns.len() {
        return Ok(batch(joined.into(), rows).into());
    }
    let chunks_at = |index: usize| columns.iter().map(|chunks| chunks[index].clone()).collect();
    let batches = lengths.iter().enumerate().map(|(index, &rows)| batch(chunks_at(index), rows));
    Ok(DeviceTable::from_checked(schema.clone(), batches.collect()))
}
