//! A sender's loop.
//!
//! It queues only about two copies at a time, taking transfers in turn and alternating over its
//! streams. That fills the link, and a newcomer waits for two chunks rather than for gigabytes.
//!
//! Packed chunks run beside those, as kernels on streams of their own. The workers take packable
//! chunks from the front, and a link that has nothing else to do takes them raw from the back of
//! the oldest transfer.

use std::collections::VecDeque;
use std::hint;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::job::{Effort, Job, Message};
use super::policy::Policy;
use super::track::{Retired, Track};
use super::{Equipment, Gauges};
use crate::driver::{Direction, Stream};
use crate::error::{Error, Result};
use crate::link::fair_queue::FairQueue;
use crate::link::ring::Slot;
use crate::settings::Settings;
use crate::tuning::{Eagerness, Tuning};

/// Short copies fill the window by their bytes, up to this many.
const MOST_COPIES: usize = 16;
/// With those that pass the window.
const MOST_COPIES_IN_ALL: usize = 256;
const MOST_KERNELS: usize = 4;
const KERNEL_STREAMS: usize = 2;

/// Chunks stay short for this long after a small transfer, in case of more.
const YIELDING_FOR: Duration = Duration::from_millis(500);

/// A kernel that takes longer is waiting behind the application's.
const LATE: Duration = Duration::from_millis(2);

/// After this long without news, polling pauses between its questions.
const SPIN_FOR: Duration = Duration::from_micros(500);

/// CUDA's code for a failure that has no other.
const UNKNOWN_ERROR: i32 = 999;

/// What a job can be waiting for, before it is ready for the device.
#[derive(Clone, Copy)]
enum Queue {
    /// A slot, to be copied through.
    Staged,
    /// A slot, to be packed or copied through.
    StagedPackable,
    /// A slot, to be packed, or else an idle link.
    DirectPackable,
}

pub(super) struct Pump {
    pub(super) gauges: Arc<Gauges>,
    direction: Direction,
    equipment: Equipment,
    inbox: mpsc::Sender<Message>,
    tuning: Tuning,
    policy: Policy,
    /// Without one, polling would take a core from the workers that it waits for.
    has_spare_core: bool,
    latest_small: Option<Instant>,
    spare_slots: Vec<Slot>,
    /// By [`Queue`]. They get slots in turn, which mixes work for the cores with work for the link.
    waiting: [FairQueue<Box<Job>>; 3],
    next_queue: usize,
    ready_to_copy: FairQueue<Box<Job>>,
    ready_to_launch: VecDeque<Box<Job>>,
    copies: Track,
    kernels: Track,
    with_workers: usize,
    /// The bytes of the chunks that are chosen to be packed, and have not ended.
    packing: usize,
    took_packable_last: bool,
    /// Whether only a lane keeps a second copy from being queued.
    is_making_way: bool,
}

impl Pump {
    pub(super) fn new(
        direction: Direction,
        equipment: &Equipment,
        settings: &Settings,
        tuning: &Tuning,
        slots: Vec<Slot>,
        inbox: mpsc::Sender<Message>,
    ) -> Result<Self> {
        let (streams, kernels) =
            if settings.packing { (KERNEL_STREAMS, MOST_KERNELS) } else { (0, 0) };
        Ok(Self {
            gauges: Arc::default(),
            direction,
            equipment: equipment.clone(),
            inbox,
            tuning: *tuning,
            policy: Policy::new(settings.threads),
            has_spare_core: std::thread::available_parallelism()
                .is_ok_and(|cores| cores.get() > settings.threads),
            latest_small: None,
            spare_slots: slots,
            waiting: [(); 3].map(|()| FairQueue::new()),
            next_queue: 0,
            ready_to_copy: FairQueue::new(),
            ready_to_launch: VecDeque::new(),
            copies: Track::new(direction, equipment, (settings.streams, Stream::new), MOST_COPIES)?,
            kernels: Track::new(direction, equipment, (streams, Stream::urgent), kernels)?,
            with_workers: 0,
            packing: 0,
            took_packable_last: false,
            is_making_way: false,
        })
    }

