//! The link between host and device: what crosses it, and in which order.
//!
//! A transfer goes one of three ways:
//!
//! - A small one sends its one [`Chunk`] itself, on a [`Lane`].
//! - A medium one is driven by its caller too, with a team of workers, on the [`TeamLane`]. An upload is
//!   then a [`Pull`], and a download a [`Push`].
//! - Any other hands its chunks to the [`Sender`] of its direction. Behind that, `scheduler` decides which
//!   chunk goes next and whether it is packed, and `thread` carries the decisions out.

mod cell_tasks;
mod chunk;
mod fair_queue;
mod inline;
mod packable;
mod packing;
mod probe;
mod pull;
mod push;
mod ring;
mod scheduler;
mod sender;
mod streams;
mod team_lane;
mod thread;
mod traffic;

use std::hint;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(crate) use self::chunk::{Chunk, Fill, HostWork};
pub(crate) use self::inline::Lane;
pub(crate) use self::packable::PackableRange;
use self::packing::Backoff;
pub(crate) use self::probe::Probe;
pub(crate) use self::pull::Pull;
pub(crate) use self::push::Push;
pub(crate) use self::ring::RingShape;
use self::ring::RingSlots;
use self::sender::SenderMessage;
pub(crate) use self::sender::{Receipt, Sender};
use self::team_lane::TeamLane;
pub(crate) use self::team_lane::{HeldTeamLane, TeamTransfer};
use self::thread::SenderThread;
pub use self::traffic::Traffic;
pub(crate) use self::traffic::{Counters, TransferStats};
use crate::completion::Health;
use crate::driver::{Direction, SharedDriver, Stream};
use crate::error::Result;
use crate::memory::{DevicePool, Pools};
use crate::settings::Settings;
use crate::system::{Stores, Team, Workers, last_level_cache};
use crate::tuning::Tuning;

/// One device's staging ring, lanes and sender threads.
pub(crate) struct Link {
    pub(crate) ring: RingShape,
    pub(crate) ring_is_pinned: bool,
    /// The kind of stores with which the workers write into the ring.
    pub(crate) stores: Stores,
    lanes: Mutex<Vec<Lane>>,
    /// These are indexed by [`Direction`].
    senders: Vec<Arc<Sender>>,
    threads: Vec<JoinHandle<()>>,
    /// These two are `None` where packing is off.
    probe: Option<Probe>,
    team_lane: Option<Mutex<TeamLane>>,
    context: Arc<LinkContext>,
}

/// What the lanes, the probe and both sender threads share.
struct LinkContext {
    driver: SharedDriver,
    device_pool: Arc<DevicePool>,
    workers: Arc<Workers>,
    health: Arc<Health>,
    tuning: Tuning,
    gpu_backoff: Mutex<Backoff>,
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
        let context = Arc::new(LinkContext {
            driver: driver.clone(),
            device_pool: pools.device.clone(),
            workers: workers.clone(),
            health: health.clone(),
            tuning: *tuning,
            gpu_backoff: Mutex::default(),
        });
        let block = pools.host.allocate_ring(ring.bytes(), workers)?;
        let ring_is_pinned = block.is_pinned();
        // SAFETY: the block was made for this shape.
        let RingSlots { senders: [upload_slots, mut download_slots], lanes, team } =
            unsafe { ring.divide(block) };

        settings.packing &= ring_is_pinned
            && ring.suits_packing(tuning)
            && Probe::can_run(&**driver, &download_slots[0]);
        let probe_slot = download_slots.pop_if(|_| settings.packing);
        let probe = probe_slot.map(|slot| Probe::new(&context, ring, slot)).transpose()?;
        let team = team.filter(|_| settings.packing);
        let team_lane =
            team.map(|slot| TeamLane::new(&context, slot).map(Mutex::new)).transpose()?;
        let lanes = lanes.into_iter().map(|slot| Ok(Lane { stream: Stream::new(driver)?, slot }));

