//! Which rows each rank gets in each step. It is pure, so every rank works it out alone.
//!
//! An epoch is one *sequence* of all rows, of which each rank has a contiguous *share*. Stored checkpoints depend
//! on this order, so it must not change without a new version of the state.

use std::ops::Range;

use crate::compute::Permutation;
use crate::error::{Error, Result};
use crate::io::Portion;

/// These keep the permutations of one epoch unrelated.
const ALL_ROWS: u64 = 0;
const SPLITS: u64 = 1;
const WINDOW: u64 = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct RowOrder {
    pub(super) rows: usize,
    /// The most rows that are mixed at once.
    pub(super) window_rows: usize,
    pub(super) batch_size: usize,
    pub(super) shuffle: bool,
    pub(super) seed: u64,
    pub(super) drop_last: bool,
    pub(super) rank: usize,
    pub(super) world_size: usize,
}

/// Some steps of one rank, whose rows are on the device together.
#[derive(Clone, Debug)]
pub(super) struct WindowPlan {
    pub(super) steps: Range<usize>,
    /// Its part of the sequence.
    pub(super) rows: Range<usize>,
    /// This gives the window's row for each position in that part.
    pub(super) permutation: Option<Permutation>,
}

impl RowOrder {
    pub(super) fn check(&self) -> Result<()> {
        let Self { rows, batch_size, world_size, .. } = *self;
        let steps = self.steps();
        if steps > rows / world_size {
            return Err(Error::invalid_argument(format!(
                "{rows} rows in batches of {batch_size} cannot give each of {world_size} ranks \
                 {steps} steps that are not empty; set drop_last, or use fewer ranks"
            )));
        }
        Ok(())
    }

    pub(super) fn is_one_window(&self) -> bool {
        self.rows <= self.window_rows
    }

    /// Returns the number of steps that each rank takes.
    pub(super) fn steps(&self) -> usize {
        let step_rows = self.batch_size.saturating_mul(self.world_size);
        if self.drop_last { self.rows / step_rows } else { self.rows.div_ceil(step_rows) }
    }

    fn share(&self) -> Range<usize> {
        let used = match self.drop_last {
            true => self.steps() * self.batch_size * self.world_size,
            false => self.rows,
        };
        let start = |rank| even_cut(used, self.world_size, rank);
        start(self.rank)..start(self.rank + 1)
    }

    /// Returns the part of the sequence that some steps take. Steps are full while that leaves a row for each later
    /// one.
    pub(super) fn rows_of(&self, steps: Range<usize>) -> Range<usize> {
        let (share, all_steps) = (self.share(), self.steps());
        let start = |step: usize| {
            let full = step.saturating_mul(self.batch_size);
            share.start + full.min(share.len() - (all_steps - step))
        };
        start(steps.start)..start(steps.end)
    }

    /// Returns the windows that have the steps from `first_step` on. They are about equally long, so that the last
    /// mixes as well as the others.
    pub(super) fn windows(self, epoch: u64, first_step: usize) -> impl Iterator<Item = WindowPlan> {
        let all_steps = self.steps();
        let count = match self.is_one_window() {
            true => all_steps.min(1),
            false => all_steps.div_ceil((self.window_rows / self.batch_size).max(1)),
        };
        let plan = move |index: usize| {
            let steps = even_cut(all_steps, count, index)..even_cut(all_steps, count, index + 1);
            let (rows, seeds) = match self.is_one_window() {
                true => (0..self.rows, [ALL_ROWS, 0, 0]),
                false => (self.rows_of(steps.clone()), [WINDOW, self.rank as u64, index as u64]),
            };
            let permutation = self.permutation(rows.len(), epoch, seeds);
            WindowPlan { steps: steps.start.max(first_step)..steps.end, rows, permutation }
        };
        (0..count).map(plan).filter(|window| !window.steps.is_empty())
    }

    fn permutation(&self, len: usize, epoch: u64, [a, b, c]: [u64; 3]) -> Option<Permutation> {
        self.shuffle.then(|| Permutation::new(len, &[self.seed, epoch, a, b, c]))
    }

