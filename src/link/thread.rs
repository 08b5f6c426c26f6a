//! The sender thread, which carries out one direction's schedule. It makes no decision of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::chunk::Chunk;
use super::packing::StagingTime;
use super::ring::Slot;
use super::scheduler::{Action, ChunkState, LinkEvent, Scheduler, Snapshot, WaitHint};
use super::sender::{Sender, SenderMessage, SubmittedChunk};
use super::streams::StreamSet;
use super::{LinkContext, spin};
use crate::driver::{Direction, Stream};
use crate::error::{Error, Result};
use crate::settings::Settings;
use crate::system::{spawn_thread, thread_time};

/// CUDA's code for a failure that has no other.
const UNKNOWN_ERROR: i32 = 999;

pub(super) struct SenderThread {
    direction: Direction,
    context: Arc<LinkContext>,
    sender: Arc<Sender>,
    scheduler: Scheduler,
    // The streams drain as they are dropped, so they must come before the chunks and slots.
    copies: StreamSet,
    kernels: StreamSet,
    /// The chunks by [`ChunkState::id`]. An entry is empty if it is unused or a worker has its chunk.
    chunks: Vec<Option<Box<SubmittedChunk>>>,
    unused_ids: Vec<usize>,
    /// The slots by [`ChunkState::slot`]. An entry is empty while a worker has its slot.
    slots: Vec<Option<Slot>>,
    messages: mpsc::Receiver<SenderMessage>,
}

impl SenderThread {
    /// Starts a thread, which runs until it gets [`SenderMessage::Stop`].
    pub(super) fn spawn(
        direction: Direction,
        context: &Arc<LinkContext>,
        settings: &Settings,
        slots: Vec<Slot>,
        sender: Arc<Sender>,
        messages: mpsc::Receiver<SenderMessage>,
    ) -> Result<JoinHandle<()>> {
        let tuning = &context.tuning;
        let threads = settings.threads;
        let has_spare_core =
            thread::available_parallelism().is_ok_and(|cores| cores.get() > threads);
        let (kernel_streams, kernels) =
            if settings.packing { (tuning.kernel_streams, tuning.max_kernels) } else { (0, 0) };
        let this = Self {
            direction,
            context: context.clone(),
            sender,
            scheduler: Scheduler::new(direction, slots.len(), threads, has_spare_core, tuning),
            copies: StreamSet::new(context, Stream::new, settings.streams, tuning.max_bulk_copies)?,
            kernels: StreamSet::new(context, Stream::urgent, kernel_streams, kernels)?,
            chunks: Vec::new(),
            unused_ids: Vec::new(),
            slots: slots.into_iter().map(Some).collect(),
            messages,
        };
        spawn_thread("pinframe-sender", move || this.run())
    }

    /// After a panic the device counts as lost. Dropping `self` then drains the streams, and only
    /// after that fails the chunks, which releases their memory.
    fn run(mut self) {
        self.context.workers.hand_off_users_code();
        if catch_unwind(AssertUnwindSafe(|| self.serve())).is_err() {
            let name = "it panicked".into();
            let loss = Error::DeviceLost { call: "a sender thread", code: UNKNOWN_ERROR, name };
            self.context.health.note(&loss);
        }
    }

    fn serve(&mut self) {
        let mut is_stopping = false;
        while !(is_stopping && self.scheduler.is_idle()) {
            let mut first = self.wait();
            while let Some(message) = first.take().or_else(|| self.messages.try_recv().ok()) {
                match message {
                    SenderMessage::Submit { chunks, turn } => self.submit(chunks, turn),
                    SenderMessage::Staged { state, submitted, slot, outcome } => {
                        self.chunks[state.id] = Some(submitted);
                        self.slots[state.slot.expect("a staged chunk has a slot")] = Some(slot);
                        self.report(LinkEvent::Staged(state, outcome));
                    }
                    SenderMessage::Fence(reply) => _ = reply.send(self.copies.fence()),
                    SenderMessage::Stop => is_stopping = true,
                }
            }
            while let Some(action) = self.next_action() {
                match action {
                    Action::Stage(state) => self.stage(state),
                    Action::Split { chunk, len } => self.split(chunk, len),
                    Action::Enqueue(state) => self.enqueue(state),
                    Action::AwaitCopy => self.await_copy(),
                    Action::Finish(state, outcome) => self.finish(state, outcome),
                }
            }
        }
    }

