//! The course that each transfer takes: handed over, under way, and landed.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};

use tracing::field::Empty;

use super::engine::Engine;
use super::plan::Size;
use super::traffic::Tally;
use crate::completion::{Completion, Fence, Role, Ticket, Watcher};
use crate::driver::{Direction, StreamId};
use crate::error::{Error, Result};
use crate::link::Chunk;
use crate::link::Lane;
use crate::link::Probe;
use crate::link::Receipt;
use crate::link::Savings;
use crate::memory::padded;
use crate::observe::{Operation, operation};

const FEW_CHUNKS: usize = 6;

/// One transfer while its chunks are handed over.
pub(super) struct Flight<'engine> {
    engine: &'engine Engine,
    ticket: Ticket,
    /// A small transfer is one chunk. It takes a lane, or else passes the sender's queue.
    is_small: bool,
    lane: Option<Lane>,
    bytes: usize,
    /// Asked once an upload has something to pack.
    gpu_is_responsive: Option<bool>,
    /// Where the caller is to go on once the driver has every chunk, these tell when.
    receipts: Option<(Receipt, mpsc::Receiver<Infallible>)>,
    /// What the caller drops as it takes the result.
    callers_share: Vec<Arc<dyn Send + Sync>>,
    tally: Tally,
}

/// A transfer that is handed over. Dropping it stops what is not yet sent, and its memory is released
/// once the rest has ended.
#[must_use]
pub(crate) struct Pending<T> {
    completion: Completion,
    tally: Tally,
    operation: Option<Operation>,
    finish: Box<dyn FnOnce() -> Result<T> + Send>,
}

impl<T: 'static> Pending<T> {
    pub(crate) fn has_landed(&self) -> bool {
        self.completion.is_done()
    }

    pub(crate) fn watcher(&self) -> Watcher {
        self.completion.watcher()
    }

    /// Gives itself to `next` once it has landed. That may be on a sender's thread, so `next` must
    /// only hand it on.
    pub(crate) fn when_landed(self, next: impl FnOnce(Self) + Send + 'static) {
        self.completion.watcher().when_done(|| next(self));
    }

    /// Adds a step to the making of the result.
    pub(crate) fn map<U>(self, step: impl FnOnce(T) -> U + Send + 'static) -> Pending<U> {
        self.and_then(|made| Ok(step(made)))
    }

    /// Adds one that can fail.
    pub(crate) fn and_then<U>(
        self,
        step: impl FnOnce(T) -> Result<U> + Send + 'static,
    ) -> Pending<U> {
        let Self { completion, tally, operation, finish } = self;
        Pending { completion, tally, operation, finish: Box::new(|| finish().and_then(step)) }
    }
}

impl Engine {
    /// Starts a call's transfer, waiting for memory as the terms allow.
    pub(crate) fn start<T>(
        &self,
        direction: Direction,
        launch: impl FnMut() -> Result<Pending<T>>,
    ) -> Result<Pending<T>> {
        self.begin_call()?;
        self.observed(direction, || self.patiently(launch))
            .inspect_err(|error| self.note_failure(direction, error))
    }

    pub(super) fn note_failure(&self, direction: Direction, error: &Error) {
        self.health().note(error);
        if self.call_options.role != Role::ReadAhead
            || !matches!(error, Error::OutOfMemory { can_fit: true, .. })
        {
            self.counters.failure(direction, error);
        }
    }

    /// Makes a transfer show from before its description until it has landed.
    pub(crate) fn observed<T>(
        &self,
        direction: Direction,
        launch: impl FnOnce() -> Result<Pending<T>>,
    ) -> Result<Pending<T>> {
        let device = self.driver().info().selector();
        let operation = match direction {
            Direction::Upload => operation!("upload", %device, bytes = Empty),
            Direction::Download => operation!("download", %device, bytes = Empty),
        };
        let pending = operation.span.in_scope(launch)?;
        operation.span.record("bytes", pending.tally.bytes());
        Ok(Pending { operation: Some(operation), ..pending })
    }

