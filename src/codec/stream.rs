//! How the codecs keep memory busy while they compute.

use super::cell::{BLOCK, LINE};
use crate::system::prefetch;

/// So few lines that the core's write buffers take them at once, and drain during the next.
pub(super) const CHUNK: usize = 8 * LINE;

pub(super) type Chunk = [u8; CHUNK];

/// Takes a block's chunks in order.
pub(super) trait Sink {
    fn put(&mut self, chunk: &Chunk);
}

const PAGE: usize = 4096;

/// The hardware's prefetcher stops at each page's end, so it is given eight pages at a time.
const PAGES: usize = 8;
const BLOCKS_A_GROUP: usize = PAGES * PAGE / BLOCK;
const LINES: usize = BLOCK / LINE;

/// One block's share of the prefetches for the next group of pages.
pub(super) struct Ahead {
    start: usize,
    asked: usize,
}

impl Ahead {
    pub(super) const NOTHING: Self = Self { start: 0, asked: LINES };

    /// For the block at `address`, which has this position among consecutive ones.
    #[inline(always)]
    pub(super) fn of(address: usize, position: usize) -> Self {
        let share = position % BLOCKS_A_GROUP;
        let next_group = address.wrapping_add((BLOCKS_A_GROUP - share) * BLOCK);
        Self { start: next_group.wrapping_add(share * PAGE / BLOCKS_A_GROUP), asked: 0 }
    }

    /// Asks for the next chunk's worth, if any is left.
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
