//! What the host pool has mapped, pinned and handed out, and what its budgets allow. Nothing here calls a
//! driver.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, MutexGuard};

use super::HostKind;
use super::retirement::FreePages;
use crate::error::{Error, MemoryKind};
use crate::memory::accounting::Accounting;
use crate::memory::reaper::ReaperWaker;
use crate::memory::{Gauge, MemoryUsage, PinStatus, Process, ProcessBudgets, WaitQueue};
use crate::settings::Settings;
use crate::system::{Birth, Heap, Mapping, page_size};

/// The part of the pool that its blocks keep alive: the state, and those who must hear of a change to it.
pub(super) struct SharedHostState {
    state: Mutex<HostState>,
    pub(super) queue: WaitQueue,
    pub(super) accounting: Arc<Accounting>,
    pub(super) reaper: Arc<ReaperWaker>,
    pub(super) birth: Birth,
}

impl SharedHostState {
    pub(super) fn new(
        settings: &Settings,
        budgets: &ProcessBudgets,
        reaper: &Arc<ReaperWaker>,
        accounting: &Arc<Accounting>,
    ) -> Self {
        Self {
            state: Mutex::new(HostState::new(settings, budgets)),
            queue: WaitQueue::new(settings.host_budget),
            accounting: accounting.clone(),
            reaper: reaper.clone(),
            birth: Birth::here(),
        }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, HostState> {
        self.state.lock()
    }

    /// Gives bytes back to the budgets, and tells the accountant and the first waiter.
    pub(super) fn release_budget(&self, len: usize, kind: HostKind) {
        self.accounting.release(MemoryKind::Host, || {
            self.lock().refund(len, kind);
            len
        });
        self.queue.wake_first();
    }
}

pub(super) struct HostState {
    pub(super) pinned_heap: Heap,
    pub(super) ordinary_heap: Heap,
    /// The regions that hand out no more blocks, and only take them back.
    pub(super) retired_heap: Heap,
    /// The addresses and kinds of the retired regions that still have all their pages.
    pub(super) untrimmed: BTreeMap<usize, HostKind>,
    /// The address of the staging ring's region.
    pub(super) ring: Option<usize>,
    pub(super) pinned: HostBudget,
    /// The budget for pinned and ordinary memory together.
    pub(super) total: HostBudget,
    /// The bytes of ordinary regions that would be pinned, had their pinning not been deferred.
    pub(super) deferred: usize,
    process: Arc<Process>,
}

/// One limit on the pool's regions, with the matching limit on all the pools of the process.
pub(super) struct HostBudget {
    limit: usize,
    /// The bytes of all regions, including those that are still being made or released. A trimmed region
    /// counts only with the pages that it has left.
    held: usize,
    process_limit: usize,
    process_held: Arc<AtomicUsize>,
    /// The bytes of the blocks that are handed out.
    used: Gauge,
    /// The bytes of the staging ring, which are never given back.
    ring: usize,
    /// The bytes of idle regions that `reserve` has asked the pool to keep. In the total budget, this counts
    /// ordinary regions only.
    reserved: usize,
}

impl HostBudget {
    fn new(limit: usize, process_limit: usize, process_held: &Arc<AtomicUsize>) -> Self {
        Self {
            limit,
            held: 0,
            process_limit,
            process_held: process_held.clone(),
            used: Gauge::default(),
            ring: 0,
            reserved: 0,
        }
    }

    fn room(&self) -> usize {
        self.own_room().min(self.process_room())
    }

    fn own_room(&self) -> usize {
        self.limit - self.held
    }

    fn process_room(&self) -> usize {
        self.process_limit.saturating_sub(self.process_held.load(Ordering::Relaxed))
    }

    fn charge(&mut self, len: usize) {
        self.held += len;
        self.process_held.fetch_add(len, Ordering::Relaxed);
    }

    fn refund(&mut self, len: usize) {
        self.held -= len;
        self.process_held.fetch_sub(len, Ordering::Relaxed);
    }

