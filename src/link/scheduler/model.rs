//! Runs a scheduler on simulated time, against a model of the link, the workers and the GPU.
//!
//! The model plays the sender thread's part, and panics as soon as an action would be wrong on real
//! hardware. So every test also checks that each byte crosses once, and that no slot is shared or lost.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Action, ChunkState, LinkEvent, Scheduler, Snapshot, WaitHint};
use crate::codec::Shape;
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::link::packing::{Backoff, StagingTime};
use crate::tuning::Tuning;

pub(super) const MS: Duration = Duration::from_millis(1);
pub(super) const BOTH_WAYS: [Direction; 2] = [Direction::Upload, Direction::Download];

/// The longest time between two queries while the sender polls.
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The machine that is simulated. Rates are in bytes a second.
#[derive(Clone, Debug)]
pub(super) struct Hardware {
    pub(super) direction: Direction,
    pub(super) tuning: Tuning,
    pub(super) slots: usize,
    pub(super) threads: usize,
    pub(super) has_spare_core: bool,
    pub(super) link_rate: f64,
    pub(super) cost_per_copy: Duration,
    pub(super) staging_rate: f64,
    pub(super) codec_rate: f64,
    pub(super) kernel_rate: f64,
    /// The period in which the application leaves the workers only half of their time.
    pub(super) cores_busy: Range<Duration>,
    /// The length of the time slices of which the sender thread gets only every other one.
    pub(super) sender_slice: Option<Duration>,
    /// The period in which the application's kernels keep others from starting.
    pub(super) gpu_busy: Range<Duration>,
}

impl Hardware {
    pub(super) fn new(direction: Direction) -> Self {
        Self {
            direction,
            tuning: Tuning::standard(),
            slots: 14,
            threads: 8,
            has_spare_core: true,
            link_rate: 50e9,
            cost_per_copy: Duration::from_micros(3),
            staging_rate: 10e9,
            codec_rate: 8e9,
            kernel_rate: 200e9,
            cores_busy: Range::default(),
            sender_slice: None,
            gpu_busy: Range::default(),
        }
    }

    pub(super) fn slot_len(&self) -> usize {
        self.tuning.slot[self.direction as usize]
    }

    pub(super) fn copy_time(&self, bytes: usize) -> Duration {
        self.cost_per_copy + time_for(bytes, self.link_rate)
    }
}

/// The step at which a chunk fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FailingStep {
    Staging,
    Enqueuing,
    Crossing,
}

/// A transfer to simulate. By default it is direct, not packable, and has a turn of its own.
#[derive(Clone, Debug, Default)]
pub(super) struct TransferPlan {
    pub(super) start: Duration,
    pub(super) chunks: usize,
    pub(super) chunk_len: usize,
    pub(super) turn: Option<u64>,
    pub(super) is_staged: bool,
    pub(super) is_packable: bool,
    pub(super) skips_queue: bool,
    pub(super) has_receipt: bool,
    /// Whether it bypasses the scheduler, as one copy.
    pub(super) is_on_lane: bool,
    pub(super) cancelled_at: Option<Duration>,
    /// The step that fails, and how many of the transfer's chunks pass that step first.
    pub(super) fault: Option<(FailingStep, usize)>,
}

impl TransferPlan {
    pub(super) fn bulk(chunks: usize, chunk_len: usize) -> Self {
        Self { chunks, chunk_len, ..Self::default() }
    }

    pub(super) fn small(start: Duration) -> Self {
        Self { start, skips_queue: true, ..Self::bulk(1, 4096) }
    }

    pub(super) fn bytes(&self) -> usize {
        self.chunks * self.chunk_len
    }
}

/// What became of a transfer.
#[derive(Debug, Default)]
pub(super) struct TransferRecord {
    pub(super) ended_at: Duration,
    pub(super) error: Option<Error>,
    /// Its copies and kernels, in the order in which they were queued.
    pub(super) sent: Vec<SentChunk>,
    unfinished_chunks: usize,
}

impl TransferRecord {
    pub(super) fn packed(&self) -> impl Iterator<Item = &SentChunk> {
        self.sent.iter().filter(|sent| sent.is_packed)
    }
}

#[derive(Clone, Debug)]
pub(super) struct SentChunk {
    pub(super) queued_at: Duration,
    /// Its place within its transfer.
    pub(super) bytes: Range<usize>,
    pub(super) is_packed: bool,
    /// The number of copies, or of kernels if it is packed, that the driver already had.
    pub(super) behind: usize,
}

