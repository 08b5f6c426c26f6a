//! Whether a device can still be used.

use std::mem;
use std::sync::OnceLock;

use crate::driver::{Driver, StreamId};
use crate::error::{Error, Result};
use crate::system::Birth;

pub(crate) struct Health {
    /// The first error that showed the device to be lost.
    loss: OnceLock<Error>,
    birth: Birth,
}

impl Health {
    pub(crate) fn new() -> Self {
        Self { loss: OnceLock::new(), birth: Birth::here() }
    }

    /// Fails if the device is lost, or if this process is a forked child of the one that opened it.
    pub(crate) fn check(&self) -> Result<()> {
        self.birth.check()?;
        self.loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Remembers the error if it says that the device is lost. Any call can be the first to hear that.
    pub(crate) fn note(&self, error: &Error) {
        if matches!(error, Error::DeviceLost { .. }) && self.loss.set(error.clone()).is_ok() {
            tracing::warn!(target: "pinframe", %error);
        }
    }

    /// Waits for whatever a failed call still has queued on the stream, so that its memory can be released.
    /// If the wait fails twice, the device counts as lost. No later call runs then, so none can reuse memory
    /// that a stray copy still writes.
    pub(crate) fn drain(&self, driver: &dyn Driver, stream: &StreamId) {
        match driver.synchronize(stream).or_else(|_| driver.synchronize(stream)) {
            Ok(()) => {}
            Err(Error::Driver { call, code, name }) => {
                self.note(&Error::DeviceLost { call, code, name })
            }
            Err(lost @ Error::DeviceLost { .. }) => self.note(&lost),
            Err(other) => _ = self.loss.set(other),
        }
    }
}

/// A guard that drains a stream on drop, unless it is disarmed. A call that fails or panics may have queued
/// some of its work, which must end before its memory is released.
#[must_use]
pub(crate) struct DrainOnDrop<'a> {
    health: &'a Health,
    driver: &'a dyn Driver,
    stream: &'a StreamId,
}

impl<'a> DrainOnDrop<'a> {
    pub(crate) fn new(health: &'a Health, driver: &'a dyn Driver, stream: &'a StreamId) -> Self {
        Self { health, driver, stream }
    }

    /// Call this once the work has ended, or an event stands for it.
    pub(crate) fn disarm(self) {
        mem::forget(self);
    }
}

impl Drop for DrainOnDrop<'_> {
    fn drop(&mut self) {
        self.health.drain(self.driver, self.stream);
    }
}
