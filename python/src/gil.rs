//! Waiting without the GIL, and taking it for what belongs to Python.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use pinframe::bindings::{Foreign, interruptible};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::exit::unless_exiting;
use crate::failure::{CallResult, Failure};

/// Makes a call that may wait, without the GIL. Python's signal handlers run meanwhile. If one raises,
/// as for Ctrl-C, the call is cancelled and that exception is its outcome.
pub(crate) fn wait<T: Send, E: Into<Failure>>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T, E> + Send,
) -> CallResult<T> {
    py.detach(|| handling_signals(call)?.map_err(Into::into))
}

/// Works like [`wait`], for a thread that does not hold the GIL.
pub(crate) fn handling_signals<T>(call: impl FnOnce() -> T) -> PyResult<T> {
    if !is_python_thread() {
        return Ok(call());
    }
    let raised = Rc::new(Cell::new(None));
    let noted = raised.clone();
    let should_stop = move || {
        let handled = unless_exiting(|| Python::try_attach(|py| py.check_signals())).flatten();
        let Some(Err(exception)) = handled else { return false };
        noted.set(Some(exception));
        true
    };
    let outcome = interruptible(should_stop, call);
    raised.take().map_or(Ok(outcome), Err)
}

/// Returns whether Python knows this thread. Any other thread holds no GIL and handles no signals,
/// so it need not wait for the GIL.
fn is_python_thread() -> bool {
    // SAFETY: it only reads a thread-local, and needs no GIL.
    !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null()
}

/// Runs `work` without the GIL. This is for code that a consumer calls, which may or may not hold
/// the GIL.
pub(crate) fn without_gil<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    if !is_python_thread() {
        return work();
    }
    let mut work = Some(work);
    let mut run = || work.take().expect("it runs once")();
    Python::try_attach(|py| py.detach(&mut run)).unwrap_or_else(run)
}

/// Drops what a Python producer gave, on any thread. Some producers, such as pylibcudf, count
/// references there without taking the GIL. During the exit it is leaked instead.
fn release<T>(produced: T) {
    let produced = ManuallyDrop::new(produced);
    unless_exiting(|| Python::try_attach(|_| drop(ManuallyDrop::into_inner(produced))));
}

/// Wraps a producer's struct, so that its consumers release it through [`release`].
pub(crate) fn adopt<T: Foreign>(produced: T) -> T {
    produced.released_by(release)
}

/// Works like [`adopt`], for a producer that takes the GIL itself where it needs it. Beside a busy
/// Python thread, taking the GIL for each batch would cost milliseconds.
pub(crate) fn adopt_thread_safe<T: Foreign>(produced: T) -> T {
    produced.released_by(|produced| {
        let produced = ManuallyDrop::new(produced);
        unless_exiting(|| drop(ManuallyDrop::into_inner(produced)));
    })
}

/// A value that is dropped by a function of its own.
pub(crate) struct CustomDrop<T>(Option<T>, fn(T));

impl<T> CustomDrop<T> {
    /// Wraps a value that a Python producer gave, which is dropped through [`release`].
    pub(crate) fn with_gil(value: T) -> Self {
        Self(Some(value), release)
    }
}

impl<T: Send> CustomDrop<T> {
    /// Wraps a value that is dropped without the GIL, because its drop waits for pinframe's
    /// threads, which may need the GIL.
    pub(crate) fn without_gil(value: T) -> Self {
        Self(Some(value), |value| without_gil(|| drop(value)))
    }
}

impl<T> Deref for CustomDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a drop takes it")
    }
}

impl<T> DerefMut for CustomDrop<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only a drop takes it")
    }
}

impl<T> Drop for CustomDrop<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            (self.1)(value);
        }
    }
}
