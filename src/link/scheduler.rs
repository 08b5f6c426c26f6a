//! Decides what one direction of the link does next. It has no driver, thread or clock.
//!
//! Its owner repeats three steps:
//!
//! 1. Report what has happened with [`Scheduler::on`].
//! 2. Carry out [`Scheduler::next_action`] until there is none.
//! 3. Wait as [`Scheduler::wait_hint`] says.
//!
//! ```text
//! direct                       ready_to_copy ---> copies ---+
//!                                ^                          |
//! staged     waiting_for_slot ---+ (Stage an upload)        +--> (Stage a download) --> Finish
//!                                v                          |
//! packed                       ready_to_launch -> kernels --+
//! ```
//!
//! Only about two copies are with the driver at a time, and transfers take turns. That fills the link,
//! and a newcomer waits for two chunks rather than for gigabytes. Only a sender that keeps losing its core
//! queues more.
//!
//! Packed chunks cross the link beside those copies, through kernels. The workers take packable chunks
//! from the front of the queue, and a link that has nothing else to do takes them raw from the back of
//! the oldest transfer.

#![forbid(unsafe_code)]

#[cfg(test)]
mod model;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use super::fair_queue::FairQueue;
use super::packing::{PackingPolicy, StagingTime};
use crate::codec::Shape;
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::tuning::Tuning;

/// All that the scheduler knows of a chunk. It goes out with an action, and comes back with the answer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ChunkState {
    /// The number by which the scheduler's owner finds the chunk itself.
    pub(super) id: usize,
    pub(super) len: usize,
    /// Chunks with the same turn share one place in the round robin.
    pub(super) turn: u64,
    /// Chunks of the same transfer fail together.
    pub(super) transfer: usize,
    /// Whether it goes ahead of bulk chunks, and is never split. Such chunks are called small. They are
    /// small transfers, and the direct chunks of an upload that returns early.
    pub(super) skips_queue: bool,
    /// Whether a caller waits until the driver has the chunk, and may then send more at once.
    pub(super) has_receipt: bool,
    /// Whether its host memory is not pinned, so that even its raw bytes go through a slot.
    pub(super) is_staged: bool,
    /// Only a chunk that may be packed has a shape.
    pub(super) shape: Option<Shape>,
    /// Whether the scheduler has chosen to pack it.
    pub(super) is_packed: bool,
    /// Whether some of its bytes have left as chunks of their own.
    pub(super) is_split: bool,
    /// The index of the slot that it holds.
    pub(super) slot: Option<usize>,
}

impl ChunkState {
    /// Describes the direct chunk that carries the first `len` bytes of this one.
    pub(super) fn front(&self, id: usize, len: usize) -> Self {
        Self { id, len, turn: self.turn, transfer: self.transfer, ..Self::default() }
    }
}

/// Something that has happened.
#[derive(Debug)]
pub(super) enum LinkEvent {
    /// A transfer has handed a chunk over.
    Submitted(ChunkState),
    /// A small transfer has started while chunks were queued.
    SmallTransfer,
    /// A worker is done with a chunk. Only work on a packable chunk is timed.
    Staged(ChunkState, Result<Option<StagingTime>>),
    /// A chunk's front is split off, unless that was not possible.
    Split { chunk: ChunkState, front: Option<ChunkState> },
    /// The driver has a chunk. After an error, nothing of the chunk is on a stream.
    Enqueued(ChunkState, Result<()>),
    /// The oldest copy has ended.
    CopyEnded(Result<()>),
    /// The oldest kernel has ended.
    KernelEnded(Result<()>),
}

/// Something to do. Those that say "at once" must be answered before the next action is asked for.
#[derive(Debug)]
pub(super) enum Action {
    /// Have a worker fill an upload's slot or empty a download's, and report [`LinkEvent::Staged`].
    Stage(ChunkState),
    /// Split off a chunk's first `len` bytes, and report [`LinkEvent::Split`] at once.
    Split { chunk: ChunkState, len: usize },
    /// Queue a raw chunk's copies or a packed chunk's kernel, and report [`LinkEvent::Enqueued`] at once.
    Enqueue(ChunkState),
    /// Block until the oldest copy has ended, and report [`LinkEvent::CopyEnded`] at once.
    AwaitCopy,
    /// Release the chunk, and tell its transfer the outcome.
    Finish(ChunkState, Result<()>),
}

