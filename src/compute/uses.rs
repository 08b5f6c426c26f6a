//! The memory that work on one stream uses, held until a fence stands in for that work.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use crate::column::DeviceBuffer;
use crate::completion::Fence;
use crate::driver::{Access, StreamId};
use crate::error::Result;
use crate::memory::DeviceBlock;
use crate::transfer::Engine;

#[derive(Default)]
pub(crate) struct Uses(HashMap<usize, (Arc<DeviceBlock>, Access)>);

impl Uses {
    /// Holds a buffer, and gives the write that must come first, unless it was given before.
    pub(super) fn read(&mut self, buffer: &DeviceBuffer) -> Option<Arc<Fence>> {
        let block = buffer.block()?;
        match self.0.entry(Arc::as_ptr(block).addr()) {
            Entry::Occupied(_) => None,
            Entry::Vacant(new) => new.insert((block.clone(), Access::Read)).0.unfinished_write(),
        }
    }

    /// Holds a block whose earlier uses the stream has been told to wait for.
    pub(crate) fn hold(&mut self, block: &Arc<DeviceBlock>, access: Access) {
        self.0.entry(Arc::as_ptr(block).addr()).or_insert_with(|| (block.clone(), access));
    }

    /// Leaves a fence on every block, and lets go of them. Where there can be no fence, it waits.
    pub(crate) fn end(self, engine: &Engine, stream: &StreamId) -> Result<Arc<Fence>> {
        let driver = engine.driver();
        self.0
            .values()
            .for_each(|(block, access)| driver.note_use(block.address(), *access, stream));
        let fence = Fence::record(driver, stream)
            .inspect_err(|_| engine.health().drain(&**driver, stream))?;
        for (block, access) in self.0.into_values() {
            match access {
                Access::Read => block.read_until(&fence),
                Access::Write => block.written_until(&fence),
            }
        }
        Ok(fence)
    }
}
