//! Device memory: a budget and deferred frees, over the driver's stream-ordered pool.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, ReentrantMutex};

use super::accounting::Accounting;
use super::bell::Bell;
use super::device_books::{Leftover, Shared};
use super::spill::SpillLru;
use super::wait_queue::WaitQueue;
use super::{DeviceBlock, MemoryUsage, Permit, PinStatus, Process};
use crate::completion::{CallOptions, Fence, Health, WhenShort};
use crate::driver::{Event, SharedDriver, Stream, StreamId};
use crate::error::{Error, MemoryKind, Result};
use crate::settings::Settings;
use crate::system::Birth;
use crate::system::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use crate::tuning::Tuning;

/// A loop that drops an export in each round shares one fence among the rounds of this long.
const BETWEEN_EXPORT_FENCES: Duration = Duration::from_millis(10);

pub(crate) struct DevicePool {
    driver: SharedDriver,
    /// Carries every free and most allocations, and no other work.
    stream: Stream,
    allocations_on_stream: AtomicU64,
    /// Held while freeing, so that an allocation never overtakes a free that is under way.
    freeing: Mutex<()>,
    /// Held while exported blocks get their fence, so that nobody misses them meanwhile.
    fencing: Mutex<()>,
    /// Held while owners are dropped, so that a second caller returns only once they are.
    dropping_owners: ReentrantMutex<()>,
    /// What the driver's pool held after the last trim, which another would not lessen.
    untrimmable: AtomicUsize,
    pub(crate) spillable: SpillLru,
    cache: usize,
    reused_block: usize,
    process: Arc<Process>,
    pub(super) shared: Arc<Shared>,
}

/// The part of the budget that a call could have.
pub(crate) struct Room {
    pub(crate) unused: usize,
    /// In use, and free after a wait or a spill.
    pub(crate) reclaimable: usize,
}

impl DevicePool {
    pub(super) fn new(
        driver: &SharedDriver,
        settings: &Settings,
        tuning: &Tuning,
        process: &Arc<Process>,
        bell: &Arc<Bell>,
        accounting: &Arc<Accounting>,
    ) -> Result<Self> {
        let shared = Shared {
            books: Mutex::default(),
            budget: settings.device_budget,
            has_exported: AtomicBool::new(false),
            queue: WaitQueue::new(settings.device_budget),
            accounting: accounting.clone(),
            bell: bell.clone(),
            birth: Birth::here(),
        };
        Ok(Self {
            driver: driver.clone(),
            stream: Stream::new(driver)?,
            allocations_on_stream: AtomicU64::new(0),
            freeing: Mutex::default(),
            fencing: Mutex::default(),
            dropping_owners: ReentrantMutex::default(),
            untrimmable: AtomicUsize::new(0),
            spillable: SpillLru::default(),
            cache: settings.device_cache,
            reused_block: tuning.reused_block,
            process: process.clone(),
            shared: Arc::new(shared),
        })
    }

    /// Hands dropped blocks to the driver. A free that fails is tried again later.
    pub(super) fn recycle(&self) {
        let _ = self.free_returned();
    }

    /// Notes the device's loss, if the driver knows of it.
    pub(crate) fn check_for_loss(&self, health: &Health) {
        if let Err(error) =
            Fence::record(&self.driver, &self.stream).and_then(|fence| fence.has_passed())
        {
            health.note(&error);
        }
    }

    /// A block over foreign memory, which is outside the budget. `len` must not be zero.
    pub(crate) fn adopt(
        &self,
        address: u64,
        len: usize,
        owner: Box<dyn Send + Sync>,
    ) -> Result<DeviceBlock> {
        let end = address.checked_add(len as u64).filter(|&end| address > 0 && end < 1 << 60);
        let refusal =
            || Error::invalid_argument(format!("no memory has {len} bytes at {address:#x}"));
        // It may be a download's result, which kernels can read only while it is pinned.
        let owner = match self.process.lease(address as usize) {
            PinStatus::Leased(lease) => Box::new((lease, owner)),
            PinStatus::NotInPool => owner,
            PinStatus::Unpinning => {
                return Err(Error::invalid_argument(format!(
                    "the memory at {address:#x} is being unpinned"
                )));
            }
        };
        self.driver.admit_foreign(address..end.ok_or_else(refusal)?)?;
        self.shared.books.lock().foreign += 1;
        Ok(self.block(address, len, Some(owner), false))
    }

