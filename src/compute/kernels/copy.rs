//! Kernels that copy many pieces in one launch.

use std::ffi::CStr;

use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};

use super::{Bits, Integers, List, RESHAPE, THREADS, TILE};
use crate::driver::{Kernel, Memory, Module};

/// One range to copy. The kernel decides what `len` counts, and whether `shift` and `limit` apply.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Piece {
    from: u64,
    to: u64,
    len: u64,
    shift: u64,
    limit: u64,
    first_block: u64,
}

impl Piece {
    pub(crate) fn new(from: u64, to: u64, len: usize) -> Self {
        Self { from, to, len: len as u64, limit: i64::MAX as u64, ..Self::default() }
    }

    /// Shifts the values as they are copied, so that `old` becomes `new`.
    pub(crate) fn moved(self, old: usize, new: usize) -> Self {
        Self { shift: new.wrapping_sub(old) as u64, ..self }
    }

    pub(crate) fn limited(self, limit: usize) -> Self {
        Self { limit: limit as u64, ..self }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Pieces {
    blocks: u64,
    list: List<Piece, 80>,
}

impl Pieces {
    fn each(pieces: &[Piece], blocks_of: fn(&Piece) -> u64) -> impl Iterator<Item = Self> {
        List::each(pieces).map(move |(_, mut list)| {
            let mut blocks = 0;
            for piece in &mut list.items {
                piece.first_block = blocks;
                blocks += if piece.len == 0 { 0 } else { blocks_of(piece) };
            }
            Self { blocks, list }
        })
    }

    fn elements(&self) -> impl Iterator<Item = (&Piece, u64)> {
        self.list.iter().flat_map(|piece| (0..piece.len).map(move |index| (piece, index)))
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CopyBytes(Pieces);

impl CopyBytes {
    pub(crate) fn each(pieces: &[Piece]) -> impl Iterator<Item = Self> {
        Pieces::each(pieces, |piece| piece.len.div_ceil(16 * TILE)).map(Self)
    }
}

impl Kernel for CopyBytes {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"copy_bytes";

    fn blocks(&self) -> u64 {
        self.0.blocks
    }

    fn twin(&self, memory: &Memory) {
        for piece in self.0.list.iter().filter(|piece| piece.len > 0) {
            memory.copy(piece.from, piece.to, piece.len);
        }
    }
}

/// Copies bits into zeroed memory. The pieces' addresses are those of [`Bits`].
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CopyBits(Pieces);

impl CopyBits {
    pub(crate) fn each(pieces: &[Piece]) -> impl Iterator<Item = Self> {
        Pieces::each(pieces, |piece| (piece.to % 32 + piece.len).div_ceil(32 * THREADS)).map(Self)
    }
}

impl Kernel for CopyBits {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"copy_bits";

    fn blocks(&self) -> u64 {
        self.0.blocks
    }

    fn twin(&self, memory: &Memory) {
        for (piece, row) in
            self.0.elements().filter(|&(piece, row)| Bits(piece.from).at(memory, row))
        {
            let byte = (piece.to + row) / 8;
            let bit = (piece.to + row) % 8;
            memory.set(byte, 0, memory.get::<u8>(byte, 0) | 1 << bit);
        }
    }
}

/// Copies signed integers to another width, shifted and then capped at the limit.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ShiftIntegers {
    from_width: usize,
    to_width: usize,
    pieces: Pieces,
}

impl ShiftIntegers {
    pub(crate) fn each(
        pieces: &[Piece],
        from_width: usize,
        to_width: usize,
    ) -> impl Iterator<Item = Self> {
        Pieces::each(pieces, |piece| piece.len.div_ceil(THREADS)).map(move |pieces| Self {
            from_width,
            to_width,
            pieces,
        })
    }
}

impl Kernel for ShiftIntegers {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"shift_integers";

    fn blocks(&self) -> u64 {
        self.pieces.blocks
    }

    fn twin(&self, memory: &Memory) {
        for (piece, index) in self.pieces.elements() {
            let value = Integers::signed(piece.from, self.from_width).at(memory, index);
            let value = (value.wrapping_add(piece.shift) as i64).min(piece.limit as i64);
            Integers::signed(piece.to, self.to_width).set(memory, index, value as u64);
        }
    }
}

/// Copies views, and shifts their buffer indices. An index past the limit stays past every limit.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ShiftViews(Pieces);

impl ShiftViews {
    pub(crate) fn each(pieces: &[Piece]) -> impl Iterator<Item = Self> {
        Pieces::each(pieces, |piece| piece.len.div_ceil(THREADS)).map(Self)
    }
}

impl Kernel for ShiftViews {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"shift_views";

    fn blocks(&self) -> u64 {
        self.0.blocks
    }

    fn twin(&self, memory: &Memory) {
        for (piece, row) in self.0.elements() {
            let mut view = ByteView::from(memory.get::<u128>(piece.from, row));
            if view.length > MAX_INLINE_VIEW_LEN {
                let buffer = u64::from(view.buffer_index);
                view.buffer_index =
                    if buffer < piece.limit { (buffer + piece.shift) as u32 } else { u32::MAX };
            }
            memory.set(piece.to, row, view.as_u128());
        }
    }
}

/// Moves a dense union's offsets in place, each by its type's amount.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ShiftUnion {
    pub(crate) type_ids: u64,
    pub(crate) offsets: u64,
    pub(crate) len: u64,
    pub(crate) shifts: [u32; 256],
}

impl Kernel for ShiftUnion {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"shift_union";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        for row in 0..self.len {
            let shift = self.shifts[usize::from(memory.get::<u8>(self.type_ids, row))];
            memory.set(self.offsets, row, shift.wrapping_add(memory.get(self.offsets, row)));
        }
    }
}

/// Writes words that travel in the argument, which spares an upload.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct StoreWords {
    pub(crate) to: u64,
    pub(crate) words: List<u64, { THREADS as usize }>,
}

impl Kernel for StoreWords {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"store_words";

    fn blocks(&self) -> u64 {
        1
    }

    fn twin(&self, memory: &Memory) {
        for (index, &word) in (0..).zip(self.words.iter()) {
            memory.set(self.to, index, word);
        }
    }
}
