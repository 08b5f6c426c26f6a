//! One pass over the data. One thread loads the next window, and another makes the next steps from the current one.

use std::iter::FusedIterator;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;
use std::{fmt, mem, vec};

use super::minibatch::{Minibatch, StepMaker};
use super::source::LoadedWindow;
use crate::completion::{CallOptions, Cancellation, Role};
use crate::compute::Compute;
use crate::error::{Error, Result};
use crate::system::{cut, interrupt, spawn_thread};
use crate::transfer::Engine;
use crate::tuning::train::BLOCKS_AHEAD;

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
    workers: Option<EpochWorkers>,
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

struct EpochWorkers {
    /// This field comes first, so that the threads are cancelled before they are waited for.
    _cancel: CancelOnDrop,
    blocks: Producer<Vec<Minibatch>>,
}

struct CancelOnDrop(Arc<Cancellation>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.set();
    }
}

impl Epoch {
    pub(super) fn start(
        compute: &Compute,
        maker: Arc<StepMaker>,
        number: u64,
        progress: Arc<Progress>,
    ) -> Result<Self> {
        let engine = compute.engine.clone();
        let cancellation = Cancellation::under(engine.call_options.cancellation.as_deref());
        let compute = compute.with_call_options(CallOptions {
            cancellation: Some(cancellation.clone()),
            ..engine.call_options.clone()
        });
        let (steps, first_step) = (maker.order.steps(), progress.get());
        let blocks = Producer::spawn("pinframe-steps", BLOCKS_AHEAD, move |blocks| {
            make_blocks(&compute, &maker, number, first_step, blocks)
        })?;
        let workers = Some(EpochWorkers { _cancel: CancelOnDrop(cancellation), blocks });
        Ok(Self { number, steps, progress, ready: vec::IntoIter::default(), workers, engine })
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
        let Some(workers) = &self.workers else { return Ok(None) };
        self.engine.check_process()?;
        if self.progress.get() == self.steps {
            self.progress.advance();
            return Ok(None);
        }
        self.ready = workers.blocks.next()?.into_iter();
        Ok(self.next_ready())
    }

    fn stop(&mut self) {
        let workers = self.workers.take();
        if self.engine.check_process().is_err() {
            // A forked child has none of the threads.
            mem::forget(workers);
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
    // A window changes hands only once the one before it is dropped, so there are never more than two.
    let windows = Producer::spawn("pinframe-window", 0, {
        let (compute, maker) = (compute.clone(), maker.clone());
        move |windows| load_windows(&compute, &maker, epoch, first_step, windows)
    })?;
    let mut next_step = first_step;
    let mut make_all = || {
        while next_step < maker.order.steps() {
            let Some(window) = windows.next()? else { continue };
            for steps in cut(window.plan.steps.clone(), maker.block_steps) {
                blocks.send(maker.block(compute, &window, steps)?)?;
            }
            next_step = window.plan.steps.end;
        }
        Ok(())
    };
    // After an error, the window that is being loaded is of no use.
    make_all()
        .inspect_err(|_| compute.engine.call_options.cancellation.iter().for_each(|it| it.set()))
}

fn load_windows(
    compute: &Compute,
    maker: &StepMaker,
    epoch: u64,
    first_step: usize,
    windows: &Outlet<Option<LoadedWindow>>,
) -> Result<()> {
    let StepMaker { source, order, .. } = maker;
    let splits = order.deal(&source.split_rows, epoch);
    // Waiting in the queue for memory would hold up the steps of the window that has that memory.
    let ahead = compute.with_call_options(compute.engine.call_options.without_waiting(Role::User));
    for (index, plan) in order.windows(epoch, first_step).enumerate() {
        let early = (index > 0).then(|| source.load(&ahead, &splits, plan.clone()));
        let window = match early {
            None | Some(Err(Error::OutOfMemory { .. } | Error::DoesNotFit { .. })) => {
                // This returns once the earlier window is dropped.
                windows.send(None)?;
                source.load(compute, &splits, plan)?
            }
            Some(loaded) => loaded?,
        };
        windows.send(Some(window))?;
    }
    Ok(())
}

/// A thread that makes items a bounded way ahead. Dropping it blocks until the thread has ended.
struct Producer<T> {
    /// This field comes first, so that a thread that waits to send ends.
    items: Receiver<Result<T>>,
    _thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // A panic has shown as a missing item.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

struct Outlet<T>(SyncSender<Result<T>>);

impl<T> Outlet<T> {
    fn send(&self, item: T) -> Result<()> {
        self.0.send(Ok(item)).map_err(|_| Error::Cancelled)
    }
}

impl<T: Send + 'static> Producer<T> {
    fn spawn(
        name: &str,
        ahead: usize,
        produce: impl FnOnce(&Outlet<T>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (sender, items) = mpsc::sync_channel(ahead);
        let thread = spawn_thread(name, move || {
            let outlet = Outlet(sender);
            if let Err(error) = produce(&outlet) {
                let _ = outlet.0.send(Err(error));
            }
        })?;
        Ok(Self { items, _thread: JoinOnDrop(Some(thread)) })
    }

    /// Blocks for an item that is due. A thread that has ended without it has panicked.
    fn next(&self) -> Result<T> {
        let panicked = Error::Internal { reason: "a thread of the training loader panicked" };
        interrupt::receive(&self.items)?.unwrap_or(Err(panicked))
    }
}