    /// After a panic, the jobs fail as they are dropped, which releases their memory. So the device must
    /// be done with them first.
    pub(super) fn run(mut self, messages: &mpsc::Receiver<Message>) {
        self.equipment.workers.take_users_code();
        if catch_unwind(AssertUnwindSafe(|| self.serve(messages))).is_err() {
            self.copies.drain();
            self.kernels.drain();
            let name = "it panicked".into();
            let loss = Error::DeviceLost { call: "a sender thread", code: UNKNOWN_ERROR, name };
            self.equipment.health.note(&loss);
        }
    }

    fn serve(&mut self, messages: &mpsc::Receiver<Message>) {
        let mut stopping = false;
        // A job that is in none of these places waits for one that is.
        while !(stopping && self.is_device_idle() && self.with_workers == 0) {
            for message in self.await_news(messages).into_iter().chain(messages.try_iter()) {
                match message {
                    Message::New(jobs) => jobs.into_iter().for_each(|job| self.accept(job)),
                    Message::Staged(job, outcome) => self.take_back(job, outcome),
                    Message::Fence(reply) => _ = reply.send(self.copies.fence()),
                    Message::Stop => stopping = true,
                }
            }
            // The link first. A job that is given up frees a slot, and a slot can make one ready.
            while self.queue_copies() | self.queue_kernels() | self.deal_slots() {}
        }
    }

    fn is_device_idle(&self) -> bool {
        self.copies.is_empty() && self.kernels.is_empty()
    }

    /// Returns once a chunk has left the device or a lane the link, or with a message.
    fn await_news(&mut self, messages: &mpsc::Receiver<Message>) -> Option<Message> {
        let is_upload = self.direction == Direction::Upload;
        // Waking for each chunk would be a good part of a short upload's time.
        let is_ending = is_upload
            && self.has_spare_core
            && self.with_workers > 0
            && self.gauges.queued_bytes.load(Ordering::Relaxed) <= self.tuning.direct_chunk;
        if self.is_device_idle() && !is_ending {
            return messages.recv().ok();
        }
        // A caller who is to go on before its copies end must not wait for the oldest of them.
        let has_caller_ahead = is_upload && self.copies.jobs().any(|job| job.has_caller_ahead);
        if self.packing == 0 && !has_caller_ahead && !is_ending && !self.is_making_way {
            let oldest = self.copies.await_oldest()?;
            self.retire(oldest);
            return None;
        }
        // Copies, kernels and workers each end in their own time, and none may wait for another.
        let started = Instant::now();
        loop {
            // The clock first: a question itself can stall.
            let now = Instant::now();
            let (copy, kernel) = (self.copies.poll_oldest(), self.kernels.poll_oldest());
            let late = self.kernels.oldest_queued_at().map(|at| now.saturating_duration_since(at));
            let late = late.filter(|&delay| kernel.is_none() && delay > LATE && !self.is_eager());
            late.inspect(|&delay| self.equipment.gpu_rest.note_delay(delay));
            let has_news = copy.is_some() || kernel.is_some();
            copy.into_iter().chain(kernel).for_each(|retired| self.retire(retired));
            // Were the second copy to wait for the first one's end, the link would idle between them.
            let has_room = self.is_making_way && !self.gauges.is_passing();
            if has_news || has_room || (late.is_some() && !self.ready_to_launch.is_empty()) {
                return None;
            }
            let message = match now - started {
                quiet if quiet < SPIN_FOR => messages.try_recv().ok(),
                quiet => messages.recv_timeout((quiet / 8).min(LATE)).ok(),
            };
            if message.is_some() {
                return message;
            }
            (0..32).for_each(|_| hint::spin_loop());
        }
    }

    fn is_eager(&self) -> bool {
        self.tuning.eagerness == Eagerness::Always
    }

    fn accept(&mut self, job: Box<Job>) {
        let (is_staged, is_packable) = (job.chunk.is_staged(), job.chunk.shape().is_some());
        let queue = match (is_staged, is_packable) {
            _ if job.chunk.is_packed() => return self.ready_to_launch.push_back(job),
            _ if job.slot.is_some() => &mut self.ready_to_copy,
            (false, false) => &mut self.ready_to_copy,
            (true, false) => &mut self.waiting[Queue::Staged as usize],
            (true, true) => &mut self.waiting[Queue::StagedPackable as usize],
            (false, true) => &mut self.waiting[Queue::DirectPackable as usize],
        };
        match job.is_small {
            true => queue.push_small(job.chunk.len(), job),
            false => queue.push(job.turn, job),
        }
    }

