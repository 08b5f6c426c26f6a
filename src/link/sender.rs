//! The handle through which transfers reach one direction's sender thread.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use super::chunk::Chunk;
use super::packing::StagingTime;
use super::ring::Slot;
use super::scheduler::ChunkState;
use crate::completion::{Fence, Ticket};
use crate::error::{Error, Result};

/// A chunk drops its receipt once it is queued on a stream or has failed. So a caller who receives from
/// the channel wakes when the driver has all its chunks.
pub(crate) type Receipt = mpsc::Sender<Infallible>;

/// A chunk with its share of a transfer.
pub(super) struct SubmittedChunk {
    pub(super) chunk: Chunk,
    pub(super) skips_queue: bool,
    pub(super) receipt: Option<Receipt>,
    pub(super) ticket: Ticket,
}

/// What callers and workers tell a sender thread.
pub(super) enum SenderMessage {
    Submit {
        #[expect(clippy::vec_box, reason = "the thread keeps the boxes")]
        chunks: Vec<Box<SubmittedChunk>>,
        turn: u64,
    },
    /// A worker gives a chunk and its slot back.
    Staged {
        state: ChunkState,
        submitted: Box<SubmittedChunk>,
        slot: Slot,
        outcome: Result<Option<StagingTime>>,
    },
    Fence(mpsc::Sender<Result<Arc<Fence>>>),
    /// The thread is to exit once its chunks are finished.
    Stop,
}

/// What a sender thread shares with its callers.
pub(crate) struct Sender {
    pub(super) inbox: mpsc::Sender<SenderMessage>,
    queued_bytes: AtomicUsize,
    /// Whether a small transfer has started since the thread last asked.
    saw_small_transfer: AtomicBool,
    /// Each lane that is copying in this direction holds a clone.
    busy_lanes: Arc<()>,
}

impl Sender {
    pub(super) fn new(inbox: mpsc::Sender<SenderMessage>) -> Self {
        Self {
            inbox,
            queued_bytes: AtomicUsize::new(0),
            saw_small_transfer: AtomicBool::new(false),
            busy_lanes: Arc::default(),
        }
    }

    /// Hands chunks over, each with a share of the ticket. Chunks with the same `turn` share one place
    /// in the round robin, and small ones go ahead of it.
    pub(crate) fn send(
        &self,
        chunks: Vec<Chunk>,
        ticket: &Ticket,
        turn: u64,
        receipt: Option<&Receipt>,
        skips_queue: impl Fn(&Chunk) -> bool,
    ) {
        self.queued_bytes.fetch_add(chunks.iter().map(Chunk::len).sum(), Ordering::Relaxed);
        let chunks = chunks.into_iter().map(|chunk| {
            Box::new(SubmittedChunk {
                skips_queue: skips_queue(&chunk),
                chunk,
                receipt: receipt.cloned(),
                ticket: ticket.split(),
            })
        });
        // If the thread is gone, the dropped tickets fail the transfer.
        let _ = self.inbox.send(SenderMessage::Submit { chunks: chunks.collect(), turn });
    }

    /// Returns a fence behind all the copies that the driver has from this sender. It blocks until the
    /// thread answers.
    pub(crate) fn fence(&self) -> Result<Arc<Fence>> {
        let (reply, answer) = mpsc::channel();
        let _ = self.inbox.send(SenderMessage::Fence(reply));
        answer.recv().unwrap_or(Err(Error::Internal { reason: "a sender has stopped" }))
    }

    /// Returns the bytes that are handed over and not yet finished.
    pub(crate) fn queued_bytes(&self) -> usize {
        self.queued_bytes.load(Ordering::Relaxed)
    }

    pub(super) fn note_finished(&self, bytes: usize) {
        self.queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    /// Records a small transfer. Only one that meets other chunks is a reason to keep copies short.
    pub(super) fn note_small_transfer(&self) {
        if self.queued_bytes() > 0 {
            self.saw_small_transfer.store(true, Ordering::Relaxed);
        }
    }

    /// Whether a small transfer was recorded since the last call.
    pub(super) fn take_small_transfer(&self) -> bool {
        self.saw_small_transfer.swap(false, Ordering::Relaxed)
    }

    /// Counts a lane as busy until the result is dropped.
    pub(super) fn mark_lane_busy(&self) -> Arc<()> {
        self.busy_lanes.clone()
    }

    pub(super) fn lane_is_busy(&self) -> bool {
        Arc::strong_count(&self.busy_lanes) > 1
    }
}
