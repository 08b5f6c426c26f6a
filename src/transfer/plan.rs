//! Laying buffers out in extents. This is pure arithmetic, on buffers that it calls items.

use std::ops::Range;

use crate::memory::padded;
use crate::tuning::Tuning;

/// One allocation: a large item alone, or small ones end to end, each padded.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Extent {
    pub(crate) len: usize,
    pub(crate) members: Vec<Member>,
}

/// An item's place in its extent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Member {
    pub(crate) item: usize,
    pub(crate) offset: usize,
    /// The item's length, with its padding.
    len: usize,
}

/// The share of one item that lies in a chunk.
#[derive(Debug, PartialEq)]
pub(super) struct Part {
    pub(super) item: usize,
    /// The part's start within the item.
    pub(super) start: usize,
    /// The part's range within the chunk.
    pub(super) within: Range<usize>,
}

/// Places items of these lengths. Small ones travel together, since a copy of a few kilobytes costs
/// as much as one of a hundred. Large ones stay apart, so that keeping one keeps no other.
/// Empty ones get no place.
pub(crate) fn place(lens: impl Iterator<Item = usize>, tuning: &Tuning) -> Vec<Extent> {
    let mut extents = Vec::new();
    let mut shared = Extent::default();
    for (item, len) in lens.map(padded).enumerate().filter(|&(_, len)| len > 0) {
        if len >= tuning.large_buffer {
            extents.push(Extent { len, members: vec![Member { item, offset: 0, len }] });
            continue;
        }
        if shared.len + len > tuning.shared_extent {
            extents.push(std::mem::take(&mut shared));
        }
        shared.members.push(Member { item, offset: shared.len, len });
        shared.len += len;
    }
    extents.extend((shared.len > 0).then_some(shared));
    extents
}

impl Extent {
    /// Returns the parts that make up a chunk of this extent, in order and without gaps.
    pub(super) fn parts(&self, chunk: Range<usize>) -> impl Iterator<Item = Part> {
        let first =
            self.members.partition_point(|member| member.offset + member.len <= chunk.start);
        let members = self.members[first..].iter();
        members.take_while(move |member| member.offset < chunk.end).map(move |member| {
            let start = member.offset.max(chunk.start);
            let end = (member.offset + member.len).min(chunk.end);
            let within = start - chunk.start..end - chunk.start;
            Part { item: member.item, start: start - member.offset, within }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extents(lens: &[usize]) -> Vec<Extent> {
        let tuning = Tuning { large_buffer: 256, shared_extent: 384, ..Tuning::standard() };
        place(lens.iter().copied(), &tuning)
    }

    #[test]
    fn small_items_share_and_large_ones_do_not() {
        let placed: Vec<(usize, Vec<(usize, usize)>)> = extents(&[1, 300, 0, 130, 100, 64])
            .iter()
            .map(|extent| (extent.len, extent.members.iter().map(|m| (m.item, m.offset)).collect()))
            .collect();
        let shared = vec![(0, 0), (3, 64), (4, 256)];
        assert_eq!(placed, [(320, vec![(1, 0)]), (384, shared), (64, vec![(5, 0)])]);
    }

    #[test]
    fn a_chunk_may_start_and_end_inside_items() {
        let parts: Vec<Part> = extents(&[128, 64, 128])[0].parts(64..256).collect();
        let part = |item, start, within| Part { item, start, within };
        assert_eq!(parts, [part(0, 64, 0..64), part(1, 0, 64..128), part(2, 0, 128..192)]);
    }
}
