//! The device pool itself, and how it takes dropped blocks back and shrinks.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, ReentrantMutex};

use super::DeviceBlock;
use super::state::{DroppedBlock, SharedDeviceState};
use crate::completion::{Fence, Health};
use crate::driver::{Event, SharedDriver, Stream, StreamId};
use crate::error::{Error, MemoryKind, Result};
use crate::memory::accounting::Accounting;
use crate::memory::reaper::ReaperWaker;
use crate::memory::spill::SpillLru;
use crate::memory::{MemoryUsage, Permit, PinStatus, Process, WaitQueue};
use crate::settings::Settings;
use crate::system::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use crate::tuning::Tuning;

pub(crate) struct DevicePool {
    pub(super) driver: SharedDriver,
    /// This stream carries every free and most allocations, and no other work.
    pub(super) stream: Stream,
    pub(super) allocations_on_stream: AtomicU64,
    /// This is held while freeing, so that an allocation never overtakes a free that is under way.
    freeing: Mutex<()>,
    /// This is held while exported blocks get their fence, so that nobody misses them meanwhile.
    fencing: Mutex<()>,
    /// This is held while owners are dropped, so that a second caller returns only once they are.
    dropping_owners: ReentrantMutex<()>,
    /// The bytes that the driver's pool held after the last trim. Another trim would not get below that.
    pub(super) held_after_trim: AtomicUsize,
    pub(crate) spillable: SpillLru,
    /// The bytes that the driver's pool may keep beyond what was needed lately.
    cache: usize,
    pub(super) tuning: Tuning,
    process: Arc<Process>,
    pub(super) state: Arc<SharedDeviceState>,
}

/// The bytes of the budget that a call could have.
pub(crate) struct Room {
    pub(crate) unused: usize,
    /// The bytes that are in use, but would be free after a wait or a spill.
    pub(crate) reclaimable: usize,
}

impl DevicePool {
    pub(in crate::memory) fn new(
        driver: &SharedDriver,
        settings: &Settings,
        tuning: &Tuning,
        process: &Arc<Process>,
        reaper: &Arc<ReaperWaker>,
        accounting: &Arc<Accounting>,
    ) -> Result<Self> {
        let state = SharedDeviceState::new(settings.device_budget, tuning, reaper, accounting);
        Ok(Self {
            driver: driver.clone(),
            stream: Stream::new(driver)?,
            allocations_on_stream: AtomicU64::new(0),
            freeing: Mutex::default(),
            fencing: Mutex::default(),
            dropping_owners: ReentrantMutex::default(),
            held_after_trim: AtomicUsize::new(0),
            spillable: SpillLru::default(),
            cache: settings.device_cache,
            tuning: *tuning,
            process: process.clone(),
            state: Arc::new(state),
        })
    }

    /// Makes a block over foreign memory, which is outside the budget. `len` must not be zero.
    pub(crate) fn adopt(
        &self,
        address: u64,
        len: usize,
        owner: Box<dyn Send + Sync>,
    ) -> Result<DeviceBlock> {
        // The memory may be a download's result, which kernels can read only while it is pinned.
        let owner = match self.process.lease(address as usize) {
            PinStatus::Leased(lease) => Box::new((lease, owner)),
            PinStatus::NotInPool => owner,
            PinStatus::Unpinning => {
                let reason = format!("the memory at {address:#x} is being unpinned");
                return Err(Error::invalid_argument(reason));
            }
        };
        let end = address.checked_add(len as u64).filter(|&end| address > 0 && end < 1 << 60);
        let Some(end) = end else {
            let reason = format!("no memory has {len} bytes at {address:#x}");
            return Err(Error::invalid_argument(reason));
        };
        self.driver.admit_foreign(address..end)?;
        self.state.lock().foreign += 1;
        Ok(DeviceBlock::new(&self.state, address, len, Some(owner), false))
    }

    pub(crate) fn owns(&self, block: &DeviceBlock) -> bool {
        Arc::ptr_eq(&self.state, &block.pool)
    }

    /// Makes `stream` wait for the pool's allocations since `seen`, and updates `seen`.
    pub(crate) fn order_after_allocations(
        &self,
        stream: &StreamId,
        event: &Event,
        seen: &mut u64,
    ) -> Result<()> {
        let allocations = self.allocations_on_stream.load(Ordering::Acquire);
        if allocations != *seen {
            self.driver.record(event, &self.stream)?;
            self.driver.stream_wait(stream, event)?;
            *seen = allocations;
        }
        Ok(())
    }

