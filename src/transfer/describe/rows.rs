//! Slices of arrays, and the arithmetic that rebases offsets into them.

use std::ops::Range;

use arrow_array::{Array, FixedSizeBinaryArray, downcast_primitive_array};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer, ScalarBuffer};
use smallvec::SmallVec;

use super::{DescribeError, DescribeResult};

/// The chunks of one column, in order. Most columns have one.
pub(super) type ColumnChunks<'a> = SmallVec<[ArraySlice<'a>; 1]>;

/// A slice of an array that, unlike `Array::slice`, neither allocates nor counts nulls.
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

    /// Returns the same rows of a child that has one row for each row of its parent.
    pub(super) fn of_child(self, child: &'a dyn Array) -> Self {
        Self { array: child, ..self }
    }

    pub(super) fn end(self) -> usize {
        self.start + self.len
    }

    pub(super) fn downcast<A: 'static>(self) -> DescribeResult<&'a A> {
        let foreign = DescribeError::Invalid("it is not the array that arrow-rs has for its type");
        self.array.as_any().downcast_ref().ok_or(foreign)
    }

    /// Returns these rows of a buffer that has one value for each row.
    pub(super) fn slice<T: ArrowNativeType>(self, values: &ScalarBuffer<T>) -> ScalarBuffer<T> {
        values.slice(self.start, self.len)
    }

    /// Returns the validity of these rows, or `None` if none of them is null.
    pub(super) fn nulls(self) -> Option<NullBuffer> {
        let all = self.array.nulls()?;
        let count =
            |start, len| len - all.buffer().count_set_bits_offset(all.offset() + start, len);
        // A slice of a list's child often omits only a few rows, which are quicker to count.
        let nulls = if self.len == all.len() {
            all.null_count()
        } else if self.len > all.len() / 2 {
            all.null_count() - count(0, self.start) - count(self.end(), all.len() - self.end())
        } else {
            count(self.start, self.len)
        };
        // SAFETY: that is the number of nulls in these rows.
        (nulls > 0).then(|| unsafe {
            NullBuffer::new_unchecked(all.inner().slice(self.start, self.len), nulls)
        })
    }

    /// Returns the bytes of these rows, for a type of fixed width.
    pub(super) fn fixed(self, width: usize) -> DescribeResult<Buffer> {
        let array = self.array;
        let values = downcast_primitive_array!(
            array => array.values().inner(),
            _ => self.downcast::<FixedSizeBinaryArray>()?.values(),
        );
        Ok(values.slice_with_length(self.start * width, self.len * width))
    }
}

pub(super) fn map_chunks<'a, T>(
    chunks: &[ArraySlice<'a>],
    mut part: impl FnMut(ArraySlice<'a>) -> DescribeResult<T>,
) -> DescribeResult<SmallVec<[T; 1]>> {
    // Collecting results would not know the length, and would grow the list step by step.
    let mut parts = SmallVec::with_capacity(chunks.len());
    for &chunk in chunks {
        parts.push(part(chunk)?);
    }
    Ok(parts)
}

/// Adds rows to the chunks, or extends the last chunk if they follow on from it.
pub(super) fn append<'a>(chunks: &mut ColumnChunks<'a>, rows: ArraySlice<'a>) {
    match chunks.last_mut() {
        Some(last) if std::ptr::addr_eq(last.array, rows.array) && last.end() == rows.start => {
            last.len += rows.len
        }
        _ => chunks.push(rows),
    }
}

/// Hands out consecutive ranges of a merged child, for as long as its offset type can address them.
#[derive(Default)]
pub(super) struct OffsetAllocator(usize);

impl OffsetAllocator {
    /// Reserves the next `len` items, and returns the offset of the first.
    pub(super) fn place<T: ArrowNativeType>(&mut self, len: usize) -> DescribeResult<T> {
        let start = self.0;
        self.0 = self.0.saturating_add(len);
        match T::from_usize(self.0) {
            Some(_) => Ok(T::usize_as(start)),
            None => Err(DescribeError::CannotMerge("its offsets would overflow their type")),
        }
    }
}

/// The shortest range that covers every range added to it.
#[derive(Clone, Copy)]
pub(super) struct CoveredRange {
    start: usize,
    end: usize,
}

impl CoveredRange {
    pub(super) const NOTHING: Self = Self { start: usize::MAX, end: 0 };

    pub(super) fn cover(&mut self, start: usize, len: usize) {
        self.start = self.start.min(start);
        self.end = self.end.max(start.saturating_add(len));
    }

    pub(super) fn range(self) -> Range<usize> {
        self.start.min(self.end)..self.end
    }
}