        // The link exists before its threads, so that it stops the first if the second fails to start.
        let mut link = Self {
            ring,
            ring_is_pinned,
            stores: ring.stores(settings.threads, last_level_cache(), tuning),
            lanes: Mutex::new(lanes.collect::<Result<_>>()?),
            senders: Vec::new(),
            threads: Vec::new(),
            probe,
            team_lane,
            context,
        };
        for (direction, slots) in
            [(Direction::Upload, upload_slots), (Direction::Download, download_slots)]
        {
            let (inbox, messages) = mpsc::channel();
            let sender = Arc::new(Sender::new(inbox));
            link.senders.push(sender.clone());
            let thread =
                SenderThread::spawn(direction, &link.context, settings, slots, sender, messages)?;
            link.threads.push(thread);
        }
        Ok(link)
    }

    pub(crate) fn sender(&self, direction: Direction) -> &Sender {
        &self.senders[direction as usize]
    }

    pub(crate) fn packs(&self) -> bool {
        self.probe.is_some()
    }

    /// Returns the probe, if packing is on and a transfer of this size is worth packing on its way.
    pub(crate) fn probe_for(
        &self,
        transfer_bytes: usize,
        team_lane: Option<&HeldTeamLane<'_>>,
    ) -> Option<&Probe> {
        let is_worth_it = match team_lane {
            Some(lane) => lane.packs(),
            None => packing::suits_transfer(transfer_bytes, &self.context.tuning),
        };
        self.probe.as_ref().filter(|_| is_worth_it)
    }

    /// Wakes a team for an upload of about this size, if that is likely to get the team lane. Workers take
    /// as long to wake as a frame takes to describe, so this is worth doing on an estimate.
    pub(crate) fn wake_team(&self, estimated_bytes: usize) -> Option<Team<'_>> {
        let lane = self.team_lane_for(Direction::Upload, estimated_bytes)?;
        if lane.try_lock()?.expects_busy_gpu(&self.context) {
            return None;
        }
        let team = Team::new(&self.context.workers);
        team.recruit(estimated_bytes / self.context.tuning.bytes_per_worker);
        Some(team)
    }

    /// Takes the team lane, if it is free and suits a transfer of this size.
    pub(crate) fn take_team_lane(
        &self,
        direction: Direction,
        transfer_bytes: usize,
    ) -> Result<Option<HeldTeamLane<'_>>> {
        let lane = self.team_lane_for(direction, transfer_bytes).and_then(Mutex::try_lock);
        let Some(lane) = lane else { return Ok(None) };
        HeldTeamLane::new(lane, &self.context, self.sender(direction), direction, transfer_bytes)
    }

    /// Returns the team lane for a medium transfer that has its direction to itself. Transfers that meet on
    /// the link take turns in the sender's queue instead.
    fn team_lane_for(&self, direction: Direction, bytes: usize) -> Option<&Mutex<TeamLane>> {
        let tuning = &self.context.tuning;
        let is_medium = (tuning.min_team_transfer..tuning.max_team_transfer).contains(&bytes);
        self.team_lane.as_ref().filter(|_| is_medium && self.sender(direction).queued_bytes() == 0)
    }

    /// Announces a small transfer, and takes a lane for it unless all are in use.
    pub(crate) fn take_lane(&self, direction: Direction) -> Option<Lane> {
        self.sender(direction).note_small_transfer();
        self.lanes.lock().pop()
    }

    /// Sends a small transfer's chunks on the caller's thread, and blocks until they have landed.
    pub(crate) fn send_inline(
        &self,
        lane: &mut Lane,
        direction: Direction,
        chunks: Vec<Chunk>,
    ) -> Result<()> {
        let _busy = self.sender(direction).mark_lane_busy();
        for chunk in chunks {
            lane.send(chunk, direction, &*self.context.driver, &self.context.health)?;
        }
        Ok(())
    }

    pub(crate) fn return_lane(&self, lane: Lane) {
        self.lanes.lock().push(lane);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        for (sender, thread) in self.senders.iter().zip(self.threads.drain(..)) {
            let _ = sender.inbox.send(SenderMessage::Stop);
            let _ = thread.join();
        }
    }
}

impl LinkContext {
    fn gpu_is_backed_off(&self, now: Instant) -> bool {
        self.gpu_backoff.lock().is_on(now)
    }

    fn note_late_kernel(&self, delay: Duration) {
        let now = Instant::now();
        self.gpu_backoff.lock().note_late_kernel(delay, now, &self.tuning);
    }

    /// Returns how long a thread that polls should sleep, once nothing has happened for `quiet`.
    fn poll_pause(&self, quiet: Duration) -> Duration {
        (quiet / self.tuning.poll_pause_divisor).min(self.tuning.late_kernel)
    }
}

/// Pauses between two queries to the driver, without giving up the core.
fn spin(times: usize) {
    for _ in 0..times {
        hint::spin_loop();
    }
}
