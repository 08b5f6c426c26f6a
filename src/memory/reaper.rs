//! The reaper: one background thread for each device, which makes the driver calls that a drop must not.
//!
//! It frees dropped device blocks, trims retired host regions, and shrinks the caches. Once transfers pause,
//! it also pins the regions whose pinning was deferred. With nothing due, it sleeps until it is woken.

use std::mem;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::{Activity, DevicePool, HostPool};
use crate::error::Result;
use crate::system::spawn_thread;
use crate::tuning::Tuning;

/// The device's handle on its reaper. Dropping it tells the thread to empty the pools and end.
pub(super) struct ReaperHandle {
    reaper: Reaper,
    thread: Option<JoinHandle<()>>,
}

impl Drop for ReaperHandle {
    fn drop(&mut self) {
        self.reaper.host.close();
        self.reaper.waker.close();
        self.reaper.device.collect();
        self.reaper.device.drop_owners();
        // This may run on the reaper's own thread, if an owner of adopted memory held the device's last handle.
        if self.reaper.is_all_memory_back()
            && let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

/// What the thread works on. It has no caller to report a failure to, so whatever fails stays in its pool
/// for the next round.
#[derive(Clone)]
pub(super) struct Reaper {
    pub(super) device: Arc<DevicePool>,
    pub(super) host: Arc<HostPool>,
    pub(super) activity: Arc<Activity>,
    pub(super) waker: Arc<ReaperWaker>,
    pub(super) idle_time: Duration,
    pub(super) tuning: Tuning,
}

impl Reaper {
    pub(super) fn start(self) -> Result<ReaperHandle> {
        let reaper = self.clone();
        let thread = spawn_thread("pinframe-reaper", move || {
            reaper.run_while_open();
            reaper.run_until_empty();
        })?;
        Ok(ReaperHandle { reaper: self, thread: Some(thread) })
    }

    fn run_while_open(&self) {
        let mut decay_due = None;
        let mut pin_due = None;
        let mut release_due = None;
        let mut retry_due = None;
        while !self.waker.is_closed() {
            let next_due = [decay_due, pin_due, release_due, retry_due].into_iter().flatten().min();
            let was_woken = self.sleep(next_due);

            // The end of a lease wakes nobody, so a region that cannot be trimmed yet is retried by the clock.
            let must_retry = self.host.has_untrimmed() && !self.trim_retired();
            retry_due = must_retry.then(|| Instant::now() + self.tuning.reaper_retry);
            self.fence_overdue_exports();
            self.device.collect_pending();
            self.device.try_free_dropped();
            self.device.drop_owners();

            let now = Instant::now();
            if was_woken {
                decay_due = decay_due.or(Some(now + self.tuning.decay_period));
                pin_due = self.host.has_deferred().then(|| now + self.tuning.deferred_pin_delay);
                release_due = now.checked_add(self.idle_time);
            }
            let is_due = |due: &mut Instant| *due <= now;
            if decay_due.take_if(is_due).is_some() && !self.device.decay() {
                decay_due = Some(now + self.tuning.decay_period);
            }
            // A busy device skips these two. Its transfers wake the reaper as they end, which sets both anew.
            if pin_due.take_if(is_due).is_some()
                && !self.activity.is_busy()
                && self.host.pin_deferred()
            {
                pin_due = Some(now);
            }
            if release_due.take_if(is_due).is_some() && !self.activity.is_busy() {
                let _ = self.device.release_unreserved();
                let _ = self.host.release_unreserved();
            }
        }
    }

    /// Columns and pinned buffers may outlive their device, so the thread stays until the last is dropped.
    fn run_until_empty(&self) {
        while !self.is_all_memory_back() {
            let retry_due = (!self.trim()).then(|| Instant::now() + self.tuning.reaper_retry);
            if !self.is_all_memory_back() {
                self.sleep(retry_due);
            }
        }
        // No later round follows, so a failure gets one more try.
        if !self.trim() {
            self.trim();
        }
    }

    /// Sleeps until the deadline at the latest, and returns whether it was woken. The end of a kernel wakes
    /// nobody, so the sleep is short while any dropped blocks are pending.
    fn sleep(&self, deadline: Option<Instant>) -> bool {
        let interval = self.tuning.reaper_interval;
        let next_poll = self.device.has_pending().then(|| Instant::now() + interval);
        let deadlines = [deadline, next_poll, self.device.export_fence_due()];
        self.waker.wait(deadlines.into_iter().flatten().min(), interval)
    }

    fn fence_overdue_exports(&self) {
        if self.device.export_fence_due().is_some_and(|due| due <= Instant::now()) {
            self.device.fence_exported();
        }
    }

    /// Trims both pools, and returns whether nothing is left to retry.
    fn trim(&self) -> bool {
        self.fence_overdue_exports();
        let device = self.device.trim_without_fencing();
        let host = self.host.trim();
        self.trim_retired() && device.is_ok() && host.is_ok()
    }

    /// Trims the retired host regions, and returns whether none is left to trim.
    fn trim_retired(&self) -> bool {
        self.host.trim_retired().is_ok() && !self.host.has_untrimmed()
    }

    fn is_all_memory_back(&self) -> bool {
        self.device.is_unused() && !self.host.has_leased_retired()
    }
}

/// The means by which a dropped block or the end of a transfer wakes the reaper.
#[derive(Default)]
pub(super) struct ReaperWaker {
    state: Mutex<WakerState>,
    changed: Condvar,
}

#[derive(Default)]
struct WakerState {
    is_woken: bool,
    is_closed: bool,
}

impl ReaperWaker {
    pub(super) fn wake(&self) {
        let mut state = self.state.lock();
        if !state.is_woken {
            state.is_woken = true;
            self.changed.notify_one();
        }
    }

    /// Tells the reaper that the device is gone.
    fn close(&self) {
        *self.state.lock() = WakerState { is_woken: true, is_closed: true };
        self.changed.notify_one();
    }

    fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Sleeps until a wake-up or the deadline, and returns whether it was woken. After a wake-up it sleeps on
    /// for `delay`, so that a run of drops costs one round.
    fn wait(&self, deadline: Option<Instant>, delay: Duration) -> bool {
        let mut state = self.state.lock();
        let is_asleep = |state: &mut WakerState| !state.is_woken;
        match deadline {
            Some(deadline) => _ = self.changed.wait_while_until(&mut state, is_asleep, deadline),
            None => self.changed.wait_while(&mut state, is_asleep),
        }
        if state.is_woken {
            self.changed.wait_while_for(&mut state, |state| !state.is_closed, delay);
        }
        mem::take(&mut state.is_woken)
    }
}
