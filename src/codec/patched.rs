//! Packing as narrow codes, for blocks in which some words have none.
//!
//! A [`Coding`] gives most words a code. The others are *misses*. One of them, the *filler*, is
//! whatever lies under the nulls, and costs no more than a code. Any other miss is an *exception*,
//! which travels whole.
//!
//! The payload has each row's distance from a base code, then the exceptions' words, and then their
//! rows in order, as 16 bits each. In a block with misses, their distance is zero and no other is.

use std::array;

use super::words::{Word, width_of};
use super::{BLOCK, BURST, Block, Burst, Codec, Header, PagePrefetcher, Sink};

/// A coding is chosen from this many words. A GPU's warp takes one in each lane.
pub(super) const SAMPLES: usize = 32;

/// At most one row in this many is an exception. More would gain little, and take long.
pub(super) const ROWS_PER_EXCEPTION: usize = 4;

/// A block is not tried if its sample has more exceptions than this, which leaves room for chance.
const MAX_SAMPLED_EXCEPTIONS: usize = 12;

/// The code of a word that has none.
pub(super) const MISS: u32 = 0;

/// The bytes of a code before it is narrowed.
const CODE: usize = size_of::<u32>();

/// A mapping between words and evenly spaced codes.
pub(super) trait Coding: Copy {
    type Word: Word;

    const CODEC: Codec;

    /// The codes have room for the widest useful distances on either side of a sampled word.
    const CODE_BITS: u32 = if Self::Word::BYTES == 8 { 32 } else { 17 };

    fn new(parameters: Parameters<Self::Word>) -> Self;
    fn parameters(self) -> Parameters<Self::Word>;
    /// Returns the origin under which this code would be zero.
    fn origin_at(self, code: u32) -> Self::Word;
    /// Returns a code that decodes to exactly this word, or [`MISS`]. The filler has no code.
    fn encode(self, word: Self::Word) -> u32;
    fn decode(self, code: u32) -> Self::Word;
}

/// What a header says of its coding.
#[derive(Clone, Copy)]
pub(super) struct Parameters<W> {
    pub(super) origin: W,
    pub(super) scale: W,
    pub(super) filler: W,
}

/// Returns words from all over the block. The odd step keeps a short period from hiding any.
#[inline(always)]
pub(super) fn sample<W: Word>(block: &Block) -> [W; SAMPLES] {
    array::from_fn(|index| W::load(block, index * (BLOCK / W::BYTES / SAMPLES + 1)))
}

/// The range of some codes.
struct CodeRange {
    /// One less than the lowest code but for misses, which wrap to the top.
    below: u32,
    high: u32,
    misses: u32,
}

impl CodeRange {
    #[inline(always)]
    fn of(codes: impl Iterator<Item = u32>) -> Self {
        let (mut below, mut high, mut misses) = (u32::MAX, MISS, 0);
        for code in codes {
            below = below.min(code.wrapping_sub(1));
            high = high.max(code);
            misses += u32::from(code == MISS);
        }
        Self { below, high, misses }
    }

    #[inline(always)]
    fn base(&self) -> u32 {
        if self.misses > 0 { self.below.min(self.high) } else { self.below + 1 }
    }

    #[inline(always)]
    fn width(&self) -> usize {
        width_of((self.high - self.base()).into())
    }

    /// Counts the misses other than the filler, given the words that these are the codes of.
    #[inline(always)]
    fn exceptions<W: Word>(&self, words: impl Iterator<Item = W>, filler: W) -> usize {
        if self.misses == 0 {
            return 0;
        }
        // A sum as wide as the words is vectorised best.
        let mut fillers = W::default();
        for word in words {
            fillers = fillers.plus(W::narrow((word == filler).into()));
        }
        self.misses as usize - fillers.widen() as usize
    }
}

#[inline(always)]
fn payload_len<W: Word>(rows: usize, width: usize, exceptions: usize) -> usize {
    rows * width + exceptions * (W::BYTES + size_of::<u16>())
}

/// Returns whether the sample would take fewer than `width` bytes a row.
#[inline(always)]
fn is_promising<C: Coding>(coding: C, sample: &[C::Word; SAMPLES], width: usize) -> bool {
    let mut codes = [MISS; SAMPLES];
    for (code, &word) in codes.iter_mut().zip(sample) {
        *code = coding.encode(word);
    }
    let range = CodeRange::of(codes.into_iter());
    let exceptions = range.exceptions(sample.iter().copied(), coding.parameters().filler);
    exceptions <= MAX_SAMPLED_EXCEPTIONS
        && payload_len::<C::Word>(SAMPLES, range.width(), exceptions) < SAMPLES * width
}

