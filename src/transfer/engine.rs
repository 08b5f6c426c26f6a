//! The state that all of a device's calls share, and the handle to it.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use arrow_buffer::ArrowNativeType;
use parking_lot::Mutex;

use crate::call::Call;
use crate::column::{DeviceBuffer, DeviceColumn, DeviceId};
use crate::completion::{CallOptions, Fence, Health};
use crate::driver::{DeviceSelector, Direction, SharedDriver};
use crate::error::{Error, Result};
use crate::link::{Counters, Link, RingShape, Traffic};
use crate::memory::{Accountant, MemoryUsage, PinnedBuffer, Pinning, Pools, ProcessBudgets, Room};
use crate::settings::Settings;
use crate::system::{BlockingPool, FairPool, LeakedByChild, Workers};
use crate::tuning::Tuning;

/// A handle to a device's pools, link and threads, with the options for the calls that are made through it.
#[derive(Clone)]
pub(crate) struct Engine {
    core: LeakedByChild<Arc<Core>>,
    pub(crate) call_options: CallOptions,
}

pub(crate) struct Core {
    pub(crate) id: DeviceId,
    pub(crate) tuning: Tuning,
    pub(crate) blocking_pool: Arc<BlockingPool>,
    /// These threads are not the workers, whose staging would then wait behind a long decode.
    pub(crate) decoders: Arc<FairPool>,
    pub(crate) counters: Counters,
    pub(super) link: Link,
    pub(crate) threads: usize,
    /// Whether peer copies arrive intact, by the GPU that they come from and whether its memory is unified.
    pub(crate) peer_routes: Mutex<HashMap<(DeviceSelector, bool), bool>>,
    driver: SharedDriver,
    workers: Arc<Workers>,
    health: Arc<Health>,
    /// This comes last, so that the ring is back in its pool before the pools close.
    pub(crate) pools: Pools,
}

impl Deref for Engine {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

impl Engine {
    /// Turns packing off in the settings where it is not possible.
    pub(crate) fn new(
        driver: SharedDriver,
        settings: &mut Settings,
        tuning: Tuning,
        ring: RingShape,
        budgets: &ProcessBudgets,
        accountant: Option<Arc<dyn Accountant>>,
    ) -> Result<Self> {
        let pools = Pools::new(&driver, settings, &tuning, budgets, accountant)?;
        let workers = Arc::new(Workers::new(settings.threads)?);
        let health = Arc::new(Health::new());
        let link = Link::new(&driver, &pools, &workers, &health, settings, &tuning, ring)?;
        let core = Core {
            id: DeviceId::unique(),
            tuning,
            blocking_pool: Arc::default(),
            decoders: FairPool::new(settings.threads),
            counters: Counters::new(driver.info().selector()),
            link,
            threads: settings.threads,
            peer_routes: Mutex::default(),
            driver,
            workers,
            health,
            pools,
        };
        Ok(Self { core: LeakedByChild::new(Arc::new(core)), call_options: CallOptions::default() })
    }

    pub(crate) fn with_call_options(&self, call_options: CallOptions) -> Self {
        Self { core: self.core.clone(), call_options }
    }

    /// Blocks until the fence has passed, or the call is cancelled.
    pub(crate) fn wait_for(&self, fence: &Fence) -> Result<()> {
        self.call_options.wait_for(fence)
    }

    /// Fails in a forked child, where not even a lock may be taken.
    pub(crate) fn check_process(&self) -> Result<()> {
        self.core.birth.check()
    }

    /// Makes a call with this handle's options.
    pub(crate) fn call(&self) -> Call {
        Call::new(self.call_options.clone())
    }

    /// Marks the start of a user's call, and fails like [`Self::check_process`]. Blocks that were exported to
    /// another library and then dropped move towards being free here; `memory/device/mod.rs` explains why.
    pub(crate) fn begin_call(&self) -> Result<()> {
        self.check_process()?;
        self.pools.device.fence_exports_in_call();
        Ok(())
    }

    /// Allocates zeroed values from the host pool, as a call of its own.
    pub(crate) fn allocate_pinned<T: ArrowNativeType>(
        &self,
        len: usize,
    ) -> Result<PinnedBuffer<T>> {
        let pinning = Pinning::Preferred { own_transfers: 0 };
        self.call().run(&self.pools, self.health(), None, |call| {
            PinnedBuffer::zeroed(len, &self.pools.host, &mut call.permit, pinning, self.workers())
        })
    }
}

impl Core {
    pub(crate) fn driver(&self) -> &SharedDriver {
        &self.driver
    }

    pub(crate) fn health(&self) -> &Health {
        &self.health
    }

    pub(crate) fn workers(&self) -> &Arc<Workers> {
        &self.workers
    }

    pub(crate) fn upload_slot_len(&self) -> usize {
        self.link.ring.slot_len(Direction::Upload)
    }

    pub(crate) fn packs(&self) -> bool {
        self.link.packs()
    }

    /// Returns the device memory that a call could have now, by the budget and by what the device has.
    pub(crate) fn device_room(&self) -> usize {
        let Room { unused, reclaimable } = self.pools.device.room();
        let MemoryUsage { cached, budget, .. } = self.pools.device.usage();
        let free = if self.driver().info().is_unified() {
            budget
        } else {
            self.driver().free_bytes().map_or(budget, |free| free + cached)
        };
        (unused.min(free) + reclaimable).min(budget)
    }

    pub(crate) fn check_owns(&self, column: &DeviceColumn) -> Result<()> {
        if column.device() == self.id { Ok(()) } else { Err(Error::WrongDevice) }
    }

    pub(crate) fn check_owns_buffer(&self, buffer: &DeviceBuffer) -> Result<()> {
        let is_ours = buffer.block().is_none_or(|block| self.pools.device.owns(block));
        if is_ours { Ok(()) } else { Err(Error::WrongDevice) }
    }

    pub(crate) fn traffic(&self, direction: Direction) -> Traffic {
        Traffic {
            in_flight: self.pools.activity.in_flight(direction),
            queued_bytes: self.link.sender(direction).queued_bytes(),
            ..self.counters.traffic(direction)
        }
    }
}
