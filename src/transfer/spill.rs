//! A table that moves to the host when the device runs short, and comes back when it is used.
//!
//! A move treats the table as its buffers' bytes, so it checks and converts nothing.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Weak};
use std::time::Instant;

use arrow_array::ArrayRef;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{DownloadOptions, Engine};
use crate::call::Call;
use crate::column::{DeviceBuffer, DeviceTable, TableStructure};
use crate::completion::{CallId, CallOptions, Role, WhenShort};
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::memory::{Evict, Eviction, Permit, footprint};
use crate::system::while_blocked;

pub(crate) struct SpillableTable {
    state: Mutex<SpillState>,
    /// This is notified when a move ends.
    moved: Condvar,
    engine: Engine,
}

struct SpillState {
    location: Location,
    users: usize,
    /// The table's key in the LRU, while it may be moved.
    lru_key: Option<u64>,
    /// The budget that moving the table frees. It changes only while the table is out of the LRU.
    frees: usize,
}

enum Location {
    OnDevice(DeviceTable),
    /// A call has taken the table, and moves it without holding the lock. Only an upload can wait for
    /// memory, so only an upload gives its id.
    Moving(Option<CallId>),
    OnHost(TableStructure, Vec<ArrayRef>),
}

/// A move that is under way. Dropping this puts the table wherever `location` then says, so a move that
/// fails or panics leaves it where it was.
struct Move<'a> {
    table: &'a SpillableTable,
    location: Location,
}

impl<'a> Move<'a> {
    fn begin(
        table: &'a SpillableTable,
        mut state: MutexGuard<'_, SpillState>,
        upload: Option<CallId>,
    ) -> Self {
        Self { table, location: mem::replace(&mut state.location, Location::Moving(upload)) }
    }
}

impl Drop for Move<'_> {
    fn drop(&mut self) {
        mem::swap(&mut self.table.state.lock().location, &mut self.location);
        self.table.moved.notify_all();
    }
}

impl SpillableTable {
    /// The table must be on this engine's device.
    pub(crate) fn new(engine: &Engine, table: DeviceTable) -> Arc<Self> {
        let frees = freed_by_moving(engine, &table);
        let state =
            SpillState { location: Location::OnDevice(table), users: 0, lru_key: None, frees };
        let this = Arc::new(Self {
            state: Mutex::new(state),
            moved: Condvar::new(),
            engine: engine.clone(),
        });
        this.enter_lru(&mut this.state.lock());
        this
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.engine.check_process().is_ok()
            && matches!(self.state.lock().location, Location::OnDevice(_))
    }

    /// Returns the table, which stays on the device until the matching [`Self::release`]. If it has moved,
    /// this uploads it as a call on `engine`.
    pub(crate) fn acquire(&self, engine: &Engine) -> Result<DeviceTable> {
        engine.check_process()?;
        if engine.id != self.engine.id {
            return Err(Error::WrongDevice);
        }
        // One deadline covers both the wait for another call's move and the upload.
        let deadline = engine.call_options.deadline();
        let mut state = self
            .lock_at_rest(&engine.call_options, deadline)
            .inspect_err(|error| engine.note_failure(Direction::Upload, error))?;
        if let Location::OnDevice(table) = &state.location {
            let table = table.clone();
            state.users += 1;
            self.leave_lru(&mut state);
            return Ok(table);
        }

        let when_short = deadline.map_or(WhenShort::Fail, WhenShort::WaitUntil);
        let mut call = Call::new(CallOptions { when_short, ..engine.call_options.clone() });
        let mut moving = Move::begin(self, state, Some(call.id()));
        let Location::OnHost(structure, parts) = &moving.location else {
            unreachable!("a table at rest is on the device or on the host");
        };
        let buffers = engine.upload_buffers(&mut call, parts)?;
        // SAFETY: the buffers are new copies of this table's own.
        let table = unsafe { structure.assemble(&buffers, engine.id) };
        moving.location = Location::OnDevice(table.clone());
        // The table may have been a slice of larger blocks, or partly foreign.
        let frees = freed_by_moving(engine, &table);
        let mut state = self.state.lock();
        state.users += 1;
        state.frees = frees;
        drop(state);
        Ok(table)
    }

