//! The path of a small transfer: on its caller's thread, with no hand-off.

use std::time::Instant;

use super::piece::Piece;
use super::ring::Slot;
use super::trial::{TRIAL, note_lane};
use crate::codec::{BLOCK, Kernel};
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
        (meets_bulk, by_kernel): (bool, bool),
    ) -> Result<()> {
        let clock = || (TRIAL.profile && meets_bulk).then(Instant::now);
        let started = clock();
        if direction == Direction::Upload {
            piece.stage(&mut self.slot);
        }
        let staged = clock();
        let outcome = match by_kernel.then(|| piece.mapped_span(driver, &self.slot)).flatten() {
            Some(span) => {
                let (from, to) = match direction {
                    Direction::Upload => (span.host as u64, span.device),
                    Direction::Download => (span.device, span.host as u64),
                };
                let kernel = Kernel::Carry { from, to, len: span.len as u64 };
                driver.note_crossing(span, &self.stream);
                // SAFETY: as below, for the same ranges. This kernel takes any alignment.
                unsafe { kernel.launch(span.len.div_ceil(BLOCK), driver, &self.stream) }
            }
            // SAFETY: the slot is this lane's own, and the stream is waited for on every path.
            None => unsafe { piece.enqueue(driver, direction, Some(&self.slot), &self.stream) },
        };
        let queued = clock();
        outcome
            .and_then(|()| driver.synchronize(&self.stream))
            .inspect_err(|_| health.drain(driver, &self.stream))?;
        if let [Some(started), Some(staged), Some(queued)] = [started, staged, queued] {
            note_lane([staged - started, queued - staged, queued.elapsed()]);
        }
        if direction == Direction::Download {
            piece.stage(&mut self.slot);
        }
        Ok(())
    }
}
