//! Giving back the free parts of regions that still hold results.
//!
//! A pinned region cannot lose any of its pages. So it is first *retired*: it serves no more blocks, and
//! gives no more leases. Once the last lease has ended it is *trimmed*: unpinned, with its free pages given
//! back. From then on each block gives its own pages back as it is dropped, and needs no pool or driver.

use std::cmp::Reverse;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::state::{HostState, SharedHostState};
use super::{HostKind, HostPool};
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::system::sync::thread;
use crate::system::{HUGE_PAGE, Mapping, page_size};

/// Pages of a trimmed region that no block touches. They count against the budget until they are discarded.
pub(super) struct FreePages {
    mapping: Arc<Mapping>,
    ranges: Vec<Range<usize>>,
}

/// A region that retiring would gain from at once: it has blocks in use, free pages and no lease.
struct FragmentedRegion {
    address: usize,
    len: usize,
    kind: HostKind,
    /// The bytes of its free pages.
    gaps: usize,
}

fn total_gaps(regions: &[FragmentedRegion]) -> usize {
    regions.iter().map(|region| region.gaps).sum()
}

fn whole_pages(range: Range<usize>) -> Range<usize> {
    range.start.next_multiple_of(page_size())..range.end - range.end % page_size()
}

/// A heap holds each region once, so any further reference is a lease. Only a holder of the state's lock can
/// take a first one.
fn is_leased(region: &Arc<Mapping>) -> bool {
    Arc::strong_count(region) > 1
}

impl HostState {
    /// Retires the region that starts at `address` in the heap of this kind.
    pub(super) fn retire(&mut self, address: usize, kind: HostKind) {
        let heap = match kind {
            HostKind::Ordinary => &mut self.ordinary_heap,
            HostKind::Pinned => &mut self.pinned_heap,
        };
        heap.move_region(address, &mut self.retired_heap);
        if let Some(region) = self.retired_heap.region_at(address) {
            region.retire();
            self.untrimmed.insert(address, kind);
        }
    }

    /// Takes back a block of a retired region. If the region is trimmed, it returns the pages that this frees.
    pub(super) fn take_back_retired(
        &mut self,
        mapping: Arc<Mapping>,
        block: Range<usize>,
    ) -> Option<FreePages> {
        let gap = whole_pages(self.retired_heap.give_back(block.start, block.len()));
        if let Some(&kind) = self.untrimmed.get(&mapping.address()) {
            self.note_unused(block.len(), kind);
            return None;
        }
        self.note_unused(block.len(), HostKind::Ordinary);
        self.retired_heap.remove_if_idle(&mapping);
        // Only the pages that the block touched are newly free. The rest of the gap was discarded before.
        let start = gap.start.max(block.start - block.start % page_size());
        let pages = start..gap.end.min(block.end.next_multiple_of(page_size()));
        Some(FreePages { mapping, ranges: vec![pages] })
    }

    /// Returns the fragmented regions, those with the most free pages first.
    fn fragmented_regions(&mut self) -> Vec<FragmentedRegion> {
        let mut regions = Vec::new();
        for kind in HostKind::BOTH {
            let heap = &*self.heap(kind);
            for region in heap.regions().filter(|it| !heap.is_idle(it) && !is_leased(it)) {
                let gaps = heap.free_ranges(region).map(|range| whole_pages(range).len()).sum();
                if gaps > 0 {
                    let address = region.address();
                    regions.push(FragmentedRegion { address, len: region.len(), kind, gaps });
                }
            }
        }
        regions.sort_by_key(|region| Reverse(region.gaps));
        regions
    }

    /// Retires these regions in order, until their gaps come to `bytes`.
    fn retire_for(&mut self, regions: Vec<FragmentedRegion>, mut bytes: usize) {
        for region in regions {
            if bytes == 0 {
                break;
            }
            self.retire(region.address, region.kind);
            bytes = bytes.saturating_sub(region.gaps);
        }
    }

    /// Returns the address and kind of a retired region that is ready to be trimmed.
    fn next_to_trim(&self) -> Option<(usize, HostKind)> {
        let (&address, &kind) = self.untrimmed.iter().find(|&(&at, _)| !self.is_leased(at))?;
        Some((address, kind))
    }

    fn is_leased(&self, retired_address: usize) -> bool {
        self.retired_heap.region_at(retired_address).is_some_and(is_leased)
    }

    /// Counts a retired region as trimmed, and so as ordinary memory. Returns its free pages.
    fn trim(&mut self, address: usize) -> Option<FreePages> {
        let kind = self.untrimmed.remove(&address)?;
        let mapping = self.retired_heap.region_at(address)?.clone();
        let gaps: Vec<_> = self.retired_heap.free_ranges(&mapping).collect();
        if kind == HostKind::Pinned {
            let free: usize = gaps.iter().map(Range::len).sum();
            self.demote_in_use(mapping.len(), mapping.len() - free);
        }
        self.retired_heap.remove_if_idle(&mapping);
        Some(FreePages { mapping, ranges: gaps.into_iter().map(whole_pages).collect() })
    }
}

