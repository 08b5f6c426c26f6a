//! The host pool's bookkeeping: what is mapped, pinned and handed out, and what the budgets allow.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use parking_lot::Mutex;

use super::bell::Bell;
use super::line::Line;
use super::{Gauge, MemoryUsage};
use crate::error::{Error, MemoryKind};
use crate::system::{Birth, Heap, Mapping, page_size};

/// The part of the pool that its blocks share.
pub(super) struct Shared {
    pub(super) books: Mutex<Books>,
    pub(super) line: Line,
    pub(super) bell: Arc<Bell>,
    pub(super) birth: Birth,
}

#[derive(Default)]
pub(super) struct Books {
    pinned_heap: Heap,
    ordinary_heap: Heap,
    pinned: Account,
    /// Pinned and ordinary together.
    all: Account,
    /// Ordinary bytes that would be pinned, but for the transfers that it would have stalled.
    pub(super) deferred: usize,
}

#[derive(Default)]
struct Account {
    budget: usize,
    /// Whole regions, those still being made or released included.
    held: usize,
    used: Gauge,
    /// What is never given back: the staging ring.
    fixed: usize,
    /// What `reserve` asked to be kept.
    floor: usize,
}

impl Account {
    fn room(&self) -> usize {
        self.budget - self.held
    }

    fn usage(&self) -> MemoryUsage {
        self.used.usage(self.held, self.budget)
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
    pub(super) fn new(pinned_budget: usize, host_budget: usize) -> Self {
        let account = |budget| Account { budget, ..Account::default() };
        Self { pinned: account(pinned_budget), all: account(host_budget), ..Self::default() }
    }

    pub(super) fn heap(&mut self, pinned: bool) -> &mut Heap {
        if pinned { &mut self.pinned_heap } else { &mut self.ordinary_heap }
    }

    fn accounts(&mut self, pinned: bool) -> impl Iterator<Item = &mut Account> {
        [Some(&mut self.all), pinned.then_some(&mut self.pinned)].into_iter().flatten()
    }

    /// Grants a region of `ideal` bytes, or at least of `needed`, if releasing the cache allows it.
    pub(super) fn admit(&mut self, needed: usize, ideal: usize, pinned: bool) -> Admission {
        let room = self.room(pinned);
        if let Some(len) = [ideal, needed].into_iter().find(|&len| len <= room) {
            self.accounts(pinned).for_each(|account| account.held += len);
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
        let longest = ideal.saturating_mul(2).min(self.pinned.room());
        let mapping = self.ordinary_heap.remove_idle(needed, longest)?;
        self.pinned.held += mapping.len();
        Some(mapping)
    }

    /// The same for any region that a deferral left unpinned.
    pub(super) fn promote_deferred(&mut self) -> Option<Arc<Mapping>> {
        self.deferred = self.deferred.min(self.all.held - self.pinned.held);
        let mapping = self.promote(0, self.deferred / 2)?;
        self.deferred -= mapping.len();
        Some(mapping)
    }

    pub(super) fn fix(&mut self, len: usize, pinned: bool) {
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
        self.pinned.held -= len;
    }

    pub(super) fn remove_idle(&mut self, pinned: bool) -> Option<Region> {
        self.heap(pinned).remove_idle(0, usize::MAX).map(|mapping| Region { mapping, pinned })
    }

    /// Stops counting a region.
    pub(super) fn forget(&mut self, len: usize, pinned: bool) {
        self.accounts(pinned).for_each(|account| account.held -= len);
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
        Some(self.hand_out(&mut books, address, len, pinned))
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
        blocks.collect()
    }

    fn hand_out(
        self: &Arc<Self>,
        books: &mut Books,
        address: usize,
        len: usize,
        pinned: bool,
    ) -> HostBlock {
        books.accounts(pinned).for_each(|account| account.used.add(len));
        HostBlock { address, len, pinned, pool: self.clone() }
    }
}

/// Host memory that returns to its pool on drop. It lies within one region, and so within one
/// registration: a copy across two would fail.
pub(crate) struct HostBlock {
    address: usize,
    len: usize,
    pinned: bool,
    pool: Arc<Shared>,
}

// Arrow asks this of a buffer's owner. A shared reference reaches only the immutable fields.
impl RefUnwindSafe for HostBlock {}

impl HostBlock {
    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        if self.pool.birth.is_inherited() {
            return;
        }
        let mut books = self.pool.books.lock();
        books.heap(self.pinned).give_back(self.address, self.len);
        books.accounts(self.pinned).for_each(|account| account.used.now -= self.len);
        drop(books);
        self.pool.line.wake_first();
        self.pool.bell.ring();
    }
}
