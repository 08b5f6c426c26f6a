//! The staging ring: fixed pinned slots that ordinary memory passes through.

use std::slice;
use std::sync::Arc;

use crate::driver::Direction;
use crate::memory::{ALIGNMENT, HostBlock};
use crate::system::Stores;
use crate::tuning::Tuning;

/// How the ring's bytes are divided.
#[derive(Clone, Copy)]
pub(crate) struct RingShape {
    slots_each_way: usize,
    /// These are indexed by [`Direction`].
    slot_lens: [usize; 2],
    /// The lanes divide the length of one download slot among them.
    lanes: usize,
    /// The team lane has the length of this many download slots.
    team_slots: usize,
}

/// The ring's slots by their users.
pub(super) struct RingSlots {
    /// These are indexed by [`Direction`].
    pub(super) senders: [Vec<Slot>; 2],
    pub(super) lanes: Vec<Slot>,
    pub(super) team: Option<Slot>,
}

/// Staging memory that one chunk at a time has to itself.
pub(crate) struct Slot {
    ring: Arc<HostBlock>,
    offset: usize,
    len: usize,
}

impl RingShape {
    /// The smallest ring that has a slot for every thread.
    pub(crate) const MIN_BYTES: usize = 64 << 10;

    /// Gives each direction a slot for each thread and some spare ones, within `max_bytes`. Only a device
    /// that packs has a team lane.
    pub(crate) fn new(threads: usize, max_bytes: usize, packs: bool, tuning: &Tuning) -> Self {
        let slots_each_way = (threads + tuning.spare_slots).min(tuning.max_slots);
        let lanes = tuning.lanes;
        let with_team_slots = |team_slots| {
            let longest = max_bytes / (2 * slots_each_way + 1 + team_slots);
            let lens = tuning.slot.map(|most| most.min(longest));
            let slot_lens = lens.map(|len| len - len % (lanes * ALIGNMENT));
            Self { slots_each_way, slot_lens, lanes, team_slots }
        };
        let with_team = with_team_slots(tuning.team_slots);
        if packs && with_team.suits_packing(tuning) { with_team } else { with_team_slots(0) }
    }

    pub(super) fn suits_packing(self, tuning: &Tuning) -> bool {
        self.slot_len(Direction::Upload) >= tuning.packing_slot
    }

    pub(crate) fn slot_len(self, direction: Direction) -> usize {
        self.slot_lens[direction as usize]
    }

    pub(crate) fn bytes(self) -> usize {
        let senders = self.slots_each_way * self.slot_lens.iter().sum::<usize>();
        senders + self.lanes * self.lane_len() + self.team_len()
    }

    /// Chooses how to write the slots. Many threads streaming into them fill the memory bus before the link,
    /// since every byte then crosses the bus three times. If the slots fit the cache, the device
    /// reads them from there, and a byte crosses once. A few threads are limited by their cores.
    pub(super) fn stores(self, threads: usize, cache: usize, tuning: &Tuning) -> Stores {
        let fits = self.slots_each_way * self.slot_len(Direction::Upload) <= cache;
        if threads >= tuning.bus_bound_threads && fits { Stores::Cached } else { Stores::Streaming }
    }

    pub(crate) fn lane_len(self) -> usize {
        self.slot_len(Direction::Download) / self.lanes
    }

    fn team_len(self) -> usize {
        self.team_slots * self.slot_len(Direction::Download)
    }

    /// Cuts the ring into its slots.
    ///
    /// # Safety
    /// The block must hold [`Self::bytes`].
    pub(super) unsafe fn divide(self, ring: HostBlock) -> RingSlots {
        let ring = Arc::new(ring);
        let mut offset = 0;
        let mut take = |count: usize, len: usize| -> Vec<Slot> {
            let start = offset;
            offset += count * len;
            (0..count).map(|i| Slot { ring: ring.clone(), offset: start + i * len, len }).collect()
        };
        RingSlots {
            senders: self.slot_lens.map(|len| take(self.slots_each_way, len)),
            lanes: take(self.lanes, self.lane_len()),
            team: take(self.team_slots.min(1), self.team_len()).pop(),
        }
    }
}

impl Slot {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Returns the slot's address, and panics unless `len` bytes fit.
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