/// How to wait for the next event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WaitHint {
    /// Sleep until a caller or a worker has something to report.
    Sleep,
    /// Block in the driver until the oldest copy has ended.
    OldestCopy,
    /// Poll copies, kernels, workers and [`Scheduler::is_unblocked`], since none may wait for another.
    Poll,
}

/// The values that change without an event, as they are at one moment.
#[derive(Clone, Copy)]
pub(super) struct Snapshot {
    pub(super) now: Instant,
    /// The bytes of all unfinished chunks, including those that are not reported yet.
    pub(super) queued_bytes: usize,
    /// Whether a small transfer is copying on a lane.
    pub(super) lane_is_busy: bool,
    /// Whether kernels are to be avoided. Both directions and the probe share that back-off.
    pub(super) gpu_is_backed_off: bool,
}

// These index `Scheduler::waiting_for_slot`.
const STAGED: usize = 0;
const STAGED_PACKABLE: usize = 1;
/// These chunks need a slot only to be packed, so the link may also take them raw.
const DIRECT_PACKABLE: usize = 2;

pub(super) struct Scheduler {
    direction: Direction,
    tuning: Tuning,
    policy: PackingPolicy,
    /// Without a spare core, polling would take one from the workers that it waits for.
    has_spare_core: bool,

    free_slots: Vec<usize>,
    /// These queues get slots in turn, which mixes work for the cores with work for the link.
    waiting_for_slot: [FairQueue<ChunkState>; 3],
    next_slot_queue: usize,
    ready_to_copy: FairQueue<ChunkState>,
    ready_to_launch: VecDeque<ChunkState>,
    /// The raw chunks that the driver has, oldest first, each with the time when it was queued.
    copies: VecDeque<(ChunkState, Instant)>,
    /// The packed chunks that the driver has, in the same form.
    kernels: VecDeque<(ChunkState, Instant)>,
    /// The unsent chunks of a transfer that has failed.
    aborted: VecDeque<(ChunkState, Error)>,
    chunks_with_workers: usize,
    /// The bytes of the unfinished chunks that are chosen to be packed.
    packed_bytes: usize,

    /// The time of the last small transfer, for as long as it keeps copies short.
    last_small_transfer: Option<Instant>,
    /// Whether the last bulk copy came from the [`DIRECT_PACKABLE`] queue.
    copied_packable_last: bool,
    /// Whether only a busy lane keeps a second copy from being queued.
    is_waiting_for_lane: bool,

    /// The actions that are decided and not yet handed out.
    actions: VecDeque<Action>,
    /// The index of the current step in [`Self::STEPS`].
    step: usize,
    /// Whether any chunk has moved in this pass over the steps.
    pass_has_moved: bool,
}

impl Scheduler {
    /// Each step moves one chunk and returns true, or returns false. It repeats until it is stuck, and
    /// the link comes first.
    const STEPS: [fn(&mut Self, &Snapshot) -> bool; 3] =
        [Self::start_copy, Self::start_kernel, Self::assign_slot];

    pub(super) fn new(
        direction: Direction,
        slots: usize,
        threads: usize,
        has_spare_core: bool,
        tuning: &Tuning,
    ) -> Self {
        Self {
            direction,
            tuning: *tuning,
            policy: PackingPolicy::new(threads, tuning),
            has_spare_core,
            free_slots: (0..slots).collect(),
            waiting_for_slot: [(); 3].map(|()| FairQueue::new(tuning)),
            next_slot_queue: 0,
            ready_to_copy: FairQueue::new(tuning),
            ready_to_launch: VecDeque::new(),
            copies: VecDeque::new(),
            kernels: VecDeque::new(),
            aborted: VecDeque::new(),
            chunks_with_workers: 0,
            packed_bytes: 0,
            last_small_transfer: None,
            copied_packable_last: false,
            is_waiting_for_lane: false,
            actions: VecDeque::new(),
            step: 0,
            pass_has_moved: false,
        }
    }

