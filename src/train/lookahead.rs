//! A thread that makes items ahead of their user.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

use crate::completion::{CallOptions, Cancellation};
use crate::compute::Compute;
use crate::error::{Error, Result};
use crate::system::{interrupt, spawn_thread};

/// One finished item waits for its user while the next is made. Dropping it cancels the thread's calls, and blocks
/// until the thread has ended.
pub(super) struct Lookahead<T> {
    /// This field comes first, so that a thread that waits to send ends.
    items: Receiver<Result<T>>,
    _thread: CancelledOnDrop,
}

struct CancelledOnDrop(Arc<Cancellation>, Option<JoinHandle<()>>);

impl Drop for CancelledOnDrop {
    fn drop(&mut self) {
        self.0.set();
        // A panic has shown as a missing item.
        let _ = self.1.take().map(JoinHandle::join);
    }
}

pub(super) struct Outlet<T>(SyncSender<Result<T>>);

impl<T> Outlet<T> {
    pub(super) fn send(&self, item: T) -> Result<()> {
        self.0.send(Ok(item)).map_err(|_| Error::Cancelled)
    }
}

impl<T: Send + 'static> Lookahead<T> {
    /// Starts `produce` with a handle that is cancelled whenever this one is. Its error is the last item.
    pub(super) fn spawn(
        name: &str,
        compute: &Compute,
        produce: impl FnOnce(&Compute, &Outlet<T>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let options = &compute.engine.call_options;
        let cancellation = Cancellation::under(options.cancellation.as_deref());
        let options = CallOptions { cancellation: Some(cancellation.clone()), ..options.clone() };
        let compute = compute.with_call_options(options);
        let (sender, items) = mpsc::sync_channel(1);
        let thread = spawn_thread(name, move || {
            let outlet = Outlet(sender);
            if let Err(error) = produce(&compute, &outlet) {
                let _ = outlet.0.send(Err(error));
            }
        })?;
        Ok(Self { items, _thread: CancelledOnDrop(cancellation, Some(thread)) })
    }

    /// Blocks for an item that is due. A thread that has ended without it has panicked.
    pub(super) fn next(&self) -> Result<T> {
        let panicked = Error::Internal { reason: "a thread of the training loader panicked" };
        interrupt::receive(&self.items)?.unwrap_or(Err(panicked))
    }
}
