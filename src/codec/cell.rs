//! The layout of a cell, which `kernels/packing.cu` shares.

use std::array;

pub(crate) const BLOCK: usize = 8192;
pub(super) const LINE: usize = 64;
pub(super) const HEADER: usize = LINE;

/// A cell has room for a header and a raw block, rounded up to the 128 bytes in which a GPU reads
/// and writes.
pub(crate) const CELL: usize = BLOCK + 2 * LINE;

pub(crate) type Block = [u8; BLOCK];
pub(super) type Cell = [u8; CELL];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Codec {
    Raw,
    /// Each word is stored as its distance from a base. A constant's distances take no bytes.
    Planes,
    /// Floats are stored as integers over a power of ten, with exceptions.
    Decimal,
    /// Integers are stored as multiples of a power of a thousand, with exceptions.
    Scaled,
    /// Offsets are stored as the planes of their differences.
    Lengths,
    /// A few distinct views are stored once, with a byte for each row to choose one.
    Dictionary,
    /// Views are stored without the offsets of strings that follow each other.
    Text,
}

#[derive(Debug)]
pub(super) struct Header {
    /// The number of the cell's bytes that are used, which is a multiple of a line.
    pub(super) len: usize,
    pub(super) codec: Codec,
    /// The width in bytes of each plane's distances.
    pub(super) widths: [u8; 4],
    /// The offset that lengths are summed from, or the number of entries or exceptions.
    pub(super) extra: u64,
    /// Each plane's base. A codec with exceptions has one plane, and keeps here its origin, its scale,
    /// its filler, and whether any word has no code.
    pub(super) bases: [u64; 4],
}

impl Header {
    pub(super) fn new(codec: Codec, payload_len: usize) -> Self {
        Self { len: HEADER + payload_len, codec, widths: [0; 4], extra: 0, bases: [0; 4] }
    }

    /// Makes a header, and zeroes the rest of the payload's last line so that equal blocks give
    /// equal cells.
    #[inline(always)]
    pub(super) fn padding(codec: Codec, payload: &mut Block, len: usize) -> Self {
        let padded = len.next_multiple_of(LINE);
        payload[len..padded].fill(0);
        Self::new(codec, padded)
    }

    #[inline(always)]
    pub(super) fn write(&self) -> [u8; HEADER] {
        let widths = u32::from_le_bytes(self.widths).into();
        let [a, b, c, d] = self.bases;
        let words = [self.len as u64, self.codec as u64, widths, self.extra, a, b, c, d];
        let mut bytes = [0; HEADER];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    #[inline(always)]
    pub(super) fn read(bytes: &[u8; HEADER]) -> Self {
        use Codec::*;
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        Self {
            len: (word(0) as usize).min(CELL),
            codec: [Raw, Planes, Decimal, Scaled, Lengths, Dictionary, Text][word(1) as usize],
            widths: (word(2) as u32).to_le_bytes(),
            extra: word(3),
            bases: array::from_fn(|plane| word(4 + plane)),
        }
    }
}
