//! The host and device pools, their budgets, and the thread that tidies them.
//!
//! A block that is handed out knows only its pool's books, never the driver. So dropping one makes
//! no driver call, and cannot stall.

mod accounting;
mod activity;
mod bell;
mod device_block;
mod device_books;
mod device_pool;
mod host_books;
mod host_pool;
mod janitor;
mod permit;
mod pinned_buffer;
mod process;
mod retirement;
mod spill;
mod wait_queue;

use std::sync::Arc;

pub use accounting::Accountant;
pub(crate) use activity::Activity;
pub(crate) use device_block::DeviceBlock;
pub(crate) use device_pool::{DevicePool, Room};
pub(crate) use host_books::HostBlock;
pub(crate) use host_pool::{HostKind, HostPool, Pinning};
pub(crate) use permit::{Permit, footprint};
pub use pinned_buffer::PinnedBuffer;
pub(crate) use process::{PinStatus, Process, ProcessBudgets};
pub(crate) use spill::{Evict, Eviction};
pub(crate) use wait_queue::{Demand, Inputs, QueuePlace, WaitQueue};

use self::accounting::Accounting;
use self::janitor::{Janitor, Rounds};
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

/// One kind of memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Held by live columns, results, transfers in flight and the staging ring.
    pub used: usize,
    /// Held by the pool for reuse.
    pub cached: usize,
    /// The most that `used` has been.
    pub peak: usize,
    /// The limit.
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

/// A device's pools. Dropping this empties their caches, and leaves host blocks that are still in use only
/// their own pages. Device blocks are released in the background as they come back.
pub(crate) struct Pools {
    pub(crate) device: Arc<DevicePool>,
    pub(crate) host: Arc<HostPool>,
    pub(crate) activity: Arc<Activity>,
    pub(crate) process: Arc<Process>,
    pub(crate) tuning: Tuning,
    _janitor: Janitor,
}

impl Pools {
    pub(crate) fn new(
        driver: &SharedDriver,
        settings: &Settings,
        tuning: &Tuning,
        budgets: &ProcessBudgets,
        accountant: Option<Arc<dyn Accountant>>,
    ) -> Result<Self> {
        let (bell, accounting) =
            (Arc::new(bell::Bell::default()), Arc::new(Accounting::new(accountant)));
        let activity = Arc::new(Activity::new(&bell));
        let process = budgets.process.clone();
        let device = DevicePool::new(driver, settings, tuning, &process, &bell, &accounting)?;
        let host = HostPool::new(driver, settings, tuning, budgets, &bell, &accounting, &activity);
        let (device, host) = (Arc::new(device), Arc::new(host));
        process.register(&host);
        let rounds = Rounds {
            device: device.clone(),
            host: host.clone(),
            activity: activity.clone(),
            bell,
            idle_time: settings.idle_time,
        };
        Ok(Self {
            _janitor: Janitor::start(rounds)?,
            device,
            host,
            activity,
            process,
            tuning: *tuning,
        })
    }

    pub(crate) fn queue(&self, memory: MemoryKind) -> &WaitQueue {
        match memory {
            MemoryKind::Device => self.device.queue(),
            MemoryKind::Pinned | MemoryKind::Host => self.host.queue(),
        }
    }

    /// Returns the bytes of a budget that are unused, or that spilling would free.
    pub(crate) fn obtainable(&self, memory: MemoryKind) -> usize {
        if memory == MemoryKind::Device {
            return self.device.unused() + self.device.spillable.bytes();
        }
        let usage = if memory == MemoryKind::Pinned {
            self.host.pinned_usage()
        } else {
            self.host.total_usage()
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
