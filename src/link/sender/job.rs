//! A chunk on its way through a sender.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::Receipt;
use crate::completion::{Fence, Ticket};
use crate::error::{Error, Result};
use crate::link::chunk::Chunk;
use crate::link::ring::Slot;
use crate::system::thread_time;

/// It goes from queue to queue, and so lives in a box.
pub(super) struct Job {
    pub(super) chunk: Chunk,
    pub(super) is_small: bool,
    /// Whose turn it takes: its transfer's, or that of a series of them.
    pub(super) turn: usize,
    /// Whether it came with a receipt, so that more may soon be asked of the sender.
    pub(super) has_caller_ahead: bool,
    pub(super) slot: Option<Slot>,
    pub(super) receipt: Option<Receipt>,
    pub(super) ticket: Ticket,
}

pub(super) enum Message {
    #[expect(clippy::vec_box, reason = "the queues keep the boxes")]
    New(Vec<Box<Job>>),
    Staged(Box<Job>, Result<Effort>),
    Fence(mpsc::Sender<Result<Arc<Fence>>>),
    Stop,
}

/// What a worker spent on a chunk.
#[derive(Clone, Copy, Default)]
pub(super) struct Effort {
    pub(super) elapsed: Duration,
    /// The part of that in which it had a core.
    pub(super) running: Duration,
}

impl Job {
    pub(super) fn new(
        chunk: Chunk,
        ticket: &Ticket,
        turn: usize,
        receipt: Option<Receipt>,
        is_small: bool,
    ) -> Box<Self> {
        let has_caller_ahead = receipt.is_some();
        Box::new(Self {
            chunk,
            is_small,
            turn,
            has_caller_ahead,
            slot: None,
            receipt,
            ticket: ticket.split(),
        })
    }

    /// The host's work on the chunk. Only one that could be packed is timed.
    pub(super) fn stage(&mut self) -> Result<Effort> {
        let started = self.chunk.shape().map(|_| (Instant::now(), thread_time()));
        let stage = AssertUnwindSafe(|| self.slot.as_mut().map(|slot| self.chunk.stage(slot)));
        catch_unwind(stage).map_err(|_| Error::Internal { reason: "staging panicked" })?;
        Ok(started.map_or_else(Effort::default, |(clock, running)| Effort {
            running: thread_time().saturating_sub(running),
            elapsed: clock.elapsed(),
        }))
    }
}