    pub(super) fn on(&mut self, event: LinkEvent, now: Instant) {
        match event {
            LinkEvent::Submitted(chunk) => self.queue(chunk),
            LinkEvent::SmallTransfer => self.last_small_transfer = Some(now),
            LinkEvent::Staged(chunk, outcome) => self.on_staged(chunk, outcome, now),
            LinkEvent::Split { mut chunk, front } => {
                if let Some(front) = front {
                    chunk.len -= front.len;
                    chunk.is_split = true;
                    self.ready_to_copy.push_front(chunk.turn, chunk);
                }
                self.actions.push_back(Action::Enqueue(front.unwrap_or(chunk)));
            }
            LinkEvent::Enqueued(chunk, Ok(())) => {
                let in_flight = if chunk.is_packed { &mut self.kernels } else { &mut self.copies };
                in_flight.push_back((chunk, now));
            }
            LinkEvent::Enqueued(chunk, Err(error)) => self.abort_transfer(chunk, error),
            LinkEvent::CopyEnded(outcome) => {
                let (chunk, queued_at) = self.copies.pop_front().expect("a copy is in flight");
                if !chunk.skips_queue {
                    self.policy.note_copy(chunk.len, queued_at, now);
                }
                self.on_crossed(chunk, outcome);
            }
            LinkEvent::KernelEnded(outcome) => {
                let (chunk, _) = self.kernels.pop_front().expect("a kernel is in flight");
                self.on_crossed(chunk, outcome);
            }
        }
    }

    /// Returns the next thing to do, or `None` once it is time to wait.
    pub(super) fn next_action(&mut self, snapshot: &Snapshot) -> Option<Action> {
        loop {
            if let Some(action) = self.actions.pop_front() {
                return Some(action);
            }
            if self.finish_aborted() || Self::STEPS[self.step](self, snapshot) {
                self.pass_has_moved = true;
                continue;
            }
            self.step = (self.step + 1) % Self::STEPS.len();
            // A late step can make work for an early one, so only a pass that moves nothing is the last.
            if self.step == 0 && !mem::take(&mut self.pass_has_moved) {
                return None;
            }
        }
    }

    pub(super) fn wait_hint(&self, queued_bytes: usize) -> WaitHint {
        let is_upload = self.direction == Direction::Upload;
        // Waking for each staged chunk would take a good part of a short upload's time.
        let is_nearly_staged = is_upload
            && self.has_spare_core
            && self.chunks_with_workers > 0
            && queued_bytes <= self.tuning.direct_chunk;
        if is_nearly_staged {
            return WaitHint::Poll;
        }
        if self.copies.is_empty() && self.kernels.is_empty() {
            return WaitHint::Sleep;
        }
        // A caller who goes on before its copies end must not wait for the oldest of them.
        let expects_caller = is_upload && self.copies.iter().any(|(chunk, _)| chunk.has_receipt);
        if self.packed_bytes > 0 || expects_caller || self.is_waiting_for_lane {
            WaitHint::Poll
        } else {
            WaitHint::OldestCopy
        }
    }

    /// Returns how long the oldest kernel has been queued, if that calls for backing off from the GPU.
    pub(super) fn late_kernel(&self, now: Instant) -> Option<Duration> {
        let (_, queued_at) = self.kernels.front()?;
        let delay = now.saturating_duration_since(*queued_at);
        self.policy.is_kernel_late(delay).then_some(delay)
    }

    /// Whether there may be an action although no event has come. If the copy that follows a lane's
    /// waited for the end of the one before it, the link would idle between them.
    pub(super) fn is_unblocked(&self, lane_is_busy: bool, now: Instant) -> bool {
        (self.is_waiting_for_lane && !lane_is_busy)
            || (!self.ready_to_launch.is_empty() && self.late_kernel(now).is_some())
    }

    /// Whether every chunk is finished, provided that no action is left. A queued chunk always waits
    /// for one that the device or a worker has.
    pub(super) fn is_idle(&self) -> bool {
        self.copies.is_empty() && self.kernels.is_empty() && self.chunks_with_workers == 0
    }

    /// Puts a chunk in the queue for what it needs next.
    fn queue(&mut self, chunk: ChunkState) {
        if chunk.is_packed {
            self.ready_to_launch.push_back(chunk);
            return;
        }
        let queue = match (chunk.is_staged, chunk.shape) {
            _ if chunk.slot.is_some() => &mut self.ready_to_copy,
            (false, None) => &mut self.ready_to_copy,
            (true, None) => &mut self.waiting_for_slot[STAGED],
            (true, Some(_)) => &mut self.waiting_for_slot[STAGED_PACKABLE],
            (false, Some(_)) => &mut self.waiting_for_slot[DIRECT_PACKABLE],
        };
        if chunk.skips_queue {
            queue.push_small(chunk.len, chunk);
        } else {
            queue.push(chunk.turn, chunk);
        }
    }

