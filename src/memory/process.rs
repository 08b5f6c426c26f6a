//! What the host pools of all a process's devices have in common: the default budgets, pinned memory that
//! one device made and another uses, and forks.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::HostPool;
use super::host_books::Lease;
use crate::system::{around_forks, check_first_process, spawn_thread};

/// How long a fork waits for downloads that are filling pinned memory.
const WAIT_FOR_DOWNLOADS: Duration = Duration::from_secs(1);

/// How long it waits in all. Unpinning waits for the GPU's kernels, which might be waiting for the fork.
const WAIT_FOR_UNPINNING: Duration = Duration::from_secs(10);

static THIS_PROCESS: OnceLock<Arc<Process>> = OnceLock::new();

#[derive(Default)]
pub(crate) struct Process {
    pools: Mutex<Vec<Weak<HostPool>>>,
    /// What all pools hold, with the results of devices that are gone.
    pub(super) held: Arc<AtomicUsize>,
    /// The part of that which is pinned.
    pub(super) pinned: Arc<AtomicUsize>,
    /// Held while a pool finds room in those and takes it. No other lock is taken under it.
    pub(super) growing: Mutex<()>,
    /// How many retired regions have given their gaps back.
    pub(super) trimmed: AtomicUsize,
    forks_under_way: AtomicUsize,
}

/// A device's place in its process: the most that all pools together may hold once its own has grown.
#[derive(Clone)]
pub(crate) struct ProcessBudgets {
    pub(crate) process: Arc<Process>,
    pub(crate) host: usize,
    pub(crate) pinned: usize,
}

/// What becomes of the pinning of some host memory.
pub(crate) enum PinStatus {
    /// No pool has it pinned, so it is its owner's to keep pinned.
    NotInPool,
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
        let found = self.pools().iter().find_map(|pool| pool.shared.books.lock().lease(address));
        found.unwrap_or(PinStatus::NotInPool)
    }

    pub(crate) fn trimmed_regions(&self) -> usize {
        self.trimmed.load(Ordering::SeqCst)
    }

    pub(super) fn is_forking(&self) -> bool {
        self.forks_under_way.load(Ordering::SeqCst) > 0
    }
}

/// A child gets the regions that hold results, and no others. They are unpinned first, so that parent and
/// child share their pages.
extern "C" fn before_fork() {
    // A child that forks again may take none of the locks that it inherited.
    if check_first_process().is_err() {
        return;
    }
    let process = Process::this();
    process.forks_under_way.fetch_add(1, Ordering::SeqCst);
    let mut pools = process.pools();
    pools.retain(|pool| pool.retire_regions_in_use());
    if pools.is_empty() {
        return;
    }
    // On a thread of its own, a driver that does not answer cannot keep the fork from happening.
    let (running, ended) = mpsc::channel::<Infallible>();
    let _ = spawn_thread("pinframe-fork", move || {
        let give_up = Instant::now() + WAIT_FOR_DOWNLOADS;
        for pool in pools {
            pool.trim_retired_after_downloads(give_up);
        }
        drop(running);
    });
    let _ = ended.recv_timeout(WAIT_FOR_UNPINNING);
}

extern "C" fn after_fork() {
    if check_first_process().is_ok() {
        Process::this().forks_under_way.fetch_sub(1, Ordering::SeqCst);
    }
}
