//! The host's side of packing: the same codecs, compiled for each instruction set.

use super::cell::LINE;
use super::stream::BLOCKS_PER_GROUP;
use super::{
    BLOCK, Block, Burst, CELL, Codec, HEADER, PagePrefetcher, Shape, Sink, pack_block, split_cell,
    unpack_block,
};
use crate::system::{Stores, prefetch, prefetch_to_write};

/// A source of blocks to pack.
pub(crate) trait Blocks {
    /// Returns the block at this position, either where it lies or written into `spare`.
    fn block<'a>(&'a self, position: usize, spare: &'a mut Block) -> &'a Block;

    /// Returns the address at which this block starts, if it starts anywhere in memory.
    fn address(&self, position: usize) -> Option<usize>;
}

impl Blocks for &[Block] {
    fn block<'a>(&'a self, position: usize, _: &'a mut Block) -> &'a Block {
        &self[position]
    }

    fn address(&self, position: usize) -> Option<usize> {
        self.get(position).map(|block| block.as_ptr().addr())
    }
}

/// Packs a block into each cell, and gives the bytes that must travel.
pub(crate) fn pack(shape: Shape, source: &dyn Blocks, cells: &mut [u8], stores: Stores) -> usize {
    Isa::best().pack(shape, source, cells, stores)
}

/// Unpacks each cell into a block, past the cache, and gives the bytes that have travelled.
pub(crate) fn unpack(shape: Shape, cells: &[u8], blocks: &mut [u8]) -> usize {
    Isa::best().unpack(shape, cells, blocks)
}

/// Returns the bytes that the source's first block would take on the link.
pub(crate) fn packed_len(shape: Shape, source: &dyn Blocks) -> usize {
    pack(shape, source, &mut [0; CELL], Stores::Cached)
}

/// An instruction set that this processor runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Isa(Level);

#[derive(Clone, Copy, Debug)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Isa {
    pub(super) const PORTABLE: Self = Self(Level::Portable);

    /// Returns the instruction sets that this processor runs, widest first.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, x86::has_avx512()),
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, x86::has_avx2()),
            (Level::Portable, true),
        ];
        levels.into_iter().filter_map(|(level, runs)| runs.then_some(Self(level)))
    }

    fn best() -> Self {
        Self::all().next().unwrap_or(Self::PORTABLE)
    }

    pub(super) fn pack(
        self,
        shape: Shape,
        source: &dyn Blocks,
        cells: &mut [u8],
        stores: Stores,
    ) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: only `all` makes this level, having found it.
            Level::Avx512 => unsafe { x86::avx512::pack(shape, source, cells, stores) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Level::Avx2 => unsafe { x86::avx2::pack(shape, source, cells, stores) },
            Level::Portable => pack_cells(shape, source, cells, Stores::Cached, copy_line),
        }
    }

    pub(super) fn unpack(self, shape: Shape, cells: &[u8], blocks: &mut [u8]) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: only `all` makes this level, having found it.
            Level::Avx512 => unsafe { x86::avx512::unpack(shape, cells, blocks) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Level::Avx2 => unsafe { x86::avx2::unpack(shape, cells, blocks) },
            Level::Portable => unpack_cells(shape, cells, blocks, copy_line),
        }
    }
}

type CacheLine = [u8; LINE];

fn copy_line(to: &mut CacheLine, from: &CacheLine) {
    *to = *from;
}

#[repr(align(64))]
struct Aligned(Block);

#[inline(always)]
fn pack_cells(
    shape: Shape,
    source: &dyn Blocks,
    cells: &mut [u8],
    stores: Stores,
    stream: impl Fn(&mut CacheLine, &CacheLine),
) -> usize {
    let [Aligned(spare), Aligned(payload), Aligned(scratch)] =
        &mut [const { Aligned([0; BLOCK]) }; 3];
    let cells = cells.as_chunks_mut::<CELL>().0;
    let mut sent = 0;
    let mut last_len = 0;
    let count = cells.len();
    // Blocks past the last are another thread's to fetch.
    let group_at = |position: usize| source.address(position).filter(|_| position < count);
    if let Some(address) = group_at(0) {
        PagePrefetcher::first_group(address, count);
    }
    let mut next_group = None;
    for (position, cell) in cells.iter_mut().enumerate() {
        let share = position % BLOCKS_PER_GROUP;
        if share == 0 {
            next_group = group_at(position + BLOCKS_PER_GROUP);
        }
        let mut prefetcher =
            next_group.map_or(PagePrefetcher::NOTHING, |it| PagePrefetcher::of(it, share));
        let block = source.block(position, spare);
        if stores == Stores::Cached {
            prefetch_to_write(cell.as_ptr().addr()..cell.as_ptr().addr() + last_len);
        }
        let header = pack_block(shape, block, payload, scratch, &mut prefetcher);
        prefetcher.finish();
        let payload = if header.codec == Codec::Raw { block } else { &*payload };
        let (front, rest) = cell[..header.len].split_at_mut(HEADER);
        for (to, from) in [(front, &header.write()[..]), (rest, payload)] {
            for (to, from) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
                if stores == Stores::Cached { *to = *from } else { stream(to, from) }
            }
        }
        sent += header.len;
        last_len = header.len;
    }
    sent
}

