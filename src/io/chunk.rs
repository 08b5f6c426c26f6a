//! Some rows of a dataset, decoded or still in their file.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, make_array};
use arrow_buffer::{Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, SchemaRef};

use crate::error::Result;
use crate::transfer::{Description, Dictionaries};

/// A group keeps its stored columns' files open.
const MOST_FILES: usize = 64;

/// Values of one width, of which any thread can read any range.
pub(super) trait Flat: Send + Sync {
    /// Fills `out` with the values from this position on, in the host's byte order.
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()>;

    /// Tells the file that it keeps open from any other.
    fn file(&self) -> Option<usize>;
}

/// The layout of numbers, or of fixed-size lists of them: any bytes are valid, and need no decoding.
#[derive(Clone, Copy)]
pub(super) struct Plain {
    pub(super) values_a_row: usize,
    pub(super) width: usize,
}

impl Plain {
    pub(super) fn of(data_type: &DataType) -> Option<Self> {
        let (leaf, values_a_row) = match data_type {
            DataType::FixedSizeList(item, size) => (item.data_type(), usize::try_from(*size).ok()?),
            other => (other, 1),
        };
        Some(Self { values_a_row, width: leaf.primitive_width()? })
    }

    pub(super) fn row_bytes(self) -> usize {
        self.values_a_row * self.width
    }
}

/// A plain column that goes from its file straight into the staging ring.
#[derive(Clone)]
pub(super) struct Stored {
    pub(super) flat: Arc<dyn Flat>,
    pub(super) plain: Plain,
    pub(super) first_row: usize,
    pub(super) nulls: Option<NullBuffer>,
}

#[derive(Clone)]
pub(super) enum Values {
    Decoded(ArrayRef),
    Stored(Stored),
}

#[derive(Clone)]
pub(super) struct Chunk {
    pub(super) rows: usize,
    pub(super) columns: Vec<Values>,
}

/// Work for one thread. It gives chunks that follow each other.
pub(super) struct Part {
    /// How many columns each chunk has.
    pub(super) columns: usize,
    pub(super) decode: Box<dyn FnOnce() -> Result<Vec<Chunk>> + Send>,
}

/// Some rows to decode.
pub(super) struct Unit {
    /// They give neighbouring columns, in chunks of the same rows.
    pub(super) parts: Vec<Part>,
    /// Those of their rows that are wanted.
    pub(super) rows: Range<usize>,
    /// About the host memory that they take.
    pub(super) bytes: usize,
    /// Whether the parts only note places in the file, which is quicker than waking a thread.
    pub(super) is_quick: bool,
    /// The positions among those columns of the ones that are wanted, unless it is all in their order.
    pub(super) order: Option<Arc<[usize]>>,
}

impl Unit {
    pub(super) fn new(parts: Vec<Part>, rows: Range<usize>, bytes: usize) -> Self {
        Self { parts, rows, bytes, is_quick: false, order: None }
    }
}

/// Those of the next `len` rows that are wanted. `rest` then counts from the row after them.
pub(super) fn next_rows(rest: &mut Range<usize>, len: usize) -> Range<usize> {
    let rows = rest.start.min(len)..rest.end.min(len);
    *rest = rest.start - rows.start..rest.end - rows.end;
    rows
}

impl Values {
    pub(super) fn to_array(&self, data_type: &DataType, rows: usize) -> Result<ArrayRef> {
        let Stored { flat, plain, first_row, nulls } = match self {
            Self::Decoded(array) => return Ok(array.clone()),
            Self::Stored(stored) => stored,
        };
        let read = |bytes: &mut [u8]| flat.read(first_row * plain.values_a_row, bytes);
        let values = filled(rows * plain.row_bytes(), read)?;
        let array = ArrayData::builder(data_type.clone()).len(rows).nulls(nulls.clone());
        let array = match data_type {
            DataType::FixedSizeList(item, _) => {
                let items = ArrayData::builder(item.data_type().clone());
                array.add_child_data(
                    items.len(rows * plain.values_a_row).add_buffer(values).build()?,
                )
            }
            _ => array.add_buffer(values),
        };
        Ok(make_array(array.build()?))
    }
}

/// A buffer that is aligned for any value. It starts as zeros, which cost nothing until written.
pub(super) fn filled<E>(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<Buffer, E> {
    let mut words = vec![0_u128; len.div_ceil(16)];
    // SAFETY: the vector has these bytes, and any bytes are a `u128`.
    fill(unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), len) })?;
    Ok(Buffer::from_vec(words).slice_with_length(0, len))
}

