//! Kernels for running sums, which saturate, and for searches in them.

use std::ffi::CStr;

use super::{FaultWord, Integers, List, NONE, RESHAPE, THREADS, TILE, first_above};
use crate::driver::{Kernel, Memory, Module};

/// An array of `len` values with room for one more, and a sum for each tile of it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Tiles {
    pub(crate) values: u64,
    pub(crate) len: u64,
    pub(crate) sums: u64,
}

impl Tiles {
    pub(crate) fn count(&self) -> u64 {
        self.len / TILE + 1
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SumTiles(pub(crate) Tiles);

impl Kernel for SumTiles {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"sum_tiles";

    fn blocks(&self) -> u64 {
        self.0.count()
    }

    fn twin(&self, memory: &Memory) {
        let Tiles { values, len, sums } = self.0;
        for tile in 0..self.0.count() {
            let values =
                (tile * TILE..len.min((tile + 1) * TILE)).map(|index| memory.get(values, index));
            memory.set(sums, tile, values.fold(0, u64::saturating_add));
        }
    }
}

/// Replaces each value by the sum of those before it, and puts the total after the last. Where there
/// are several tiles, their sums must have had the same done to them.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ScanTiles(pub(crate) Tiles);

impl Kernel for ScanTiles {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"scan_tiles";

    fn blocks(&self) -> u64 {
        self.0.count()
    }

    fn twin(&self, memory: &Memory) {
        let Tiles { values, len, sums } = self.0;
        let mut sum = 0_u64;
        for index in 0..=len {
            if sums != 0 && index % TILE == 0 {
                sum = memory.get(sums, index / TILE);
            }
            let value = if index < len { memory.get(values, index) } else { 0 };
            memory.set(values, index, sum);
            sum = sum.saturating_add(value);
        }
    }
}

/// Reports each value that exceeds the one before it by less than `least_step`, which is 1 or 0.
/// The first value is compared with zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct CheckAscending {
    pub(crate) ends: Integers,
    pub(crate) len: u64,
    pub(crate) least_step: u64,
    pub(crate) fault: FaultWord,
}

impl Kernel for CheckAscending {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"check_ascending";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        let end = |run| self.ends.at(memory, run) as i64;
        let step = |run: u64| i128::from(end(run)) - i128::from(run.checked_sub(1).map_or(0, end));
        for run in (0..self.len).filter(|&run| step(run) < i128::from(self.least_step)) {
            self.fault.report(memory, run);
        }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct SearchQuery {
    pub(crate) sorted: Integers,
    pub(crate) len: u64,
    pub(crate) target: u64,
}

/// Answers each query with two words: the position of the first value above the target, and that
/// value.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Search {
    pub(crate) to: u64,
    pub(crate) queries: List<SearchQuery, 96>,
}

impl Kernel for Search {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"search";

    fn blocks(&self) -> u64 {
        1
    }

    fn twin(&self, memory: &Memory) {
        for (index, &SearchQuery { sorted, len, target }) in (0..).zip(self.queries.iter()) {
            let position = first_above(|position| sorted.at(memory, position), len, target);
            let value = if position < len { sorted.at(memory, position) } else { NONE };
            memory.set(self.to, index, [position, value]);
        }
    }
}
