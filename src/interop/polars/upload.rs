//! From a frame's columns, however they are chunked, to batches on the device.

use std::sync::Arc;
use std::{iter, slice};

use arrow_array::{ArrayRef, new_empty_array};
use arrow_schema::{Field, Schema};
use polars::prelude::{Column, DataFrame};
use polars_arrow::array::Array;

use super::Converted;
use super::field::arrow_field;
use super::origin::Origin;
use super::to_arrow::ToArrow;
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable};
use crate::error::Result;
use crate::transfer::{Description, Engine};

pub(super) fn upload_table(engine: &Engine, frame: &DataFrame) -> Result<DeviceTable> {
    upload(engine, frame.columns(), &common_chunk_ends(frame))
}

pub(crate) fn upload_merged(engine: &Engine, frame: &DataFrame) -> Result<DeviceBatch> {
    Ok(upload(engine, frame.columns(), &[frame.height()])?.into_batches().swap_remove(0))
}

pub(super) fn upload_column(engine: &Engine, column: &Column) -> Result<DeviceColumn> {
    Ok(upload(engine, slice::from_ref(column), &[column.len()])?.batches()[0].columns()[0].clone())
}

/// The rows at which every column ends a chunk. Cutting wherever any column does would multiply the
/// batches by the columns, and merging is free.
fn common_chunk_ends(frame: &DataFrame) -> Vec<usize> {
    let ends_of = |column: &Column| {
        let lens = column.as_series()?.chunk_lengths().filter(|&len| len > 0);
        Some(
            lens.scan(0, |end, len| {
                *end += len;
                Some(*end)
            })
            .collect::<Vec<_>>(),
        )
    };
    let common = frame.columns().iter().filter_map(ends_of).reduce(|mut common, ends| {
        common.retain(|end| ends.binary_search(end).is_ok());
        common
    });
    common.filter(|ends| !ends.is_empty()).unwrap_or_else(|| vec![frame.height()])
}

/// `ends` are where the batches end. Every column must end a chunk there, or be a scalar.
fn upload(engine: &Engine, columns: &[Column], ends: &[usize]) -> Result<DeviceTable> {
    let fields = columns.iter().map(|column| arrow_field(column.name(), column.dtype()));
    let schema = Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?));
    let lens: Vec<usize> =
        iter::once(&0).chain(ends).zip(ends).map(|(start, end)| end - start).collect();

    let mut converter = ToArrow::default();
    let mut cursors = Vec::with_capacity(columns.len());
    for (column, field) in columns.iter().zip(schema.fields()) {
        cursors.push(
            Cursor::new(column, field, &mut converter)
                .map_err(|refusal| refusal.of_column(field.name()))?,
        );
    }
    // Batch by batch, so that a batch's small buffers lie together on the device.
    let (mut description, mut chunks) = (Description::default(), Vec::new());
    for &len in &lens {
        for (cursor, field) in cursors.iter_mut().zip(schema.fields()) {
            cursor.take(len, field, &mut chunks);
            description.push(chunks.iter().map(|chunk| &**chunk), Some(field))?;
        }
    }

    let underway = engine.upload(description)?;
    let origins: Vec<_> = columns.iter().map(Origin::new).collect();
    let mut resident = engine.wait(underway)?.into_iter();
    let batch = |(position, &len): (usize, &usize)| {
        let columns =
            origins.iter().zip(&mut resident).map(|(origin, column)| origin.mark(column, position));
        // SAFETY: each column was converted to its field's type, and has `len` rows.
        unsafe { DeviceBatch::new(schema.clone(), columns.collect(), len) }
    };
    let batches = lens.iter().enumerate().map(batch).collect();
    Ok(DeviceTable::of_checked(schema, batches))
}

/// A column's rows as Arrow arrays, handed out from the front.
enum Cursor {
    Chunks(std::vec::IntoIter<ArrayRef>),
    /// Some rows of a scalar, to be sent again and again.
    Repeat(ArrayRef),
}

impl Cursor {
    fn new(column: &Column, field: &Field, converter: &mut ToArrow) -> Converted<Self> {
        let mut convert =
            |chunk: &dyn Array| converter.array(chunk, column.dtype(), field.data_type());
        if let Some(scalar) = column.as_scalar_column().filter(|scalar| !scalar.is_empty()) {
            // Balances the block's memory against the number of its repeats.
            let block = scalar.as_n_values_series(8 * scalar.len().isqrt()).rechunk();
            return convert(&*block.chunks()[0]).map(Self::Repeat);
        }
        let mut chunks: Vec<&dyn Array> =
            column.as_materialized_series().chunks().iter().map(|chunk| &**chunk).collect();
        // A column without rows keeps one chunk, which has its categories.
        let first = chunks.first().copied().filter(|_| column.is_empty());
        chunks.retain(|chunk| !chunk.is_empty());
        let chunks = chunks.into_iter().chain(first).map(convert);
        Ok(Self::Chunks(chunks.collect::<Converted<Vec<_>>>()?.into_iter()))
    }

    /// Replaces `out` with the chunks of the next `len` rows, at least one.
    fn take(&mut self, mut len: usize, field: &Field, out: &mut Vec<ArrayRef>) {
        out.clear();
        while len > 0 || out.is_empty() {
            let chunk = match self {
                Self::Chunks(chunks) => chunks.next().unwrap_or_else(|| {
                    assert_eq!(len, 0, "a frame's columns are equally long");
                    new_empty_array(field.data_type())
                }),
                Self::Repeat(block) if block.len() <= len => block.clone(),
                Self::Repeat(block) => block.slice(0, len),
            };
            len -= chunk.len();
            out.push(chunk);
        }
    }
}

/// Every chunk of every column, for the benchmark's baseline.
#[cfg(feature = "bench")]
pub(crate) fn arrow_chunks(frame: &DataFrame) -> Result<Vec<ArrayRef>> {
    let (mut converter, mut all, mut chunks) = (ToArrow::default(), Vec::new(), Vec::new());
    for column in frame.columns() {
        let field = arrow_field(column.name(), column.dtype())?;
        let cursor = Cursor::new(column, &field, &mut converter);
        cursor.map_err(|refusal| refusal.of_column(field.name()))?.take(
            column.len(),
            &field,
            &mut chunks,
        );
        all.append(&mut chunks);
    }
    Ok(all)
}
