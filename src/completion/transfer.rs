//! The future of a call that runs in the background, and the promise through which that call ends it.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;

use super::{Cancellation, Completion, Ticket, block_on};
use crate::error::{Error, Result};
use crate::system::{LeakedByChild, while_blocked};

/// A call that is running in the background: a future for any runtime, which [`Transfer::wait`]
/// blocks on instead.
///
/// It runs whether or not it is polled, and keeps its inputs and its device alive. Neither polling
/// nor dropping it calls the driver or blocks.
///
/// Dropping it cancels the call. What is not yet sent stays unsent, a wait for memory or for a kernel
/// ends, and the memory is released once the device is done with it.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer<T>(LeakedByChild<TransferState<T>>);

struct TransferState<T> {
    completion: Completion,
    result: Arc<Mutex<Option<T>>>,
    cancellation: Arc<Cancellation>,
}

/// The background call's end of a [`Transfer`]. Dropping it unfulfilled, as a panic does, fails the call.
pub(crate) struct Promise<T> {
    // This field drops first, so that a result that nobody wants is released before anyone is woken.
    result: Arc<Mutex<Option<T>>>,
    ticket: Ticket,
}

impl<T> Transfer<T> {
    pub(crate) fn new(cancellation: Arc<Cancellation>) -> (Self, Promise<T>) {
        let (completion, ticket) = Completion::new(None);
        let result = Arc::new(Mutex::new(None));
        let state = TransferState { completion, result: result.clone(), cancellation };
        (Self(LeakedByChild::new(state)), Promise { result, ticket })
    }

    /// Blocks this thread until the call has ended.
    pub fn wait(self) -> Result<T> {
        let is_finished = self.is_finished();
        let cancellation = self.0.cancellation.clone();
        let wait = || block_on(self, || cancellation.set());
        if is_finished { wait() } else { while_blocked(wait) }
    }

    /// Returns whether the call has ended, so that a wait would not block.
    pub fn is_finished(&self) -> bool {
        self.0.birth.is_inherited() || self.0.completion.is_done()
    }
}

impl<T> Promise<T> {
    pub(crate) fn fulfil(self, outcome: Result<T>) {
        let Self { result, ticket } = self;
        let outcome = outcome.map(|made| *result.lock() = Some(made));
        // If the transfer is gone, this releases the result before the ticket ends.
        drop(result);
        ticket.end(outcome);
    }
}

impl<T> Future for Transfer<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.birth.check()?;
        ready!(self.0.completion.poll(context))?;
        let taken = || Error::invalid_argument("this transfer has given its result already");
        Poll::Ready(self.0.result.lock().take().ok_or_else(taken))
    }
}

impl<T> Drop for TransferState<T> {
    fn drop(&mut self) {
        if !self.completion.is_done() {
            self.cancellation.set();
        }
    }
}

impl<T> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("is_finished", &self.is_finished()).finish()
    }
}
