//! The memory that work on one stream uses, held until a fence stands in for that work.

use std::collections::HashMap;
use std::sync::Arc;

use crate::completion::{DrainOnDrop, Fence};
use crate::driver::{Access, StreamId};
use crate::error::Result;
use crate::memory::DeviceBlock;
use crate::transfer::Engine;

/// The blocks that queued work reads or writes, by the address of their `Arc`.
#[derive(Default)]
pub(crate) struct Uses(HashMap<usize, (Arc<DeviceBlock>, Access)>);

impl Uses {
    /// Holds a block whose earlier uses the stream has been told to wait for.
    pub(crate) fn hold(&mut self, block: &Arc<DeviceBlock>, access: Access) {
        self.0.entry(Arc::as_ptr(block).addr()).or_insert_with(|| (block.clone(), access));
    }

    /// Leaves a fence on every block, and lets go of them. If no fence can be recorded, it drains
    /// the stream.
    pub(crate) fn end(self, engine: &Engine, stream: &StreamId) -> Result<Arc<Fence>> {
        let driver = engine.driver();
        for (block, access) in self.0.values() {
            driver.note_use(block.address(), *access, stream);
        }
        let drain = DrainOnDrop::new(engine.health(), &**driver, stream);
        let fence = Fence::record(driver, stream)?;
        drain.disarm();
        for (block, access) in self.0.into_values() {
            match access {
                Access::Read => block.read_until(&fence),
                Access::Write => block.written_until(&fence),
            }
        }
        Ok(fence)
    }
}
