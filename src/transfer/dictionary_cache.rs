//! The dictionaries that a stream's last download has brought to the host, which need not travel again.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use arrow_buffer::Buffer;

use crate::column::{DeviceColumn, Window};
use crate::memory::DeviceBlock;

#[derive(Default)]
pub(crate) struct DictionaryCache(HashMap<WindowKey, HostCopy>);

/// The address of a window's block, and the window's own address and length.
type WindowKey = (usize, u64, usize);

struct HostCopy {
    bytes: Buffer,
    /// This keeps the block from being written in place, and its key from being reused. It does not keep
    /// the device's memory.
    _block: Option<Weak<DeviceBlock>>,
}

fn key_of(window: &Window<'_>) -> WindowKey {
    (window.block.map_or(0, |block| Arc::as_ptr(block).addr()), window.address, window.len)
}

impl DictionaryCache {
    /// Makes an empty entry for each window of the dictionaries that have at least `least_bytes`.
    /// [`Self::offer`] fills them in.
    pub(super) fn for_columns(columns: &[DeviceColumn], least_bytes: usize) -> Self {
        let mut copies = HashMap::new();
        let mut add = |window: Window<'_>| {
            let _block = window.block.map(Arc::downgrade);
            copies.insert(key_of(&window), HostCopy { bytes: Buffer::default(), _block });
        };
        for column in columns {
            column.for_each_dictionary(&mut |values| {
                if values.bytes() >= least_bytes {
                    values.for_each_window(&mut add);
                }
            });
        }
        Self(copies)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the host's copy of a window, unless another library may have overwritten the original.
    pub(super) fn get(&self, window: &Window<'_>) -> Option<&Buffer> {
        let bytes = window.address..window.address + window.len as u64;
        if window.block.is_some_and(|block| block.is_overwritable(bytes)) {
            return None;
        }
        self.0.get(&key_of(window)).map(|copy| &copy.bytes)
    }

    /// Keeps the host's copy of a window, if there is an entry for it.
    pub(super) fn offer(&mut self, window: &Window<'_>, bytes: &Buffer) {
        if let Some(copy) = self.0.get_mut(&key_of(window)) {
            copy.bytes = bytes.clone();
        }
    }
}
