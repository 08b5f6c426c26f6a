//! A point in a stream that others can wait for, or ask about.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::driver::{Event, SharedDriver, StreamId};
use crate::error::{Error, Result};
use crate::system::sync::atomic::{AtomicBool, Ordering};

/// An event that stands for the work that a stream had queued at one moment. Once that work is seen to be
/// done, the fence makes no more driver calls until it is dropped.
pub(crate) struct Fence {
    event: Event,
    passed: AtomicBool,
    /// A number that is higher for each later fence.
    pub(crate) serial: u64,
}

impl Fence {
    pub(crate) fn record(driver: &SharedDriver, stream: &StreamId) -> Result<Arc<Self>> {
        Self::recorded_by(driver, |event| driver.record(event, stream))
    }

    /// Records a fence for all the work that anyone has queued on the device. Before CUDA 12.5, this blocks
    /// until that work is done.
    pub(crate) fn record_all(driver: &SharedDriver) -> Result<Arc<Self>> {
        Self::recorded_by(driver, |event| driver.record_all(event))
    }

    fn recorded_by(
        driver: &SharedDriver,
        record: impl FnOnce(&Event) -> Result<()>,
    ) -> Result<Arc<Self>> {
        static NEXT: AtomicU64 = AtomicU64::new(0);

        let event = Event::new(driver)?;
        record(&event)?;
        Ok(Arc::new(Self {
            event,
            passed: AtomicBool::new(false),
            serial: NEXT.fetch_add(1, Ordering::Relaxed),
        }))
    }

    /// Returns the driver's handle of the event, which is never recorded again.
    pub(crate) fn handle(&self) -> usize {
        self.event.handle()
    }

    /// Returns whether the work was seen to be done before. It does not ask the driver.
    pub(crate) fn is_known_passed(&self) -> bool {
        self.passed.load(Ordering::Acquire)
    }

    /// Asks the driver whether the work is done, and does not wait.
    pub(crate) fn has_passed(&self) -> Result<bool> {
        if !self.is_known_passed() && self.event.driver().has_passed(&self.event)? {
            self.passed.store(true, Ordering::Release);
        }
        Ok(self.is_known_passed())
    }

    /// Returns whether the work has stopped using its memory, because it is done or the device is lost.
    pub(crate) fn is_over(&self) -> bool {
        matches!(self.has_passed(), Ok(true) | Err(Error::DeviceLost { .. }))
    }

    /// Blocks until the work is done.
    pub(crate) fn wait(&self) -> Result<()> {
        if !self.is_known_passed() {
            self.event.driver().wait_event(&self.event)?;
            self.passed.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Makes the stream's later work wait for the fence. It does not block the host.
    pub(crate) fn make_stream_wait(&self, stream: &StreamId) -> Result<()> {
        if self.is_known_passed() {
            return Ok(());
        }
        self.event.driver().stream_wait(stream, &self.event)
    }
}
