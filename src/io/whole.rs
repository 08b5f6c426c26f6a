//! A whole dataset as one batch.

use std::mem;

use super::collect::join_column;
use super::dataset::WINDOW;
use super::{Dataset, LoadBatches, LoadOptions};
use crate::column::{DeviceBatch, DeviceColumn};
use crate::completion::WhenShort;
use crate::compute::Compute;
use crate::error::{Error, MemoryKind, Result};
use crate::system::{MIB, memory_limit};

/// What needs no decoding and no cast lands where it stays. The rest arrives in batches, which are
/// joined one column at a time.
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
    let free =
        if engine.terms.when_short == WhenShort::Fail { engine.device_room() } else { budget };
    if needed > free {
        return Err(Error::DoesNotFit { needed, free, budget });
    }

    let window = (memory_limit() / 16).clamp(WINDOW, 1024 * MIB);
    let mut columns: Vec<Vec<DeviceColumn>> = vec![Vec::new(); schema.fields().len()];
    let (mut rows, mut held) = (0_usize, 0);
    let ran_out = |held: usize, error| match error {
        Error::OutOfMemory { memory: MemoryKind::Device, asked, free, budget, .. } => {
            Error::DoesNotFit { needed: asked.saturating_add(held), free: free + held, budget }
        }
        other => other,
    };
    for batch in LoadBatches::start(compute, dataset, options, window, is_cast, true)? {
        let batch = batch.map_err(|error| ran_out(held, error))?;
        (rows, held) = (rows.saturating_add(batch.num_rows()), held + batch.bytes());
        columns.iter_mut().zip(batch.columns()).for_each(|(all, chunk)| all.push(chunk.clone()));
    }
    let join = |(field, chunks)| {
        join_column(compute, field, &mem::take::<Vec<_>>(chunks))
            .map_err(|error| ran_out(held, error))
    };
    let columns = schema.fields().iter().zip(&mut columns).map(join).collect::<Result<_>>()?;
    // SAFETY: each column has all the rows, and its field's type.
    Ok(unsafe { DeviceBatch::new(schema, columns, rows) })
}