/// The model's own account of a chunk, against which it checks the scheduler's.
#[derive(Clone, Default)]
struct ModelChunk {
    transfer: usize,
    /// Its bytes within its transfer, less those that are split off.
    bytes: Range<usize>,
    /// The chunk that it was split from, whose slot it uses.
    parent: Option<usize>,
    /// The slot that it last used. It gives that up if it turns from packed to raw.
    slot: Option<usize>,
    /// Whether it was staged packed, if it was staged.
    staged_packed: Option<bool>,
    /// Whether it was sent packed, if it was sent.
    sent_packed: Option<bool>,
    is_with_worker: bool,
    is_finished: bool,
}

/// Something that happens outside the sender thread.
enum Occurrence {
    TransferStarts(usize),
    WorkerEnds(ChunkState, Result<Option<StagingTime>>),
}

struct LinkModel {
    hardware: Hardware,
    plans: Vec<TransferPlan>,
    records: Vec<TransferRecord>,
    scheduler: Scheduler,
    epoch: Instant,
    now: Duration,
    future: BTreeMap<Duration, Vec<Occurrence>>,
    inbox: VecDeque<LinkEvent>,
    /// The chunks by id. No id is used twice.
    chunks: Vec<ModelChunk>,
    /// The id of the chunk that last used each slot.
    slot_users: Vec<Option<usize>>,
    /// The ids of the queued copies and of the queued kernels, each with the time when it ends.
    in_flight: [VecDeque<(usize, Duration)>; 2],
    workers_free_at: Vec<Duration>,
    link_free_at: Duration,
    gpu_free_at: Duration,
    lanes_free_at: Duration,
    queued_bytes: usize,
    saw_small_transfer: bool,
    gpu_backoff: Backoff,
}

// These index `LinkModel::in_flight`.
const COPIES: usize = 0;
const KERNELS: usize = 1;

fn time_for(bytes: usize, rate: f64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / rate)
}

/// Runs the transfers to their ends, and returns a record of each.
pub(super) fn simulate(hardware: &Hardware, plans: &[TransferPlan]) -> Vec<TransferRecord> {
    let Hardware { direction, slots, threads, has_spare_core, ref tuning, .. } = *hardware;
    let mut model = LinkModel {
        hardware: hardware.clone(),
        plans: plans.to_vec(),
        records: plans.iter().map(|_| TransferRecord::default()).collect(),
        scheduler: Scheduler::new(direction, slots, threads, has_spare_core, tuning),
        epoch: Instant::now(),
        now: Duration::ZERO,
        future: BTreeMap::new(),
        inbox: VecDeque::new(),
        chunks: Vec::new(),
        slot_users: vec![None; slots],
        in_flight: Default::default(),
        workers_free_at: vec![Duration::ZERO; threads],
        link_free_at: Duration::ZERO,
        gpu_free_at: Duration::ZERO,
        lanes_free_at: Duration::ZERO,
        queued_bytes: 0,
        saw_small_transfer: false,
        gpu_backoff: Backoff::default(),
    };
    for (index, plan) in plans.iter().enumerate() {
        model.future.entry(plan.start).or_default().push(Occurrence::TransferStarts(index));
    }
    while !(model.future.is_empty() && model.inbox.is_empty() && model.scheduler.is_idle()) {
        model.wait_for_core();
        model.wait();
        while let Some(event) = model.inbox.pop_front() {
            if let LinkEvent::Staged(state, _) = &event {
                model.chunks[state.id].is_with_worker = false;
            }
            model.report(event);
        }
        while let Some(action) = model.next_action() {
            model.carry_out(action);
        }
    }
    model.check_end();
    model.records
}

impl LinkModel {
    fn report(&mut self, event: LinkEvent) {
        self.scheduler.on(event, self.epoch + self.now);
    }

    fn next_action(&mut self) -> Option<Action> {
        if self.saw_small_transfer {
            self.saw_small_transfer = false;
            self.report(LinkEvent::SmallTransfer);
        }
        let now = self.epoch + self.now;
        self.scheduler.next_action(&Snapshot {
            now,
            queued_bytes: self.queued_bytes,
            lane_is_busy: self.now < self.lanes_free_at,
            gpu_is_backed_off: self.gpu_backoff.is_on(now),
        })
    }

