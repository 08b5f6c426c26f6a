//! Describes arrays as the buffers that an upload sends: slices are trimmed, offsets rebased, and
//! chunks joined. A single array is a column of one chunk.

mod compact;
mod dictionary;
mod lists;
mod rows;
mod runs;
mod unions;
mod view_rows;
mod views;

use arrow_array::types::{BinaryType, LargeBinaryType, LargeUtf8Type, Utf8Type};
use arrow_array::{Array, ArrayRef, BooleanArray, FixedSizeListArray, StructArray};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, Field, FieldRef};
use smallvec::{SmallVec, smallvec};

pub(crate) use self::dictionary::Dictionaries;
use self::rows::{ArraySlice, ColumnChunks, map_chunks};
use super::source::{Computed, Source};
use crate::codec::{BLOCK, Shape};
use crate::column::{DeviceColumn, Layout, Node, check_nesting};
use crate::error::{Error, Result};
use crate::system::Workers;

/// A column as it will be on the device. Its buffers are indices into the upload's sources.
#[derive(Clone)]
pub(super) enum ColumnDescription {
    New(Node<usize, ColumnDescription>),
    /// A dictionary that an earlier upload of the same stream has sent.
    Resident(DeviceColumn),
}

/// The columns of one upload, and the sources of their buffers.
#[derive(Default)]
pub(crate) struct Description<'workers> {
    pub(super) columns: Vec<ColumnDescription>,
    /// The sources that have not been taken for sending yet.
    unsent: Vec<Source>,
    /// The codec shape of each unsent source that is long enough to pack, with its index in
    /// `unsent`. The list has no order.
    shapes: Vec<(usize, Shape)>,
    unsent_bytes: usize,
    /// The number of sources that were taken before those in `unsent`.
    sent: usize,
    /// Batches often share dictionaries and view payloads, which are then sent once. Both are found
    /// by address, so every chunk's payload must live until the describing ends.
    pub(super) dictionaries: Dictionaries,
    payloads: views::Payloads,
    /// The threads that help to measure long columns of views.
    workers: Option<&'workers Workers>,
}

/// Rows of numbers, or of fixed-size lists of numbers, whose values are not in an Arrow array.
pub(crate) struct PlainPart {
    pub(crate) rows: usize,
    pub(crate) nulls: Option<NullBuffer>,
    pub(crate) values: Box<dyn Computed>,
}

