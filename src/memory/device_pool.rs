//! Device memory: a budget and deferred frees, over the driver's stream-ordered pool.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, ReentrantMutex};

use super::bell::Bell;
use super::device_books::{Books, Leftover};
use super::{DeviceBlock, MemoryUsage};
use crate::driver::{Event, OUT_OF_MEMORY, SharedDriver, Stream, StreamId};
use crate::error::{Error, MemoryKind, Result};
use crate::system::MIB;

/// What stays cached however long it is unused. The GPU's other users need the rest.
const IDLE_CACHE: usize = 64 * MIB;

pub(crate) struct DevicePool {
    driver: SharedDriver,
    /// Carries every free and most allocations, and no other work.
    stream: Stream,
    allocations_on_stream: AtomicU64,
    /// Held while freeing, so that an allocation never overtakes a free that is under way.
    freeing: Mutex<()>,
    /// Held while owners are dropped, so that a second caller returns only once they are.
    dropping_owners: ReentrantMutex<()>,
    books: Arc<Mutex<Books>>,
    bell: Arc<Bell>,
    budget: usize,
}

/// One call's share of the budget, from which it allocates as it goes.
pub(crate) struct Grant<'pool> {
    pool: &'pool DevicePool,
    total: usize,
    left: usize,
}

impl DevicePool {
    pub(super) fn new(driver: &SharedDriver, budget: usize, bell: &Arc<Bell>) -> Result<Self> {
        Ok(Self {
            driver: driver.clone(),
            stream: Stream::new(driver)?,
            allocations_on_stream: AtomicU64::new(0),
            freeing: Mutex::default(),
            dropping_owners: ReentrantMutex::default(),
            books: Arc::default(),
            bell: bell.clone(),
            budget,
        })
    }

