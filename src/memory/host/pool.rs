//! The host pool itself, and how its cache is filled ahead of need and released.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::region::{NewRegion, RegionAllocator};
use super::state::{HostState, Region, SharedHostState};
use super::{HostBlock, HostKind};
use crate::completion::CallId;
use crate::driver::SharedDriver;
use crate::error::{Error, MemoryKind, Result};
use crate::memory::accounting::Accounting;
use crate::memory::reaper::ReaperWaker;
use crate::memory::{Activity, MemoryUsage, Permit, PinStatus, Process, ProcessBudgets, WaitQueue};
use crate::settings::Settings;
use crate::system::sync::atomic::{AtomicUsize, Ordering};
use crate::system::{HUGE_PAGE, Workers, page_size};
use crate::tuning::Tuning;

pub(crate) struct HostPool {
    pub(super) driver: SharedDriver,
    pub(super) state: Arc<SharedHostState>,
    pub(super) activity: Arc<Activity>,
    pub(super) process: Arc<Process>,
    pub(in crate::memory) tuning: Tuning,
    /// The time of the latest pin, if the driver refused it.
    pub(super) last_refused_pin: Mutex<Option<Instant>>,
    /// The length of the longest region that `reserve` has provided. Blocks of any size may use such a region.
    pub(super) longest_reserved: AtomicUsize,
    /// This is held while regions are released, so that nobody is refused room that is about to be free.
    pub(super) releasing: Mutex<()>,
}

/// A way to choose the next idle region to release: [`HostState::remove_idle`] takes any, and
/// [`HostState::remove_unreserved`] leaves what is reserved.
pub(super) type RemoveRegion = fn(&mut HostState, HostKind) -> Option<Region>;

impl HostPool {
    pub(in crate::memory) fn new(
        driver: &SharedDriver,
        settings: &Settings,
        tuning: &Tuning,
        budgets: &ProcessBudgets,
        reaper: &Arc<ReaperWaker>,
        accounting: &Arc<Accounting>,
        activity: &Arc<Activity>,
    ) -> Self {
        Self {
            driver: driver.clone(),
            state: Arc::new(SharedHostState::new(settings, budgets, reaper, accounting)),
            activity: activity.clone(),
            process: budgets.process.clone(),
            tuning: *tuning,
            last_refused_pin: Mutex::default(),
            longest_reserved: AtomicUsize::new(0),
            releasing: Mutex::default(),
        }
    }

    /// Allocates the staging ring's block in a region of its own with no slack, pinned if that can be had.
    pub(crate) fn allocate_ring(&self, len: usize, workers: &Workers) -> Result<HostBlock> {
        let mut allocator = RegionAllocator::new(self);
        let mut region = allocator
            .allocate(len, page_size(), HostKind::Pinned)
            .or_else(|| allocator.allocate(len, page_size(), HostKind::Ordinary))
            .ok_or_else(|| self.out_of_memory(len, HostKind::Ordinary))?;
        region.start_touching(workers);
        let whole = region.len();
        let (mut blocks, _) = region.finish(&[whole]);
        let block = blocks.remove(0);
        let kind = if block.is_pinned() { HostKind::Pinned } else { HostKind::Ordinary };
        self.state.lock().note_ring(block.address(), whole, kind);
        Ok(block)
    }

    /// Makes sure that the cache can serve a block of `len` bytes, or smaller ones of that sum. The pool
    /// keeps that much until [`Self::trim`].
    pub(crate) fn reserve(
        &self,
        permit: &mut Permit,
        len: usize,
        kind: HostKind,
        workers: &Workers,
    ) -> Result<()> {
        let cached = self.state.lock().heap(kind).largest_free();
        if cached >= len {
            self.longest_reserved.fetch_max(cached, Ordering::Relaxed);
        } else {
            if !self.queue().is_turn_of(permit.call) {
                return Err(self.out_of_memory(len, kind));
            }
            let mut allocator = RegionAllocator::new(self);
            let region = allocator.allocate(len, HUGE_PAGE, kind);
            permit.refused_by_accountant =
                allocator.was_refused_by_accountant.then_some(MemoryKind::Host);
            let mut region = region.ok_or_else(|| self.out_of_memory(len, kind))?;
            self.longest_reserved.fetch_max(region.len(), Ordering::Relaxed);
            region.start_touching(workers);
            let (_, pinned) = region.finish(&[]);
            pinned?;
        }
        let mut state = self.state.lock();
        let reserved = state.reserved(kind);
        *reserved = len.max(*reserved);
        Ok(())
    }

    pub(in crate::memory) fn has_deferred(&self) -> bool {
        self.state.lock().deferred > 0
    }

    /// Pins one idle region whose pinning was deferred, and returns whether it could.
    pub(in crate::memory) fn pin_deferred(&self) -> bool {
        // The region is in no heap while it is pinned, and nobody may be refused its room meanwhile.
        let _releasing = self.releasing.lock();
        let Some(mapping) = self.state.lock().promote_deferred() else { return false };
        let (_, pinned) = NewRegion::new(self, mapping, HostKind::Pinned).finish(&[]);
        pinned.is_ok()
    }

    /// Returns whether pinning `len` bytes would long stall any transfers but the caller's own.
    pub(super) fn would_stall(&self, len: usize, own_transfers: usize) -> bool {
        len > self.tuning.disruptive_pin
            && self.activity.has_others(own_transfers, self.tuning.shared_device_period)
    }

