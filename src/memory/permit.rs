//! One call's right to take memory from the pools.

use std::mem;
use std::sync::Arc;

use super::device::SharedDeviceState;
use crate::completion::{CallId, CallOptions};
use crate::error::MemoryKind;

/// Returns the bytes that a device allocation really takes, since the driver hands out nothing smaller.
pub(crate) fn footprint(len: usize) -> usize {
    len.checked_next_multiple_of(512).unwrap_or(usize::MAX)
}

/// What the pools know about one call: who asks, and what it has been granted in its current attempt.
///
/// Nested work uses the same permit. So it does not queue behind calls that wait for its parent to end,
/// and an error names the needs of the whole call.
pub(crate) struct Permit {
    pub(crate) call: CallId,
    pub(crate) options: CallOptions,
    /// The bytes of the device's budget that the attempt holds.
    pub(super) granted: usize,
    /// The part of `granted` that is not allocated yet, and that goes back when the attempt ends.
    pub(super) unspent: usize,
    pub(super) device_pool: Option<Arc<SharedDeviceState>>,
    /// Whether the attempt has had its turn in the device's wait queue, and so may finish.
    pub(super) has_passed_device_queue: bool,
    pub(super) has_passed_host_queue: bool,
    /// The kind of memory that the attempt was refused only because other calls wait for it.
    pub(crate) refused_by_queue: Option<MemoryKind>,
    /// The kind of memory that the application's accountant refused to the attempt.
    pub(crate) refused_by_accountant: Option<MemoryKind>,
}

impl Permit {
    pub(crate) fn new(call: CallId, options: CallOptions) -> Self {
        Self {
            call,
            options,
            granted: 0,
            unspent: 0,
            device_pool: None,
            has_passed_device_queue: false,
            has_passed_host_queue: false,
            refused_by_queue: None,
            refused_by_accountant: None,
        }
    }

    /// Records that the call has dropped device blocks of this footprint.
    pub(crate) fn note_dropped(&mut self, bytes: usize) {
        self.granted -= bytes;
    }

    /// Gives back the budget that was granted and not allocated.
    pub(crate) fn release_unspent(&mut self) {
        let unspent = mem::take(&mut self.unspent);
        if let Some(pool) = self.device_pool.take().filter(|_| unspent > 0) {
            pool.take_back_unspent(unspent);
        }
    }

    /// Forgets the last attempt.
    pub(crate) fn reset(&mut self) {
        self.release_unspent();
        self.granted = 0;
        self.has_passed_device_queue = false;
        self.has_passed_host_queue = false;
        self.refused_by_queue = None;
        self.refused_by_accountant = None;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.release_unspent();
    }
}