    /// Makes a cheap driver call, so that `health` learns of it if the device is lost.
    pub(crate) fn check_for_loss(&self, health: &Health) {
        let passed = Fence::record(&self.driver, &self.stream).and_then(|fence| fence.has_passed());
        if let Err(error) = passed {
            health.note(&error);
        }
    }

    pub(crate) fn usage(&self) -> MemoryUsage {
        self.collect_pending();
        let held = self.driver.pool_bytes().unwrap_or(0);
        self.state.lock().used.usage(held, self.state.budget)
    }

    /// Returns what a call could have. It asks the driver nothing, and so never waits for the device.
    pub(crate) fn room(&self) -> Room {
        // This is read first, so that a table that is moving to the host may count twice, but is never missed.
        let spillable = self.spillable.bytes();
        let state = self.state.lock();
        Room {
            unused: self.state.budget - state.used.now,
            reclaimable: spillable + state.dropped_bytes(),
        }
    }

    pub(crate) fn unused(&self) -> usize {
        self.state.budget - self.state.lock().used.now
    }

    /// Returns whether every block is back, and every foreign block's owner is dropped.
    pub(in crate::memory) fn is_unused(&self) -> bool {
        let state = self.state.lock();
        state.used.now == 0 && state.foreign == 0
    }

    pub(in crate::memory) fn queue(&self) -> &WaitQueue {
        &self.state.queue
    }

    pub(crate) fn can_ever_hold(&self, bytes: usize) -> bool {
        bytes <= self.state.budget.min(self.driver.info().total_memory())
    }

    pub(crate) fn out_of_memory(&self, asked: usize, free: usize) -> Error {
        let can_fit = self.can_ever_hold(asked);
        Error::out_of_memory(MemoryKind::Device, asked, free, self.state.budget, can_fit)
    }
}

// These methods take dropped blocks through the steps that the module's comment lists.
impl DevicePool {
    /// Fences dropped exports during a user's call, which is the safest moment for that.
    /// It does not wait for the device. Where the driver would, it leaves the fence to the reaper.
    pub(crate) fn fence_exports_in_call(&self) {
        if !self.state.has_exported.load(Ordering::Relaxed) {
            return;
        }
        let mut state = self.state.lock();
        let interval = self.tuning.export_fence_interval;
        if !self.driver.can_record_all() {
            state.export_fence_due = state.export_fence_due.map(|_| Instant::now());
            drop(state);
            self.state.reaper.wake();
        } else if state.last_export_fence.is_none_or(|at| at.elapsed() >= interval) {
            drop(state);
            self.fence_exported();
        }
    }

    /// Returns when the reaper is to fence dropped exports, if there are any.
    pub(in crate::memory) fn export_fence_due(&self) -> Option<Instant> {
        self.state.lock().export_fence_due
    }

    /// Makes dropped exports wait for all the work that the device has at this moment, since their
    /// consumers send no event back. Before CUDA 12.5 this waits for the whole device.
    pub(in crate::memory) fn fence_exported(&self) {
        let _fencing = self.fencing.lock();
        let mut state = self.state.lock();
        let mut blocks = mem::take(&mut state.exported);
        if state.export_fence_due.take().is_some() {
            state.last_export_fence = Some(Instant::now());
        }
        self.state.has_exported.store(false, Ordering::Relaxed);
        drop(state);
        if blocks.is_empty() {
            return;
        }
        match Fence::record_all(&self.driver) {
            Ok(fence) => {
                for block in &mut blocks {
                    block.fences.push(fence.clone());
                }
            }
            // Nothing runs on a lost device, so the blocks need no fence.
            Err(Error::DeviceLost { .. }) => {}
            Err(_) => {
                self.state.update(|state| {
                    state.list_exported(blocks);
                    self.state.has_exported.store(true, Ordering::Relaxed);
                });
                return;
            }
        }
        self.state.update(|state| {
            for block in blocks {
                state.take_back_fenced(block);
            }
        });
    }

    pub(in crate::memory) fn has_pending(&self) -> bool {
        self.state.lock().has_pending()
    }

    /// Fences dropped exports, and then takes back the dropped blocks whose work is done.
    pub(crate) fn collect(&self) {
        self.fence_exported();
        self.collect_pending();
    }

    /// Takes back the pending blocks whose work is done. It never waits for the device.
    pub(in crate::memory) fn collect_pending(&self) {
        self.collect_oldest(usize::MAX);
    }

