//! The ranges of an extent that are judged together for packing, and their chunks. This is pure arithmetic.

#![forbid(unsafe_code)]

use std::mem;
use std::ops::Range;

use crate::codec::{BLOCK, MAX_PIECES, Piece, Shape};
use crate::tuning::{Eagerness, Tuning};

/// Neighbouring pieces of an extent, of which the first and the last have a shape.
pub(crate) struct PackableRange {
    pieces: Vec<Piece>,
    /// The length that a block of the range is expected to pack to, once it is judged.
    packed_len: usize,
    /// A chunk has at most this many cells.
    chunk_cells: usize,
}

/// The packed form of one chunk.
pub(crate) struct PackableChunk {
    pub(crate) pieces: Vec<Piece>,
    /// The length that each of its blocks is expected to pack to.
    pub(crate) packed_len: usize,
}

impl PackableRange {
    /// Groups an extent's pieces into ranges of at most `range_cells`. Short plain pieces ride along between
    /// packed ones, since a copy of their own would cost more. Long ones are left out.
    pub(super) fn find(
        pieces: &[Piece],
        range_cells: usize,
        chunk_cells: usize,
        tuning: &Tuning,
    ) -> Vec<Self> {
        let is_left_out = |piece: &Piece| piece.shape.is_none() && piece.len > tuning.carried_plain;
        let groups = pieces.split(is_left_out).flat_map(|run| group(run, range_cells, usize::MAX));
        groups
            .filter_map(trim_plain)
            .map(|pieces| Self { pieces, packed_len: BLOCK, chunk_cells })
            .collect()
    }

    /// Returns the bytes of the range that would travel packed.
    pub(crate) fn packed_bytes(&self) -> usize {
        self.pieces.iter().map(Piece::packed_bytes).sum()
    }

    /// Returns the blocks to sample, evenly spread over those that have a shape.
    pub(super) fn samples(
        &self,
        tuning: &Tuning,
    ) -> impl Iterator<Item = (Piece, Shape)> + use<'_> {
        let count =
            if self.pieces.len() == 1 { tuning.buffer_samples } else { tuning.mixed_samples };
        let blocks = self.packed_bytes() / BLOCK;
        (0..count).filter_map(move |sample| {
            let mut block = blocks * (2 * sample + 1) / (2 * count);
            self.pieces.iter().find_map(|piece| {
                let shape = piece.shape?;
                match block.checked_sub(piece.cells()) {
                    Some(later) => block = later,
                    None => return Some((piece.cut(block..block + 1), shape)),
                }
                None
            })
        })
    }

    /// Returns whether the range shrinks enough, given its samples' packed lengths. The longest is left out,
    /// since it may have met an outlier.
    pub(super) fn judge(&mut self, lens: &[usize], tuning: &Tuning) -> bool {
        let longest = lens.iter().max().unwrap_or(&0);
        let mean = (lens.iter().sum::<usize>() - longest) / (lens.len() - 1);
        let bytes: usize = self.pieces.iter().map(|piece| piece.len).sum();
        let packed = self.packed_bytes();
        self.packed_len = (mean * packed + BLOCK * (bytes - packed)) / bytes;
        tuning.eagerness == Eagerness::Always
            || self.packed_len <= BLOCK * tuning.max_packed_percent / 100
    }

    /// Cuts `0..len` into the chunks of these ranges, and the gaps between them.
    pub(crate) fn partition(
        ranges: &[Self],
        len: usize,
    ) -> Vec<(Range<usize>, Option<PackableChunk>)> {
        let mut parts = Vec::new();
        let mut done = 0;
        for range in ranges {
            for pieces in group(&range.pieces, range.chunk_cells, MAX_PIECES) {
                // A chunk of plain bytes alone goes raw, as part of the next gap.
                if pieces.iter().all(|piece| piece.shape.is_none()) {
                    continue;
                }
                let bytes = pieces[0].offset..pieces[pieces.len() - 1].end();
                parts.push((mem::replace(&mut done, bytes.end)..bytes.start, None));
                parts.push((bytes, Some(PackableChunk { pieces, packed_len: range.packed_len })));
            }
        }
        parts.push((done..len, None));
        parts.retain(|(bytes, _)| !bytes.is_empty());
        parts
    }
}

