//! The bytes of one buffer as they will be on the device, produced on demand.

use arrow_buffer::bit_chunk_iterator::BitChunks;
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, ScalarBuffer, ToByteSlice};

use crate::system::copy_streaming;

/// Fills any range of a staging slot, so that nothing is first rebuilt on the heap.
pub(super) trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// Writes the bytes from `start` on. `start` is a multiple of 64, and `out` ends at another
    /// or at the source's end.
    fn fill(&self, start: usize, out: &mut [u8]);

    /// The leading bytes, where they already exist in memory as they are to be sent.
    fn verbatim(&self) -> &[u8] {
        &[]
    }
}

impl Source for Buffer {
    fn len(&self) -> usize {
        self.len()
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        copy_streaming(out, &self[start..start + out.len()]);
    }

    fn verbatim(&self) -> &[u8] {
        self
    }
}

/// A bitmap moved to bit zero, with the bits past its end cleared.
impl Source for BooleanBuffer {
    fn len(&self) -> usize {
        self.len().div_ceil(8)
    }

    fn fill(&self, start: usize, out: &mut [u8]) {
        let ready = self.verbatim().get(start..).unwrap_or_default();
        let (copied, shifted) = out.split_at_mut(ready.len().min(out.len()));
        copy_streaming(copied, &ready[..copied.len()]);
        if shifted.is_empty() {
            return;
        }
        let first = (start + copied.len()) * 8;
        let count = (self.len() - first).min(shifted.len() * 8);
        let words = BitChunks::new(self.values(), self.offset() + first, count);
        let (whole, rest) = shifted.split_at_mut(count / 64 * 8);
        for (out, word) in whole.as_chunks_mut().0.iter_mut().zip(words.iter()) {
            *out = word.to_le_bytes();
        }
        rest.copy_from_slice(&words.remainder_bits().to_le_bytes()[..rest.len()]);
    }

    fn verbatim(&self) -> &[u8] {
        match self.offset() % 8 {
            0 => &self.values()[self.offset() / 8..][..self.len() / 8],
            _ => &[],
        }
    }
}

/// Values changed on their way, given each one's position.
pub(super) struct Mapped<T: ArrowNativeType, F>(pub(super) ScalarBuffer<T>, pub(super) F);

impl<T: ArrowNativeType, F: Fn(usize, T) -> T + Send + Sync> Source for Mapped<T, F> {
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