    /// Lets the time pass in which the sender thread has no core.
    fn wait_for_core(&mut self) {
        let Some(slice) = self.hardware.sender_slice else { return };
        let slices = self.now.div_duration_f64(slice) as u32;
        if slices % 2 == 1 {
            self.advance_to(slice * (slices + 1));
        }
    }

    fn wait(&mut self) {
        match self.scheduler.wait_hint(self.queued_bytes) {
            WaitHint::Sleep if self.inbox.is_empty() => {
                assert!(
                    self.in_flight.iter().all(VecDeque::is_empty),
                    "it sleeps on a busy device"
                );
                self.advance_to(*self.future.keys().next().expect("something will wake it"));
            }
            WaitHint::Sleep => {}
            WaitHint::OldestCopy => {
                assert!(self.in_flight[KERNELS].is_empty(), "a kernel waits for a copy");
                self.await_copy();
            }
            WaitHint::Poll => self.poll(),
        }
    }

    fn poll(&mut self) {
        loop {
            let now = self.epoch + self.now;
            let has_ended = self
                .in_flight
                .each_ref()
                .map(|queue| queue.front().is_some_and(|&(_, end)| end <= self.now));
            if !has_ended[KERNELS]
                && let Some(delay) = self.scheduler.late_kernel(now)
            {
                self.gpu_backoff.note_late_kernel(delay, now, &self.hardware.tuning);
            }
            for queue in [COPIES, KERNELS] {
                if has_ended[queue] {
                    self.end_oldest(queue);
                }
            }
            if has_ended.contains(&true)
                || !self.inbox.is_empty()
                || self.scheduler.is_unblocked(self.now < self.lanes_free_at, now)
            {
                return;
            }
            let ends = self.in_flight.iter().filter_map(|queue| Some(queue.front()?.1));
            let next = ends
                .chain(self.future.keys().next().copied())
                .chain((self.lanes_free_at > self.now).then_some(self.lanes_free_at))
                .min();
            self.advance_to(next.expect("it polls for something").min(self.now + POLL_INTERVAL));
        }
    }

    fn await_copy(&mut self) {
        let &(_, end) = self.in_flight[COPIES].front().expect("there is a copy to wait for");
        self.advance_to(end.max(self.now));
        self.end_oldest(COPIES);
    }

    fn end_oldest(&mut self, queue: usize) {
        let (id, _) = self.in_flight[queue].pop_front().unwrap();
        let transfer = self.chunks[id].transfer;
        let outcome = self.attempt(transfer, FailingStep::Crossing).and(self.status(transfer));
        self.report(match queue {
            COPIES => LinkEvent::CopyEnded(outcome),
            _ => LinkEvent::KernelEnded(outcome),
        });
    }

    fn advance_to(&mut self, time: Duration) {
        while let Some(next) = self.future.first_entry().filter(|next| *next.key() <= time) {
            self.now = *next.key();
            for occurrence in next.remove() {
                match occurrence {
                    Occurrence::TransferStarts(transfer) => self.start(transfer),
                    Occurrence::WorkerEnds(state, outcome) => {
                        self.inbox.push_back(LinkEvent::Staged(state, outcome));
                    }
                }
            }
        }
        self.now = time;
    }

    fn start(&mut self, transfer: usize) {
        let plan = self.plans[transfer].clone();
        self.saw_small_transfer |= plan.skips_queue && self.queued_bytes > 0;
        if plan.is_on_lane {
            self.lanes_free_at = self.queue_on_link(plan.bytes());
            self.records[transfer].ended_at = self.lanes_free_at;
            return;
        }
        self.queued_bytes += plan.bytes();
        for index in 0..plan.chunks {
            let bytes = index * plan.chunk_len..(index + 1) * plan.chunk_len;
            let id = self.insert(ModelChunk { transfer, bytes, ..ModelChunk::default() });
            self.inbox.push_back(LinkEvent::Submitted(ChunkState {
                id,
                len: plan.chunk_len,
                turn: plan.turn.unwrap_or(u64::MAX - transfer as u64),
                transfer,
                skips_queue: plan.skips_queue,
                has_receipt: plan.has_receipt,
                is_staged: plan.is_staged,
                shape: plan.is_packable.then_some(Shape::Words64),
                ..ChunkState::default()
            }));
        }
    }

