//! Whether a device can still be used.

use std::mem;
use std::sync::OnceLock;

use crate::driver::{Driver, StreamId};
use crate::error::{Error, Result};
use crate::system::Birth;

pub(crate) struct Health {
    loss: OnceLock<Error>,
    birth: Birth,
}

impl Health {
    pub(crate) fn new() -> Self {
        Self { loss: OnceLock::new(), birth: Birth::here() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.birth.check()?;
        self.loss.get().cloned().map_or(Ok(()), Err)
    }

    /// Any call can be the first to hear that the device is lost.
    pub(crate) fn note(&self, error: &Error) {
        if matches!(error, Error::DeviceLost { .. }) && self.loss.set(error.clone()).is_ok() {
            tracing::warn!(target: "pinframe", %error);
        }
    }

    /// After a failed call, waits out whatever is still queued on the stream, so that its memory
    /// can be released. Where even that fails, the device counts as lost: nothing later runs, so
    /// nothing can meet a stray copy in memory that it reuses.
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

/// Drains a stream as it is dropped, unless it is disarmed. A call that fails or panics may have queued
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
