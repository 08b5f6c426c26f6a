//! The thread that keeps one direction of the link busy.
//!
//! It queues only about two pieces at a time, taking transfers in turn and alternating over its
//! streams. That fills the link, and a newcomer waits for two pieces rather than for gigabytes.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use super::piece::{Health, Piece};
use super::ring::Slot;
use super::rotation::Rotation;
use crate::completion::Ticket;
use crate::driver::{Direction, Event, SharedDriver, Stream};
use crate::error::{Error, Result};
use crate::memory::DevicePool;
use crate::system::{Workers, spawn_thread};

/// Short pieces fill the window by their bytes, up to this many.
const MAX_IN_FLIGHT: usize = 16;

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
    thread: Option<JoinHandle<()>>,
}

struct Job {
    piece: Piece,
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
    window: usize,
    spare_events: Vec<Event>,
    spare_slots: Vec<Slot>,
    needs_slot: Rotation<Job>,
    ready: Rotation<Job>,
    in_flight: VecDeque<Queued>,
    with_workers: usize,
}

impl Sender {
    /// `window` is how many bytes to keep queued, where two pieces hold fewer.
    pub(super) fn start(
        direction: Direction,
        equipment: &Equipment,
        streams: usize,
        window: usize,
        slots: Vec<Slot>,
    ) -> Result<Self> {
        let driver = &equipment.driver;
        let stream = |_| {
            let (stream, order) = (Stream::new(driver)?, Event::new(driver)?);
            Ok(OrderedStream { stream, order, allocations_seen: 0 })
        };
        let (inbox, messages) = mpsc::channel();
        let state = Loop {
            direction,
            equipment: equipment.clone(),
            inbox: inbox.clone(),
            streams: (0..streams).map(stream).collect::<Result<_>>()?,
            next_stream: 0,
            window,
            spare_events: (0..MAX_IN_FLIGHT).map(|_| Event::new(driver)).collect::<Result<_>>()?,
            spare_slots: slots,
            needs_slot: Rotation::new(),
            ready: Rotation::new(),
            in_flight: VecDeque::new(),
            with_workers: 0,
        };
        let thread = spawn_thread("pinframe-sender", move || state.run(&messages))?;
        Ok(Self { inbox, thread: Some(thread) })
    }

    /// Hands pieces over, each with a share of the ticket.
    pub(super) fn send(&self, pieces: Vec<Piece>, ticket: &Ticket, receipt: Option<&Receipt>) {
        let job =
            |piece| Job { piece, slot: None, receipt: receipt.cloned(), ticket: ticket.split() };
        // Were the thread gone, the dropped tickets would fail the transfer.
        let _ = self.inbox.send(Message::New(pieces.into_iter().map(job).collect()));
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        let _ = self.inbox.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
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
        queue.push(job.ticket.transfer_id(), job);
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
        while let Some(done) = self.has_room().then(|| self.spare_events.pop()).flatten() {
            let Some(mut job) = self.ready.pop() else {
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
                    self.end(job, Err(error));
                }
            }
        }
        moved
    }

    fn has_room(&self) -> bool {
        let bytes = || self.in_flight.iter().map(|sent| sent.job.piece.len()).sum::<usize>();
        self.in_flight.len() < 2 || bytes() < self.window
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
        self.spare_events.push(done);
        if outcome.is_ok() && self.direction == Direction::Download && job.piece.is_staged() {
            self.stage_on_worker(job);
        } else {
            self.end(job, outcome);
        }
    }

    fn end(&mut self, Job { piece, slot, ticket, .. }: Job, outcome: Result<()>) {
        self.spare_slots.extend(slot);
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
