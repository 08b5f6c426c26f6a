//! A team: a caller and some workers that take numbered tasks from one counter.
//!
//! Handing a task to a worker costs a wake-up, which takes longer than a short task. A team's workers are
//! woken once, and then take tasks as they come. The caller takes tasks too, and never waits for a worker to
//! arrive. So the work gets done however busy the workers are.

use std::hint;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::RwLock;

use super::Workers;
use crate::error::{Error, Result};
use crate::tuning::{TEAM_FIRST_WAKES, TEAM_PATIENCE};

/// A function that runs the task with a given number.
type Tasks = Arc<dyn Fn(usize) + Send + Sync>;

/// Dropping a team [stops](Team::stop) it.
pub(crate) struct Team<'a> {
    workers: &'a Workers,
    state: Arc<TeamState>,
}

#[derive(Default)]
struct TeamState {
    /// A thread holds the read lock while it runs tasks. So a worker that comes late keeps nothing of the
    /// caller's alive.
    tasks: RwLock<Option<Tasks>>,
    next: AtomicUsize,
    /// The tasks below this number may run.
    released: AtomicUsize,
    /// The workers that are called and have not left.
    recruited: AtomicUsize,
    /// Those of them that have arrived.
    present: AtomicUsize,
    /// The pool's count of handovers, and its value after this team's last one.
    handovers: Arc<AtomicUsize>,
    own_handover: AtomicUsize,
    has_panicked: AtomicBool,
    is_over: AtomicBool,
}

impl<'a> Team<'a> {
    pub(crate) fn new(workers: &'a Workers) -> Self {
        let state = TeamState { handovers: workers.handovers.clone(), ..TeamState::default() };
        Self { workers, state: Arc::new(state) }
    }

    /// Wakes workers until the team has `size` of them, or as many as have a core beside the caller. That
    /// may come before the tasks, but a worker that finds none leaves after a while, or at once for other work.
    pub(crate) fn recruit(&self, size: usize) {
        let missing = size.min(self.workers.beside_caller()).saturating_sub(self.recruited());
        if missing == 0 {
            return;
        }
        self.state.recruited.fetch_add(missing, Ordering::Relaxed);
        let earlier = self.state.handovers.fetch_add(1, Ordering::Relaxed);
        self.state.own_handover.store(earlier + 1, Ordering::Relaxed);
        // Each wake-up takes its waker some microseconds, so the first workers wake the others.
        let first = missing.min(TEAM_FIRST_WAKES);
        for index in 0..first {
            let state = self.state.clone();
            self.workers.pool.spawn(move || {
                for _ in (first + index..missing).step_by(first) {
                    let state = state.clone();
                    rayon::spawn(move || state.serve());
                }
                state.serve();
            });
        }
    }

    /// Returns the number of workers that are called and have not left.
    pub(crate) fn recruited(&self) -> usize {
        self.state.recruited.load(Ordering::Relaxed)
    }

    /// Returns the number of workers that are taking tasks now.
    pub(crate) fn present(&self) -> usize {
        self.state.present.load(Ordering::Relaxed)
    }

    /// Gives the team its tasks, of which none runs until it is released.
    pub(crate) fn assign(&self, tasks: impl Fn(usize) + Send + Sync + 'static) {
        *self.state.tasks.write() = Some(Arc::new(tasks));
    }

    /// Lets the tasks below `end` run. They see all that this thread has written so far.
    pub(crate) fn release(&self, end: usize) {
        self.state.released.store(end, Ordering::Release);
    }

    /// Returns the number of tasks that are released and not yet started.
    pub(crate) fn backlog(&self) -> usize {
        let next = self.state.next.load(Ordering::Relaxed);
        self.state.released.load(Ordering::Relaxed) - next
    }

    /// Runs a released task on this thread, and returns whether there was one.
    pub(crate) fn run_one(&self) -> bool {
        self.state.run_tasks(1)
    }

    /// Starts no further task, waits for those that are running, and drops their function.
    pub(crate) fn stop(&self) {
        self.state.is_over.store(true, Ordering::Relaxed);
        let tasks = self.state.tasks.write().take();
        // This may run a user's destructor, so the lock is free by now.
        drop(tasks);
    }