    fn start_copy(&mut self, snapshot: &Snapshot) -> bool {
        if self.copies.len() >= self.tuning.max_copies {
            return false;
        }
        let split_len = self.split_len(snapshot.now);
        let chunk = if self.check_window_is_full(split_len, snapshot) {
            self.ready_to_copy.pop_small()
        } else {
            self.pop_next_copy(snapshot)
        };
        let Some(chunk) = chunk else { return false };
        self.actions.push_back(match split_len {
            Some(len) if !chunk.skips_queue && chunk.len > len => Action::Split { chunk, len },
            _ => Action::Enqueue(chunk),
        });
        true
    }

    /// Returns the length of the longest bulk copy, if a recent small transfer limits it.
    fn split_len(&mut self, now: Instant) -> Option<usize> {
        self.last_small_transfer.take_if(|at| now - *at > self.tuning.short_copies_for);
        self.last_small_transfer.map(|_| self.tuning.split_len[self.direction as usize])
    }

    /// Whether the driver has enough bulk copies. The window is two chunks, or as many short ones as
    /// would fill two. This also notes whether the next copy waits only for a lane.
    fn check_window_is_full(&mut self, split_len: Option<usize>, snapshot: &Snapshot) -> bool {
        let mut count = 0;
        let mut bytes = 0;
        for (chunk, _) in self.copies.iter().filter(|(chunk, _)| !chunk.skips_queue) {
            count += 1;
            bytes += chunk.len;
        }
        self.is_waiting_for_lane = snapshot.lane_is_busy && count == 1;
        if snapshot.lane_is_busy {
            // With a second copy queued, the copy engine would turn to the lane only now and then.
            return count >= 1;
        }
        // On busy cores, the link would otherwise run dry whenever the sender waits for its turn on one.
        if let Some(cover) = self.policy.stall_cover(snapshot.now).filter(|_| split_len.is_none()) {
            let is_covered = count >= self.tuning.copy_window && bytes >= cover;
            return is_covered || count >= self.tuning.max_copies / 2;
        }
        // During a back-off, packable chunks stand in for long direct ones and have no other way to go.
        let usual_len = if self.has_direct_packable() && self.is_backed_off(snapshot) {
            self.tuning.direct_chunk
        } else {
            self.tuning.slot[self.direction as usize]
        };
        let window = self.tuning.copy_window;
        let window_bytes = window * split_len.unwrap_or(usual_len);
        (count >= window && bytes >= window_bytes) || count >= self.tuning.max_bulk_copies
    }

    /// Takes a chunk that is ready, or else a packable one to send raw.
    fn pop_next_copy(&mut self, snapshot: &Snapshot) -> Option<ChunkState> {
        let may_copy_packable = self.has_direct_packable() && !self.policy.packs_everything();
        // Chunks that the workers turn down get every other turn, so that they need not wait for an
        // idle link.
        self.copied_packable_last = may_copy_packable
            && (self.ready_to_copy.is_empty()
                || (!self.copied_packable_last && !self.wants_slot(DIRECT_PACKABLE, snapshot)));
        if self.copied_packable_last {
            self.waiting_for_slot[DIRECT_PACKABLE].pop_last_of_oldest(|chunk| chunk.transfer)
        } else {
            self.ready_to_copy.pop()
        }
    }

    /// Launches a packed chunk, or turns it back into a raw one if the GPU has become busy.
    fn start_kernel(&mut self, snapshot: &Snapshot) -> bool {
        if snapshot.gpu_is_backed_off {
            let Some(chunk) = self.ready_to_launch.pop_front() else { return false };
            self.release(&chunk);
            self.queue(ChunkState { shape: None, is_packed: false, slot: None, ..chunk });
            return true;
        }
        // Kernels share the link with small transfers too.
        let limit = if self.last_small_transfer.is_some() { 1 } else { self.tuning.max_kernels };
        let has_room = self.kernels.len() < limit;
        let Some(chunk) = self.ready_to_launch.pop_front_if(|_| has_room) else { return false };
        self.actions.push_back(Action::Enqueue(chunk));
        true
    }

