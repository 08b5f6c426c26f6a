//! What a stream's earlier downloads mean for its next.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Weak};

use arrow_buffer::Buffer;

use crate::column::{DeviceColumn, Window};
use crate::memory::DeviceBlock;

#[derive(Default)]
pub(crate) struct Earlier {
    /// How many may still be under way. Pinning may stall them, as they are the caller's own.
    pub(super) pending: usize,
    /// The last one's large dictionaries, which need not travel again.
    pub(super) dictionaries: HostCopies,
}

impl Earlier {
    /// True if that released anything.
    pub(super) fn forget(&mut self) -> bool {
        !mem::take(&mut self.dictionaries).0.is_empty()
    }
}

#[derive(Default)]
pub(super) struct HostCopies(HashMap<Identity, HostCopy>);

/// A window's block, address and length.
type Identity = (usize, u64, usize);

struct HostCopy {
    bytes: Buffer,
    /// Keeps the block from being written in place and its identity from being reused, and not the
    /// device's memory.
    _block: Option<Weak<DeviceBlock>>,
}

fn identity(window: &Window<'_>) -> Identity {
    (window.block.map_or(0, |block| Arc::as_ptr(block).addr()), window.address, window.len)
}

impl HostCopies {
    /// An entry for each window of a dictionary that large, with its bytes still to be filled in.
    pub(super) fn wanted_of(columns: &[DeviceColumn], least_bytes: usize) -> Self {
        let mut copies = HashMap::new();
        let mut keep = |values: &DeviceColumn| {
            if values.bytes() >= least_bytes {
                values.for_each_window(&mut |window| {
                    let _block = window.block.map(Arc::downgrade);
                    copies.insert(identity(&window), HostCopy { bytes: Buffer::default(), _block });
                });
            }
        };
        columns.iter().for_each(|column| column.for_each_dictionary(&mut keep));
        Self(copies)
    }

    pub(super) fn get(&self, window: &Window<'_>) -> Option<&Buffer> {
        let bytes = window.address..window.address + window.len as u64;
        let may_be_stale = window.block.is_some_and(|block| block.is_overwritable(bytes));
        self.0.get(&identity(window)).filter(|_| !may_be_stale).map(|copy| &copy.bytes)
    }

    pub(super) fn offer(&mut self, window: &Window<'_>, bytes: &Buffer) {
        if let Some(copy) = self.0.get_mut(&identity(window)) {
            copy.bytes = bytes.clone();
        }
    }
}
