//! Accumulators. The twin adds floats in the kernel's order, so both give the same bits.

use std::array;
use std::ffi::CStr;

use super::{EVAL, Evaluation, WARP, text_at};
use crate::compute::kernels::THREADS;
use crate::driver::{Kernel, Memory, Module};
use crate::expr::{Accumulator, Op, Opcode, Value};

fn op_of(word: u64) -> Op {
    Opcode(word as u8).with((word >> 8) as u8)
}

/// Adds a function of a tile's floats: first each thread's rows, and then the lanes in pairs.
fn sum_of_floats(tile: &[Value], function: impl Fn(f64) -> f64) -> f64 {
    let mut sums: [f64; WARP] = array::from_fn(|lane| {
        let own = tile[lane..].iter().step_by(WARP).filter(|value| value.is_valid);
        own.fold(0.0, |sum, value| sum + function(value.float()))
    });
    for distance in [16, 8, 4, 2, 1] {
        sums = array::from_fn(|lane| sums[lane] + sums[lane ^ distance]);
    }
    sums[0]
}

/// Adds a tile's values to an accumulator.
pub(super) fn accumulate(memory: &Memory, op: u64, tile: &[Value], into: &mut Accumulator) {
    let values = tile.iter().filter(|value| value.is_valid).map(|value| value.bits);
    let of_floats = |floats: [f64; 4]| Accumulator(floats.map(f64::to_bits));
    let own = match op_of(op) {
        Op { code: Opcode::COUNT, mode } => Accumulator::of_integers(
            values.filter(|&bits| mode == 0 || bits == 1).count() as i128,
            0,
        ),
        Op { code: Opcode::SUM, .. } => {
            let half = if tile.len() == Evaluation::tile_rows(true) { 64 } else { 32 };
            let lower = values.clone().map(|bits| bits & ((1 << half) - 1)).sum();
            Accumulator::of_integers(lower, values.map(|bits| bits >> half).sum())
        }
        Op { code: Opcode::FLOAT_SUM, .. } => {
            of_floats([sum_of_floats(tile, |value| value), 0.0, 0.0, 0.0])
        }
        Op { code: Opcode::MOMENTS, .. } => {
            let count = values.count() as f64;
            let mean = sum_of_floats(tile, |value| value) / count;
            of_floats([
                count,
                mean,
                sum_of_floats(tile, |value| (value - mean) * (value - mean)),
                0.0,
            ])
        }
        _ => {
            return values
                .for_each(|bits| merge(memory, op, into, Accumulator::of_integers(bits, 1)));
        }
    };
    merge(memory, op, into, own);
}

pub(super) fn merge(memory: &Memory, op: u64, into: &mut Accumulator, other: Accumulator) {
    let ([own, own_upper], [others, others_upper]) = (into.integers(), other.integers());
    match op_of(op) {
        Op { code: Opcode::FLOAT_SUM, .. } => {
            into.0[0] = (into.floats()[0] + other.floats()[0]).to_bits()
        }
        Op { code: Opcode::MOMENTS, .. } => {
            let ([count, mean, squares, _], [more, other_mean, other_squares, _]) =
                (into.floats(), other.floats());
            let (shift, share) = (other_mean - mean, more / (count + more));
            let added = if count == 0.0 {
                other_squares
            } else {
                other_squares + shift * shift * count * share
            };
            if more > 0.0 {
                into.0 =
                    [count + more, mean + shift * share, squares + added, 0.0].map(f64::to_bits);
            }
        }
        Op { code: Opcode::EXTREME, mode } => {
            if others_upper == 1 && (own_upper == 0 || beats(memory, mode, others, own)) {
                *into = other;
            }
        }
        _ => *into = Accumulator::of_integers(own + others, own_upper + others_upper),
    }
}

/// Any float beats NaN.
pub(super) fn beats(memory: &Memory, ranking: u8, one: i128, other: i128) -> bool {
    let order = match [one, other].map(|bits| Value::of(bits).float()) {
        _ if ranking & Op::OF_TEXT != 0 => text_at(memory, one).cmp(&text_at(memory, other)),
        _ if ranking & Op::OF_FLOATS == 0 => one.cmp(&other),
        [one, other] if let Some(order) = one.partial_cmp(&other) => order,
        [one, _] => return !one.is_nan(),
    };
    if ranking & Op::GREATER_WINS == 0 { order.is_lt() } else { order.is_gt() }
}

/// Merges the blocks' values of each of `count` accumulators.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MergeAccumulators {
    pub(crate) ops: u64,
    pub(crate) partials: u64,
    pub(crate) count: u64,
    pub(crate) partials_each: u64,
    pub(crate) to: u64,
}

impl Kernel for MergeAccumulators {
    const MODULE: &Module = &EVAL;
    const NAME: &CStr = c"merge_accumulators";

    fn blocks(&self) -> u64 {
        self.count
    }

    fn twin(&self, memory: &Memory) {
        for index in 0..self.count {
            let op = memory.get(self.ops, index);
            let mut sums = vec![Accumulator::default(); THREADS as usize];
            for block in 0..self.partials_each {
                let partial =
                    Accumulator(memory.get(self.partials, index * self.partials_each + block));
                merge(memory, op, &mut sums[(block % THREADS) as usize], partial);
            }
            while sums.len() > 1 {
                let upper = sums.split_off(sums.len() / 2);
                for (into, other) in sums.iter_mut().zip(upper) {
                    merge(memory, op, into, other);
                }
            }
            memory.set(self.to, index, sums[0].0);
        }
    }
}
