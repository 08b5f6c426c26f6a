//! The threads that copy and touch memory for one device.

use std::cell::OnceCell;
use std::convert::Infallible;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use super::Mapping;
use crate::error::{Error, Result};
use crate::tuning::TOUCHED_BYTES_PER_JOB;

thread_local! {
    static USERS_CODE_WORKERS: OnceCell<Arc<Workers>> = const { OnceCell::new() };
}

/// Runs a job that may run a user's code, such as a destructor, which can block or panic. A thread that
/// has called [`Workers::hand_off_users_code`] hands it over, and any other runs it at once.
pub(crate) fn run_users_code(job: impl FnOnce() + Send + 'static) {
    match USERS_CODE_WORKERS.try_with(|workers| workers.get().cloned()) {
        Ok(Some(workers)) => workers.spawn(job),
        _ => job(),
    }
}

pub(crate) fn spawn_thread(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<thread::JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(body).map_err(Error::no_thread)
}

/// A rayon pool that is entered only by `spawn`. `install` from a caller's own pool would run
/// that pool's other jobs while it waits, and deadlock on their locks.
pub(crate) struct Workers {
    pub(super) pool: rayon::ThreadPool,
    /// The number of the threads that can run while one more thread does.
    beside_caller: usize,
    /// The number of times that work was handed to the pool, by which a team's idle workers notice other work.
    pub(super) handovers: Arc<AtomicUsize>,
}

impl Workers {
    pub(crate) fn new(threads: usize) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("pinframe-{index}"))
            // Rayon's default aborts the process. A job's ticket reports the failure instead.
            .panic_handler(drop)
            .build();
        let pool = pool.map_err(|error| Error::no_thread(io::Error::other(error)))?;
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Self { pool, beside_caller: threads.min(cores - 1), handovers: Arc::default() })
    }

    pub(crate) fn beside_caller(&self) -> usize {
        self.beside_caller
    }

    pub(crate) fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        self.handovers.fetch_add(1, Ordering::Relaxed);
        self.pool.spawn(job);
    }

    /// Makes these workers run whatever the current thread later passes to [`run_users_code`].
    pub(crate) fn hand_off_users_code(self: &Arc<Self>) {
        USERS_CODE_WORKERS.with(|workers| _ = workers.set(self.clone()));
    }

    /// Starts faulting in a mapping's pages on every thread.
    ///
    /// # Safety
    /// Nothing may use the mapping until the result is dropped.
    pub(crate) unsafe fn touch(&self, mapping: &Arc<Mapping>) -> Touching {
        let (running, finished) = mpsc::channel();
        for start in (0..mapping.len()).step_by(TOUCHED_BYTES_PER_JOB) {
            let mapping = mapping.clone();
            let running = running.clone();
            self.spawn(move || {
                // SAFETY: the jobs' ranges are disjoint, and the caller keeps others away.
                unsafe { mapping.touch(start..mapping.len().min(start + TOUCHED_BYTES_PER_JOB)) };
                drop((mapping, running));
            });
        }
        Touching(finished)
    }
}

/// Page faults in progress. Dropping it waits for them.
pub(crate) struct Touching(mpsc::Receiver<Infallible>);

impl Drop for Touching {
    fn drop(&mut self) {
        let Err(mpsc::RecvError) = self.0.recv();
    }
}
