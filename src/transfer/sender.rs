//! The thread that keeps one direction of the link busy.
//!
//! It queues only about two pieces at a time, taking transfers in turn and alternating over its
//! streams. That fills the link, and a newcomer waits for two pieces rather than for gigabytes.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::piece::Piece;
use super::ring::Slot;
use super::rotation::Rotation;
use crate::completion::{Health, Ticket};
use crate::driver::{Direction, Event, SharedDriver, Stream};
use crate::error::{Error, Result};
use crate::memory::DevicePool;
use crate::settings::Sizes;
use crate::system::{Workers, spawn_thread};

/// Short pieces fill the window by their bytes, up to this many.
const MAX_IN_FLIGHT: usize = 16;

/// Pieces stay short for this long after a small transfer, in case of more.
const YIELDING_FOR: Duration = Duration::from_millis(500);

/// What a sender shares with the rest of its device.
#[derive(Clone)]
pub(super) struct Equipment {
    pub(super) driver: SharedDriver,
    pub(super) device_pool: Arc<DevicePool>,
    pub(super) workers: Arc<Workers>,
    pub(super) health: Arc<Health>,
}

/// Dropped once its piece is queued on a stream, or given up.
pub(super) type Receipt = mpsc::Sender<Infallible>;

pub(super) struct Sender {
    inbox: mpsc::Sender<Message>,
    gauges: Arc<Gauges>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Gauges {
    queued_bytes: AtomicUsize,
    /// Whether a small transfer has come since the sender last looked.
    saw_small: AtomicBool,
    /// Small transfers that are waiting for the link beside it now.
    passing: AtomicUsize,
}

/// A small transfer on a lane, for which the sender makes way while this lives.
pub(super) struct Passing<'a>(&'a Gauges);

impl Drop for Passing<'_> {
    fn drop(&mut self) {
        self.0.passing.fetch_sub(1, Ordering::Relaxed);
    }
}

struct Job {
    piece: Piece,
    is_small: bool,
    slot: Option<Slot>,
    receipt: Option<Receipt>,
    ticket: Ticket,
}

enum Message {
    New(Vec<Job>),
    Staged(Job, Result<()>),
    Stop,
}

struct OrderedStream {
    stream: Stream,
    order: Event,
    allocations_seen: u64,
}

struct Queued {
    job: Job,
    stream: usize,
    done: Event,
}

struct Loop {
    direction: Direction,
    equipment: Equipment,
    inbox: mpsc::Sender<Message>,
    streams: Vec<OrderedStream>,
    next_stream: usize,
    gauges: Arc<Gauges>,
    sizes: Sizes,
    latest_small: Option<Instant>,
    spare_events: Vec<Event>,
    spare_slots: Vec<Slot>,
    needs_slot: Rotation<Job>,
    ready: Rotation<Job>,
    in_flight: VecDeque<Queued>,
    with_workers: usize,
}

impl Sender {
    pub(super) fn start(
        direction: Direction,
        equipment: &Equipment,
        streams: usize,
        sizes: &Sizes,
        slots: Vec<Slot>,
    ) -> Result<Self> {
        let driver = &equipment.driver;
        let stream = |_| {
            let (stream, order) = (Stream::new(driver)?, Event::new(driver)?);
            Ok(OrderedStream { stream, order, allocations_seen: 0 })
        };
        let (inbox, messages) = mpsc::channel();
        let gauges = Arc::<Gauges>::default();
        let state = Loop {
            direction,
            equipment: equipment.clone(),
            inbox: inbox.clone(),
            streams: (0..streams).map(stream).collect::<Result<_>>()?,
            next_stream: 0,
            gauges: gauges.clone(),
            sizes: *sizes,
            latest_small: None,
            spare_events: (0..MAX_IN_FLIGHT).map(|_| Event::new(driver)).collect::<Result<_>>()?,
            spare_slots: slots,
            needs_slot: Rotation::new(),
            ready: Rotation::new(),
            in_flight: VecDeque::new(),
            with_workers: 0,
        };
        let thread = spawn_thread("pinframe-sender", move || state.run(&messages))?;
        Ok(Self { inbox, gauges, thread: Some(thread) })
    }

