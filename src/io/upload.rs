//! One group of chunks as one batch on the device.

use std::sync::{Arc, OnceLock};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::Buffer;
use arrow_schema::{Field, SchemaRef};

use super::chunk::{ChunkColumn, PlainLayout, RowChunk, Stored, ValueReader};
use crate::column::DeviceBatch;
use crate::error::{Error, Result};
use crate::transfer::{Computed, Description, Dictionaries, Engine, Pending, PlainPart};

/// The first read of an upload that failed. Staging cannot fail, so that is told when it has landed.
type Failure = Arc<OnceLock<Error>>;

struct Reading {
    stored: Stored,
    rows: usize,
    failure: Failure,
}

impl Computed for Reading {
    fn len(&self) -> usize {
        self.rows * self.stored.plain.row_bytes()
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        let Stored { flat, plain, first_row, .. } = &self.stored;
        if self.failure.get().is_none()
            && let Err(error) =
                flat.read(first_row * plain.values_per_row + start / plain.width, out)
        {
            let _ = self.failure.set(error);
        }
    }
}

struct InMemory(Buffer, usize);

impl ValueReader for InMemory {
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.0[first * self.1..][..out.len()]);
        Ok(())
    }
}

/// The chunks must have the schema's types. `sent` are the dictionaries of the batch before.
pub(super) fn start(
    engine: &Engine,
    schema: &SchemaRef,
    group: &[RowChunk],
    sent: Option<&mut Dictionaries>,
) -> Result<Pending<DeviceBatch>> {
    let (failure, rows) = (Failure::default(), group.iter().map(|chunk| chunk.rows).sum());
    let describe = |description: &mut Description, (index, field): (usize, &Arc<Field>)| {
        let made = |chunk: &RowChunk| match &chunk.columns[index] {
            values @ ChunkColumn::Deferred(_) => {
                values.to_array(field.data_type(), chunk.rows).map(ChunkColumn::Decoded)
            }
            values => Ok(values.clone()),
        };
        let parts = group.iter().map(made).collect::<Result<Vec<_>>>()?;
        let column = || parts.iter().zip(group.iter().map(|chunk| chunk.rows));
        let is_any_stored = column().any(|(values, _)| matches!(values, ChunkColumn::Stored(_)));
        let part = |(values, rows): (&ChunkColumn, usize)| {
            let stored = as_stored(values)?;
            let nulls = stored.nulls.clone();
            Some(PlainPart {
                rows,
                nulls,
                values: Box::new(Reading { stored, rows, failure: failure.clone() }),
            })
        };
        if let Some(parts) = is_any_stored.then(|| column().map(part).collect()).flatten() {
            description.push_plain(field.data_type(), parts);
            return Ok(());
        }
        let arrays = column().map(|(values, rows)| values.to_array(field.data_type(), rows));
        let arrays = arrays.collect::<Result<Vec<ArrayRef>>>()?;
        description.push(arrays.iter().map(|array| &**array), Some(field))
    };
    let pending = engine.upload(schema.fields().iter().enumerate(), sent, describe)?;
    let schema = schema.clone();
    let mut files: Vec<_> = group.iter().filter_map(|chunk| chunk.file.clone()).collect();
    files.dedup_by(|one, other| Arc::ptr_eq(one, other));
    Ok(pending.and_then(move |columns| {
        if let Some(error) = failure.get() {
            return Err(error.clone());
        }
        files.iter().try_for_each(|file| file.check_unchanged())?;
        // SAFETY: each column has all the rows, and its field's type.
        Ok(unsafe { DeviceBatch::new(schema, columns.into(), rows) })
    }))
}

/// A plain array can stand among stored parts, unless the items of its lists have nulls.
fn as_stored(values: &ChunkColumn) -> Option<Stored> {
    let array = match values {
        ChunkColumn::Stored(stored) => return Some(stored.clone()),
        ChunkColumn::Decoded(array) => array,
        ChunkColumn::Deferred(_) => return None,
    };
    let plain = PlainLayout::of(array.data_type())?;
    let leaf = match array.as_fixed_size_list_opt() {
        Some(lists) => Some(lists.values()).filter(|items| items.null_count() == 0)?,
        None => array,
    };
    let flat = Arc::new(InMemory(leaf.to_data().buffers()[0].clone(), plain.width));
    Some(Stored { flat, plain, first_row: 0, nulls: array.nulls().cloned() })
}