    /// Queries the `count` oldest fences of pending blocks, again and again until none of them has passed.
    fn collect_oldest(&self, count: usize) {
        loop {
            let mut fences = self.state.lock().pending_fences(count);
            fences.retain(|fence| fence.is_over());
            if fences.is_empty() {
                return;
            }
            self.state.update(|state| {
                for fence in &fences {
                    state.note_passed(fence);
                }
            });
        }
    }

    /// Frees the dropped blocks that nothing uses. A free that fails is tried again later.
    pub(in crate::memory) fn try_free_dropped(&self) {
        let _ = self.free_dropped();
    }

    /// Frees the dropped blocks that nothing uses. After a failure, the rest wait for the next call.
    fn free_dropped(&self) -> Result<()> {
        // Behind one long kernel, querying every fence would make each call slower than the last.
        self.collect_oldest(1);
        let _freeing = self.freeing.lock();
        let mut outcome = Ok(());
        loop {
            let Some(block) = self.state.lock().to_free.pop() else { return outcome };
            // SAFETY: The block is dropped and the host has seen all work on it finish. Its allocation either
            // came earlier on this stream or was waited for too.
            match unsafe { self.driver.free(block.address, block.len, &self.stream) } {
                Ok(()) => {}
                Err(lost @ Error::DeviceLost { .. }) => outcome = Err(lost),
                Err(error) => {
                    self.state.lock().to_free.push(block);
                    return Err(error);
                }
            }
        }
    }

    /// Drops the owners of foreign blocks that nothing uses, and returns whether there were any. That runs
    /// users' destructors, which may call back into the pool.
    pub(in crate::memory) fn drop_owners(&self) -> bool {
        let _dropping = self.dropping_owners.lock();
        let blocks = mem::take(&mut self.state.lock().to_release);
        let count = blocks.len();
        for DroppedBlock { address, len, mut owner, .. } in blocks {
            let mut release = || drop(catch_unwind(AssertUnwindSafe(|| drop(owner.take()))));
            self.driver.dismiss_foreign(address..address + len as u64, &mut release);
            // Once the process is exiting, the driver does not call `release`, and the owner is leaked.
            mem::forget(owner);
        }
        self.state.lock().foreign -= count;
        if count > 0 {
            // The reaper may be waiting for these last blocks before it ends.
            self.state.reaper.wake();
        }
        count > 0
    }
}

// These methods set how much the driver's pool keeps cached.
impl DevicePool {
    /// Caches `bytes` beyond what is in use, and keeps the pool that large until [`Self::trim`].
    pub(crate) fn reserve(&self, permit: &mut Permit, bytes: usize) -> Result<()> {
        let block = self.allocate(permit, bytes, None)?;
        self.state.update(|state| state.reserved = state.reserved.max(state.used.now));
        drop(block);
        self.free_dropped()
    }

    /// Gives back all that is cached and not reserved.
    pub(in crate::memory) fn release_unreserved(&self) -> Result<()> {
        let reserved = self.state.lock().reserved;
        self.shrink_to(reserved)
    }

    /// Gives back all that is cached, reserved or not.
    pub(crate) fn trim(&self) -> Result<()> {
        self.fence_exported();
        self.trim_without_fencing()
    }

    /// Trims like [`Self::trim`], but leaves the dropped exports that have no fence yet.
    pub(in crate::memory) fn trim_without_fencing(&self) -> Result<()> {
        self.state.lock().reserved = 0;
        let shrunk = self.shrink_to(0);
        // An owner may have held blocks of the pool.
        if self.drop_owners() { self.shrink_to(0) } else { shrunk }
    }

    /// Gives back what was not needed since the last decay. Returns true if another would give nothing more.
    pub(in crate::memory) fn decay(&self) -> bool {
        let mut state = self.state.lock();
        let used = state.used.now;
        let needed = mem::replace(&mut state.recent_peak, used);
        let keep = state.reserved.max(needed.saturating_add(self.cache)).min(self.state.budget);
        drop(state);
        let is_oversized = self.driver.pool_bytes().is_ok_and(|held| held > keep);
        let shrunk = if is_oversized { self.shrink_to(keep) } else { self.free_dropped() };
        match shrunk {
            Ok(()) => needed == used,
            Err(error) => matches!(error, Error::DeviceLost { .. }),
        }
    }

    pub(super) fn shrink_to(&self, keep: usize) -> Result<()> {
        self.collect_pending();
        self.free_dropped()?;
        // The driver releases only memory whose free the host has seen finish.
        self.driver.synchronize(&self.stream)?;
        self.driver.trim(keep)?;
        self.held_after_trim.store(self.driver.pool_bytes()?, Ordering::Relaxed);
        Ok(())
    }
}
