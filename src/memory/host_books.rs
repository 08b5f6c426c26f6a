//! The host pool's bookkeeping: what is mapped, pinned and handed out, and what the budgets allow.

use std::collections::BTreeMap;
use std::mem;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::accounting::Accounting;
use super::bell::Bell;
use super::process::{PinStatus, Process, ProcessBudgets};
use super::retirement::FreePages;
use super::wait_queue::WaitQueue;
use super::{Gauge, MemoryUsage};
use crate::error::{Error, MemoryKind};
use crate::settings::Settings;
use crate::system::{Birth, Heap, Mapping, page_size};

/// A hold on a pinned region, which the pool does not unpin meanwhile. Whatever has the device use a block
/// needs one.
pub(crate) type Lease = Arc<Mapping>;

/// The part of the pool that its blocks share.
pub(super) struct Shared {
    pub(super) books: Mutex<Books>,
    pub(super) queue: WaitQueue,
    pub(super) accounting: Arc<Accounting>,
    pub(super) bell: Arc<Bell>,
    pub(super) birth: Birth,
}

pub(super) struct Books {
    pub(super) pinned_heap: Heap,
    pub(super) ordinary_heap: Heap,
    /// Regions that only take blocks back.
    pub(super) retired_heap: Heap,
    /// The retired regions that still have all their pages, each with whether it is pinned.
    pub(super) untrimmed: BTreeMap<usize, bool>,
    /// The address of the staging ring's region.
    pub(super) ring: Option<usize>,
    pinned: Account,
    /// Pinned and ordinary together.
    all: Account,
    /// Ordinary bytes that would be pinned, but for the transfers that it would have stalled.
    pub(super) deferred: usize,
    process: Arc<Process>,
}

struct Account {
    budget: usize,
    /// Whole regions, those still being made or released included, and what is left of trimmed ones.
    held: usize,
    /// The same two for all the pools of the process together.
    process_budget: usize,
    process_held: Arc<AtomicUsize>,
    used: Gauge,
    /// What is never given back: the staging ring.
    fixed: usize,
    /// What `reserve` asked to be kept.
    floor: usize,
}

impl Account {
    fn new(budget: usize, process_budget: usize, process_held: &Arc<AtomicUsize>) -> Self {
        let (process_held, used) = (process_held.clone(), Gauge::default());
        Self { budget, held: 0, process_budget, process_held, used, fixed: 0, floor: 0 }
    }

    fn room(&self) -> usize {
        self.own_room().min(self.process_room())
    }

    fn own_room(&self) -> usize {
        self.budget - self.held
    }

    fn process_room(&self) -> usize {
        self.process_budget.saturating_sub(self.process_held.load(Ordering::Relaxed))
    }

    fn hold(&mut self, len: usize) {
        self.held += len;
        self.process_held.fetch_add(len, Ordering::Relaxed);
    }

    fn forget(&mut self, len: usize) {
        self.held -= len;
        self.process_held.fetch_sub(len, Ordering::Relaxed);
    }

    fn usage(&self) -> MemoryUsage {
        self.used.usage(self.held, self.budget)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.forget(self.held);
    }
}

/// A region taken out of its heap. It still counts against the budgets.
pub(super) struct Region {
    pub(super) mapping: Arc<Mapping>,
    pub(super) pinned: bool,
}

/// The budgets' answer to a request for a new region.
pub(super) enum Admission {
    /// This many bytes now count as held.
    Granted(usize),
    /// Release this idle region, and ask again.
    Evict(Region),
    Refused,
}

impl Books {
    pub(super) fn new(settings: &Settings, shared: &ProcessBudgets) -> Self {
        let ProcessBudgets { process, host, pinned } = shared;
        Self {
            pinned_heap: Heap::default(),
            ordinary_heap: Heap::default(),
            retired_heap: Heap::default(),
            untrimmed: BTreeMap::new(),
            ring: None,
            pinned: Account::new(settings.pinned_budget, *pinned, &process.pinned),
            all: Account::new(settings.host_budget, *host, &process.held),
            deferred: 0,
            process: process.clone(),
        }
    }

    pub(super) fn heap(&mut self, pinned: bool) -> &mut Heap {
        if pinned { &mut self.pinned_heap } else { &mut self.ordinary_heap }
    }

    fn accounts(&mut self, pinned: bool) -> impl Iterator<Item = &mut Account> {
        [Some(&mut self.all), pinned.then_some(&mut self.pinned)].into_iter().flatten()
    }

