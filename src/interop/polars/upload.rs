//! Uploads a frame's columns as batches, however they are chunked.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{iter, mem, slice};

use arrow_array::{ArrayRef, new_empty_array};
use arrow_schema::{Field, Schema};
use polars::prelude::{Column, DataFrame, DataType, Series};
use polars_arrow::array::Array;

use super::Refusal;
use super::field::arrow_field;
use super::origin::origin_of;
use super::to_arrow::ToArrow;
use crate::call::Call;
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Origin, Tabular};
use crate::error::Result;
use crate::transfer::{Description, Engine, Pending};

pub(super) fn upload_table(
    engine: &Engine,
    call: &mut Call,
    frame: &DataFrame,
) -> Result<Pending<DeviceTable>> {
    upload(engine, call, frame.columns(), &common_chunk_ends(frame))
}

pub(crate) fn upload_merged(
    engine: &Engine,
    call: &mut Call,
    frame: &DataFrame,
) -> Result<Pending<DeviceBatch>> {
    Ok(upload(engine, call, frame.columns(), &[frame.height()])?.map(Tabular::from_table))
}

pub(super) fn upload_column(
    engine: &Engine,
    call: &mut Call,
    column: &Column,
) -> Result<Pending<DeviceColumn>> {
    Ok(upload(engine, call, slice::from_ref(column), &[column.len()])?.map(Tabular::from_table))
}

/// Returns the rows at which every column ends a chunk. Cutting wherever any column does would
/// multiply the batches by the columns, and merging is free.
fn common_chunk_ends(frame: &DataFrame) -> Vec<usize> {
    if frame.columns().iter().all(|column| column.n_chunks() == 1) {
        return vec![frame.height()];
    }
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
fn upload(
    engine: &Engine,
    call: &mut Call,
    columns: &[Column],
    ends: &[usize],
) -> Result<Pending<DeviceTable>> {
    let fields = columns.iter().map(|column| arrow_field(column.name(), column.dtype()));
    let schema = Arc::new(Schema::new(fields.collect::<Result<Vec<_>>>()?));
    let lens: Vec<usize> =
        iter::once(&0).chain(ends).zip(ends).map(|(start, end)| end - start).collect();

    let mut converter = ToArrow::default();
    let mut chunks = Vec::new();
    let mut cursors = columns.iter().map(ColumnCursor::new).collect::<Result<Vec<_>>>()?;
    // The steps go batch by batch, so that a batch's small buffers lie together on the device.
    let steps = lens.iter().flat_map(|&len| (0..columns.len()).map(move |index| (len, index)));
    let describe = |description: &mut Description, (len, index): (usize, usize)| {
        let field = schema.field(index);
        cursors[index].take(len, field, &mut converter, &mut chunks)?;
        description.push(chunks.iter().map(|chunk| &**chunk), Some(field))
    };
    engine.upload_into(call, steps, None, describe, |resident| {
        let origins = columns.iter().zip(schema.fields()).map(|(it, field)| origin_of(it, field));
        let origins: Vec<_> = origins.collect();
        let mut resident = resident.into_iter();
        let batch = |(batch, &len): (usize, &usize)| {
            let columns = origins.iter().zip(&mut resident).map(|(origin, mut column)| {
                column.origin = Some(Arc::new(Origin { batch, ..origin.clone() }));
                column
            });
            // SAFETY: each column was converted to its field's type, and has `len` rows.
            unsafe { DeviceBatch::new(schema.clone(), columns.collect(), len) }
        };
        let batches = lens.iter().enumerate().map(batch).collect();
        DeviceTable::from_checked(schema.clone(), batches)
    })
}

/// A column's rows, handed out from the front as Arrow arrays.
struct ColumnCursor<'a> {
    dtype: &'a DataType,
    rest: Rest<'a>,
}

enum Rest<'a> {
    Chunks(slice::Iter<'a, Box<dyn Array>>),
    /// A block of copies of a scalar, which is sent as often as needed.
    Repeat(Series),
}

impl<'a> ColumnCursor<'a> {
    fn new(column: &'a Column) -> Result<Self> {
        // Polars panics where it cannot write a scalar out, as for one that nests BinaryOffset.
        let rest = catch_unwind(AssertUnwindSafe(|| {
            match column.as_scalar_column().filter(|scalar| !scalar.is_empty()) {
                // The square root balances the block's memory against the number of its repeats.
                Some(scalar) => {
                    Rest::Repeat(scalar.as_n_values_series(8 * scalar.len().isqrt()).rechunk())
                }
                None => Rest::Chunks(column.as_materialized_series().chunks().iter()),
            }
        }));
        let refusal =
            |_| Refusal("Polars cannot write out this scalar".into()).of_column(column.name());
        Ok(Self { dtype: column.dtype(), rest: rest.map_err(refusal)? })
    }

    /// Replaces `out` with the chunks of the next `len` rows, at least one.
    fn take(
        &mut self,
        mut len: usize,
        field: &Field,
        converter: &mut ToArrow,
        out: &mut Vec<ArrayRef>,
    ) -> Result<()> {
        let mut convert = |chunk: &dyn Array| {
            converter
                .array(chunk, self.dtype, field.data_type())
                .map_err(|refusal| refusal.of_column(field.name()))
        };
        out.clear();
        match &mut self.rest {
            Rest::Chunks(chunks) => {
                // Even without rows one chunk is taken, since it has the categories.
                while (len > 0 || out.is_empty())
                    && let Some(chunk) = chunks.next()
                {
                    len -= chunk.len();
                    out.push(convert(&**chunk)?);
                }
            }
            Rest::Repeat(block) => {
                let block = convert(&*block.chunks()[0])?;
                out.resize(len / block.len(), block.clone());
                out.push(block.slice(0, mem::take(&mut len) % block.len()));
            }
        }
        assert_eq!(len, 0, "a frame's columns are equally long");
        if out.is_empty() {
            out.push(new_empty_array(field.data_type()));
        }
        Ok(())
    }
}

/// Every chunk of every column, for the benchmark's baseline.
#[cfg(feature = "raw")]
pub(crate) fn arrow_chunks(frame: &DataFrame) -> Result<Vec<ArrayRef>> {
    let (mut converter, mut all, mut chunks) = (ToArrow::default(), Vec::new(), Vec::new());
    for column in frame.columns() {
        let field = arrow_field(column.name(), column.dtype())?;
        ColumnCursor::new(column)?.take(column.len(), &field, &mut converter, &mut chunks)?;
        all.append(&mut chunks);
    }
    Ok(all)
}