    /// `board` allocates and sends, and gives what will make the result once all has landed. If it
    /// fails, this waits for whatever it had sent.
    pub(super) fn launch<T, Finish: FnOnce() -> T + Send + 'static>(
        &self,
        direction: Direction,
        Size { bytes, extents }: Size,
        board: impl FnOnce(&mut Flight<'_>) -> Result<Finish>,
    ) -> Result<Pending<T>> {
        self.health().check()?;

        let is_small =
            extents == 1 && bytes < self.link.ring.lane_len().min(self.tuning.large_buffer);
        let lane = if is_small { self.link.take_lane(direction) } else { None };
        let (completion, ticket) = Completion::new(self.call_options.cancellation.clone());
        ticket.hold(Arc::new(self.pools.activity.start(direction)));
        let tally = Tally::new(direction);
        let mut flight = Flight {
            engine: self,
            ticket,
            is_small,
            lane,
            bytes,
            gpu_is_responsive: None,
            receipts: (self.call_options.role == Role::Enqueuer).then(mpsc::channel),
            callers_share: Vec::new(),
            tally,
        };

        let boarded = board(&mut flight);
        let Flight { ticket, lane, mut tally, callers_share, .. } = flight;
        if let Some(lane) = lane {
            self.link.return_lane(lane);
        }
        tally.fell_back |= tally.staged_bytes > 0 && !self.link.ring_is_pinned;
        ticket.end(boarded.as_ref().map(drop).map_err(Clone::clone));
        match boarded {
            Ok(finish) => Ok(Pending {
                completion,
                tally,
                operation: None,
                finish: Box::new(|| {
                    drop(callers_share);
                    Ok(finish())
                }),
            }),
            Err(error) => Err(completion.wait().err().unwrap_or(error)),
        }
    }

    /// For an upload whose blocks have [`Flight::fence`]. Nothing of it is left to cancel.
    pub(crate) fn leave_in_flight<T>(&self, pending: Pending<T>) -> Result<T> {
        (pending.finish)().inspect(|_| self.counters.success(&pending.tally))
    }

    /// Blocks until the transfer has landed.
    pub(crate) fn wait<T>(&self, pending: Pending<T>) -> Result<T> {
        let Pending { completion, tally, operation, finish } = pending;
        let _operation = operation.map(Operation::entered);
        if tally.handed_off {
            self.driver().note_wait();
        }
        let outcome = completion.wait().and_then(|()| finish());
        match &outcome {
            Ok(_) => self.counters.success(&tally),
            Err(error) => self.note_failure(tally.direction, error),
        }
        outcome
    }
}

impl<'engine> Flight<'engine> {
    /// Keeps memory alive until the device is done with this transfer, whatever the caller drops.
    pub(super) fn hold(&self, memory: Arc<dyn Send + Sync>) {
        self.ticket.hold(memory);
    }

    /// Makes the caller the last owner of a source, so that it is released when the call returns. A sender
    /// would hand it to a worker, who releases it a little later. That suits a batch that is read ahead,
    /// whose caller may be long in coming.
    pub(super) fn leave_to_caller(&mut self, source: Arc<dyn Send + Sync>) {
        if self.engine.call_options.role != Role::ReadAhead {
            self.callers_share.push(source);
        }
    }

    /// The stream that a small transfer has to itself. [`Flight::send`] drains it.
    pub(super) fn own_stream(&self) -> Option<&StreamId> {
        self.lane.as_ref().map(|lane| &*lane.stream)
    }