    /// Gives a slot to a chunk, and chooses whether to pack it.
    fn assign_slot(&mut self, snapshot: &Snapshot) -> bool {
        if self.free_slots.is_empty() {
            return false;
        }
        let queues = self.waiting_for_slot.len();
        let mut in_turn = (0..queues).map(|step| (self.next_slot_queue + step) % queues);
        let Some(queue) = in_turn.find(|&queue| self.wants_slot(queue, snapshot)) else {
            return false;
        };
        self.next_slot_queue = queue + 1;
        let Some(mut chunk) = self.waiting_for_slot[queue].pop() else { return false };

        chunk.slot = self.free_slots.pop();
        chunk.is_packed = match chunk.shape {
            Some(shape) if chunk.is_staged => {
                let link_is_behind = !self.ready_to_copy.is_empty();
                !snapshot.gpu_is_backed_off && self.policy.packs_staged(shape, link_is_behind)
            }
            shape => shape.is_some(),
        };
        if chunk.is_packed {
            self.packed_bytes += chunk.len;
        }
        match self.direction {
            Direction::Upload => self.stage(chunk),
            Direction::Download => self.queue(chunk),
        }
        true
    }

    /// Whether the next chunk of this queue should have a slot.
    fn wants_slot(&self, queue: usize, snapshot: &Snapshot) -> bool {
        match self.waiting_for_slot[queue].peek() {
            Some(&ChunkState { is_staged: false, shape: Some(shape), len, .. }) => {
                let raw_bytes = snapshot.queued_bytes - self.packed_bytes;
                !self.is_backed_off(snapshot)
                    && self.policy.packs_direct(shape, len, self.packed_bytes, raw_bytes)
            }
            next => next.is_some(),
        }
    }

    fn has_direct_packable(&self) -> bool {
        !self.waiting_for_slot[DIRECT_PACKABLE].is_empty()
    }

    fn is_backed_off(&self, snapshot: &Snapshot) -> bool {
        snapshot.gpu_is_backed_off || self.policy.cores_are_backed_off(snapshot.now)
    }

    fn stage(&mut self, chunk: ChunkState) {
        self.chunks_with_workers += 1;
        self.actions.push_back(Action::Stage(chunk));
    }

    fn on_staged(&mut self, chunk: ChunkState, outcome: Result<Option<StagingTime>>, now: Instant) {
        self.chunks_with_workers -= 1;
        if let (Some(shape), Ok(Some(time))) = (chunk.shape, &outcome) {
            self.policy.note_staging(shape, chunk.is_packed, chunk.len, *time);
            if !chunk.is_staged {
                self.policy.note_optional_work(*time, now);
            }
        }
        if outcome.is_ok() && self.direction == Direction::Upload {
            self.queue(chunk);
        } else {
            self.finish(chunk, outcome.map(drop));
        }
    }

    /// Moves a chunk on once the device is done with it.
    fn on_crossed(&mut self, chunk: ChunkState, outcome: Result<()>) {
        if outcome.is_ok() && self.direction == Direction::Download && chunk.slot.is_some() {
            self.stage(chunk);
        } else {
            self.finish(chunk, outcome);
        }
    }

    /// Takes the bulk chunks of a failed or cancelled transfer out of the round robin, so that its
    /// memory need not wait for each chunk's turn.
    fn abort_transfer(&mut self, failed: ChunkState, error: Error) {
        self.aborted.push_back((failed, error.clone()));
        for queue in self.waiting_for_slot.iter_mut().chain([&mut self.ready_to_copy]) {
            for chunk in queue.take_if(failed.turn, |chunk| chunk.transfer == failed.transfer) {
                self.aborted.push_back((chunk, error.clone()));
            }
        }
    }

    fn finish_aborted(&mut self) -> bool {
        let Some((chunk, error)) = self.aborted.pop_front() else { return false };
        if chunk.is_split && !self.copies.is_empty() {
            // The chunk's front may still be using its slot.
            self.aborted.push_front((chunk, error));
            self.actions.push_back(Action::AwaitCopy);
        } else {
            self.finish(chunk, Err(error));
        }
        true
    }

    fn finish(&mut self, chunk: ChunkState, outcome: Result<()>) {
        self.release(&chunk);
        self.actions.push_back(Action::Finish(chunk, outcome));
    }

    /// Takes back a chunk's slot, and stops counting it as packed.
    fn release(&mut self, chunk: &ChunkState) {
        self.free_slots.extend(chunk.slot);
        if chunk.is_packed {
            self.packed_bytes -= chunk.len;
        }
    }
}