/// The reason why a column cannot be described.
enum DescribeError {
    Invalid(&'static str),
    CannotMerge(&'static str),
    Failed(Box<Error>),
}

type DescribeResult<T> = Result<T, DescribeError>;

/// A node's buffers and children.
type BuffersAndChildren = DescribeResult<(SmallVec<[usize; 2]>, Vec<ColumnDescription>)>;

impl<'workers> Description<'workers> {
    /// Adds one column made of these chunks, which must be at least one and of one type.
    pub(crate) fn push<'a>(
        &mut self,
        chunks: impl IntoIterator<Item = &'a dyn Array>,
        field: Option<&Field>,
    ) -> Result<()> {
        let column = field.map_or("", |field| field.name());
        let chunks: ColumnChunks<'_> = chunks.into_iter().map(ArraySlice::all).collect();
        check_nesting(chunks[0].array.data_type(), column)?;
        let described = self.describe_node(&chunks, field).map_err(|error| match error {
            DescribeError::Invalid(rule) => {
                Error::InvalidArray { column: column.into(), reason: rule.into() }
            }
            DescribeError::CannotMerge(why) => {
                Error::CannotMerge { column: column.into(), reason: why.into() }
            }
            DescribeError::Failed(error) => *error,
        })?;
        self.columns.push(described);
        Ok(())
    }

    /// Adds a column of these parts, whose values must be as long as their rows of this type.
    pub(crate) fn push_plain(&mut self, data_type: &DataType, parts: Vec<PlainPart>) {
        let len = parts.iter().map(|part| part.rows).sum();
        let null_count =
            parts.iter().flat_map(|part| &part.nulls).map(NullBuffer::null_count).sum();
        let bits =
            parts.iter().map(|part| (part.rows, part.nulls.clone().map(NullBuffer::into_inner)));
        let validity = (null_count > 0).then(|| self.add(Source::join_bits(bits)));
        let buffers =
            smallvec![self.add_chain(parts.into_iter().map(|it| Source::Computed(it.values)))];
        let column =
            Node { validity, null_count: Some(null_count), ..Node::bare(data_type.clone(), len) };
        self.columns.push(ColumnDescription::New(match data_type {
            DataType::FixedSizeList(item, size) => {
                let items =
                    Node { buffers, ..Node::bare(item.data_type().clone(), len * *size as usize) };
                Node { children: vec![ColumnDescription::New(items)], ..column }
            }
            _ => Node { buffers, ..column },
        }));
    }

    /// Returns a description that reuses the dictionaries of the previous upload instead of sending
    /// them again.
    pub(super) fn following(earlier: &Dictionaries) -> Self {
        Self { dictionaries: earlier.next(), ..Self::default() }
    }

    /// Lets these workers help with the passes over long columns.
    pub(super) fn with_workers(self, workers: &'workers Workers) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Estimates the bytes that an upload of a batch's columns sends. `dictionaries` are those of
    /// the previous batch, which do not count. They are replaced by this batch's.
    pub(crate) fn size_of<'a>(
        columns: impl IntoIterator<Item = &'a ArrayRef>,
        dictionaries: &mut Dictionaries,
    ) -> usize {
        let mut fixed_bytes = 0;
        let mut others = None;
        for array in columns {
            if let Some(Layout::Fixed(width)) = Layout::of(array.data_type()) {
                fixed_bytes +=
                    width * array.len() + array.nulls().map_or(0, |nulls| nulls.len() / 8);
            } else {
                let others = others.get_or_insert_with(|| Self::following(dictionaries));
                // An invalid column is reported when it is uploaded.
                let _ = others.push([&**array], None);
            }
        }
        let Some(others) = others else { return fixed_bytes };
        *dictionaries = others.dictionaries;
        fixed_bytes + others.unsent_bytes
    }

    pub(super) fn unsent(&self) -> &[Source] {
        &self.unsent
    }

    pub(super) fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    /// Takes the sources that were added since the last call, and their codec shapes.
    pub(super) fn take_unsent(&mut self) -> (Vec<Source>, Vec<(usize, Shape)>) {
        self.sent += self.unsent.len();
        self.unsent_bytes = 0;
        (std::mem::take(&mut self.unsent), std::mem::take(&mut self.shapes))
    }

    /// Adds a source, and returns its index among all the sources of the upload.
    fn add(&mut self, source: Source) -> usize {
        self.unsent_bytes += source.len();
        self.unsent.push(source);
        self.sent + self.unsent.len() - 1
    }

    fn add_chain(&mut self, sources: impl IntoIterator<Item = Source>) -> usize {
        self.add(Source::chain(sources))
    }

    /// Describes one level of a column, and through [`Self::contents`] the levels below it.
    fn describe_node(
        &mut self,
        chunks: &[ArraySlice<'_>],
        field: Option<&Field>,
    ) -> DescribeResult<ColumnDescription> {
        if chunks.iter().any(|rows| rows.end() > rows.array.len()) {
            return Err(DescribeError::Invalid("a row points past the end of a child"));
        }
        let len = chunks.iter().try_fold(0_usize, |len, rows| len.checked_add(rows.len));
        let len = len.ok_or(DescribeError::CannotMerge("it has too many rows to count"))?;
        let nulls: SmallVec<[_; 1]> = chunks.iter().map(|rows| rows.nulls()).collect();
        let null_count = nulls.iter().flatten().map(NullBuffer::null_count).sum();
        let validity = (null_count > 0).then(|| {
            let parts = chunks.iter().zip(nulls);
            self.add(Source::join_bits(
                parts.map(|(rows, nulls)| (rows.len, nulls.map(NullBuffer::into_inner))),
            ))
        });
        let data_type = chunks[0].array.data_type();
        let (buffers, children) = self.contents(data_type, chunks, field)?;
        for (buffer, source) in buffers.iter().enumerate() {
            // A shared payload may have been sent already.
            if let Some(index) = source.checked_sub(self.sent)
                && self.unsent[index].len() >= BLOCK
                && let Some(shape) = Shape::of(data_type, buffer)
            {
                self.shapes.push((index, shape));
            }
        }
        let data_type = data_type.clone();
        Ok(ColumnDescription::New(Node {
            data_type,
            len,
            offset: 0,
            null_count: Some(null_count),
            validity,
            buffers,
            children,
        }))
    }

    fn contents(
        &mut self,
        data_type: &DataType,
        chunks: &[ArraySlice<'_>],
        field: Option<&Field>,
    ) -> BuffersAndChildren {
        match Layout::of(data_type).ok_or(DescribeError::Invalid("no such type exists"))? {
            Layout::Null => Ok((smallvec![], vec![])),
            Layout::Bits => {
                let bits = |rows: ArraySlice<'_>| {
                    Ok(rows.downcast::<BooleanArray>()?.values().slice(rows.start, rows.len))
                };
                let parts =
                    map_chunks(chunks, bits)?.into_iter().map(|bits| (bits.len(), Some(bits)));
                Ok((smallvec![self.add(Source::join_bits(parts))], vec![]))
            }
            Layout::Fixed(width) => {
                let values = map_chunks(chunks, |rows| rows.fixed(width).map(Source::Bytes))?;
                Ok((smallvec![self.add_chain(values)], vec![]))
            }
            Layout::Bytes(_) => match data_type {
                DataType::Utf8 => self.bytes::<Utf8Type>(chunks),
                DataType::Binary => self.bytes::<BinaryType>(chunks),
                DataType::LargeUtf8 => self.bytes::<LargeUtf8Type>(chunks),
                _ => self.bytes::<LargeBinaryType>(chunks),
            },
            Layout::Views => self.views(chunks),
            Layout::List(item, _) => match data_type {
                DataType::List(_) => self.list::<i32>(chunks, item),
                DataType::LargeList(_) => self.list::<i64>(chunks, item),
                _ => self.map(chunks, item),
            },
            Layout::ListView(item, _) => match data_type {
                DataType::ListView(_) => self.list_view::<i32>(chunks, item),
                _ => self.list_view::<i64>(chunks, item),
            },
            Layout::FixedList(item, size) => {
                let items = map_chunks(chunks, |rows| {
                    let items = rows.downcast::<FixedSizeListArray>()?.values();
                    Ok(ArraySlice::of(items, rows.start * size..rows.end() * size))
                })?;
                Ok((smallvec![], vec![self.describe_node(&items, Some(item))?]))
            }
            Layout::Struct(fields) => {
                let child = |(index, field): (usize, &FieldRef)| {
                    let column = map_chunks(chunks, |rows| {
                        Ok(rows.of_child(rows.downcast::<StructArray>()?.column(index)))
                    })?;
                    self.describe_node(&column, Some(field))
                };
                Ok((
                    smallvec![],
                    fields.iter().enumerate().map(child).collect::<DescribeResult<_>>()?,
                ))
            }
            Layout::SparseUnion(fields) => self.sparse_union(chunks, fields),
            Layout::DenseUnion(fields) => self.dense_union(chunks, fields),
            Layout::Dictionary { keys, .. } => {
                self.dictionary(chunks, keys, field.and_then(Field::dict_is_ordered) == Some(true))
            }
            Layout::RunEnds { ends, values } => self.runs(chunks, ends.data_type(), values),
        }
    }
}
