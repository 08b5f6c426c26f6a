//! Giving back the free parts of regions that still hold results.
//!
//! A pinned region cannot lose any of its pages. So it is first *retired*: it serves no more blocks, and
//! gives no more leases. Once the last lease has ended it is *trimmed*: unpinned, with its free pages given
//! back. From then on each block gives its own pages back as it is dropped, and needs no pool or driver.

use std::cmp::Reverse;
use std::mem;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::HostPool;
use super::host_books::{Books, Shared};
use crate::driver::Direction;
use crate::error::{Error, MemoryKind, Result};
use crate::system::sync::thread;
use crate::system::{HUGE_PAGE, Mapping, page_size};

/// Pages of a trimmed region that no block touches. They count against the budget until they are discarded.
pub(super) struct FreePages {
    mapping: Arc<Mapping>,
    ranges: Vec<Range<usize>>,
}

/// A region with blocks in use and no lease.
struct Candidate {
    address: usize,
    len: usize,
    pinned: bool,
    /// The bytes of its free pages.
    gaps: usize,
}

fn whole_pages(range: Range<usize>) -> Range<usize> {
    range.start.next_multiple_of(page_size())..range.end - range.end % page_size()
}

/// A heap holds each region once, and only a holder of the books' lock can take a first lease.
fn is_leased(region: &Arc<Mapping>) -> bool {
    Arc::strong_count(region) > 1
}

impl Books {
    /// `address` starts a region in the pinned heap, or in the ordinary one.
    pub(super) fn retire(&mut self, address: usize, pinned: bool) {
        let heap = if pinned { &mut self.pinned_heap } else { &mut self.ordinary_heap };
        heap.move_region(address, &mut self.retired_heap);
        if let Some(region) = self.retired_heap.region_at(address) {
            region.retire();
            self.untrimmed.insert(address, pinned);
        }
    }

    /// Takes back a block of a retired region, and gives the pages that are free by that.
    pub(super) fn take_back_retired(
        &mut self,
        mapping: Arc<Mapping>,
        block: Range<usize>,
    ) -> Option<FreePages> {
        let gap = whole_pages(self.retired_heap.give_back(block.start, block.len()));
        let untrimmed = self.untrimmed.get(&mapping.address()).copied();
        self.note_unused(block.len(), untrimmed == Some(true));
        if untrimmed.is_some() {
            return None;
        }
        self.retired_heap.remove_if_idle(&mapping);
        // The rest of the gap was discarded before.
        let start = gap.start.max(block.start - block.start % page_size());
        let pages = start..gap.end.min(block.end.next_multiple_of(page_size()));
        Some(FreePages { mapping, ranges: vec![pages] })
    }

    /// The widest gaps first.
    fn candidates(&self) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (heap, pinned) in [(&self.ordinary_heap, false), (&self.pinned_heap, true)] {
            for region in heap.regions().filter(|it| !heap.is_idle(it) && !is_leased(it)) {
                let gaps = heap.free_ranges(region).map(|range| whole_pages(range).len()).sum();
                let (address, len) = (region.address(), region.len());
                candidates.extend((gaps > 0).then_some(Candidate { address, len, pinned, gaps }));
            }
        }
        candidates.sort_by_key(|candidate| Reverse(candidate.gaps));
        candidates
    }

    /// Retires the first candidates, until their gaps come to `bytes`.
    fn retire_for(&mut self, candidates: Vec<Candidate>, mut bytes: usize) {
        for Candidate { address, pinned, gaps, .. } in candidates {
            if bytes == 0 {
                break;
            }
            self.retire(address, pinned);
            bytes = bytes.saturating_sub(gaps);
        }
    }

    /// A retired region that is ready to be trimmed, and whether it is pinned.
    fn next_to_trim(&self) -> Option<(usize, bool)> {
        let is_ready = |&(address, _): &(usize, bool)| !self.is_leased(address);
        self.untrimmed.iter().map(|(&address, &pinned)| (address, pinned)).find(is_ready)
    }

    fn is_leased(&self, retired: usize) -> bool {
        self.retired_heap.region_at(retired).is_some_and(is_leased)
    }

    /// Counts a retired region as ordinary memory, and gives its free pages.
    fn trim(&mut self, address: usize) -> Option<FreePages> {
        let was_pinned = self.untrimmed.remove(&address)?;
        let mapping = self.retired_heap.region_at(address)?.clone();
        let gaps: Vec<_> = self.retired_heap.free_ranges(&mapping).collect();
        if was_pinned {
            let free: usize = gaps.iter().map(Range::len).sum();
            self.note_unpinned(mapping.len(), mapping.len() - free);
        }
        self.retired_heap.remove_if_idle(&mapping);
        Some(FreePages { mapping, ranges: gaps.into_iter().map(whole_pages).collect() })
    }
}