    /// Grants a region of `ideal` bytes, or at least of `needed`, if releasing the cache allows it.
    pub(super) fn admit(&mut self, needed: usize, ideal: usize, pinned: bool) -> Admission {
        let process = self.process.clone();
        let _growing = process.growing.lock();
        let room = self.room(pinned);
        if let Some(len) = [ideal, needed].into_iter().find(|&len| len <= room) {
            for account in self.accounts(pinned) {
                account.hold(len);
            }
            return Admission::Granted(len);
        }
        if needed > self.obtainable(pinned) {
            return Admission::Refused;
        }
        let only_pinned_helps = pinned && self.pinned.room() < needed;
        let kinds: &[bool] = if only_pinned_helps { &[true] } else { &[false, true] };
        kinds
            .iter()
            .find_map(|&kind| self.remove_idle(kind))
            .map_or(Admission::Refused, Admission::Evict)
    }

    /// The room for a new region as things are.
    pub(super) fn room(&self, pinned: bool) -> usize {
        if pinned { self.all.room().min(self.pinned.room()) } else { self.all.room() }
    }

    /// The room for a new region, once every idle one is released.
    pub(super) fn obtainable(&self, pinned: bool) -> usize {
        let idle = |heap: &Heap| heap.idle_regions(0).map(|(len, _)| len).sum::<usize>();
        let idle_pinned = idle(&self.pinned_heap);
        let any = self.all.room() + idle_pinned + idle(&self.ordinary_heap);
        if pinned { any.min(self.pinned.room() + idle_pinned) } else { any }
    }

    /// Takes an idle ordinary region of about the right size, and counts it as pinned.
    pub(super) fn promote(&mut self, needed: usize, ideal: usize) -> Option<Arc<Mapping>> {
        let _growing = self.process.growing.lock();
        let longest = ideal.saturating_mul(2).min(self.pinned.room());
        let mapping = self.ordinary_heap.remove_idle(needed, longest)?;
        self.pinned.hold(mapping.len());
        Some(mapping)
    }

    /// The same for any region that a deferral left unpinned.
    pub(super) fn promote_deferred(&mut self) -> Option<Arc<Mapping>> {
        self.deferred = self.deferred.min(self.all.held - self.pinned.held);
        let mapping = self.promote(0, self.deferred / 2)?;
        self.deferred -= mapping.len();
        Some(mapping)
    }

    /// Whether other pools hold some of the room that this many bytes need, in the pinned budget alone or
    /// in that of all host memory.
    pub(super) fn is_crowded_out(&self, bytes: usize, pinned: bool) -> bool {
        let account = if pinned { &self.pinned } else { &self.all };
        bytes <= account.budget && account.process_room() < bytes.min(account.own_room())
    }

    pub(super) fn note_ring(&mut self, address: usize, len: usize, pinned: bool) {
        self.ring = Some(address);
        self.accounts(pinned).for_each(|account| account.fixed += len);
    }

    /// The floor of the pinned regions, or of the ordinary ones.
    pub(super) fn floor(&mut self, pinned: bool) -> &mut usize {
        if pinned { &mut self.pinned.floor } else { &mut self.all.floor }
    }

    /// Takes an idle region, unless the others would then fall under the floor.
    pub(super) fn remove_spare(&mut self, pinned: bool, keeps_floor: bool) -> Option<Region> {
        let floor = if keeps_floor { *self.floor(pinned) } else { 0 };
        let heap = self.heap(pinned);
        let idle: usize = heap.idle_regions(0).map(|(len, _)| len).sum();
        heap.remove_idle(0, idle.saturating_sub(floor)).map(|mapping| Region { mapping, pinned })
    }

    /// Counts a region as ordinary after all.
    pub(super) fn demote(&mut self, len: usize) {
        self.pinned.forget(len);
    }

    /// The same for one with `used` bytes handed out.
    pub(super) fn note_unpinned(&mut self, len: usize, used: usize) {
        self.demote(len);
        self.pinned.used.now -= used;
    }

    pub(super) fn note_unused(&mut self, len: usize, pinned: bool) {
        for account in self.accounts(pinned) {
            account.used.now -= len;
        }
    }

    /// `None` for an address that the pool does not have pinned.
    pub(super) fn lease(&self, address: usize) -> Option<PinStatus> {
        match self.pinned_heap.region_at(address) {
            Some(region) => Some(PinStatus::Leased(region.clone())),
            None => {
                let region = self.retired_heap.region_at(address)?;
                (self.untrimmed.get(&region.address()) == Some(&true))
                    .then_some(PinStatus::Unpinning)
            }
        }
    }

