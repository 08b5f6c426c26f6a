//! Some rows of an array, and the arithmetic that moves offsets into them.

use std::ops::Range;

use arrow_array::{Array, FixedSizeBinaryArray, downcast_primitive_array};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer, ScalarBuffer};
use smallvec::SmallVec;

use super::{DescribeError, DescribeResult};

/// The parts of one column, in order. Most columns have one.
pub(super) type ColumnChunks<'a> = SmallVec<[ArraySlice<'a>; 1]>;

/// A slice that costs no allocation and no count of nulls.
#[derive(Clone, Copy)]
pub(super) struct ArraySlice<'a> {
    pub(super) array: &'a dyn Array,
    pub(super) start: usize,
    pub(super) len: usize,
}

impl<'a> ArraySlice<'a> {
    pub(super) fn all(array: &'a dyn Array) -> Self {
        Self::of(array, 0..array.len())
    }

    pub(super) fn of(array: &'a dyn Array, range: Range<usize>) -> Self {
        Self { array, start: range.start, len: range.len() }
    }

    /// The same rows of a child that has a row for each of its parent's.
    pub(super) fn within(self, child: &'a dyn Array) -> Self {
        Self { array: child, ..self }
    }

    pub(super) fn end(self) -> usize {
        self.start + self.len
    }

    pub(super) fn typed<A: 'static>(self) -> DescribeResult<&'a A> {
        let foreign = DescribeError::Invalid("it is not the array that arrow-rs has for its type");
        self.array.as_any().downcast_ref().ok_or(foreign)
    }

    /// These rows of a buffer that has a value for each row.
    pub(super) fn slice<T: ArrowNativeType>(self, values: &ScalarBuffer<T>) -> ScalarBuffer<T> {
        values.slice(self.start, self.len)
    }

    /// `None` where these rows have no null.
    pub(super) fn nulls(self) -> Option<NullBuffer> {
        let all = self.array.nulls()?;
        let count =
            |start, len| len - all.buffer().count_set_bits_offset(all.offset() + start, len);
        // A list's child is often sliced by only a few rows, and then those are fewer to count.
        let nulls = match self.len > all.len() / 2 {
            true => {
                all.null_count() - count(0, self.start) - count(self.end(), all.len() - self.end())
            }
            false => count(self.start, self.len),
        };
        // SAFETY: that is the number of nulls in these rows.
        (nulls > 0).then(|| unsafe {
            NullBuffer::new_unchecked(all.inner().slice(self.start, self.len), nulls)
        })
    }

    /// The bytes of rows of one width.
    pub(super) fn fixed(self, width: usize) -> DescribeResult<Buffer> {
        let array = self.array;
        let values = downcast_primitive_array!(
            array => array.values().inner(),
            _ => self.typed::<FixedSizeBinaryArray>()?.values(),
        );
        Ok(values.slice_with_length(self.start * width, self.len * width))
    }
}

pub(super) fn each<'a, T>(
    chunks: &[ArraySlice<'a>],
    part: impl FnMut(ArraySlice<'a>) -> DescribeResult<T>,
) -> DescribeResult<SmallVec<[T; 1]>> {
    chunks.iter().copied().map(part).collect()
}

/// Adds rows to the chunks, as part of the last one where they follow on from it.
pub(super) fn append<'a>(chunks: &mut ColumnChunks<'a>, rows: ArraySlice<'a>) {
    match chunks.last_mut() {
        Some(last) if std::ptr::addr_eq(last.array, rows.array) && last.end() == rows.start => {
            last.len += rows.len
        }
        _ => chunks.push(rows),
    }
}

/// Hands out consecutive ranges of a merged child, for as long as offsets of type `T` can name them.
#[derive(Default)]
pub(super) struct Placement(usize);

impl Placement {
    /// Where the next `len` items start.
    pub(super) fn place<T: ArrowNativeType>(&mut self, len: usize) -> DescribeResult<T> {
        let start = self.0;
        self.0 = self.0.saturating_add(len);
        match T::from_usize(self.0) {
            Some(_) => Ok(T::usize_as(start)),
            None => Err(DescribeError::CannotMerge("its offsets would overflow their type")),
        }
    }
}

/// The shortest range that covers some others.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    start: usize,
    end: usize,
}

impl Reach {
    pub(super) const NOTHING: Self = Self { start: usize::MAX, end: 0 };

    pub(super) fn cover(&mut self, start: usize, len: usize) {
        self.start = self.start.min(start);
        self.end = self.end.max(start.saturating_add(len));
    }

    pub(super) fn range(self) -> Range<usize> {
        self.start.min(self.end)..self.end
    }
}
