//! One piece of device memory, and the queued work that still uses it.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::state::{DroppedBlock, SharedDeviceState};
use crate::completion::Fence;
use crate::memory::footprint;

/// Device memory that returns to its pool on drop.
///
/// Whoever queues work on a block must hold it until that work is done, or leave a fence on it.
pub(crate) struct DeviceBlock {
    address: u64,
    len: usize,
    /// The value that keeps foreign memory alive. A block that the pool allocated has none.
    owner: Option<Box<dyn Send + Sync>>,
    /// Whether a later allocation of the same length may take this memory over without the driver.
    is_reusable: bool,
    fences: Mutex<Fences>,
    /// Whether another library was given the block. It never says when it is done, so this stays set.
    was_exported: AtomicBool,
    /// The sorted addresses that another library may write at any time.
    overwritable: Mutex<Vec<Range<u64>>>,
    pub(super) pool: Arc<SharedDeviceState>,
}

/// A block is written only by its sole holder, so there is one writer at a time.
#[derive(Default)]
struct Fences {
    write: Option<Arc<Fence>>,
    reads: Vec<Arc<Fence>>,
}

impl DeviceBlock {
    pub(super) fn new(
        pool: &Arc<SharedDeviceState>,
        address: u64,
        len: usize,
        owner: Option<Box<dyn Send + Sync>>,
        is_reusable: bool,
    ) -> Self {
        Self {
            address,
            len,
            owner,
            is_reusable,
            fences: Mutex::default(),
            was_exported: AtomicBool::new(false),
            overwritable: Mutex::default(),
            pool: pool.clone(),
        }
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn end(&self) -> u64 {
        self.address + self.len as u64
    }

    /// Returns the bytes of the budget that the block takes.
    pub(crate) fn footprint(&self) -> usize {
        if self.is_foreign() { 0 } else { footprint(self.len) }
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.owner.is_some()
    }

    pub(crate) fn note_export(&self) {
        self.was_exported.store(true, Ordering::SeqCst);
    }

    pub(crate) fn was_exported(&self) -> bool {
        self.was_exported.load(Ordering::SeqCst)
    }

    /// Records that another library may write these addresses of an exported block.
    pub(crate) fn note_overwritable(&self, mut bytes: Range<u64>) {
        let mut ranges = self.overwritable.lock();
        // Ranges that overlap or touch become one.
        let first = ranges.partition_point(|range| range.end < bytes.start);
        let last = ranges.partition_point(|range| range.start <= bytes.end);
        for range in ranges.drain(first..last) {
            bytes = bytes.start.min(range.start)..bytes.end.max(range.end);
        }
        ranges.insert(first, bytes);
    }

    /// Returns whether another library may write any of these addresses.
    pub(crate) fn is_overwritable(&self, bytes: Range<u64>) -> bool {
        if !self.was_exported() {
            return false;
        }
        // A forked child may take no lock, so it assumes the worst.
        if self.pool.birth.is_inherited() {
            return true;
        }
        let ranges = self.overwritable.lock();
        let next = ranges.get(ranges.partition_point(|range| range.end <= bytes.start));
        next.is_some_and(|range| range.start < bytes.end)
    }

    /// Returns the fence that a reader must wait for.
    pub(crate) fn unfinished_write(&self) -> Option<Arc<Fence>> {
        self.fences.lock().write.as_ref().filter(|fence| !fence.is_known_passed()).cloned()
    }

    /// Returns the fences that a writer must wait for.
    pub(crate) fn uses(&self) -> Vec<Arc<Fence>> {
        let fences = self.fences.lock();
        fences.write.iter().chain(&fences.reads).cloned().collect()
    }

    /// Returns whether all of [`Self::uses`] are known to have passed. It does not ask the driver.
    #[cfg(feature = "bindings")]
    pub(crate) fn is_known_idle(&self) -> bool {
        let fences = self.fences.lock();
        fences.write.iter().chain(&fences.reads).all(|fence| fence.is_known_passed())
    }

    /// Records that queued work reads the block until `fence` has passed.
    pub(crate) fn read_until(&self, fence: &Arc<Fence>) {
        let mut fences = self.fences.lock();
        let is_full = fences.reads.len() == fences.reads.capacity();
        let earlier = is_full.then(|| fences.reads.clone());
        fences.reads.push(fence.clone());
        drop(fences);
        // Any driver call can stall, so the earlier fences are queried only when the list had to grow, and
        // outside the lock.
        if let Some(earlier) = earlier {
            for fence in &earlier {
                let _ = fence.has_passed();
            }
            self.fences.lock().reads.retain(|fence| !fence.is_known_passed());
        }
    }

    /// Records that queued work writes the block until `fence` has passed. That work must have waited for
    /// all of [`Self::uses`].
    pub(crate) fn written_until(&self, fence: &Arc<Fence>) {
        let only_write = Fences { write: Some(fence.clone()), reads: Vec::new() };
        // Dropping a fence calls the driver, so the earlier ones outlive the lock.
        let _earlier = mem::replace(&mut *self.fences.lock(), only_write);
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        let Fences { write, reads: mut fences } = mem::take(self.fences.get_mut());
        fences.extend(write);
        let dropped = DroppedBlock {
            address: self.address,
            len: self.len,
            owner: self.owner.take(),
            is_reusable: self.is_reusable,
            fences,
        };
        if self.pool.birth.is_inherited() {
            // A forked child may take no lock and call no driver.
            mem::forget(dropped);
        } else if self.was_exported() {
            self.pool.take_back_exported(dropped);
        } else {
            self.pool.update(|state| state.take_back(dropped));
        }
    }
}
