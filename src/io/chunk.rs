//! Chunks of a dataset's rows, and the units of work that produce them.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, make_array};
use arrow_buffer::{Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, SchemaRef};

use super::pages::Encoded;
use crate::error::{Error, Result};
use crate::transfer::{Description, Dictionaries};

/// Reads values of one width from a file. Any thread can read any range of them.
pub(super) trait ValueReader: Send + Sync {
    /// Fills `out` with the values from this position on, in the host's byte order.
    fn read(&self, first: usize, out: &mut [u8]) -> Result<()>;
}

/// A file from which some columns have yet to be read.
pub(super) trait OpenFile: Send + Sync {
    /// Fails if the file has been written since it was opened, since the reads could then mix two
    /// versions.
    fn check_unchanged(&self) -> Result<()>;
}

/// The layout of numbers, or of fixed-size lists of numbers. Any bytes are valid values, so they
/// need no decoding.
#[derive(Clone, Copy)]
pub(super) struct PlainLayout {
    pub(super) values_per_row: usize,
    pub(super) width: usize,
}

impl PlainLayout {
    pub(super) fn of(data_type: &DataType) -> Option<Self> {
        let (leaf, values_per_row) = match data_type {
            DataType::FixedSizeList(item, size) => (item.data_type(), usize::try_from(*size).ok()?),
            other => (other, 1),
        };
        Some(Self { values_per_row, width: leaf.primitive_width()? })
    }

    pub(super) fn row_bytes(self) -> usize {
        self.values_per_row * self.width
    }
}

/// A column of a [`PlainLayout`] that is still in its file. It is read straight into the staging
/// ring.
#[derive(Clone)]
pub(super) struct Stored {
    pub(super) flat: Arc<dyn ValueReader>,
    pub(super) plain: PlainLayout,
    pub(super) first_row: usize,
    pub(super) nulls: Option<NullBuffer>,
}

/// A column that is computed only for the rows of one batch, since a chunk can be larger than
/// memory.
#[derive(Clone)]
pub(super) struct Deferred {
    pub(super) make: Arc<dyn Fn(Range<usize>) -> Result<ArrayRef> + Send + Sync>,
    pub(super) first_row: usize,
    pub(super) row_bytes: usize,
}

/// One column of a [`RowChunk`].
#[derive(Clone)]
pub(super) enum ChunkColumn {
    Decoded(ArrayRef),
    Stored(Stored),
    Deferred(Deferred),
    /// Its pages are still in their file, for the device to decode.
    Encoded(Encoded),
}

/// Consecutive rows of a dataset, each column of which is decoded or still in its file.
#[derive(Clone)]
pub(super) struct RowChunk {
    pub(super) rows: usize,
    pub(super) columns: Vec<ChunkColumn>,
    /// The file, which stays open for the columns that are not decoded.
    pub(super) file: Option<Arc<dyn OpenFile>>,
}

/// The work of one thread, which produces consecutive chunks of some columns.
pub(super) struct DecodeTask {
    /// The number of columns in each chunk.
    pub(super) columns: usize,
    pub(super) decode: Box<dyn FnOnce() -> Result<Vec<RowChunk>> + Send>,
}

/// A range of one file's rows, and the tasks that decode them.
pub(super) struct DecodeUnit {
    /// The tasks produce neighbouring columns, in chunks of the same rows.
    pub(super) tasks: Vec<DecodeTask>,
    /// The rows that are wanted, among those that the tasks produce.
    pub(super) rows: Range<usize>,
    /// An estimate of the host memory that the decoded rows take.
    pub(super) bytes: usize,
    pub(super) effort: Effort,
    /// The index of the unit's file in the dataset.
    pub(super) file: usize,
    pub(super) arrange: Arrange,
}

/// What a unit's tasks do, which decides who runs them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// They only note positions in the file, which is quicker than waking a thread.
    Positions,
    /// They read headers, which takes about as long as staging a chunk. A device's workers are awake already, and
    /// no long decode holds them up.
    Headers,
    Decoding,
}

/// Turns the columns that were read into those of the dataset, for each of a unit's chunks in turn.
pub(super) type Arrange = Box<dyn FnMut(RowChunk) -> RowChunk + Send>;

impl DecodeUnit {
    pub(super) fn new(tasks: Vec<DecodeTask>, rows: Range<usize>, bytes: usize) -> Self {
        Self {
            tasks,
            rows,
            bytes,
            effort: Effort::Decoding,
            file: 0,
            arrange: Box::new(|chunk| chunk),
        }
    }
}

/// Returns which of the next `len` rows lie in `rest`, and makes `rest` count from the row after
/// them.
pub(super) fn next_rows(rest: &mut Range<usize>, len: usize) -> Range<usize> {
    let rows = rest.start.min(len)..rest.end.min(len);
    *rest = rest.start - rows.start..rest.end - rows.end;
    rows
}