    pub(crate) fn grant(&self, total: usize) -> Result<Grant<'_>> {
        // A free that fails is tried again later, and is no reason to fail this caller.
        let _ = self.free_returned();
        let mut grant = Grant { pool: self, total: 0, left: 0 };
        grant.extend(total).map(|()| grant)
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
        self.driver.admit_foreign(address..end.ok_or_else(refusal)?)?;
        self.books.lock().foreign += 1;
        Ok(self.block(address, len, Some(owner)))
    }

    pub(crate) fn owns(&self, block: &DeviceBlock) -> bool {
        Arc::ptr_eq(&self.books, &block.books)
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
    pub(crate) fn reserve(&self, bytes: usize) -> Result<()> {
        self.check_budget(&self.books.lock(), bytes, 0)?;
        self.free_returned()?;
        let address = self.allocate(bytes, &self.stream, bytes, 0)?;
        let mut books = self.books.lock();
        books.floor = books.floor.max(books.used.now + bytes);
        books.returned.push(Leftover { address, len: bytes, ..Leftover::default() });
        drop(books);
        self.free_returned().inspect_err(|_| self.bell.ring())
    }

    pub(crate) fn trim(&self) -> Result<()> {
        self.books.lock().floor = 0;
        let shrunk = self.shrink_to(0);
        // An owner may have held blocks of the pool.
        if self.drop_owners() { self.shrink_to(0) } else { shrunk }
    }

    /// Gives back what was not needed since the last call. True once there is nothing more to give.
    pub(super) fn decay(&self) -> bool {
        let mut books = self.books.lock();
        let (used, floor) = (books.used.now, books.floor);
        let needed = mem::replace(&mut books.recent_peak, used);
        drop(books);
        let keep = floor.max(needed.saturating_add(IDLE_CACHE));
        let oversized = self.driver.pool_bytes().is_ok_and(|held| held > keep);
        let shrunk = if oversized { self.shrink_to(keep) } else { self.free_returned() };
        match shrunk {
            Ok(()) => needed == used,
            Err(error) => matches!(error, Error::DeviceLost { .. }),
        }
    }

    pub(super) fn has_lingering(&self) -> bool {
        self.books.lock().has_lingering()
    }

    /// Asks which dropped blocks' work is done.
    pub(super) fn collect(&self) {
        self.collect_oldest(usize::MAX);
    }

    /// Asks only as long as one of this many oldest fences has passed.
    fn collect_oldest(&self, fences: usize) {
        loop {
            let mut fences = self.books.lock().awaited_fences(fences);

            fences.retain(|fence| fence.is_over());
            if fences.is_empty() {
                return;
            }
            fences.iter().for_each(|fence| self.books.lock().pass(fence));
            self.bell.ring();
        }
    }

    /// Runs users' destructors, which may call back into the pool. True if there were any.
    pub(super) fn drop_owners(&self) -> bool {
        let _dropping = self.dropping_owners.lock();
        let released = mem::take(&mut self.books.lock().released);
        let count = released.len();
        for Leftover { address, len, mut owner, .. } in released {
            let mut release = || drop(catch_unwind(AssertUnwindSafe(|| drop(owner.take()))));
            self.driver.dismiss_foreign(address..address + len as u64, &mut release);
            // The driver runs nothing once the process is exiting.
            mem::forget(owner);
        }
        self.books.lock().foreign -= count;
        if count > 0 {
            // The janitor may be waiting for these last ones.
            self.bell.ring();
        }
        count > 0
    }

    /// After a failure, the rest wait for the next call.
    pub(super) fn free_returned(&self) -> Result<()> {
        // Asking about them all would make each call slower than the last, behind one long kernel.
        self.collect_oldest(1);
        let _freeing = self.freeing.lock();
        let next = || self.books.lock().returned.pop();
        let mut outcome = Ok(());
        while let Some(block) = next() {
            // SAFETY: its block is gone, so the host has seen all work on it finish, and its
            // allocation either came earlier on this stream or was waited for too.
            match unsafe { self.driver.free(block.address, block.len, &self.stream) } {
                Ok(()) => {}
                Err(lost @ Error::DeviceLost { .. }) => outcome = Err(lost),
                Err(error) => {
                    self.books.lock().returned.push(block);
                    return Err(error);
                }
            }
        }
        outcome
    }

    pub(super) fn is_unused(&self) -> bool {
        let books = self.books.lock();
        books.used.now == 0 && books.foreign == 0
    }

    pub(crate) fn usage(&self) -> MemoryUsage {
        self.collect();
        let held = self.driver.pool_bytes().unwrap_or(0);
        self.books.lock().used.usage(held, self.budget)
    }

    fn shrink_to(&self, keep: usize) -> Result<()> {
        self.collect();
        self.free_returned()?;
        // The driver releases only memory whose free the host has seen finish.
        self.driver.synchronize(&self.stream)?;
        self.driver.trim(keep)
    }

    /// `granted` bytes of the same request already count as used.
    fn check_budget(&self, books: &Books, asked: usize, granted: usize) -> Result<()> {
        let free = self.budget.saturating_sub(books.used.now);
        if asked <= free {
            Ok(())
        } else {
            Err(self.out_of_memory(granted.saturating_add(asked), granted + free))
        }
    }

    /// An error speaks of the whole request: `total` bytes, of which `taken` are allocated.
    fn allocate(&self, len: usize, stream: &StreamId, total: usize, taken: usize) -> Result<u64> {
        loop {
            match self.driver.allocate(len, stream) {
                Err(Error::Driver { code: OUT_OF_MEMORY, .. }) => {
                    let free = self.driver.free_bytes().unwrap_or(0);
                    let held = self.driver.pool_bytes().unwrap_or(0);
                    let cached = held
                        .saturating_sub(self.books.lock().used.now.saturating_sub(total - taken));
                    if !self.await_lingering(len.saturating_sub(free + cached))? {
                        return Err(self.out_of_memory(total, taken + free));
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// Waits for some of the work on dropped blocks, if those could make up what is missing. To its
    /// user that memory is free, so refusing would be a matter of luck.
    fn await_lingering(&self, missing: usize) -> Result<bool> {
        let held_back = self.books.lock().held_back();
        let Some((fence, _)) = held_back.filter(|&(_, bytes)| bytes >= missing) else {
            return Ok(false);
        };
        let used = self.books.lock().used.now;
        self.collect();
        if self.books.lock().used.now >= used {
            fence.wait()?;
            self.collect();
        }
        // As in `grant`.
        let _ = self.free_returned();
        Ok(true)
    }

    fn block(&self, address: u64, len: usize, owner: Option<Box<dyn Send + Sync>>) -> DeviceBlock {
        let (books, bell) = (self.books.clone(), self.bell.clone());
        DeviceBlock { address, len, owner, fences: Mutex::default(), books, bell }
    }

    fn out_of_memory(&self, asked: usize, free: usize) -> Error {
        Error::OutOfMemory { memory: MemoryKind::Device, asked, free, budget: self.budget }
    }
}

impl Grant<'_> {
    pub(crate) fn extend(&mut self, more: usize) -> Result<()> {
        let mut books = self.pool.books.lock();
        while let Err(refusal) = self.pool.check_budget(&books, more, self.total) {
            let used = books.used.now;
            drop(books);
            let waited = self.pool.await_lingering(used.saturating_add(more) - self.pool.budget)?;
            books = self.pool.books.lock();
            // Another thread may have collected them first.
            if !waited && books.used.now >= used {
                return Err(refusal);
            }
        }
        books.used.add(more);
        books.recent_peak = books.recent_peak.max(books.used.now);
        (self.total, self.left) = (self.total + more, self.left + more);
        Ok(())
    }

    /// Allocates on `stream`, which the caller must drain or fence before the block can drop. Without one,
    /// users of the block need [`DevicePool::order_after_allocations`].
    pub(crate) fn allocate(
        &mut self,
        len: usize,
        stream: Option<&StreamId>,
    ) -> Result<DeviceBlock> {
        let pool = self.pool;
        let taken = self.total - self.left;
        let address = pool.allocate(len, stream.unwrap_or(&pool.stream), self.total, taken)?;
        if stream.is_none() {
            pool.allocations_on_stream.fetch_add(1, Ordering::Release);
        }
        self.left -= len;
        Ok(pool.block(address, len, None))
    }
}

impl Drop for Grant<'_> {
    fn drop(&mut self) {
        self.pool.books.lock().used.now -= self.left;
    }
}