    fn insert(&mut self, chunk: ModelChunk) -> usize {
        self.records[chunk.transfer].unfinished_chunks += 1;
        self.chunks.push(chunk);
        self.chunks.len() - 1
    }

    /// Returns when the copy ends. The copy engine takes copies in the order in which they come.
    fn queue_on_link(&mut self, bytes: usize) -> Duration {
        self.link_free_at = self.link_free_at.max(self.now) + self.hardware.copy_time(bytes);
        self.link_free_at
    }

    /// Returns what a ticket of the transfer would.
    fn status(&self, transfer: usize) -> Result<()> {
        let is_cancelled = self.plans[transfer].cancelled_at.is_some_and(|at| at <= self.now);
        match &self.records[transfer].error {
            Some(error) => Err(error.clone()),
            None if is_cancelled => Err(Error::Cancelled),
            None => Ok(()),
        }
    }

    /// Fails if the transfer's planned fault is due at this step.
    fn attempt(&mut self, transfer: usize, step: FailingStep) -> Result<()> {
        let fault = &mut self.plans[transfer].fault;
        match fault {
            Some((failing, 0)) if *failing == step => {
                *fault = None;
                return Err(Error::Internal { reason: "a planned fault" });
            }
            Some((failing, before)) if *failing == step => *before -= 1,
            _ => {}
        }
        Ok(())
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Stage(state) => self.stage(state),
            Action::Split { chunk, len } => self.split(chunk, len),
            Action::Enqueue(state) => self.enqueue(state),
            Action::AwaitCopy => self.await_copy(),
            Action::Finish(state, outcome) => self.finish(state, outcome),
        }
    }

    /// Checks that nothing else has the chunk, and that the scheduler knows its length.
    fn check_is_at_hand(&self, state: &ChunkState) {
        let chunk = &self.chunks[state.id];
        assert!(!chunk.is_finished && !chunk.is_with_worker, "{state:?} is gone");
        assert!(self.in_flight.iter().flatten().all(|&(id, _)| id != state.id), "it is in flight");
        assert_eq!(state.len, chunk.bytes.len());
    }

    /// Checks that neither a worker nor the device uses the chunk's slot for another, and takes it.
    fn use_slot(&mut self, state: &ChunkState) {
        let slot = state.slot.expect("a staged or packed chunk has a slot");
        self.chunks[state.id].slot = Some(slot);
        let previous = self.slot_users[slot].replace(state.id);
        let previous = previous.filter(|&id| id != state.id && self.chunks[id].slot == Some(slot));
        let Some(previous) = previous else { return };
        assert!(!self.chunks[previous].is_with_worker, "a worker still has slot {slot}");
        assert!(!self.is_crossing(previous), "the device still has slot {slot}");
        // Whatever the slot held is overwritten.
        self.chunks[previous].staged_packed = None;
    }

    /// Whether the device has the chunk, or a front of it.
    fn is_crossing(&self, id: usize) -> bool {
        let mut in_flight = self.in_flight.iter().flatten();
        in_flight.any(|&(other, _)| other == id || self.chunks[other].parent == Some(id))
    }

    /// Checks that the device may now read or write the chunk's host memory.
    fn prepare_to_cross(&mut self, state: &ChunkState) {
        self.chunks[state.id].slot = state.slot;
        if state.is_staged || state.is_packed {
            self.use_slot(state);
            if self.hardware.direction == Direction::Upload {
                assert_eq!(self.chunks[state.id].staged_packed, Some(state.is_packed));
            }
        }
    }

    fn stage(&mut self, state: ChunkState) {
        self.check_is_at_hand(&state);
        assert!(!self.is_crossing(state.id), "a front is still using the slot");
        let transfer = self.chunks[state.id].transfer;
        if self.hardware.direction == Direction::Download {
            assert_eq!(self.chunks[state.id].sent_packed, Some(state.is_packed));
            assert_eq!(self.slot_users[state.slot.unwrap()], Some(state.id), "its bytes are lost");
        } else if self.status(transfer).is_err() {
            self.report(LinkEvent::Staged(state, Ok(None)));
            return;
        }
        self.use_slot(&state);
        self.chunks[state.id].staged_packed = Some(state.is_packed);
        self.chunks[state.id].is_with_worker = true;

        let Hardware { codec_rate, staging_rate, ref cores_busy, .. } = self.hardware;
        let rate = if state.is_packed { codec_rate } else { staging_rate };
        let on_core = time_for(self.plans[transfer].chunk_len, rate);
        let elapsed = if cores_busy.contains(&self.now) { 2 * on_core } else { on_core };
        let worker = self.workers_free_at.iter_mut().min().unwrap();
        *worker = self.now.max(*worker) + elapsed;
        let end = *worker;
        let time = state.shape.map(|_| StagingTime { elapsed, on_core });
        let outcome = self.attempt(transfer, FailingStep::Staging).map(|()| time);
        self.future.entry(end).or_default().push(Occurrence::WorkerEnds(state, outcome));
    }

    fn split(&mut self, state: ChunkState, len: usize) {
        self.check_is_at_hand(&state);
        assert!(len < state.len && !state.is_packed);
        let transfer = self.chunks[state.id].transfer;
        let mut front = None;
        if self.status(transfer).is_ok() {
            self.prepare_to_cross(&state);
            let rest = &mut self.chunks[state.id].bytes;
            let bytes = rest.start..rest.start + len;
            rest.start = bytes.end;
            let parent = Some(state.id);
            let id = self.insert(ModelChunk { transfer, bytes, parent, ..ModelChunk::default() });
            front = Some(state.front(id, len));
        }
        self.report(LinkEvent::Split { chunk: state, front });
    }

    fn enqueue(&mut self, state: ChunkState) {
        self.check_is_at_hand(&state);
        let transfer = self.chunks[state.id].transfer;
        let outcome =
            self.status(transfer).and_then(|()| self.attempt(transfer, FailingStep::Enqueuing));
        if outcome.is_ok() {
            self.prepare_to_cross(&state);
            let (queue, end) = if state.is_packed {
                assert!(self.plans[transfer].is_packable);
                (KERNELS, self.queue_on_gpu(state.len))
            } else {
                (COPIES, self.queue_on_link(state.len))
            };
            self.chunks[state.id].sent_packed = Some(state.is_packed);
            self.records[transfer].sent.push(SentChunk {
                queued_at: self.now,
                bytes: self.chunks[state.id].bytes.clone(),
                is_packed: state.is_packed,
                behind: self.in_flight[queue].len(),
            });
            self.in_flight[queue].push_back((state.id, end));
        }
        self.report(LinkEvent::Enqueued(state, outcome));
    }

    /// Returns when the kernel ends.
    fn queue_on_gpu(&mut self, bytes: usize) -> Duration {
        let Hardware { kernel_rate, ref gpu_busy, .. } = self.hardware;
        let ready = self.gpu_free_at.max(self.now);
        let start = if gpu_busy.contains(&ready) { gpu_busy.end } else { ready };
        self.gpu_free_at = start + time_for(bytes, kernel_rate);
        self.gpu_free_at
    }

    fn finish(&mut self, state: ChunkState, outcome: Result<()>) {
        self.check_is_at_hand(&state);
        assert!(!self.is_crossing(state.id), "a front is still in flight");
        let chunk = &mut self.chunks[state.id];
        if outcome.is_ok() {
            assert_eq!(chunk.sent_packed, Some(state.is_packed), "it was never sent");
            let needs_staging = state.is_staged || state.is_packed;
            assert!(!needs_staging || chunk.staged_packed == Some(state.is_packed));
        }
        chunk.is_finished = true;
        self.queued_bytes -= state.len;
        let record = &mut self.records[chunk.transfer];
        record.error = record.error.take().or(outcome.err());
        record.unfinished_chunks -= 1;
        record.ended_at = self.now;
    }

    fn check_end(&self) {
        for (plan, record) in self.plans.iter().zip(&self.records) {
            assert_eq!(record.unfinished_chunks, 0, "{plan:?} is stuck");
            let mut sent: Vec<_> = record.sent.iter().map(|sent| sent.bytes.clone()).collect();
            sent.sort_by_key(|bytes| bytes.start);
            assert!(sent.windows(2).all(|two| two[0].end <= two[1].start), "bytes crossed twice");
            if record.error.is_none() && !plan.is_on_lane {
                assert_eq!(sent.iter().map(Range::len).sum::<usize>(), plan.bytes());
            }
        }
        let mut free_slots = self.scheduler.free_slots.clone();
        free_slots.sort_unstable();
        assert_eq!(free_slots, Vec::from_iter(0..self.hardware.slots), "a slot is lost or doubled");
        assert_eq!((self.queued_bytes, self.scheduler.packed_bytes), (0, 0));
    }
}
