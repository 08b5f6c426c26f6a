//! Ending one thread's waits early, as Ctrl-C in Python must.
//!
//! Python runs signal handlers only on its main thread, so nobody else could cancel that thread's call.
//! The thread itself has to wake now and then, and ask.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::tuning::INTERRUPT_POLL_INTERVAL;

struct Poller {
    should_stop: Box<dyn FnMut() -> bool>,
    next_poll: Instant,
    has_stopped: bool,
}

thread_local! {
    static POLLER: Cell<Option<Poller>> = const { Cell::new(None) };
}

/// Runs `call`, and meanwhile asks `should_stop` now and then on this thread. Once it answers true,
/// the call's waits for memory, for the link and for rows fail with [`Error::Cancelled`].
pub fn interruptible<T>(
    should_stop: impl FnMut() -> bool + 'static,
    call: impl FnOnce() -> T,
) -> T {
    struct Restore(Option<Poller>);
    impl Drop for Restore {
        fn drop(&mut self) {
            POLLER.set(self.0.take());
        }
    }
    let next_poll = Instant::now() + INTERRUPT_POLL_INTERVAL;
    let poller = Poller { should_stop: Box::new(should_stop), next_poll, has_stopped: false };
    let _outer = Restore(POLLER.replace(Some(poller)));
    call()
}

/// Interrupts the work that other threads do for its owner, once it is dropped.
#[derive(Default)]
pub(crate) struct InterruptOnDrop(Arc<()>);

/// A working thread's side of an [`InterruptOnDrop`].
pub(crate) struct InterruptToken(Weak<()>);

impl InterruptOnDrop {
    pub(crate) fn token(&self) -> InterruptToken {
        InterruptToken(Arc::downgrade(&self.0))
    }
}

impl InterruptToken {
    /// Returns whether the [`InterruptOnDrop`] has been dropped.
    pub(crate) fn is_interrupted(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// Runs `work` on this thread. Its waits fail once the [`InterruptOnDrop`] has been dropped.
    pub(crate) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        interruptible(move || self.is_interrupted(), work)
    }
}

/// Fails if this thread is interrupted. Otherwise it gives the longest time that the thread may sleep
/// before it must check again, if it can be interrupted at all.
pub(crate) fn check() -> Result<Option<Duration>> {
    // The poller is taken out while it runs, since a signal handler may call pinframe again.
    let Some(mut poller) = POLLER.try_with(Cell::take).ok().flatten() else { return Ok(None) };
    if !poller.has_stopped && Instant::now() >= poller.next_poll {
        poller.has_stopped = (poller.should_stop)();
        poller.next_poll = Instant::now() + INTERRUPT_POLL_INTERVAL;
    }
    let outcome =
        if poller.has_stopped { Err(Error::Cancelled) } else { Ok(Some(INTERRUPT_POLL_INTERVAL)) };
    POLLER.set(Some(poller));
    outcome
}

/// Waits for the next message, or gives `None` once every sender is gone.
pub(crate) fn receive<T>(receiver: &Receiver<T>) -> Result<Option<T>> {
    loop {
        let Some(interval) = check()? else { return Ok(receiver.recv().ok()) };
        match receiver.recv_timeout(interval) {
            Err(RecvTimeoutError::Timeout) => {}
            received => return Ok(received.ok()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn an_interrupt_ends_a_wait_and_lasts_until_its_call_ends() {
        let (sender, receiver) = mpsc::channel();
        let mut answers = [false, true, false].into_iter();
        interruptible(
            move || answers.next().unwrap(),
            || {
                assert!(matches!(receive(&receiver), Err(Error::Cancelled)));
                sender.send(7).unwrap();
                assert!(matches!(receive(&receiver), Err(Error::Cancelled)));
            },
        );
        assert_eq!(receive(&receiver).unwrap(), Some(7));
    }
}
