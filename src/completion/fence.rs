//! A point in a stream that others can wait for, or ask about.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::driver::{Event, SharedDriver, StreamId};
use crate::error::{Error, Result};
use crate::system::sync::atomic::{AtomicBool, Ordering};

/// Stands for the work that a stream had queued at one moment. Once that is seen to be done, the
/// fence makes no more driver calls until it is dropped.
pub(crate) struct Fence {
    event: Event,
    passed: AtomicBool,
    /// Higher for a later fence.
    pub(crate) serial: u64,
}

impl Fence {
    pub(crate) fn record(driver: &SharedDriver, stream: &StreamId) -> Result<Arc<Self>> {
        Self::recorded_by(driver, |event| driver.record(event, stream))
    }

    /// Stands for all the work that anyone has queued on the device. An old driver waits for it.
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

    /// Its event, which is never recorded again.
    pub(crate) fn handle(&self) -> usize {
        self.event.handle()
    }

    pub(crate) fn is_known_passed(&self) -> bool {
        self.passed.load(Ordering::Acquire)
    }

    /// Asks the driver, and does not wait.
    pub(crate) fn has_passed(&self) -> Result<bool> {
        if !self.is_known_passed() && self.event.driver().has_passed(&self.event)? {
            self.passed.store(true, Ordering::Release);
        }
        Ok(self.is_known_passed())
    }

    /// Whether the work has stopped using its memory, as it has on a lost device.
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

    /// Makes the stream's later work wait, and not the host.
    pub(crate) fn make_stream_wait(&self, stream: &StreamId) -> Result<()> {
        match self.is_known_passed() {
            true => Ok(()),
            false => self.event.driver().stream_wait(stream, &self.event),
        }
    }
}
