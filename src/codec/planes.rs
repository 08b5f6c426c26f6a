//! Packing as a base and narrow distances, for integers and for whatever can be turned into them.
//!
//! A row is one word, or several for the wide decimals. The words at one position in their rows form
//! a *plane*, which has its own base and width.

use std::array;
use std::marker::PhantomData;

use super::decimal::DecimalCoding;
use super::patched;
use super::scaled::ScaledCoding;
use super::words::{Float, Word, width_of};
use super::{BLOCK, BURST, Block, Burst, Codec, Header, PagePrefetcher, Sink};

/// A pass prefetches after this many bytes, and is vectorised within them.
const STRETCH: usize = 4 * BURST;

/// Integers whose distances take this many bytes may only look wide. Narrower ones are not examined.
const WIDE: usize = 4;

/// The base and the width of each plane.
struct Frame<W, const PLANES: usize> {
    bases: [W; PLANES],
    widths: [usize; PLANES],
}

/// Packs a block, or returns `None` if no plane is narrower than its words.
#[inline(always)]
pub(super) fn pack<W: Word, const PLANES: usize>(
    block: &Block,
    payload: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    pack_in(measure::<W, PLANES>(block, prefetcher), block, payload, prefetcher)
}

#[inline(always)]
fn measure<W: Word, const PLANES: usize>(
    block: &Block,
    prefetcher: &mut PagePrefetcher,
) -> Frame<W, PLANES> {
    // Measured from the first row, a range is narrow whatever its sign, and wherever it wraps.
    let first: [W; PLANES] = array::from_fn(|plane| W::load(block, plane));
    let mut low = [W::default(); PLANES];
    let mut high = [W::default(); PLANES];
    for stretch in block.as_chunks::<STRETCH>().0 {
        prefetcher.step();
        prefetcher.step();
        for row in 0..STRETCH / W::BYTES / PLANES {
            for plane in 0..PLANES {
                let distance = W::load(stretch, row * PLANES + plane).minus(first[plane]);
                low[plane] = low[plane].min(distance);
                high[plane] = high[plane].max(distance);
            }
        }
        // No later row can narrow a plane that is as wide as its words.
        if PLANES == 1 && width_of(high[0].minus(low[0]).widen()) == W::BYTES {
            break;
        }
    }
    Frame {
        bases: array::from_fn(|plane| first[plane].plus(low[plane])),
        widths: array::from_fn(|plane| width_of(high[plane].minus(low[plane]).widen())),
    }
}

#[inline(always)]
fn pack_in<W: Word, const PLANES: usize>(
    Frame { bases, widths }: Frame<W, PLANES>,
    block: &Block,
    payload: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    let rows = BLOCK / W::BYTES / PLANES;
    let len = rows * widths.iter().sum::<usize>();
    if len == BLOCK {
        return None;
    }
    let mut header = Header::new(Codec::Planes, len);
    let mut start = 0;
    for plane in 0..PLANES {
        let base = bases[plane];
        let distances = &mut payload[start..];
        match widths[plane] {
            0 => {}
            1 => narrow::<W, i8, PLANES>(block, plane, base, distances, prefetcher),
            2 => narrow::<W, i16, PLANES>(block, plane, base, distances, prefetcher),
            4 => narrow::<W, i32, PLANES>(block, plane, base, distances, prefetcher),
            _ => narrow::<W, i64, PLANES>(block, plane, base, distances, prefetcher),
        }
        (header.widths[plane], header.bases[plane]) = (widths[plane] as u8, base.widen());
        start += rows * widths[plane];
    }
    Some(header)
}

#[inline(always)]
fn narrow<W: Word, Narrow: Word, const PLANES: usize>(
    block: &Block,
    plane: usize,
    base: W,
    distances: &mut [u8],
    prefetcher: &mut PagePrefetcher,
) {
    // No such plane exists, and the compiler should know it.
    if Narrow::BYTES > W::BYTES || (Narrow::BYTES == W::BYTES && PLANES == 1) {
        unreachable!();
    }
    let rows = STRETCH / W::BYTES / PLANES;
    let stretches = block.as_chunks::<STRETCH>().0.iter();
    for (stretch, distances) in stretches.zip(distances.chunks_exact_mut(rows * Narrow::BYTES)) {
        prefetcher.step();
        prefetcher.step();
        for row in 0..rows {
            let distance = W::load(stretch, row * PLANES + plane % PLANES).minus(base);
            Narrow::narrow(distance.widen()).store(distances, row);
        }
    }
}

