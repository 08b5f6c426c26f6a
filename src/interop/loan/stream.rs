//! The stream that holds a loan, and the ordering of other streams that cudarc uses its views on.
//!
//! A launch on the loan's stream takes a view without telling us, and cudarc's guard can only
//! record an event or block. So no event could put such a launch after another stream's work, and
//! the host waits instead: for the loan's stream before that work, and for the other stream after.

use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::{fmt, mem};

use cudarc::driver::{CudaContext, CudaStream, SyncOnDrop};
use parking_lot::Mutex;

use crate::completion::Fence;
use crate::compute::Uses;
use crate::driver::{DeviceSelector, SharedDriver, StreamId};
use crate::error::{Error, Result};
use crate::transfer::Engine;

/// The handle `CU_STREAM_PER_THREAD`, which names another stream on each thread.
const PER_THREAD: usize = 2;

/// The stream of a loan. It is live for as long as this is.
pub(crate) struct LoanStream {
    id: StreamId,
    driver: SharedDriver,
    thread: ThreadId,
    /// The context of a cudarc stream. A raw stream has none.
    context: Option<Arc<CudaContext>>,
    default_stream: OnceLock<Arc<CudaStream>>,
    others: Mutex<OtherStreams>,
}

// A panic cannot leave its lists half changed, so views stay usable inside `catch_unwind`.
impl RefUnwindSafe for LoanStream {}

/// What the end of a loan must know about other streams that used its views.
#[derive(Default)]
struct OtherStreams {
    /// The streams themselves may be destroyed before the loan ends, so we keep their contexts.
    contexts: Vec<Arc<CudaContext>>,
    /// The first failure to order one. cudarc's traits cannot return it.
    failure: Option<Error>,
}

impl LoanStream {
    /// # Safety
    /// `handle` must be a live stream until the result is dropped.
    pub(crate) unsafe fn new(
        driver: &SharedDriver,
        handle: usize,
        context: Option<Arc<CudaContext>>,
    ) -> Result<Self> {
        Ok(Self {
            // SAFETY: the caller's promise.
            id: unsafe { driver.borrow_stream(handle)? },
            driver: driver.clone(),
            thread: thread::current().id(),
            context,
            default_stream: OnceLock::new(),
            others: Mutex::default(),
        })
    }

    pub(super) fn id(&self) -> &StreamId {
        &self.id
    }

    /// Returns the default stream of the loan's context. Safe code can keep a clone of it for good,
    /// so it cannot be a handle to the loan's own stream, which may be destroyed.
    pub(super) fn default_stream(&self) -> &Arc<CudaStream> {
        self.default_stream.get_or_init(|| {
            let context = self.context.clone().unwrap_or_else(|| {
                let DeviceSelector::Cuda(ordinal) = self.driver.info().selector() else {
                    unreachable!("only a GPU lends to a stream")
                };
                CudaContext::new(ordinal as usize).expect("cudarc opens a GPU that is in use")
            });
            context.default_stream()
        })
    }

    /// Orders the work that is about to be queued on `stream` after that of the loan's stream. What
    /// is queued anywhere after the guard is dropped comes after that work.
    pub(super) fn admit<'a>(&self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        let handle = self.id.handle();
        let is_nameable = handle != PER_THREAD || self.thread == thread::current().id();
        let is_own = is_nameable
            && stream.cu_stream().addr() == handle
            && is_primary_of(stream.context(), &self.driver);
        // A graph would outlive the loan. The waits below make its capture fail.
        if is_own && self.check_not_capturing().is_ok() {
            return SyncOnDrop::Sync(None);
        }
        let waited = if is_nameable {
            self.driver.synchronize(&self.id)
        } else {
            Fence::record_all(&self.driver).and_then(|fence| fence.wait())
        };
        let mut others = self.others.lock();
        if !others.contexts.contains(stream.context()) {
            others.contexts.push(stream.context().clone());
        }
        if let Err(failure) = waited {
            others.failure.get_or_insert(failure);
        }
        SyncOnDrop::sync_stream(stream)
    }

    /// Leaves a fence for all the loan's work on its blocks. Where nothing can tell when that work
    /// ends, it leaks them.
    pub(super) fn end(self, engine: &Engine, uses: Uses) -> Result<()> {
        let OtherStreams { contexts, failure } = mem::take(&mut *self.others.lock());
        let joined = self
            .check_not_capturing()
            .and_then(|()| contexts.iter().try_for_each(|context| self.join(context)));
        if joined.is_err() {
            mem::forget(uses);
            return joined;
        }
        uses.end(engine, &self.id)?;
        failure.map_or(Ok(()), Err)
    }

    /// Orders the loan's stream after all work in a context, since a guard may have been forgotten.
    fn join(&self, context: &CudaContext) -> Result<()> {
        if is_primary_of(context, &self.driver) {
            return Fence::record_all(&self.driver)?.make_stream_wait(&self.id);
        }
        // An error that cudarc has put off would fail the wait, and is its user's to see.
        let deferred = context.check_err();
        let waited = context.synchronize();
        context.record_err(deferred);
        waited.map_err(|error| Error::Driver {
            call: "cuCtxSynchronize",
            code: error.0 as i32,
            name: format!("{:?}", error.0),
        })
    }

    fn check_not_capturing(&self) -> Result<()> {
        // SAFETY: the stream is live.
        match unsafe { self.driver.borrow_stream(self.id.handle()) } {
            Err(capturing @ Error::InvalidArgument { .. }) => Err(capturing),
            _ => Ok(()),
        }
    }
}

/// Returns whether a context is the primary one of the driver's GPU. cudarc's default streams are
/// null or a constant, so their handles alone name no context.
pub(crate) fn is_primary_of(context: &CudaContext, driver: &SharedDriver) -> bool {
    context.is_primary()
        && driver.info().selector() == DeviceSelector::Cuda(context.ordinal() as u32)
}

impl fmt::Debug for LoanStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}
