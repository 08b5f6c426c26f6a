//! The threads that decode files, which many loads share.
//!
//! glibc gives each thread an arena, and an arena keeps about as much memory as it ever held. With new threads for each load,
//! a service's memory would grow until all the arenas, eight for each core, had seen the largest job.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{hint, io};

use super::interrupt;
use crate::error::{Error, Result};
use crate::tuning::{DECODER_STACK_BYTES, DECODER_STALL_TIME, INTERRUPT_POLL_INTERVAL};

/// A job must not wait in rayon, as `par_iter` does. Its thread would start another queue's job meanwhile, which could hang.
type Job = Box<dyn FnOnce() + Send>;

/// It identifies a queue. Each running job holds a clone, which counts those jobs even through a panic.
type Token = Arc<()>;

/// A free thread serves the queue that has the fewest jobs running, so a small load waits for one job of a large one, and
/// not for all.
pub(crate) struct FairPool {
    size: usize,
    /// New queues use these threads. They are started for the first job, and replaced if they stall.
    current: Mutex<Option<Arc<ThreadSet>>>,
}

struct ThreadSet {
    threads: rayon::ThreadPool,
    schedule: Arc<Mutex<Schedule>>,
}

struct Schedule {
    backlogs: VecDeque<Backlog>,
    /// When a job last started, or arrived while no other was waiting.
    last_progress: Instant,
}

/// The jobs of one queue that have not started. There is at least one.
struct Backlog {
    token: Token,
    jobs: VecDeque<Job>,
}

/// One owner's jobs, which start in order. Dropping it drops those that have not started, and waits for none.
/// A forked child must leak it.
pub(crate) struct JobQueue {
    pool: Arc<FairPool>,
    set: Option<Arc<ThreadSet>>,
    token: Token,
}

/// Starts threads that can run a reader of files.
pub(crate) fn reader_threads(count: usize) -> Result<rayon::ThreadPool> {
    rayon::ThreadPoolBuilder::new()
        .num_threads(count)
        .stack_size(DECODER_STACK_BYTES)
        .thread_name(|_| "pinframe-read".into())
        // Rayon's default aborts the process. The job's owner finds its result missing instead.
        .panic_handler(drop)
        .build()
        .map_err(|error| Error::no_thread(io::Error::other(error)))
}

impl FairPool {
    pub(crate) fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { size, current: Mutex::default() })
    }

    pub(crate) fn queue(self: &Arc<Self>) -> JobQueue {
        JobQueue { pool: self.clone(), set: None, token: Token::default() }
    }

    fn current_set(&self) -> Result<Arc<ThreadSet>> {
        let mut current = lock(&self.current);
        if let Some(set) = &*current {
            return Ok(set.clone());
        }
        let schedule = Schedule { backlogs: VecDeque::new(), last_progress: Instant::now() };
        let set =
            ThreadSet { threads: reader_threads(self.size)?, schedule: Arc::new(schedule.into()) };
        Ok(current.insert(Arc::new(set)).clone())
    }
}

impl JobQueue {
    pub(crate) fn spawn(&mut self, job: Job) -> Result<()> {
        let set = match &mut self.set {
            Some(set) => set,
            none => none.insert(self.pool.current_set()?),
        };
        let schedule = set.schedule.clone();
        lock(&schedule).push(&self.token, job);
        set.threads.spawn(move || {
            let Some((job, _running)) = lock(&schedule).take_next() else { return };
            let _blocks = take_cached_blocks();
            job();
        });
        Ok(())
    }

    /// Waits for a job's result, or gives `None` if the job has panicked. If other queues' jobs are stuck on all the
    /// threads, as when their storage hangs, it leaves those threads to them and moves to new ones.
    pub(crate) fn wait_for<T>(&mut self, result: &Receiver<T>) -> Result<Option<T>> {
        loop {
            interrupt::check()?;
            match result.recv_timeout(INTERRUPT_POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => self.move_if_stalled()?,
                received => return Ok(received.ok()),
            }
        }
    }

    fn move_if_stalled(&mut self) -> Result<()> {
        let Some(set) = &self.set else { return Ok(()) };
        let Some(backlog) = lock(&set.schedule).remove_if_stalled(&self.token) else {
            return Ok(());
        };
        lock(&self.pool.current).take_if(|current| Arc::ptr_eq(current, set));
        self.set = None;
        backlog.jobs.into_iter().try_for_each(|job| self.spawn(job))
    }
}

impl Drop for JobQueue {
    fn drop(&mut self) {
        // A job can own a user's bytes, whose destructor must not run under the lock.
        let _unstarted = self.set.as_ref().map(|set| lock(&set.schedule).remove(&self.token));
    }
}

impl Schedule {
    fn position_of(&self, token: &Token) -> Option<usize> {
        self.backlogs.iter().position(|backlog| Arc::ptr_eq(&backlog.token, token))
    }

    fn push(&mut self, token: &Token, job: Job) {
        if self.backlogs.is_empty() {
            self.last_progress = Instant::now();
        }
        match self.position_of(token) {
            Some(position) => self.backlogs[position].jobs.push_back(job),
            None => self.backlogs.push_back(Backlog { token: token.clone(), jobs: [job].into() }),
        }
    }

    fn remove(&mut self, token: &Token) -> Option<Backlog> {
        self.backlogs.remove(self.position_of(token)?)
    }

    fn remove_if_stalled(&mut self, token: &Token) -> Option<Backlog> {
        // The queue and its backlog each hold the token too.
        let has_no_thread = Arc::strong_count(token) <= 2;
        let is_stalled = self.last_progress.elapsed() >= DECODER_STALL_TIME;
        if has_no_thread && is_stalled { self.remove(token) } else { None }
    }

