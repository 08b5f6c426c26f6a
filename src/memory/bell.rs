//! How a dropped block or the end of a transfer wakes the janitor.

use std::mem;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(super) struct Bell {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    rung: bool,
    closed: bool,
}

impl Bell {
    pub(super) fn ring(&self) {
        let mut state = self.state.lock();
        if !state.rung {
            state.rung = true;
            self.changed.notify_one();
        }
    }

    /// Says that the device is gone.
    pub(super) fn close(&self) {
        *self.state.lock() = State { rung: true, closed: true };
        self.changed.notify_one();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    /// Sleeps until a ring or the deadline. After a ring it lingers, so that a run of drops costs
    /// one wake-up. True if it rang.
    pub(super) fn wait(&self, deadline: Option<Instant>, linger: Duration) -> bool {
        let mut state = self.state.lock();
        let silent = |state: &mut State| !state.rung;
        match deadline {
            Some(deadline) => _ = self.changed.wait_while_until(&mut state, silent, deadline),
            None => self.changed.wait_while(&mut state, silent),
        }
        if state.rung {
            self.changed.wait_while_for(&mut state, |state| !state.closed, linger);
        }
        mem::take(&mut state.rung)
    }
}