impl SharedHostState {
    /// Gives pages back to the system and to the budget. The caller must not hold the state's lock.
    pub(super) fn discard(&self, FreePages { mapping, ranges }: FreePages) {
        let bytes = ranges.iter().map(Range::len).sum();
        for pages in ranges.into_iter().filter(|pages| !pages.is_empty()) {
            // SAFETY: No block touches them, and a retired region hands out no more.
            unsafe { mapping.discard(pages) };
        }
        drop(mapping);
        self.release_budget(bytes, HostKind::Ordinary);
    }
}

impl HostPool {
    /// Retires regions until their gaps come to `most` bytes, unless all gaps together are under `least`.
    /// Returns whether it trimmed any region.
    pub(super) fn release_gaps(&self, least: usize, most: usize) -> bool {
        let mut state = self.state.lock();
        let regions = state.fragmented_regions();
        if total_gaps(&regions) >= least {
            state.retire_for(regions, most);
        }
        drop(state);
        self.trim_retired().unwrap_or(false)
    }

    /// Gives back the gaps of the regions that are mostly empty. A huge page's worth may stay, for the next
    /// small results.
    pub(super) fn release_sparse_regions(&self) -> Result<()> {
        let mut state = self.state.lock();
        let mut sparse = state.fragmented_regions();
        sparse.retain(|region| region.gaps > region.len / self.tuning.sparse_region_divisor);
        let bytes = total_gaps(&sparse).saturating_sub(HUGE_PAGE);
        state.retire_for(sparse, bytes);
        drop(state);
        self.trim_retired()?;
        Ok(())
    }

    /// Retires every region that has a block in use, except the ring's. Returns whether any region is left to
    /// be trimmed.
    pub(crate) fn retire_regions_in_use(&self) -> bool {
        let mut state = self.state.lock();
        let ring = state.ring;
        for kind in HostKind::BOTH {
            let heap = state.heap(kind);
            let in_use = heap.regions().filter(|region| !heap.is_idle(region));
            let addresses: Vec<_> = in_use.map(|region| region.address()).collect();
            for address in addresses {
                if Some(address) != ring {
                    state.retire(address, kind);
                }
            }
        }
        !state.untrimmed.is_empty()
    }

    /// Retires all regions in use, the ring's too. The device is gone, so none of them will serve again.
    pub(in crate::memory) fn close(&self) {
        self.state.lock().ring = None;
        self.retire_regions_in_use();
    }

    pub(in crate::memory) fn has_untrimmed(&self) -> bool {
        !self.state.lock().untrimmed.is_empty()
    }

    /// Returns whether a transfer or a `PinnedBuffer` keeps a retired region pinned.
    pub(in crate::memory) fn has_leased_retired(&self) -> bool {
        let state = self.state.lock();
        state.untrimmed.keys().any(|&address| state.is_leased(address))
    }

    /// Trims the retired regions that have no lease, and returns whether there were any.
    pub(crate) fn trim_retired(&self) -> Result<bool> {
        let _releasing = self.releasing.lock();
        let mut has_trimmed = false;
        loop {
            let Some((address, kind)) = self.state.lock().next_to_trim() else {
                return Ok(has_trimmed);
            };
            let unpinned = match kind {
                // SAFETY: The pool pinned it. It has no lease, so the device does not use it.
                HostKind::Pinned => unsafe { self.driver.unpin(address) },
                HostKind::Ordinary => Ok(()),
            };
            match unpinned {
                Ok(()) => self.trim_unpinned(address),
                Err(Error::DeviceLost { .. }) => self.trim_abandoned(address),
                Err(error) => return Err(error),
            }
            has_trimmed = true;
        }
    }

    /// Trims the retired regions, and waits until `deadline` for downloads to end their leases. It leaves
    /// the rest to the reaper.
    pub(in crate::memory) fn trim_retired_after_downloads(&self, deadline: Instant) {
        loop {
            let is_downloading = self.activity.in_flight(Direction::Download) > 0;
            let is_done = self.trim_retired().is_err() || !self.has_untrimmed();
            if is_done || !is_downloading || Instant::now() >= deadline {
                break;
            }
            thread::sleep(self.tuning.fork_poll);
        }
        self.state.reaper.wake();
    }

    /// Trims the retired regions that the driver would not unpin.
    pub(super) fn abandon_untrimmed(&self) {
        let untrimmed: Vec<_> = self.state.lock().untrimmed.keys().copied().collect();
        for address in untrimmed {
            self.trim_abandoned(address);
        }
    }

    /// Trims a region that is still registered, and never unmaps it. The driver would take any later mapping
    /// at these addresses for the old pages.
    fn trim_abandoned(&self, address: usize) {
        mem::forget(self.state.lock().retired_heap.region_at(address).cloned());
        self.trim_unpinned(address);
    }

    fn trim_unpinned(&self, address: usize) {
        let free_pages = self.state.lock().trim(address);
        if let Some(free_pages) = free_pages {
            self.state.discard(free_pages);
            self.process.trimmed.fetch_add(1, Ordering::SeqCst);
        }
    }
}
