//! How long a call may wait, and whether anyone still wants its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Fence;
use crate::error::{Error, Result};
use crate::system::sync::atomic::{AtomicBool, Ordering};
use crate::system::sync::thread::{self, Thread};

/// Stands in for a wait too long to add to the clock.
const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// What a call does when it needs memory that others hold; see
/// [`Device::when_short`](crate::Device::when_short).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenShort {
    /// It fails at once.
    #[default]
    Fail,
    /// It waits its turn, each call for up to this long.
    WaitFor(Duration),
    /// It waits its turn until then.
    WaitUntil(Instant),
}

/// Set once the caller of a call that runs elsewhere has gone.
#[derive(Default)]
pub(crate) struct Cancellation {
    is_set: AtomicBool,
    sleepers: Mutex<Vec<Thread>>,
}

impl Cancellation {
    pub(crate) fn set(&self) {
        self.is_set.store(true, Ordering::SeqCst);
        self.sleepers.lock().iter().for_each(Thread::unpark);
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.is_set.load(Ordering::SeqCst) { Err(Error::Cancelled) } else { Ok(()) }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Terms {
    pub(crate) when_short: WhenShort,
    pub(crate) cancellation: Option<Arc<Cancellation>>,
}

impl Terms {
    pub(crate) fn check(&self) -> Result<()> {
        self.cancellation.as_deref().map_or(Ok(()), Cancellation::check)
    }

    /// For a wait for memory that starts now.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        match self.when_short {
            WhenShort::Fail => None,
            WhenShort::WaitFor(patience) => Some(Instant::now() + patience.min(A_CENTURY)),
            WhenShort::WaitUntil(deadline) => Some(deadline),
        }
    }

    /// Parks the thread for at most this long. A cancellation ends that, as may any `unpark`.
    pub(crate) fn sleep(&self, most: Duration) -> Result<()> {
        let Some(cancellation) = &self.cancellation else {
            thread::park_timeout(most);
            return Ok(());
        };
        let me = thread::current();
        cancellation.sleepers.lock().push(me.clone());
        if cancellation.check().is_ok() {
            thread::park_timeout(most);
        }
        cancellation.sleepers.lock().retain(|sleeper| sleeper.id() != me.id());
        cancellation.check()
    }

    /// Blocks until the fence has passed, or the call is cancelled.
    pub(crate) fn wait_for(&self, fence: &Fence) -> Result<()> {
        self.wait_until(fence, None).map(drop)
    }

    /// The same, and false at the deadline. The driver's own wait cannot be interrupted, so where
    /// it might have to be, this asks instead: ever less often, and late by an eighth at most.
    pub(crate) fn wait_until(&self, fence: &Fence, deadline: Option<Instant>) -> Result<bool> {
        if self.cancellation.is_none() && deadline.is_none() {
            return fence.wait().map(|()| true);
        }
        let started = Instant::now();
        while !fence.has_passed()? {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(false);
            }
            self.sleep((started.elapsed() / 8).min(Duration::from_millis(2)))?;
        }
        Ok(true)
    }
}
