//! Running expressions on the device: as columns, as reductions, and to find the top rows.

mod categories;
mod columns;
mod reduce;
mod top;

use super::job::out_of_bounds;
use super::kernels::{Evaluate, Evaluation, Input, MergeAccumulators, Status, THREADS};
use super::segments::{NumberedRows, Segments};
use super::{Compute, Job};
use crate::column::{DeviceBuffer, DeviceTable, check_no_extension};
use crate::error::Result;
use crate::expr::{Accumulator, Expr, Instruction, Program};
use crate::tuning::eval::{MAX_REDUCING_BLOCKS, SHARED_BYTES};

/// A program with its table's segments, on the device.
struct LoadedProgram<'a> {
    program: &'a Program<'a>,
    evaluation: Evaluation,
    /// This starts with the status and the accumulators' totals. Text that the program gives may point into it.
    words: DeviceBuffer,
    _partials: DeviceBuffer,
}

impl Compute {
    /// Runs a job that holds the columns of a table that these programs read.
    fn run_programs<'a, T>(
        &self,
        table: &DeviceTable,
        programs: impl IntoIterator<Item = &'a Program<'a>>,
        work: impl FnMut(&mut Job<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut columns = Vec::new();
        for input in programs.into_iter().flat_map(|program| &program.inputs) {
            let field = table.schema().field(input.position);
            if input.has_values {
                check_no_extension(
                    field.name(),
                    field.data_type(),
                    table.extension_at(input.position),
                )?;
            }
            columns.extend(table.batches().iter().map(|batch| &batch.columns()[input.position]));
        }
        self.run(columns, work)
    }
}

impl Job<'_> {
    /// Queues the writing of a program for these rows, whose schema it must have been made for.
    fn load_program<'a>(
        &mut self,
        program: &'a Program<'a>,
        rows: NumberedRows<'_>,
    ) -> Result<LoadedProgram<'a>> {
        let segments = Segments::of(rows, program)?;
        let accumulators = program.accumulators.len();
        let mut words = vec![0; Status::WORDS + Accumulator::WORDS * accumulators];
        let mut append = |part: &mut dyn Iterator<Item = u64>| {
            let start = 8 * words.len() as u64;
            words.extend(part);
            start
        };
        let code = append(&mut program.instructions().flat_map(Instruction::encode));
        let ops = append(
            &mut program
                .accumulators
                .iter()
                .map(|op| u64::from(op.code.0) | u64::from(op.mode) << 8),
        );
        let data = append(&mut program.data.iter().chain(&segments.payloads).copied());
        let first_segment = append(&mut segments.words.iter().copied());
        let words = self.store(&words)?;

        let warp_bytes = size_of::<Accumulator>() * accumulators + program.stack_bytes as usize;
        let warps = (SHARED_BYTES / warp_bytes.max(1)).min(THREADS as usize / 32);
        let most_blocks = if accumulators > 0 { MAX_REDUCING_BLOCKS } else { i32::MAX as usize };
        let blocks = segments.tiles.div_ceil(warps).min(most_blocks);
        let partials = self.scratch(Accumulator::WORDS * accumulators * blocks)?;
        let evaluation = Evaluation {
            status: words.address(),
            code: words.address() + code,
            code_len: (ops - code) / (8 * Instruction::WORDS as u64),
            data: words.address() + data,
            segments: words.address() + first_segment,
            segment_count: segments.count as u64,
            segment_words: (Evaluation::SEGMENT_WORDS + Input::WORDS * program.inputs.len()) as u64,
            tiles: segments.tiles as u64,
            blocks: blocks as u64,
            warps: warps as u64,
            warp_bytes: warp_bytes as u64,
            accumulator_ops: words.address() + ops,
            accumulators: accumulators as u64,
            partials: partials.address(),
            output: Default::default(),
            candidates: Default::default(),
        };
        Ok(LoadedProgram { program, evaluation, words, _partials: partials })
    }

    /// Queues a program, and the merging of its accumulators.
    ///
    /// # Safety
    /// The job must hold the program's columns. If the program stores or offers rows, the evaluation must point to
    /// memory for them that the job has allocated.
    unsafe fn start_program(&self, loaded: &LoadedProgram<'_>) -> Result<()> {
        let evaluation = loaded.evaluation;
        let merge = MergeAccumulators {
            ops: evaluation.accumulator_ops,
            partials: evaluation.partials,
            count: evaluation.accumulators,
            partials_each: evaluation.blocks,
            to: evaluation.status + 8 * Status::WORDS as u64,
        };
        // SAFETY: the caller's promise. The segments describe those columns, and the kernel checks where each row
        // points. The program takes only text for an address, and its stack and accumulators have their room.
        unsafe {
            match loaded.program.is_wide {
                true => self.launch(Evaluate::<true>(evaluation))?,
                false if loaded.program.is_plain() => {
                    self.launch(Evaluate::<false, true>(evaluation))?
                }
                false => self.launch(Evaluate::<false>(evaluation))?,
            }
            self.launch(merge)
        }
    }

    /// Waits for a program's status and totals.
    fn status_of(&mut self, loaded: &LoadedProgram<'_>) -> Result<Vec<u64>> {
        self.fetch(
            &loaded.words.slice(0..(loaded.evaluation.code - loaded.evaluation.status) as usize),
        )
    }

    /// Works like [`Self::status_of`], but fails if the program reported a row. Its tags count among `expressions`.
    fn finish_program(
        &mut self,
        loaded: &LoadedProgram<'_>,
        expressions: &[&Expr],
    ) -> Result<Vec<u64>> {
        let status = self.status_of(loaded)?;
        let report = |word: usize| {
            let report = Some(!status[word] as usize).filter(|_| status[word] != 0)?;
            Some((report >> Status::TAG_BITS, report % (1 << Status::TAG_BITS)))
        };
        if let Some((_, input)) = report(Status::OUT_OF_BOUNDS) {
            return Err(out_of_bounds(loaded.program.name_of(input)));
        }
        match report(Status::OVERFLOW) {
            Some((row, tag)) => Err(expressions[tag].overflow(Some(row))),
            None => Ok(status),
        }
    }
}
