//! The staging ring: fixed pinned slots that ordinary memory passes through.

use std::slice;
use std::sync::Arc;

use crate::driver::Direction;
use crate::memory::{ALIGNMENT, HostBlock};
use crate::system::Stores;
use crate::tuning::Tuning;

/// Small transfers that can run at once on their callers' threads. They share a download slot's bytes.
const LANES: usize = 4;

/// This keeps the whole ring under 200 MiB.
const MAX_SLOTS: usize = 31;

/// From this many threads, the memory bus limits staging.
const BUS_BOUND_THREADS: usize = 8;

/// How the ring's bytes are divided.
#[derive(Clone, Copy)]
pub(crate) struct RingShape {
    slots_each_way: usize,
    /// By [`Direction`].
    slot_lens: [usize; 2],
}

/// Staging memory that one chunk at a time has to itself.
pub(crate) struct Slot {
    ring: Arc<HostBlock>,
    offset: usize,
    len: usize,
}

pub(crate) struct Slots {
    pub(crate) uploads: Vec<Slot>,
    pub(crate) downloads: Vec<Slot>,
    pub(crate) lanes: Vec<Slot>,
}

impl RingShape {
    /// The smallest ring that has a slot for every thread.
    pub(crate) const MIN_BYTES: usize = 64 << 10;

    /// A slot for each thread, and some for the link to work on meanwhile, within `max_bytes`.
    pub(crate) fn new(threads: usize, max_bytes: usize, tuning: &Tuning) -> Self {
        let slots_each_way = (threads + 6).min(MAX_SLOTS);
        let lens = tuning.slot.map(|most| most.min(max_bytes / (2 * slots_each_way + 1)));
        Self { slots_each_way, slot_lens: lens.map(|len| len - len % (LANES * ALIGNMENT)) }
    }

    pub(crate) fn slot_len(self, direction: Direction) -> usize {
        self.slot_lens[direction as usize]
    }

    pub(crate) fn bytes(self) -> usize {
        self.slots_each_way * self.slot_lens.iter().sum::<usize>() + LANES * self.lane_len()
    }

    /// How to write the slots. Many threads streaming into them fill the memory bus before the link,
    /// since every byte then crosses the bus three times. If the slots fit the cache, the device
    /// reads them from there, and a byte crosses once. A few threads are limited by their cores.
    pub(crate) fn stores(self, threads: usize, cache: usize) -> Stores {
        let fits = self.slots_each_way * self.slot_len(Direction::Upload) <= cache;
        if threads >= BUS_BOUND_THREADS && fits { Stores::Cached } else { Stores::Streaming }
    }

    pub(crate) fn lane_len(self) -> usize {
        self.slot_len(Direction::Download) / LANES
    }

    /// # Safety
    /// The block must hold [`Self::bytes`].
    pub(crate) unsafe fn divide(self, ring: HostBlock) -> Slots {
        let (ring, mut offset) = (Arc::new(ring), 0);
        let mut take = |count: usize, len: usize| {
            let start = offset;
            offset += count * len;
            (0..count).map(|i| Slot { ring: ring.clone(), offset: start + i * len, len }).collect()
        };
        Slots {
            uploads: take(self.slots_each_way, self.slot_len(Direction::Upload)),
            downloads: take(self.slots_each_way, self.slot_len(Direction::Download)),
            lanes: take(LANES, self.lane_len()),
        }
    }
}

impl Slot {
    pub(crate) fn address_for(&self, len: usize) -> usize {
        assert!(len <= self.len, "a chunk outgrew its slot");
        self.ring.address() + self.offset
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: slots are disjoint ranges of the live block, whose pages start out zeroed, and
        // whoever queues a copy on a slot keeps the slot until the copy is done.
        unsafe { slice::from_raw_parts_mut(self.address_for(0) as *mut u8, self.len) }
    }
}
