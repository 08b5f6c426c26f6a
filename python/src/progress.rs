//! Passing a load's progress to a Python callable.

use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;
use pinframe::{LoadOptions, Result};
use pyo3::prelude::*;

use crate::exit::unless_exiting;
use crate::failure::CallResult;
use crate::gil::wait;

/// The load reports on the thread that waits for it. The relay holds the callable only during that
/// wait, since Python could not collect a cycle that ran through the load's options.
#[derive(Clone, Default)]
pub(crate) struct ProgressRelay(Arc<Mutex<RelayState>>);

#[derive(Default)]
struct RelayState {
    callable: Option<Py<PyAny>>,
    raised: Option<PyErr>,
}

impl ProgressRelay {
    pub(crate) fn added_to(&self, options: LoadOptions) -> LoadOptions {
        let relay = self.clone();
        options.progress(move |rows, total| {
            // During the exit, a daemon thread's load goes on without reports.
            let flow = unless_exiting(|| Python::try_attach(|py| relay.report(py, rows, total)));
            flow.flatten().unwrap_or(ControlFlow::Continue(()))
        })
    }

    fn report(&self, py: Python<'_>, rows: usize, total: Option<usize>) -> ControlFlow<()> {
        // The callable may release the GIL, so it must not run under the lock.
        let callable = self.0.lock().callable.as_ref().map(|it| it.clone_ref(py));
        let Some(Err(raised)) = callable.map(|it| it.call1(py, (rows, total))) else {
            return ControlFlow::Continue(());
        };
        self.0.lock().raised = Some(raised);
        ControlFlow::Break(())
    }

    /// Works like [`wait`], and meanwhile reports to the callable. Its exception is the outcome.
    pub(crate) fn wait<T: Send>(
        &self,
        py: Python<'_>,
        callable: Option<Py<PyAny>>,
        call: impl FnOnce() -> Result<T> + Send,
    ) -> CallResult<T> {
        self.0.lock().callable = callable;
        let outcome = wait(py, call);
        let state = std::mem::take(&mut *self.0.lock());
        state.raised.map_or(outcome, |raised| Err(raised.into()))
    }
}
