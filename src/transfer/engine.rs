//! What all of a device's transfers share, and the course that each one takes.

use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::lane::Lane;
use super::piece::{Health, Piece};
use super::plan::Size;
use super::ring::RingShape;
use super::sender::{Equipment, Receipt, Sender};
use crate::column::{DeviceBuffer, DeviceColumn, DeviceId};
use crate::completion::{Completion, Ticket};
use crate::driver::{Direction, SharedDriver, Stream, StreamId};
use crate::error::{Error, Result};
use crate::memory::{Pinning, Pools, padded};
use crate::settings::{Settings, Sizes};
use crate::system::{Stores, Workers, last_level_cache};

/// The successful transfers in one direction. Bytes include each buffer's padding to 64.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many there were.
    pub transfers: u64,
    /// Bytes that went straight between the device and pinned memory.
    pub direct_bytes: u64,
    /// Bytes that were copied through the staging ring.
    pub staged_bytes: u64,
}

impl Traffic {
    /// Direct and staged bytes together.
    pub fn bytes(&self) -> u64 {
        self.direct_bytes + self.staged_bytes
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub(crate) uploads: Traffic,
    pub(crate) downloads: Traffic,
    pub(crate) pin_fallbacks: u64,
}

pub(crate) struct Engine {
    pub(crate) id: DeviceId,
    pub(crate) sizes: Sizes,
    pub(super) stores: Stores,
    ring: RingShape,
    ring_is_pinned: bool,
    /// Each transfer holds a clone until it has landed.
    flights: Arc<()>,
    counters: Mutex<Counters>,
    lanes: Mutex<Vec<Lane>>,
    uploads: Sender,
    downloads: Sender,
    equipment: Equipment,
    /// Last, so that the ring is back in its pool before the pools close.
    pub(crate) pools: Pools,
}

/// One transfer while its pieces are handed over.
pub(super) struct Flight<'engine> {
    engine: &'engine Engine,
    ticket: Ticket,
    /// Taken by a small transfer, which is one piece.
    lane: Option<Lane>,
    staged_piece_len: usize,
    tally: Tally,
}

/// What a transfer adds to the counters if it succeeds.
struct Tally {
    direction: Direction,
    traffic: Traffic,
    fell_back: bool,
    handed_off: bool,
}

/// A transfer that is handed over. Dropped, it runs to its end, which releases its memory.
#[must_use]
pub(crate) struct Underway<T> {
    completion: Completion,
    tally: Tally,
    finish: Box<dyn FnOnce() -> Result<T> + Send>,
}

impl<T: 'static> Underway<T> {
    pub(super) fn has_landed(&self) -> bool {
        self.completion.is_done()
    }

    /// Adds a step to the making of the result.
    pub(crate) fn map<U>(self, step: impl FnOnce(T) -> U + Send + 'static) -> Underway<U> {
        self.and_then(|made| Ok(step(made)))
    }

    /// Adds one that can fail.
    pub(super) fn and_then<U>(
        self,
        step: impl FnOnce(T) -> Result<U> + Send + 'static,
    ) -> Underway<U> {
        let Self { completion, tally, finish } = self;
        Underway { completion, tally, finish: Box::new(|| finish().and_then(step)) }
    }
}

impl Engine {
    pub(crate) fn new(
        driver: SharedDriver,
        settings: &Settings,
        sizes: Sizes,
        ring: RingShape,
    ) -> Result<Self> {
        let pools = Pools::new(&driver, settings)?;
        let workers = Arc::new(Workers::new(settings.threads)?);
        let block = pools.host.dedicated(ring.bytes(), &workers)?;
        let ring_is_pinned = block.is_pinned();
        // SAFETY: the block was made for this shape.
        let slots = unsafe { ring.divide(block) };
        let equipment = Equipment {
            driver,
            device_pool: pools.device.clone(),
            workers,
            health: Arc::default(),
        };
        let lane = |slot| Ok(Lane { stream: Stream::new(&equipment.driver)?, slot });
        let window = 2 * sizes.slot;
        let sender = |way, slots| Sender::start(way, &equipment, settings.streams, window, slots);
        Ok(Self {
            id: DeviceId::unique(),
            sizes,
            ring,
            ring_is_pinned,
            flights: Arc::default(),
            stores: ring.stores(settings.threads, last_level_cache()),
            counters: Mutex::default(),
            lanes: Mutex::new(slots.lanes.into_iter().map(lane).collect::<Result<_>>()?),
            uploads: sender(Direction::Upload, slots.uploads)?,
            downloads: sender(Direction::Download, slots.downloads)?,
            equipment,
            pools,
        })
    }

    pub(crate) fn driver(&self) -> &SharedDriver {
        &self.equipment.driver
    }

    pub(crate) fn health(&self) -> &Health {
        &self.equipment.health
    }

    pub(crate) fn check_owns(&self, column: &DeviceColumn) -> Result<()> {
        if column.device() == self.id { Ok(()) } else { Err(Error::WrongDevice) }
    }

    pub(crate) fn check_owns_buffer(&self, buffer: &DeviceBuffer) -> Result<()> {
        let is_ours = buffer.block().is_none_or(|block| self.pools.device.owns(block));
        if is_ours { Ok(()) } else { Err(Error::WrongDevice) }
    }

