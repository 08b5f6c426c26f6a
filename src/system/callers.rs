//! The threads that make blocking calls on behalf of futures: started as needed, and gone when idle.

use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::spawn_thread;
use crate::error::Result;

const MOST_WORKING: usize = 256;

/// Threads beyond that for the ends of calls, which release what the others may be waiting for.
const SPARE_FOR_ENDS: usize = 16;

/// Threads that only wait make room for others, up to this many.
const MOST_ASIDE: usize = 4096;

const IDLE_LIFE: Duration = Duration::from_secs(5);

/// It gets the reason where no thread could be had.
type Call = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Default)]
pub(crate) struct Callers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    starts: VecDeque<Call>,
    ends: VecDeque<Call>,
    threads: usize,
    /// Threads that have a call.
    busy: usize,
    aside: usize,
    is_closed: bool,
}

impl State {
    fn room(&self) -> usize {
        (MOST_WORKING + self.aside.min(MOST_ASIDE)).saturating_sub(self.busy)
    }

    fn next(&mut self) -> Option<Call> {
        self.ends.pop_front().or_else(|| (self.room() > 0).then(|| self.starts.pop_front())?)
    }

    fn wants_thread(&self) -> bool {
        let runnable = self.starts.len().min(self.room()) + self.ends.len();
        let most = MOST_WORKING + self.aside.min(MOST_ASIDE) + SPARE_FOR_ENDS;
        runnable > self.threads - self.busy && self.threads < most
    }
}

/// While this lives, one thread does not count as working.
pub(crate) struct Aside<'a>(&'a Callers);

impl Callers {
    pub(crate) fn start(&self, call: Call) {
        self.update(|state| state.starts.push_back(call));
    }

    /// Runs the last step of a call, ahead of all that have not started.
    pub(crate) fn end(&self, call: Call) {
        self.update(|state| state.ends.push_back(call));
    }

    pub(crate) fn step_aside(&self) -> Aside<'_> {
        self.update(|state| state.aside += 1);
        Aside(self)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.state.lock();
        change(&mut state);
        let wants_thread = state.wants_thread();
        state.threads += usize::from(wants_thread);
        drop(state);
        self.0.work.notify_one();

        let shared = self.0.clone();
        if wants_thread && let Err(error) = spawn_thread("pinframe-call", move || shared.serve()) {
            let mut state = self.0.state.lock();
            state.threads -= 1;
            if state.threads == 0 {
                let stranded = [mem::take(&mut state.ends), mem::take(&mut state.starts)];
                drop(state);
                stranded.into_iter().flatten().for_each(|call| call(Err(error.clone())));
            }
        }
    }
}

impl Shared {
    fn serve(&self) {
        let (mut state, mut has_idled) = (self.state.lock(), false);
        loop {
            if let Some(call) = state.next() {
                state.busy += 1;
                // A call's ticket reports its panic.
                MutexGuard::unlocked(&mut state, || {
                    drop(catch_unwind(AssertUnwindSafe(|| call(Ok(())))))
                });
                (state.busy, has_idled) = (state.busy - 1, false);
            } else if has_idled || state.is_closed {
                state.threads -= 1;
                return;
            } else {
                has_idled = self.work.wait_for(&mut state, IDLE_LIFE).timed_out();
            }
        }
    }
}

impl Drop for Aside<'_> {
    fn drop(&mut self) {
        self.0.0.state.lock().aside -= 1;
    }
}

impl Drop for Callers {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.work.notify_all();
    }
}
