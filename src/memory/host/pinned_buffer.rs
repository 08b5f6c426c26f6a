//! Pool memory that a user fills.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, iter, slice};

use arrow_buffer::{ArrowNativeType, Buffer, ScalarBuffer};

use super::{HostBlock, HostPool, Pinning};
use crate::error::{Error, Result};
use crate::memory::{ALIGNMENT, Permit};
use crate::system::Workers;

/// A mutable slice in pinned memory, from [`Device::allocate_pinned`](crate::Device::allocate_pinned).
///
/// It turns into an Arrow buffer without a copy, and returns to the pool when the last array on it
/// is dropped. An upload sends a buffer of 1 MiB or more as it is, unless it merges it with others.
/// Only a last partial block of 64 bytes is staged, for its padding.
/// Smaller buffers are staged all the same, since they are faster in one copy with their neighbours.
///
/// It stays pinned for as long as it has this type. As an Arrow buffer it is like a download's result,
/// which the pool may unpin.
///
/// ```
/// use pinframe::arrow_array::Float32Array;
///
/// let device = pinframe::Device::auto()?;
/// let mut values = device.allocate_pinned::<f32>(1 << 20)?;
/// values.fill(0.5);
/// device.upload(&Float32Array::new(values.into(), None))?;
/// assert_eq!(device.statistics().uploads.staged_bytes, 0);
/// # Ok::<(), pinframe::Error>(())
/// ```
pub struct PinnedBuffer<T> {
    block: HostBlock,
    len: usize,
    values: PhantomData<T>,
}

impl<T: ArrowNativeType> PinnedBuffer<T> {
    pub(crate) fn zeroed(
        len: usize,
        pool: &HostPool,
        permit: &mut Permit,
        pinning: Pinning,
        workers: &Workers,
    ) -> Result<Self> {
        // A size that overflows is past every budget too.
        let bytes = len
            .saturating_mul(size_of::<T>())
            .clamp(1, isize::MAX as usize)
            .next_multiple_of(ALIGNMENT);
        let block =
            pool.claim(permit, iter::once(bytes), pinning, &|_| false, workers)?.flatten().next();
        let (_, block) = block.ok_or(Error::Internal { reason: "a claim gave no block" })?;
        // The bytes of an earlier result must not show.
        // SAFETY: The block is this long, and nobody else has it.
        unsafe { (block.address() as *mut u8).write_bytes(0, bytes) };
        Ok(Self { block, len, values: PhantomData })
    }

    /// Returns false if the pool had to fall back to ordinary memory.
    pub fn is_pinned(&self) -> bool {
        self.block.is_pinned()
    }
}

impl<T: ArrowNativeType> Deref for PinnedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: The block is aligned, initialised and long enough, and any bits are a `T`.
        unsafe { slice::from_raw_parts(self.block.address() as *const T, self.len) }
    }
}

impl<T: ArrowNativeType> DerefMut for PinnedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: The reasons of `deref` hold, and this value is the block's only owner.
        unsafe { slice::from_raw_parts_mut(self.block.address() as *mut T, self.len) }
    }
}

impl<T: ArrowNativeType> From<PinnedBuffer<T>> for Buffer {
    fn from(mut values: PinnedBuffer<T>) -> Self {
        drop(values.block.take_lease());
        let start = values.block.address() as *mut u8;
        let bytes = size_of_val(&*values);
        // SAFETY: The block holds those bytes, and nothing can write them any more.
        unsafe {
            Self::from_custom_allocation(
                NonNull::new_unchecked(start),
                bytes,
                Arc::new(values.block),
            )
        }
    }
}

impl<T: ArrowNativeType> From<PinnedBuffer<T>> for ScalarBuffer<T> {
    fn from(values: PinnedBuffer<T>) -> Self {
        Buffer::from(values).into()
    }
}

impl<T: ArrowNativeType> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer")
            .field("len", &self.len)
            .field("pinned", &self.is_pinned())
            .finish()
    }
}
