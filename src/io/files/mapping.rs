//! Makes the dataset's columns from one file. The file's own columns are converted, and those that
//! it lacks are added.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{iter, mem};

use arrow_array::{ArrayRef, Int64Array, UInt8Array, new_null_array};
use arrow_schema::{DataType, FieldRef, Schema};
use arrow_select::take::take;

use super::convert::{ColumnConversion, is_alike};
use super::input::InputFile;
use super::opening::OpenedFile;
use super::pandas::NamedRange;
use super::plan::PlannedFile;
use super::reader::RowRanges;
use super::schema::{ColumnKey, keys_of};
use super::{FileResult, Problem};
use crate::error::Result;
use crate::io::chunk::{ChunkColumn, DecodeTask, DecodeUnit, Deferred, RowChunk, next_rows};
use crate::io::dataset::{DatasetUnits, least_bytes};
use crate::io::fields::unnamed;
use crate::tuning::files::MAX_EAGER_GROWTH;

pub(super) struct ColumnMapping {
    input: Arc<InputFile>,
    /// The columns that are read, in the file's order.
    read: Vec<ReadColumn>,
    /// The source of each of the dataset's columns.
    sources: Vec<ColumnSource>,
}

struct ReadColumn {
    position: usize,
    conversion: Option<Arc<ColumnConversion>>,
}

enum ColumnSource {
    /// The column is read from the file. This is its index among the columns that are read.
    Read(usize),
    /// The file lacks the column. Its rows count from the start of the file.
    Added(Deferred),
}

impl ColumnMapping {
    pub(super) fn new(
        schema: &Schema,
        keys: &[ColumnKey],
        file: &PlannedFile,
        opened: &OpenedFile,
    ) -> Result<Self> {
        let input = &opened.input;
        let own = opened.reader.schema();
        let positions: HashMap<ColumnKey, usize> =
            keys_of(own.fields()).into_iter().zip(0..).collect();
        let mut read = Vec::new();
        for (key, to) in keys.iter().zip(schema.fields()) {
            if let Some(&position) = positions.get(key) {
                let from = &own.fields()[position];
                let conversion = (!is_alike(from, to))
                    .then(|| ColumnConversion::new(from.clone(), to.clone()).into());
                read.push(ReadColumn { position, conversion });
            }
        }
        read.sort_by_key(|column| column.position);
        read.dedup_by_key(|column| column.position);
        let source = |(key, field): (&ColumnKey, &FieldRef)| match positions.get(key) {
            Some(&position) => {
                Ok(ColumnSource::Read(read.partition_point(|it| it.position < position)))
            }
            None => added(input, file, key, field).map(ColumnSource::Added),
        };
        let sources = input.guard(|| keys.iter().zip(schema.fields()).map(source).collect())?;
        Ok(Self { input: input.clone(), read, sources })
    }

    /// Returns the units that read these rows of a file as the dataset's columns. `file` is the
    /// file's index in the dataset. The columns for which `is_encoded` holds are left as pages.
    pub(super) fn units(
        self,
        mut opened: OpenedFile,
        file: usize,
        rows: RowRanges,
        window: usize,
        is_encoded: &[bool],
    ) -> DatasetUnits {
        for (source, _) in
            self.sources.iter().zip(is_encoded).filter(|(_, is_encoded)| **is_encoded)
        {
            if let ColumnSource::Read(rank) = source
                && let ReadColumn { position, conversion: None } = self.read[*rank]
            {
                opened.reader.leave_encoded(position);
            }
        }
        let positions = self.read.iter().map(|column| column.position).collect();
        let mapping = Arc::new(self);
        let (mut ranges, mut rest) = (rows.clone().into_iter(), 0..0);
        let mut units = opened.reader.units(positions, rows, window);
        Box::new(iter::from_fn(move || {
            let next =
                || units.next().map(|unit| unit.and_then(InputFile::check_unit_size)).transpose();
            let unit = mapping.input.guard(next).transpose()?;
            Some(unit.map(|unit| {
                let unit = mapping.with_conversions(unit);
                let mapping = mapping.clone();
                if Range::is_empty(&rest) {
                    rest = ranges.find(|rows| !rows.is_empty()).unwrap_or_default();
                }
                let mut row = rest.start;
                rest.start += unit.rows.len();
                let arrange = move |chunk: RowChunk| {
                    let rows = row..row + chunk.rows;
                    row = rows.end;
                    mapping.arrange_chunk(chunk, rows)
                };
                DecodeUnit { file, arrange: Box::new(arrange), ..unit }
            }))
        }))
    }

