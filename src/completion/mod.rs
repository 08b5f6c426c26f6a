//! The end of a transfer: one outcome that a thread can wait for or a task can poll.

mod fence;
mod health;
mod options;
mod transfer;

use std::future::{Future, poll_fn};
use std::mem;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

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

/// Resolves once every [`Ticket`] has ended and all that they held is released. Dropping it tells the
/// tickets that their work is not wanted, and releases nothing early.
pub(crate) struct Completion(Arc<Signal>);

/// Hears of a completion without owning it.
pub(crate) struct Watcher(Arc<Signal>);

#[derive(Default)]
struct Signal {
    state: Mutex<State>,
    is_abandoned: AtomicBool,
}

#[derive(Default)]
struct State {
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
    next: Option<Box<dyn FnOnce() + Send>>,
}

/// One share of a transfer's unfinished work. Dropped without [`Ticket::end`], as in a panic,
/// it fails the transfer.
pub(crate) struct Ticket {
    work: Arc<Work>,
    ended: bool,
}

struct Work {
    first_error: OnceLock<Error>,
    held: Mutex<Vec<Arc<dyn Send + Sync>>>,
    signal: Arc<Signal>,
    cancellation: Option<Arc<Cancellation>>,
}

impl Completion {
    pub(crate) fn new(cancellation: Option<Arc<Cancellation>>) -> (Self, Ticket) {
        let (first_error, held, signal) =
            (OnceLock::new(), Mutex::default(), Arc::<Signal>::default());
        let work = Work { first_error, held, signal: signal.clone(), cancellation };
        (Self(signal), Ticket { work: Arc::new(work), ended: false })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.0.state.lock().outcome.is_some()
    }

    pub(crate) fn watcher(&self) -> Watcher {
        Watcher(self.0.clone())
    }

    pub(crate) fn poll(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut state = self.0.state.lock();
        if let Some(outcome) = &state.outcome {
            return Poll::Ready(outcome.clone());
        }
        // Dropping a waker runs a runtime's code.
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
    /// Runs `next` on the thread that ends the last ticket, or here if that is past.
    pub(crate) fn when_done(self, next: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        if state.outcome.is_none() {
            state.next = Some(Box::new(next));
        } else {
            drop(state);
            next();
        }
    }
}

/// Calls `cancel` if the thread is interrupted, and still waits for the future.
fn block_on<F: Future>(future: F, cancel: impl Fn()) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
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
                    thread::park_timeout(Duration::from_millis(1));
                }
            },
        }
    }
}

impl Ticket {
    /// Another share of the same work.
    pub(crate) fn split(&self) -> Self {
        Self { work: self.work.clone(), ended: false }
    }

    /// Keeps `memory` alive until the last ticket has ended.
    pub(crate) fn hold(&self, memory: Arc<dyn Send + Sync>) {
        self.work.held.lock().push(memory);
    }

    /// The same for all tickets of one transfer, and for no others.
    pub(crate) fn transfer_id(&self) -> usize {
        Arc::as_ptr(&self.work).addr()
    }

    /// The failure of any share so far, or a cancellation, after which the others need not run.
    pub(crate) fn status(&self) -> Result<()> {
        let Work { first_error, signal, cancellation, .. } = &*self.work;
        match first_error.get() {
            Some(error) => Err(error.clone()),
            None if signal.is_abandoned.load(Ordering::Relaxed) => Err(Error::Cancelled),
            None => cancellation.as_deref().map_or(Ok(()), Cancellation::check),
        }
    }

    pub(crate) fn end(mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.work.first_error.get_or_init(|| error);
        }
        self.ended = true;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if !self.ended {
            let abandoned =
                || Error::Internal { reason: "part of a call was abandoned, as by a panic" };
            self.work.first_error.get_or_init(abandoned);
        }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // First, so that whoever wakes finds the memory back in its pool.
        drop(mem::take(self.held.get_mut()));
        let mut state = self.signal.state.lock();
        state.outcome = Some(self.first_error.take().map_or(Ok(()), Err));
        let (waker, next) = (state.waker.take(), state.next.take());
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        next.into_iter().for_each(|next| next());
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
        let (second, memory) = (first.split(), Arc::new(0));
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
