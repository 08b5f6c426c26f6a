//! Waiting for the kernels that still write some columns.

use std::sync::Arc;

use super::Engine;
use crate::column::DeviceColumn;
use crate::completion::Fence;
use crate::error::Result;

impl Engine {
    /// Returns the fence of each unfinished write of these columns, once. Fails if a column is another
    /// device's.
    pub(crate) fn unfinished_writes<'a>(
        &self,
        columns: impl IntoIterator<Item = &'a DeviceColumn>,
    ) -> Result<Vec<Arc<Fence>>> {
        let mut writes = Vec::new();
        for column in columns {
            self.check_owns(column)?;
            column.for_each_buffer_by_block(|buffer, is_new_block| {
                if is_new_block {
                    writes.extend(buffer.unfinished_write());
                }
            });
        }
        writes.sort_by_key(Arc::as_ptr);
        writes.dedup_by_key(|write| Arc::as_ptr(write));
        Ok(writes)
    }

    /// Blocks until those writes are done, or the call is cancelled.
    pub(crate) fn wait_for_writes<'a>(
        &self,
        columns: impl IntoIterator<Item = &'a DeviceColumn>,
    ) -> Result<()> {
        self.health().check()?;
        for write in self.unfinished_writes(columns)? {
            self.wait_for(&write).inspect_err(|error| self.health().note(error))?;
        }
        Ok(())
    }
}