    fn report(&mut self, event: LinkEvent) {
        self.scheduler.on(event, Instant::now());
    }

    fn next_action(&mut self) -> Option<Action> {
        let now = Instant::now();
        if self.sender.take_small_transfer() {
            self.scheduler.on(LinkEvent::SmallTransfer, now);
        }
        let snapshot = Snapshot {
            now,
            queued_bytes: self.sender.queued_bytes(),
            lane_is_busy: self.sender.lane_is_busy(),
            gpu_is_backed_off: self.context.gpu_is_backed_off(now),
        };
        self.scheduler.next_action(&snapshot)
    }

    /// Blocks until the scheduler may have something to do, and returns the message if that is why.
    fn wait(&mut self) -> Option<SenderMessage> {
        match self.scheduler.wait_hint(self.sender.queued_bytes()) {
            WaitHint::Sleep => self.messages.recv().ok(),
            WaitHint::OldestCopy => {
                self.await_copy();
                None
            }
            WaitHint::Poll => self.poll(),
        }
    }

    fn poll(&mut self) -> Option<SenderMessage> {
        let started = Instant::now();
        loop {
            // The clock is read first, since a query that stalls must not make a kernel look late.
            let now = Instant::now();
            let copy = self.copies.poll_oldest();
            let kernel = self.kernels.poll_oldest();
            if kernel.is_none()
                && let Some(delay) = self.scheduler.late_kernel(now)
            {
                self.context.note_late_kernel(delay);
            }
            if copy.is_some() || kernel.is_some() {
                self.report_end(copy, LinkEvent::CopyEnded);
                self.report_end(kernel, LinkEvent::KernelEnded);
                return None;
            }
            if self.scheduler.is_unblocked(self.sender.lane_is_busy(), now) {
                return None;
            }

            let tuning = &self.context.tuning;
            let quiet = now - started;
            let message = if quiet < tuning.spin_for {
                self.messages.try_recv().ok()
            } else {
                self.messages.recv_timeout(self.context.poll_pause(quiet)).ok()
            };
            if message.is_some() {
                return message;
            }
            spin(tuning.poll_spins);
        }
    }

    fn await_copy(&mut self) {
        let ended = self.copies.wait_for_oldest();
        self.report_end(ended, LinkEvent::CopyEnded);
    }

    /// Reports a chunk that has left the device, if there is one. It fails if its transfer has.
    fn report_end(
        &mut self,
        ended: Option<(usize, Result<()>)>,
        event: fn(Result<()>) -> LinkEvent,
    ) {
        if let Some((id, outcome)) = ended {
            let ticket = &self.chunks[id].as_ref().expect("a chunk in flight is here").ticket;
            let outcome = outcome.and_then(|()| ticket.status());
            self.report(event(outcome));
        }
    }

    fn submit(&mut self, chunks: impl IntoIterator<Item = Box<SubmittedChunk>>, turn: u64) {
        let now = Instant::now();
        for submitted in chunks {
            let state = ChunkState {
                len: submitted.chunk.len(),
                turn,
                transfer: submitted.ticket.transfer_id(),
                skips_queue: submitted.skips_queue,
                has_receipt: submitted.receipt.is_some(),
                is_staged: submitted.chunk.is_staged(),
                shape: submitted.chunk.shape(),
                id: self.insert(submitted),
                ..ChunkState::default()
            };
            self.scheduler.on(LinkEvent::Submitted(state), now);
        }
    }

    /// Stores a chunk, and returns its id.
    fn insert(&mut self, submitted: Box<SubmittedChunk>) -> usize {
        let id = self.unused_ids.pop().unwrap_or_else(|| {
            self.chunks.push(None);
            self.chunks.len() - 1
        });
        self.chunks[id] = Some(submitted);
        id
    }