    /// Queues with as many jobs running take turns.
    fn take_next(&mut self) -> Option<(Job, Token)> {
        let running = |&position: &usize| Arc::strong_count(&self.backlogs[position].token);
        let least_served = (0..self.backlogs.len()).min_by_key(running)?;
        let mut backlog = self.backlogs.remove(least_served)?;
        let next = (backlog.jobs.pop_front()?, backlog.token.clone());
        if !backlog.jobs.is_empty() {
            self.backlogs.push_back(backlog);
        }
        self.last_progress = Instant::now();
        Some(next)
    }
}

/// The locks are the standard library's, since a forked child may read files, and `parking_lot` does not survive a fork.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes the smallest blocks that glibc has cached for this thread. They include freed jobs, which lie in their senders'
/// arenas. A decoder's vector that began in such a block would grow there, and so fill the arenas of all other threads too.
fn take_cached_blocks() -> impl Sized {
    const CACHED_OF_A_SIZE: usize = 16;
    hint::black_box([(); CACHED_OF_A_SIZE].map(|()| (Box::new([0_u8; 16]), Box::new([0_u8; 32]))))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    /// Holds one thread with a job of this queue, until the result is dropped.
    fn occupy(queue: &mut JobQueue) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        let (start, started) = mpsc::channel();
        queue.spawn(Box::new(move || _ = start.send(()).map(|()| released.recv()))).unwrap();
        started.recv_timeout(PATIENCE).unwrap();
        release
    }

    /// Queues one job for each name, which sends that name.
    fn spawn_named(queue: &mut JobQueue, names: &str, ran: &mpsc::Sender<char>) {
        for name in names.chars() {
            let ran = ran.clone();
            queue.spawn(Box::new(move || ran.send(name).unwrap())).unwrap();
        }
    }

    fn first(order: &mpsc::Receiver<char>, count: usize) -> String {
        (0..count).map(|_| order.recv_timeout(PATIENCE).unwrap()).collect()
    }

    #[test]
    fn queues_take_turns_and_each_keeps_its_order() {
        let pool = FairPool::new(1);
        let (mut one, mut other, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        let thread = occupy(&mut one);
        spawn_named(&mut one, "abcd", &ran);
        spawn_named(&mut other, "12", &ran);
        drop(thread);
        assert_eq!(first(&order, 6), "a1b2cd");
    }

    #[test]
    fn a_queue_that_holds_a_thread_waits_for_one_that_holds_none() {
        let pool = FairPool::new(2);
        let (mut large, mut small, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        let (_held, freed) = (occupy(&mut large), occupy(&mut large));
        spawn_named(&mut large, "ab", &ran);
        spawn_named(&mut small, "123", &ran);
        drop(freed);
        assert_eq!(first(&order, 5), "123ab");
    }

    #[test]
    fn a_dropped_queue_lets_go_of_its_jobs_at_once() {
        let pool = FairPool::new(1);
        let (mut dropped, mut kept, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        let thread = occupy(&mut dropped);
        let input = Arc::new(());
        let held = input.clone();
        dropped.spawn(Box::new(move || drop(held))).unwrap();
        spawn_named(&mut dropped, "ab", &ran);
        spawn_named(&mut kept, "12", &ran);
        drop(dropped);
        assert_eq!(Arc::strong_count(&input), 1);
        drop(thread);
        assert_eq!(first(&order, 2), "12");
    }

    #[test]
    fn a_job_that_panics_costs_its_queue_no_turn() {
        let pool = FairPool::new(1);
        let (mut one, mut other, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        one.spawn(Box::new(|| panic!("a reader's fault"))).unwrap();
        let thread = occupy(&mut one);
        spawn_named(&mut one, "ab", &ran);
        spawn_named(&mut other, "12", &ran);
        drop(thread);
        assert_eq!(first(&order, 4), "a1b2");
    }

    #[test]
    fn queues_leave_a_thread_that_is_stuck_in_anothers_job_and_share_its_successor() {
        let pool = FairPool::new(1);
        let (mut stuck, mut one, mut other) = (pool.queue(), pool.queue(), pool.queue());
        let (ran, order) = mpsc::channel();
        let _thread = occupy(&mut stuck);
        spawn_named(&mut one, "123", &ran);
        spawn_named(&mut other, "ab", &ran);
        let give_up = Instant::now() + PATIENCE;
        let results = |queue: &mut JobQueue, count| -> String {
            let wait = || (0..count).map(|_| queue.wait_for(&order).unwrap().unwrap()).collect();
            interrupt::interruptible(move || Instant::now() > give_up, wait)
        };
        assert_eq!(results(&mut one, 3), "123");
        assert_eq!(results(&mut other, 2), "ab");
        assert!(Arc::ptr_eq(&one.set.clone().unwrap(), &other.set.clone().unwrap()));
    }

    #[test]
    fn only_a_queue_without_a_thread_moves_and_only_after_a_stall() {
        let (slow, waiting) = (Token::default(), Token::default());
        let mut schedule = Schedule { backlogs: VecDeque::new(), last_progress: Instant::now() };
        for token in [&slow, &slow, &waiting] {
            schedule.push(token, Box::new(|| ()));
        }
        let _running = schedule.take_next();
        schedule.last_progress = Instant::now() + PATIENCE;
        assert!(schedule.remove_if_stalled(&waiting).is_none());
        schedule.last_progress = Instant::now() - DECODER_STALL_TIME;
        assert!(schedule.remove_if_stalled(&slow).is_none());
        assert!(schedule.remove_if_stalled(&waiting).is_some());
    }
}
