//! One call's right to take memory from the pools.

use std::mem;
use std::sync::Arc;

use super::device_books::Shared;
use super::{DeviceBlock, DevicePool};
use crate::completion::{CallId, CallOptions, Role};
use crate::driver::{OUT_OF_MEMORY, StreamId};
use crate::error::{Error, MemoryKind, Result};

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
    granted: usize,
    /// The part of `granted` that is not allocated yet, and that goes back when the attempt ends.
    unspent: usize,
    device_pool: Option<Arc<Shared>>,
    /// Whether the attempt has had its turn in the device's wait queue, and so may finish.
    has_passed_device_queue: bool,
    pub(super) has_passed_host_queue: bool,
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
            refused_by_accountant: None,
        }
    }

    pub(crate) fn has_passed_queue(&self, memory: MemoryKind) -> bool {
        match memory {
            MemoryKind::Device => self.has_passed_device_queue,
            MemoryKind::Pinned | MemoryKind::Host => self.has_passed_host_queue,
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
            pool.update(|books| books.used.now -= unspent);
        }
    }

    /// Forgets the last attempt.
    pub(crate) fn reset(&mut self) {
        self.release_unspent();
        self.granted = 0;
        self.has_passed_device_queue = false;
        self.has_passed_host_queue = false;
        self.refused_by_accountant = None;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.release_unspent();
    }
}

impl DevicePool {
    /// Makes sure that the permit has the budget for allocations whose footprints come to `bytes`.
    ///
    /// To a user, a dropped column's memory is free. So where kernels still use enough dropped blocks,
    /// this waits for them, unless the call does its waiting in the queue.
    pub(crate) fn acquire(&self, permit: &mut Permit, bytes: usize) -> Result<()> {
        let mut more = bytes.saturating_sub(permit.unspent);
        if more == 0 {
            return Ok(());
        }
        let must_queue = !permit.has_passed_device_queue && permit.options.role != Role::Internal;
        if must_queue {
            let Some(awaited) = self.queue().turn_of(permit.call) else {
                return Err(self.out_of_memory(more, 0));
            };
            // A call that has waited takes at once all that it waited for, or others might take it.
            more = more.max(awaited);
        }
        let asked = permit.granted.saturating_add(more);
        while let Err(free) = self.shared.take(more) {
            // Another thread may have collected the dropped blocks first.
            if !self.await_lingering(more - free, &permit.options)? && self.unused() <= free {
                return Err(self.out_of_memory(asked, permit.granted + free));
            }
        }
        if !self.shared.accounting.try_grow(MemoryKind::Device, more) {
            permit.refused_by_accountant = Some(MemoryKind::Device);
            self.shared.books.lock().used.now -= more;
            // The first waiter may have seen these bytes as taken.
            self.queue().wake_first();
            return Err(self.out_of_memory(asked, permit.granted));
        }
        self.shared.books.lock().note_peak();
        if must_queue {
            self.queue().note_served(permit.call);
        }
        permit.has_passed_device_queue = true;
        permit.granted += more;
        permit.unspent += more;
        permit.device_pool.get_or_insert_with(|| self.shared.clone());
        Ok(())
    }

    /// Allocates a block on `stream`, which the caller must drain or fence before the block can drop.
    /// Without a stream, users of the block need [`DevicePool::order_after_allocations`].
    pub(crate) fn allocate(
        &self,
        permit: &mut Permit,
        len: usize,
        stream: Option<&StreamId>,
    ) -> Result<DeviceBlock> {
        self.acquire(permit, footprint(len))?;
        let mut has_trimmed = false;
        loop {
            match self.allocate_from_driver(len, stream) {
                Ok(block) => {
                    permit.unspent -= footprint(len);
                    return Ok(block);
                }
                Err(Error::Driver { code: OUT_OF_MEMORY, .. }) => {}
                Err(error) => return Err(error),
            }
            // The budget has room but the driver has none, so it gets back what the pool can spare.
            let (free, cached) = self.free_and_cached(permit.unspent);
            if self.await_lingering(len.saturating_sub(free + cached), &permit.options)? {
                continue;
            }
            if mem::replace(&mut has_trimmed, true) || !self.close_gaps()? {
                // If the GPU has enough free, the driver's pool is at its own limit, with gaps in it.
                let usable = if free < len { free } else { 0 };
                let allocated = permit.granted - permit.unspent;
                return Err(self.out_of_memory(permit.granted, allocated + usable));
            }
        }
    }
}
