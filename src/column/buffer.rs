//! Bytes on a device.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::completion::Fence;
use crate::memory::{ALIGNMENT, DeviceBlock};

/// One Arrow buffer on a device. A clone shares the memory; nothing here copies or blocks.
///
/// A buffer that pinframe allocated starts on a 64-byte boundary, and is followed by zeros up to
/// the next. Buffers under 1 MiB that were transferred together share an allocation, which lives as
/// long as any of them.
#[derive(Clone)]
pub struct DeviceBuffer {
    block: Option<Arc<DeviceBlock>>,
    address: u64,
    len: usize,
    import: Option<ImportSize>,
}

/// The total size of the buffers of one imported array, which its producer releases only together.
#[derive(Clone, Default)]
pub(crate) struct ImportSize(Arc<AtomicUsize>);

/// Memory that is released as a whole: one block, or all the blocks of an imported array.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Allocation {
    id: usize,
    pub(crate) bytes: usize,
}

impl DeviceBuffer {
    pub(crate) const EMPTY: Self = Self { block: None, address: 0, len: 0, import: None };

    /// The block must hold `len` bytes from `offset` on.
    pub(crate) fn new(block: &Arc<DeviceBlock>, offset: usize, len: usize) -> Self {
        let address = block.address() + offset as u64;
        Self { block: Some(block.clone()), address, len, import: None }
    }

    /// Adds a buffer that has just been adopted to the size of an imported array.
    pub(crate) fn counted_in(self, import: &ImportSize) -> Self {
        import.0.fetch_add(self.len, Ordering::Relaxed);
        Self { import: Some(import.clone()), ..self }
    }

    /// Returns the allocation that this buffer keeps alive.
    pub(crate) fn allocation(&self) -> Option<Allocation> {
        let block = self.block()?;
        let (id, bytes) = match &self.import {
            Some(ImportSize(size)) => (Arc::as_ptr(size).addr(), size.load(Ordering::Relaxed)),
            None if block.is_foreign() => {
                (Arc::as_ptr(block).addr(), (block.end() - block.address()) as usize)
            }
            None => (Arc::as_ptr(block).addr(), block.footprint()),
        };
        Some(Allocation { id, bytes })
    }

    pub(crate) fn block(&self) -> Option<&Arc<DeviceBlock>> {
        self.block.as_ref()
    }

    /// Returns a slice of the buffer. The bytes must exist.
    pub(crate) fn slice(&self, bytes: Range<usize>) -> Self {
        let window = self.window(bytes);
        let block = window.block.cloned();
        let import = self.import.clone();
        Self { block, address: window.address, len: window.len, import }
    }

    /// Returns whether the buffer may be written in place: it belongs to the pool, has no other
    /// handle, and was never exported.
    pub(crate) fn is_exclusive(&mut self) -> bool {
        self.block.as_mut().is_none_or(|block| {
            Arc::get_mut(block).is_some_and(|only| !only.is_foreign() && !only.was_exported())
        })
    }

    /// Returns whether another library was given any of the buffer in a form that it may write.
    pub(crate) fn is_overwritable(&self) -> bool {
        let bytes = self.address..self.address + self.len as u64;
        self.block().is_some_and(|block| block.is_overwritable(bytes))
    }

    /// Returns whether the buffer starts on a multiple of 64 bytes, and its memory extends to the
    /// next.
    pub(crate) fn is_padded(&self) -> bool {
        let is_own = self.block().is_some_and(|block| !block.is_foreign());
        is_own && self.address.is_multiple_of(ALIGNMENT as u64)
    }

    pub(crate) fn unfinished_write(&self) -> Option<Arc<Fence>> {
        self.block()?.unfinished_write()
    }

    /// The address in the device's primary context, or zero for an empty buffer.
    ///
    /// A [`Loan`](crate::Loan) is the safe way to use the memory. Without one, the memory is for
    /// reading only, from the return of [`Device::wait_for`](crate::Device::wait_for) until the
    /// buffer is dropped or lent for writing.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes, without the padding.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the buffer has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes at {:#x})", self.len, self.address)
    }
}
