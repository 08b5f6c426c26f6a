//! The interpreter of expressions, and the kernels that finish its reductions and its search for the top rows.

mod reduce;
mod rows;
mod top;

use std::ffi::CStr;

pub(crate) use self::reduce::MergeAccumulators;
use self::reduce::{accumulate, merge};
use self::rows::RowInterpreter;
pub(crate) use self::top::{Candidates, MergeCandidates};
use super::Bits;
use crate::driver::{Kernel, Memory, Module, ptx_module};
use crate::expr::{Accumulator, Instruction, Value};

static EVAL: Module = ptx_module!("eval");

const WARP: usize = 32;

/// The words through which the interpreter tells the host what it has found. All start as zero.
pub(crate) struct Status;

impl Status {
    /// A report is the complement of the lowest row's number, which has a tag of this many bits below it.
    pub(crate) const TAG_BITS: u32 = 20;
    /// The tag of a faulty result is that of its instruction.
    pub(crate) const OVERFLOW: usize = 0;
    /// The tag of a row that points out of bounds is its input's index.
    pub(crate) const OUT_OF_BOUNDS: usize = 1;
    /// The number of candidates.
    pub(crate) const OFFERED: usize = 2;
    pub(crate) const WORDS: usize = 4;
}

/// One batch's chunk of a column, from its first row on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Input {
    /// The address of the values, the offsets or the views, or Booleans as [`Bits`]. In a dictionary, these four
    /// describe its entries.
    pub(crate) values: u64,
    pub(crate) validity: Bits,
    /// The address and the length of the bytes behind offsets. For views, these are where their buffers' addresses
    /// and lengths start in the program's data, and the number of those. Bytes of a fixed size have only that.
    pub(crate) payload: u64,
    pub(crate) limit: u64,
    pub(crate) keys: u64,
    pub(crate) key_validity: Bits,
    pub(crate) entries: u64,
}

impl Input {
    pub(crate) const WORDS: usize = 7;

    pub(crate) fn encode(self) -> [u64; Self::WORDS] {
        [
            self.values,
            self.validity.0,
            self.payload,
            self.limit,
            self.keys,
            self.key_validity.0,
            self.entries,
        ]
    }

    fn decode(
        [values, validity, payload, limit, keys, key_validity, entries]: [u64; Self::WORDS],
    ) -> Self {
        Self {
            values,
            validity: Bits(validity),
            payload,
            limit,
            keys,
            key_validity: Bits(key_validity),
            entries,
        }
    }
}

/// Where a program's `STORE` writes. Bitmaps must be zeroed. Text is written as addresses, with its lengths apart.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Output {
    pub(crate) values: u64,
    pub(crate) lens: u64,
    pub(crate) validity: u64,
}

/// Runs a program on every row of some segments. The warps take turns at the tiles. The kernel for
/// [plain](crate::expr::Program::is_plain) programs makes no calls, so it needs far fewer registers.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Evaluate<const IS_WIDE: bool, const IS_PLAIN: bool = false>(
    pub(crate) Evaluation,
);

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Evaluation {
    pub(crate) status: u64,
    pub(crate) code: u64,
    pub(crate) code_len: u64,
    pub(crate) data: u64,
    /// Each has the number of tiles before it, its rows, its first row's place in the output, and the number by
    /// which that row is reported. An [`Input`] follows for each of the program's columns.
    pub(crate) segments: u64,
    pub(crate) segment_count: u64,
    pub(crate) segment_words: u64,
    pub(crate) tiles: u64,
    pub(crate) blocks: u64,
    /// How many of a block's warps take part, and the shared memory of each.
    pub(crate) warps: u64,
    pub(crate) warp_bytes: u64,
    /// A word for each accumulator has the opcode that fills it, and above that the mode.
    pub(crate) accumulator_ops: u64,
    pub(crate) accumulators: u64,
    /// Each accumulator gets a value for each block here.
    pub(crate) partials: u64,
    pub(crate) output: Output,
    pub(crate) candidates: Candidates,
}

impl Evaluation {
    pub(crate) const SEGMENT_WORDS: usize = 4;

    /// Returns the rows of a tile. Each of a warp's threads has 64 bytes of values.
    pub(crate) const fn tile_rows(is_wide: bool) -> usize {
        WARP * if is_wide { 4 } else { 8 }
    }

    /// Runs the program on a tile, and adds its rows to the warp's accumulators.
    fn run_tile(
        &self,
        interpreter: &mut RowInterpreter<'_>,
        tile: u64,
        totals: &mut [Accumulator],
    ) {
        let memory = interpreter.memory;
        let address_of = |segment: u64| self.segments + 8 * segment * self.segment_words;
        let segment = super::first_above(
            |it| memory.get(address_of(it + 1), 0),
            self.segment_count - 1,
            tile,
        );
        let [first_tile, rows, first_row, first_number] = memory.get(address_of(segment), 0);
        let inputs = address_of(segment) + 8 * Self::SEGMENT_WORDS as u64;
        let count = (self.segment_words - Self::SEGMENT_WORDS as u64) / Input::WORDS as u64;
        let inputs: Vec<_> =
            (0..count).map(|index| Input::decode(memory.get(inputs, index))).collect();

        let tile_rows = Self::tile_rows(interpreter.is_wide);
        let mut values = vec![vec![Value::NULL; tile_rows]; totals.len()];
        for (place, row) in
            ((tile - first_tile) * tile_rows as u64..rows).take(tile_rows).enumerate()
        {
            let accumulated = |index: usize, value| values[index][place] = value;
            interpreter.run(&inputs, row, first_row + row, first_number + row, accumulated);
        }
        for (index, (total, values)) in (0..).zip(totals.iter_mut().zip(values)) {
            accumulate(memory, memory.get(self.accumulator_ops, index), &values, total);
        }
    }
}

impl<const IS_WIDE: bool, const IS_PLAIN: bool> Kernel for Evaluate<IS_WIDE, IS_PLAIN> {
    const MODULE: &Module = &EVAL;
    const NAME: &CStr = match (IS_WIDE, IS_PLAIN) {
        (true, _) => c"evaluate_wide",
        (false, false) => c"evaluate_narrow",
        (false, true) => c"evaluate_plain",
    };

    fn blocks(&self) -> u64 {
        self.0.blocks
    }

    fn shared_bytes(&self) -> u64 {
        self.0.warps * self.0.warp_bytes
    }

    fn twin(&self, memory: &Memory) {
        let Self(evaluation @ Evaluation { blocks, warps, accumulators, .. }) = *self;
        let code = (0..evaluation.code_len)
            .map(|index| Instruction::decode(memory.get(evaluation.code, index)));
        let mut interpreter = RowInterpreter::new(memory, evaluation, code.collect(), IS_WIDE);
        for block in 0..blocks {
            let mut of_block = vec![Accumulator::default(); accumulators as usize];
            for warp in 0..warps {
                let mut of_warp = vec![Accumulator::default(); accumulators as usize];
                for tile in
                    (block * warps + warp..evaluation.tiles).step_by((blocks * warps) as usize)
                {
                    evaluation.run_tile(&mut interpreter, tile, &mut of_warp);
                }
                for (index, (into, other)) in (0..).zip(of_block.iter_mut().zip(of_warp)) {
                    merge(memory, memory.get(evaluation.accumulator_ops, index), into, other);
                }
            }
            for (index, total) in (0..).zip(of_block) {
                memory.set(evaluation.partials, index * blocks + block, total.0);
            }
        }
    }
}

fn text_at(memory: &Memory, bits: i128) -> Vec<u8> {
    memory.read(bits as u64, (bits >> 64) as u64)
}
