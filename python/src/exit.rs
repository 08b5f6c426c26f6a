//! Stopping the threads that could enter the interpreter once it is going down, which would abort.

use std::cell::Cell;
use std::ffi::c_long;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};
use std::{mem, process, ptr, thread};

use parking_lot::Mutex;
use pinframe::LoadBatches;
use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_schema::ArrowError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::gil::Blocking;

/// A producer may wait for ever for its next batch.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Empty once it is closed.
pub(crate) type SharedStream = Blocking<Mutex<Option<LoadBatches>>>;

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static STREAMS: Mutex<Vec<Weak<SharedStream>>> = Mutex::new(Vec::new());
/// Whatever the exit waits for holds a clone. A forked child has none of those threads.
static BUSY: LazyLock<Arc<u32>> = LazyLock::new(|| process::id().into());
/// The threads that are inside a producer, by Python's number for them.
static READERS: Mutex<Vec<c_long>> = Mutex::new(Vec::new());

thread_local! {
    /// Spent by the first exception, so that a loop of retries cannot fill the memory.
    static MAY_KEEP_EXCEPTION: Cell<bool> = const { Cell::new(true) };
}

pub(crate) fn close_at_exit(stream: &Arc<SharedStream>) {
    let mut streams = STREAMS.lock();
    streams.retain(|stream| stream.strong_count() > 0);
    streams.push(Arc::downgrade(stream));
}

/// The exit fails a daemon thread's load. Dropping that exception would free the frames in its
/// traceback, and pyarrow's destructors abort once the interpreter is going down.
pub(crate) fn keep_if_exiting(exception: &Bound<'_, PyAny>) {
    if IS_EXITING.load(Ordering::SeqCst) && MAY_KEEP_EXCEPTION.replace(false) {
        mem::forget(exception.clone());
    }
}

/// A producer's batches, for a thread of ours to read.
pub(crate) struct UntilExit<I> {
    batches: I,
    _busy: Arc<u32>,
}

impl<I> UntilExit<I> {
    pub(crate) fn new(batches: I) -> Self {
        Self { batches, _busy: BUSY.clone() }
    }
}

impl<I: Iterator<Item = pinframe::Result<RecordBatch>>> Iterator for UntilExit<I> {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        if IS_EXITING.load(Ordering::SeqCst) {
            return Some(Err(ArrowError::CDataInterface("the interpreter is exiting".into())));
        }
        let reader = this_thread();
        READERS.lock().push(reader);
        let batch = self.batches.next();
        READERS.lock().retain(|&other| other != reader);
        Some(batch?.map_err(Into::into))
    }
}

#[pyfunction]
pub(crate) fn shut_down(py: Python<'_>) {
    // The exiting thread frees anything safely, and a kept frame would leave its files unflushed.
    MAY_KEEP_EXCEPTION.set(false);
    let mut interrupted = Vec::new();
    py.detach(|| {
        IS_EXITING.store(true, Ordering::SeqCst);
        let streams = STREAMS.try_lock().map(|mut streams| mem::take(&mut *streams));
        streams.iter().flatten().filter_map(Weak::upgrade).for_each(close_in_background);
        let started = Instant::now();
        while **BUSY == process::id()
            && Arc::strong_count(&BUSY) > 1
            && started.elapsed() < LONGEST_WAIT
        {
            interrupted.extend(Python::attach(interrupt_readers));
            thread::sleep(Duration::from_millis(1));
        }
        pinframe::bindings::leak_owners();
    });
    if !interrupted.is_empty() && py.version_info() >= (3, 11) && py.version_info() < (3, 12) {
        withdraw_interrupts(py, &interrupted);
    }
}

/// Interrupts, once, each producer that runs Python, which could outlast the wait.
fn interrupt_readers(py: Python<'_>) -> Vec<c_long> {
    READERS.lock().extract_if(.., |reader| interrupt(py, *reader)).collect()
}

/// Python 3.11 has one flag for all threads' pending exceptions, and a traced call spins while it is
/// set. Only taking an exception clears it, which a reader that waits in C never does.
fn withdraw_interrupts(py: Python<'_>, readers: &[c_long]) {
    for &reader in readers {
        // SAFETY: the GIL is held, and null stands for no exception.
        unsafe { ffi::PyThreadState_SetAsyncExc(reader, ptr::null_mut()) };
    }
    let scope = PyDict::new(py);
    interrupt(py, this_thread());
    // A signal's exception may come before ours.
    (0..8).find(|_| py.run(c"for _ in (0, 1): pass", Some(&scope), None).is_ok());
}

/// Raises `SystemExit` when the thread next runs Python. False if Python does not know the thread.
fn interrupt(_: Python<'_>, thread: c_long) -> bool {
    // SAFETY: the GIL is held. It only leaves a note for the thread.
    unsafe { ffi::PyThreadState_SetAsyncExc(thread, ffi::PyExc_SystemExit) != 0 }
}

fn this_thread() -> c_long {
    // SAFETY: it needs no GIL.
    unsafe { ffi::PyThread_get_thread_ident() as c_long }
}

fn close_in_background(stream: Arc<SharedStream>) {
    // Its last handle would take the GIL to drop it.
    let (stream, busy) = (mem::ManuallyDrop::new(stream), BUSY.clone());
    let _ = thread::Builder::new().spawn(move || {
        let open = stream.lock().take();
        drop((open, busy));
    });
}
