//! How work ends, and how others learn of it.
//!
//! Each unfinished part of a transfer holds a [`Ticket`]. When the last ticket ends, the transfer's memory
//! is released, and its [`Completion`] gets one outcome, which a thread can wait for or a task can poll.
//! [`Transfer`] is the public future on top of that. For work on the device itself, there is [`Fence`].

mod fence;
mod health;
mod options;
mod transfer;

use std::future::{Future, poll_fn};
use std::mem;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;

pub(crate) use self::fence::Fence;
pub(crate) use self::health::{DrainOnDrop, Health};
pub use self::options::WhenShort;
pub(crate) use self::options::{CallId, CallOptions, Cancellation, Role};
pub(crate) use self::transfer::Promise;
pub use self::transfer::Transfer;
use crate::error::{Error, Result};
use crate::system::interrupt;
use crate::system::sync::atomic::{AtomicBool, Ordering};
use crate::system::sync::thread::{self, Thread};
use crate::tuning::INTERRUPTED_WAIT_POLL;

/// The outcome of a transfer, which is there once every [`Ticket`] has ended and all that they held is
/// released. Dropping it tells the tickets that their work is not wanted, and releases nothing early.
pub(crate) struct Completion(Arc<SharedOutcome>);

/// A handle that hears of a completion. Unlike the completion, it can be dropped without cancelling anything.
pub(crate) struct Watcher(Arc<SharedOutcome>);

/// What a completion shares with its tickets and its watcher.
#[derive(Default)]
struct SharedOutcome {
    state: Mutex<OutcomeState>,
    /// Whether the completion was dropped, or its waiter interrupted.
    is_abandoned: AtomicBool,
}

#[derive(Default)]
struct OutcomeState {
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
    /// The function that a [`Watcher`] has asked to run at the end.
    callback: Option<Box<dyn FnOnce() + Send>>,
    /// The function that starts the work that follows the transfer.
    sequel: Option<Box<dyn FnOnce(Result<()>) + Send>>,
}

/// One share of a transfer's unfinished work. Dropping it without [`Ticket::end`], as a panic or a
/// failed submission does, fails the transfer and so stops its other shares.
pub(crate) struct Ticket {
    group: Arc<TicketGroup>,
    has_ended: bool,
}

/// What all the tickets of one transfer share. It drops with the last of them, and that sets the outcome.
struct TicketGroup {
    first_error: OnceLock<Error>,
    held: Mutex<Vec<Arc<dyn Send + Sync>>>,
    shared: Arc<SharedOutcome>,
    cancellation: Option<Arc<Cancellation>>,
}

impl Completion {
    pub(crate) fn new(cancellation: Option<Arc<Cancellation>>) -> (Self, Ticket) {
        let shared = Arc::<SharedOutcome>::default();
        let group = TicketGroup {
            first_error: OnceLock::new(),
            held: Mutex::default(),
            shared: shared.clone(),
            cancellation,
        };
        (Self(shared), Ticket { group: Arc::new(group), has_ended: false })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.0.state.lock().outcome.is_some()
    }

    pub(crate) fn watcher(&self) -> Watcher {
        Watcher(self.0.clone())
    }

    /// Calls `sequel` with the outcome, on the thread that ends the last ticket, or at once if that has ended. A
    /// completion has one sequel, which no watcher replaces.
    pub(crate) fn then(&self, sequel: impl FnOnce(Result<()>) + Send + 'static) {
        let mut state = self.0.state.lock();
        let Some(outcome) = state.outcome.clone() else {
            state.sequel = Some(Box::new(sequel));
            return;
        };
        drop(state);
        sequel(outcome);
    }

    pub(crate) fn poll(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut state = self.0.state.lock();
        if let Some(outcome) = &state.outcome {
            return Poll::Ready(outcome.clone());
        }
        // Dropping a waker runs an async runtime's code, so the earlier one outlives the lock.
        let _earlier = state.waker.replace(context.waker().clone());
        drop(state);
        Poll::Pending
    }

    /// Parks the thread until the outcome is there. An interrupt cancels what is not yet sent, and the
    /// wait goes on for the rest, so that the caller still releases its own sources.
    pub(crate) fn wait(self) -> Result<()> {
        // A small transfer is over already, and needs no waker.
        let outcome = self.0.state.lock().outcome.clone();
        let cancel = || self.0.is_abandoned.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|| block_on(poll_fn(|context| self.poll(context)), cancel))
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, Ordering::Relaxed);
    }
}

