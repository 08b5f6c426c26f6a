//! Device memory: a budget and deferred frees, over the driver's stream-ordered pool.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::bell::Bell;
use super::{Gauge, MemoryUsage};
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
    books: Arc<Mutex<Books>>,
    bell: Arc<Bell>,
    budget: usize,
}

#[derive(Default)]
struct Books {
    used: Gauge,
    /// The highest use since the last decay.
    recent_peak: usize,
    /// What `reserve` asked the pool to keep.
    floor: usize,
    /// Dropped blocks that the driver has yet to hear of.
    returned: Vec<(u64, usize)>,
}

/// One allocation. Whoever queues work on it must hold it until that work is done.
pub(crate) struct DeviceBlock {
    address: u64,
    len: usize,
    books: Arc<Mutex<Books>>,
    bell: Arc<Bell>,
}

/// A transfer's share of the budget, from which it allocates as it goes.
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
        books.returned.push((address, bytes));
        drop(books);
        self.free_returned().inspect_err(|_| self.bell.ring())
    }

    pub(crate) fn trim(&self) -> Result<()> {
        self.books.lock().floor = 0;
        self.shrink_to(0)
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

    /// After a failure, the rest wait for the next call.
    pub(super) fn free_returned(&self) -> Result<()> {
        let _freeing = self.freeing.lock();
        let next = || self.books.lock().returned.pop();
        let mut outcome = Ok(());
        while let Some((address, len)) = next() {
            // SAFETY: its block is gone, so the host has seen all work on it finish, and its
            // allocation either came earlier on this stream or was waited for too.
            match unsafe { self.driver.free(address, len, &self.stream) } {
                Ok(()) => {}
                Err(lost @ Error::DeviceLost { .. }) => outcome = Err(lost),
                Err(error) => {
                    self.books.lock().returned.push((address, len));
                    return Err(error);
                }
            }
        }
        outcome
    }

    pub(super) fn is_unused(&self) -> bool {
        self.books.lock().used.now == 0
    }

    pub(crate) fn usage(&self) -> MemoryUsage {
        let held = self.driver.pool_bytes().unwrap_or(0);
        self.books.lock().used.usage(held, self.budget)
    }

    fn shrink_to(&self, keep: usize) -> Result<()> {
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
            Err(self.out_of_memory(granted + asked, granted + free))
        }
    }

    /// An error speaks of the whole request: `total` bytes, of which `taken` are allocated.
    fn allocate(&self, len: usize, stream: &StreamId, total: usize, taken: usize) -> Result<u64> {
        self.driver.allocate(len, stream).map_err(|error| match error {
            Error::Driver { code: OUT_OF_MEMORY, .. } => {
                self.out_of_memory(total, taken + self.driver.free_bytes().unwrap_or(0))
            }
            other => other,
        })
    }

    fn out_of_memory(&self, asked: usize, free: usize) -> Error {
        Error::OutOfMemory { memory: MemoryKind::Device, asked, free, budget: self.budget }
    }
}

impl Grant<'_> {
    pub(crate) fn extend(&mut self, more: usize) -> Result<()> {
        let mut books = self.pool.books.lock();
        self.pool.check_budget(&books, more, self.total)?;
        books.used.add(more);
        books.recent_peak = books.recent_peak.max(books.used.now);
        (self.total, self.left) = (self.total + more, self.left + more);
        Ok(())
    }

    /// Allocates on `stream`, which the caller must drain before the block can drop. Without one,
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
        Ok(DeviceBlock { address, len, books: pool.books.clone(), bell: pool.bell.clone() })
    }
}

impl Drop for Grant<'_> {
    fn drop(&mut self) {
        self.pool.books.lock().used.now -= self.left;
    }
}

impl DeviceBlock {
    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        let mut books = self.books.lock();
        books.used.now -= self.len;
        books.returned.push((self.address, self.len));
        drop(books);
        self.bell.ring();
    }
}