    /// The chunk takes its slot along, so a worker never waits for anything.
    fn stage(&mut self, state: ChunkState) {
        let mut submitted = self.chunks[state.id].take().expect("a chunk has one user");
        if self.direction == Direction::Upload && submitted.ticket.status().is_err() {
            // The slot need not be filled, since `enqueue` will refuse the chunk.
            self.chunks[state.id] = Some(submitted);
            self.report(LinkEvent::Staged(state, Ok(None)));
            return;
        }
        let slot = state.slot.and_then(|index| self.slots[index].take());
        let mut slot = slot.expect("a staged chunk has a slot to itself");
        let inbox = self.sender.inbox.clone();
        self.context.workers.spawn(move || {
            let outcome = stage_on_worker(&state, &mut submitted.chunk, &mut slot);
            let _ = inbox.send(SenderMessage::Staged { state, submitted, slot, outcome });
        });
    }

    fn split(&mut self, state: ChunkState, len: usize) {
        let SubmittedChunk { chunk, ticket, .. } =
            self.chunks[state.id].as_deref_mut().expect("a ready chunk is here");
        let slot = state.slot.and_then(|index| self.slots[index].as_ref());
        apply_choice(&state, chunk);
        let mut front = None;
        // A failed upload's slot may not be filled, and `enqueue` will refuse the whole chunk.
        if ticket.status().is_ok()
            // SAFETY: the chunk is ready to be copied. The scheduler leaves it its slot, and neither
            // stages nor finishes it until its front has ended.
            && let Some(chunk) = unsafe { chunk.split_front(len, slot) }
        {
            let ticket = ticket.split();
            let submitted = SubmittedChunk { chunk, skips_queue: false, receipt: None, ticket };
            front = Some(state.front(self.insert(Box::new(submitted)), len));
        }
        self.report(LinkEvent::Split { chunk: state, front });
    }

    fn enqueue(&mut self, state: ChunkState) {
        let SubmittedChunk { chunk, ticket, receipt, .. } =
            self.chunks[state.id].as_deref_mut().expect("a ready chunk is here");
        let slot = state.slot.and_then(|index| self.slots[index].as_ref());
        apply_choice(&state, chunk);
        let streams = if chunk.is_packed() { &mut self.kernels } else { &mut self.copies };
        let direction = self.direction;
        let outcome = ticket.status().and_then(|()| {
            streams.enqueue(state.id, direction, |driver, stream| {
                // SAFETY: an upload that has not failed is staged by now. The scheduler leaves the chunk
                // its slot, and does not finish it, until the streams have reported its end.
                unsafe { chunk.enqueue(driver, direction, slot, stream) }
            })
        });
        *receipt = None;
        self.report(LinkEvent::Enqueued(state, outcome));
    }

    fn finish(&mut self, state: ChunkState, outcome: Result<()>) {
        let submitted = self.chunks[state.id].take().expect("a chunk finishes once");
        self.unused_ids.push(state.id);
        let SubmittedChunk { mut chunk, ticket, receipt, .. } = *submitted;
        debug_assert_eq!(chunk.len(), state.len);
        self.sender.note_finished(state.len);
        apply_choice(&state, &mut chunk);
        chunk.settle();
        ticket.end(outcome);
        // A caller who wakes on the receipt finds the outcome in place.
        drop(receipt);
    }
}

/// Makes a chunk packed or raw, as the scheduler has chosen. The scheduler never packs a chunk that it
/// has once handed out as raw.
fn apply_choice(state: &ChunkState, chunk: &mut Chunk) {
    if state.is_packed {
        chunk.choose_packed();
    } else if chunk.shape().is_some() {
        chunk.choose_raw();
    }
}

/// Fills or empties a chunk's slot. Only a packable chunk is timed, since only its cost is compared.
fn stage_on_worker(
    state: &ChunkState,
    chunk: &mut Chunk,
    slot: &mut Slot,
) -> Result<Option<StagingTime>> {
    apply_choice(state, chunk);
    let started = state.shape.map(|_| (Instant::now(), thread_time()));
    chunk.stage(slot)?;
    Ok(started.map(|(wall_clock, on_core)| StagingTime {
        on_core: thread_time().saturating_sub(on_core),
        elapsed: wall_clock.elapsed(),
    }))
}
