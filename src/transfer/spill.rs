//! Tables that move to the host when the device runs short.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arrow_array::ArrayRef;
use parking_lot::{Mutex, MutexGuard};

use super::{DownloadOptions, Engine};
use crate::column::{DeviceTable, Parcel};
use crate::completion::{Role, Terms, WhenShort};
use crate::driver::Direction;
use crate::error::{Error, MemoryKind, Result};
use crate::system::sync::atomic::Ordering;
use crate::system::sync::thread::{self, ThreadId};

/// The longest pause of a call that waits for another to move a table.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

/// A device's tables that are on it and not in use, by when they were last used.
#[derive(Default)]
pub(super) struct Shelf(Mutex<(BTreeMap<u64, Weak<Slot>>, u64)>);

/// One such table. Its lock is held while it moves.
pub(crate) struct Shelved {
    slot: Arc<Slot>,
    engine: Engine,
}

struct Slot {
    bytes: usize,
    state: Mutex<State>,
    /// The thread that is bringing it back. It holds `state`, also while it waits for memory.
    fetcher: Mutex<Option<ThreadId>>,
}

struct State {
    place: Place,
    users: usize,
    /// Its key on the shelf, while it is there.
    turn: Option<u64>,
}

enum Place {
    Device(DeviceTable),
    Host(Parcel, Vec<ArrayRef>),
}

impl Shelved {
    /// The table must be this engine's.
    pub(crate) fn new(engine: &Engine, table: DeviceTable) -> Self {
        let mut blocks = HashMap::new();
        for column in table.batches().iter().flat_map(|batch| batch.columns()) {
            column.for_each_window(&mut |window| {
                let own = window.block.filter(|block| !block.is_foreign());
                blocks.extend(own.map(|block| (block.address(), block.footprint())));
            });
        }
        let bytes = blocks.values().sum();
        let state = Mutex::new(State { place: Place::Device(table), users: 0, turn: None });
        let slot = Arc::new(Slot { bytes, state, fetcher: Mutex::default() });
        engine.shelve(&slot, &mut slot.state.lock());
        Self { slot, engine: engine.clone() }
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.engine.check_process().is_ok()
            && self.slot.state.try_lock().is_some_and(|it| matches!(it.place, Place::Device(_)))
    }

    /// Each success must be followed by one [`Self::release`].
    pub(crate) fn acquire(&self, engine: &Engine) -> Result<DeviceTable> {
        engine.check_process()?;
        if engine.id != self.engine.id {
            return Err(Error::WrongDevice);
        }
        let deadline = engine.terms.deadline();
        let mut state = self
            .lock_by(deadline, engine)
            .inspect_err(|error| engine.note_failure(Direction::Upload, error))?;
        let table = match &state.place {
            Place::Device(table) => table.clone(),
            Place::Host(parcel, parts) => {
                let when_short = deadline.map_or(WhenShort::Fail, WhenShort::WaitUntil);
                let engine = engine.on_terms(Terms { when_short, ..engine.terms.clone() });
                *self.slot.fetcher.lock() = Some(thread::current().id());
                let buffers = engine.upload_bytes(parts);
                *self.slot.fetcher.lock() = None;
                // SAFETY: they are the parcel's own parts, in new buffers.
                unsafe { parcel.assemble(&buffers?, engine.id) }
            }
        };
        engine.unshelve(&self.slot, &mut state);
        (state.place, state.users) = (Place::Device(table.clone()), state.users + 1);
        Ok(table)
    }

