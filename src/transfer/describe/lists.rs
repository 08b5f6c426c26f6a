//! Layouts with offsets: strings, lists, maps and list views.

use std::ops::Range;

use arrow_array::types::ByteArrayType;
use arrow_array::{
    Array, GenericByteArray, GenericListArray, GenericListViewArray, MapArray, OffsetSizeTrait,
};
use arrow_buffer::{OffsetBuffer, ScalarBuffer};
use arrow_schema::Field;
use smallvec::{SmallVec, smallvec};

use super::rows::{ArraySlice, ColumnChunks, CoveredRange, OffsetAllocator, append, map_chunks};
use super::{BuffersAndChildren, DescribeResult, Description, Source};

/// The buffer or child that each chunk's offsets point into, and the range of it that they reach.
type Reached<Target> = SmallVec<[(Target, Range<usize>); 1]>;

impl Description<'_> {
    pub(super) fn bytes<T: ByteArrayType>(
        &mut self,
        chunks: &[ArraySlice<'_>],
    ) -> BuffersAndChildren {
        let (offsets, reached) =
            self.offsets(chunks, |array: &GenericByteArray<T>| (array.offsets(), array.values()))?;
        let bytes =
            reached.into_iter().map(|(bytes, at)| bytes.slice_with_length(at.start, at.len()));
        Ok((smallvec![offsets, self.add_chain(bytes.map(Source::Bytes))], vec![]))
    }

    pub(super) fn list<O: OffsetSizeTrait>(
        &mut self,
        chunks: &[ArraySlice<'_>],
        item: &Field,
    ) -> BuffersAndChildren {
        self.offsets_and_items(chunks, item, |list: &GenericListArray<O>| {
            (list.offsets(), list.values())
        })
    }

    pub(super) fn map(&mut self, chunks: &[ArraySlice<'_>], entry: &Field) -> BuffersAndChildren {
        self.offsets_and_items(chunks, entry, |map: &MapArray| (map.offsets(), map.entries()))
    }

    fn offsets_and_items<A: 'static, O: OffsetSizeTrait>(
        &mut self,
        chunks: &[ArraySlice<'_>],
        item: &Field,
        parts_of: impl Fn(&A) -> (&OffsetBuffer<O>, &dyn Array),
    ) -> BuffersAndChildren {
        let (offsets, reached) = self.offsets(chunks, parts_of)?;
        let items: ColumnChunks<'_> =
            reached.into_iter().map(|(items, at)| ArraySlice::of(items, at)).collect();
        Ok((smallvec![offsets], vec![self.describe_node(&items, Some(item))?]))
    }

    /// Adds offsets that start at zero and run on through all chunks.
    fn offsets<'a, A: 'static, O: OffsetSizeTrait, Target>(
        &mut self,
        chunks: &[ArraySlice<'a>],
        parts_of: impl Fn(&'a A) -> (&'a OffsetBuffer<O>, Target),
    ) -> DescribeResult<(usize, Reached<Target>)> {
        let mut allocator = OffsetAllocator::default();
        let mut reached = Reached::new();
        let sources = map_chunks(chunks, |rows| {
            let (offsets, target) = parts_of(rows.downcast()?);
            let base = offsets[rows.start];
            // Without rows, the one offset may point anywhere.
            let reach =
                if rows.len == 0 { 0..0 } else { base.as_usize()..offsets[rows.end()].as_usize() };
            let shift = allocator.place::<O>(reach.len())? - base;
            // A later chunk's first offset repeats the last offset of the chunk before it.
            let repeated = usize::from(!reached.is_empty());
            reached.push((target, reach));
            Ok(shifted(
                offsets.inner().slice(rows.start + repeated, rows.len + 1 - repeated),
                shift,
            ))
        })?;
        Ok((self.add_chain(sources), reached))
    }

    /// Sends the child from the first item that any row reaches to the last, or sends each row's
    /// items separately if the rows reach under half of that range.
    pub(super) fn list_view<O: OffsetSizeTrait>(
        &mut self,
        chunks: &[ArraySlice<'_>],
        item: &Field,
    ) -> BuffersAndChildren {
        let mut allocator = OffsetAllocator::default();
        let mut items = ColumnChunks::new();
        let mut all_sizes = Vec::new();
        let offsets = map_chunks(chunks, |rows| {
            let list = rows.downcast::<GenericListViewArray<O>>()?;
            let offsets = rows.slice(list.offsets());
            let sizes = rows.slice(list.sizes());
            let size_unless_null =
                |row: usize| if list.is_valid(rows.start + row) { sizes[row] } else { O::zero() };
            let mut reach = CoveredRange::NOTHING;
            let mut reached = 0_usize;
            for row in (0..rows.len).filter(|&row| !sizes[row].is_zero()) {
                reach.cover(offsets[row].as_usize(), sizes[row].as_usize());
                reached = reached.saturating_add(size_unless_null(row).as_usize());
            }
            let reach = reach.range();

            if reached < reach.len() / 2 {
                items.push(ArraySlice::of(list.values(), 0..0));
                let mut placed = Vec::with_capacity(rows.len);
                for (row, offset) in offsets.iter().enumerate() {
                    let start = offset.as_usize();
                    let len = size_unless_null(row).as_usize();
                    if len > 0 {
                        append(&mut items, ArraySlice::of(list.values(), start..start + len));
                    }
                    placed.push(allocator.place::<O>(len)?);
                }
                all_sizes
                    .push((0..rows.len).map(size_unless_null).collect::<ScalarBuffer<O>>().into());
                return Ok(ScalarBuffer::from(placed).into());
            }
            let base = O::usize_as(reach.start);
            let span = O::usize_as(reach.len());
            let start = allocator.place::<O>(reach.len())?;
            items.push(ArraySlice::of(list.values(), reach));
            all_sizes.push(sizes.into());
            // An empty row may point anywhere, and must still point into the child.
            Ok(Source::mapped(offsets, move |_, offset| {
                (offset.max(base) - base).min(span) + start
            }))
        })?;
        let buffers = smallvec![self.add_chain(offsets), self.add_chain(all_sizes)];
        Ok((buffers, vec![self.describe_node(&items, Some(item))?]))
    }
}

fn shifted<O: OffsetSizeTrait>(offsets: ScalarBuffer<O>, shift: O) -> Source {
    if shift.is_zero() {
        offsets.into()
    } else {
        Source::mapped(offsets, move |_, offset| offset + shift)
    }
}