    /// True if any job moved, as for the next two.
    fn deal_slots(&mut self) -> bool {
        let mut moved = false;
        while !self.spare_slots.is_empty()
            && let Some(mut job) = self.next_for_a_slot()
        {
            moved = true;
            job.slot = self.spare_slots.pop();
            if self.direction == Direction::Upload && job.ticket.status().is_ok() {
                self.stage_on_worker(job);
            } else {
                self.accept(job);
            }
        }
        moved
    }

    fn next_for_a_slot(&mut self) -> Option<Box<Job>> {
        const QUEUES: [Queue; 3] = [Queue::Staged, Queue::StagedPackable, Queue::DirectPackable];
        let mut in_turn = (0..QUEUES.len()).map(|step| (self.next_queue + step) % QUEUES.len());
        let index = in_turn.find(|&index| self.has_use_for_a_slot(QUEUES[index]))?;
        self.next_queue = index + 1;
        let mut job = self.waiting[index].pop()?;
        let packs = match (QUEUES[index], job.chunk.shape()) {
            (Queue::StagedPackable, Some(shape)) if !self.is_eager() => {
                let link_is_behind = self.ready_to_copy.peek().is_some();
                !self.equipment.gpu_rest.is_on() && self.policy.packs_staged(shape, link_is_behind)
            }
            (_, shape) => shape.is_some(),
        };
        if packs {
            job.chunk.choose_packed();
            self.packing += job.chunk.len();
        }
        Some(job)
    }

    fn has_use_for_a_slot(&self, queue: Queue) -> bool {
        let Some(Job { chunk, .. }) = self.waiting[queue as usize].peek().map(Box::as_ref) else {
            return false;
        };
        let (Queue::DirectPackable, Some(shape)) = (queue, chunk.shape()) else { return true };
        let raw = self.gauges.queued_bytes.load(Ordering::Relaxed) - self.packing;
        self.is_eager()
            || (!self.is_resting()
                && self.policy.packs_direct(shape, chunk.len(), self.packing, raw))
    }

    fn is_resting(&self) -> bool {
        !self.is_eager()
            && (self.policy.cores_rest(Instant::now()) || self.equipment.gpu_rest.is_on())
    }

    fn queue_kernels(&mut self) -> bool {
        let mut moved = false;
        while !self.ready_to_launch.is_empty() {
            let is_unwelcome = self.equipment.gpu_rest.is_on();
            let most = if self.latest_small.is_some() { 1 } else { MOST_KERNELS };
            let has_room = self.kernels.len() < most;
            let Some(mut job) = self.ready_to_launch.pop_front_if(|_| has_room || is_unwelcome)
            else {
                break;
            };
            moved = true;
            if is_unwelcome {
                self.packing -= job.chunk.len();
                self.spare_slots.extend(job.slot.take());
                job.chunk.choose_raw();
                self.accept(job);
            } else if let Err((job, error)) = self.kernels.enqueue(job) {
                self.give_up(job, error);
            }
        }
        moved
    }

    fn queue_copies(&mut self) -> bool {
        let mut moved = false;
        while self.copies.len() < MOST_COPIES_IN_ALL
            && let Some(job) = self.next_copy()
        {
            moved = true;
            if let Err((job, error)) = self.copies.enqueue(job) {
                self.give_up(job, error);
            }
        }
        moved
    }