    pub(super) fn queued_bytes(&self) -> usize {
        self.gauges.queued_bytes.load(Ordering::Relaxed)
    }

    /// Hears of a small transfer in its direction. Only one that meets others is a reason to yield.
    pub(super) fn note_small(&self) {
        if self.queued_bytes() > 0 {
            self.gauges.saw_small.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn make_way(&self) -> Passing<'_> {
        self.gauges.passing.fetch_add(1, Ordering::Relaxed);
        Passing(&self.gauges)
    }

    /// Hands pieces over, each with a share of the ticket.
    pub(super) fn send(
        &self,
        pieces: Vec<Piece>,
        ticket: &Ticket,
        receipt: Option<&Receipt>,
        is_small: bool,
    ) {
        self.gauges.queued_bytes.fetch_add(pieces.iter().map(Piece::len).sum(), Ordering::Relaxed);
        let job = |piece| Job {
            piece,
            is_small,
            slot: None,
            receipt: receipt.cloned(),
            ticket: ticket.split(),
        };
        // Were the thread gone, the dropped tickets would fail the transfer.
        let _ = self.inbox.send(Message::New(pieces.into_iter().map(job).collect()));
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.inbox.send(Message::Stop);
        // Where no other thread could be had, this one finishes futures, and may drop the last handle.
        let other =
            self.thread.take().filter(|sender| sender.thread().id() != thread::current().id());
        let _ = other.map(JoinHandle::join);
    }
}

impl Loop {
    fn run(mut self, messages: &mpsc::Receiver<Message>) {
        let mut stopping = false;
        // A job that is in neither place waits for one that is.
        while !(stopping && self.in_flight.is_empty() && self.with_workers == 0) {
            // With nothing in flight, only a message can bring work.
            let awaited = match self.in_flight.pop_front() {
                Some(oldest) => {
                    self.retire(oldest);
                    None
                }
                None => messages.recv().ok(),
            };
            for message in awaited.into_iter().chain(messages.try_iter()) {
                match message {
                    Message::New(jobs) => jobs.into_iter().for_each(|job| self.accept(job)),
                    Message::Staged(job, outcome) => self.take_back(job, outcome),
                    Message::Stop => stopping = true,
                }
            }
            // The link first. A job that is given up frees a slot, and a slot can make one ready.
            while self.fill_window() | self.deal_slots() {}
        }
    }

    fn accept(&mut self, job: Job) {
        let needs_slot = job.piece.is_staged() && job.slot.is_none();
        let queue = if needs_slot { &mut self.needs_slot } else { &mut self.ready };
        match job.is_small {
            true => queue.push_small(job.piece.len(), job),
            false => queue.push(job.ticket.transfer_id(), job),
        }
    }

