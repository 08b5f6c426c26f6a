//! The bytes of one buffer as they will be on the device, produced on demand.

use std::ops::Range;

use arrow_buffer::bit_mask::set_bits;
use arrow_buffer::bit_util::set_bit;
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, ScalarBuffer, ToByteSlice};

use crate::codec::{BLOCK, Block, Blocks};
use crate::system::Stores;

/// The bytes of one buffer. A source can fill a staging slot with any range of them, so that
/// nothing is first rebuilt on the heap.
pub(super) enum Source {
    Bytes(Buffer),
    /// A bitmap that is shifted to bit zero, with the bits past its end cleared.
    Bits(BooleanBuffer),
    /// Several sources end to end, each with the offset of its end.
    Chain(Vec<(usize, Source)>),
    Computed(Box<dyn Computed>),
}

/// A source whose bytes do not exist in memory until they are asked for.
pub(crate) trait Computed: Send + Sync {
    fn len(&self) -> usize;

    /// Writes the bytes from `start` on, as [`Source::fill`] does.
    fn fill(&self, start: usize, out: &mut [u8]);

    /// Returns where a chunk that starts here should end, for a source whose parts are dear to cut. That must be
    /// aligned as its arguments are, about `wanted` bytes on, and at most `most`.
    fn chunk_end(&self, start: usize, wanted: usize, _most: usize) -> usize {
        start + wanted
    }
}

impl Source {
    /// Returns a source that passes each value, with its index, through `map`.
    pub(super) fn mapped<T: ArrowNativeType>(
        values: ScalarBuffer<T>,
        map: impl Fn(usize, T) -> T + Send + Sync + 'static,
    ) -> Self {
        Self::Computed(Box::new(MappedValues(values, map)))
    }

    pub(super) fn chain(sources: impl IntoIterator<Item = Self>) -> Self {
        let mut sources = sources.into_iter().peekable();
        match sources.next() {
            Some(only) if sources.peek().is_none() => only,
            first => {
                let mut end = 0;
                let part = |source: Self| {
                    end += source.len();
                    (end, source)
                };
                Self::Chain(first.into_iter().chain(sources).map(part).collect())
            }
        }
    }

    /// Joins bitmaps end to end. Each comes with its length, and a missing one is all ones.
    pub(super) fn join_bits(parts: impl Iterator<Item = (usize, Option<BooleanBuffer>)>) -> Self {
        let mut parts = parts.peekable();
        match parts.next() {
            Some((_, Some(only))) if parts.peek().is_none() => Self::Bits(only),
            first => {
                let mut end = 0;
                let part = |(len, bits)| {
                    end += len;
                    (end - len..end, bits)
                };
                Self::Computed(Box::new(JoinedBits(
                    first.into_iter().chain(parts).map(part).collect(),
                )))
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Bits(bits) => bits.len().div_ceil(8),
            Self::Chain(parts) => parts.last().map_or(0, |(end, _)| *end),
            Self::Computed(computed) => computed.len(),
        }
    }

    /// Returns the leading bytes that already exist in memory as they are to be sent.
    pub(super) fn verbatim(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Bits(bits) if bits.offset() % 8 == 0 => {
                &bits.values()[bits.offset() / 8..][..bits.len() / 8]
            }
            _ => &[],
        }
    }

    /// Returns the bytes from `start` on, as far as they lie together in memory as they are to be
    /// sent.
    pub(super) fn verbatim_from(&self, start: usize) -> &[u8] {
        match self {
            Self::Chain(parts) => {
                match parts.get(parts.partition_point(|(end, _)| *end <= start)) {
                    Some((end, part)) => part.verbatim_from(start - (end - part.len())),
                    None => &[],
                }
            }
            _ => self.verbatim().get(start..).unwrap_or_default(),
        }
    }

