//! Counting what the process allocates. It replaces the allocator, so the targets that need it include it by its path.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, thread};

const ALONE: &str = "PINFRAME_TEST_ALONE";

static TOTAL: AtomicUsize = AtomicUsize::new(0);
static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: usize) {
    TOTAL.fetch_add(bytes, Relaxed);
    PEAK.fetch_max(LIVE.fetch_add(bytes, Relaxed).saturating_add(bytes), Relaxed);
}

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller keeps this method's contract, which is also `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count(new_size);
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as in `dealloc`.
        unsafe { System.realloc(block, layout, new_size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as in `alloc`, and `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs the calling test again in a process of its own, where no other test allocates, and where an
/// abort fails only this test.
pub(crate) fn alone(test: impl FnOnce()) {
    if env::var_os(ALONE).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]).env(ALONE, "1");
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    println!("{report}");
    assert!(report.contains("ok. 1 passed"), "the test's process ended with {}", output.status);
}

/// The bytes that all threads asked of the heap.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocated {
    pub(crate) total: usize,
    /// The most that was held at once, beyond what was held before.
    pub(crate) peak: usize,
}

/// This counts for the whole process, so it must be called within [`alone`].
pub(crate) fn allocated_by<T>(work: impl FnOnce() -> T) -> (T, Allocated) {
    assert!(env::var_os(ALONE).is_some(), "other tests would be counted too");
    let (total, live) = (TOTAL.load(Relaxed), LIVE.load(Relaxed));
    PEAK.store(live, Relaxed);
    let outcome = work();
    let (total, peak) = (TOTAL.load(Relaxed) - total, PEAK.load(Relaxed).saturating_sub(live));
    (outcome, Allocated { total, peak })
}

/// The bytes that Rust code holds. Unlike glibc's own count, it leaves out the freed blocks that each thread caches.
pub(crate) fn live_bytes() -> usize {
    LIVE.load(Relaxed)
}
