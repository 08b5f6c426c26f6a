//! Asynchronous streams of batches.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use arrow_array::RecordBatch;
use futures_core::{FusedStream, Stream};

use super::Device;
use crate::column::DeviceBatch;
use crate::completion::{Role, Transfer};
use crate::error::{Error, Result};
use crate::transfer::{StreamItem, Yields};

impl Device {
    /// Uploads the batches of a `futures::Stream` in order, each as by [`Device::upload_async`].
    pub fn upload_stream_async<S>(&self, batches: S) -> TransferStream<S, RecordBatch, DeviceBatch>
    where
        S: Stream<Item: StreamItem<RecordBatch>>,
    {
        TransferStream::new(self, batches, Self::upload_async)
    }

    /// Downloads the batches of a `futures::Stream` in order, each as by [`Device::download_async`].
    pub fn download_stream_async<S>(
        &self,
        batches: S,
    ) -> TransferStream<S, DeviceBatch, RecordBatch>
    where
        S: Stream<Item: StreamItem<DeviceBatch>>,
    {
        TransferStream::new(self, batches, Self::download_async)
    }
}

/// A `futures::Stream` of the batches of a source, moved to the device or back. No poll blocks.
///
/// A few batches travel ahead, where there is memory to spare. An error, the source's included, comes
/// after every batch before it and ends the stream. Dropping it cancels what it has read ahead, and
/// drops a handle to the [`Device`].
#[must_use = "a stream moves nothing until it is polled"]
pub struct TransferStream<S, From, To> {
    device: Device,
    start: fn(&Device, &From) -> Transfer<To>,
    /// Gone once it has ended or failed.
    source: Option<Pin<Box<S>>>,
    failure: Option<Error>,
    /// Each batch is kept until it is handed out, in case it has to start again.
    queue: VecDeque<(From, Option<Transfer<To>>)>,
    in_flight: usize,
    /// How many of them may travel. Running short halves it, and it grows back slowly.
    window: f64,
    pace: Pace,
}

/// Batches that travel ahead never wait for memory, since a later one might hold what an earlier one
/// needs. Where one runs short, the others make way, and it goes alone on the caller's terms.
#[derive(Clone, Copy, PartialEq)]
enum Pace {
    Ahead,
    MakingWay,
    Alone,
}

impl<S, From, To> TransferStream<S, From, To> {
    fn new(device: &Device, source: S, start: fn(&Device, &From) -> Transfer<To>) -> Self {
        let (device, source) = (device.clone(), Some(Box::pin(source)));
        Self {
            device,
            start,
            source,
            failure: None,
            queue: VecDeque::new(),
            in_flight: 8,
            window: f64::INFINITY,
            pace: Pace::Ahead,
        }
    }

    /// The most batches that are read and not yet handed out. The default is 8, and the least 1.
    pub fn in_flight(self, batches: usize) -> Self {
        Self { in_flight: batches.max(1), ..self }
    }
}

impl<S: Stream<Item: StreamItem<From>>, From, To> TransferStream<S, From, To> {
    fn read_ahead(&mut self, context: &mut Context<'_>) {
        while self.queue.len() < self.in_flight
            && let Some(source) = &mut self.source
            && let Poll::Ready(item) = source.as_mut().poll_next(context)
        {
            match item.map(Yields::into_batch).transpose() {
                Ok(Some(batch)) => self.queue.push_back((batch, None)),
                end => (self.source, self.failure) = (None, end.err()),
            }
        }
        let impatient = self
            .device
            .with_call_options(self.device.engine.call_options.impatient(Role::ReadAhead));
        for (batch, transfer) in self.queue.iter_mut().take(self.window as usize) {
            transfer.get_or_insert_with(|| (self.start)(&impatient, batch));
        }
    }

    /// Waits for the other transfers to end: cancelled, they would release their memory only later.
    fn make_way(&mut self, context: &mut Context<'_>) -> Poll<()> {
        for (_, transfer) in &mut self.queue {
            if let Some(running) = transfer {
                let _ = ready!(Pin::new(running).poll(context));
                *transfer = None;
            }
        }
        if let Some((batch, transfer)) = self.queue.front_mut() {
            *transfer = Some((self.start)(&self.device, batch));
        }
        self.pace = Pace::Alone;
        Poll::Ready(())
    }
}

// Only the source is ever pinned, and it is boxed.
impl<S, From, To> Unpin for TransferStream<S, From, To> {}

impl<S: Stream<Item: StreamItem<From>>, From, To> Stream for TransferStream<S, From, To> {
    type Item = Result<To>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<To>>> {
        let this = self.get_mut();
        loop {
            match this.pace {
                Pace::Ahead => this.read_ahead(context),
                Pace::MakingWay => ready!(this.make_way(context)),
                Pace::Alone => {}
            }
            let Some((_, Some(first))) = this.queue.front_mut() else {
                return if this.source.is_some() {
                    Poll::Pending
                } else {
                    Poll::Ready(this.failure.take().map(Err))
                };
            };
            match ready!(Pin::new(first).poll(context)) {
                Err(Error::OutOfMemory { can_fit: true, .. }) if this.pace == Pace::Ahead => {
                    (this.queue[0].1, this.pace) = (None, Pace::MakingWay);
                    this.window = (this.window.min(this.queue.len() as f64) / 2.0).max(1.0);
                }
                outcome => {
                    this.queue.pop_front();
                    (this.pace, this.window) = (Pace::Ahead, this.window + 0.25 / this.window);
                    if outcome.is_err() {
                        (this.source, this.failure) = (None, None);
                        this.queue.clear();
                    }
                    return Poll::Ready(Some(outcome));
                }
            }
        }
    }
}

impl<S: Stream<Item: StreamItem<From>>, From, To> FusedStream for TransferStream<S, From, To> {
    fn is_terminated(&self) -> bool {
        self.source.is_none() && self.failure.is_none() && self.queue.is_empty()
    }
}

impl<S, From, To> fmt::Debug for TransferStream<S, From, To> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferStream")
            .field("read_ahead", &self.queue.len())
            .finish_non_exhaustive()
    }
}
