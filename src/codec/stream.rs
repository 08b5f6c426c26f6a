//! How the codecs keep memory busy while they compute.

use super::cell::{BLOCK, LINE};
use crate::system::prefetch;

/// Unpacking writes this many bytes at a time. The core's write buffers take them at once, and
/// drain while the next are computed.
pub(super) const BURST: usize = 8 * LINE;

pub(super) type Burst = [u8; BURST];

/// Takes a block's bursts in order.
pub(super) trait Sink {
    fn put(&mut self, burst: &Burst);
}

const PAGE: usize = 4096;

/// The hardware's prefetcher stops at each page's end, so it is given eight pages at a time.
const PAGES: usize = 8;
pub(super) const BLOCKS_PER_GROUP: usize = PAGES * PAGE / BLOCK;
const LINES: usize = BLOCK / LINE;

/// One block's share of the prefetches for the next group of pages.
pub(super) struct PagePrefetcher {
    start: usize,
    asked: usize,
}

impl PagePrefetcher {
    pub(super) const NOTHING: Self = Self { start: 0, asked: LINES };

    /// Starts the prefetches of the block that has this position in its own group.
    #[inline(always)]
    pub(super) fn of(next_group: usize, share: usize) -> Self {
        Self { start: next_group.wrapping_add(share * PAGE / BLOCKS_PER_GROUP), asked: 0 }
    }

    /// Prefetches the first group of `count` blocks at once, since no block comes before it.
    #[inline(always)]
    pub(super) fn first_group(address: usize, count: usize) {
        let pages = count.min(BLOCKS_PER_GROUP) * BLOCK / PAGE;
        for line in (0..PAGE).step_by(LINE) {
            for page in 0..pages {
                prefetch(address.wrapping_add(page * PAGE + line));
            }
        }
    }

    /// Prefetches one more line of each page, if any is left.
    #[inline(always)]
    pub(super) fn step(&mut self) {
        if self.asked < LINES {
            for page in 0..PAGES {
                prefetch(self.start.wrapping_add(page * PAGE + self.asked / PAGES * LINE));
            }
            self.asked += PAGES;
        }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self) {
        while self.asked < LINES {
            self.step();
        }
    }
}
