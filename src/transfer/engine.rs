//! What all of a device's calls share, and a handle to it with one caller's terms.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use super::shelf::Shelf;
use super::traffic::{Counters, Totals};
use crate::column::{DeviceBuffer, DeviceColumn, DeviceId};
use crate::completion::{CallOptions, Fence, Health, Role};
use crate::driver::{DeviceSelector, Direction, SharedDriver};
use crate::error::{Error, Result};
use crate::link::{Link, RingShape};
use crate::memory::{Accountant, Inputs, MemoryUsage, Pools, ProcessBudgets, Room};
use crate::settings::Settings;
use crate::system::{BlockingPool, LeakedByChild, Workers};
use crate::tuning::Tuning;

#[derive(Clone)]
pub(crate) struct Engine {
    core: LeakedByChild<Arc<Core>>,
    pub(crate) call_options: CallOptions,
}

pub(crate) struct Core {
    pub(crate) id: DeviceId,
    pub(crate) tuning: Tuning,
    pub(crate) blocking_pool: Arc<BlockingPool>,
    pub(super) counters: Counters,
    pub(super) link: Link,
    pub(crate) threads: usize,
    pub(super) shelf: Shelf,
    /// Whether peer copies arrive intact, by the GPU that they come from and whether its memory is unified.
    pub(crate) peer_routes: Mutex<HashMap<(DeviceSelector, bool), bool>>,
    driver: SharedDriver,
    workers: Arc<Workers>,
    health: Arc<Health>,
    /// Last, so that the ring is back in its pool before the pools close.
    pub(crate) pools: Pools,
}

impl Deref for Engine {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

impl Engine {
    /// Turns packing off in the settings where it cannot be had.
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
            counters: Counters::new(driver.info().selector()),
            link,
            threads: settings.threads,
            shelf: Shelf::default(),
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

    /// Starts a call on the device, and fails like [`Self::check_process`]. Work that runs ahead of its user
    /// does not count as a call, since the user cannot know when it runs.
    pub(crate) fn begin_call(&self) -> Result<()> {
        self.check_process()?;
        if self.call_options.role != Role::ReadAhead {
            self.pools.device.note_call();
        }
        Ok(())
    }

    /// Runs `attempt`, and again whenever memory that it lacked may be there, as the terms allow. Any
    /// call within it must be impatient.
    pub(crate) fn patiently<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        self.patiently_holding(None, attempt)
    }

    /// The same for a job, which holds its `inputs` while it waits, and whose nested transfers share its turn.
    pub(crate) fn patiently_holding<T>(
        &self,
        inputs: Option<&dyn Fn() -> Inputs>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let spilling = || loop {
            let moves = self.shelf.moves();
            match attempt() {
                Err(error) if self.make_room(&error, moves)? => {}
                outcome => return outcome,
            }
        };
        self.pools.patiently(&self.call_options, self.health(), inputs, spilling)
    }
}

impl Core {
    pub(crate) fn driver(&self) -> &SharedDriver {
        &self.driver
    }

    pub(crate) fn health(&self) -> &Health {
        &self.health
    }

    pub(crate) fn workers(&self) -> &Workers {
        &self.workers
    }

    /// The device memory that a call could have now, by the budget and by what the device has.
    pub(crate) fn device_room(&self) -> usize {
        let Room { unused, reclaimable } = self.pools.device.room();
        let MemoryUsage { cached, budget, .. } = self.pools.device.usage();
        let free = match self.driver().info().is_unified() {
            true => budget,
            false => self.driver().free_bytes().map_or(budget, |free| free + cached),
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

    pub(crate) fn totals(&self) -> Totals {
        let mut totals = *self.counters.totals.lock();
        for direction in [Direction::Upload, Direction::Download] {
            let traffic = &mut totals.traffic[direction as usize];
            traffic.in_flight = self.pools.activity.in_flight(direction);
            traffic.queued_bytes = self.link.sender(direction).queued_bytes();
        }
        totals
    }
}