impl Chunk {
    pub(super) fn of(rows: usize, arrays: impl IntoIterator<Item = ArrayRef>) -> Self {
        Self { rows, columns: arrays.into_iter().map(Values::Decoded).collect() }
    }

    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        let (start, len) = (rows.start, rows.len());
        let slice = |values: &Values| match values {
            _ if len == self.rows => values.clone(),
            Values::Decoded(array) => Values::Decoded(array.slice(start, len)),
            Values::Stored(stored) => Values::Stored(Stored {
                first_row: stored.first_row + start,
                nulls: stored.nulls.as_ref().map(|nulls| nulls.slice(start, len)),
                ..stored.clone()
            }),
        };
        Self { rows: len, columns: self.columns.iter().map(slice).collect() }
    }

    /// About what its decoded columns take, without the dictionaries of the chunk before.
    pub(super) fn decoded_bytes(&self, counted: &mut Dictionaries) -> usize {
        let arrays = self.columns.iter().filter_map(|values| match values {
            Values::Decoded(array) => Some(array),
            Values::Stored(_) => None,
        });
        Description::size_of(arrays, counted)
    }

    pub(super) fn stored_bytes(&self) -> usize {
        self.stored().map(|it| self.rows * it.plain.row_bytes()).fold(0, usize::saturating_add)
    }

    fn stored(&self) -> impl Iterator<Item = &Stored> {
        self.columns.iter().filter_map(|values| match values {
            Values::Decoded(_) => None,
            Values::Stored(stored) => Some(stored),
        })
    }

    pub(super) fn to_batch(&self, schema: &SchemaRef) -> Result<RecordBatch> {
        let columns = self.columns.iter().zip(schema.fields());
        let arrays = columns.map(|(values, field)| values.to_array(field.data_type(), self.rows));
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        Ok(RecordBatch::try_new_with_options(
            schema.clone(),
            arrays.collect::<Result<_>>()?,
            &options,
        )?)
    }
}

/// Cuts and gathers chunks into groups of about `limit` bytes. A group has at least one row.
pub(super) struct Groups<I> {
    chunks: I,
    limit: usize,
    counts_stored: bool,
    joins: bool,
    counted: Dictionaries,
    /// What is left of a chunk, and its bytes a row.
    rest: Option<Result<(Chunk, f64)>>,
}

impl<I> Groups<I> {
    pub(super) fn new(chunks: I, limit: usize, counts_stored: bool) -> Self {
        let counted = Dictionaries::default();
        Self { chunks, limit, counts_stored, joins: true, counted, rest: None }
    }

    /// Whether a group may take rows of several chunks.
    pub(super) fn joining(self, joins: bool) -> Self {
        Self { joins, ..self }
    }
}

impl<I: Iterator<Item = Result<Chunk>>> Iterator for Groups<I> {
    type Item = Result<Vec<Chunk>>;

    fn next(&mut self) -> Option<Self::Item> {
        let (mut group, mut room) = (Vec::new(), self.limit as f64);
        let mut files = HashSet::new();
        let mut weighed = |chunk: Chunk| {
            let stored = if self.counts_stored { chunk.stored_bytes() } else { 0 };
            let bytes = chunk.decoded_bytes(&mut self.counted).saturating_add(stored);
            let row_bytes = bytes as f64 / chunk.rows.max(1) as f64;
            (chunk, row_bytes)
        };
        while let Some(next) =
            self.rest.take().or_else(|| Some(self.chunks.next()?.map(&mut weighed)))
        {
            let (chunk, row_bytes) = match next {
                Ok(next) => next,
                Err(error) if group.is_empty() => return Some(Err(error)),
                // The rows before it come first.
                failure => {
                    self.rest = Some(failure);
                    break;
                }
            };
            files.extend(chunk.stored().next().and_then(|stored| stored.flat.file()));
            let fitting = match row_bytes {
                _ if files.len() > MOST_FILES => 0,
                0.0 => chunk.rows,
                _ => (room / row_bytes) as usize,
            };
            let taken = fitting.max(usize::from(group.is_empty())).min(chunk.rows);
            room -= taken as f64 * row_bytes;
            group.extend((taken > 0).then(|| chunk.slice(0..taken)));
            if taken < chunk.rows {
                self.rest = Some(Ok((chunk.slice(taken..chunk.rows), row_bytes)));
                break;
            }
            // The next chunk may be long in coming, so a finished group does not wait for it.
            if !group.is_empty() && (room < row_bytes || !self.joins) {
                break;
            }
        }
        (!group.is_empty()).then_some(Ok(group))
    }
}