    /// The window is two chunks, or as many short ones as would fill two, and one while a small
    /// transfer is passing on a lane. A small one in the queue needs no room.
    fn next_copy(&mut self) -> Option<Box<Job>> {
        if self.gauges.saw_small.swap(false, Ordering::Relaxed) {
            self.latest_small = Some(Instant::now());
        }
        self.latest_small.take_if(|at| at.elapsed() > YIELDING_FOR);
        let yielding_chunk =
            self.latest_small.map(|_| self.tuning.yielding_chunk[self.direction as usize]);
        let has_packable = self.waiting[Queue::DirectPackable as usize].peek().is_some();
        // Then those chunks stand in for long direct ones, and have no other way to go.
        let is_resting = has_packable && self.is_resting();
        let usual_chunk = if is_resting {
            self.tuning.direct_chunk
        } else {
            self.tuning.slot[self.direction as usize]
        };
        let window = 2 * yielding_chunk.unwrap_or(usual_chunk);
        let bulk = || self.copies.jobs().filter(|job| !job.is_small).map(|job| job.chunk.len());
        // The copy engine would go from chunk to chunk, and turn to a lane only now and then.
        let (is_passing, queued) = (self.gauges.is_passing(), bulk().count());
        self.is_making_way = is_passing && queued == 1;
        let is_full = match is_passing {
            false => queued >= 2 && bulk().sum::<usize>() >= window,
            true => queued >= 1,
        };
        if is_full || queued >= MOST_COPIES {
            return self.ready_to_copy.pop_small();
        }
        // What the workers turn down must not wait for the link to fall idle.
        let is_their_turn = has_packable
            && !self.took_packable_last
            && !self.has_use_for_a_slot(Queue::DirectPackable);
        self.took_packable_last = has_packable
            && !self.is_eager()
            && (is_their_turn || self.ready_to_copy.peek().is_none());
        let mut job = match self.took_packable_last {
            true => self.waiting[Queue::DirectPackable as usize]
                .pop_last_of_oldest(|job| job.ticket.transfer_id())?,
            false => self.ready_to_copy.pop()?,
        };
        let longest = yielding_chunk.filter(|_| !job.is_small && job.ticket.status().is_ok());
        // SAFETY: the job is ready and keeps its slot, and ends only after the chunks split off it.
        let split = |len| unsafe { job.chunk.split_front(len, job.slot.as_ref()) };
        let Some(front) = longest.and_then(split) else { return Some(job) };
        let front = Job::new(front, &job.ticket, job.turn, None, false);
        self.ready_to_copy.put_back(job.turn, job);
        Some(front)
    }

    fn retire(&mut self, Retired { job, outcome, queued_at }: Retired) {
        if !job.is_small && !job.chunk.is_packed() {
            self.policy.note_copy(job.chunk.len(), queued_at, Instant::now());
        }
        if outcome.is_ok() && self.direction == Direction::Download && job.slot.is_some() {
            self.stage_on_worker(job);
        } else {
            self.end(*job, outcome);
        }
    }

    /// Ends all of a failed or cancelled transfer that is not yet sent, so that its memory need not
    /// wait for each chunk's turn.
    fn give_up(&mut self, job: Box<Job>, error: Error) {
        let (turn, transfer) = (job.turn, job.ticket.transfer_id());
        let queues = self.waiting.iter_mut().chain([&mut self.ready_to_copy]);
        let others: Vec<_> = queues
            .flat_map(|queue| queue.take_if(turn, |it| it.ticket.transfer_id() == transfer))
            .collect();
        for job in [job].into_iter().chain(others) {
            // Its front may still be using its slot.
            while job.chunk.is_split()
                && let Some(earlier) = self.copies.await_oldest()
            {
                self.retire(earlier);
            }
            self.end(*job, Err(error.clone()));
        }
    }

    fn end(&mut self, Job { chunk, slot, ticket, .. }: Job, outcome: Result<()>) {
        self.spare_slots.extend(slot);
        self.packing -= if chunk.is_packed() { chunk.len() } else { 0 };
        self.gauges.queued_bytes.fetch_sub(chunk.len(), Ordering::Relaxed);
        chunk.settle();
        ticket.end(outcome);
    }

    /// The job already holds its slot, so a worker never waits for anything.
    fn stage_on_worker(&mut self, mut job: Box<Job>) {
        let inbox = self.inbox.clone();
        self.with_workers += 1;
        self.equipment.workers.spawn(move || {
            let outcome = job.stage();
            let _ = inbox.send(Message::Staged(job, outcome));
        });
    }

    fn take_back(&mut self, job: Box<Job>, outcome: Result<Effort>) {
        self.with_workers -= 1;
        if let (Some(shape), &Ok(effort)) = (job.chunk.shape(), &outcome) {
            self.policy.note_staging(shape, job.chunk.is_packed(), job.chunk.len(), effort);
            if !job.chunk.is_staged() {
                self.policy.note_optional_work(effort, Instant::now());
            }
        }
        match outcome {
            Ok(_) if self.direction == Direction::Upload => self.accept(job),
            _ => self.end(*job, outcome.map(drop)),
        }
    }
}