    /// Takes back a block that was handed out as pinned or not, and gives any pages that are to be discarded.
    fn take_back(&mut self, address: usize, len: usize, pinned: bool) -> Option<FreePages> {
        if let Some(region) = self.retired_heap.region_at(address) {
            return self.take_back_retired(region.clone(), address..address + len);
        }
        self.heap(pinned).give_back(address, len);
        self.note_unused(len, pinned);
        None
    }

    /// A child that is being forked must be able to read the block that is handed out at this address.
    fn retire_if_forking(&mut self, address: usize, pinned: bool) {
        if self.process.is_forking()
            && let Some(region) = self.heap(pinned).region_at(address).map(|it| it.address())
        {
            self.retire(region, pinned);
        }
    }

    pub(super) fn remove_idle(&mut self, pinned: bool) -> Option<Region> {
        self.heap(pinned).remove_idle(0, usize::MAX).map(|mapping| Region { mapping, pinned })
    }

    /// Stops counting a region.
    pub(super) fn forget(&mut self, len: usize, pinned: bool) {
        for account in self.accounts(pinned) {
            account.forget(len);
        }
    }

    pub(super) fn usage(&self, pinned: bool) -> MemoryUsage {
        if pinned { self.pinned.usage() } else { self.all.usage() }
    }

    /// `taken` bytes of the request are already counted as used.
    pub(super) fn out_of_memory(&self, asked: usize, taken: usize, pinned: bool) -> Error {
        let Account { budget, fixed, .. } = *if pinned { &self.pinned } else { &self.all };
        let memory = if pinned { MemoryKind::Pinned } else { MemoryKind::Host };
        let can_fit =
            asked.checked_next_multiple_of(page_size()).is_some_and(|len| len <= budget - fixed);
        Error::out_of_memory(memory, asked, taken + self.obtainable(pinned), budget, can_fit)
    }
}

impl Shared {
    /// Takes a block from the cache, but not from an idle region longer than `widest`.
    pub(super) fn take(
        self: &Arc<Self>,
        len: usize,
        pinned: bool,
        widest: usize,
    ) -> Option<HostBlock> {
        let mut books = self.books.lock();
        if books.heap(pinned).would_break_into(len).is_some_and(|region| region > widest) {
            return None;
        }
        let address = books.heap(pinned).take(len)?;
        let block = self.hand_out(&mut books, address, len, pinned);
        books.retire_if_forking(address, pinned);
        Some(block)
    }

    /// Puts a region into its heap, and hands out blocks of these lengths from its start.
    pub(super) fn add(self: &Arc<Self>, region: Region, lens: &[usize]) -> Vec<HostBlock> {
        let mut books = self.books.lock();
        let mut address = region.mapping.address();
        books.heap(region.pinned).add(region.mapping, lens.iter().sum());
        let blocks = lens.iter().map(|&len| {
            address += len;
            self.hand_out(&mut books, address - len, len, region.pinned)
        });
        let blocks: Vec<_> = blocks.collect();
        if let Some(block) = blocks.first() {
            books.retire_if_forking(block.address, block.pinned);
        }
        blocks
    }

    fn hand_out(
        self: &Arc<Self>,
        books: &mut Books,
        address: usize,
        len: usize,
        pinned: bool,
    ) -> HostBlock {
        books.accounts(pinned).for_each(|account| account.used.add(len));
        let lease = if pinned { books.pinned_heap.region_at(address).cloned() } else { None };
        HostBlock { address, len, pinned, lease, pool: self.clone() }
    }
}

/// Host memory that returns to its pool on drop. It lies within one region, and so within one
/// registration: a copy across two would fail.
pub(crate) struct HostBlock {
    address: usize,
    len: usize,
    pinned: bool,
    lease: Option<Lease>,
    pool: Arc<Shared>,
}

// Arrow asks this of a buffer's owner. A shared reference reaches only the immutable fields.
impl RefUnwindSafe for HostBlock {}

impl HostBlock {
    pub(crate) fn address(&self) -> usize {
        self.address
    }

    /// Whether it was pinned when it was handed out. It stays so for as long as its lease lives.
    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned
    }

    /// A pinned block starts with a lease. A result keeps none, so that it does not keep its region pinned.
    pub(crate) fn take_lease(&mut self) -> Option<Lease> {
        self.lease.take()
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        if self.pool.birth.is_inherited() {
            // The books list regions that a child has not got, whose addresses it may be using.
            return mem::forget(self.pool.clone());
        }
        self.lease = None;
        let free = self.pool.books.lock().take_back(self.address, self.len, self.pinned);
        match free {
            Some(free) => self.pool.discard(free),
            None => self.pool.queue.wake_first(),
        }
        self.pool.bell.ring();
    }
}
