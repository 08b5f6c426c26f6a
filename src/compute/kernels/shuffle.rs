//! A random permutation of which any part can be listed alone.

use std::ffi::CStr;

use super::{RESHAPE, THREADS};
use crate::driver::{Kernel, Memory, Module};

/// The increment of SplitMix64.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// A permutation of `0..len`, which is a Feistel network on the next power of two. A value past the end goes through
/// the network again, which is called cycle walking.
///
/// Stored checkpoints depend on its values, so they must never change.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Permutation {
    key: u64,
    len: u64,
    low_bits: u64,
    high_bits: u64,
}

impl Permutation {
    const ROUNDS: u64 = 12;
    /// A narrower network makes some orders of a few rows likelier than others.
    const FEWEST_BITS: u64 = 8;

    /// Permutations whose seeds differ anywhere are unrelated.
    pub(crate) fn new(len: usize, seeds: &[u64]) -> Self {
        let key = seeds.iter().fold(0_u64, |key, seed| mix(key.wrapping_add(GOLDEN_GAMMA) ^ seed));
        let bits = u64::from(usize::BITS - len.leading_zeros()).max(Self::FEWEST_BITS);
        Self { key, len: len as u64, low_bits: bits / 2, high_bits: bits - bits / 2 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    /// The position must be below the length, or the walk may never end.
    pub(crate) fn at(&self, position: usize) -> usize {
        assert!(position < self.len());
        let Self { key, len, low_bits, high_bits } = *self;
        let mut position = position as u64;
        loop {
            for round in 1..=Self::ROUNDS {
                let low = position & ((1 << low_bits) - 1);
                let round_key = key.wrapping_add(round.wrapping_mul(GOLDEN_GAMMA));
                let high = position >> low_bits ^ mix(round_key ^ low);
                position = low << high_bits | high & ((1 << high_bits) - 1);
            }
            if position < len {
                return position as usize;
            }
        }
    }
}

/// The finaliser of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Writes a permutation's values at `len` positions from `first` on, which it must have.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ListPermuted {
    pub(crate) permutation: Permutation,
    pub(crate) first: u64,
    pub(crate) len: u64,
    pub(crate) to: u64,
}

impl Kernel for ListPermuted {
    const MODULE: &Module = &RESHAPE;
    const NAME: &CStr = c"list_permuted";

    fn blocks(&self) -> u64 {
        self.len.div_ceil(THREADS)
    }

    fn twin(&self, memory: &Memory) {
        for index in 0..self.len {
            memory.set(self.to, index, self.permutation.at((self.first + index) as usize) as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn listed(len: usize, seed: u64) -> Vec<usize> {
        let permutation = Permutation::new(len, &[seed]);
        (0..len).map(|position| permutation.at(position)).collect()
    }

    /// Returns Pearson's statistic in standard deviations from its mean, for cells that are equally likely.
    fn deviation(counts: impl Iterator<Item = usize> + Clone, cells: usize) -> f64 {
        let expected = counts.clone().sum::<usize>() as f64 / cells as f64;
        let squares: f64 = counts.map(|count| (count as f64 - expected).powi(2) / expected).sum();
        (squares - (cells - 1) as f64) / (2.0 * (cells - 1) as f64).sqrt()
    }

    #[test]
    fn each_value_comes_once() {
        for len in [0, 1, 2, 3, 255, 256, 257, 511, 512, 513, 70_001] {
            let mut values = listed(len, len as u64);
            values.sort_unstable();
            assert!(values.into_iter().eq(0..len));
        }
    }

    #[test]
    fn all_orders_of_a_few_rows_are_equally_likely() {
        let mut counts = HashMap::<_, usize>::new();
        for seed in 0..24_000 {
            *counts.entry(listed(5, seed)).or_default() += 1;
        }
        assert_eq!(counts.len(), 120);
        assert!(deviation(counts.values().copied(), 120).abs() < 4.0);
    }

    #[test]
    fn neighbours_are_independent() {
        for len in [300, 100_000] {
            let mut counts = [0; 100];
            for seed in 0..(300_000 / len) as u64 {
                for pair in listed(len, seed).chunks_exact(2) {
                    counts[pair[0] * 10 / len * 10 + pair[1] * 10 / len] += 1;
                }
            }
            assert!(deviation(counts.into_iter(), 100).abs() < 4.0, "{len} rows");
        }
    }
}