impl Shared {
    /// Call it outside the books' lock.
    pub(super) fn discard(&self, FreePages { mapping, ranges }: FreePages) {
        let bytes = ranges.iter().map(Range::len).sum();
        for pages in ranges.into_iter().filter(|pages| !pages.is_empty()) {
            // SAFETY: no block touches them, and a retired region hands out no more.
            unsafe { mapping.discard(pages) };
        }
        drop(mapping);
        self.accounting.release(MemoryKind::Host, || {
            self.books.lock().forget(bytes, false);
            bytes
        });
        self.queue.wake_first();
    }
}

impl HostPool {
    /// Gives back gaps of as many bytes as the end of `wanted`, or of all there are, unless those are
    /// fewer than its start. True if it gave any back.
    pub(super) fn release_gaps(&self, wanted: RangeInclusive<usize>) -> bool {
        let mut books = self.shared.books.lock();
        let candidates = books.candidates();
        if candidates.iter().map(|candidate| candidate.gaps).sum::<usize>() >= *wanted.start() {
            books.retire_for(candidates, *wanted.end());
        }
        drop(books);
        self.trim_retired().unwrap_or(false)
    }

    /// Gives back the gaps of the regions that are over half empty. A huge page's worth may stay, for the
    /// next small results.
    pub(super) fn release_sparse_regions(&self) -> Result<()> {
        let mut books = self.shared.books.lock();
        let mut sparse = books.candidates();
        sparse.retain(|candidate| candidate.gaps > candidate.len / 2);
        let gaps: usize = sparse.iter().map(|candidate| candidate.gaps).sum();
        books.retire_for(sparse, gaps.saturating_sub(HUGE_PAGE));
        drop(books);
        self.trim_retired().map(drop)
    }

    /// Retires every region that has a block in use, except the ring's. True if any is now to be trimmed.
    pub(crate) fn retire_regions_in_use(&self) -> bool {
        let mut books = self.shared.books.lock();
        let ring = books.ring;
        for pinned in [false, true] {
            let heap = books.heap(pinned);
            let in_use = heap.regions().filter(|region| !heap.is_idle(region));
            let in_use: Vec<_> = in_use.map(|region| region.address()).collect();
            for address in in_use.into_iter().filter(|&address| Some(address) != ring) {
                books.retire(address, pinned);
            }
        }
        !books.untrimmed.is_empty()
    }

    /// The device is gone, so no region that is still in use will serve again.
    pub(super) fn close(&self) {
        self.shared.books.lock().ring = None;
        self.retire_regions_in_use();
    }

    pub(super) fn has_untrimmed(&self) -> bool {
        !self.shared.books.lock().untrimmed.is_empty()
    }

    /// Whether a transfer or a `PinnedBuffer` keeps a retired region pinned.
    pub(super) fn has_leased_retired(&self) -> bool {
        let books = self.shared.books.lock();
        books.untrimmed.keys().any(|&address| books.is_leased(address))
    }

    /// Trims the retired regions that have no lease. True if there were any.
    pub(crate) fn trim_retired(&self) -> Result<bool> {
        let (_releasing, mut has_trimmed) = (self.releasing.lock(), false);
        let next = || self.shared.books.lock().next_to_trim();
        while let Some((address, pinned)) = next() {
            // SAFETY: the pool pinned it, and whatever has the device use it holds a lease.
            match if pinned { unsafe { self.driver.unpin(address) } } else { Ok(()) } {
                Ok(()) => self.trim_unpinned(address),
                Err(Error::DeviceLost { .. }) => self.trim_abandoned(address),
                Err(error) => return Err(error),
            }
            has_trimmed = true;
        }
        Ok(has_trimmed)
    }

    /// The same, and until `give_up` it waits for the downloads that hold leases. The janitor does the rest.
    pub(super) fn trim_retired_after_downloads(&self, give_up: Instant) {
        loop {
            let is_downloading = self.activity.in_flight(Direction::Download) > 0;
            let is_done = self.trim_retired().is_err() || !self.has_untrimmed();
            if is_done || !is_downloading || Instant::now() >= give_up {
                return self.shared.bell.ring();
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// For the retired regions that the driver would not unpin.
    pub(super) fn abandon_untrimmed(&self) {
        let untrimmed: Vec<_> = self.shared.books.lock().untrimmed.keys().copied().collect();
        for address in untrimmed {
            self.trim_abandoned(address);
        }
    }

    /// The driver would take any later mapping at these addresses for the old pages, so they stay taken.
    fn trim_abandoned(&self, address: usize) {
        mem::forget(self.shared.books.lock().retired_heap.region_at(address).cloned());
        self.trim_unpinned(address);
    }

    fn trim_unpinned(&self, address: usize) {
        let free = self.shared.books.lock().trim(address);
        if let Some(free) = free {
            self.shared.discard(free);
            self.process.trimmed.fetch_add(1, Ordering::SeqCst);
        }
    }
}
