//! What the host pools of all a process's devices have in common: the default budgets, pinned memory that
//! one device made and another uses, and forks.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Instant;

use parking_lot::Mutex;

use super::host::{HostPool, Lease};
use crate::system::{around_forks, check_first_process, spawn_thread};

static THIS_PROCESS: OnceLock<Arc<Process>> = OnceLock::new();

#[derive(Default)]
pub(crate) struct Process {
    pools: Mutex<Vec<Weak<HostPool>>>,
    /// The bytes that all host pools hold, including the results of devices that are gone.
    pub(super) held: Arc<AtomicUsize>,
    /// The part of `held` that is pinned.
    pub(super) pinned: Arc<AtomicUsize>,
    /// This is held while a pool checks those two counts and adds to them. No other lock is taken under it.
    pub(super) growing: Mutex<()>,
    /// The number of retired regions that have given their gaps back.
    pub(super) trimmed: AtomicUsize,
    forks_under_way: AtomicUsize,
}

/// The limits that a device puts on its whole process. Its host pool grows only while all the pools together
/// stay within them.
#[derive(Clone)]
pub(crate) struct ProcessBudgets {
    pub(crate) process: Arc<Process>,
    pub(crate) host: usize,
    pub(crate) pinned: usize,
}

/// Whether a pool keeps some host memory pinned.
pub(crate) enum PinStatus {
    /// No pool has it pinned, so keeping it pinned is up to its owner.
    NotInPool,
    /// It stays pinned for as long as this lease lives.
    Leased(Lease),
    /// A pool is about to unpin it.
    Unpinning,
}

impl Process {
    pub(crate) fn this() -> &'static Arc<Self> {
        THIS_PROCESS.get_or_init(|| {
            around_forks(before_fork, after_fork);
            Arc::default()
        })
    }

    pub(super) fn register(&self, pool: &Arc<HostPool>) {
        let mut pools = self.pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(pool));
    }

    pub(super) fn pools(&self) -> Vec<Arc<HostPool>> {
        self.pools.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Keeps the byte at this address pinned, if a pool has pinned it.
    pub(crate) fn lease(&self, address: usize) -> PinStatus {
        let found = self.pools().iter().find_map(|pool| pool.lease(address));
        found.unwrap_or(PinStatus::NotInPool)
    }

    pub(crate) fn trimmed_regions(&self) -> usize {
        self.trimmed.load(Ordering::SeqCst)
    }

    pub(super) fn is_forking(&self) -> bool {
        self.forks_under_way.load(Ordering::SeqCst) > 0
    }
}

/// Retires the regions that hold results, since a child inherits only retired regions. They are also
/// unpinned, so that parent and child share their pages.
extern "C" fn before_fork() {
    // A child that forks again may take none of the locks that it inherited.
    if check_first_process().is_err() {
        return;
    }
    let process = Process::this();
    process.forks_under_way.fetch_add(1, Ordering::SeqCst);
    let mut pools = process.pools();
    pools.retain(|pool| pool.retire_regions_in_use());
    let Some(tuning) = pools.first().map(|pool| pool.tuning) else { return };
    // Another thread unpins them, so that a driver that does not answer cannot keep the fork from happening.
    let (running, ended) = mpsc::channel::<Infallible>();
    let _ = spawn_thread("pinframe-fork", move || {
        let deadline = Instant::now() + tuning.fork_wait_for_downloads;
        for pool in pools {
            pool.trim_retired_after_downloads(deadline);
        }
        drop(running);
    });
    let _ = ended.recv_timeout(tuning.max_fork_wait);
}

extern "C" fn after_fork() {
    if check_first_process().is_ok() {
        Process::this().forks_under_way.fetch_sub(1, Ordering::SeqCst);
    }
}