#[inline(always)]
fn unpack_cells(
    shape: Shape,
    cells: &[u8],
    blocks: &mut [u8],
    stream: impl Fn(&mut CacheLine, &CacheLine),
) -> usize {
    let mut sink = Lines { rest: blocks, stream };
    let mut sent = 0;
    let cells = cells.as_chunks().0;
    for (position, cell) in cells.iter().enumerate() {
        let (header, payload) = split_cell(cell);
        // The first cell also asks for those that no cell before it could.
        let first_ahead = if position == 0 { 0 } else { position + 2 };
        for ahead in cells.iter().take(position + 3).skip(first_ahead) {
            prefetch_cell(ahead.as_ptr().addr(), header.len);
        }
        unpack_block(shape, &header, payload, &mut sink);
        sent += header.len;
    }
    sent
}

/// The hardware cannot foresee the jump to a cell, and neighbours are usually equally long.
#[inline(always)]
fn prefetch_cell(address: usize, len: usize) {
    for line in 0..len / LINE {
        prefetch(address + line * LINE);
    }
}

struct Lines<'a, F> {
    rest: &'a mut [u8],
    stream: F,
}

impl<F: Fn(&mut CacheLine, &CacheLine)> Sink for Lines<'_, F> {
    #[inline(always)]
    fn put(&mut self, burst: &Burst) {
        let to = self.rest.split_off_mut(..burst.len()).expect("a block for each cell");
        for (to, from) in to.as_chunks_mut().0.iter_mut().zip(burst.as_chunks().0) {
            (self.stream)(to, from);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    pub(super) fn has_avx2() -> bool {
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("fma")
    }

    pub(super) fn has_avx512() -> bool {
        has_avx2()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }

    macro_rules! level {
        ($name:ident, $features:literal, $width:literal, $load:ident, $stream:ident) => {
            pub(super) mod $name {
                use std::arch::x86_64::*;

                use super::super::*;

                #[target_feature(enable = $features)]
                pub(in super::super) fn pack(
                    shape: Shape,
                    source: &dyn Blocks,
                    cells: &mut [u8],
                    stores: Stores,
                ) -> usize {
                    let sent =
                        pack_cells(shape, source, cells, stores, |to, from| stream(to, from));
                    _mm_sfence();
                    sent
                }

                #[target_feature(enable = $features)]
                pub(in super::super) fn unpack(shape: Shape, cells: &[u8], to: &mut [u8]) -> usize {
                    let sent = unpack_cells(shape, cells, to, |to, from| stream(to, from));
                    _mm_sfence();
                    sent
                }

                /// Writes a line past the cache. Nothing may use the line again before a fence.
                #[inline]
                #[target_feature(enable = $features)]
                fn stream(to: &mut CacheLine, from: &CacheLine) {
                    if !to.as_ptr().addr().is_multiple_of(LINE) {
                        return copy_line(to, from);
                    }
                    for at in (0..LINE).step_by($width) {
                        // SAFETY: both have these bytes, aligned where they are written. The two
                        // callers write each line once, and fence before they return.
                        unsafe {
                            $stream(
                                to.as_mut_ptr().add(at).cast(),
                                $load(from.as_ptr().add(at).cast()),
                            )
                        };
                    }
                }
            }
        };
    }

    level!(avx2, "avx2,bmi2,fma", 32, _mm256_loadu_si256, _mm256_stream_si256);
    level!(
        avx512,
        "avx512f,avx512bw,avx512dq,avx512vl,bmi2,fma",
        64,
        _mm512_loadu_si512,
        _mm512_stream_si512
    );
}
