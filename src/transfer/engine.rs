//! What all of a device's calls share, and a handle to it with one caller's terms.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use super::lane::Lane;
use super::packer::Packer;
use super::ring::RingShape;
use super::sender::{Equipment, Sender};
use super::shelf::Shelf;
use super::traffic::{Counters, Totals};
use crate::column::{DeviceBuffer, DeviceColumn, DeviceId};
use crate::completion::{Health, Role, Terms};
use crate::driver::{DeviceSelector, Direction, SharedDriver, Stream};
use crate::error::{Error, Result};
use crate::memory::{Accountant, Inputs, MemoryUsage, Pools, ProcessBudgets, Room};
use crate::settings::{Settings, Sizes};
use crate::system::{Callers, LeakedByChild, Stores, Workers, last_level_cache};

#[derive(Clone)]
pub(crate) struct Engine {
    core: LeakedByChild<Arc<Core>>,
    pub(crate) terms: Terms,
}

pub(crate) struct Core {
    pub(crate) id: DeviceId,
    pub(crate) sizes: Sizes,
    pub(crate) callers: Arc<Callers>,
    pub(super) stores: Stores,
    pub(super) ring: RingShape,
    pub(super) ring_is_pinned: bool,
    pub(super) counters: Counters,
    pub(super) lanes: Mutex<Vec<Lane>>,
    /// By [`Direction`].
    pub(super) senders: [Sender; 2],
    pub(super) packer: Option<Packer>,
    pub(crate) threads: usize,
    pub(super) shelf: Shelf,
    /// Whether peer copies arrive intact, by the GPU that they come from and whether its memory is unified.
    pub(crate) peer_routes: Mutex<HashMap<(DeviceSelector, bool), bool>>,
    equipment: Equipment,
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
        sizes: Sizes,
        ring: RingShape,
        budgets: &ProcessBudgets,
        accountant: Option<Arc<dyn Accountant>>,
    ) -> Result<Self> {
        let pools = Pools::new(&driver, settings, &sizes, budgets, accountant)?;
        let workers = Arc::new(Workers::new(settings.threads)?);
        let block = pools.host.dedicated(ring.bytes(), &workers)?;
        let ring_is_pinned = block.is_pinned();
        // SAFETY: the block was made for this shape.
        let mut slots = unsafe { ring.divide(block) };
        let equipment = Equipment {
            driver,
            device_pool: pools.device.clone(),
            workers,
            health: Arc::new(Health::new()),
            gpu_rest: Arc::default(),
        };
        settings.packing &= ring_is_pinned
            && ring.slot_len(Direction::Upload) >= sizes.packing_slot
            && Packer::is_possible(&equipment, &slots.downloads[0]);
        let scouts_slot = slots.downloads.pop_if(|_| settings.packing);
        let packer =
            scouts_slot.map(|slot| Packer::new(&equipment, slot, ring, &sizes)).transpose()?;
        let lane = |slot| Ok(Lane { stream: Stream::new(&equipment.driver)?, slot });
        let sender = |way, slots| Sender::start(way, &equipment, settings, &sizes, slots);
        let core = Core {
            id: DeviceId::unique(),
            sizes,
            callers: Arc::default(),
            ring,
            ring_is_pinned,
            stores: ring.stores(settings.threads, last_level_cache()),
            counters: Counters::new(equipment.driver.info().selector()),
            lanes: Mutex::new(slots.lanes.into_iter().map(lane).collect::<Result<_>>()?),
            senders: [
                sender(Direction::Upload, slots.uploads)?,
                sender(Direction::Download, slots.downloads)?,
            ],
            packer,
            threads: settings.threads,
            shelf: Shelf::default(),
            peer_routes: Mutex::default(),
            equipment,
            pools,
        };
        Ok(Self { core: LeakedByChild::new(Arc::new(core)), terms: Terms::default() })
    }

    pub(crate) fn on_terms(&self, terms: Terms) -> Self {
        Self { core: self.core.clone(), terms }
    }

    /// Fails in a forked child, where not even a lock may be taken.
    pub(crate) fn check_process(&self) -> Result<()> {
        self.core.birth.check()
    }

    /// Starts a call on the device, and fails like [`Self::check_process`]. Work that runs ahead of its user
    /// does not count as a call, since the user cannot know when it runs.
    pub(crate) fn begin_call(&self) -> Result<()> {
        self.check_process()?;
        if self.terms.role != Role::ReadAhead {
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
        self.pools.patiently(&self.terms, self.health(), inputs, spilling)
    }
}

impl Core {
    pub(crate) fn driver(&self) -> &SharedDriver {
        &self.equipment.driver
    }

    pub(crate) fn health(&self) -> &Health {
        &self.equipment.health
    }

    pub(crate) fn workers(&self) -> &Workers {
        &self.equipment.workers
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
            traffic.queued_bytes = self.senders[direction as usize].queued_bytes();
        }
        totals
    }
}
