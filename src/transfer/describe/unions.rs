//! Sparse and dense unions.

use arrow_array::UnionArray;
use arrow_buffer::ScalarBuffer;
use arrow_schema::UnionFields;
use smallvec::smallvec;

use super::rows::{ArraySlice, ColumnChunks, CoveredRange, OffsetAllocator, append, map_chunks};
use super::{BuffersAndChildren, DescribeError, DescribeResult, Description, Source};

/// The length of a table that is indexed by a type id's byte.
const IDS: usize = 256;

impl Description<'_> {
    pub(super) fn sparse_union(
        &mut self,
        chunks: &[ArraySlice<'_>],
        fields: &UnionFields,
    ) -> BuffersAndChildren {
        let type_ids = self.type_ids(chunks)?;
        let children = fields.iter().map(|(id, field)| {
            let child = map_chunks(chunks, |rows| {
                Ok(rows.of_child(rows.downcast::<UnionArray>()?.child(id)))
            })?;
            self.describe_node(&child, Some(field))
        });
        Ok((smallvec![type_ids], children.collect::<DescribeResult<_>>()?))
    }

    /// Sends each child from the first item that any row reaches to the last, or sends each row's
    /// item separately if the rows reach under half of that range.
    pub(super) fn dense_union(
        &mut self,
        chunks: &[ArraySlice<'_>],
        fields: &UnionFields,
    ) -> BuffersAndChildren {
        let mut children: Vec<(OffsetAllocator, ColumnChunks<'_>)> =
            fields.iter().map(|_| Default::default()).collect();
        let offsets = map_chunks(chunks, |rows| {
            let union = rows.downcast::<UnionArray>()?;
            let offsets =
                union.offsets().ok_or(DescribeError::Invalid("a dense union has no offsets"))?;
            let type_ids = rows.slice(union.type_ids());
            let offsets = rows.slice(offsets);
            let mut reaches = [CoveredRange::NOTHING; IDS];
            for (&id, &offset) in type_ids.iter().zip(&offsets) {
                let negative = |_| DescribeError::Invalid("a union's offset is negative");
                reaches[index_of(id)].cover(usize::try_from(offset).map_err(negative)?, 1);
            }
            let spanned: usize = reaches.iter().map(|reach| reach.range().len()).sum();
            if rows.len < spanned / 2 {
                return gather(union, type_ids.iter().zip(&offsets), fields, &mut children);
            }
            let mut shifts = [0; IDS];
            for ((id, _), (allocator, items)) in fields.iter().zip(&mut children) {
                let reach = reaches[index_of(id)].range();
                shifts[index_of(id)] = allocator.place::<i32>(reach.len())? - reach.start as i32;
                items.push(ArraySlice::of(union.child(id), reach));
            }
            Ok(Source::mapped(offsets, move |row, offset| offset + shifts[index_of(type_ids[row])]))
        })?;
        let buffers = smallvec![self.type_ids(chunks)?, self.add_chain(offsets)];
        let children = fields.iter().zip(&children);
        let children =
            children.map(|((_, field), (_, items))| self.describe_node(items, Some(field)));
        Ok((buffers, children.collect::<DescribeResult<_>>()?))
    }

    fn type_ids(&mut self, chunks: &[ArraySlice<'_>]) -> DescribeResult<usize> {
        let ids = map_chunks(chunks, |rows| {
            Ok(rows.slice(rows.downcast::<UnionArray>()?.type_ids()).into())
        })?;
        Ok(self.add_chain(ids))
    }
}

/// Adds each row's item to its child, and returns the rows' new offsets.
fn gather<'a, 'row>(
    union: &'a UnionArray,
    rows: impl Iterator<Item = (&'row i8, &'row i32)>,
    fields: &UnionFields,
    children: &mut [(OffsetAllocator, ColumnChunks<'a>)],
) -> DescribeResult<Source> {
    let mut positions = [usize::MAX; IDS];
    for (position, ((id, _), (_, items))) in fields.iter().zip(&mut *children).enumerate() {
        positions[index_of(id)] = position;
        items.push(ArraySlice::of(union.child(id), 0..0));
    }
    let mut offsets = Vec::with_capacity(rows.size_hint().0);
    for (&id, &offset) in rows {
        let unknown = DescribeError::Invalid("a union's type id names no child");
        let (allocator, items) = children.get_mut(positions[index_of(id)]).ok_or(unknown)?;
        append(items, ArraySlice::of(union.child(id), offset as usize..offset as usize + 1));
        offsets.push(allocator.place::<i32>(1)?);
    }
    Ok(ScalarBuffer::from(offsets).into())
}

fn index_of(type_id: i8) -> usize {
    usize::from(type_id as u8)
}
