//! Contains the two ways in which a damaged file can bring its decoder down: a panic, and an
//! allocation of whatever size the file claims.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Once, PoisonError};
use std::thread;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

const NO_LIMIT: usize = usize::MAX;
static ALLOCATION_LIMIT: AtomicUsize = AtomicUsize::new(NO_LIMIT);
static LAST_WORDS: Mutex<String> = Mutex::new(String::new());

/// The loader's threads, which turn a decoder's panic into an error.
const READER: &str = "pinframe-read";

/// Runs `work`, and gives `None` without printing anything if it panics.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    static QUIET_HOOK: Once = Once::new();
    QUIET_HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !CATCHING.get() && thread::current().name() != Some(READER) {
                report(panic);
            }
        }));
    });
    let was_catching = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(was_catching);
    outcome.ok()
}

/// Runs `work`. If any thread meanwhile asks for more than `bytes` at once, or the system refuses it
/// memory, the process prints `last_words` and exits with 1: Rust cannot recover, and would abort.
pub(crate) fn limit_allocations<T>(
    bytes: usize,
    last_words: String,
    work: impl FnOnce() -> T,
) -> T {
    *LAST_WORDS.lock().unwrap_or_else(PoisonError::into_inner) = last_words;
    let outer = ALLOCATION_LIMIT.swap(bytes, Ordering::Relaxed);
    let outcome = work();
    ALLOCATION_LIMIT.store(outer, Ordering::Relaxed);
    outcome
}

/// The system's allocator, plus the check behind [`limit_allocations`].
pub(crate) struct Allocator;

fn checked(size: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    let bytes = ALLOCATION_LIMIT.load(Ordering::Relaxed);
    if bytes == NO_LIMIT {
        return allocate();
    }
    if size <= bytes {
        let block = allocate();
        if !block.is_null() {
            return block;
        }
    }
    // It stays locked, so only one thread speaks.
    let last_words = LAST_WORDS.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the pointer and length are those of a live string. Neither call allocates or unwinds.
    unsafe {
        libc::write(libc::STDERR_FILENO, last_words.as_ptr().cast(), last_words.len());
        libc::_exit(1)
    }
}

// SAFETY: every block comes from `System` and goes back to it, and no method unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps this method's contract, which is also `System`'s.
        checked(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        checked(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`, and `block` came from `System`.
        checked(size, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `realloc`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_none() {
        assert_eq!(catch_panic(|| 1), Some(1));
        assert_eq!(catch_panic(|| panic!("damaged")), None::<()>);
        assert!(!CATCHING.get());
    }
}