    /// True if any job moved.
    fn deal_slots(&mut self) -> bool {
        let mut moved = false;
        while !self.spare_slots.is_empty()
            && let Some(mut job) = self.needs_slot.pop()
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

    /// True if any job moved.
    fn fill_window(&mut self) -> bool {
        let mut moved = false;
        while let Some(done) = self.spare_events.pop() {
            let Some(mut job) = self.next_job() else {
                self.spare_events.push(done);
                break;
            };
            moved = true;
            let stream = self.next_stream;
            self.next_stream = (stream + 1) % self.streams.len();
            let outcome = self.enqueue(&job, stream, &done);
            job.receipt = None;
            match outcome {
                Ok(()) => self.in_flight.push_back(Queued { job, stream, done }),
                Err(error) => {
                    self.spare_events.push(done);
                    self.give_up(job, error);
                }
            }
        }
        moved
    }

    /// The window is two pieces, or as many short ones as would fill two, and one while a small
    /// transfer is passing on a lane. A small one in the queue needs no room.
    fn next_job(&mut self) -> Option<Job> {
        if self.gauges.saw_small.swap(false, Ordering::Relaxed) {
            self.latest_small = Some(Instant::now());
        }
        self.latest_small.take_if(|at| at.elapsed() > YIELDING_FOR);
        let yielding_piece =
            self.latest_small.map(|_| self.sizes.yielding_piece[self.direction as usize]);
        let bulk = || {
            self.in_flight.iter().filter(|sent| !sent.job.is_small).map(|sent| sent.job.piece.len())
        };
        let window = 2 * yielding_piece.unwrap_or(self.sizes.slot);
        // The copy engine would go from piece to piece, and turn to a lane only now and then.
        let is_full = match self.gauges.passing.load(Ordering::Relaxed) {
            0 => bulk().count() >= 2 && bulk().sum::<usize>() >= window,
            _ => bulk().count() >= 1,
        };
        if is_full {
            return self.ready.pop_small();
        }
        let mut job = self.ready.pop()?;
        let longest = yielding_piece.filter(|_| job.ticket.status().is_ok());
        // SAFETY: the job is ready and keeps its slot, and ends only after the pieces split off it.
        let split = |len| unsafe { job.piece.split_front(len, job.slot.as_ref()) };
        let Some(piece) = longest.and_then(split) else { return Some(job) };
        let front =
            Job { piece, is_small: false, slot: None, receipt: None, ticket: job.ticket.split() };
        self.ready.put_back(job.ticket.transfer_id(), job);
        Some(front)
    }

    /// After an error, nothing of the job is left on the stream.
    fn enqueue(&mut self, job: &Job, stream: usize, done: &Event) -> Result<()> {
        let Equipment { driver, device_pool, health, .. } = &self.equipment;
        let OrderedStream { stream, order, allocations_seen } = &mut self.streams[stream];
        job.ticket.status().and(health.check())?;
        if self.direction == Direction::Upload {
            device_pool.order_after_allocations(stream, order, allocations_seen)?;
        }
        // SAFETY: the job keeps its slot until `retire` has waited, or the stream is drained here.
        unsafe { job.piece.enqueue(&**driver, self.direction, job.slot.as_ref(), stream) }
            .and_then(|()| driver.record(done, stream))
            .inspect_err(|_| health.drain(&**driver, stream))
    }

    fn retire(&mut self, Queued { job, stream, done }: Queued) {
        let Equipment { driver, health, .. } = &self.equipment;
        let stream = &self.streams[stream].stream;
        let outcome = driver.wait_event(&done).inspect_err(|_| health.drain(&**driver, stream));
        let outcome = outcome.and_then(|()| job.ticket.status());
        self.spare_events.push(done);
        if outcome.is_ok() && self.direction == Direction::Download && job.piece.is_staged() {
            self.stage_on_worker(job);
        } else {
            self.end(job, outcome);
        }
    }

    /// Ends all of a failed or cancelled transfer that is not yet sent, so that its memory need not
    /// wait for each piece's turn.
    fn give_up(&mut self, job: Job, error: Error) {
        let owner = job.ticket.transfer_id();
        let others = [self.ready.take_all(owner), self.needs_slot.take_all(owner)];
        for job in [job].into_iter().chain(others.into_iter().flatten()) {
            // Its front may still be using its slot.
            while job.piece.is_split()
                && let Some(earlier) = self.in_flight.pop_front()
            {
                self.retire(earlier);
            }
            self.end(job, Err(error.clone()));
        }
    }

    fn end(&mut self, Job { piece, slot, ticket, .. }: Job, outcome: Result<()>) {
        self.spare_slots.extend(slot);
        self.gauges.queued_bytes.fetch_sub(piece.len(), Ordering::Relaxed);
        drop(piece);
        ticket.end(outcome);
    }

    /// The job already holds its slot, so a worker never waits for anything.
    fn stage_on_worker(&mut self, mut job: Job) {
        let inbox = self.inbox.clone();
        self.with_workers += 1;
        self.equipment.workers.spawn(move || {
            let stage = AssertUnwindSafe(|| job.slot.as_mut().map(|slot| job.piece.stage(slot)));
            let panicked = |_| Error::Internal { reason: "staging panicked" };
            let outcome = catch_unwind(stage).map(drop).map_err(panicked);
            let _ = inbox.send(Message::Staged(job, outcome));
        });
    }

    fn take_back(&mut self, job: Job, outcome: Result<()>) {
        self.with_workers -= 1;
        match outcome {
            Ok(()) if self.direction == Direction::Upload => self.accept(job),
            _ => self.end(job, outcome),
        }
    }
}
