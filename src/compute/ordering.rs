//! Ordering pinframe's work against another library's, and adopting that library's memory.

use std::sync::Arc;

use super::Compute;
use crate::column::{DeviceBuffer, DeviceColumn};
use crate::completion::Fence;
use crate::driver::{Direction, EventId};
use crate::error::{Error, Result};

impl Compute {
    /// Returns one fence that passes after all unfinished writes of these columns, if there are any.
    pub(crate) fn after_writes<'a>(
        &self,
        columns: impl IntoIterator<Item = &'a DeviceColumn>,
    ) -> Result<Option<Arc<Fence>>> {
        self.engine.health().check()?;
        let mut writes = self.engine.unfinished_writes(columns)?;
        if writes.len() < 2 {
            return Ok(writes.pop());
        }
        self.fence_behind(&writes, None).map(Some)
    }

    /// Returns a fence that stands for a foreign event as it is now, and may outlive it.
    ///
    /// # Safety
    /// `event` must be a live `CUevent`.
    pub(crate) unsafe fn after_foreign(&self, event: usize) -> Result<Arc<Fence>> {
        let driver = self.engine.driver();
        // SAFETY: the caller's promise.
        let event = unsafe { driver.borrow_event(event)? };
        self.fence_behind(&[], Some(&event))
    }

    /// Returns a fence that passes after all of `awaited`, and after the foreign event if there is one.
    fn fence_behind(
        &self,
        awaited: &[Arc<Fence>],
        foreign: Option<&EventId>,
    ) -> Result<Arc<Fence>> {
        let driver = self.engine.driver();
        let stream = self.streams.take(driver, awaited)?;
        let record = || {
            for fence in awaited {
                fence.make_stream_wait(&stream)?;
            }
            if let Some(event) = foreign {
                driver.stream_wait(&stream, event)?;
            }
            Fence::record(driver, &stream)
        };
        let fence = record().inspect_err(|error| self.engine.health().note(error))?;
        self.streams.give_back(stream, Some(fence.clone()));
        Ok(fence)
    }

    /// Wraps `len` bytes of foreign memory, whose contents are ready once `ready` has passed.
    pub(crate) fn adopt(
        &self,
        address: u64,
        len: usize,
        ready: Option<&Arc<Fence>>,
        owner: impl Send + Sync + 'static,
    ) -> Result<DeviceBuffer> {
        let block = Arc::new(self.engine.pools.device.adopt(address, len, Box::new(owner))?);
        if let Some(fence) = ready {
            block.written_until(fence);
        }
        Ok(DeviceBuffer::new(&block, 0, len))
    }

    /// Blocks to copy a small buffer of this device to the host.
    pub(crate) fn read_back(&self, buffer: &DeviceBuffer) -> Result<Vec<u8>> {
        if let Some(write) = buffer.unfinished_write() {
            self.engine.wait_for(&write)?;
        }
        self.run([], |job| {
            job.read(buffer)?;
            job.download(buffer.window(0..buffer.len()))
        })
    }

    /// Queues a move of unified memory's pages.
    pub(crate) fn prefetch<'a>(
        &self,
        columns: impl Iterator<Item = &'a DeviceColumn>,
        direction: Direction,
    ) -> Result<()> {
        if !self.engine.driver().info().is_unified() {
            let remedy = "only unified memory moves by itself; build the device with `unified`";
            return Err(Error::invalid_argument(remedy));
        }
        let columns: Vec<_> = columns.collect();
        self.run(columns.iter().copied(), |job| {
            let mut windows = Vec::new();
            for column in &columns {
                column.for_each_window(&mut |window| windows.push(window));
            }
            windows.retain(|window| window.block.is_some_and(|block| !block.is_foreign()));
            let driver = job.engine.driver();
            for window in windows {
                driver.prefetch(window.address, window.len, direction, job.stream)?;
            }
            Ok(())
        })
    }
}
