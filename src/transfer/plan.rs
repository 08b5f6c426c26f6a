//! Laying buffers out in extents, and cutting extents into pieces. Pure arithmetic.

use std::ops::Range;

use crate::memory::padded;
use crate::settings::Sizes;

/// One allocation: a large item alone, or small ones end to end, each padded.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Extent {
    pub(super) len: usize,
    pub(super) members: Vec<Member>,
}

/// An item's place in its extent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Member {
    pub(super) item: usize,
    pub(super) offset: usize,
    /// With padding.
    len: usize,
}

/// The share of one item that lies in a piece.
#[derive(Debug, PartialEq)]
pub(super) struct Part {
    pub(super) item: usize,
    /// Where it starts in the item.
    pub(super) start: usize,
    /// Where it lies in the piece.
    pub(super) within: Range<usize>,
}

/// How much a transfer moves.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) bytes: usize,
    pub(super) extents: usize,
}

impl Size {
    pub(super) fn of(extents: &[Extent]) -> Self {
        Self { bytes: extents.iter().map(|extent| extent.len).sum(), extents: extents.len() }
    }
}

/// Places items of these lengths. Small ones travel together, since a copy of a few kilobytes costs
/// as much as one of a hundred. Large ones stay apart, so that keeping one keeps no other.
/// Empty ones get no place.
pub(super) fn place(lens: impl Iterator<Item = usize>, sizes: &Sizes) -> Vec<Extent> {
    let mut extents = Vec::new();
    let mut shared = Extent::default();
    for (item, len) in lens.map(padded).enumerate().filter(|&(_, len)| len > 0) {
        if len >= sizes.large_buffer {
            extents.push(Extent { len, members: vec![Member { item, offset: 0, len }] });
            continue;
        }
        if shared.len + len > sizes.shared_extent {
            extents.push(std::mem::take(&mut shared));
        }
        shared.members.push(Member { item, offset: shared.len, len });
        shared.len += len;
    }
    extents.extend((shared.len > 0).then_some(shared));
    extents
}

/// Cuts a range into pieces of `piece` bytes and a shorter last one.
pub(crate) fn cut(range: Range<usize>, piece: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(piece).map(move |start| start..end.min(start.saturating_add(piece)))
}

impl Extent {
    /// The parts that make up a piece of this extent, in order and without gaps.
    pub(super) fn parts(&self, piece: Range<usize>) -> impl Iterator<Item = Part> {
        let first =
            self.members.partition_point(|member| member.offset + member.len <= piece.start);
        let members = self.members[first..].iter();
        members.take_while(move |member| member.offset < piece.end).map(move |member| {
            let start = member.offset.max(piece.start);
            let end = (member.offset + member.len).min(piece.end);
            let within = start - piece.start..end - piece.start;
            Part { item: member.item, start: start - member.offset, within }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extents(lens: &[usize]) -> Vec<Extent> {
        let sizes = Sizes { large_buffer: 256, shared_extent: 384, ..Sizes::standard() };
        place(lens.iter().copied(), &sizes)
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
    fn a_piece_may_start_and_end_inside_items() {
        let parts: Vec<Part> = extents(&[128, 64, 128])[0].parts(64..256).collect();
        let part = |item, start, within| Part { item, start, within };
        assert_eq!(parts, [part(0, 64, 0..64), part(1, 0, 64..128), part(2, 0, 128..192)]);
    }

    #[test]
    fn pieces_cover_their_range_once() {
        assert_eq!(cut(64..400, 128).collect::<Vec<_>>(), [64..192, 192..320, 320..400]);
        assert_eq!(cut(64..400, usize::MAX).map(|piece| piece.len()).collect::<Vec<_>>(), [336]);
        assert_eq!(cut(64..64, 128).count(), 0);
    }
}
