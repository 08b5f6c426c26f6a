//! Finding the first k rows in an order, without sorting them all.
//!
//! The k-th row of any sample is a *threshold*: the first k rows of the table are not behind it. So a sample is
//! sorted, and then only the rows that its threshold leaves. Both have about √(k × rows). If too many are left, those
//! that were listed are the next sample.

use std::mem;

use arrow_schema::DataType;
use smallvec::smallvec;

use super::LoadedProgram;
use crate::column::{DeviceBuffer, DeviceColumn, DeviceTable};
use crate::compute::kernels::{Candidates, MergeCandidates, Status};
use crate::compute::{Compute, Job};
use crate::error::Result;
use crate::expr::{Expr, Lowering, Op, Opcode, Program};
use crate::tuning::eval::{FEWEST_CANDIDATES, candidates_per_sampled_row};

struct TopSearch<'a> {
    table: &'a DeviceTable,
    k: usize,
    ranking: u8,
    capacity: usize,
    /// The first rows of the last sort.
    rows: DeviceBuffer,
    /// The k-th candidate of the last sort.
    threshold: DeviceBuffer,
    /// Keys may point to the literals in these.
    programs: Vec<LoadedProgram<'a>>,
}

impl Compute {
    /// Returns the positions of the `k` rows with the greatest values or the least, in that order.
    pub(crate) fn top_rows(
        &self,
        table: &DeviceTable,
        k: usize,
        by: &Expr,
        are_greatest: bool,
    ) -> Result<DeviceColumn> {
        let categories = |position| self.categories(table, position);
        let mut lowering = Lowering::new(table.schema(), [by], &categories)?;
        let typed = lowering.values(by)?;
        let (key, kind) = lowering.sort_key(&typed)?;
        let ranking = kind | if are_greatest { Op::GREATER_WINS } else { 0 };

        let len = table.num_rows();
        let k = k.min(len);
        let sample = ((len as f64 * k as f64).sqrt() as usize).max(k.saturating_mul(2));
        let capacity =
            sample.saturating_mul(candidates_per_sampled_row(k)).max(FEWEST_CANDIDATES).min(len);
        let [mut of_sample, mut of_all] =
            [(); 2].map(|()| Program::new(&lowering.terms, table.schema()));
        of_sample.sample(sample as f64 / len as f64);
        for program in [&mut of_sample, &mut of_all] {
            program.consume(key, Opcode::OFFER.with(ranking), 0);
        }

        self.run_programs(table, [&of_all], |job| {
            let rows = job.zeroed(k.saturating_mul(8))?;
            let mut search = TopSearch {
                table,
                k,
                ranking,
                capacity,
                rows,
                threshold: DeviceBuffer::EMPTY,
                programs: Vec::new(),
            };
            // SAFETY: both programs read the same columns, which the job holds, and they only offer rows.
            unsafe {
                if k > 0 && capacity < len {
                    search.narrow(job, &of_sample, None)?;
                }
                while k > 0 && search.narrow(job, &of_all, Some(by))? > capacity {}
                Ok(job.column(&DataType::Int64, k, None, (smallvec![search.rows], vec![]), true))
            }
        })
    }
}

impl<'a> TopSearch<'a> {
    /// Lists and sorts the rows that a program offers, and returns their number. With an expression to name, a faulty
    /// row is an error.
    ///
    /// # Safety
    /// The job must hold the program's columns, and the program must not store anything.
    unsafe fn narrow(
        &mut self,
        job: &mut Job<'_>,
        program: &'a Program<'a>,
        expression: Option<&Expr>,
    ) -> Result<usize> {
        // A sort of keys that another library changes meanwhile may leave gaps, which must not pass for addresses.
        let mut list = job.zeroed_scratch(self.capacity.saturating_mul(Candidates::WORDS))?;
        let mut loaded = job.load_program(program, self.table.into())?;
        let (capacity, threshold) = (self.capacity as u64, self.threshold.address());
        loaded.evaluation.candidates = Candidates { list: list.address(), capacity, threshold };
        // SAFETY: the caller's promise, and the list has that capacity.
        unsafe { job.start_program(&loaded)? };
        let status = match expression {
            Some(expression) => job.finish_program(&loaded, &[expression])?,
            None => job.status_of(&loaded)?,
        };
        self.programs.push(loaded);
        let offered = status[Status::OFFERED] as usize;
        let len = offered.min(self.capacity);
        if len < self.k {
            return Ok(offered);
        }

        let mut spare = job.zeroed_scratch(len * Candidates::WORDS)?;
        for run in (0..len.next_power_of_two().ilog2().max(1)).map(|pass| 1 << pass) {
            let merge = MergeCandidates {
                from: list.address(),
                to: spare.address(),
                len: len as u64,
                run: run as u64,
                kept: self.k as u64,
                ranking: self.ranking.into(),
                rows: if 2 * run >= len { self.rows.address() } else { 0 },
            };
            // SAFETY: both lists have that many candidates, whose text the job holds, and there is room for k rows.
            unsafe { job.launch(merge)? };
            mem::swap(&mut list, &mut spare);
        }
        let size = 8 * Candidates::WORDS;
        self.threshold = list.slice((self.k - 1) * size..self.k * size);
        Ok(offered)
    }
}