    /// Even a modest transfer has a chunk for each thread, and staging and sending overlap. Where a
    /// slot's worth for each is queued already, it fills its slots, which are too few for short chunks.
    pub(super) fn staged_chunk_len(&self) -> usize {
        let (ring, direction) = (self.engine.link.ring, self.tally.direction);
        let (slot, chunks) = (ring.slot_len(direction), self.engine.threads.max(FEW_CHUNKS));
        if self.engine.link.sender(direction).queued_bytes() >= chunks * slot {
            return slot;
        }
        let shortest =
            padded(if self.is_small { ring.lane_len() } else { ring.lane_len() * 2 / 3 });
        padded(self.bytes / chunks).max(shortest).min(slot)
    }

    pub(super) fn returns_early(&self) -> bool {
        self.engine.call_options.role == Role::Enqueuer
    }

    /// If it returns early, this waits until the driver has every chunk, and gives their end.
    pub(super) fn fence(&mut self) -> Result<Option<Arc<Fence>>> {
        let Some((own, all_returned)) = self.receipts.take().filter(|_| self.tally.handed_off)
        else {
            return Ok(None);
        };
        drop(own);
        let Err(mpsc::RecvError) = all_returned.recv();
        // In this order: a chunk that failed returns its receipt before its error is noted.
        let fence = self.engine.link.sender(self.tally.direction).fence()?;
        self.ticket.status().map(|()| Some(fence))
    }

    /// The transfer's bytes, as far as they are known.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// For one that started before all of it was described, and so is not small.
    pub(super) fn grow(&mut self, more: Size) {
        self.bytes += more.bytes;
    }

    /// The probe, if this transfer is one to pack.
    pub(super) fn probe(&self) -> Option<&'engine Probe> {
        let is_welcome =
            !self.is_small && !self.returns_early() && self.gpu_is_responsive != Some(false);
        self.engine.link.probe_for(self.bytes).filter(|_| is_welcome)
    }

    pub(super) fn gpu_is_responsive(&mut self, probe: &Probe) -> Result<bool> {
        let has_room =
            self.gpu_is_responsive.map_or_else(|| probe.gpu_is_responsive(self.bytes), Ok)?;
        Ok(*self.gpu_is_responsive.insert(has_room))
    }

    pub(super) fn savings(&mut self) -> Arc<Savings> {
        self.tally.savings.get_or_insert_default().clone()
    }

    /// Notes that this transfer wanted pinned memory and got ordinary.
    pub(super) fn note_fallback(&mut self) {
        self.tally.fell_back = true;
    }

    /// Hands chunks over. An error, perhaps an earlier chunk's, means that the rest need not follow.
    pub(super) fn send(&mut self, chunks: Vec<Chunk>) -> Result<()> {
        self.dispatch(chunks, self.receipts.as_ref().map(|(receipt, _)| receipt.clone()))
    }

    /// The same, and returns once the driver has the chunks, so that they run while it is stalled.
    pub(super) fn send_to_driver(&mut self, chunks: Vec<Chunk>) -> Result<()> {
        let (receipt, all_returned) = mpsc::channel();
        self.dispatch(chunks, Some(receipt))?;
        let Err(mpsc::RecvError) = all_returned.recv();
        self.ticket.status()
    }

    fn dispatch(&mut self, chunks: Vec<Chunk>, receipt: Option<Receipt>) -> Result<()> {
        let (is_small, returns_early) = (self.is_small, self.returns_early());
        let Self { engine, tally, .. } = self;
        for chunk in &chunks {
            let path =
                if chunk.is_staged() { &mut tally.staged_bytes } else { &mut tally.direct_bytes };
            *path += chunk.len() as u64;
        }
        if let Some(lane) = &mut self.lane {
            return engine.link.send_inline(lane, tally.direction, chunks);
        }
        tally.handed_off = true;
        let series = engine.call_options.series.as_ref();
        engine.link.sender(tally.direction).send(
            chunks,
            &self.ticket,
            series.map_or(self.ticket.transfer_id(), |series| Arc::as_ptr(series).addr()) as u64,
            receipt.as_ref(),
            |chunk| is_small || (returns_early && !chunk.is_staged()),
        );
        self.ticket.status()
    }
}
