//! The threads that decode files, which many loads share.
//!
//! glibc gives each thread an arena, and an arena keeps about as much memory as it ever held. With new threads for each load,
//! a service's memory would grow until all the arenas, eight for each core, had seen the largest job.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{hint, io};

use super::{LeakedByChild, interrupt};
use crate::error::{Error, Result};
use crate::tuning::{DECODER_STACK_BYTES, DECODER_STALL_TIME, INTERRUPT_POLL_INTERVAL};

type Job = Box<dyn FnOnce() + Send>;

/// Each running job holds a clone, which counts the jobs even through a panic.
type Token = Arc<()>;

/// A free thread serves the queue that has the fewest jobs running, so a small load waits for one job of a large one, and
/// not for all.
pub(crate) struct FairPool {
    size: usize,
    /// The threads are started for the first job.
    threads: Mutex<Option<rayon::ThreadPool>>,
    schedule: Arc<Mutex<Schedule>>,
}

struct Schedule {
    backlogs: VecDeque<Backlog>,
    token: Token,
    last_start: Instant,
}

/// The jobs of one queue that have not started. There is at least one.
struct Backlog {
    token: Token,
    jobs: VecDeque<Job>,
}

/// One owner's jobs, which start in order. Dropping it drops those that have not started, and waits for none.
pub(crate) struct JobQueue {
    pool: LeakedByChild<Arc<FairPool>>,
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
        let schedule = Schedule {
            backlogs: VecDeque::new(),
            token: Token::default(),
            last_start: Instant::now(),
        };
        Arc::new(Self { size, threads: Mutex::default(), schedule: Arc::new(schedule.into()) })
    }

    pub(crate) fn queue(self: &Arc<Self>) -> JobQueue {
        JobQueue { pool: LeakedByChild::new(self.clone()), token: Token::default() }
    }
}

impl JobQueue {
    pub(crate) fn spawn(&self, job: Job) -> Result<()> {
        self.pool.birth.check()?;
        let mut threads = lock(&self.pool.threads);
        let threads = match &mut *threads {
            Some(threads) => threads,
            none => none.insert(reader_threads(self.pool.size)?),
        };
        let schedule = self.pool.schedule.clone();
        lock(&schedule).push(&self.token, job);
        threads.spawn(move || {
            let Some((job, _tokens)) = lock(&schedule).take_next() else { return };
            let _blocks = take_cached_blocks();
            job();
        });
        Ok(())
    }

    /// Waits for a job's result, or gives `None` if the job has panicked. If other queues' jobs are stuck on all the
    /// threads, as when their storage hangs, this queue moves to threads of its own.
    pub(crate) fn wait_for<T>(&mut self, result: &Receiver<T>) -> Result<Option<T>> {
        self.pool.birth.check()?;
        loop {
            interrupt::check()?;
            match result.recv_timeout(INTERRUPT_POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => self.leave_if_stalled()?,
                received => return Ok(received.ok()),
            }
        }
    }

    fn leave_if_stalled(&mut self) -> Result<()> {
        let mut schedule = lock(&self.pool.schedule);
        let is_stalled = Arc::strong_count(&schedule.token) > self.pool.size
            && schedule.last_start.elapsed() >= DECODER_STALL_TIME;
        // The queue and its backlog each hold the token too.
        let has_no_thread = Arc::strong_count(&self.token) <= 2;
        let Some(backlog) =
            (is_stalled && has_no_thread).then(|| schedule.remove(&self.token)).flatten()
        else {
            return Ok(());
        };
        drop(schedule);
        *self = FairPool::new(self.pool.size).queue();
        backlog.jobs.into_iter().try_for_each(|job| self.spawn(job))
    }
}

impl Drop for JobQueue {
    fn drop(&mut self) {
        if !self.pool.birth.is_inherited() {
            // A job can own a user's bytes, whose destructor must not run under the lock.
            let _unstarted = lock(&self.pool.schedule).remove(&self.token);
        }
    }
}

impl Schedule {
    fn position_of(&self, token: &Token) -> Option<usize> {
        self.backlogs.iter().position(|backlog| Arc::ptr_eq(&backlog.token, token))
    }

    fn push(&mut self, token: &Token, job: Job) {
        match self.position_of(token) {
            Some(position) => self.backlogs[position].jobs.push_back(job),
            None => self.backlogs.push_back(Backlog { token: token.clone(), jobs: [job].into() }),
        }
    }

    fn remove(&mut self, token: &Token) -> Option<Backlog> {
        self.backlogs.remove(self.position_of(token)?)
    }

    /// Queues with as many jobs running take turns.
    fn take_next(&mut self) -> Option<(Job, [Token; 2])> {
        let running = |&position: &usize| Arc::strong_count(&self.backlogs[position].token);
        let least_served = (0..self.backlogs.len()).min_by_key(running)?;
        let mut backlog = self.backlogs.remove(least_served)?;
        let next = (backlog.jobs.pop_front()?, [backlog.token.clone(), self.token.clone()]);
        if !backlog.jobs.is_empty() {
            self.backlogs.push_back(backlog);
        }
        self.last_start = Instant::now();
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
    fn occupy(queue: &JobQueue) -> mpsc::Sender<()> {
        let (release, released) = mpsc::channel();
        let (start, started) = mpsc::channel();
        queue.spawn(Box::new(move || _ = start.send(()).map(|()| released.recv()))).unwrap();
        started.recv_timeout(PATIENCE).unwrap();
        release
    }

    /// Queues one job for each name, which sends that name.
    fn spawn_named(queue: &JobQueue, names: &str, ran: &mpsc::Sender<char>) {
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
        dropped.spawn(Box::new(move || drop(held))).unwrap();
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
        one.spawn(Box::new(|| panic!("a reader's fault"))).unwrap();
        let thread = occupy(&one);
        spawn_named(&one, "ab", &ran);
        spawn_named(&other, "12", &ran);
        drop(thread);
        assert_eq!(first(&order, 4), "a1b2");
    }

    #[test]
    fn a_queue_leaves_threads_that_are_stuck_in_anothers_jobs() {
        let pool = FairPool::new(2);
        let (stuck, mut healthy, (ran, order)) = (pool.queue(), pool.queue(), mpsc::channel());
        let _threads = (occupy(&stuck), occupy(&stuck));
        spawn_named(&healthy, "1", &ran);
        let give_up = Instant::now() + PATIENCE;
        interrupt::interruptible(
            move || Instant::now() > give_up,
            || assert_eq!(healthy.wait_for(&order).unwrap(), Some('1')),
        );
    }

    #[test]
    fn a_queue_stays_while_its_own_job_is_slow() {
        let pool = FairPool::new(1);
        let (mut queue, (ran, order)) = (pool.queue(), mpsc::channel());
        let thread = occupy(&queue);
        spawn_named(&queue, "1", &ran);
        lock(&pool.schedule).last_start -= DECODER_STALL_TIME;
        queue.leave_if_stalled().unwrap();
        assert!(Arc::ptr_eq(&queue.pool, &pool));
        drop(thread);
        assert_eq!(first(&order, 1), "1");
    }
}
