//! Kernels for bitmaps, and for the rows that they mark.

use std::ffi::CStr;

use super::{Bits, List, NONE, RESHAPE, THREADS, TILE, first_above, write_bits};
use crate::driver::{Kernel, Memory, Module};

/// Writes the AND of some bitmaps. `to` may be among the inputs.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AndBits {
    pub(crate) to: u64,
    pub(crate) len: u64,
    pub(crate) inputs: List<Bits, { Self::INPUTS }>,
}

impl AndBits {
    pub(crate) const INPUTS: usize = 32;
}

impl Kernel for AndBits {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"and_bits";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(32 * THREADS)
    }

    fn twin(&self, memory: &Memory) {
        write_bits(memory, self.to, self.len, |row| {
            self.inputs.iter().all(|bits| bits.at(memory, row))
        });
    }
}

/// Writes a bit for each byte, which is set unless the byte is zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PackBytes {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) len: u64,
}

impl Kernel for PackBytes {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"pack_bytes";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(TILE)
    }

    fn twin(&self, memory: &Memory) {
        write_bits(memory, self.to, self.len, |row| memory.get::<u8>(self.from, row) != 0);
    }
}

/// A bitmap of `len` 32-bit words, and a count for each stretch of words that one warp takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Stretches {
    pub(crate) words: u64,
    pub(crate) len: u64,
    pub(crate) counts: u64,
}

impl Stretches {
    pub(crate) const WORDS: u64 = 32;

    fn set_bits(&self, memory: &Memory, stretch: u64) -> impl Iterator<Item = u64> {
        let words = stretch * Self::WORDS..self.len.min((stretch + 1) * Self::WORDS);
        (words.start * 32..words.end * 32).filter(move |&row| Bits(self.words * 8).at(memory, row))
    }
}

/// Counts the set bits of each stretch.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CountBits(pub(crate) Stretches);

impl Kernel for CountBits {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"count_bits";

    fn blocks(&self) -> u64 {
        self.0.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        for stretch in 0..self.0.len.div_ceil(Stretches::WORDS) {
            memory.set(self.0.counts, stretch, self.0.set_bits(memory, stretch).count() as u64);
        }
    }
}

/// Lists the rows whose bits are set, given the running sums of the counts. Only those at the positions from `first`
/// to `end` are written, from `to` on. The stretches start at `first_row`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ListBits {
    pub(crate) stretches: Stretches,
    pub(crate) first_row: u64,
    pub(crate) first: u64,
    pub(crate) end: u64,
    pub(crate) to: u64,
}

impl Kernel for ListBits {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"list_bits";

    fn blocks(&self) -> u64 {
        self.stretches.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        for stretch in 0..self.stretches.len.div_ceil(Stretches::WORDS) {
            let positions = memory.get::<u64>(self.stretches.counts, stretch)..;
            for (position, row) in positions.zip(self.stretches.set_bits(memory, stretch)) {
                if (self.first..self.end).contains(&position) {
                    memory.set(self.to, position - self.first, self.first_row + row);
                }
            }
        }
    }
}

/// Sets the bit of each row that an index names.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MarkRows {
    pub(crate) indices: u64,
    pub(crate) len: u64,
    pub(crate) words: u64,
}

impl Kernel for MarkRows {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"mark_rows";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        let rows = (0..self.len).map(|position| memory.get::<u64>(self.indices, position));
        for row in rows.filter(|&row| row != NONE) {
            memory.set(self.words, row / 8, memory.get::<u8>(self.words, row / 8) | 1 << (row % 8));
        }
    }
}

/// Replaces each index by its position in a sorted list that has it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RankRows {
    pub(crate) indices: u64,
    pub(crate) len: u64,
    pub(crate) sorted: u64,
    pub(crate) sorted_len: u64,
}

impl Kernel for RankRows {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"rank_rows";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        for position in 0..self.len {
            let row = memory.get(self.indices, position);
            if row != NONE {
                let after = first_above(|rank| memory.get(self.sorted, rank), self.sorted_len, row);
                memory.set(self.indices, position, after - 1);
            }
        }
    }
}
