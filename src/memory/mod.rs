//! The memory of one device: two pools, their budgets, and the thread that tidies them.
//!
//! A call allocates from the [`device`] pool and the [`host`] pool with its [`Permit`]. If a budget is short,
//! the call [`spill`]s tables or takes its place in that pool's [`WaitQueue`].
//!
//! A block that is handed out knows only its pool's state, never the driver. So dropping one makes no driver
//! call, and cannot stall. The [`reaper`] makes those calls later.

mod accounting;
mod activity;
mod device;
mod host;
mod permit;
mod process;
mod reaper;
mod spill;
mod wait_queue;

use std::sync::Arc;

pub use accounting::Accountant;
pub(crate) use activity::Activity;
pub(crate) use device::{DeviceBlock, DevicePool, Room};
pub use host::PinnedBuffer;
pub(crate) use host::{HostBlock, HostKind, HostPool, Pinning};
pub(crate) use permit::{Permit, footprint};
pub(crate) use process::{PinStatus, Process, ProcessBudgets};
pub(crate) use spill::{Evict, Eviction};
pub(crate) use wait_queue::{Demand, Inputs, QueuePlace, WaitQueue};

use self::accounting::Accounting;
use self::reaper::{Reaper, ReaperHandle, ReaperWaker};
use crate::completion::CallId;
use crate::driver::SharedDriver;
use crate::error::{Error, MemoryKind, Result};
use crate::settings::Settings;
use crate::tuning::Tuning;

/// Blocks start on this boundary and are padded to it, as Arrow recommends and cuDF requires.
pub(crate) const ALIGNMENT: usize = 64;

pub(crate) fn padded(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT)
}

/// The usage of one kind of memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// The bytes that live columns, results, transfers in flight and the staging ring hold.
    pub used: usize,
    /// The bytes that the pool keeps for reuse.
    pub cached: usize,
    /// The most that `used` has been.
    pub peak: usize,
    /// The most that the pool may hold.
    pub budget: usize,
}

/// A byte count that remembers its highest value.
#[derive(Clone, Copy, Default)]
struct Gauge {
    now: usize,
    peak: usize,
}

impl Gauge {
    fn add(&mut self, bytes: usize) {
        self.now += bytes;
        self.peak = self.peak.max(self.now);
    }

    fn usage(self, held: usize, budget: usize) -> MemoryUsage {
        MemoryUsage {
            used: self.now,
            cached: held.saturating_sub(self.now),
            peak: self.peak,
            budget,
        }
    }
}

/// A device's pools. Dropping this empties their caches. Host blocks that are still in use then keep only
/// their own pages, and device blocks are freed in the background as they are dropped.
pub(crate) struct Pools {
    pub(crate) device: Arc<DevicePool>,
    pub(crate) host: Arc<HostPool>,
    pub(crate) activity: Arc<Activity>,
    pub(crate) process: Arc<Process>,
    pub(crate) tuning: Tuning,
    _reaper: ReaperHandle,
}

impl Pools {
    pub(crate) fn new(
        driver: &SharedDriver,
        settings: &Settings,
        tuning: &Tuning,
        budgets: &ProcessBudgets,
        accountant: Option<Arc<dyn Accountant>>,
    ) -> Result<Self> {
        let waker = Arc::new(ReaperWaker::default());
        let accounting = Arc::new(Accounting::new(accountant));
        let activity = Arc::new(Activity::new(&waker));
        let process = budgets.process.clone();
        let device = DevicePool::new(driver, settings, tuning, &process, &waker, &accounting)?;
        let device = Arc::new(device);
        let host = HostPool::new(driver, settings, tuning, budgets, &waker, &accounting, &activity);
        let host = Arc::new(host);
        process.register(&host);
        let reaper = Reaper {
            device: device.clone(),
            host: host.clone(),
            activity: activity.clone(),
            waker,
            idle_time: settings.idle_time,
            tuning: *tuning,
        };
        Ok(Self { _reaper: reaper.start()?, device, host, activity, process, tuning: *tuning })
    }

    pub(crate) fn queue(&self, memory: MemoryKind) -> &WaitQueue {
        match memory {
            MemoryKind::Device => self.device.queue(),
            MemoryKind::Pinned | MemoryKind::Host => self.host.queue(),
        }
    }

    /// Returns the bytes of a budget that are unused, or that spilling would free.
    pub(crate) fn obtainable(&self, memory: MemoryKind) -> usize {
        let usage = match memory {
            MemoryKind::Device => return self.device.unused() + self.device.spillable.bytes(),
            MemoryKind::Pinned => self.host.pinned_usage(),
            MemoryKind::Host => self.host.total_usage(),
        };
        usage.budget - usage.used
    }

    /// Returns the length of both queues together.
    pub(crate) fn waiters(&self) -> usize {
        self.device.queue().len() + self.host.queue().len()
    }

    /// Returns the error that a call is waiting to get past, if it waits for device memory.
    pub(crate) fn shortage_of(&self, call: CallId) -> Option<Error> {
        let asked = self.device.queue().asked_by(call)?;
        // If there is enough room, the queue or an accountant withholds it.
        let free = Some(self.device.unused()).filter(|&free| free < asked).unwrap_or(0);
        Some(self.device.out_of_memory(asked, free))
    }
}
