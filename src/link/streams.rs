//! Streams that take chunks in turn, and the events that tell when each chunk has ended.

use std::collections::VecDeque;
use std::sync::Arc;

use super::LinkContext;
use crate::completion::{DrainOnDrop, Fence};
use crate::driver::{Direction, Driver, Event, SharedDriver, Stream, StreamId};
use crate::error::Result;

/// Chunks end in the order in which they were queued. Dropping the set waits for those that have not.
pub(super) struct StreamSet {
    context: Arc<LinkContext>,
    streams: Vec<OrderedStream>,
    next_stream: usize,
    spare_events: Vec<Event>,
    in_flight: VecDeque<EnqueuedChunk>,
}

/// A stream with what it needs to run after the device pool's allocations.
struct OrderedStream {
    stream: Stream,
    order: Event,
    allocations_seen: u64,
}

struct EnqueuedChunk {
    id: usize,
    stream: usize,
    done: Event,
}

impl StreamSet {
    /// Creates `streams` streams, and events for `chunks` chunks. More events are made as needed.
    pub(super) fn new(
        context: &Arc<LinkContext>,
        new_stream: fn(&SharedDriver) -> Result<Stream>,
        streams: usize,
        chunks: usize,
    ) -> Result<Self> {
        let driver = &context.driver;
        let streams = (0..streams).map(|_| {
            let stream = new_stream(driver)?;
            Ok(OrderedStream { stream, order: Event::new(driver)?, allocations_seen: 0 })
        });
        Ok(Self {
            context: context.clone(),
            streams: streams.collect::<Result<_>>()?,
            next_stream: 0,
            spare_events: (0..chunks).map(|_| Event::new(driver)).collect::<Result<_>>()?,
            in_flight: VecDeque::new(),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.in_flight.len()
    }

    /// Has `enqueue` queue a chunk on the next stream. After an error or a panic, nothing of it is left
    /// there. Otherwise it may run until `id` is reported as ended, or the set is drained or dropped.
    pub(super) fn enqueue(
        &mut self,
        id: usize,
        direction: Direction,
        enqueue: impl FnOnce(&dyn Driver, &StreamId) -> Result<()>,
    ) -> Result<()> {
        let LinkContext { driver, device_pool, health, .. } = &*self.context;
        health.check()?;
        if self.spare_events.is_empty() {
            self.spare_events.push(Event::new(driver)?);
        }
        let index = self.next_stream;
        self.next_stream = (index + 1) % self.streams.len();
        let OrderedStream { stream, order, allocations_seen } = &mut self.streams[index];
        if direction == Direction::Upload {
            device_pool.order_after_allocations(stream, order, allocations_seen)?;
        }

        // The event stays a spare until nothing can fail, so that a failure destroys no event.
        let last = self.spare_events.len() - 1;
        let drain = DrainOnDrop::new(health, &**driver, stream);
        enqueue(&**driver, stream)?;
        driver.record(&self.spare_events[last], stream)?;
        drain.disarm();
        let done = self.spare_events.remove(last);
        self.in_flight.push_back(EnqueuedChunk { id, stream: index, done });
        Ok(())
    }

    /// Blocks until the oldest chunk has ended, and returns its id and outcome.
    pub(super) fn wait_for_oldest(&mut self) -> Option<(usize, Result<()>)> {
        self.pop_oldest_if(|driver, done| driver.wait_event(done).map(|()| true))
    }

    /// Blocks until every chunk has ended, in whatever way.
    pub(super) fn drain(&mut self) {
        while self.wait_for_oldest().is_some() {}
    }

    /// Returns the oldest chunk's id and outcome if it has ended already.
    pub(super) fn poll_oldest(&mut self) -> Option<(usize, Result<()>)> {
        self.pop_oldest_if(|driver, done| driver.has_passed(done))
    }

    /// If `has_ended` fails, the chunk ends with that error once its stream is drained.
    fn pop_oldest_if(
        &mut self,
        has_ended: impl FnOnce(&SharedDriver, &Event) -> Result<bool>,
    ) -> Option<(usize, Result<()>)> {
        let LinkContext { driver, health, .. } = &*self.context;
        let oldest = self.in_flight.front()?;
        let drain = DrainOnDrop::new(health, &**driver, &self.streams[oldest.stream].stream);
        let outcome = has_ended(driver, &oldest.done);
        if let Ok(has_ended) = outcome {
            drain.disarm();
            if !has_ended {
                return None;
            }
        }
        let EnqueuedChunk { id, done, .. } = self.in_flight.pop_front()?;
        self.spare_events.push(done);
        Some((id, outcome.map(drop)))
    }

    /// Returns a fence behind all that is queued on these streams.
    pub(super) fn fence(&self) -> Result<Arc<Fence>> {
        let driver = &self.context.driver;
        let first = &self.streams[0].stream;
        for OrderedStream { stream, order, .. } in &self.streams[1..] {
            driver.record(order, stream)?;
            driver.stream_wait(first, order)?;
        }
        Fence::record(driver, first)
    }
}

impl Drop for StreamSet {
    fn drop(&mut self) {
        if !self.in_flight.is_empty() {
            for OrderedStream { stream, .. } in &self.streams {
                self.context.health.drain(&*self.context.driver, stream);
            }
        }
    }
}
