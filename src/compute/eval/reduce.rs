//! Reductions, of which one launch computes many.

use std::collections::HashMap;

use crate::column::{DeviceTable, Window};
use crate::compute::Compute;
use crate::compute::kernels::Status;
use crate::error::Result;
use crate::expr::{Accumulator, Expr, Lowering, PlannedReduction, Program, Reduction, Scalar};
use crate::tuning::eval::REDUCTIONS_PER_LAUNCH;

/// The reductions of one launch.
struct Pass<'a> {
    program: Program<'a>,
    /// The expression that each of the program's tags stands for.
    expressions: Vec<&'a Expr>,
    /// Each reduction, with the indices of its accumulators.
    reductions: Vec<(&'a PlannedReduction<'a>, Vec<usize>)>,
}

impl<'a> Pass<'a> {
    fn add(&mut self, reductions: &'a [PlannedReduction<'a>]) {
        let mut known = HashMap::new();
        for planned in reductions {
            let (term, tag) = (planned.term, self.expressions.len());
            self.expressions.push(planned.values());
            let accumulator = |&op| {
                *known.entry((term, op)).or_insert_with(|| self.program.accumulate(term, op, tag))
            };
            self.reductions.push((planned, planned.ops.iter().map(accumulator).collect()));
        }
    }
}

impl Compute {
    /// Returns the reductions of the rows for which the condition is true, or without one of all rows.
    pub(crate) fn reduce(
        &self,
        table: &DeviceTable,
        condition: Option<&Expr>,
        reductions: &[Reduction],
    ) -> Result<Vec<Scalar>> {
        let expressions =
            condition.into_iter().chain(reductions.iter().map(|reduction| &reduction.values));
        let categories = |position| self.categories(table, position);
        let mut lowering = Lowering::new(table.schema(), expressions, &categories)?;
        let restriction = condition.map(|condition| lowering.condition(condition)).transpose()?;
        let planned = reductions
            .iter()
            .map(|reduction| reduction.plan(&mut lowering))
            .collect::<Result<Vec<_>>>()?;
        let pass = |reductions| {
            let mut program = Program::new(&lowering.terms, table.schema());
            if let Some(term) = restriction {
                program.restrict(term, 0);
            }
            let mut pass =
                Pass { program, expressions: Vec::from_iter(condition), reductions: Vec::new() };
            pass.add(reductions);
            pass
        };
        let passes: Vec<_> = planned.chunks(REDUCTIONS_PER_LAUNCH).map(pass).collect();

        self.run_programs(table, passes.iter().map(|pass| &pass.program), |job| {
            let mut answers = Vec::new();
            for Pass { program, expressions, reductions } in &passes {
                let loaded = job.load_program(program, table.into())?;
                // SAFETY: the job holds the program's columns, and the program only accumulates.
                unsafe { job.start_program(&loaded)? };
                let words = job.finish_program(&loaded, expressions)?;
                let totals = words[Status::WORDS..].as_chunks().0;
                for (planned, indices) in reductions {
                    let own: Vec<_> =
                        indices.iter().map(|&index| Accumulator(totals[index])).collect();
                    // The text lies in a column or in the program, and the job holds both.
                    let read = |address, len| job.download(Window { block: None, address, len });
                    answers.push(planned.answer(&own, program.is_wide, read)?);
                }
            }
            Ok(answers)
        })
    }
}
