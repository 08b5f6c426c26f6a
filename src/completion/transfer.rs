//! A call that runs elsewhere, as its caller sees it.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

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

/// The other end. Dropped unkept, as in a panic, it fails the call.
pub(crate) struct Promise<T> {
    // First, so that a result that nobody wants is released before anyone is woken.
    result: Arc<Mutex<Option<T>>>,
    ticket: Ticket,
}

impl<T> Transfer<T> {
    pub(crate) fn new(cancellation: Arc<Cancellation>) -> (Self, Promise<T>) {
        let ((completion, ticket), result) = (Completion::new(None), Arc::new(Mutex::new(None)));
        let pending = TransferState { completion, result: result.clone(), cancellation };
        (Self(LeakedByChild::new(pending)), Promise { result, ticket })
    }

    /// Blocks this thread until the call has ended.
    pub fn wait(self) -> Result<T> {
        let (is_finished, cancellation) = (self.is_finished(), self.0.cancellation.clone());
        let wait = || block_on(self, || cancellation.set());
        if is_finished { wait() } else { while_blocked(wait) }
    }

    /// Whether the call has ended, so that a wait would not block.
    pub fn is_finished(&self) -> bool {
        self.0.birth.is_inherited() || self.0.completion.is_done()
    }
}

impl<T> Promise<T> {
    pub(crate) fn fulfil(self, outcome: Result<T>) {
        let Self { result, ticket } = self;
        ticket.end(outcome.map(move |made| *result.lock() = Some(made)));
    }
}

impl<T> Future for Transfer<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.birth.check()?;
        let taken = || Error::invalid_argument("this transfer has given its result already");
        self.0
            .completion
            .poll(context)
            .map(|outcome| outcome.and_then(|()| self.0.result.lock().take().ok_or_else(taken)))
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