    pub(crate) fn workers(&self) -> &Workers {
        &self.equipment.workers
    }

    pub(crate) fn counters(&self) -> Counters {
        *self.counters.lock()
    }

    /// Starts one transfer. `board` allocates and sends, and gives what will make
    /// the result once all has landed. If it fails, this waits for whatever it had sent.
    pub(super) fn launch<T, Finish: FnOnce() -> T + Send + 'static>(
        &self,
        direction: Direction,
        Size { bytes, extents }: Size,
        board: impl FnOnce(&mut Flight<'_>) -> Result<Finish>,
    ) -> Result<Underway<T>> {
        self.equipment.health.check()?;

        let small = extents == 1 && bytes < self.ring.lane_len().min(self.sizes.large_buffer);
        let lane = if small { self.lanes.lock().pop() } else { None };
        // A few pieces even of a modest transfer, so that staging and sending overlap.
        let staged_piece_len = padded(bytes / 6).clamp(self.ring.lane_len(), self.ring.slot_len);
        let (completion, ticket) = Completion::new();
        ticket.hold(self.flights.clone());
        let tally =
            Tally { direction, traffic: Traffic::default(), fell_back: false, handed_off: false };
        let mut flight = Flight { engine: self, ticket, lane, staged_piece_len, tally };

        let boarded = board(&mut flight);
        let Flight { ticket, lane, tally, .. } = flight;
        self.lanes.lock().extend(lane);
        ticket.end(boarded.as_ref().map(drop).map_err(Clone::clone));
        match boarded {
            Ok(finish) => Ok(Underway { completion, tally, finish: Box::new(|| Ok(finish())) }),
            Err(error) => Err(completion.wait().err().unwrap_or(error)),
        }
    }

    /// How far a caller with this many transfers of its own under way may grow the pinned pool.
    pub(crate) fn pinning(&self, own_transfers: usize) -> Pinning {
        let alone = Arc::strong_count(&self.flights) - 1 <= own_transfers;
        Pinning::UpTo(if alone { usize::MAX } else { self.sizes.disruptive_pin })
    }

    /// Blocks until the transfer has landed.
    pub(crate) fn wait<T>(&self, Underway { completion, tally, finish }: Underway<T>) -> Result<T> {
        if tally.handed_off {
            self.driver().note_wait();
        }
        completion.wait()?;
        finish().inspect(|_| self.count(tally))
    }

    fn count(&self, Tally { direction, traffic, fell_back, .. }: Tally) {
        let mut counters = self.counters.lock();
        let staged_unpinned = traffic.staged_bytes > 0 && !self.ring_is_pinned;
        counters.pin_fallbacks += u64::from(fell_back || staged_unpinned);
        let sum = match direction {
            Direction::Upload => &mut counters.uploads,
            Direction::Download => &mut counters.downloads,
        };
        sum.transfers += 1;
        sum.direct_bytes += traffic.direct_bytes;
        sum.staged_bytes += traffic.staged_bytes;
    }
}

impl Flight<'_> {
    /// Keeps memory alive until the device is done with this transfer, whatever the caller drops.
    pub(super) fn hold(&self, memory: Arc<dyn Send + Sync>) {
        self.ticket.hold(memory);
    }

    /// The stream that a small transfer has to itself. [`Flight::send`] drains it.
    pub(super) fn own_stream(&self) -> Option<&StreamId> {
        self.lane.as_ref().map(|lane| &*lane.stream)
    }

    pub(super) fn staged_piece_len(&self) -> usize {
        self.staged_piece_len
    }

    /// Notes that this transfer wanted pinned memory and got ordinary.
    pub(super) fn note_fallback(&mut self) {
        self.tally.fell_back = true;
    }

    /// Hands pieces over. An error, perhaps an earlier piece's, means that the rest need not follow.
    pub(super) fn send(&mut self, pieces: Vec<Piece>) -> Result<()> {
        self.dispatch(pieces, None)
    }

    /// The same, and returns once the driver has the pieces, so that they run while it is stalled.
    pub(super) fn send_to_driver(&mut self, pieces: Vec<Piece>) -> Result<()> {
        let (receipt, all_returned) = mpsc::channel();
        self.dispatch(pieces, Some(receipt))?;
        let Err(mpsc::RecvError) = all_returned.recv();
        self.ticket.status()
    }

    fn dispatch(&mut self, pieces: Vec<Piece>, receipt: Option<Receipt>) -> Result<()> {
        let Self { engine, tally: Tally { direction, traffic, handed_off, .. }, .. } = self;
        for piece in &pieces {
            let path = match piece.is_staged() {
                true => &mut traffic.staged_bytes,
                false => &mut traffic.direct_bytes,
            };
            *path += piece.len() as u64;
        }
        if let Some(lane) = &mut self.lane {
            let Equipment { driver, health, .. } = &engine.equipment;
            let carry = |piece| lane.carry(piece, *direction, &**driver, health);
            return pieces.into_iter().try_for_each(carry);
        }
        let sender = match direction {
            Direction::Upload => &engine.uploads,
            Direction::Download => &engine.downloads,
        };
        *handed_off = true;
        sender.send(pieces, &self.ticket, receipt.as_ref());
        self.ticket.status()
    }
}