    pub(crate) fn owns(&self, block: &DeviceBlock) -> bool {
        Arc::ptr_eq(&self.shared, &block.pool)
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

    /// Caches `bytes` beyond what is in use, and keeps the pool that large until [`Self::trim`].
    pub(crate) fn reserve(&self, permit: &mut Permit, bytes: usize) -> Result<()> {
        let block = self.allocate(permit, bytes, None)?;
        self.shared.update(|books| books.floor = books.floor.max(books.used.now));
        drop(block);
        self.free_returned()
    }

    /// Gives back all that is cached and not reserved.
    pub(super) fn release_cache(&self) -> Result<()> {
        let floor = self.shared.books.lock().floor;
        self.shrink_to(floor)
    }

    pub(crate) fn trim(&self) -> Result<()> {
        self.fence_exported();
        self.trim_fenced()
    }

    /// The same, except that dropped exports are left until they have their fence.
    pub(super) fn trim_fenced(&self) -> Result<()> {
        self.shared.books.lock().floor = 0;
        let shrunk = self.shrink_to(0);
        // An owner may have held blocks of the pool.
        if self.drop_owners() { self.shrink_to(0) } else { shrunk }
    }

    /// The driver's pool can be at its limit with freed pieces that are each too short, or whose frees
    /// it has not seen finish. True if it gave any back.
    pub(super) fn close_gaps(&self) -> Result<bool> {
        let held = self.driver.pool_bytes()?;
        self.shrink_to(0)?;
        Ok(self.driver.pool_bytes()? < held)
    }

    /// Gives back what was not needed since the last call. True once there is nothing more to give.
    pub(super) fn decay(&self) -> bool {
        let mut books = self.shared.books.lock();
        let (used, floor) = (books.used.now, books.floor);
        let needed = mem::replace(&mut books.recent_peak, used);
        drop(books);
        let keep = floor.max(needed.saturating_add(self.cache)).min(self.shared.budget);
        let oversized = self.driver.pool_bytes().is_ok_and(|held| held > keep);
        let shrunk = if oversized { self.shrink_to(keep) } else { self.free_returned() };
        match shrunk {
            Ok(()) => needed == used,
            Err(error) => matches!(error, Error::DeviceLost { .. }),
        }
    }

    pub(super) fn has_lingering(&self) -> bool {
        self.shared.books.lock().has_lingering()
    }

    /// Asks which dropped blocks' work is done. Before CUDA 12.5 it can wait for the whole device.
    pub(crate) fn collect(&self) {
        self.fence_exported();
        self.collect_fenced();
    }

    /// The same, except that dropped exports are left until they have their fence.
    pub(super) fn collect_fenced(&self) {
        self.collect_oldest(usize::MAX);
    }

    /// Hears of a call that a user makes, which is the safest moment to fence dropped exports. It does not
    /// wait for the device: where the driver would, the janitor is told to.
    pub(crate) fn note_call(&self) {
        if !self.shared.has_exported.load(Ordering::Relaxed) {
            return;
        }
        let mut books = self.shared.books.lock();
        if !self.driver.can_record_all() {
            books.exported_due = books.exported_due.map(|_| Instant::now());
            drop(books);
            self.shared.bell.ring();
        } else if books.exported_fenced.is_none_or(|at| at.elapsed() >= BETWEEN_EXPORT_FENCES) {
            drop(books);
            self.fence_exported();
        }
    }

    /// When dropped exports are to be fenced in the background, if there are any.
    pub(super) fn exported_due(&self) -> Option<Instant> {
        self.shared.books.lock().exported_due
    }

    /// A consumer sends no event back, so its blocks wait for all the work that the device has now.
    pub(super) fn fence_exported(&self) {
        let _fencing = self.fencing.lock();
        let mut books = self.shared.books.lock();
        let mut blocks = mem::take(&mut books.exported);
        if books.exported_due.take().is_some() {
            books.exported_fenced = Some(Instant::now());
        }
        self.shared.has_exported.store(false, Ordering::Relaxed);
        drop(books);
        if blocks.is_empty() {
            return;
        }
        match Fence::record_all(&self.driver) {
            Ok(fence) => blocks.iter_mut().for_each(|block| block.fences.push(fence.clone())),
            Err(Error::DeviceLost { .. }) => {}
            Err(_) => {
                return self.shared.update(|books| {
                    books.list_exported(blocks);
                    self.shared.has_exported.store(true, Ordering::Relaxed);
                });
            }
        }
        self.shared.update(|books| blocks.into_iter().for_each(|it| books.take_back_fenced(it)));
    }

    /// Asks only as long as one of this many oldest fences has passed.
    fn collect_oldest(&self, fences: usize) {
        loop {
            let mut fences = self.shared.books.lock().awaited_fences(fences);
            fences.retain(|fence| fence.is_over());
            if fences.is_empty() {
                return;
            }
            self.shared.update(|books| fences.iter().for_each(|fence| books.pass(fence)));
        }
    }

    /// Runs users' destructors, which may call back into the pool. True if there were any.
    pub(super) fn drop_owners(&self) -> bool {
        let _dropping = self.dropping_owners.lock();
        let released = mem::take(&mut self.shared.books.lock().released);
        let count = released.len();
        for Leftover { address, len, mut owner, .. } in released {
            let mut release = || drop(catch_unwind(AssertUnwindSafe(|| drop(owner.take()))));
            self.driver.dismiss_foreign(address..address + len as u64, &mut release);
            // The driver runs nothing once the process is exiting.
            mem::forget(owner);
        }
        self.shared.books.lock().foreign -= count;
        if count > 0 {
            // The janitor may be waiting for these last ones.
            self.shared.bell.ring();
        }
        count > 0
    }

    /// After a failure, the rest wait for the next call.
    fn free_returned(&self) -> Result<()> {
        // Asking about them all would make each call slower than the last, behind one long kernel.
        self.collect_oldest(1);
        let _freeing = self.freeing.lock();
        let next = || self.shared.books.lock().returned.pop();
        let mut outcome = Ok(());
        while let Some(block) = next() {
            // SAFETY: its block is gone, so the host has seen all work on it finish, and its
            // allocation either came earlier on this stream or was waited for too.
            match unsafe { self.driver.free(block.address, block.len, &self.stream) } {
                Ok(()) => {}
                Err(lost @ Error::DeviceLost { .. }) => outcome = Err(lost),
                Err(error) => {
                    self.shared.books.lock().returned.push(block);
                    return Err(error);
                }
            }
        }
        outcome
    }

    pub(super) fn is_unused(&self) -> bool {
        let books = self.shared.books.lock();
        books.used.now == 0 && books.foreign == 0
    }

    pub(crate) fn usage(&self) -> MemoryUsage {
        self.collect_fenced();
        let held = self.driver.pool_bytes().unwrap_or(0);
        self.shared.books.lock().used.usage(held, self.shared.budget)
    }

    fn shrink_to(&self, keep: usize) -> Result<()> {
        self.collect_fenced();
        self.free_returned()?;
        // The driver releases only memory whose free the host has seen finish.
        self.driver.synchronize(&self.stream)?;
        self.driver.trim(keep)?;
        self.untrimmable.store(self.driver.pool_bytes()?, Ordering::Relaxed);
        Ok(())
    }

    /// Allocates without regard to the budget, which a [`Permit`] must already have.
    pub(super) fn allocate_from_driver(
        &self,
        len: usize,
        stream: Option<&StreamId>,
    ) -> Result<DeviceBlock> {
        // That spares a small transfer two of its four driver calls. Only a block that was made on its
        // user's stream is known to be made, as that stream was drained or fenced.
        let is_reusable = stream.is_some() && len <= self.reused_block;
        let is_alike = |block: &mut Leftover| is_reusable && block.is_reusable && block.len == len;
        let reused = self.shared.books.lock().returned.pop_if(is_alike);
        // Dropped blocks count as free at once, so the driver must have them before it allocates.
        self.recycle();
        if let Some(Leftover { address, .. }) = reused {
            return Ok(self.block(address, len, None, true));
        }
        let address = self.driver.allocate(len, stream.unwrap_or(&self.stream))?;
        if stream.is_none() {
            self.allocations_on_stream.fetch_add(1, Ordering::Release);
        }
        self.keep_within_budget();
        Ok(self.block(address, len, None, is_reusable))
    }

    /// The driver may grow its pool although it has enough cached, in pieces that do not suit.
    fn keep_within_budget(&self) {
        let budget = self.shared.budget;
        let held = || self.driver.pool_bytes().unwrap_or(0);
        if budget < self.driver.info().total_memory()
            && held() > budget.max(self.untrimmable.load(Ordering::Relaxed))
        {
            // The janitor will try again.
            let _ = self.shrink_to(budget);
        }
    }

    /// What the device and the driver's pool have to give, to a grant that has yet to allocate this.
    pub(super) fn free_and_cached(&self, unallocated: usize) -> (usize, usize) {
        let allocated = self.shared.books.lock().used.now - unallocated;
        let held = self.driver.pool_bytes().unwrap_or(0);
        (self.driver.free_bytes().unwrap_or(0), held.saturating_sub(allocated))
    }

    /// Waits for some of the work on dropped blocks, if those could make up what is missing. To its
    /// user that memory is free, so refusing would be a matter of luck. False if nothing came of it.
    pub(super) fn await_lingering(&self, missing: usize, options: &CallOptions) -> Result<bool> {
        self.fence_exported();
        let held_back = self.shared.books.lock().held_back();
        let Some((fence, _)) = held_back.filter(|&(_, bytes)| bytes >= missing) else {
            return Ok(false);
        };
        let unused = self.unused();
        self.collect();
        if self.unused() <= unused {
            // A patient call does its waiting in line.
            if options.when_short != WhenShort::Fail {
                return Ok(false);
            }
            options.wait_for(&fence)?;
            self.collect();
        }
        self.recycle();
        Ok(true)
    }

    /// It asks the driver nothing, and so never waits for the device.
    pub(crate) fn room(&self) -> Room {
        // First, so that a table that is moving to the host may count twice, but never not at all.
        let spillable = self.spillable.bytes();
        let books = self.shared.books.lock();
        Room {
            unused: self.shared.budget - books.used.now,
            reclaimable: spillable + books.dropped(),
        }
    }

    pub(crate) fn unused(&self) -> usize {
        self.shared.budget - self.shared.books.lock().used.now
    }

    pub(super) fn queue(&self) -> &WaitQueue {
        &self.shared.queue
    }

    fn block(
        &self,
        address: u64,
        len: usize,
        owner: Option<Box<dyn Send + Sync>>,
        is_reusable: bool,
    ) -> DeviceBlock {
        DeviceBlock {
            address,
            len,
            owner,
            is_reusable,
            fences: Mutex::default(),
            exposure: Default::default(),
            pool: self.shared.clone(),
        }
    }

    pub(crate) fn can_ever_hold(&self, bytes: usize) -> bool {
        bytes <= self.shared.budget.min(self.driver.info().total_memory())
    }

    pub(crate) fn out_of_memory(&self, asked: usize, free: usize) -> Error {
        let (budget, can_fit) = (self.shared.budget, self.can_ever_hold(asked));
        Error::out_of_memory(MemoryKind::Device, asked, free, budget, can_fit)
    }
}
