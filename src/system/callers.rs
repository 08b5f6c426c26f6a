//! The threads that make blocking calls on behalf of futures: started as needed, and gone when idle.
//!
//! One is kept spare while any is busy, and it starts the next. Starting a thread can stall behind
//! pinning, so only the first after a pause is left to whoever brings the call.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{run_users_code, spawn_thread};
use crate::error::Result;

const MOST_WORKING: usize = 256;

/// Threads beyond that for the ends of calls, which release what the others may be waiting for.
const SPARE_FOR_ENDS: usize = 16;

/// Threads that only wait make room for others, up to this many.
const MOST_ASIDE: usize = 4096;

const IDLE_LIFE: Duration = Duration::from_secs(5);

thread_local! {
    static SERVED: OnceCell<Arc<Shared>> = const { OnceCell::new() };
}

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
    fn most_busy(&self) -> usize {
        MOST_WORKING + self.aside.min(MOST_ASIDE)
    }

    fn next(&mut self) -> Option<Call> {
        let has_room = self.busy < self.most_busy();
        self.ends.pop_front().or_else(|| self.starts.pop_front_if(|_| has_room))
    }
}

/// Runs a wait for something other than the device's own prompt work. If this is one of the threads,
/// another call may run meanwhile: it could be the one that is waited for.
pub(crate) fn stepping_aside<T>(wait: impl FnOnce() -> T) -> T {
    let Ok(Some(shared)) = SERVED.try_with(|served| served.get().cloned()) else { return wait() };
    shared.update(|state| state.aside += 1);
    let outcome = wait();
    shared.state.lock().aside -= 1;
    outcome
}

impl Callers {
    pub(crate) fn start(&self, call: Call) {
        self.0.update(|state| state.starts.push_back(call));
    }

    /// Runs the last step of a call, ahead of all that have not started.
    pub(crate) fn end(&self, call: Call) {
        self.0.update(|state| state.ends.push_back(call));
    }
}

impl Shared {
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        if !state.starts.is_empty() || !state.ends.is_empty() {
            self.work.notify_one();
            self.keep_a_spare(&mut state);
        }
    }

    fn keep_a_spare(self: &Arc<Self>, state: &mut MutexGuard<'_, State>) {
        if state.threads > state.busy || state.threads >= state.most_busy() + SPARE_FOR_ENDS {
            return;
        }
        state.threads += 1;
        let shared = self.clone();
        let Err(error) =
            MutexGuard::unlocked(state, || spawn_thread("pinframe-call", move || shared.serve()))
        else {
            return;
        };
        state.threads -= 1;
        // Those that only wait may be waiting for these very calls.
        if state.threads <= state.aside {
            let stranded = [mem::take(&mut state.ends), mem::take(&mut state.starts)];
            let fail = move || {
                for call in stranded.into_iter().flatten() {
                    call(Err(error.clone()));
                }
            };
            MutexGuard::unlocked(state, || run_users_code(fail));
        }
    }

    fn serve(self: Arc<Self>) {
        SERVED.with(|served| _ = served.set(self.clone()));
        let (mut state, mut has_idled) = (self.state.lock(), false);
        loop {
            let is_last_spare = state.busy > 0 && state.threads == state.busy + 1;
            if let Some(call) = state.next() {
                state.busy += 1;
                self.keep_a_spare(&mut state);
                // A call's ticket reports its panic.
                let run = AssertUnwindSafe(|| call(Ok(())));
                MutexGuard::unlocked(&mut state, || drop(catch_unwind(run)));
                (state.busy, has_idled) = (state.busy - 1, false);
            } else if state.is_closed || has_idled && !is_last_spare {
                state.threads -= 1;
                return;
            } else {
                has_idled = self.work.wait_for(&mut state, IDLE_LIFE).timed_out();
            }
        }
    }
}

impl Drop for Callers {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.work.notify_all();
    }
}
