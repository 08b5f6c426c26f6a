//! The tables that may move to the host, and moving them to make room.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow_array::ArrayRef;
use parking_lot::{Mutex, MutexGuard};

use super::{DownloadOptions, Engine};
use crate::column::{DeviceBuffer, DeviceTable, TableStructure};
use crate::completion::{Fence, Role, WhenShort};
use crate::error::{Error, MemoryKind, Result};
use crate::memory::{Room, footprint};
use crate::system::sync::atomic::{AtomicUsize, Ordering};
use crate::system::sync::thread::ThreadId;

/// A device's tables that are on it, not in use and worth moving.
#[derive(Default)]
pub(super) struct Shelf {
    /// By when they were last used, and the latest such key.
    tables: Mutex<(BTreeMap<u64, Weak<Slot>>, u64)>,
    moves: AtomicUsize,
}

pub(super) struct Slot {
    pub(super) state: Mutex<State>,
    /// The thread that is bringing it back. It holds `state`, also while it waits for memory.
    pub(super) fetcher: Mutex<Option<ThreadId>>,
}

pub(super) struct State {
    pub(super) place: Place,
    /// The budget that moving it gives back. It changes only off the shelf.
    pub(super) frees: usize,
    pub(super) users: usize,
    /// Its key on the shelf, while it is there.
    pub(super) turn: Option<u64>,
}

pub(super) enum Place {
    Device(DeviceTable),
    Host(TableStructure, Vec<ArrayRef>),
}

enum Spilled {
    Bytes(usize),
    /// Another call has just moved it or taken it into use, or the move failed.
    Nothing,
    NotBefore(Arc<Fence>),
}

impl Shelf {
    /// How many tables have moved to the host so far.
    pub(super) fn moves(&self) -> usize {
        self.moves.load(Ordering::SeqCst)
    }

    fn next_after(&self, turn: u64) -> Option<(u64, Weak<Slot>)> {
        self.tables.lock().0.range(turn + 1..).next().map(|(&turn, slot)| (turn, slot.clone()))
    }

    /// One that has left the shelf may stay locked for as long as it waits for memory to come back.
    fn lock_if_shelved<'a>(&self, slot: &'a Slot, turn: u64) -> Option<MutexGuard<'a, State>> {
        while self.tables.lock().0.contains_key(&turn) {
            if let Some(state) = slot.state.try_lock_for(Duration::from_millis(1)) {
                return Some(state).filter(|state| state.turn == Some(turn));
            }
        }
        None
    }
}

impl Engine {
    /// Zero for a table that could never come back. Foreign memory and overlapping slices return as
    /// buffers of their own, and so may need more than the budget.
    pub(super) fn freed_by_moving(&self, table: &DeviceTable) -> usize {
        let on_return = TableStructure::of(table).1.iter().map(|part| footprint(part.len())).sum();
        if !self.pools.device.can_ever_hold(on_return) {
            return 0;
        }
        let mut blocks = HashMap::new();
        for column in table.batches().iter().flat_map(|batch| batch.columns()) {
            column.for_each_window(&mut |window| {
                let own = window.block.filter(|block| !block.is_foreign());
                blocks.extend(own.map(|block| (block.address(), block.footprint())));
            });
        }
        blocks.values().sum()
    }

    pub(super) fn shelve(&self, slot: &Arc<Slot>, state: &mut State) {
        if state.frees > 0 {
            let (tables, latest) = &mut *self.shelf.tables.lock();
            *latest += 1;
            tables.insert(*state.turn.insert(*latest), Arc::downgrade(slot));
            self.pools.device.spillable.fetch_add(state.frees, Ordering::Relaxed);
        }
    }

    pub(super) fn unshelve(&self, state: &mut State) {
        if let Some(turn) = state.turn.take() {
            self.shelf.tables.lock().0.remove(&turn);
            self.pools.device.spillable.fetch_sub(state.frees, Ordering::Release);
        }
    }

    /// Spills the tables that were used longest ago, if that can mend the error of an attempt that
    /// began at `moves_before`. True if another attempt may fare better, also by another call's moves.
    /// Work that only runs ahead of a user, or past others who wait, moves none.
    pub(super) fn make_room(&self, error: &Error, moves_before: usize) -> Result<bool> {
        let pool = &self.pools.device;
        let &Error::OutOfMemory { memory: MemoryKind::Device, asked, can_fit: true, .. } = error
        else {
            return Ok(false);
        };
        let is_entitled =
            matches!(self.call_options.role, Role::User | Role::Enqueuer) && pool.is_my_turn();
        if !is_entitled {
            return Ok(false);
        }
        // No table should move for what dropped blocks have to give.
        pool.collect();
        let Room { unused, reclaimable } = pool.room();
        if unused + reclaimable < asked {
            return Ok(false);
        }
        let has_moved = || self.shelf.moves() != moves_before;
        let (mut missing, mut after) = (asked.saturating_sub(pool.unused()).max(1), 0);
        let mut first_write = None;
        while missing > 0
            && !(has_moved() && pool.unused() >= asked)
            && let Some((turn, slot)) = self.shelf.next_after(after)
        {
            self.call_options.check()?;
            after = turn;
            match slot.upgrade().map_or(Spilled::Nothing, |slot| self.spill(&slot, turn)) {
                Spilled::Bytes(bytes) => missing = missing.saturating_sub(bytes),
                Spilled::Nothing => {}
                Spilled::NotBefore(write) => _ = first_write.get_or_insert(write),
            }
        }
        // As for dropped memory, refusing would be a matter of luck. A patient call waits in line.
        match first_write
            .filter(|_| self.call_options.when_short == WhenShort::Fail && !has_moved())
        {
            Some(write) => self.call_options.wait_for(&write).map(|()| true),
            None => Ok(has_moved()),
        }
    }

    /// A table on the shelf is locked only briefly, or for a move that waits for neither memory nor a
    /// kernel. After a failure it is where it was.
    fn spill(&self, slot: &Slot, turn: u64) -> Spilled {
        let Some(mut state) = self.shelf.lock_if_shelved(slot, turn) else {
            return Spilled::Nothing;
        };
        let Place::Device(table) = &state.place else { return Spilled::Nothing };
        let (structure, parts) = TableStructure::of(table);
        let mut writes = parts.iter().filter_map(DeviceBuffer::unfinished_write);
        if let Some(write) = writes.find(|write| !write.is_over()) {
            return Spilled::NotBefore(write);
        }
        let errand = self.with_call_options(self.call_options.impatient(Role::Internal));
        let Ok(copies) = errand.download_bytes(&parts, &DownloadOptions::new().pinned(false))
        else {
            return Spilled::Nothing;
        };
        // The memory is free before the table stops counting as spillable.
        drop(parts);
        state.place = Place::Host(structure, copies);
        self.shelf.moves.fetch_add(1, Ordering::SeqCst);
        self.unshelve(&mut state);
        Spilled::Bytes(state.frees)
    }
}