    /// Puts splits of these lengths in the order that they have in an epoch's sequence.
    pub(super) fn deal(&self, split_rows: &[usize], epoch: u64) -> DealtSplits {
        let permutation = self.permutation(split_rows.len(), epoch, [SPLITS, 0, 0]);
        let permutation = permutation.filter(|_| !self.is_one_window());
        let mut end = 0;
        let place = |position| {
            let split = permutation.map_or(position, |it| it.at(position));
            end += split_rows[split];
            (split, end - split_rows[split]..end)
        };
        DealtSplits((0..split_rows.len()).map(place).filter(|(_, rows)| !rows.is_empty()).collect())
    }
}

/// Each split that has rows, with its part of the sequence.
pub(super) struct DealtSplits(Vec<(usize, Range<usize>)>);

impl DealtSplits {
    /// Returns the portions that make up a part of the sequence. Those between the first and the last are whole, and
    /// come in the order of the files, which are then each opened once.
    pub(super) fn portions(&self, wanted: &Range<usize>) -> Vec<Portion> {
        let first = self.0.partition_point(|(_, rows)| rows.end <= wanted.start);
        let last = self.0.partition_point(|(_, rows)| rows.start < wanted.end);
        let portion = |(split, rows): &(usize, Range<usize>)| Portion {
            split: *split,
            rows: wanted.start.saturating_sub(rows.start)..wanted.end.min(rows.end) - rows.start,
        };
        let mut portions: Vec<_> = self.0[first..last].iter().map(portion).collect();
        if let [_, between @ .., _] = &mut portions[..] {
            between.sort_unstable_by_key(|portion| portion.split);
        }
        portions
    }
}

/// Returns where one of `parts` even parts of `len` starts.
fn even_cut(len: usize, parts: usize, part: usize) -> usize {
    (len as u128 * part as u128 / parts as u128) as usize
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Returns the source's rows in each step from `first_step` on.
    fn steps_of(order: RowOrder, splits: &[usize], epoch: u64, first: usize) -> Vec<Vec<usize>> {
        let dealt = order.deal(splits, epoch);
        let mut steps = Vec::new();
        for window in order.windows(epoch, first) {
            assert!(window.rows.len() <= order.window_rows.max(order.batch_size));
            let source_rows = |Portion { split, rows }| {
                let start: usize = splits[..split].iter().sum();
                start + rows.start..start + rows.end
            };
            let loaded: Vec<_> =
                dealt.portions(&window.rows).into_iter().flat_map(source_rows).collect();
            assert_eq!(loaded.len(), window.rows.len());
            for step in window.steps {
                let positions = order.rows_of(step..step + 1).map(|it| it - window.rows.start);
                let row = |at| loaded[window.permutation.map_or(at, |it| it.at(at))];
                steps.push(positions.map(row).collect());
            }
        }
        steps
    }

    #[test]
    fn ranks_take_equally_many_steps_and_each_row_once() {
        let mut random = StdRng::seed_from_u64(27);
        let mut refused = 0;
        for seed in 0..2000 {
            let splits: Vec<usize> =
                (0..random.random_range(0..8)).map(|_| random.random_range(0..20)).collect();
            let order = RowOrder {
                rows: splits.iter().sum(),
                window_rows: random.random_range(1..100),
                batch_size: random.random_range(1..9),
                shuffle: random.random(),
                seed,
                drop_last: random.random(),
                rank: 0,
                world_size: random.random_range(1..6),
            };
            let RowOrder { rows, batch_size, world_size, drop_last, .. } = order;
            if order.check().is_err() {
                assert!(!drop_last && (rows < world_size || batch_size == 1), "{order:?}");
                refused += 1;
                continue;
            }
            let mut seen = Vec::new();
            for rank in 0..world_size {
                let order = RowOrder { rank, ..order };
                let steps = steps_of(order, &splits, 1, 0);
                assert_eq!(steps.len(), order.steps());
                for (step, rows) in steps.iter().enumerate() {
                    let may_be_short = !drop_last && step + 2 >= steps.len();
                    let fewest = if may_be_short { 1 } else { batch_size };
                    assert!((fewest..=batch_size).contains(&rows.len()), "{order:?}");
                }
                let first = random.random_range(0..=steps.len());
                assert_eq!(steps_of(order, &splits, 1, first), steps[first..]);
                seen.extend(steps.into_iter().flatten());
            }
            assert!(order.shuffle || seen.is_sorted());
            seen.sort_unstable();
            assert!(seen.is_sorted_by(|a, b| a < b) && seen.iter().all(|&row| row < rows));
            assert!(rows - seen.len() < if drop_last { batch_size * world_size } else { 1 });
        }
        assert!((1..500).contains(&refused));
    }
}