/// Leaves out the plain pieces at either end, and returns the rest unless there is none.
fn trim_plain(mut pieces: Vec<Piece>) -> Option<Vec<Piece>> {
    pieces.truncate(pieces.iter().rposition(|piece| piece.shape.is_some())? + 1);
    pieces.drain(..pieces.iter().position(|piece| piece.shape.is_some())?);
    Some(pieces)
}

/// Puts pieces into groups of limited size, in order. A piece that does not fit is cut.
fn group(pieces: &[Piece], max_cells: usize, max_pieces: usize) -> Vec<Vec<Piece>> {
    let mut groups = Vec::new();
    let (mut group, mut room) = (Vec::new(), max_cells);
    for piece in pieces {
        let mut done = 0;
        while done < piece.cells() {
            let cells = room.min(piece.cells() - done);
            group.push(piece.cut(done..done + cells));
            done += cells;
            room -= cells;
            if room == 0 || group.len() == max_pieces {
                groups.push(mem::take(&mut group));
                room = max_cells;
            }
        }
    }
    groups.extend((!group.is_empty()).then_some(group));
    groups
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const SHAPE: Shape = Shape::Words64;

    /// Returns the pieces of an extent of buffers with these lengths, of which some have a shape.
    fn pieces_of(buffers: &[(usize, bool)]) -> Vec<Piece> {
        let (mut shaped, mut len) = (Vec::new(), 0);
        for &(bytes, has_shape) in buffers {
            shaped.extend(has_shape.then_some((len..len + bytes, SHAPE)));
            len += bytes;
        }
        let mut pieces = Vec::new();
        Piece { offset: 0, device: 1 << 40, len, shape: None }.divide(shaped, &mut pieces);
        pieces
    }

    #[test]
    fn one_of_two_samples_that_shrinks_to_seven_tenths_makes_a_buffer_packable() {
        let tuning = Tuning::standard();
        let mut range =
            PackableRange::find(&pieces_of(&[(99 * BLOCK, true)]), 99, 9, &tuning).remove(0);
        let starts: Vec<_> = range.samples(&tuning).map(|(at, _)| at.offset / BLOCK).collect();
        assert_eq!(starts, [24, 74]);
        let longest = BLOCK * 7 / 10;
        assert!(range.judge(&[BLOCK, longest], &tuning));
        assert!(!range.judge(&[BLOCK, longest + 1], &tuning));
    }

    #[test]
    fn plain_bytes_that_ride_along_count_against_a_range() {
        let tuning = Tuning::standard();
        for (plain, is_packable) in [(2 * BLOCK, true), (8 * BLOCK, false)] {
            let pieces = pieces_of(&[(2 * BLOCK, true), (plain, false), (2 * BLOCK, true)]);
            let mut range = PackableRange::find(&pieces, 99, 9, &tuning).remove(0);
            assert_eq!(range.judge(&[BLOCK / 4; 6], &tuning), is_packable);
        }
    }

    #[test]
    fn chunks_and_gaps_cover_any_extent_once_and_fit_their_launches() {
        let tuning = Tuning::standard();
        for seed in 0..300 {
            let mut random = StdRng::seed_from_u64(seed);
            let longest = [2, 5, 90][seed as usize % 3] * BLOCK / 64;
            let buffers: Vec<_> = (0..random.random_range(1..200))
                .map(|_| (64 * random.random_range(1..longest), random.random_ratio(3, 4)))
                .collect();
            let pieces = pieces_of(&buffers);
            let chunk_cells = random.random_range(1..300);
            let ranges = PackableRange::find(&pieces, 4 * chunk_cells, chunk_cells, &tuning);
            let len = pieces[pieces.len() - 1].end();
            let (mut done, mut packed) = (0, 0);
            for (bytes, chunk) in PackableRange::partition(&ranges, len) {
                assert_eq!(mem::replace(&mut done, bytes.end), bytes.start, "seed {seed}");
                let Some(PackableChunk { pieces, .. }) = chunk else { continue };
                assert!(pieces.len() <= MAX_PIECES);
                assert!(pieces.iter().map(Piece::cells).sum::<usize>() <= chunk_cells);
                assert!(pieces.windows(2).all(|pair| pair[0].end() == pair[1].offset));
                assert!(pieces.iter().all(|it| it.device == (1 << 40) + it.offset as u64));
                packed += pieces.iter().map(Piece::packed_bytes).sum::<usize>();
            }
            assert_eq!((done, packed), (len, pieces.iter().map(Piece::packed_bytes).sum()));
        }
    }
}
