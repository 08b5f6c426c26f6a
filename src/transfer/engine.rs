//! What all of a device's transfers share, and the course that each one takes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::lane::Lane;
use super::piece::Piece;
use super::plan::Extent;
use super::ring::RingShape;
use super::sender::{Equipment, Sender};
use crate::column::DeviceId;
use crate::completion::{Completion, Ticket};
use crate::driver::{Direction, SharedDriver, Stream, StreamId};
use crate::error::Result;
use crate::memory::{Pools, padded};
use crate::settings::{Settings, Sizes, knob};
use crate::system::Workers;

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
    pub(super) id: DeviceId,
    pub(super) sizes: Sizes,
    ring: RingShape,
    ring_is_pinned: bool,
    flights: AtomicUsize,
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
    direction: Direction,
    ticket: Ticket,
    /// Taken by a small transfer, which is one piece.
    lane: Option<Lane>,
    staged_piece_len: usize,
    traffic: Traffic,
    fell_back: bool,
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
        let window = knob("WINDOW").map_or(2 * sizes.direct_piece, |k| k << 10);
        let sender = |way, slots| Sender::start(way, &equipment, settings.streams, window, slots);
        Ok(Self {
            id: DeviceId::unique(),
            sizes,
            ring,
            ring_is_pinned,
            flights: AtomicUsize::new(0),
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

    pub(crate) fn workers(&self) -> &Workers {
        &self.equipment.workers
    }

    pub(crate) fn counters(&self) -> Counters {
        *self.counters.lock()
    }

    /// Runs one transfer of these extents. `board` allocates and sends; whatever it returns, this
    /// returns only once the device is done with all that was sent.
    pub(super) fn fly<T>(
        &self,
        direction: Direction,
        extents: &[Extent],
        board: impl FnOnce(&mut Flight<'_>) -> Result<T>,
    ) -> Result<T> {
        self.equipment.health.check()?;
        let total: usize = extents.iter().map(|extent| extent.len).sum();
        let small = extents.len() == 1 && total < self.ring.lane_len().min(self.sizes.large_buffer);
        let lane = if small { self.lanes.lock().pop() } else { None };
        // A few pieces even of a modest transfer, so that staging and sending overlap.
        let staged_piece_len = padded(total / knob("SPLIT").unwrap_or(4))
            .clamp(self.ring.lane_len(), self.ring.slot_len);
        let (completion, ticket) = Completion::new();
        let traffic = Traffic { transfers: 1, ..Traffic::default() };
        let mut flight = Flight {
            engine: self,
            direction,
            ticket,
            lane,
            staged_piece_len,
            traffic,
            fell_back: false,
        };

        self.flights.fetch_add(1, Ordering::Relaxed);
        let boarded = board(&mut flight);
        let Flight { ticket, lane, traffic, fell_back, .. } = flight;
        #[cfg(feature = "testing")]
        if lane.is_none() && traffic.bytes() > 0 {
            self.driver().note_wait();
        }
        self.lanes.lock().extend(lane);
        ticket.end(boarded.as_ref().map(drop).map_err(Clone::clone));
        let landed = completion.wait();
        self.flights.fetch_sub(1, Ordering::Relaxed);

        landed.and(boarded).inspect(|_| self.count(direction, traffic, fell_back))
    }

    fn count(&self, direction: Direction, traffic: Traffic, fell_back: bool) {
        let mut counters = self.counters.lock();
        let staged_unpinned = traffic.staged_bytes > 0 && !self.ring_is_pinned;
        counters.pin_fallbacks += u64::from(fell_back || staged_unpinned);
        let sum = match direction {
            Direction::Upload => &mut counters.uploads,
            Direction::Download => &mut counters.downloads,
        };
        sum.transfers += traffic.transfers;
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

    pub(super) fn is_alone(&self) -> bool {
        self.engine.flights.load(Ordering::Relaxed) == 1
    }

    /// Notes that this transfer wanted pinned memory and got ordinary.
    pub(super) fn note_fallback(&mut self) {
        self.fell_back = true;
    }

    /// Hands pieces over. An error, perhaps an earlier piece's, means that the rest need not follow.
    pub(super) fn send(&mut self, pieces: Vec<Piece>) -> Result<()> {
        self.dispatch(pieces, None)
    }

    /// The same, and returns once the driver has the pieces, so that they run while it is stalled.
    pub(super) fn send_to_driver(&mut self, pieces: Vec<Piece>) -> Result<()> {
        let (queued, all_queued) = mpsc::channel();
        self.dispatch(pieces, Some(queued))?;
        let Err(mpsc::RecvError) = all_queued.recv();
        self.ticket.status()
    }

    fn dispatch(
        &mut self,
        pieces: Vec<Piece>,
        queued: Option<super::sender::QueuedSignal>,
    ) -> Result<()> {
        let Self { engine, direction, traffic, .. } = self;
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
        sender.send(pieces, &self.ticket, queued.as_ref());
        self.ticket.status()
    }
}
