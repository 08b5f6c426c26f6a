//! Keeping other threads out of Python once the interpreter is shutting down.
//!
//! Python ends a thread that asks for the GIL then, and ending one inside Rust or C++ aborts the process.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// The wait at exit is bounded, since a daemon thread's reader may wait for ever, and a forked
/// child inherits a count that nothing lowers.
const MAX_EXIT_WAIT: Duration = Duration::from_secs(2);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Runs code that may take the GIL, unless another thread is shutting the interpreter down.
pub(crate) fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    struct Inside;
    impl Drop for Inside {
        fn drop(&mut self) {
            THREADS_INSIDE.fetch_sub(1, SeqCst);
        }
    }
    THREADS_INSIDE.fetch_add(1, SeqCst);
    let _inside = Inside;
    (!IS_EXITING.load(SeqCst) || IS_EXITING_THREAD.get()).then(work)
}

/// Works like [`unless_exiting`], for a thread that cannot go on without the result. The thread
/// must not hold the GIL. During the exit it stops for good, as Python's own daemon threads do.
pub(crate) fn or_stop_at_exit<T>(work: impl FnOnce() -> T) -> T {
    unless_exiting(work).unwrap_or_else(|| {
        loop {
            thread::park();
        }
    })
}

/// Turns other threads away from now on, and gives those inside a moment to leave.
#[pyfunction]
pub(crate) fn shut_down(py: Python<'_>) {
    IS_EXITING_THREAD.set(true);
    IS_EXITING.store(true, SeqCst);
    py.detach(|| {
        let started = Instant::now();
        while THREADS_INSIDE.load(SeqCst) > 0 && started.elapsed() < MAX_EXIT_WAIT {
            thread::sleep(Duration::from_millis(1));
        }
    });
}
