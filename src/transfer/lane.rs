//! The path of a small transfer: on its caller's thread, with no hand-off.

use super::piece::Piece;
use super::ring::Slot;
use crate::completion::Health;
use crate::driver::{Direction, Driver, Stream};
use crate::error::Result;

/// A stream and a slot that one caller at a time has to itself.
pub(super) struct Lane {
    pub(super) stream: Stream,
    pub(super) slot: Slot,
}

impl Lane {
    /// Sends a piece and waits for it. Whatever the outcome, the stream is idle afterwards.
    pub(super) fn carry(
        &mut self,
        mut piece: Piece,
        direction: Direction,
        driver: &dyn Driver,
        health: &Health,
    ) -> Result<()> {
        if direction == Direction::Upload {
            piece.stage(&mut self.slot);
        }
        // SAFETY: the slot is this lane's own, and the stream is waited for on every path.
        unsafe { piece.enqueue(driver, direction, Some(&self.slot), &self.stream) }
            .and_then(|()| driver.synchronize(&self.stream))
            .inspect_err(|_| health.drain(driver, &self.stream))?;
        if direction == Direction::Download {
            piece.stage(&mut self.slot);
        }
        Ok(())
    }
}