/// Packs a block, or returns `None` unless it takes fewer than `width_to_beat` bytes a row.
#[inline(always)]
pub(super) fn pack<C: Coding>(
    coding: C,
    sample: &[C::Word; SAMPLES],
    width_to_beat: usize,
    block: &Block,
    payload: &mut Block,
    scratch: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    if !is_promising(coding, sample, width_to_beat) {
        return None;
    }
    let rows = BLOCK / C::Word::BYTES;
    let codes = &mut scratch[..CODE * rows];
    encode(coding, block, codes, prefetcher);
    let range = CodeRange::of((0..rows).map(|row| i32::load(codes, row) as u32));
    prefetcher.step();
    let (base, width) = (range.base(), range.width());
    let Parameters { scale, filler, .. } = coding.parameters();
    let exceptions = range.exceptions((0..rows).map(|row| C::Word::load(block, row)), filler);
    let len = payload_len::<C::Word>(rows, width, exceptions);
    if exceptions > rows / ROWS_PER_EXCEPTION || len >= rows * width_to_beat {
        return None;
    }
    prefetcher.step();
    if exceptions > 0 {
        let (words, rows) = payload[rows * width..].split_at_mut(exceptions * C::Word::BYTES);
        list_exceptions(block, codes, filler, words, rows);
    }
    match width {
        0 => {}
        1 => narrow::<i8>(codes, base, payload),
        2 => narrow::<i16>(codes, base, payload),
        _ => narrow::<i32>(codes, base, payload),
    }
    let origin = coding.origin_at(base);
    Some(Header {
        widths: [width as u8, 0, 0, 0],
        extra: exceptions as u64,
        bases: [origin.widen(), scale.widen(), filler.widen(), (range.misses > 0).into()],
        ..Header::padding(C::CODEC, payload, len)
    })
}

#[inline(always)]
fn encode<C: Coding>(coding: C, block: &Block, codes: &mut [u8], prefetcher: &mut PagePrefetcher) {
    let rows = BURST / C::Word::BYTES;
    let bursts = block.as_chunks::<BURST>().0.iter().zip(codes.chunks_exact_mut(CODE * rows));
    for (index, (burst, codes)) in bursts.enumerate() {
        // The other passes take about a quarter of the time, and so of the prefetches.
        if index % 4 != 1 {
            prefetcher.step();
        }
        for row in 0..rows {
            (coding.encode(C::Word::load(burst, row)) as i32).store(codes, row);
        }
    }
}

#[inline(always)]
fn list_exceptions<W: Word>(
    block: &Block,
    codes: &[u8],
    filler: W,
    listed_words: &mut [u8],
    listed_rows: &mut [u8],
) {
    const GROUP: usize = u64::BITS as usize;
    let groups = block.chunks_exact(GROUP * W::BYTES).zip(codes.chunks_exact(GROUP * CODE));
    let mut listed = 0;
    for (group, (words, codes)) in groups.enumerate() {
        let mut mask = 0;
        for row in 0..GROUP {
            let is_miss = i32::load(codes, row) as u32 == MISS;
            mask |= u64::from(is_miss & (W::load(words, row) != filler)) << row;
        }
        while mask != 0 {
            let row = mask.trailing_zeros() as usize;
            W::load(words, row).store(listed_words, listed);
            ((group * GROUP + row) as i16).store(listed_rows, listed);
            mask &= mask - 1;
            listed += 1;
        }
    }
}

#[inline(always)]
fn narrow<Narrow: Word>(codes: &[u8], base: u32, payload: &mut Block) {
    for row in 0..codes.len() / CODE {
        let distance = (i32::load(codes, row) as u32).saturating_sub(base);
        Narrow::narrow(distance.into()).store(payload, row);
    }
}

#[inline(always)]
pub(super) fn unpack<C: Coding>(header: &Header, payload: &Block, sink: &mut impl Sink) {
    let [origin, scale, filler, _] = header.bases.map(C::Word::narrow);
    let coding = C::new(Parameters { origin, scale, filler });
    let at_zero = if header.bases[3] != 0 { filler } else { coding.decode(0) };
    let width = usize::from(header.widths[0]);
    let count = header.extra as usize;
    let (distances, list) = payload.split_at(BLOCK / C::Word::BYTES * width);
    let (words, rows) = list.split_at(count * C::Word::BYTES);
    let rows_per_burst = BURST / C::Word::BYTES;
    let mut patched = 0;
    let mut burst = [0; BURST];
    for first in (0..BLOCK / BURST).map(|index| index * rows_per_burst) {
        let distances = &distances[first * width..];
        match width {
            0 => widen::<C, i8>(coding, &[0; BURST], at_zero, &mut burst),
            1 => widen::<C, i8>(coding, distances, at_zero, &mut burst),
            2 => widen::<C, i16>(coding, distances, at_zero, &mut burst),
            _ => widen::<C, i32>(coding, distances, at_zero, &mut burst),
        }
        while patched < count {
            let row = (i16::load(rows, patched).widen() as usize).wrapping_sub(first);
            if row >= rows_per_burst {
                break;
            }
            C::Word::load(words, patched).store(&mut burst, row);
            patched += 1;
        }
        sink.put(&burst);
    }
}

#[inline(always)]
fn widen<C: Coding, Narrow: Word>(
    coding: C,
    distances: &[u8],
    at_zero: C::Word,
    burst: &mut Burst,
) {
    let rows = BURST / C::Word::BYTES;
    let distances = &distances[..rows * Narrow::BYTES];
    for row in 0..rows {
        let distance = Narrow::load(distances, row).widen() as u32;
        let word = coding.decode(distance);
        if distance == 0 { at_zero } else { word }.store(burst, row);
    }
}
