//! One piece of host memory, and how it is handed out and taken back.

use std::mem;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::HostKind;
use super::state::{HostState, Region, SharedHostState};
use crate::system::Mapping;

/// A hold on a pinned region, which keeps the pool from unpinning it. Whoever has the device use a block
/// needs one.
pub(crate) type Lease = Arc<Mapping>;

/// Host memory that returns to its pool on drop. It lies within one region, because a copy across two
/// registrations would fail.
pub(crate) struct HostBlock {
    address: usize,
    len: usize,
    kind: HostKind,
    lease: Option<Lease>,
    pool: Arc<SharedHostState>,
}

// Arrow asks this of a buffer's owner. A shared reference reaches only the immutable fields.
impl RefUnwindSafe for HostBlock {}

impl HostBlock {
    pub(crate) fn address(&self) -> usize {
        self.address
    }

    /// Returns whether the block was pinned when it was handed out. It stays so while its lease lives.
    pub(crate) fn is_pinned(&self) -> bool {
        self.kind == HostKind::Pinned
    }

    /// Takes the lease that a pinned block starts with. A result keeps none, so that it does not keep its
    /// region pinned.
    pub(crate) fn take_lease(&mut self) -> Option<Lease> {
        self.lease.take()
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        if self.pool.birth.is_inherited() {
            // A forked child must never drop the state. It lists regions that the child did not inherit,
            // whose addresses the child may be using for something else.
            mem::forget(self.pool.clone());
            return;
        }
        self.lease = None;
        let free_pages = self.pool.lock().take_back(self.address, self.len, self.kind);
        match free_pages {
            Some(free_pages) => self.pool.discard(free_pages),
            None => self.pool.queue.wake_first(),
        }
        self.pool.reaper.wake();
    }
}

impl SharedHostState {
    /// Takes a block from the cache, but not from an idle region that is longer than `max_region`.
    pub(super) fn take_block(
        self: &Arc<Self>,
        len: usize,
        kind: HostKind,
        max_region: usize,
    ) -> Option<HostBlock> {
        let mut state = self.lock();
        if state.heap(kind).would_break_into(len).is_some_and(|region| region > max_region) {
            return None;
        }
        let address = state.heap(kind).take(len)?;
        let block = self.hand_out(&mut state, address, len, kind);
        state.retire_if_forking(address, kind);
        Some(block)
    }

    /// Puts a region into its heap, and hands out blocks of these lengths from its start.
    pub(super) fn add_region(self: &Arc<Self>, region: Region, lens: &[usize]) -> Vec<HostBlock> {
        let Region { mapping, kind } = region;
        let mut address = mapping.address();
        let mut blocks = Vec::with_capacity(lens.len());
        let mut state = self.lock();
        state.heap(kind).add(mapping, lens.iter().sum());
        for &len in lens {
            blocks.push(self.hand_out(&mut state, address, len, kind));
            address += len;
        }
        if let Some(block) = blocks.first() {
            state.retire_if_forking(block.address, kind);
        }
        blocks
    }

    fn hand_out(
        self: &Arc<Self>,
        state: &mut HostState,
        address: usize,
        len: usize,
        kind: HostKind,
    ) -> HostBlock {
        state.note_used(len, kind);
        let lease = match kind {
            HostKind::Pinned => state.pinned_heap.region_at(address).cloned(),
            HostKind::Ordinary => None,
        };
        HostBlock { address, len, kind, lease, pool: self.clone() }
    }
}