    /// Makes each task convert its columns too, so that the decoding threads do it, and only for
    /// the wanted rows.
    fn with_conversions(self: &Arc<Self>, mut unit: DecodeUnit) -> DecodeUnit {
        if self.read.iter().all(|column| column.conversion.is_none()) {
            return unit;
        }
        let mut first_column = 0;
        for DecodeTask { columns, decode } in mem::take(&mut unit.tasks) {
            let mapping = self.clone();
            let mut rest = unit.rows.clone();
            let ranks = first_column..first_column + columns;
            first_column = ranks.end;
            let convert = move |chunk: RowChunk| {
                let RowChunk { rows, columns, .. } = chunk.slice(next_rows(&mut rest, chunk.rows));
                let pairs = columns.into_iter().zip(&mapping.read[ranks.clone()]);
                let columns = pairs.map(|(values, column)| mapping.convert_column(values, column));
                Ok(RowChunk::new(rows, columns.collect::<Result<_>>()?))
            };
            let decode = move || decode()?.into_iter().map(convert).collect();
            unit.tasks.push(DecodeTask { columns, decode: Box::new(decode) });
        }
        DecodeUnit { rows: 0..unit.rows.len(), ..unit }
    }

    fn convert_column(&self, values: ChunkColumn, column: &ReadColumn) -> Result<ChunkColumn> {
        let Some(conversion) = column.conversion.clone() else { return Ok(values) };
        let row_bytes = match &values {
            ChunkColumn::Decoded(array) => {
                let bytes = self.input.guard(|| Ok(conversion.result_bytes(array)))?;
                if bytes / MAX_EAGER_GROWTH <= least_bytes(array.data_type(), array.len()) {
                    return self.input.guard(|| conversion.apply(array)).map(ChunkColumn::Decoded);
                }
                bytes.div_ceil(array.len().max(1))
            }
            _ => row_bytes(&conversion.from).max(row_bytes(&conversion.to)),
        };
        let input = self.input.clone();
        let make = move |rows: Range<usize>| {
            let array =
                values.slice(rows.clone()).to_array(conversion.from.data_type(), rows.len())?;
            input.guard(|| conversion.apply(&array))
        };
        Ok(ChunkColumn::Deferred(Deferred { make: Arc::new(make), first_row: 0, row_bytes }))
    }

    /// Puts a chunk's columns in the dataset's order, and adds those that the file lacks. `rows` is
    /// the chunk's range in the file.
    fn arrange_chunk(&self, chunk: RowChunk, rows: Range<usize>) -> RowChunk {
        let is_decoded =
            chunk.columns.iter().all(|values| matches!(values, ChunkColumn::Decoded(_)));
        let column = |source: &ColumnSource| match source {
            ColumnSource::Read(rank) => chunk.columns[*rank].clone(),
            ColumnSource::Added(added) => {
                ChunkColumn::Deferred(Deferred { first_row: rows.start, ..added.clone() })
            }
        };
        let columns = self.sources.iter().map(column).collect();
        RowChunk { rows: rows.len(), columns, file: (!is_decoded).then(|| self.input.clone() as _) }
    }
}

/// Returns the bytes of one row. Eight rows are measured, since one may take only a bit.
fn row_bytes(field: &FieldRef) -> usize {
    least_bytes(field.data_type(), 8).div_ceil(8)
}

/// Returns a column that the file lacks: a partition's value, the numbers of a pandas RangeIndex,
/// or nulls.
fn added(
    input: &Arc<InputFile>,
    file: &PlannedFile,
    key: &ColumnKey,
    field: &FieldRef,
) -> FileResult<Deferred> {
    type Make = Box<dyn Fn(Range<usize>) -> FileResult<ArrayRef> + Send + Sync>;
    let is_named = |name: &String| (name, 0) == (&key.0, key.1);
    let range = file.range.clone().filter(|it| is_named(&it.name));
    let partition = file.partitions.iter().find(|it| is_named(&it.key));
    let mut row_bytes = InputFile::check_size(row_bytes(field))?;
    let field = field.clone();
    let make: Make = match (range, partition) {
        (Some(NamedRange { start, step, .. }), _) => Box::new(move |rows| {
            // The product alone may overflow, but never the sum.
            let numbers = rows.map(|row| start.wrapping_add(step.wrapping_mul(row as i64)));
            let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(numbers));
            ColumnConversion::new(unnamed(&DataType::Int64).into(), field.clone()).apply(&numbers)
        }),
        (_, Some(partition)) => {
            let value = partition.to_array(&field)?;
            if !field.data_type().is_primitive() {
                row_bytes += partition.value.as_ref().map_or(0, String::len);
            }
            Box::new(move |rows| Ok(take(&value, &UInt8Array::from_value(0, rows.len()), None)?))
        }
        _ => Box::new(move |rows| {
            // arrow-rs panics where the type cannot have so many rows, as with narrow run ends.
            let nulls = AssertUnwindSafe(|| new_null_array(field.data_type(), rows.len()));
            catch_unwind(nulls).map_err(|_| {
                let name = field.name();
                let count = rows.len();
                Problem::Unsupported(format!(
                    "it lacks {name:?}, whose type cannot hold {count} nulls"
                ))
            })
        }),
    };
    let name = input.locator().name().to_owned();
    let make = move |rows| make(rows).map_err(|problem: Problem| problem.into_error(&name));
    Ok(Deferred { make: Arc::new(make), first_row: 0, row_bytes })
}
