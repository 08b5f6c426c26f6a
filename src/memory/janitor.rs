//! The thread that makes the driver calls which a drop must not make, and those that wait for a lull.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::bell::Bell;
use super::{Activity, DevicePool, HostPool};
use crate::error::Result;
use crate::system::spawn_thread;

const LINGER: Duration = Duration::from_millis(10);

/// Device memory that goes unused for one whole period is given back.
const DECAY_PERIOD: Duration = Duration::from_millis(900);

/// After this long without a call, pinning is unlikely to stall one.
const LULL: Duration = Duration::from_millis(500);

pub(super) struct Janitor {
    rounds: Rounds,
    thread: Option<JoinHandle<()>>,
}

#[derive(Clone)]
pub(super) struct Rounds {
    pub(super) device: Arc<DevicePool>,
    pub(super) host: Arc<HostPool>,
    pub(super) activity: Arc<Activity>,
    pub(super) bell: Arc<Bell>,
    pub(super) idle_time: Duration,
}

impl Janitor {
    pub(super) fn start(rounds: Rounds) -> Result<Self> {
        let on_thread = rounds.clone();
        let thread = spawn_thread("pinframe-janitor", move || on_thread.run())?;
        Ok(Self { rounds, thread: Some(thread) })
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        self.rounds.host.close();
        self.rounds.bell.close();
        self.rounds.device.collect();
        self.rounds.device.drop_owners();
        // The owner of adopted memory may hold the device's last handle.
        if self.rounds.all_returned()
            && let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

// Nobody is there to hear of a failure here. What fails stays in its pool for the next round.
impl Rounds {
    fn run(self) {
        // With none of these due, the thread sleeps until the bell rings.
        let (mut decay, mut pin, mut release, mut retry) = (None, None, None, None);
        while !self.bell.is_closed() {
            let was_rung = self.sleep([decay, pin, release, retry].into_iter().flatten().min());
            // The end of a lease rings no bell.
            let is_left = self.host.has_untrimmed() && !self.trim_retired();
            retry = is_left.then(|| Instant::now() + DECAY_PERIOD);
            self.fence_overdue_exports();
            self.device.collect_fenced();
            self.device.recycle();
            self.device.drop_owners();
            let now = Instant::now();
            if was_rung {
                decay = decay.or(Some(now + DECAY_PERIOD));
                (pin, release) =
                    (self.host.has_deferred().then(|| now + LULL), now.checked_add(self.idle_time));
            }
            let is_due = |due: &mut Instant| *due <= now;
            if decay.take_if(is_due).is_some() && !self.device.decay() {
                decay = Some(now + DECAY_PERIOD);
            }
            // A transfer rings as it ends, which sets these anew.
            if pin.take_if(is_due).is_some() && !self.activity.is_busy() && self.host.pin_deferred()
            {
                pin = Some(now);
            }
            if release.take_if(is_due).is_some() && !self.activity.is_busy() {
                let _ = (self.device.release_cache(), self.host.release_unreserved());
            }
        }
        // Columns and pinned buffers may outlive their device. The thread stays until the last is dropped.
        while !self.all_returned() {
            let retry = (!self.trim()).then(|| Instant::now() + DECAY_PERIOD);
            if !self.all_returned() {
                self.sleep(retry);
            }
        }
        if !self.trim() {
            self.trim();
        }
    }

    /// The end of a kernel rings no bell, so dropped blocks that it uses are looked after by the
    /// clock. True if the bell rang.
    fn sleep(&self, deadline: Option<Instant>) -> bool {
        let soon = self.device.has_lingering().then(|| Instant::now() + LINGER);
        let deadlines = [deadline, soon, self.device.exported_due()];
        self.bell.wait(deadlines.into_iter().flatten().min(), LINGER)
    }

    fn fence_overdue_exports(&self) {
        if self.device.exported_due().is_some_and(|due| due <= Instant::now()) {
            self.device.fence_exported();
        }
    }

    fn trim(&self) -> bool {
        self.fence_overdue_exports();
        self.device.trim_fenced().is_ok() & self.host.trim().is_ok() & self.trim_retired()
    }

    /// True if none is left to trim.
    fn trim_retired(&self) -> bool {
        self.host.trim_retired().is_ok() && !self.host.has_untrimmed()
    }

    fn all_returned(&self) -> bool {
        self.device.is_unused() && !self.host.has_leased_retired()
    }
}
