//! Allocating device memory: first from the budget, and then from the driver.

use std::mem;

use super::state::DroppedBlock;
use super::{DeviceBlock, DevicePool};
use crate::completion::{CallOptions, Role, WhenShort};
use crate::driver::{OUT_OF_MEMORY, StreamId};
use crate::error::{Error, MemoryKind, Result};
use crate::memory::{Permit, footprint};
use crate::system::sync::atomic::Ordering;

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
            match self.queue().turn_of(permit.call) {
                // A call that has waited takes at once all that it waited for, or others might take it.
                Some(awaited) => more = more.max(awaited),
                None if self.queue().is_only_draining(self.unused().saturating_sub(more)) => {}
                None => {
                    permit.refused_by_queue = Some(MemoryKind::Device);
                    return Err(self.out_of_memory(more, 0));
                }
            }
        }
        let asked = permit.granted.saturating_add(more);
        while let Err(free) = self.state.take(more) {
            // Another thread may have collected the dropped blocks first.
            if !self.wait_for_pending(more - free, &permit.options)? && self.unused() <= free {
                return Err(self.out_of_memory(asked, permit.granted + free));
            }
        }
        if !self.state.accounting.try_grow(MemoryKind::Device, more) {
            permit.refused_by_accountant = Some(MemoryKind::Device);
            self.state.lock().used.now -= more;
            // The first waiter may have seen these bytes as taken.
            self.queue().wake_first();
            return Err(self.out_of_memory(asked, permit.granted));
        }
        self.state.lock().note_peak();
        if must_queue {
            self.queue().note_served(permit.call);
        }
        permit.has_passed_device_queue = true;
        permit.granted += more;
        permit.unspent += more;
        permit.device_pool.get_or_insert_with(|| self.state.clone());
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
            if self.wait_for_pending(len.saturating_sub(free + cached), &permit.options)? {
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

    /// Allocates without regard to the budget, which a [`Permit`] must already have.
    fn allocate_from_driver(&self, len: usize, stream: Option<&StreamId>) -> Result<DeviceBlock> {
        // A small transfer reuses the most recently dropped block when the sizes match, which saves two of
        // its four driver calls. That is safe only for a block that was allocated on its user's stream: the
        // stream was drained or fenced, so the allocation is known to be complete.
        let is_reusable = stream.is_some() && len <= self.tuning.reused_block;
        let suits = |block: &mut DroppedBlock| is_reusable && block.is_reusable && block.len == len;
        let reused = self.state.lock().to_free.pop_if(suits);
        // Dropped blocks count as free at once, so the driver must have them before it allocates.
        self.try_free_dropped();
        if let Some(DroppedBlock { address, .. }) = reused {
            return Ok(DeviceBlock::new(&self.state, address, len, None, is_reusable));
        }
        let address = self.driver.allocate(len, stream.unwrap_or(&self.stream))?;
        if stream.is_none() {
            self.allocations_on_stream.fetch_add(1, Ordering::Release);
        }
        self.keep_within_budget();
        Ok(DeviceBlock::new(&self.state, address, len, None, is_reusable))
    }

    /// Trims the driver's pool if it has passed the budget. It may grow although it has enough cached, if
    /// the cached pieces do not suit.
    fn keep_within_budget(&self) {
        let budget = self.state.budget;
        if budget >= self.driver.info().total_memory() {
            return;
        }
        let held = self.driver.pool_bytes().unwrap_or(0);
        if held > budget.max(self.held_after_trim.load(Ordering::Relaxed)) {
            // If this fails, the reaper will try again.
            let _ = self.shrink_to(budget);
        }
    }

    /// Returns the bytes that the GPU has free, and those that the driver's pool has cached. The caller's
    /// `unspent` bytes count as used, but the driver has not handed them out.
    fn free_and_cached(&self, unspent: usize) -> (usize, usize) {
        let allocated = self.state.lock().used.now - unspent;
        let held = self.driver.pool_bytes().unwrap_or(0);
        (self.driver.free_bytes().unwrap_or(0), held.saturating_sub(allocated))
    }

    /// Empties the driver's cache, and returns whether that gave anything back. The driver's pool can be at
    /// its limit with freed pieces that are each too short, or whose frees it has not seen finish.
    fn close_gaps(&self) -> Result<bool> {
        let held = self.driver.pool_bytes()?;
        self.shrink_to(0)?;
        Ok(self.driver.pool_bytes()? < held)
    }

    /// Waits for some of the work on dropped blocks, if those could make up the `missing` bytes. Returns
    /// whether it is worth asking again. To a user that memory is free, so refusing would be a matter of luck.
    fn wait_for_pending(&self, missing: usize, options: &CallOptions) -> Result<bool> {
        self.fence_exported();
        let Some(fence) = self.state.lock().fence_towards(missing) else {
            return Ok(false);
        };
        let unused = self.unused();
        self.collect();
        if self.unused() <= unused {
            // A call that may wait for memory does so in the queue instead.
            if options.when_short != WhenShort::Fail {
                return Ok(false);
            }
            options.wait_for(&fence)?;
            self.collect();
        }
        self.try_free_dropped();
        Ok(true)
    }
}
