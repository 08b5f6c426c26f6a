//! One pass over the data. One thread loads the next window, and another makes the next steps from the current one.

use std::iter::FusedIterator;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, mem, vec};

use super::lookahead::{Lookahead, Outlet};
use super::minibatch::{Minibatch, StepMaker};
use super::source::LoadedWindow;
use crate::completion::Role;
use crate::compute::Compute;
use crate::error::{Error, Result};
use crate::system::cut;
use crate::transfer::Engine;

/// The steps of one epoch; see [`DataLoader::next_epoch`](super::DataLoader::next_epoch).
///
/// Its `next` blocks only if the step is not ready, and it ends after its first error. Dropping it releases all that
/// it made ahead, and blocks until the read that is under way returns.
#[must_use = "dropping it ends the epoch"]
pub struct Epoch {
    number: u64,
    steps: usize,
    progress: Arc<Progress>,
    ready: vec::IntoIter<Minibatch>,
    /// This is gone once the epoch has ended or failed.
    blocks: Option<Lookahead<Vec<Minibatch>>>,
    engine: Engine,
}

/// The number of an epoch's steps that were handed out. It is one more once the end was, too.
pub(super) struct Progress(AtomicUsize);

impl Progress {
    pub(super) fn at(step: usize) -> Arc<Self> {
        Arc::new(Self(step.into()))
    }

    pub(super) fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    fn advance(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl Epoch {
    pub(super) fn start(
        compute: &Compute,
        maker: Arc<StepMaker>,
        number: u64,
        progress: Arc<Progress>,
    ) -> Result<Self> {
        let (steps, first_step) = (maker.order.steps(), progress.get());
        let blocks = Lookahead::spawn("pinframe-steps", compute, move |compute, blocks| {
            make_blocks(compute, &maker, number, first_step, blocks)
        })?;
        let (ready, engine) = (vec::IntoIter::default(), compute.engine.clone());
        Ok(Self { number, steps, progress, ready, blocks: Some(blocks), engine })
    }

    /// The epoch's number, from zero.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Returns the next step if it is at hand, and never blocks. `None` says only that `next` must be asked.
    pub fn next_ready(&mut self) -> Option<Minibatch> {
        self.ready.next().inspect(|_| self.progress.advance())
    }

    fn next_block(&mut self) -> Result<Option<Minibatch>> {
        let Some(blocks) = &self.blocks else { return Ok(None) };
        self.engine.check_process()?;
        if self.progress.get() == self.steps {
            self.progress.advance();
            return Ok(None);
        }
        self.ready = blocks.next()?.into_iter();
        Ok(self.next_ready())
    }

    fn stop(&mut self) {
        let blocks = self.blocks.take();
        if self.engine.check_process().is_err() {
            // A forked child has none of the threads.
            mem::forget(blocks);
        }
    }
}

impl Iterator for Epoch {
    type Item = Result<Minibatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_ready().map(Ok).or_else(|| self.next_block().transpose());
        if !matches!(next, Some(Ok(_))) {
            self.stop();
        }
        next
    }
}

impl FusedIterator for Epoch {}

impl Drop for Epoch {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").field("number", &self.number).finish_non_exhaustive()
    }
}

fn make_blocks(
    compute: &Compute,
    maker: &Arc<StepMaker>,
    epoch: u64,
    first_step: usize,
    blocks: &Outlet<Vec<Minibatch>>,
) -> Result<()> {
    let splits = Arc::new(maker.order.deal(&maker.source.split_rows, epoch));
    let mut plans = maker.order.windows(epoch, first_step).peekable();
    let mut next = NextWindow::Absent;
    while let Some(plan) = plans.next() {
        let window = next.take()?.map_or_else(|| maker.source.load(compute, &splits, plan), Ok)?;
        if let Some(plan) = plans.peek().cloned() {
            let (maker, splits) = (maker.clone(), splits.clone());
            // Waiting in the queue for memory would hold up the steps of the window that has that memory.
            let ahead =
                compute.with_call_options(compute.engine.call_options.without_waiting(Role::User));
            let load = move |compute: &Compute, outlet: &Outlet<_>| {
                outlet.send(maker.source.load(compute, &splits, plan)?)
            };
            next = NextWindow::Loading(Lookahead::spawn("pinframe-window", &ahead, load)?);
        }
        for steps in cut(window.plan.steps.clone(), maker.block_steps) {
            let block = loop {
                match maker.block(compute, &window, steps.clone()) {
                    Err(error) if is_shortage(&error) && next.give_way() => {}
                    made => break made?,
                }
            };
            blocks.send(block)?;
        }
    }
    Ok(())
}

fn is_shortage(error: &Error) -> bool {
    matches!(error, Error::OutOfMemory { .. } | Error::DoesNotFit { .. })
}

/// The window that is loaded ahead. Running ahead never fails an epoch for want of memory.
enum NextWindow {
    Loading(Lookahead<LoadedWindow>),
    Loaded(Result<LoadedWindow>),
    /// It is loaded when its turn comes, after the window before it is dropped.
    Absent,
}

impl NextWindow {
    /// Blocks for the window, unless there was no memory for it.
    fn take(&mut self) -> Result<Option<LoadedWindow>> {
        let loaded = match mem::replace(self, Self::Absent) {
            Self::Loading(loading) => loading.next(),
            Self::Loaded(loaded) => loaded,
            Self::Absent => return Ok(None),
        };
        if loaded.as_ref().is_err_and(is_shortage) { Ok(None) } else { loaded.map(Some) }
    }

    /// Blocks to free memory: first its load's scratch, and then the window. Returns false once it has none.
    fn give_way(&mut self) -> bool {
        *self = match self {
            Self::Loading(loading) => Self::Loaded(loading.next()),
            Self::Loaded(_) => Self::Absent,
            Self::Absent => return false,
        };
        true
    }
}