    /// Fails if a task has panicked.
    pub(crate) fn check(&self) -> Result<()> {
        if self.state.has_panicked.load(Ordering::Relaxed) {
            return Err(Error::Internal { reason: "a worker's task panicked" });
        }
        Ok(())
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl TeamState {
    fn serve(&self) {
        self.present.fetch_add(1, Ordering::Relaxed);
        let mut idle_since = None;
        while !self.is_over.load(Ordering::Relaxed) {
            if self.run_tasks(usize::MAX) {
                idle_since = None;
            } else if self.pool_has_other_work()
                || idle_since.get_or_insert_with(Instant::now).elapsed() > TEAM_PATIENCE
            {
                break;
            } else {
                hint::spin_loop();
            }
        }
        self.present.fetch_sub(1, Ordering::Relaxed);
        self.recruited.fetch_sub(1, Ordering::Relaxed);
    }

    fn pool_has_other_work(&self) -> bool {
        self.handovers.load(Ordering::Relaxed) != self.own_handover.load(Ordering::Relaxed)
    }

    /// Runs up to `most` tasks for as long as there are any, and returns whether there were.
    fn run_tasks(&self, most: usize) -> bool {
        if self.next.load(Ordering::Relaxed) >= self.released.load(Ordering::Relaxed) {
            return false;
        }
        let guard = self.tasks.read();
        let Some(tasks) = &*guard else { return false };
        let mut count = 0;
        while count < most
            && let Some(index) = self.claim()
        {
            if catch_unwind(AssertUnwindSafe(|| tasks(index))).is_err() {
                self.has_panicked.store(true, Ordering::Relaxed);
            }
            count += 1;
        }
        count > 0
    }

    /// Takes the next task's number, if that is released.
    fn claim(&self) -> Option<usize> {
        if self.is_over.load(Ordering::Relaxed) {
            return None;
        }
        let released = self.released.load(Ordering::Acquire);
        let advance = |next: usize| (next < released).then_some(next + 1);
        self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance).ok()
    }
}

impl Workers {
    /// Returns `task(0)` to `task(count - 1)`, which the caller computes with any workers that are free. It
    /// drops `task` before it returns, and fails if that has panicked.
    pub(crate) fn map<R: Send + Sync + 'static>(
        &self,
        count: usize,
        task: impl Fn(usize) -> R + Send + Sync + 'static,
    ) -> Result<Vec<R>> {
        let results: Arc<Vec<OnceLock<R>>> =
            Arc::new((0..count).map(|_| OnceLock::new()).collect());
        let team = Team::new(self);
        let shared = results.clone();
        team.assign(move |index| _ = shared[index].set(task(index)));
        team.release(count);
        team.recruit(count.saturating_sub(1));
        while team.run_one() {}
        drop(team);
        let results = Arc::into_inner(results).expect("the team has dropped its tasks");
        let all = results.into_iter().map(OnceLock::into_inner).collect::<Option<_>>();
        all.ok_or(Error::Internal { reason: "a worker's task panicked" })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_map_gives_every_result_in_order_and_drops_its_function() {
        let workers = Workers::new(4).unwrap();
        for count in [0, 1, 2, 1000] {
            let held = Arc::new(3);
            let factor = held.clone();
            let results = workers.map(count, move |index| index * *factor).unwrap();
            assert!(results.into_iter().eq((0..count).map(|index| index * 3)));
            assert_eq!(Arc::strong_count(&held), 1);
        }
    }

    #[test]
    fn the_caller_does_all_the_work_while_the_workers_are_busy() {
        let workers = Workers::new(1).unwrap();
        let (unblock, blocked) = mpsc::channel::<()>();
        workers.spawn(move || _ = blocked.recv());
        assert_eq!(workers.map(3, |index| index).unwrap(), [0, 1, 2]);
        drop(unblock);
    }

    #[test]
    fn a_panic_fails_the_map() {
        let outcome = Workers::new(2).unwrap().map(50, |index| assert_ne!(index, 17));
        assert!(matches!(outcome, Err(Error::Internal { .. })));
    }

    #[test]
    fn no_task_runs_before_it_is_released() {
        let workers = Workers::new(2).unwrap();
        let ran = Arc::new(AtomicUsize::new(0));
        let team = Team::new(&workers);
        team.recruit(2);
        let seen = ran.clone();
        team.assign(move |index| _ = seen.fetch_or(1 << index, Ordering::Relaxed));
        assert!(!team.run_one());
        team.release(3);
        while team.run_one() {}
        drop(team);
        assert_eq!(ran.load(Ordering::Relaxed), 0b111);
    }
}
