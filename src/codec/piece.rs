//! What a run of cells holds, so that one kernel can carry many buffers.

use std::ops::Range;

use super::{BLOCK, Shape};

/// One launch carries at most this many pieces, which keeps its argument to about a kilobyte.
pub(crate) const MAX_PIECES: usize = 64;

/// Consecutive bytes that cross the link in consecutive cells, a block to a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    /// The position of the bytes in their extent.
    pub(crate) offset: usize,
    pub(crate) device: u64,
    pub(crate) len: usize,
    /// A piece with a shape is whole blocks, which are packed. One without has any length, and its cells
    /// are only room for its plain bytes; see [`CellRun`](super::CellRun).
    pub(crate) shape: Option<Shape>,
}

impl Piece {
    pub(crate) fn cells(&self) -> usize {
        self.len.div_ceil(BLOCK)
    }

    pub(crate) fn end(&self) -> usize {
        self.offset + self.len
    }

    /// Returns the bytes that travel packed, at their full width.
    pub(crate) fn packed_bytes(&self) -> usize {
        if self.shape.is_some() { self.len } else { 0 }
    }

    /// Returns the part that lies in these of its cells. The range may reach past the last.
    pub(crate) fn cut(&self, cells: Range<usize>) -> Self {
        let [start, end] = [cells.start, cells.end].map(|cell| self.len.min(cell * BLOCK));
        self.part(start..end, self.shape)
    }

    /// Divides plain bytes among the buffers in them, which are given in order by their ranges within the
    /// piece. Each buffer's whole blocks get its shape, and all else stays plain.
    pub(crate) fn divide(
        &self,
        buffers: impl IntoIterator<Item = (Range<usize>, Shape)>,
        pieces: &mut Vec<Self>,
    ) {
        let mut done = 0;
        for (bytes, shape) in buffers {
            let len = bytes.end.min(self.len).saturating_sub(bytes.start) / BLOCK * BLOCK;
            // A download's buffers may overlap.
            if len == 0 || bytes.start < done {
                continue;
            }
            if done < bytes.start {
                pieces.push(self.part(done..bytes.start, None));
            }
            done = bytes.start + len;
            pieces.push(self.part(bytes.start..done, Some(shape)));
        }
        if done < self.len {
            pieces.push(self.part(done..self.len, None));
        }
    }

    fn part(&self, bytes: Range<usize>, shape: Option<Shape>) -> Self {
        let device = self.device + bytes.start as u64;
        Self { offset: self.offset + bytes.start, device, len: bytes.len(), shape }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_blocks_of_buffers_that_do_not_overlap_get_a_shape() {
        let shape = Shape::Words32;
        let whole = Piece { offset: 64, device: 1000, len: 6 * BLOCK + 5, shape: None };
        let buffers = [0..100, 128..2 * BLOCK + 200, BLOCK..3 * BLOCK, 4 * BLOCK..9 * BLOCK];
        let mut pieces = Vec::new();
        whole.divide(buffers.map(|bytes| (bytes, shape)), &mut pieces);
        let expected = [
            whole.part(0..128, None),
            whole.part(128..2 * BLOCK + 128, Some(shape)),
            whole.part(2 * BLOCK + 128..4 * BLOCK, None),
            whole.part(4 * BLOCK..6 * BLOCK, Some(shape)),
            Piece { offset: 6 * BLOCK + 64, device: 6 * BLOCK as u64 + 1000, len: 5, shape: None },
        ];
        assert_eq!(pieces, expected);
    }
}
