//! Streams that take chunks in turn, and the chunks that are queued on them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::Equipment;
use super::job::Job;
use crate::completion::Fence;
use crate::driver::{Direction, Event, SharedDriver, Stream};
use crate::error::{Error, Result};

pub(super) struct Track {
    direction: Direction,
    equipment: Equipment,
    streams: Vec<OrderedStream>,
    next_stream: usize,
    spare_events: Vec<Event>,
    in_flight: VecDeque<Queued>,
}

struct OrderedStream {
    stream: Stream,
    order: Event,
    allocations_seen: u64,
}

struct Queued {
    job: Box<Job>,
    stream: usize,
    done: Event,
    at: Instant,
}

/// A job that the device has finished with.
pub(super) struct Retired {
    pub(super) job: Box<Job>,
    pub(super) outcome: Result<()>,
    pub(super) queued_at: Instant,
}

impl Track {
    /// It has events for `capacity` chunks, and makes more as it needs them.
    pub(super) fn new(
        direction: Direction,
        equipment: &Equipment,
        (streams, new_stream): (usize, fn(&SharedDriver) -> Result<Stream>),
        capacity: usize,
    ) -> Result<Self> {
        let driver = &equipment.driver;
        let stream = |_| {
            let (stream, order) = (new_stream(driver)?, Event::new(driver)?);
            Ok(OrderedStream { stream, order, allocations_seen: 0 })
        };
        Ok(Self {
            direction,
            equipment: equipment.clone(),
            streams: (0..streams).map(stream).collect::<Result<_>>()?,
            next_stream: 0,
            spare_events: (0..capacity).map(|_| Event::new(driver)).collect::<Result<_>>()?,
            in_flight: VecDeque::new(),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.in_flight.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub(super) fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.in_flight.iter().map(|queued| &*queued.job)
    }

    pub(super) fn oldest_queued_at(&self) -> Option<Instant> {
        self.in_flight.front().map(|queued| queued.at)
    }

    /// After an error, nothing of the job is left on a stream.
    pub(super) fn enqueue(&mut self, job: Box<Job>) -> Result<(), (Box<Job>, Error)> {
        let done =
            match self.spare_events.pop().map_or_else(|| Event::new(&self.equipment.driver), Ok) {
                Ok(done) => done,
                Err(error) => return Err((job, error)),
            };
        let stream = self.next_stream;
        self.next_stream = (stream + 1) % self.streams.len();
        // The job is listed before the driver has it, so that a panic cannot drop it in flight.
        let queued = self.in_flight.push_back_mut(Queued { job, stream, done, at: Instant::now() });
        let outcome = Self::hand_to_driver(
            queued,
            &mut self.streams[stream],
            self.direction,
            &self.equipment,
        );
        (queued.job.receipt, queued.at) = (None, Instant::now());
        outcome.map_err(|error| {
            let Queued { job, done, .. } = self.in_flight.pop_back().expect("it was just listed");
            self.spare_events.push(done);
            (job, error)
        })
    }

    fn hand_to_driver(
        Queued { job, done, .. }: &Queued,
        OrderedStream { stream, order, allocations_seen }: &mut OrderedStream,
        direction: Direction,
        Equipment { driver, device_pool, health, .. }: &Equipment,
    ) -> Result<()> {
        job.ticket.status().and(health.check())?;
        if direction == Direction::Upload {
            device_pool.order_after_allocations(stream, order, allocations_seen)?;
        }
        // SAFETY: the job keeps its slot until it is retired, or the stream is drained here.
        unsafe { job.chunk.enqueue(&**driver, direction, job.slot.as_ref(), stream) }
            .and_then(|()| driver.record(done, stream))
            .inspect_err(|_| health.drain(&**driver, stream))
    }

    /// Blocks until nothing is left on its streams.
    pub(super) fn drain(&self) {
        for OrderedStream { stream, .. } in &self.streams {
            self.equipment.health.drain(&*self.equipment.driver, stream);
        }
    }

    pub(super) fn fence(&self) -> Result<Arc<Fence>> {
        let (driver, first) = (&self.equipment.driver, &self.streams[0].stream);
        for OrderedStream { stream, order, .. } in &self.streams[1..] {
            driver.record(order, stream).and_then(|()| driver.stream_wait(first, order))?;
        }
        Fence::record(driver, first)
    }

    /// Blocks until the oldest chunk, if there is any, is done.
    pub(super) fn await_oldest(&mut self) -> Option<Retired> {
        let outcome = self.equipment.driver.wait_event(&self.in_flight.front()?.done);
        self.retire(outcome)
    }

    /// The oldest chunk, if it is done already.
    pub(super) fn poll_oldest(&mut self) -> Option<Retired> {
        match self.equipment.driver.has_passed(&self.in_flight.front()?.done) {
            Ok(false) => None,
            outcome => self.retire(outcome.map(drop)),
        }
    }

    fn retire(&mut self, outcome: Result<()>) -> Option<Retired> {
        let Queued { job, stream, done, at } = self.in_flight.pop_front()?;
        let Equipment { driver, health, .. } = &self.equipment;
        let outcome = outcome
            .inspect_err(|_| health.drain(&**driver, &self.streams[stream].stream))
            .and_then(|()| job.ticket.status());
        self.spare_events.push(done);
        Some(Retired { job, outcome, queued_at: at })
    }
}
