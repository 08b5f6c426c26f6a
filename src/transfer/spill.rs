//! The handle of a table that moves to the host when the device runs short, and its way back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::Engine;
use super::shelf::{Place, Slot, State};
use crate::column::DeviceTable;
use crate::completion::{CallOptions, WhenShort};
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::system::sync::thread;

/// The longest pause of a call that waits for another to move a table.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

/// The table's lock is held while it moves.
pub(crate) struct Shelved {
    slot: Arc<Slot>,
    engine: Engine,
}

impl Shelved {
    /// The table must be this engine's.
    pub(crate) fn new(engine: &Engine, table: DeviceTable) -> Self {
        let frees = engine.freed_by_moving(&table);
        let state = Mutex::new(State { place: Place::Device(table), frees, users: 0, turn: None });
        let slot = Arc::new(Slot { state, fetcher: Mutex::default() });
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
        let deadline = engine.call_options.deadline();
        let mut state = self
            .lock_by(deadline, engine)
            .inspect_err(|error| engine.note_failure(Direction::Upload, error))?;
        let table = match &state.place {
            Place::Device(table) => table.clone(),
            Place::Host(structure, parts) => {
                let when_short = deadline.map_or(WhenShort::Fail, WhenShort::WaitUntil);
                let engine = engine
                    .with_call_options(CallOptions { when_short, ..engine.call_options.clone() });
                *self.slot.fetcher.lock() = Some(thread::current().id());
                let buffers = engine.upload_bytes(parts);
                *self.slot.fetcher.lock() = None;
                // SAFETY: they are the parcel's own parts, in new buffers.
                let table = unsafe { structure.assemble(&buffers?, engine.id) };
                // It may have been a slice of larger blocks, or partly foreign.
                state.frees = engine.freed_by_moving(&table);
                table
            }
        };
        engine.unshelve(&mut state);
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
            engine.call_options.sleep((started.elapsed() / 8).min(LOOK_AGAIN))?;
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
            self.engine.unshelve(&mut self.slot.state.lock());
        }
    }
}