    /// Waits for a move to end, but for memory that the move lacks only until the deadline.
    fn lock_by(&self, deadline: Option<Instant>, engine: &Engine) -> Result<MutexGuard<'_, State>> {
        let started = Instant::now();
        loop {
            if let Some(state) = self.slot.state.try_lock_for(Duration::from_micros(100)) {
                return Ok(state);
            }
            if deadline.is_none_or(|deadline| Instant::now() >= deadline) {
                // While this is locked, the fetcher cannot go on to wait for something else.
                let fetcher = self.slot.fetcher.lock();
                if let Some(shortage) = fetcher.and_then(|it| engine.pools.shortage_of(it)) {
                    return Err(shortage);
                }
            }
            engine.terms.sleep((started.elapsed() / 8).min(LOOK_AGAIN))?;
        }
    }

    pub(crate) fn release(&self) {
        if self.engine.check_process().is_ok() {
            let mut state = self.slot.state.lock();
            state.users -= 1;
            if state.users == 0 {
                self.engine.shelve(&self.slot, &mut state);
            }
        }
    }
}

impl Drop for Shelved {
    fn drop(&mut self) {
        if self.engine.check_process().is_ok() {
            self.engine.unshelve(&self.slot, &mut self.slot.state.lock());
        }
    }
}

impl Engine {
    fn shelve(&self, slot: &Arc<Slot>, state: &mut State) {
        let (tables, latest) = &mut *self.shelf.0.lock();
        *latest += 1;
        tables.insert(*state.turn.insert(*latest), Arc::downgrade(slot));
        self.pools.device.spillable.fetch_add(slot.bytes, Ordering::Relaxed);
    }

    fn unshelve(&self, slot: &Slot, state: &mut State) {
        if let Some(turn) = state.turn.take() {
            self.shelf.0.lock().0.remove(&turn);
            self.pools.device.spillable.fetch_sub(slot.bytes, Ordering::Relaxed);
        }
    }

    /// Spills the tables that were used longest ago, if that can mend this error. True if any moved.
    /// Work that only runs ahead of a user, or past others who wait, moves none.
    pub(super) fn make_room(&self, error: &Error) -> bool {
        let (pool, mut has_moved) = (&self.pools.device, false);
        let &Error::OutOfMemory { memory: MemoryKind::Device, asked, can_fit: true, .. } = error
        else {
            return false;
        };
        let is_entitled =
            matches!(self.terms.role, Role::User | Role::Enqueuer) && pool.is_my_turn();
        if !is_entitled || pool.unused() + pool.reclaimable() < asked {
            return false;
        }
        let (mut missing, mut after) = (asked.saturating_sub(pool.unused()).max(1), 0);
        while missing > 0 {
            let next =
                self.shelf.0.lock().0.range(after + 1..).next().map(|(&at, it)| (at, it.upgrade()));
            let Some((turn, slot)) = next else { break };
            after = turn;
            match slot.map(|slot| (self.spill(&slot, turn), slot.bytes)) {
                Some((Ok(true), bytes)) => {
                    (missing, has_moved) = (missing.saturating_sub(bytes), true)
                }
                // Another call has just moved it, or taken it into use.
                Some((Ok(false), _)) | None => has_moved |= pool.unused() >= asked,
                Some((Err(_), _)) => {}
            }
        }
        has_moved
    }

    /// After an error the table is where it was.
    fn spill(&self, slot: &Slot, turn: u64) -> Result<bool> {
        // A table on the shelf is locked only briefly, or for a move that waits for no memory.
        let Some(mut state) = self.lock_if_shelved(slot, turn) else { return Ok(false) };
        let Place::Device(table) = &state.place else { return Ok(false) };
        let (parcel, parts) = Parcel::of(table);
        let errand = self.on_terms(self.terms.impatient(Role::Errand));
        let parts = errand.download_bytes(&parts, &DownloadOptions::new().pinned(false))?;
        state.place = Place::Host(parcel, parts);
        self.unshelve(slot, &mut state);
        Ok(true)
    }

    /// One that has left the shelf may stay locked for as long as it waits for memory to come back.
    fn lock_if_shelved<'a>(&self, slot: &'a Slot, turn: u64) -> Option<MutexGuard<'a, State>> {
        while self.shelf.0.lock().0.contains_key(&turn) {
            if let Some(state) = slot.state.try_lock_for(Duration::from_millis(1)) {
                return Some(state).filter(|state| state.turn == Some(turn));
            }
        }
        None
    }
}
