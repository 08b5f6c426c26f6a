//! The threads that decode files, which many loads share.
//!
//! glibc gives each thread an arena, and an arena keeps about as much memory as it ever held. With new threads for each load,
//! a service's memory would grow until all the arenas, eight for each core, had seen the largest job.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result};
use crate::tuning::DECODER_STACK_BYTES;

type Job = Box<dyn FnOnce() + Send>;

/// A free thread serves the queue that has the fewest jobs running, so a small load does not wait behind a large one.
pub(crate) struct FairPool {
    threads: usize,
    /// The threads are started for the first job.
    pool: Mutex<Option<rayon::ThreadPool>>,
    backlogs: Arc<Mutex<VecDeque<Backlog>>>,
}

/// One owner's jobs, which start in order. Dropping it drops those that have not started, and waits for none.
pub(crate) struct JobQueue {
    pool: Arc<FairPool>,
    /// This identifies the queue. Each running job holds a clone, which counts them even through a panic.
    token: Arc<()>,
}

/// The jobs of one queue that have not started. There is at least one.
struct Backlog {
    token: Arc<()>,
    jobs: VecDeque<Job>,
}

impl FairPool {
    pub(crate) fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self { threads, pool: Mutex::default(), backlogs: Arc::default() })
    }

    pub(crate) fn queue(self: &Arc<Self>) -> JobQueue {
        JobQueue { pool: self.clone(), token: Arc::default() }
    }

    fn start_threads(&self) -> Result<rayon::ThreadPool> {
        rayon::ThreadPoolBuilder::new()
            .num_threads(self.threads)
            .stack_size(DECODER_STACK_BYTES)
            .thread_name(|_| "pinframe-read".into())
            // Rayon's default aborts the process. The job's owner finds its result missing instead.
            .panic_handler(drop)
            .build()
            .map_err(|error| Error::no_thread(io::Error::other(error)))
    }
}

impl JobQueue {
    pub(crate) fn spawn(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut pool = lock(&self.pool.pool);
        let pool = match &mut *pool {
            Some(pool) => pool,
            none => none.insert(self.pool.start_threads()?),
        };
        let backlogs = self.pool.backlogs.clone();
        {
            let mut backlogs = lock(&backlogs);
            let position = self.position_in(&backlogs).unwrap_or_else(|| {
                backlogs.push_back(Backlog { token: self.token.clone(), jobs: VecDeque::new() });
                backlogs.len() - 1
            });
            backlogs[position].jobs.push_back(Box::new(job));
        }
        pool.spawn(move || {
            if let Some((_running, job)) = take_next(&backlogs) {
                job();
            }
        });
        Ok(())
    }

    fn position_in(&self, backlogs: &VecDeque<Backlog>) -> Option<usize> {
        backlogs.iter().position(|backlog| Arc::ptr_eq(&backlog.token, &self.token))
    }
}

/// The locks are the standard library's, since a forked child may open files, and `parking_lot` does not survive a fork.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Queues with as many jobs running take turns.
fn take_next(backlogs: &Mutex<VecDeque<Backlog>>) -> Option<(Arc<()>, Job)> {
    let mut backlogs = lock(backlogs);
    let least_served =
        (0..backlogs.len()).min_by_key(|&at| Arc::strong_count(&backlogs[at].token))?;
    let mut backlog = backlogs.remove(least_served)?;
    let next = (backlog.token.clone(), backlog.jobs.pop_front()?);
    if !backlog.jobs.is_empty() {
        backlogs.push_back(backlog);
    }
    Some(next)
}

impl Drop for JobQueue {
    fn drop(&mut self) {
        let mut backlogs = lock(&self.pool.backlogs);
        let unstarted = self.position_in(&backlogs).and_then(|position| backlogs.remove(position));
        // A job can own a user's bytes, whose destructor must not run under the lock.
        drop(backlogs);
        drop(unstarted);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    /// Holds one thread with a job of this queue, until the result is dropped.
    fn occupy(queue: &JobQueue) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        let (start, started) = mpsc::channel();
        queue.spawn(move || _ = start.send(()).map(|()| released.recv())).unwrap();
        started.recv_timeout(PATIENCE).unwrap();
        release
    }

    /// Queues one job for each name, which sends that name.
    fn spawn_named(queue: &JobQueue, names: &str, ran: &mpsc::Sender<char>) {
        for name in names.chars() {
            let ran = ran.clone();
            queue.spawn(move || ran.send(name).unwrap()).unwrap();
        }
    }

    fn first(order: &mpsc::Receiver<char>, count: usize) -> String {
        (0..count).map(|_| order.recv_timeout(PATIENCE).unwrap()).collect()
    }

    #[test]
    fn queues_take_turns_and_each_keeps_its_order() {
        let pool = FairPool::new(1);
        let (one, other, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        let thread = occupy(&one);
        spawn_named(&one, "abcd", &ran);
        spawn_named(&other, "12", &ran);
        drop(thread);
        assert_eq!(first(&order, 6), "a1b2cd");
    }

    #[test]
    fn a_queue_that_holds_a_thread_waits_for_one_that_holds_none() {
        let pool = FairPool::new(2);
        let (large, small, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        let (_held, freed) = (occupy(&large), occupy(&large));
        spawn_named(&large, "ab", &ran);
        spawn_named(&small, "123", &ran);
        drop(freed);
        assert_eq!(first(&order, 5), "123ab");
    }

    #[test]
    fn a_dropped_queue_lets_go_of_its_jobs_at_once() {
        let pool = FairPool::new(1);
        let (dropped, kept, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        let thread = occupy(&dropped);
        let input = Arc::new(());
        let held = input.clone();
        dropped.spawn(move || drop(held)).unwrap();
        spawn_named(&dropped, "ab", &ran);
        spawn_named(&kept, "12", &ran);
        drop(dropped);
        assert_eq!(Arc::strong_count(&input), 1);
        drop(thread);
        assert_eq!(first(&order, 2), "12");
    }

    #[test]
    fn a_job_that_panics_costs_its_queue_no_turn() {
        let pool = FairPool::new(1);
        let (one, other, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        one.spawn(|| panic!("a reader's fault")).unwrap();
        let thread = occupy(&one);
        spawn_named(&one, "ab", &ran);
        spawn_named(&other, "12", &ran);
        drop(thread);
        assert_eq!(first(&order, 4), "a1b2");
    }
}