impl ChunkColumn {
    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        let start = rows.start;
        let len = rows.len();
        match self {
            Self::Decoded(array) => Self::Decoded(array.slice(start, len)),
            Self::Stored(stored) => Self::Stored(Stored {
                first_row: stored.first_row + start,
                nulls: stored.nulls.as_ref().map(|nulls| nulls.slice(start, len)),
                ..stored.clone()
            }),
            Self::Deferred(deferred) => Self::Deferred(Deferred {
                first_row: deferred.first_row + start,
                ..deferred.clone()
            }),
            Self::Encoded(encoded) => {
                Self::Encoded(Encoded { first_row: encoded.first_row + start, ..encoded.clone() })
            }
        }
    }

    /// Returns the column as an array, reading or computing it if that is still to do.
    pub(super) fn to_array(&self, data_type: &DataType, rows: usize) -> Result<ArrayRef> {
        let Stored { flat, plain, first_row, nulls } = match self {
            Self::Decoded(array) => return Ok(array.clone()),
            Self::Deferred(Deferred { make, first_row, .. }) => {
                return make(*first_row..first_row + rows);
            }
            Self::Stored(stored) => stored,
            Self::Encoded(_) => {
                return Err(Error::Internal { reason: "the host was given the device's pages" });
            }
        };
        let read = |bytes: &mut [u8]| flat.read(first_row * plain.values_per_row, bytes);
        let values = aligned_buffer(rows * plain.row_bytes(), read)?;
        let array = ArrayData::builder(data_type.clone()).len(rows).nulls(nulls.clone());
        let array = match data_type {
            DataType::FixedSizeList(item, _) => {
                let items = ArrayData::builder(item.data_type().clone());
                array.add_child_data(
                    items.len(rows * plain.values_per_row).add_buffer(values).build()?,
                )
            }
            _ => array.add_buffer(values),
        };
        Ok(make_array(array.build()?))
    }
}

/// Allocates a buffer that is aligned for any value, and lets `fill` write it. It starts as zeros,
/// which cost nothing until they are written.
pub(super) fn aligned_buffer<E>(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<Buffer, E> {
    let mut words = vec![0_u128; len.div_ceil(16)];
    // SAFETY: the vector has these bytes, and any bytes are a `u128`.
    fill(unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), len) })?;
    Ok(Buffer::from_vec(words).slice_with_length(0, len))
}

impl RowChunk {
    pub(super) fn new(rows: usize, columns: Vec<ChunkColumn>) -> Self {
        Self { rows, columns, file: None }
    }

    pub(super) fn of(rows: usize, arrays: impl IntoIterator<Item = ArrayRef>) -> Self {
        Self::new(rows, arrays.into_iter().map(ChunkColumn::Decoded).collect())
    }

    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        if rows.len() == self.rows {
            return self.clone();
        }
        let columns = self.columns.iter().map(|values| values.slice(rows.clone())).collect();
        Self { rows: rows.len(), columns, file: self.file.clone() }
    }

    pub(super) fn has_decoded(&self) -> bool {
        self.columns.iter().any(|values| matches!(values, ChunkColumn::Decoded(_)))
    }

    /// Estimates the bytes of the decoded columns, without the dictionaries that the previous chunk
    /// had too.
    pub(super) fn decoded_bytes(&self, counted: &mut Dictionaries) -> usize {
        let arrays = self.columns.iter().filter_map(|values| match values {
            ChunkColumn::Decoded(array) => Some(array),
            _ => None,
        });
        Description::size_of(arrays, counted)
    }

    /// Returns the bytes that the deferred columns will take, and the stored ones if
    /// `counts_stored`.
    pub(super) fn unread_bytes(&self, counts_stored: bool) -> usize {
        let row_bytes = self.columns.iter().map(|values| match values {
            ChunkColumn::Stored(stored) if counts_stored => stored.plain.row_bytes(),
            ChunkColumn::Deferred(deferred) => deferred.row_bytes,
            _ => 0,
        });
        row_bytes.fold(0, usize::saturating_add).saturating_mul(self.rows)
    }

    /// Estimates the bytes that the encoded columns will take.
    pub(super) fn encoded_bytes(&self) -> f64 {
        let bytes = self.columns.iter().map(|values| match values {
            ChunkColumn::Encoded(encoded) => encoded.decoded_bytes(self.rows),
            _ => 0.0,
        });
        bytes.sum()
    }

    pub(super) fn to_batch(&self, schema: &SchemaRef) -> Result<RecordBatch> {
        let columns = self.columns.iter().zip(schema.fields());
        let arrays = columns.map(|(values, field)| values.to_array(field.data_type(), self.rows));
        let arrays = arrays.collect::<Result<_>>()?;
        if let Some(file) = &self.file {
            file.check_unchanged()?;
        }
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        Ok(RecordBatch::try_new_with_options(schema.clone(), arrays, &options)?)
    }
}
