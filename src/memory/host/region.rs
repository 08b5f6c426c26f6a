//! A new region's way into the pool: past the budgets, then mapped, touched, pinned and put into a heap.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use super::pool::RemoveRegion;
use super::state::{Admission, HostState, Region};
use super::{HostBlock, HostKind, HostPool};
use crate::error::{MemoryKind, Result};
use crate::observe::operation;
use crate::system::{Mapping, Touching, Workers, page_size};

/// The source of the new regions for one request.
pub(super) struct RegionAllocator<'pool> {
    pool: &'pool HostPool,
    /// Whether the application's accountant has refused any region that the budgets allowed.
    pub(super) was_refused_by_accountant: bool,
}

impl<'pool> RegionAllocator<'pool> {
    pub(super) fn new(pool: &'pool HostPool) -> Self {
        Self { pool, was_refused_by_accountant: false }
    }

    /// Returns a region of `len` bytes, rounded up to a multiple of `unit` if the budgets have the room.
    pub(super) fn allocate(
        &mut self,
        len: usize,
        unit: usize,
        kind: HostKind,
    ) -> Option<NewRegion<'pool>> {
        let pool = self.pool;
        let needed = len.checked_next_multiple_of(page_size())?;
        let ideal = len.checked_next_multiple_of(unit)?;
        if kind == HostKind::Pinned {
            // An idle ordinary region has its pages already, so pinning it beats mapping a new one.
            let longest = ideal.saturating_mul(pool.tuning.max_promotion_factor);
            let promoted = pool.state.lock().promote(needed, longest);
            if let Some(mapping) = promoted {
                return Some(NewRegion::new(pool, mapping, kind));
            }
        }
        let len = self.admit(needed, ideal, kind)?;
        let Ok(mapping) = Mapping::for_this_process(len) else {
            pool.state.release_budget(len, kind);
            return None;
        };
        Some(NewRegion { is_fresh: true, ..NewRegion::new(pool, Arc::new(mapping), kind) })
    }

    /// Charges the budgets for a region, and returns its length. To make room it releases this pool's cache,
    /// and then those of the process's other devices.
    fn admit(&mut self, needed: usize, ideal: usize, kind: HostKind) -> Option<usize> {
        if let Some(len) = self.admit_within_pool(needed, ideal, kind) {
            return Some(len);
        }
        let mut others = self.pool.competing_pools(needed, HostKind::Ordinary);
        let mut kinds = &HostKind::BOTH[..];
        if others.is_empty() && kind == HostKind::Pinned {
            others = self.pool.competing_pools(needed, HostKind::Pinned);
            kinds = &[HostKind::Pinned];
        }
        // What the others have reserved gives way only to ordinary memory, which has nothing to fall back to.
        let remove: RemoveRegion = match kind {
            HostKind::Ordinary => HostState::remove_idle,
            HostKind::Pinned => HostState::remove_unreserved,
        };
        for other in &others {
            if other.release_cache(kinds, remove).unwrap_or(false)
                && let Some(len) = self.admit_within_pool(needed, ideal, kind)
            {
                return Some(len);
            }
        }
        None
    }

    fn admit_within_pool(&mut self, needed: usize, ideal: usize, kind: HostKind) -> Option<usize> {
        let pool = self.pool;
        let _releasing = pool.releasing.lock();
        let len = loop {
            let admission = pool.state.lock().admit(needed, ideal, kind);
            match admission {
                Admission::Granted(len) => break len,
                Admission::ReleaseFirst(region) => pool.release_region(region).ok()?,
                Admission::Refused => return None,
            }
        };
        if !pool.state.accounting.try_grow(MemoryKind::Host, len) {
            pool.state.lock().refund(len, kind);
            self.was_refused_by_accountant = true;
            return None;
        }
        Some(len)
    }
}

/// A region that counts against the budgets but is in no heap yet.
pub(super) struct NewRegion<'pool> {
    // The first three fields drop in this order, so that no room is free before its memory is.
    touching: Option<Touching>,
    mapping: Arc<Mapping>,
    budget: BudgetGuard<'pool>,
    /// Whether the region stays ordinary for now, and the reaper or a later claim is to pin it.
    pub(super) is_deferred: bool,
    /// Whether the region was just mapped, and so has no pages yet.
    pub(super) is_fresh: bool,
}

/// A region's share of the budgets, which goes back on drop unless the region has reached a heap.
struct BudgetGuard<'pool> {
    pool: &'pool HostPool,
    len: usize,
    kind: HostKind,
}

impl Drop for BudgetGuard<'_> {
    fn drop(&mut self) {
        self.pool.state.release_budget(self.len, self.kind);
    }
}

impl<'pool> NewRegion<'pool> {
    /// Wraps a mapping for which the budgets of this kind are already charged.
    pub(super) fn new(pool: &'pool HostPool, mapping: Arc<Mapping>, kind: HostKind) -> Self {
        let budget = BudgetGuard { pool, len: mapping.len(), kind };
        Self { touching: None, mapping, budget, is_deferred: false, is_fresh: false }
    }

    pub(super) fn len(&self) -> usize {
        self.mapping.len()
    }

    pub(super) fn will_pin(&self) -> bool {
        self.budget.kind == HostKind::Pinned
    }

    /// Has the workers fault the pages in, and does not wait for them.
    pub(super) fn start_touching(&mut self, workers: &Workers) {
        // SAFETY: Nobody gets the memory before `finish`, which waits for the workers.
        self.touching = Some(unsafe { workers.touch(&self.mapping) });
    }

    /// Leaves a region that was to be pinned ordinary for now.
    pub(super) fn defer_pin(&mut self) {
        self.budget.pool.state.lock().demote(self.len());
        self.budget.kind = HostKind::Ordinary;
        self.is_deferred = true;
    }

    /// Defers the pin if it would stall other transfers. Touching takes long enough for some to turn up, so
    /// this waits for it before it asks.
    pub(super) fn defer_pin_if_busy(&mut self, own_transfers: usize) {
        drop(self.touching.take());
        if self.will_pin() && self.budget.pool.would_stall(self.len(), own_transfers) {
            self.defer_pin();
        }
    }

    /// Pins the region if it is to be pinned, puts it into its heap, and hands out blocks of these lengths.
    /// Also returns the outcome of the pin. If that failed, the blocks are ordinary memory.
    pub(super) fn finish(self, lens: &[usize]) -> (Vec<HostBlock>, Result<()>) {
        let Self { touching, mapping, budget, is_deferred, .. } = self;
        let BudgetGuard { pool, mut kind, len } = *ManuallyDrop::new(budget);
        drop(touching);
        let mut pinned = Ok(());
        if kind == HostKind::Pinned {
            let _pinning = operation!("pin", bytes = len).entered();
            // SAFETY: The pool unpins a region before it unmaps it.
            pinned = unsafe { pool.driver.pin(mapping.address(), len) };
            *pool.last_refused_pin.lock() = pinned.is_err().then(Instant::now);
        }
        if pinned.is_err() {
            pool.state.lock().demote(len);
            kind = HostKind::Ordinary;
        }
        if is_deferred {
            pool.state.lock().deferred += len;
        }
        (pool.state.add_region(Region { mapping, kind }, lens), pinned)
    }
}