    pub(super) fn usage(&self) -> MemoryUsage {
        self.used.usage(self.held, self.limit)
    }
}

impl Drop for HostBudget {
    fn drop(&mut self) {
        self.refund(self.held);
    }
}

/// A region that is in no heap, but counts against the budgets.
pub(super) struct Region {
    pub(super) mapping: Arc<Mapping>,
    pub(super) kind: HostKind,
}

/// The budgets' answer to a request for a new region.
pub(super) enum Admission {
    /// The budgets have been charged this many bytes.
    Granted(usize),
    /// The caller must release this idle region, and ask again.
    ReleaseFirst(Region),
    Refused,
}

impl HostState {
    fn new(settings: &Settings, budgets: &ProcessBudgets) -> Self {
        let process = &budgets.process;
        Self {
            pinned_heap: Heap::default(),
            ordinary_heap: Heap::default(),
            retired_heap: Heap::default(),
            untrimmed: BTreeMap::new(),
            ring: None,
            pinned: HostBudget::new(settings.pinned_budget, budgets.pinned, &process.pinned),
            total: HostBudget::new(settings.host_budget, budgets.host, &process.held),
            deferred: 0,
            process: process.clone(),
        }
    }

    pub(super) fn heap(&mut self, kind: HostKind) -> &mut Heap {
        match kind {
            HostKind::Ordinary => &mut self.ordinary_heap,
            HostKind::Pinned => &mut self.pinned_heap,
        }
    }

    /// Returns the pinned budget for pinned memory, and the total budget for ordinary memory.
    fn budget(&self, kind: HostKind) -> &HostBudget {
        match kind {
            HostKind::Ordinary => &self.total,
            HostKind::Pinned => &self.pinned,
        }
    }

    /// Returns every budget that memory of this kind counts against.
    fn budgets(&mut self, kind: HostKind) -> impl Iterator<Item = &mut HostBudget> {
        let pinned = (kind == HostKind::Pinned).then_some(&mut self.pinned);
        [Some(&mut self.total), pinned].into_iter().flatten()
    }

    pub(super) fn reserved(&mut self, kind: HostKind) -> &mut usize {
        match kind {
            HostKind::Ordinary => &mut self.total.reserved,
            HostKind::Pinned => &mut self.pinned.reserved,
        }
    }

    /// Returns the room that the budgets have for a new region.
    pub(super) fn room(&self, kind: HostKind) -> usize {
        match kind {
            HostKind::Ordinary => self.total.room(),
            HostKind::Pinned => self.total.room().min(self.pinned.room()),
        }
    }

    /// Returns the room that the budgets would have for a new region, once every idle one is released.
    pub(super) fn obtainable(&self, kind: HostKind) -> usize {
        let idle_pinned = idle_bytes(&self.pinned_heap);
        let total = self.total.room() + idle_pinned + idle_bytes(&self.ordinary_heap);
        match kind {
            HostKind::Ordinary => total,
            HostKind::Pinned => total.min(self.pinned.room() + idle_pinned),
        }
    }

    /// Returns whether other pools of the process hold some of the room that `bytes` need in
    /// [this kind's budget](Self::budget).
    pub(super) fn is_crowded_out(&self, bytes: usize, kind: HostKind) -> bool {
        let budget = self.budget(kind);
        bytes <= budget.limit && budget.process_room() < bytes.min(budget.own_room())
    }

    /// Charges the budgets for a region of `ideal` bytes, or else of `needed` bytes. If they have no room, it
    /// names an idle region to release, provided that releasing the cache would make enough.
    pub(super) fn admit(&mut self, needed: usize, ideal: usize, kind: HostKind) -> Admission {
        let process = self.process.clone();
        let _growing = process.growing.lock();
        let room = self.room(kind);
        if let Some(len) = [ideal, needed].into_iter().find(|&len| len <= room) {
            for budget in self.budgets(kind) {
                budget.charge(len);
            }
            return Admission::Granted(len);
        }
        if needed > self.obtainable(kind) {
            return Admission::Refused;
        }
        let only_pinned_helps = kind == HostKind::Pinned && self.pinned.room() < needed;
        let kinds: &[HostKind] =
            if only_pinned_helps { &[HostKind::Pinned] } else { &HostKind::BOTH };
        match kinds.iter().find_map(|&kind| self.remove_idle(kind)) {
            Some(region) => Admission::ReleaseFirst(region),
            None => Admission::Refused,
        }
    }

    /// Stops counting `len` bytes against the budgets.
    pub(super) fn refund(&mut self, len: usize, kind: HostKind) {
        for budget in self.budgets(kind) {
            budget.refund(len);
        }
    }

