//! A transfer that is submitted, and the wait for its result.

use tracing::field::Empty;

use super::engine::Engine;
use crate::call::Call;
use crate::completion::{Completion, Watcher};
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::link::TransferStats;
use crate::observe::{Operation, operation};

/// A transfer whose chunks are all submitted. Dropping it stops what is not yet sent, and its memory is
/// released once the rest has ended.
#[must_use]
pub(crate) struct Pending<T> {
    pub(super) completion: Completion,
    pub(super) stats: TransferStats,
    pub(super) operation: Option<Operation>,
    /// This makes the result, once the bytes have landed.
    pub(super) finish: Box<dyn FnOnce() -> Result<T> + Send>,
}

impl<T> Pending<T> {
    pub(crate) fn has_landed(&self) -> bool {
        self.completion.is_done()
    }

    /// See [`Completion::then`].
    pub(crate) fn when_landed(&self, sequel: impl FnOnce(Result<()>) + Send + 'static) {
        self.completion.then(sequel);
    }

    pub(crate) fn watcher(&self) -> Watcher {
        self.completion.watcher()
    }
}

impl<T: 'static> Pending<T> {
    /// Adds a step to the making of the result.
    pub(crate) fn map<U>(self, step: impl FnOnce(T) -> U + Send + 'static) -> Pending<U> {
        self.and_then(|made| Ok(step(made)))
    }

    /// Adds a step that can fail.
    pub(crate) fn and_then<U>(
        self,
        step: impl FnOnce(T) -> Result<U> + Send + 'static,
    ) -> Pending<U> {
        let Self { completion, stats, operation, finish } = self;
        Pending { completion, stats, operation, finish: Box::new(|| finish().and_then(step)) }
    }
}

impl Engine {
    /// Starts a transfer: it runs `submit` in the call's retry loop, and shows the transfer to `tracing`
    /// from here until it has landed.
    pub(crate) fn start<T>(
        &self,
        call: &mut Call,
        direction: Direction,
        submit: impl FnMut(&mut Call) -> Result<Pending<T>>,
    ) -> Result<Pending<T>> {
        // A user cannot know when a prefetch runs, so it is no safe moment for what `begin_call` does.
        if call.is_prefetch() {
            self.check_process()?
        } else {
            self.begin_call()?
        }
        let device = self.driver().info().selector();
        let operation = match direction {
            Direction::Upload => operation!("upload", %device, bytes = Empty),
            Direction::Download => operation!("download", %device, bytes = Empty),
        };
        match operation.span.in_scope(|| call.run(&self.pools, self.health(), None, submit)) {
            Ok(pending) => {
                operation.span.record("bytes", pending.stats.submitted.bytes());
                Ok(Pending { operation: Some(operation), ..pending })
            }
            // A prefetch is made again, so its failure is not counted.
            Err(error) if call.is_prefetch() => Err(error),
            Err(error) => {
                self.note_failure(direction, &error);
                Err(error)
            }
        }
    }

    /// Blocks until the transfer has landed, and makes its result.
    pub(crate) fn wait<T>(&self, pending: Pending<T>) -> Result<T> {
        let Pending { completion, stats, operation, finish } = pending;
        let _operation = operation.map(Operation::entered);
        if stats.was_handed_off {
            self.driver().note_wait();
        }
        let outcome = completion.wait().and_then(|()| finish());
        match &outcome {
            Ok(_) => self.counters.add_success(&stats),
            Err(error) => self.note_failure(stats.direction, error),
        }
        outcome
    }

    /// Makes the result of an upload that [returns early](Call::returns_early), without waiting. The driver
    /// has all its chunks, so nothing is left to cancel, and its blocks have a fence.
    pub(crate) fn finish_early<T>(&self, pending: Pending<T>) -> Result<T> {
        let made = (pending.finish)()?;
        self.counters.add_success(&pending.stats);
        Ok(made)
    }

    /// Drops a transfer whose result nobody wants, and counts how it has ended or that it is cancelled. It
    /// does not block.
    pub(super) fn discard<T>(&self, pending: Pending<T>) {
        let Pending { completion, stats, .. } = pending;
        match if completion.is_done() { completion.wait() } else { Err(Error::Cancelled) } {
            Ok(()) => self.counters.add_success(&stats),
            Err(error) => self.note_failure(stats.direction, &error),
        }
    }

    pub(super) fn note_failure(&self, direction: Direction, error: &Error) {
        self.health().note(error);
        self.counters.add_failure(direction, error);
    }
}
