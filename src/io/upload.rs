//! Uploading some chunks of rows as one batch.

use std::sync::{Arc, OnceLock};
use std::{iter, mem};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_buffer::Buffer;
use arrow_schema::{Field, SchemaRef};

use super::chunk::{ChunkColumn, PlainLayout, RowChunk, Stored, ValueReader};
use super::pages::{PageDecoder, PendingColumns};
use crate::call::Call;
use crate::column::DeviceColumn;
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::transfer::{
    BatchTransfer, Computed, Description, Dictionaries, Engine, Pending, PlainPart, Unit,
};

/// The first error in reading an upload's stored values. A source cannot fail, so the error is reported
/// once the upload has landed.
pub(super) type ReadError = Arc<OnceLock<Error>>;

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
    pages: Option<PageDecoder>,
}

/// A batch whose upload has landed.
pub(super) struct LandedRows {
    pub(super) rows: usize,
    /// The dataset's columns, of which those that the device decodes are missing.
    pub(super) columns: Vec<Option<DeviceColumn>>,
    pub(super) decoding: Option<PendingColumns>,
}

impl RowUpload {
    pub(super) fn new(schema: SchemaRef, pages: Option<PageDecoder>) -> Self {
        Self { schema, sent: Dictionaries::default(), pages }
    }
}

impl BatchTransfer for RowUpload {
    type In = RowChunk;
    /// The device may refuse a batch's pages, which is no failure of a transfer.
    type Out = Result<LandedRows>;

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
    ) -> Result<Pending<Vec<Self::Out>>> {
        let [Unit { batches: chunks, .. }] = units else {
            unreachable!("each batch travels alone")
        };
        let failure = ReadError::default();
        let Self { schema, sent, pages: decoder } = self;
        let mut pages = match decoder.as_ref().map(|it| it.plan(chunks, &failure)).transpose() {
            Ok(pages) => pages,
            Err(refusal) => {
                return engine.upload_into(
                    call,
                    iter::empty(),
                    None,
                    |_, ()| Ok(()),
                    |_| vec![Err(refusal)],
                );
            }
        };

        // The host's columns are described one by one, and then the pages.
        let is_on_host = |&index: &usize| decoder.as_ref().is_none_or(|it| !it.decodes(index));
        let on_host: Vec<_> = (0..schema.fields().len()).filter(is_on_host).collect();
        let parts = on_host.iter().map(Some).chain(pages.is_some().then_some(None));
        let describe = |description: &mut Description, index: Option<&usize>| match (
            index,
            decoder.as_ref().zip(pages.as_mut()),
        ) {
            (Some(&index), _) => {
                describe_column(description, chunks, index, schema.field(index), &failure)
            }
            (None, pages) => {
                pages.map_or(Ok(()), |(decoder, pages)| decoder.describe(pages, description))
            }
        };
        let mut for_decoding = Vec::new();
        let pending = engine.upload_into(call, parts, Some(sent), describe, |mut uploaded| {
            for_decoding = uploaded.split_off(on_host.len());
            let mut columns = vec![None; schema.fields().len()];
            for (&index, column) in on_host.iter().zip(uploaded) {
                columns[index] = Some(column);
            }
            columns
        })?;
        let decoding =
            decoder.as_mut().zip(pages).map(|(it, pages)| it.start(pages, for_decoding, &pending));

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
            Ok(vec![Ok(LandedRows { rows, columns, decoding })])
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
        ChunkColumn::Deferred(_) | ChunkColumn::Encoded(_) => return None,
    };
    let plain = PlainLayout::of(array.data_type())?;
    let leaf = match array.as_fixed_size_list_opt() {
        Some(lists) => Some(lists.values()).filter(|items| items.null_count() == 0)?,
        None => array,
    };
    let flat = Arc::new(InMemory(leaf.to_data().buffers()[0].clone(), plain.width));
    Some(Stored { flat, plain, first_row: 0, nulls: array.nulls().cloned() })
}