    pub(crate) fn release(self: &Arc<Self>) {
        if self.engine.check_process().is_ok() {
            let mut state = self.state.lock();
            state.users -= 1;
            if state.users == 0 {
                self.enter_lru(&mut state);
            }
        }
    }

    /// Waits for any move to end. Past the deadline, it does not wait for a move that lacks memory.
    fn lock_at_rest(
        &self,
        options: &CallOptions,
        deadline: Option<Instant>,
    ) -> Result<MutexGuard<'_, SpillState>> {
        let mut state = self.state.lock();
        while let Location::Moving(upload) = state.location {
            if deadline.is_none_or(|deadline| Instant::now() >= deadline)
                && let Some(shortage) = upload.and_then(|call| self.engine.pools.shortage_of(call))
            {
                return Err(shortage);
            }
            // Neither a cancellation nor the upload's shortage notifies, so the wait has a timeout.
            let timeout = self.engine.tuning.memory_poll;
            drop(state);
            options.check()?;
            while_blocked(|| {
                let is_moving =
                    |state: &mut SpillState| matches!(state.location, Location::Moving(_));
                self.moved.wait_while_for(&mut self.state.lock(), is_moving, timeout);
            });
            state = self.state.lock();
        }
        Ok(state)
    }

    fn enter_lru(self: &Arc<Self>, state: &mut SpillState) {
        if state.frees > 0 {
            let this: Weak<Self> = Arc::downgrade(self);
            state.lru_key = Some(self.engine.pools.device.spillable.insert(this, state.frees));
        }
    }

    fn leave_lru(&self, state: &mut SpillState) {
        if let Some(key) = state.lru_key.take() {
            self.engine.pools.device.spillable.remove(key, state.frees);
        }
    }
}

impl Evict for SpillableTable {
    fn evict(&self, key: u64, needed_by: &Permit) -> Eviction {
        // A table in the LRU can only be moving to the host, and that move waits for nothing but the link.
        let is_listed = |state: &SpillState| state.lru_key == Some(key);
        let mut state = self.state.lock();
        self.moved.wait_while(&mut state, |state| {
            is_listed(state) && matches!(state.location, Location::Moving(_))
        });
        let (true, Location::OnDevice(table)) = (is_listed(&state), &state.location) else {
            return Eviction::Skipped;
        };
        let (frees, (structure, parts)) = (state.frees, TableStructure::of(table));

        // With the id of the call that needs the room, the download has that call's turn for host memory.
        let options = needed_by.options.without_waiting(Role::Internal);
        let mut call = Call::with_id(needed_by.call, options);
        let mut moving = Move::begin(self, state, None);
        let mut writes = parts.iter().filter_map(DeviceBuffer::unfinished_write);
        if let Some(write) = writes.find(|write| !write.is_over()) {
            return Eviction::NotBefore(write);
        }
        let unpinned = DownloadOptions::new().pinned(false);
        let Ok(copies) = self.engine.download_buffers(&mut call, &parts, &unpinned) else {
            return Eviction::Skipped;
        };
        // These two lines free the device's memory.
        drop(parts);
        moving.location = Location::OnHost(structure, copies);
        self.engine.pools.device.spillable.remove_evicted(key, frees);
        self.state.lock().lru_key = None;
        Eviction::Freed(frees)
    }
}

impl Drop for SpillableTable {
    fn drop(&mut self) {
        if self.engine.check_process().is_ok() {
            self.leave_lru(&mut self.state.lock());
        }
    }
}

/// Returns the budget that moving a table frees, or zero if it could never come back. Foreign memory and
/// overlapping slices return as buffers of their own, and so may need more than the budget.
fn freed_by_moving(engine: &Engine, table: &DeviceTable) -> usize {
    let on_return = TableStructure::of(table).1.iter().map(|part| footprint(part.len())).sum();
    if !engine.pools.device.can_ever_hold(on_return) {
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