#[inline(always)]
pub(super) fn unpack<W: Word, const PLANES: usize>(
    header: &Header,
    payload: &Block,
    sink: &mut impl Sink,
) {
    let rows = BURST / W::BYTES / PLANES;
    let mut burst = [0; BURST];
    for first in (0..BLOCK / BURST).map(|index| index * rows) {
        let mut start = 0;
        for plane in 0..PLANES {
            let base = W::narrow(header.bases[plane]);
            let width = usize::from(header.widths[plane]);
            let distances = &payload[start + first * width..];
            match width {
                0 => widen::<W, i8, PLANES>(&[0; BURST], plane, base, &mut burst),
                1 => widen::<W, i8, PLANES>(distances, plane, base, &mut burst),
                2 => widen::<W, i16, PLANES>(distances, plane, base, &mut burst),
                4 => widen::<W, i32, PLANES>(distances, plane, base, &mut burst),
                _ => widen::<W, i64, PLANES>(distances, plane, base, &mut burst),
            }
            start += BLOCK / W::BYTES / PLANES * width;
        }
        sink.put(&burst);
    }
}

#[inline(always)]
fn widen<W: Word, Narrow: Word, const PLANES: usize>(
    distances: &[u8],
    plane: usize,
    base: W,
    burst: &mut Burst,
) {
    let rows = BURST / W::BYTES / PLANES;
    let distances = &distances[..rows * Narrow::BYTES];
    for row in 0..rows {
        let word = base.plus(W::narrow(Narrow::load(distances, row).widen()));
        word.store(burst, row * PLANES + plane % PLANES);
    }
}

#[inline(always)]
pub(super) fn pack_integers<W: Word>(
    block: &Block,
    payload: &mut Block,
    scratch: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    let frame = measure::<W, 1>(block, prefetcher);
    let [width] = frame.widths;
    if width >= WIDE {
        let sample = patched::sample(block);
        let coding = ScaledCoding::<W>::choose(&sample);
        let packed = patched::pack(coding, &sample, width, block, payload, scratch, prefetcher);
        if packed.is_some() {
            return packed;
        }
    }
    pack_in(frame, block, payload, prefetcher)
}

#[inline(always)]
pub(super) fn unpack_integers<W: Word>(header: &Header, payload: &Block, sink: &mut impl Sink) {
    match header.codec {
        Codec::Scaled => patched::unpack::<ScaledCoding<W>>(header, payload, sink),
        _ => unpack::<W, 1>(header, payload, sink),
    }
}

/// Floats that are not short decimals may still be constant, or close.
#[inline(always)]
pub(super) fn pack_floats<F: Float>(
    block: &Block,
    payload: &mut Block,
    scratch: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    let sample = patched::sample(block);
    let coding = DecimalCoding::<F>::choose(&sample, prefetcher);
    match patched::pack(coding, &sample, F::Bits::BYTES, block, payload, scratch, prefetcher) {
        None => pack::<F::Bits, 1>(block, payload, prefetcher),
        packed => packed,
    }
}

#[inline(always)]
pub(super) fn unpack_floats<F: Float>(header: &Header, payload: &Block, sink: &mut impl Sink) {
    match header.codec {
        Codec::Decimal => patched::unpack::<DecimalCoding<F>>(header, payload, sink),
        _ => unpack::<F::Bits, 1>(header, payload, sink),
    }
}

#[inline(always)]
pub(super) fn pack_offsets<W: Word>(
    block: &Block,
    payload: &mut Block,
    lengths: &mut Block,
    prefetcher: &mut PagePrefetcher,
) -> Option<Header> {
    for index in 1..BLOCK / W::BYTES {
        W::load(block, index).minus(W::load(block, index - 1)).store(lengths, index);
    }
    // The first offset has no length in this block. It gets its neighbour's, which widens no range.
    let neighbour = W::load(lengths, 1);
    neighbour.store(lengths, 0);
    let extra = W::load(block, 0).minus(neighbour).widen();
    Some(Header { codec: Codec::Lengths, extra, ..pack::<W, 1>(lengths, payload, prefetcher)? })
}

#[inline(always)]
pub(super) fn unpack_offsets<W: Word>(header: &Header, payload: &Block, sink: &mut impl Sink) {
    let mut offset = W::narrow(header.extra);
    let sum = move |length: W| {
        offset = offset.plus(length);
        offset
    };
    unpack::<W, 1>(header, payload, &mut Mapped::new(sink, sum));
}

/// Changes each word on its way to a sink.
struct Mapped<'a, S, W, F>(&'a mut S, F, PhantomData<W>);

impl<'a, S, W, F: FnMut(W) -> W> Mapped<'a, S, W, F> {
    #[inline(always)]
    fn new(sink: &'a mut S, map: F) -> Self {
        Self(sink, map, PhantomData)
    }
}

impl<S: Sink, W: Word, F: FnMut(W) -> W> Sink for Mapped<'_, S, W, F> {
    #[inline(always)]
    fn put(&mut self, burst: &Burst) {
        let mut mapped = [0; BURST];
        for index in 0..BURST / W::BYTES {
            self.1(W::load(burst, index)).store(&mut mapped, index);
        }
        self.0.put(&mapped);
    }
}
