//! Uploading some chunks of rows as one batch.

use std::mem;
use std::sync::{Arc, OnceLock};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::Buffer;
use arrow_schema::{Field, SchemaRef};

use super::chunk::{ChunkColumn, PlainLayout, RowChunk, Stored, ValueReader};
use crate::call::Call;
use crate::column::DeviceBatch;
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::transfer::{
    BatchTransfer, Computed, Description, Dictionaries, Engine, Pending, PlainPart, Unit,
};

/// The first error in reading an upload's stored values. A source cannot fail, so the error is reported
/// once the upload has landed.
type ReadError = Arc<OnceLock<Error>>;

/// Values that the staging threads read from their file, straight into the ring.
struct StoredSource {
    stored: Stored,
    rows: usize,
    failure: ReadError,
}

impl Computed for StoredSource {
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

/// An array's values and their width, for a column whose other chunks are stored.
struct InMemory(Buffer, usize);

impl ValueReader for InMemory {
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.0[first * self.1..][..out.len()]);
        Ok(())
    }
}

/// How the loader's rows go to the device. Its chunks must have the schema's types.
pub(super) struct RowUpload {
    schema: SchemaRef,
    /// The dictionaries of the batch before.
    sent: Dictionaries,
}

impl RowUpload {
    pub(super) fn new(schema: SchemaRef) -> Self {
        Self { schema, sent: Dictionaries::default() }
    }
}

impl BatchTransfer for RowUpload {
    type In = RowChunk;
    type Out = DeviceBatch;

    fn direction(&self) -> Direction {
        Direction::Upload
    }

    /// The loader has sized its batches already, and its window counts only those.
    fn size(&mut self, _: &RowChunk) -> usize {
        0
    }

    fn submit(
        &mut self,
        engine: &Engine,
        call: &mut Call,
        units: &[Unit<RowChunk>],
    ) -> Result<Pending<Vec<DeviceBatch>>> {
        let [Unit { batches: chunks, .. }] = units else {
            unreachable!("each batch travels alone")
        };
        let failure = ReadError::default();
        let fields = self.schema.fields().iter().enumerate();
        let pending =
            engine.upload(call, fields, Some(&mut self.sent), |description, (index, field)| {
                describe_column(description, chunks, index, field, &failure)
            })?;
        let schema = self.schema.clone();
        let rows = chunks.iter().map(|chunk| chunk.rows).sum();
        let mut files: Vec<_> = chunks.iter().filter_map(|chunk| chunk.file.clone()).collect();
        files.dedup_by(|one, other| Arc::ptr_eq(one, other));
        Ok(pending.and_then(move |columns| {
            if let Some(error) = failure.get() {
                return Err(error.clone());
            }
            for file in &files {
                file.check_unchanged()?;
            }
            // SAFETY: each column has all the rows, and its field's type.
            Ok(vec![unsafe { DeviceBatch::new(schema, columns.into(), rows) }])
        }))
    }

    fn release_dictionaries(&mut self) -> bool {
        !mem::take(&mut self.sent).is_empty()
    }

    /// A batch keeps the size that was asked for, unless a column's type cannot hold that many rows.
    fn splits_after(&self, error: &Error) -> bool {
        matches!(error, Error::CannotMerge { .. })
    }

    /// Its file may turn out to be unreadable, or changed.
    fn may_fail_on_landing(&self, _: &RowChunk) -> bool {
        true
    }
}

/// Describes the column at `index` of all the chunks as one column.
fn describe_column(
    description: &mut Description,
    chunks: &[RowChunk],
    index: usize,
    field: &Field,
    failure: &ReadError,
) -> Result<()> {
    let data_type = field.data_type();
    let mut parts = Vec::with_capacity(chunks.len());
    for chunk in chunks {
        let column = match &chunk.columns[index] {
            deferred @ ChunkColumn::Deferred(_) => {
                ChunkColumn::Decoded(deferred.to_array(data_type, chunk.rows)?)
            }
            column => column.clone(),
        };
        parts.push((column, chunk.rows));
    }

    let as_plain = |&(ref column, rows): &(ChunkColumn, usize)| {
        let stored = as_stored(column)?;
        let nulls = stored.nulls.clone();
        let values = Box::new(StoredSource { stored, rows, failure: failure.clone() });
        Some(PlainPart { rows, nulls, values })
    };
    if parts.iter().any(|(column, _)| matches!(column, ChunkColumn::Stored(_)))
        && let Some(plain) = parts.iter().map(as_plain).collect()
    {
        description.push_plain(data_type, plain);
        return Ok(());
    }
    let arrays = parts.iter().map(|(column, rows)| column.to_array(data_type, *rows));
    let arrays = arrays.collect::<Result<Vec<ArrayRef>>>()?;
    description.push(arrays.iter().map(|array| &**array), Some(field))
}

/// Returns a column as stored values. A plain array can stand among those, unless its lists' items have nulls.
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