    /// Leases the region at this address if it can. Returns `None` if the pool does not have it pinned.
    pub(in crate::memory) fn lease(&self, address: usize) -> Option<PinStatus> {
        self.state.lock().lease(address)
    }

    pub(in crate::memory) fn queue(&self) -> &WaitQueue {
        &self.state.queue
    }

    /// Returns the usage of pinned and ordinary memory together.
    pub(crate) fn total_usage(&self) -> MemoryUsage {
        self.state.lock().total.usage()
    }

    pub(crate) fn pinned_usage(&self) -> MemoryUsage {
        self.state.lock().pinned.usage()
    }

    pub(super) fn out_of_memory(&self, asked: usize, kind: HostKind) -> Error {
        self.state.lock().out_of_memory(asked, 0, kind)
    }
}

// These methods give memory back.
impl HostPool {
    /// Gives back the gaps between results, if that makes room for `bytes`. Returns whether another attempt
    /// may fare better than the one that began at `trims_before`, also because another call gave gaps back.
    pub(crate) fn make_room(&self, call: CallId, bytes: usize, trims_before: usize) -> bool {
        if !self.queue().is_turn_of(call) {
            return false;
        }
        // Each region of a claim is rounded up.
        let rounding = bytes / self.tuning.shared_region * HUGE_PAGE + page_size();
        let room = self.state.lock().obtainable(HostKind::Ordinary);
        let least = bytes.saturating_sub(room);
        let most = bytes.saturating_add(rounding).saturating_sub(room);
        if self.release_gaps(least, most) {
            return true;
        }
        for pool in &self.competing_pools(bytes, HostKind::Ordinary) {
            if pool.release_gaps(least, most) {
                return true;
            }
        }
        self.process.trimmed_regions() != trims_before
    }

    /// Gives back cached memory after an accountant has refused `asked` bytes. Returns whether there was any.
    pub(crate) fn release_for_accountant(&self, refused: MemoryKind, asked: usize) -> Result<bool> {
        // What the user has reserved on the host gives way only to host memory.
        if refused == MemoryKind::Device {
            return self.release_cache(&HostKind::BOTH, HostState::remove_unreserved);
        }
        Ok(self.release_cache(&HostKind::BOTH, HostState::remove_idle)?
            || (refused == MemoryKind::Host && self.release_gaps(asked, asked)))
    }

    /// Releases every idle region, reserved or not, and the gaps of the regions that are mostly empty.
    pub(crate) fn trim(&self) -> Result<()> {
        self.longest_reserved.store(0, Ordering::Relaxed);
        for kind in HostKind::BOTH {
            *self.state.lock().reserved(kind) = 0;
        }
        let cache = self.release_cache(&HostKind::BOTH, HostState::remove_idle);
        let gaps = self.release_sparse_regions();
        cache.and(gaps)
    }

    /// Trims the pool of an idle device, but keeps what is reserved.
    pub(in crate::memory) fn release_unreserved(&self) -> Result<()> {
        self.release_cache(&HostKind::BOTH, HostState::remove_unreserved)?;
        // The reserved memory may be the very gaps between results.
        let reserved = HostKind::BOTH.map(|kind| *self.state.lock().reserved(kind));
        if reserved == [0, 0] { self.release_sparse_regions() } else { Ok(()) }
    }

    /// Releases the idle regions of these kinds that `remove` chooses. Returns whether there were any.
    pub(super) fn release_cache(&self, kinds: &[HostKind], remove: RemoveRegion) -> Result<bool> {
        let _releasing = self.releasing.lock();
        let mut has_released = false;
        for &kind in kinds {
            loop {
                let Some(region) = remove(&mut self.state.lock(), kind) else { break };
                self.release_region(region)?;
                has_released = true;
            }
        }
        Ok(has_released)
    }

    /// Unpins and unmaps an idle region. If the driver will not unpin it, it goes back into its heap.
    pub(super) fn release_region(&self, region: Region) -> Result<()> {
        let Region { mapping, kind } = region;
        let len = mapping.len();
        let unpinned = match kind {
            // SAFETY: The pool pinned it, and no block of it is in use, so no copy or kernel uses it either.
            HostKind::Pinned => unsafe { self.driver.unpin(mapping.address()) },
            HostKind::Ordinary => Ok(()),
        };
        match unpinned {
            Ok(()) => drop(mapping),
            // SAFETY: No block of it is in use, so nothing relies on its contents.
            Err(Error::DeviceLost { .. }) => unsafe { mapping.abandon() },
            Err(error) => {
                self.state.add_region(Region { mapping, kind }, &[]);
                return Err(error);
            }
        }
        self.state.release_budget(len, kind);
        Ok(())
    }

    /// Returns the process's other pools, if they hold room that this many bytes need.
    pub(super) fn competing_pools(&self, bytes: usize, kind: HostKind) -> Vec<Arc<Self>> {
        if !self.state.lock().is_crowded_out(bytes, kind) {
            return Vec::new();
        }
        let mut pools = self.process.pools();
        pools.retain(|pool| !Arc::ptr_eq(&pool.state, &self.state));
        pools
    }
}

impl Drop for HostPool {
    fn drop(&mut self) {
        // The reaper has tried to unpin every region that is still pinned here, and the driver would not.
        self.abandon_untrimmed();
        loop {
            let Some(region) = self.state.lock().remove_idle(HostKind::Pinned) else { break };
            self.state.release_budget(region.mapping.len(), HostKind::Pinned);
            // SAFETY: The region is idle, so nothing relies on its contents.
            unsafe { region.mapping.abandon() };
        }
    }
}
