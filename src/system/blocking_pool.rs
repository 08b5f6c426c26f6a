//! The pool of background threads that make blocking calls on behalf of futures. Threads start as they
//! are needed, and end when they have been idle for a while.
//!
//! While any thread is busy one more is kept spare, and it starts the next. Starting a thread can stall
//! behind pinning, so a caller has to start one only for the first call after a pause.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{run_users_code, spawn_thread};
use crate::error::Result;
use crate::tuning::{
    BLOCKING_POOL_IDLE_TIME, BLOCKING_POOL_MAX_BLOCKED, BLOCKING_POOL_MAX_WORKING,
    BLOCKING_POOL_SPARE_FOR_ENDS,
};

thread_local! {
    /// The pool that this thread belongs to, if any.
    static CURRENT_POOL: OnceCell<Arc<PoolInner>> = const { OnceCell::new() };
}

/// Work for the pool. If no thread could be started for it, it is called with that error.
type BlockingTask = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Default)]
pub(crate) struct BlockingPool(Arc<PoolInner>);

#[derive(Default)]
struct PoolInner {
    state: Mutex<PoolQueues>,
    work: Condvar,
}

#[derive(Default)]
struct PoolQueues {
    /// The calls that have not started.
    starts: VecDeque<BlockingTask>,
    /// The last steps of calls, which go first.
    ends: VecDeque<BlockingTask>,
    threads: usize,
    /// The number of threads that have a task.
    busy: usize,
    /// The number of busy threads that are inside [`while_blocked`].
    blocked: usize,
    is_closed: bool,
}

impl PoolQueues {
    fn max_busy(&self) -> usize {
        BLOCKING_POOL_MAX_WORKING + self.blocked.min(BLOCKING_POOL_MAX_BLOCKED)
    }

    fn next(&mut self) -> Option<BlockingTask> {
        let has_room = self.busy < self.max_busy();
        self.ends.pop_front().or_else(|| self.starts.pop_front_if(|_| has_room))
    }
}

/// Runs a wait that may be long. A pool's thread does not count against the pool's limit meanwhile,
/// because the call that it waits for could be one that is still queued.
pub(crate) fn while_blocked<T>(wait: impl FnOnce() -> T) -> T {
    let Ok(Some(shared)) = CURRENT_POOL.try_with(|served| served.get().cloned()) else {
        return wait();
    };
    shared.update(|state| state.blocked += 1);
    let outcome = wait();
    shared.state.lock().blocked -= 1;
    outcome
}

impl BlockingPool {
    pub(crate) fn start(&self, call: BlockingTask) {
        self.0.update(|state| state.starts.push_back(call));
    }

    /// Runs the last step of a call, ahead of all that have not started.
    pub(crate) fn end(&self, call: BlockingTask) {
        self.0.update(|state| state.ends.push_back(call));
    }
}

impl PoolInner {
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut PoolQueues)) {
        let mut state = self.state.lock();
        change(&mut state);
        if !state.starts.is_empty() || !state.ends.is_empty() {
            self.work.notify_one();
            self.keep_a_spare(&mut state);
        }
    }

    fn keep_a_spare(self: &Arc<Self>, state: &mut MutexGuard<'_, PoolQueues>) {
        if state.threads > state.busy
            || state.threads >= state.max_busy() + BLOCKING_POOL_SPARE_FOR_ENDS
        {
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
        // If every thread is blocked, each may be waiting for these very tasks, so they fail instead.
        if state.threads <= state.blocked {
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
        CURRENT_POOL.with(|served| _ = served.set(self.clone()));
        let mut state = self.state.lock();
        let mut has_idled = false;
        loop {
            let is_last_spare = state.busy > 0 && state.threads == state.busy + 1;
            if let Some(call) = state.next() {
                state.busy += 1;
                self.keep_a_spare(&mut state);
                // A task that panics drops its ticket, which reports the failure to the future.
                let run = AssertUnwindSafe(|| call(Ok(())));
                MutexGuard::unlocked(&mut state, || drop(catch_unwind(run)));
                state.busy -= 1;
                has_idled = false;
            } else if state.is_closed || has_idled && !is_last_spare {
                state.threads -= 1;
                return;
            } else {
                has_idled = self.work.wait_for(&mut state, BLOCKING_POOL_IDLE_TIME).timed_out();
            }
        }
    }
}

impl Drop for BlockingPool {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.work.notify_all();
    }
}