    /// Takes an idle ordinary region with a length in this range, and counts it as pinned. The caller pins it.
    pub(super) fn promote(&mut self, min_len: usize, max_len: usize) -> Option<Arc<Mapping>> {
        let _growing = self.process.growing.lock();
        let mapping = self.ordinary_heap.remove_idle(min_len, max_len.min(self.pinned.room()))?;
        self.pinned.charge(mapping.len());
        Some(mapping)
    }

    /// Promotes an idle region that is no longer than the bytes whose pinning was deferred.
    pub(super) fn promote_deferred(&mut self) -> Option<Arc<Mapping>> {
        // Some of the deferred regions may have been released or pinned since.
        self.deferred = self.deferred.min(self.total.held - self.pinned.held);
        let mapping = self.promote(0, self.deferred)?;
        self.deferred -= mapping.len();
        Some(mapping)
    }

    /// Counts a region that was charged as pinned as ordinary instead.
    pub(super) fn demote(&mut self, len: usize) {
        self.pinned.refund(len);
    }

    /// Demotes a region of which `used` bytes are handed out.
    pub(super) fn demote_in_use(&mut self, len: usize, used: usize) {
        self.demote(len);
        self.pinned.used.now -= used;
    }

    pub(super) fn remove_idle(&mut self, kind: HostKind) -> Option<Region> {
        self.heap(kind).remove_idle(0, usize::MAX).map(|mapping| Region { mapping, kind })
    }

    /// Takes an idle region, unless the other idle ones would then come to less than is reserved.
    pub(super) fn remove_unreserved(&mut self, kind: HostKind) -> Option<Region> {
        let reserved = *self.reserved(kind);
        let heap = self.heap(kind);
        let spare = idle_bytes(heap).saturating_sub(reserved);
        heap.remove_idle(0, spare).map(|mapping| Region { mapping, kind })
    }

    pub(super) fn note_ring(&mut self, address: usize, len: usize, kind: HostKind) {
        self.ring = Some(address);
        for budget in self.budgets(kind) {
            budget.ring += len;
        }
    }

    pub(super) fn note_used(&mut self, len: usize, kind: HostKind) {
        for budget in self.budgets(kind) {
            budget.used.add(len);
        }
    }

    pub(super) fn note_unused(&mut self, len: usize, kind: HostKind) {
        for budget in self.budgets(kind) {
            budget.used.now -= len;
        }
    }

    /// Takes back a block that was handed out as this kind. Returns any pages that the caller must discard.
    pub(super) fn take_back(
        &mut self,
        address: usize,
        len: usize,
        kind: HostKind,
    ) -> Option<FreePages> {
        if let Some(region) = self.retired_heap.region_at(address) {
            return self.take_back_retired(region.clone(), address..address + len);
        }
        self.heap(kind).give_back(address, len);
        self.note_unused(len, kind);
        None
    }

    /// Retires the region of a block that is handed out during a fork, since the child must be able to read it.
    pub(super) fn retire_if_forking(&mut self, address: usize, kind: HostKind) {
        if self.process.is_forking()
            && let Some(region) = self.heap(kind).region_at(address).map(|it| it.address())
        {
            self.retire(region, kind);
        }
    }

    /// Leases the region at this address if it can. Returns `None` if the pool does not have it pinned.
    pub(super) fn lease(&self, address: usize) -> Option<PinStatus> {
        if let Some(region) = self.pinned_heap.region_at(address) {
            return Some(PinStatus::Leased(region.clone()));
        }
        let region = self.retired_heap.region_at(address)?;
        let is_pinned = self.untrimmed.get(&region.address()) == Some(&HostKind::Pinned);
        is_pinned.then_some(PinStatus::Unpinning)
    }

    /// Makes the error for a request of `asked` bytes, of which `taken` already count as used.
    pub(super) fn out_of_memory(&self, asked: usize, taken: usize, kind: HostKind) -> Error {
        let HostBudget { limit, ring, .. } = *self.budget(kind);
        let memory = match kind {
            HostKind::Ordinary => MemoryKind::Host,
            HostKind::Pinned => MemoryKind::Pinned,
        };
        let can_fit =
            asked.checked_next_multiple_of(page_size()).is_some_and(|len| len <= limit - ring);
        Error::out_of_memory(memory, asked, taken + self.obtainable(kind), limit, can_fit)
    }
}

fn idle_bytes(heap: &Heap) -> usize {
    heap.idle_regions(0).map(|(len, _)| len).sum()
}
