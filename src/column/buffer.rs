//! Bytes on a device.

use std::fmt;
use std::sync::Arc;

use crate::memory::DeviceBlock;

/// One Arrow buffer on a device. A clone shares the memory; nothing here copies or blocks.
///
/// One that an upload made starts on a 64-byte boundary, and is followed by zeros up to the next.
/// Buffers under 1 MiB that travelled together share an allocation, which lives as long as any of
/// them.
#[derive(Clone)]
pub struct DeviceBuffer {
    block: Option<Arc<DeviceBlock>>,
    address: u64,
    len: usize,
}

impl DeviceBuffer {
    pub(crate) const EMPTY: Self = Self { block: None, address: 0, len: 0 };

    /// The block must hold `len` bytes and their padding from `offset` on.
    pub(crate) fn new(block: &Arc<DeviceBlock>, offset: usize, len: usize) -> Self {
        Self { block: Some(block.clone()), address: block.address() + offset as u64, len }
    }

    pub(crate) fn block(&self) -> Option<&Arc<DeviceBlock>> {
        self.block.as_ref()
    }

    /// The address in the device's primary context, or zero for an empty buffer.
    ///
    /// It is valid while the buffer lives, and for reading only. Finish your own work on it before
    /// you drop the last handle: pinframe cannot see that work.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes, without the padding.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} bytes at {:#x})", self.len, self.address)
    }
}