impl Watcher {
    /// Runs `callback` on the thread that ends the last ticket, or at once if that has ended.
    pub(crate) fn when_done(self, callback: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        if state.outcome.is_none() {
            // Dropping an earlier callback can run a runtime's code, so that waits until the lock is free.
            let _earlier = state.callback.replace(Box::new(callback));
            drop(state);
        } else {
            drop(state);
            callback();
        }
    }
}

/// Parks the thread until the future is ready. If the thread is interrupted, it calls `cancel` and waits on.
fn block_on<F: Future>(future: F, cancel: impl Fn()) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            // A signal handler that waits too can use up the wake-up, so an interruptible thread never
            // parks for good.
            Poll::Pending => match interrupt::check() {
                Ok(None) => thread::park(),
                Ok(Some(interval)) => thread::park_timeout(interval),
                Err(_) => {
                    cancel();
                    thread::park_timeout(INTERRUPTED_WAIT_POLL);
                }
            },
        }
    }
}

impl Ticket {
    /// Makes another share of the same work.
    pub(crate) fn split(&self) -> Self {
        Self { group: self.group.clone(), has_ended: false }
    }

    /// Keeps `memory` alive until the last ticket has ended.
    pub(crate) fn hold(&self, memory: Arc<dyn Send + Sync>) {
        self.group.held.lock().push(memory);
    }

    /// Returns a number that all tickets of this transfer have, and no other live ticket.
    pub(crate) fn transfer_id(&self) -> usize {
        Arc::as_ptr(&self.group).addr()
    }

    /// Fails if any share has failed or the transfer is cancelled. This share then need not run.
    pub(crate) fn status(&self) -> Result<()> {
        let TicketGroup { first_error, shared, cancellation, .. } = &*self.group;
        match first_error.get() {
            Some(error) => Err(error.clone()),
            None if shared.is_abandoned.load(Ordering::Relaxed) => Err(Error::Cancelled),
            None => cancellation.as_deref().map_or(Ok(()), Cancellation::check),
        }
    }

    pub(crate) fn end(mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.group.first_error.get_or_init(|| error);
        }
        self.has_ended = true;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.has_ended {
            let abandoned =
                || Error::Internal { reason: "part of a call was abandoned, as by a panic" };
            self.group.first_error.get_or_init(abandoned);
        }
    }
}

impl Drop for TicketGroup {
    fn drop(&mut self) {
        // The memory goes first, so that whoever wakes finds it back in its pool.
        drop(mem::take(self.held.get_mut()));
        let mut state = self.shared.state.lock();
        state.outcome = Some(self.first_error.take().map_or(Ok(()), Err));
        let waker = state.waker.take();
        let callback = state.callback.take();
        let sequel = state.sequel.take().zip(state.outcome.clone());
        drop(state);
        if let Some((sequel, outcome)) = sequel {
            sequel(outcome);
        }
        if let Some(waker) = waker {
            waker.wake();
        }
        if let Some(callback) = callback {
            callback();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn a_task_is_woken_once_by_the_last_ticket() {
        let (completion, first) = Completion::new(None);
        let second = first.split();
        let wakes = Arc::new(Wakes::default());
        let waker = Waker::from(wakes.clone());
        let poll = || completion.poll(&mut Context::from_waker(&waker));

        assert!(poll().is_pending());
        first.end(Ok(()));
        assert_eq!(wakes.0.load(Ordering::Relaxed), 0);
        second.end(Ok(()));
        assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
        assert!(matches!(poll(), Poll::Ready(Ok(()))));
    }

    #[test]
    fn memory_outlives_a_failure_and_a_dropped_completion() {
        let (completion, first) = Completion::new(None);
        let second = first.split();
        let memory = Arc::new(0);
        first.hold(memory.clone());
        drop(completion);
        first.end(Err(Error::WrongDevice));
        assert!(matches!(second.status(), Err(Error::WrongDevice)));
        assert_eq!(Arc::strong_count(&memory), 2);
        second.end(Ok(()));
        assert_eq!(Arc::strong_count(&memory), 1);
    }

    #[test]
    fn an_abandoned_ticket_is_a_failure() {
        let (completion, ticket) = Completion::new(None);
        thread::spawn(|| drop(ticket));
        assert!(matches!(completion.wait(), Err(Error::Internal { .. })));
    }
}
