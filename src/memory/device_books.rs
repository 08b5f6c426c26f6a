//! What the device pool has handed out and got back. Nothing here calls a driver.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::accounting::Accounting;
use super::bell::Bell;
use super::wait_queue::WaitQueue;
use super::{Gauge, footprint};
use crate::completion::Fence;
use crate::error::MemoryKind;
use crate::system::Birth;
use crate::system::sync::atomic::{AtomicBool, Ordering};

/// Fencing all the device's work spoils a graph that the application is capturing, as it may well be just
/// after it has dropped a tensor. So the janitor leaves that to the next call for this long.
const LEFT_TO_A_CALL: Duration = Duration::from_secs(2);

/// The part of the pool that its blocks share.
pub(super) struct Shared {
    pub(super) books: Mutex<Books>,
    pub(super) budget: usize,
    /// Whether `Books::exported` may have any, so that a call can ask without the lock.
    pub(super) has_exported: AtomicBool,
    pub(super) queue: WaitQueue,
    pub(super) accounting: Arc<Accounting>,
    pub(super) bell: Arc<Bell>,
    pub(super) birth: Birth,
}

impl Shared {
    /// Counts bytes as used, or tells how few are free. They make no peak until they are granted.
    pub(super) fn take(&self, bytes: usize) -> Result<(), usize> {
        let mut books = self.books.lock();
        let free = self.budget - books.used.now;
        if bytes > free {
            return Err(free);
        }
        books.used.now += bytes;
        Ok(())
    }

    /// Keeps a dropped block until it has a fence for other libraries' work.
    pub(super) fn hold_exported(&self, block: Leftover) {
        self.update(|books| {
            books.unfenced += block.footprint();
            books.list_exported([block]);
            self.has_exported.store(true, Ordering::Relaxed);
        });
    }

    /// Makes a change that may free memory, and tells those who care.
    pub(super) fn update(&self, change: impl FnOnce(&mut Books)) {
        let freed = self.accounting.release(MemoryKind::Device, || {
            let mut books = self.books.lock();
            let before = books.used.now;
            change(&mut books);
            before - books.used.now
        });
        if freed > 0 {
            self.queue.wake_first();
        }
        self.bell.ring();
    }
}

#[derive(Default)]
pub(super) struct Books {
    pub(super) used: Gauge,
    /// The highest use since the last decay.
    pub(super) recent_peak: usize,
    /// What `reserve` asked the pool to keep.
    pub(super) floor: usize,
    /// Foreign blocks whose owners are not dropped yet.
    pub(super) foreign: usize,
    /// Dropped blocks that another library's work may still use, and that have no fence for it yet.
    /// They count as used.
    pub(super) exported: Vec<Leftover>,
    /// When the janitor fences those, unless a call has done so.
    pub(super) exported_due: Option<Instant>,
    /// When any were last fenced.
    pub(super) exported_fenced: Option<Instant>,
    /// What those take of the budget, with any that are just getting their fence.
    unfenced: usize,
    /// Dropped blocks that queued work may still use, under the fence that each waits for next.
    /// They count as used.
    lingering: BTreeMap<u64, (Arc<Fence>, Vec<Leftover>)>,
    /// The pool's blocks that nothing uses, of which the driver has yet to hear.
    pub(super) returned: Vec<Leftover>,
    /// The same for foreign ones.
    pub(super) released: Vec<Leftover>,
}

/// What remains of a dropped block. Dropping this can call the driver, or a user's code.
pub(super) struct Leftover {
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) owner: Option<Box<dyn Send + Sync>>,
    pub(super) is_reusable: bool,
    pub(super) fences: Vec<Arc<Fence>>,
}

impl Leftover {
    /// What it takes of the budget.
    fn footprint(&self) -> usize {
        if self.owner.is_some() { 0 } else { footprint(self.len) }
    }
}

impl Books {
    pub(super) fn note_peak(&mut self) {
        self.used.peak = self.used.peak.max(self.used.now);
        self.recent_peak = self.recent_peak.max(self.used.now);
    }

    pub(super) fn take_back(&mut self, block: Leftover) {
        if let Some(fence) = block.fences.iter().find(|fence| !fence.is_known_passed()) {
            let group = self.lingering.entry(fence.serial);
            group.or_insert_with(|| (fence.clone(), Vec::new())).1.push(block);
        } else if block.owner.is_some() {
            self.released.push(block);
        } else {
            self.used.now -= block.footprint();
            self.returned.push(block);
        }
    }

    pub(super) fn list_exported(&mut self, blocks: impl IntoIterator<Item = Leftover>) {
        self.exported.extend(blocks);
        self.exported_due.get_or_insert_with(|| Instant::now() + LEFT_TO_A_CALL);
    }

    /// For a block that was taken out of `exported`.
    pub(super) fn take_back_fenced(&mut self, block: Leftover) {
        self.unfenced -= block.footprint();
        self.take_back(block);
    }

    /// The bytes that count as used although their blocks are dropped.
    pub(super) fn dropped(&self) -> usize {
        self.unfenced + self.held_back().map_or(0, |(_, bytes)| bytes)
    }

    pub(super) fn has_lingering(&self) -> bool {
        !self.lingering.is_empty()
    }

    /// The oldest first.
    pub(super) fn awaited_fences(&self, most: usize) -> Vec<Arc<Fence>> {
        self.lingering.values().take(most).map(|(fence, _)| fence.clone()).collect()
    }

    /// The oldest fence that holds back some of the pool's memory, and all the bytes that any does.
    pub(super) fn held_back(&self) -> Option<(Arc<Fence>, usize)> {
        let groups = self.lingering.values().filter_map(|(fence, blocks)| {
            let bytes: usize = blocks.iter().map(Leftover::footprint).sum();
            (bytes > 0).then_some((fence, bytes))
        });
        let (fence, bytes) = groups.reduce(|(fence, sum), (_, bytes)| (fence, sum + bytes))?;
        Some((fence.clone(), bytes))
    }

    /// Lets the blocks that waited for this fence move on. The caller's handle must outlive the lock.
    pub(super) fn pass(&mut self, over: &Arc<Fence>) {
        let blocks = self.lingering.remove(&over.serial).map(|(_, blocks)| blocks);
        for mut block in blocks.into_iter().flatten() {
            block.fences.retain(|fence| !Arc::ptr_eq(fence, over));
            self.take_back(block);
        }
    }
}
