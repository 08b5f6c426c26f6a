//! The end of a transfer: one outcome that a thread can wait for or a task can poll.

mod fence;

use std::future::Future;
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use parking_lot::Mutex;

pub(crate) use self::fence::Fence;
use crate::error::{Error, Result};

/// Resolves once every [`Ticket`] has ended and all that they held is released.
/// Dropping it releases nothing early.
pub(crate) struct Completion(Arc<Mutex<Signal>>);

#[derive(Default)]
struct Signal {
    outcome: Option<Result<()>>,
    waker: Option<Waker>,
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
    signal: Arc<Mutex<Signal>>,
}

impl Completion {
    pub(crate) fn new() -> (Self, Ticket) {
        let signal = Arc::<Mutex<Signal>>::default();
        let work =
            Work { first_error: OnceLock::new(), held: Mutex::default(), signal: signal.clone() };
        (Self(signal), Ticket { work: Arc::new(work), ended: false })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.0.lock().outcome.is_some()
    }

    /// Parks the thread until the outcome is there.
    pub(crate) fn wait(mut self) -> Result<()> {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            match Pin::new(&mut self).poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(outcome) => return outcome,
                Poll::Pending => thread::park(),
            }
        }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut signal = self.0.lock();
        if let Some(outcome) = &signal.outcome {
            return Poll::Ready(outcome.clone());
        }
        signal.waker = Some(context.waker().clone());
        Poll::Pending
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

    /// The failure of any share so far, after which the others need not run.
    pub(crate) fn status(&self) -> Result<()> {
        self.work.first_error.get().cloned().map_or(Ok(()), Err)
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
            let abandoned = || Error::Internal { reason: "part of a transfer was abandoned" };
            self.work.first_error.get_or_init(abandoned);
        }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // First, so that whoever wakes finds the memory back in its pool.
        drop(mem::take(self.held.get_mut()));
        let mut signal = self.signal.lock();
        signal.outcome = Some(self.first_error.take().map_or(Ok(()), Err));
        let waker = signal.waker.take();
        drop(signal);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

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
        let (mut completion, first) = Completion::new();
        let second = first.split();
        let wakes = Arc::new(Wakes::default());
        let waker = Waker::from(wakes.clone());
        let mut poll = || Pin::new(&mut completion).poll(&mut Context::from_waker(&waker));

        assert!(poll().is_pending());
        first.end(Ok(()));
        assert_eq!(wakes.0.load(Ordering::Relaxed), 0);
        second.end(Ok(()));
        assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
        assert!(matches!(poll(), Poll::Ready(Ok(()))));
    }

    #[test]
    fn memory_outlives_a_failure_and_a_dropped_completion() {
        let (completion, first) = Completion::new();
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
        let (completion, ticket) = Completion::new();
        thread::spawn(|| drop(ticket));
        assert!(matches!(completion.wait(), Err(Error::Internal { .. })));
    }
}
