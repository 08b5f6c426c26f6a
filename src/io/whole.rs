//! Loads a whole dataset as one batch.

use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, Schema};

use super::collect::join_column;
use super::fields::{map_all, with_keys_for};
use super::retype::Retype;
use super::{Dataset, LoadBatches, LoadOptions};
use crate::column::{DeviceBatch, DeviceColumn};
use crate::completion::WhenShort;
use crate::compute::{Compute, Exactness};
use crate::error::{Error, MemoryKind, Result};
use crate::system::memory_limit;
use crate::tuning::{DECODE_WINDOW, MAX_WHOLE_LOAD_WINDOW, WHOLE_LOAD_WINDOW_DIVISOR};

/// Loads a dataset as one batch. Columns that need no decoding and no cast are uploaded straight to
/// their final place. The others arrive in batches, which are joined one column at a time.
pub(crate) fn load_whole(
    compute: &Compute,
    dataset: Dataset,
    options: &LoadOptions,
) -> Result<DeviceBatch> {
    let engine = &compute.engine;
    engine.health().check()?;
    let schema = options.schema_after_casts(&dataset.schema)?;
    let is_cast = schema != dataset.schema;
    let largest = dataset.least_bytes_as(&schema).max().filter(|_| is_cast || !dataset.is_stored);
    let needed = dataset.least_bytes_as(&schema).chain(largest).fold(0, usize::saturating_add);
    let budget = engine.pools.device.usage().budget;
    let free = if engine.call_options.when_short == WhenShort::Fail {
        engine.device_room()
    } else {
        budget
    };
    if needed > free {
        return Err(Error::DoesNotFit { needed, free, budget });
    }

    let window =
        (memory_limit() / WHOLE_LOAD_WINDOW_DIVISOR).clamp(DECODE_WINDOW, MAX_WHOLE_LOAD_WINDOW);
    let mut columns: Vec<Vec<DeviceColumn>> = vec![Vec::new(); schema.fields().len()];
    let mut rows = 0_usize;
    let mut held = 0;
    let as_does_not_fit = |held: usize, error| match error {
        Error::OutOfMemory { memory: MemoryKind::Device, asked, free, budget, .. } => {
            Error::DoesNotFit { needed: asked.saturating_add(held), free: free + held, budget }
        }
        other => other,
    };
    // Stored values are read into memory where they share a batch with values of another layout.
    let cuts_stored = is_cast || !dataset.is_uniform;
    for batch in LoadBatches::start(compute, dataset, options, window, cuts_stored, true)? {
        let batch = batch.map_err(|error| as_does_not_fit(held, error))?;
        rows = rows.saturating_add(batch.num_rows());
        held += batch.bytes();
        for (chunks, chunk) in columns.iter_mut().zip(batch.columns()) {
            chunks.push(chunk.clone());
        }
    }
    let join = |(field, chunks)| {
        join_widening_if_needed(compute, field, chunks).map_err(|it| as_does_not_fit(held, it))
    };
    let (fields, columns): (Vec<_>, Vec<_>) =
        schema.fields().iter().zip(columns).map(join).collect::<Result<_>>()?;
    let schema = Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()));
    // SAFETY: each column has all the rows, and its field's type.
    Ok(unsafe { DeviceBatch::new(schema, columns.into(), rows) })
}

/// Joins a column's chunks. Headers need not tell how much text or which categories it has, so a
/// type that cannot hold all the chunks together is replaced by the nearest one that can.
fn join_widening_if_needed(
    compute: &Compute,
    field: &FieldRef,
    chunks: Vec<DeviceColumn>,
) -> Result<(FieldRef, DeviceColumn)> {
    let refusal = match join_column(compute, field, &chunks) {
        Err(refusal @ Error::CannotMerge { .. }) => refusal,
        joined => return Ok((field.clone(), joined?)),
    };
    let retype = Retype { compute, exactness: &|_| Exactness::Checked };
    let with_all = |field| with_large_offsets(with_wide_keys(without_order(field)));
    let changes: [&dyn Fn(Field) -> Field; 4] =
        [&without_order, &with_wide_keys, &with_large_offsets, &with_all];
    for change in changes {
        let field = Arc::new(map_all(field, &change));
        let chunks = chunks.iter().map(|chunk| retype.column(chunk, field.data_type()));
        match join_column(compute, &field, &chunks.collect::<Result<Vec<_>>>()?) {
            Err(Error::CannotMerge { .. }) => {}
            joined => return Ok((field, joined?)),
        }
    }
    Err(refusal)
}

fn without_order(field: Field) -> Field {
    field.with_dict_is_ordered(false)
}

fn with_wide_keys(field: Field) -> Field {
    with_keys_for(field, usize::MAX)
}

fn with_large_offsets(field: Field) -> Field {
    let large = match field.data_type() {
        DataType::Utf8 => DataType::LargeUtf8,
        DataType::Binary => DataType::LargeBinary,
        DataType::List(item) => DataType::LargeList(item.clone()),
        _ => return field,
    };
    field.with_data_type(large)
}
