//! Sparse and dense unions.

use arrow_array::UnionArray;
use arrow_buffer::ScalarBuffer;
use arrow_schema::UnionFields;
use smallvec::smallvec;

use super::rows::{ArraySlice, ColumnChunks, Placement, Reach, append, each};
use super::{BuffersAndChildren, DescribeError, DescribeResult, Description, Source};

/// A table with an entry for every type id, as a byte.
const IDS: usize = 256;

impl Description {
    pub(super) fn sparse_union(
        &mut self,
        chunks: &[ArraySlice<'_>],
        fields: &UnionFields,
    ) -> BuffersAndChildren {
        let type_ids = self.type_ids(chunks)?;
        let children = fields.iter().map(|(id, field)| {
            let child =
                each(chunks, |rows| Ok(rows.within(rows.typed::<UnionArray>()?.child(id))))?;
            self.outline(&child, Some(field))
        });
        Ok((smallvec![type_ids], children.collect::<DescribeResult<_>>()?))
    }

    /// Sends each child from the first item that any row reaches to the last, or row by row where
    /// they reach under half of that.
    pub(super) fn dense_union(
        &mut self,
        chunks: &[ArraySlice<'_>],
        fields: &UnionFields,
    ) -> BuffersAndChildren {
        let mut children: Vec<(Placement, ColumnChunks<'_>)> =
            fields.iter().map(|_| Default::default()).collect();
        let offsets = each(chunks, |rows| {
            let union = rows.typed::<UnionArray>()?;
            let offsets =
                union.offsets().ok_or(DescribeError::Invalid("a dense union has no offsets"))?;
            let (type_ids, offsets) = (rows.slice(union.type_ids()), rows.slice(offsets));
            let mut reaches = [Reach::NOTHING; IDS];
            for (&id, &offset) in type_ids.iter().zip(&offsets) {
                let negative = |_| DescribeError::Invalid("a union's offset is negative");
                reaches[slot(id)].cover(usize::try_from(offset).map_err(negative)?, 1);
            }
            let spanned: usize = reaches.iter().map(|reach| reach.range().len()).sum();
            if rows.len < spanned / 2 {
                return gather(union, type_ids.iter().zip(&offsets), fields, &mut children);
            }
            let mut shifts = [0; IDS];
            for ((id, _), (placement, items)) in fields.iter().zip(&mut children) {
                let reach = reaches[slot(id)].range();
                shifts[slot(id)] = placement.place::<i32>(reach.len())? - reach.start as i32;
                items.push(ArraySlice::of(union.child(id), reach));
            }
            Ok(Source::mapped(offsets, move |row, offset| offset + shifts[slot(type_ids[row])]))
        })?;
        let buffers = smallvec![self.type_ids(chunks)?, self.add_chain(offsets)];
        let children = fields.iter().zip(&children);
        let children = children.map(|((_, field), (_, items))| self.outline(items, Some(field)));
        Ok((buffers, children.collect::<DescribeResult<_>>()?))
    }

    fn type_ids(&mut self, chunks: &[ArraySlice<'_>]) -> DescribeResult<usize> {
        let ids =
            each(chunks, |rows| Ok(rows.slice(rows.typed::<UnionArray>()?.type_ids()).into()))?;
        Ok(self.add_chain(ids))
    }
}

/// Adds each row's item to its child, and gives the rows' new offsets.
fn gather<'a, 'row>(
    union: &'a UnionArray,
    rows: impl Iterator<Item = (&'row i8, &'row i32)>,
    fields: &UnionFields,
    children: &mut [(Placement, ColumnChunks<'a>)],
) -> DescribeResult<Source> {
    let mut positions = [usize::MAX; IDS];
    for (position, ((id, _), (_, items))) in fields.iter().zip(&mut *children).enumerate() {
        positions[slot(id)] = position;
        items.push(ArraySlice::of(union.child(id), 0..0));
    }
    let place = |(&id, &offset): (&i8, &i32)| {
        let unknown = DescribeError::Invalid("a union's type id names no child");
        let (placement, items) = children.get_mut(positions[slot(id)]).ok_or(unknown)?;
        append(items, ArraySlice::of(union.child(id), offset as usize..offset as usize + 1));
        placement.place::<i32>(1)
    };
    Ok(ScalarBuffer::from(rows.map(place).collect::<DescribeResult<Vec<i32>>>()?).into())
}

fn slot(type_id: i8) -> usize {
    usize::from(type_id as u8)
}
