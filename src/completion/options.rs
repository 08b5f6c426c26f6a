//! How long a call may wait, and whether anyone still wants its result.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Fence;
use crate::error::{Error, Result};
use crate::system::sync::atomic::{AtomicBool, Ordering};
use crate::system::sync::thread::{self, Thread};
use crate::system::{interrupt, while_blocked};
use crate::tuning::{FENCE_POLL_DIVISOR, LONGEST_FENCE_POLL};

/// This stands in for a wait that is too long to add to the clock.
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

/// A call's identity in the wait queues and on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CallId(pub(crate) u64);

impl CallId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A flag that is set when the future of a background call is dropped.
#[derive(Default)]
pub(crate) struct Cancellation {
    is_set: AtomicBool,
    sleepers: Mutex<Vec<Thread>>,
    /// The flags of the futures that the call has started.
    children: Mutex<Vec<Weak<Self>>>,
}

impl Cancellation {
    /// Makes a flag that is also set whenever `parent` is.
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
        for sleeper in self.sleepers.lock().iter() {
            sleeper.unpark();
        }
        for child in self.children.lock().iter().filter_map(Weak::upgrade) {
            child.set();
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.is_set.load(Ordering::SeqCst) { Err(Error::Cancelled) } else { Ok(()) }
    }
}

/// On whose behalf a call is made.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Role {
    /// A user waits for the result. Only such a call spills tables.
    #[default]
    User,
    /// A stream runs ahead of its user, and makes the call again if it fails.
    Prefetch,
    /// pinframe needs the result for another call. It borrows little memory, so it skips the device's queue.
    Internal,
}

/// The options that a `Device` handle gives to each of its calls.
#[derive(Clone, Default)]
pub(crate) struct CallOptions {
    pub(crate) role: Role,
    pub(crate) when_short: WhenShort,
    pub(crate) cancellation: Option<Arc<Cancellation>>,
}

impl CallOptions {
    /// Returns the options for a call that never queues for memory. Under a deadline, it does not even wait
    /// for a kernel to let go of dropped memory, since that could take longer.
    pub(crate) fn without_waiting(&self, role: Role) -> Self {
        let when_short = match self.when_short {
            WhenShort::Fail => WhenShort::Fail,
            _ => WhenShort::WaitUntil(Instant::now()),
        };
        Self { role, when_short, ..self.clone() }
    }

    /// Fails if the call is cancelled, or its thread is interrupted.
    pub(crate) fn check(&self) -> Result<()> {
        interrupt::check()?;
        self.cancellation.as_deref().map_or(Ok(()), Cancellation::check)
    }

    /// Returns the deadline of a wait for memory that starts now, or `None` if the call does not wait.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        match self.when_short {
            WhenShort::Fail => None,
            WhenShort::WaitFor(longest) => Some(Instant::now() + longest.min(A_CENTURY)),
            WhenShort::WaitUntil(deadline) => Some(deadline),
        }
    }

    /// Parks the thread for at most this long. A cancellation, an interrupt or any `unpark` wakes it.
    pub(crate) fn sleep(&self, longest: Duration) -> Result<()> {
        let longest = interrupt::check()?.map_or(longest, |interval| interval.min(longest));
        let Some(cancellation) = &self.cancellation else {
            thread::park_timeout(longest);
            return Ok(());
        };
        let me = thread::current();
        cancellation.sleepers.lock().push(me.clone());
        if cancellation.check().is_ok() {
            while_blocked(|| thread::park_timeout(longest));
        }
        cancellation.sleepers.lock().retain(|sleeper| sleeper.id() != me.id());
        cancellation.check()
    }

    /// Blocks until the fence has passed. Nothing can end the driver's own wait, so a call that can be
    /// cancelled polls instead. It polls ever less often, and is late by a small part of its wait.
    pub(crate) fn wait_for(&self, fence: &Fence) -> Result<()> {
        if self.cancellation.is_none() {
            return fence.wait();
        }
        self.sleep_until(fence)
    }

    /// Polls until the fence has passed, and sleeps in between.
    pub(crate) fn sleep_until(&self, fence: &Fence) -> Result<()> {
        let started = Instant::now();
        while !fence.has_passed()? {
            self.sleep((started.elapsed() / FENCE_POLL_DIVISOR).min(LONGEST_FENCE_POLL))?;
        }
        Ok(())
    }
}