    /// Writes the bytes from `start` on. The range must cut no offset, key or view in two.
    pub(super) fn fill(&self, mut start: usize, out: &mut [u8], stores: Stores) {
        let ready = self.verbatim().get(start..).unwrap_or_default();
        let (copied, mut out) = out.split_at_mut(ready.len().min(out.len()));
        stores.copy(copied, &ready[..copied.len()]);
        start += copied.len();
        match self {
            _ if out.is_empty() => {}
            Self::Bytes(_) => unreachable!("a range past the end of its buffer"),
            Self::Bits(bits) => {
                out.fill(0);
                let count = (bits.len() - start * 8).min(out.len() * 8);
                set_bits(out, bits.values(), 0, bits.offset() + start * 8, count);
            }
            Self::Chain(parts) => {
                let mut parts = parts[parts.partition_point(|(end, _)| *end <= start)..].iter();
                while !out.is_empty()
                    && let Some((end, part)) = parts.next()
                {
                    let share;
                    (share, out) = out.split_at_mut((end - start).min(out.len()));
                    part.fill(start - (end - part.len()), share, stores);
                    start += share.len();
                }
            }
            Self::Computed(computed) => computed.fill(start, out),
        }
    }
}

/// The codec blocks of a source, from a byte offset on.
pub(super) struct BlocksOf<'a>(pub(super) &'a Source, pub(super) usize);

impl Blocks for BlocksOf<'_> {
    fn block<'a>(&'a self, position: usize, spare: &'a mut Block) -> &'a Block {
        let source = self.0;
        let start = self.1 + position * BLOCK;
        source.verbatim_from(start).first_chunk().unwrap_or_else(|| {
            source.fill(start, spare, Stores::Cached);
            spare
        })
    }

    fn address(&self, position: usize) -> Option<usize> {
        self.0
            .verbatim_from(self.1 + position * BLOCK)
            .first()
            .map(|byte| (&raw const *byte).addr())
    }
}

impl<T: ArrowNativeType> From<ScalarBuffer<T>> for Source {
    fn from(values: ScalarBuffer<T>) -> Self {
        Self::Bytes(values.into_inner())
    }
}

struct MappedValues<T: ArrowNativeType, F>(ScalarBuffer<T>, F);

impl<T: ArrowNativeType, F: Fn(usize, T) -> T + Send + Sync> Computed for MappedValues<T, F> {
    fn len(&self) -> usize {
        self.0.inner().len()
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        let Self(values, map) = self;
        let first = start / size_of::<T>();
        let slots = out.chunks_exact_mut(size_of::<T>());
        for (index, (out, &value)) in slots.zip(&values[first..]).enumerate() {
            out.copy_from_slice(map(first + index, value).to_byte_slice());
        }
    }
}

struct JoinedBits(Vec<(Range<usize>, Option<BooleanBuffer>)>);

impl Computed for JoinedBits {
    fn len(&self) -> usize {
        self.0.last().map_or(0, |(bits, _)| bits.end.div_ceil(8))
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        out.fill(0);
        let first = start * 8;
        let last = (start + out.len()) * 8;
        let parts = &self.0[self.0.partition_point(|(range, _)| range.end <= first)..];
        for (range, bits) in parts.iter().take_while(|(range, _)| range.start < last) {
            let from = range.start.max(first);
            let to = range.end.min(last);
            match bits {
                Some(bits) => {
                    let read_at = bits.offset() + from - range.start;
                    set_bits(out, bits.values(), from - first, read_at, to - from);
                }
                None => set_ones(out, from - first, to - first),
            }
        }
    }
}

fn set_ones(bits: &mut [u8], from: usize, to: usize) {
    let head_end = from.next_multiple_of(8).min(to);
    let tail_start = (to / 8 * 8).max(head_end);
    bits[head_end / 8..tail_start / 8].fill(u8::MAX);
    for bit in (from..head_end).chain(tail_start..to) {
        set_bit(bits, bit);
    }
}
