//! One call's share of the device's budget.

use std::mem;

use super::{DeviceBlock, DevicePool};
use crate::completion::{CallOptions, Role};
use crate::driver::{OUT_OF_MEMORY, StreamId};
use crate::error::{Error, MemoryKind, Result};

/// What an allocation really takes: the driver hands out nothing smaller.
pub(crate) fn footprint(len: usize) -> usize {
    len.checked_next_multiple_of(512).unwrap_or(usize::MAX)
}

/// The call allocates from it as it goes. An error speaks of the whole call.
pub(crate) struct Grant<'pool> {
    pool: &'pool DevicePool,
    call_options: CallOptions,
    total: usize,
    left: usize,
}

impl<'pool> Grant<'pool> {
    pub(super) fn new(pool: &'pool DevicePool, terms: CallOptions) -> Self {
        Self { pool, call_options: terms, total: 0, left: 0 }
    }

    /// Makes sure of room for allocations whose footprints come to this much.
    pub(crate) fn ensure(&mut self, bytes: usize) -> Result<()> {
        let (pool, mut more) = (self.pool, bytes.saturating_sub(self.left));
        if more == 0 {
            return Ok(());
        }
        // A call that has begun may finish. One that has waited takes at once all that it waited for.
        let joins_line = self.total == 0 && self.call_options.role != Role::Internal;
        if joins_line {
            more = more.max(pool.line().my_turn().ok_or_else(|| pool.out_of_memory(more, 0))?);
        }
        let refusal =
            |free: usize| pool.out_of_memory(self.total.saturating_add(more), self.total + free);
        while let Err(free) = pool.shared.take(more) {
            // Another thread may have collected the lingering blocks first.
            if !pool.await_lingering(more - free, &self.call_options)? && pool.unused() <= free {
                return Err(refusal(free));
            }
        }
        if !pool.shared.accounting.try_grow(MemoryKind::Device, more) {
            pool.shared.books.lock().used.now -= more;
            // The first in line may have seen these bytes as taken.
            pool.line().wake_first();
            return Err(refusal(0));
        }
        pool.shared.books.lock().note_peak();
        if joins_line {
            pool.line().note_served();
        }

        (self.total, self.left) = (self.total + more, self.left + more);
        Ok(())
    }

    /// Allocates on `stream`, which the caller must drain or fence before the block can drop.
    /// Without one, users of the block need [`DevicePool::order_after_allocations`].
    pub(crate) fn allocate(
        &mut self,
        len: usize,
        stream: Option<&StreamId>,
    ) -> Result<DeviceBlock> {
        self.ensure(footprint(len))?;
        let mut has_trimmed = false;
        loop {
            match self.pool.allocate(len, stream) {
                Err(Error::Driver { code: OUT_OF_MEMORY, .. }) => {
                    let (free, cached) = self.pool.free_and_cached(self.left);
                    if !self
                        .pool
                        .await_lingering(len.saturating_sub(free + cached), &self.call_options)?
                    {
                        if !mem::replace(&mut has_trimmed, true) && self.pool.close_gaps()? {
                            continue;
                        }
                        // With that much free, it was the pool's own limit, and gaps within it.
                        let free = self.total - self.left + if free < len { free } else { 0 };
                        return Err(self.pool.out_of_memory(self.total, free));
                    }
                }
                outcome => return outcome.inspect(|_| self.left -= footprint(len)),
            }
        }
    }

    /// Hears that the call has dropped blocks of this footprint.
    pub(crate) fn forget(&mut self, bytes: usize) {
        self.total -= bytes;
    }
}

impl Drop for Grant<'_> {
    fn drop(&mut self) {
        if self.left > 0 {
            self.pool.shared.update(|books| books.used.now -= self.left);
        }
    }
}
