//! How long a call may wait, and whether anyone still wants its answer.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Fence;
use crate::error::{Error, Result};
use crate::system::sync::atomic::{AtomicBool, Ordering};
use crate::system::sync::thread::{self, Thread};
use crate::system::{interrupt, while_blocked};

/// Stands in for a wait too long to add to the clock.
const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// What a call does when it needs memory that others hold; see
/// [`Device::when_short`](crate::Device::when_short).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenShort {
    /// It fails at once, unless dropped or spillable memory would do once a kernel has ended.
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
    /// Those of the futures that the call has started.
    children: Mutex<Vec<Weak<Self>>>,
}

impl Cancellation {
    pub(crate) fn under(parent: Option<&Self>) -> Arc<Self> {
        let child = Arc::<Self>::default();
        if let Some(parent) = parent {
            let mut children = parent.children.lock();
            if children.len() == children.capacity() {
                children.retain(|child| child.strong_count() > 0);
            }
            children.push(Arc::downgrade(&child));
            child.is_set.store(parent.check().is_err(), Ordering::SeqCst);
        }
        child
    }

    pub(crate) fn set(&self) {
        self.is_set.store(true, Ordering::SeqCst);
        self.sleepers.lock().iter().for_each(Thread::unpark);
        self.children.lock().iter().filter_map(Weak::upgrade).for_each(|child| child.set());
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.is_set.load(Ordering::SeqCst) { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// On whose behalf a call is made.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    #[default]
    User,
    /// A stream's, which makes it again if it lacks memory. That is no failure to count.
    ReadAhead,
    /// Another call's, for which it borrows a little memory, whoever waits.
    Internal,
    /// A user's, who takes an upload's columns as soon as the driver has all its pieces.
    Enqueuer,
}

#[derive(Clone, Default)]
pub(crate) struct CallOptions {
    pub(crate) role: Role,
    pub(crate) when_short: WhenShort,
    pub(crate) cancellation: Option<Arc<Cancellation>>,
    /// Transfers with the same one share a turn on the link, and so land in their order.
    pub(crate) series: Option<Arc<()>>,
}

impl CallOptions {
    /// The same terms for a call that does not wait for memory. Under a deadline, it does not even wait
    /// for a kernel to let go of dropped memory, which could take longer.
    pub(crate) fn impatient(&self, role: Role) -> Self {
        let when_short = match self.when_short {
            WhenShort::Fail => WhenShort::Fail,
            _ => WhenShort::WaitUntil(Instant::now()),
        };
        Self { role, when_short, ..self.clone() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        interrupt::check()?;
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

    /// Parks the thread for at most this long. A cancellation or an interrupt ends that, as may any
    /// `unpark`.
    pub(crate) fn sleep(&self, most: Duration) -> Result<()> {
        let most = interrupt::check()?.map_or(most, |interval| interval.min(most));
        let Some(cancellation) = &self.cancellation else {
            thread::park_timeout(most);
            return Ok(());
        };
        let me = thread::current();
        cancellation.sleepers.lock().push(me.clone());
        if cancellation.check().is_ok() {
            while_blocked(|| thread::park_timeout(most));
        }
        cancellation.sleepers.lock().retain(|sleeper| sleeper.id() != me.id());
        cancellation.check()
    }

    /// Blocks until the fence has passed. The driver's own wait cannot be interrupted, so a call that
    /// can be cancelled asks instead: ever less often, and late by an eighth at most.
    pub(crate) fn wait_for(&self, fence: &Fence) -> Result<()> {
        if self.cancellation.is_none() {
            return fence.wait();
        }
        let started = Instant::now();
        while !fence.has_passed()? {
            self.sleep((started.elapsed() / 8).min(Duration::from_millis(2)))?;
        }
        Ok(())
    }
}
