//! What the device pool has handed out and got back. Nothing here calls a driver.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::completion::Fence;
use crate::error::MemoryKind;
use crate::memory::accounting::Accounting;
use crate::memory::reaper::ReaperWaker;
use crate::memory::{Gauge, WaitQueue, footprint};
use crate::system::Birth;
use crate::system::sync::atomic::{AtomicBool, Ordering};
use crate::tuning::Tuning;

/// The part of the pool that its blocks keep alive: the state, and those who must hear of a change to it.
pub(in crate::memory) struct SharedDeviceState {
    state: Mutex<DeviceState>,
    pub(super) budget: usize,
    /// Whether [`DeviceState::exported`] may have any blocks, so that a call can ask without the lock.
    pub(super) has_exported: AtomicBool,
    pub(super) queue: WaitQueue,
    pub(super) accounting: Arc<Accounting>,
    pub(super) reaper: Arc<ReaperWaker>,
    pub(super) birth: Birth,
}

#[derive(Default)]
pub(super) struct DeviceState {
    /// The bytes that permits, live blocks, and exported or pending dropped blocks take of the budget.
    pub(super) used: Gauge,
    /// The highest use since the last decay.
    pub(super) recent_peak: usize,
    /// The size below which `reserve` has asked the pool not to shrink.
    pub(super) reserved: usize,
    /// The number of foreign blocks whose owners are not dropped yet.
    pub(super) foreign: usize,
    /// The dropped blocks that another library's work may still use, and that have no fence for it yet.
    pub(super) exported: Vec<DroppedBlock>,
    /// The footprint of `exported`, and of blocks that were just taken from it to get their fence.
    exported_bytes: usize,
    /// The time at which the reaper fences `exported`, unless a call has done so.
    pub(super) export_fence_due: Option<Instant>,
    export_fence_delay: Duration,
    pub(super) last_export_fence: Option<Instant>,
    /// The dropped blocks that queued work may still use, grouped by the fence that each waits for next.
    /// The key is that fence's serial number.
    pending: BTreeMap<u64, (Arc<Fence>, Vec<DroppedBlock>)>,
    /// The pool's own blocks that nothing uses, and that the driver has yet to free.
    pub(super) to_free: Vec<DroppedBlock>,
    /// The foreign blocks that nothing uses, and whose owners are yet to be dropped.
    pub(super) to_release: Vec<DroppedBlock>,
}

/// What remains of a dropped block. Dropping this can call the driver or a user's code.
pub(super) struct DroppedBlock {
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) owner: Option<Box<dyn Send + Sync>>,
    pub(super) is_reusable: bool,
    pub(super) fences: Vec<Arc<Fence>>,
}

impl DroppedBlock {
    fn footprint(&self) -> usize {
        if self.owner.is_some() { 0 } else { footprint(self.len) }
    }
}

impl SharedDeviceState {
    pub(super) fn new(
        budget: usize,
        tuning: &Tuning,
        reaper: &Arc<ReaperWaker>,
        accounting: &Arc<Accounting>,
    ) -> Self {
        let export_fence_delay = tuning.export_fence_delay;
        Self {
            state: Mutex::new(DeviceState { export_fence_delay, ..DeviceState::default() }),
            budget,
            has_exported: AtomicBool::new(false),
            queue: WaitQueue::new(budget),
            accounting: accounting.clone(),
            reaper: reaper.clone(),
            birth: Birth::here(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, DeviceState> {
        self.state.lock()
    }

    /// Counts bytes as used, or fails with the number that are free. They count towards the peak only once
    /// the accountant has agreed too.
    pub(super) fn take(&self, bytes: usize) -> Result<(), usize> {
        let mut state = self.lock();
        let free = self.budget - state.used.now;
        if bytes > free {
            return Err(free);
        }
        state.used.now += bytes;
        Ok(())
    }

    /// Takes back budget that a permit was granted and did not allocate.
    pub(in crate::memory) fn take_back_unspent(&self, bytes: usize) {
        self.update(|state| state.used.now -= bytes);
    }

    /// Keeps a dropped block until it has a fence for other libraries' work.
    pub(super) fn take_back_exported(&self, block: DroppedBlock) {
        self.update(|state| {
            state.exported_bytes += block.footprint();
            state.list_exported([block]);
            self.has_exported.store(true, Ordering::Relaxed);
        });
    }

    /// Makes a change that may free memory. It then tells the accountant, the first waiter and the reaper.
    pub(super) fn update(&self, change: impl FnOnce(&mut DeviceState)) {
        let freed = self.accounting.release(MemoryKind::Device, || {
            let mut state = self.lock();
            let before = state.used.now;
            change(&mut state);
            before - state.used.now
        });
        if freed > 0 {
            self.queue.wake_first();
        }
        self.reaper.wake();
    }
}

impl DeviceState {
    pub(super) fn note_peak(&mut self) {
        self.used.peak = self.used.peak.max(self.used.now);
        self.recent_peak = self.recent_peak.max(self.used.now);
    }

    /// Lists a dropped block as pending, or as ready to go if all its fences have passed.
    pub(super) fn take_back(&mut self, block: DroppedBlock) {
        if let Some(fence) = block.fences.iter().find(|fence| !fence.is_known_passed()) {
            let group = self.pending.entry(fence.serial);
            let (_, blocks) = group.or_insert_with(|| (fence.clone(), Vec::new()));
            blocks.push(block);
        } else if block.owner.is_some() {
            self.to_release.push(block);
        } else {
            self.used.now -= block.footprint();
            self.to_free.push(block);
        }
    }

    pub(super) fn list_exported(&mut self, blocks: impl IntoIterator<Item = DroppedBlock>) {
        self.exported.extend(blocks);
        self.export_fence_due.get_or_insert_with(|| Instant::now() + self.export_fence_delay);
    }

    /// Takes back a block that was taken out of `exported` and has got its fence.
    pub(super) fn take_back_fenced(&mut self, block: DroppedBlock) {
        self.exported_bytes -= block.footprint();
        self.take_back(block);
    }

    /// Returns the bytes that count as used although their blocks are dropped.
    pub(super) fn dropped_bytes(&self) -> usize {
        self.exported_bytes + self.pending_bytes()
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(super) fn pending_bytes(&self) -> usize {
        self.pending.values().flat_map(|(_, blocks)| blocks).map(DroppedBlock::footprint).sum()
    }

    /// Returns up to `most` of the fences that pending blocks wait for, the oldest first.
    pub(super) fn pending_fences(&self, most: usize) -> Vec<Arc<Fence>> {
        self.pending.values().take(most).map(|(fence, _)| fence.clone()).collect()
    }

    /// Returns the oldest fence that some of the budget waits for, if the pending blocks take at least
    /// `bytes` in all.
    pub(super) fn fence_towards(&self, bytes: usize) -> Option<Arc<Fence>> {
        let mut groups = self.pending.values();
        let (fence, _) = groups.find(|(_, blocks)| blocks.iter().any(|it| it.footprint() > 0))?;
        (self.pending_bytes() >= bytes).then(|| fence.clone())
    }

    /// Moves on the blocks that waited for this fence. The caller must keep its handle until it has released
    /// the lock, since dropping the last one calls the driver.
    pub(super) fn note_passed(&mut self, passed: &Arc<Fence>) {
        let Some((_, blocks)) = self.pending.remove(&passed.serial) else { return };
        for mut block in blocks {
            block.fences.retain(|fence| !Arc::ptr_eq(fence, passed));
            self.take_back(block);
        }
    }
}
