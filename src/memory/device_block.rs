//! One piece of device memory, and the queued work that still uses it.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::device_books::{Leftover, Shared};
use crate::completion::Fence;

/// Whoever queues work on a block must hold it until that work is done, or leave a fence on it.
pub(crate) struct DeviceBlock {
    pub(super) address: u64,
    pub(super) len: usize,
    /// What keeps foreign memory alive. The pool's own has none.
    pub(super) owner: Option<Box<dyn Send + Sync>>,
    /// Whether another may take its place without the driver.
    pub(super) is_reusable: bool,
    pub(super) fences: Mutex<Fences>,
    pub(super) exposure: Exposure,
    pub(super) pool: Arc<Shared>,
}

/// What other libraries were given of a block. They never say when they are done, so it is for good.
#[derive(Default)]
pub(super) struct Exposure {
    was_exported: AtomicBool,
    overwritable: Mutex<Vec<Range<u64>>>,
}

/// A block is written only by its sole holder, so there is one writer at a time.
#[derive(Default)]
pub(super) struct Fences {
    write: Option<Arc<Fence>>,
    reads: Vec<Arc<Fence>>,
}

impl DeviceBlock {
    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn end(&self) -> u64 {
        self.address + self.len as u64
    }

    /// What it takes of the budget.
    pub(crate) fn footprint(&self) -> usize {
        if self.is_foreign() { 0 } else { super::footprint(self.len) }
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.owner.is_some()
    }

    pub(crate) fn note_export(&self) {
        self.exposure.was_exported.store(true, Ordering::SeqCst);
    }

    pub(crate) fn was_exported(&self) -> bool {
        self.exposure.was_exported.load(Ordering::SeqCst)
    }

    /// For an exported block. Ranges that meet become one.
    pub(crate) fn note_overwritable(&self, mut bytes: Range<u64>) {
        let mut ranges = self.exposure.overwritable.lock();
        let first = ranges.partition_point(|range| range.end < bytes.start);
        let last = ranges.partition_point(|range| range.start <= bytes.end);
        for range in ranges.drain(first..last) {
            bytes = bytes.start.min(range.start)..bytes.end.max(range.end);
        }
        ranges.insert(first, bytes);
    }

    pub(crate) fn is_overwritable(&self, bytes: Range<u64>) -> bool {
        // A forked child may take no lock.
        self.was_exported()
            && (self.pool.birth.is_inherited() || {
                let ranges = self.exposure.overwritable.lock();
                let next = ranges.get(ranges.partition_point(|range| range.end <= bytes.start));
                next.is_some_and(|range| range.start < bytes.end)
            })
    }

    /// What a reader must wait for.
    pub(crate) fn unfinished_write(&self) -> Option<Arc<Fence>> {
        self.fences.lock().write.as_ref().filter(|fence| !fence.is_known_passed()).cloned()
    }

    /// What a writer must wait for.
    pub(crate) fn uses(&self) -> Vec<Arc<Fence>> {
        let fences = self.fences.lock();
        fences.write.iter().chain(&fences.reads).cloned().collect()
    }

    pub(crate) fn read_until(&self, fence: &Arc<Fence>) {
        // Only when the list would grow, and outside the lock: any driver call can stall.
        let mut fences = self.fences.lock();
        let full = (fences.reads.len() == fences.reads.capacity()).then(|| fences.reads.clone());
        fences.reads.push(fence.clone());
        drop(fences);
        if let Some(earlier) = full {
            earlier.iter().for_each(|fence| _ = fence.is_over());
            self.fences.lock().reads.retain(|fence| !fence.is_known_passed());
        }
    }

    /// The fence's work must have waited for all [`Self::uses`].
    pub(crate) fn written_until(&self, fence: &Arc<Fence>) {
        let only_write = Fences { write: Some(fence.clone()), reads: Vec::new() };
        let _earlier = mem::replace(&mut *self.fences.lock(), only_write);
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        let Fences { write, reads: mut fences } = mem::take(self.fences.get_mut());
        fences.extend(write);
        let (address, len, owner) = (self.address, self.len, self.owner.take());
        let leftover = Leftover { address, len, owner, is_reusable: self.is_reusable, fences };
        match self.pool.birth.is_inherited() {
            true => mem::forget(leftover),
            false if self.was_exported() => self.pool.hold_exported(leftover),
            false => self.pool.update(|books| books.take_back(leftover)),
        }
    }
}
