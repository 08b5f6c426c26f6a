//! Putting tables together and taking them apart, beyond the public API.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};

use crate::column::Tabular;
use crate::completion::WhenShort;
use crate::tuning::{
    EXPORT_SLICES_PER_HOST_BUDGET, MAX_EXPORT_SLICE_BYTES, MAX_MERGED_READER_BYTES,
};
use crate::{Device, DeviceBatch, DeviceColumn, DeviceTable, Error, Result, io};

/// Returns the table with other metadata on its schema.
pub fn with_metadata(table: &DeviceTable, metadata: HashMap<String, String>) -> DeviceTable {
    let schema = Arc::new(Schema::new_with_metadata(table.schema().fields().clone(), metadata));
    // SAFETY: the fields are as they were.
    let batch = |it: &DeviceBatch| unsafe {
        DeviceBatch::new(schema.clone(), it.columns().into(), it.num_rows())
    };
    DeviceTable::from_checked(schema.clone(), table.batches().iter().map(batch).collect())
}

/// Puts the columns of several tables in one table, with the first table's metadata. It copies
/// nothing: a batch ends wherever one ends in any of them. Each table must have a batch.
///
/// # Errors
/// [`Error::LengthMismatch`] and [`Error::WrongDevice`].
pub fn side_by_side(device: &Device, tables: &[&DeviceTable]) -> Result<DeviceTable> {
    let Some(first) = tables.first() else {
        return Ok(DeviceBatch::try_new(Schema::empty().into(), Vec::new())?.into());
    };
    let rows = first.num_rows();
    let mut ends = BTreeSet::new();
    for table in tables {
        let name = table.schema().fields().first().map_or("", |field| field.name());
        Error::check_len(name, rows, table.num_rows())?;
        for column in table.all_columns() {
            device.engine.check_owns(column)?;
        }
        let mut end = 0;
        for batch in table.batches() {
            end += batch.num_rows();
            ends.insert(end);
        }
    }
    // Only a table without rows keeps an empty batch.
    ends.retain(|&end| end > 0 || rows == 0);

    let fields = tables.iter().flat_map(|table| table.schema().fields().iter().cloned());
    let schema =
        Schema::new_with_metadata(fields.collect::<Vec<_>>(), first.schema().metadata().clone());
    let schema = Arc::new(schema);
    let mut start = 0;
    let mut batches = Vec::new();
    // Each cursor holds a table's batches from the current one on, and the number of that batch's
    // first row.
    let mut cursors: Vec<_> = tables.iter().map(|table| (table.batches(), 0)).collect();
    for end in ends {
        let mut columns = Vec::new();
        for (rest, first_row) in &mut cursors {
            while *first_row + rest[0].num_rows() < end {
                *first_row += rest[0].num_rows();
                *rest = &rest[1..];
            }
            columns.extend_from_slice(rest[0].slice(start - *first_row, end - start)?.columns());
        }
        // SAFETY: the columns are those of the fields, and each is sliced to these rows.
        batches.push(unsafe { DeviceBatch::new(schema.clone(), columns.into(), end - start) });
        start = end;
    }
    Ok(DeviceTable::from_checked(schema, batches))
}

/// Joins a table's batches into one. Unlike [`Device::contiguous`], it shares a column that is in
/// one piece.
pub fn joined(device: &Device, table: &DeviceTable) -> Result<DeviceBatch> {
    device.engine.check_process()?;
    device.compute.join(table)
}

/// Uploads a reader's batches as they come. If it `merges`, they end as one batch where their types
/// and the budget allow that.
pub fn upload_reader(
    device: &Device,
    schema: SchemaRef,
    batches: impl Iterator<Item = Result<RecordBatch>>,
    merges: bool,
) -> Result<DeviceTable> {
    let settings = device.settings();
    let upload =
        |merge_up_to| io::upload_all(&device.compute, settings, schema, batches, merge_up_to);
    if !merges {
        return upload(0);
    }
    let table =
        upload(MAX_MERGED_READER_BYTES.min(settings.device_budget.min(settings.host_budget) / 4))?;
    // The join is optional, so it does not wait for memory.
    io::join_if_possible(&device.when_short(WhenShort::Fail).compute, table)
}

/// Splits a table into slices that are small beside the host budget, to be downloaded in turn.
pub fn pieces(
    device: &Device,
    table: DeviceTable,
) -> impl Iterator<Item = Result<DeviceBatch>> + use<> {
    let bytes = (device.settings().host_budget / EXPORT_SLICES_PER_HOST_BUDGET)
        .clamp(1, MAX_EXPORT_SLICE_BYTES);
    table.into_batches().into_iter().flat_map(move |batch| {
        let rows = batch.num_rows();
        let step = rows.div_ceil(batch.bytes().div_ceil(bytes).max(1)).max(1);
        // A batch without rows is yielded too, for its dictionaries.
        (0..rows.max(1)).step_by(step).map(move |start| batch.slice(start, step.min(rows - start)))
    })
}

/// Queues a copy of numbers without nulls, in memory that nothing else refers to.
pub fn copy_numbers(device: &Device, column: &DeviceColumn) -> Result<DeviceColumn> {
    device.engine.check_process()?;
    device.compute.copy_numbers(column)
}

/// Returns the positions of the rows that [`Device::filter`] keeps, as Int64. It blocks for their
/// count.
pub fn positions_of_true(device: &Device, mask: &DeviceColumn) -> Result<DeviceColumn> {
    device.engine.check_process()?;
    device.compute.positions_of_true(mask)
}
