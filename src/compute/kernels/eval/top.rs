//! Listing and sorting the rows that may be among the first k.

use std::ffi::CStr;

use super::EVAL;
use super::reduce::beats;
use crate::compute::kernels::{THREADS, first_above};
use crate::driver::{Kernel, Memory, Module};
use crate::expr::join_words;

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) key: i128,
    pub(super) row: u64,
    pub(super) is_null: bool,
}

impl Candidate {
    fn read(memory: &Memory, list: u64, index: u64) -> Self {
        let [low, high, row, is_null] = memory.get(list, index);
        Self { key: join_words(low, high), row, is_null: is_null == 1 }
    }

    fn write(self, memory: &Memory, list: u64, index: u64) {
        memory.set(
            list,
            index,
            [self.key as u64, (self.key >> 64) as u64, self.row, self.is_null.into()],
        );
    }

    /// Nulls come last, and ties go to the earlier row.
    fn precedes(self, memory: &Memory, other: Self, ranking: u8) -> bool {
        let wins = |one: Self, other: Self| {
            !one.is_null && (other.is_null || beats(memory, ranking, one.key, other.key))
        };
        wins(self, other) || !wins(other, self) && self.row < other.row
    }
}

/// Where a program's `OFFER` lists rows, in no order. It leaves out those behind the threshold, if there is one.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Candidates {
    pub(crate) list: u64,
    pub(crate) capacity: u64,
    pub(crate) threshold: u64,
}

impl Candidates {
    /// The size of a candidate.
    pub(crate) const WORDS: usize = 4;

    pub(super) fn offer(self, memory: &Memory, ranking: u8, candidate: Candidate, count: u64) {
        if self.threshold != 0
            && Candidate::read(memory, self.threshold, 0).precedes(memory, candidate, ranking)
        {
            return;
        }
        let place: u64 = memory.get(count, 0);
        memory.set(count, 0, place + 1);
        if place < self.capacity {
            candidate.write(memory, self.list, place);
        }
    }
}

/// Merges pairs of sorted runs, whose length is a power of two. Only the first `kept` of any run count. The last
/// pass also writes the rows.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MergeCandidates {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) len: u64,
    pub(crate) run: u64,
    pub(crate) kept: u64,
    pub(crate) ranking: u64,
    pub(crate) rows: u64,
}

impl Kernel for MergeCandidates {
    const MODULE: &Module = &EVAL;
    const NAME: &CStr = c"merge_candidates";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        let Self { from, run, kept, .. } = *self;
        for index in (0..self.len).filter(|index| index % run < kept) {
            let (own, others) = (Candidate::read(memory, from, index), (index - index % run) ^ run);
            let follows = |other| {
                !Candidate::read(memory, from, others + other).precedes(
                    memory,
                    own,
                    self.ranking as u8,
                )
            };
            let count = self.len.saturating_sub(others).min(run).min(kept);
            let place = index % run + first_above(|other| follows(other).into(), count, 0);
            if place < kept {
                own.write(memory, self.to, index - index % (2 * run) + place);
            }
            if place < kept && self.rows != 0 {
                memory.set(self.rows, place, own.row);
            }
        }
    }
}
