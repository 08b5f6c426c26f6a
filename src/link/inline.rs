//! A small transfer runs on its caller's thread, which saves the hand-off to a sender thread.

use super::chunk::Chunk;
use super::ring::Slot;
use crate::completion::{DrainOnDrop, Health};
use crate::driver::{Direction, Driver, Stream};
use crate::error::Result;

/// A stream and a slot that one caller at a time has to itself.
pub(crate) struct Lane {
    pub(crate) stream: Stream,
    pub(super) slot: Slot,
}

impl Lane {
    /// Sends a chunk and waits for it. Whatever the outcome, the stream is idle afterwards.
    pub(super) fn send(
        &mut self,
        mut chunk: Chunk,
        direction: Direction,
        driver: &dyn Driver,
        health: &Health,
    ) -> Result<()> {
        if direction == Direction::Upload {
            chunk.stage(&mut self.slot)?;
        }
        let drain = DrainOnDrop::new(health, driver, &self.stream);
        // SAFETY: the slot is this lane's own, and the stream is waited for on every path.
        unsafe { chunk.enqueue(driver, direction, Some(&self.slot), &self.stream)? };
        driver.synchronize(&self.stream)?;
        drain.disarm();
        if direction == Direction::Download {
            chunk.stage(&mut self.slot)?;
        }
        Ok(())
    }
}
