//! The link between host and device: what crosses it, and in which order.

mod chunk;
mod fair_queue;
mod inline;
mod packer;
mod ring;
mod sender;

use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use self::chunk::{Chunk, Savings};
pub(crate) use self::inline::Lane;
pub(crate) use self::packer::{PackableRange, PackingCandidate, Probe};
pub(crate) use self::ring::RingShape;
use self::sender::Equipment;
pub(crate) use self::sender::{Receipt, Sender};
use crate::completion::Health;
use crate::driver::{Direction, SharedDriver, Stream};
use crate::error::Result;
use crate::memory::Pools;
use crate::settings::Settings;
use crate::system::{Stores, Workers, last_level_cache};
use crate::tuning::Tuning;

/// One device's staging ring, lanes and sender threads.
pub(crate) struct Link {
    pub(crate) ring: RingShape,
    pub(crate) ring_is_pinned: bool,
    /// How the workers write into the ring.
    pub(crate) stores: Stores,
    lanes: Mutex<Vec<Lane>>,
    /// These are indexed by [`Direction`].
    senders: [Sender; 2],
    /// This is `None` where packing is off.
    probe: Option<Probe>,
    driver: SharedDriver,
    health: Arc<Health>,
}

impl Link {
    /// Turns packing off in the settings where it is not possible.
    pub(crate) fn new(
        driver: &SharedDriver,
        pools: &Pools,
        workers: &Arc<Workers>,
        health: &Arc<Health>,
        settings: &mut Settings,
        tuning: &Tuning,
        ring: RingShape,
    ) -> Result<Self> {
        let block = pools.host.dedicated(ring.bytes(), workers)?;
        let ring_is_pinned = block.is_pinned();
        // SAFETY: the block was made for this shape.
        let mut slots = unsafe { ring.divide(block) };
        let equipment = Equipment {
            driver: driver.clone(),
            device_pool: pools.device.clone(),
            workers: workers.clone(),
            health: health.clone(),
            gpu_rest: Arc::default(),
        };
        settings.packing &= ring_is_pinned
            && ring.slot_len(Direction::Upload) >= tuning.packing_slot
            && Probe::is_possible(&equipment, &slots.downloads[0]);
        let scouts_slot = slots.downloads.pop_if(|_| settings.packing);
        let probe =
            scouts_slot.map(|slot| Probe::new(&equipment, slot, ring, tuning)).transpose()?;
        let lane = |slot| Ok(Lane { stream: Stream::new(driver)?, slot });
        let sender = |way, slots| Sender::start(way, &equipment, settings, tuning, slots);
        Ok(Self {
            ring,
            ring_is_pinned,
            stores: ring.stores(settings.threads, last_level_cache()),
            lanes: Mutex::new(slots.lanes.into_iter().map(lane).collect::<Result<_>>()?),
            senders: [
                sender(Direction::Upload, slots.uploads)?,
                sender(Direction::Download, slots.downloads)?,
            ],
            probe,
            driver: driver.clone(),
            health: health.clone(),
        })
    }

    pub(crate) fn sender(&self, direction: Direction) -> &Sender {
        &self.senders[direction as usize]
    }

    /// Returns the probe, if packing is on and a transfer of this size is worth packing.
    pub(crate) fn probe_for(&self, transfer_bytes: usize) -> Option<&Probe> {
        self.probe.as_ref().filter(|probe| probe.suits(transfer_bytes))
    }

    /// Sends a small transfer's chunks on the caller's thread, and blocks until they have landed.
    pub(crate) fn send_inline(
        &self,
        lane: &mut Lane,
        direction: Direction,
        chunks: Vec<Chunk>,
    ) -> Result<()> {
        let _passing = self.sender(direction).make_way();
        for chunk in chunks {
            lane.carry(chunk, direction, &*self.driver, &self.health)?;
        }
        Ok(())
    }

    /// Announces a small transfer, and takes a lane for it unless all are in use.
    pub(crate) fn take_lane(&self, direction: Direction) -> Option<Lane> {
        self.sender(direction).note_small();
        self.lanes.lock().pop()
    }

    pub(crate) fn return_lane(&self, lane: Lane) {
        self.lanes.lock().push(lane);
    }
}
