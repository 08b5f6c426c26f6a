//! Telling a load's caller how far it has come.

use std::fmt;
use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, Result};

type Callback = dyn Fn(usize, Option<usize>) -> ControlFlow<()> + Send + Sync;

/// The callback of [`LoadOptions::progress`](super::LoadOptions::progress). The options hold no other
/// state that a panic could break, so they stay unwind-safe.
pub(super) struct ProgressCallback(pub(super) AssertUnwindSafe<Box<Callback>>);

impl fmt::Debug for ProgressCallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ProgressCallback")
    }
}

/// The progress of one load.
pub(super) struct LoadProgress {
    callback: Option<Arc<ProgressCallback>>,
    total: Option<usize>,
    /// The least count that is news. A load starts again if the host's decoder takes over.
    next_count: AtomicUsize,
}

impl LoadProgress {
    pub(super) fn new(callback: Option<Arc<ProgressCallback>>, total: Option<usize>) -> Self {
        Self { callback, total, next_count: AtomicUsize::new(0) }
    }

    /// Reports that this many rows have been read, unless as many were reported already.
    pub(super) fn report(&self, rows: usize) -> Result<()> {
        let Some(callback) = &self.callback else { return Ok(()) };
        let is_news = self.next_count.fetch_max(rows.saturating_add(1), Ordering::Relaxed) <= rows;
        if is_news && (*callback.0)(rows, self.total).is_break() {
            return Err(Error::Cancelled);
        }
        Ok(())
    }
}
