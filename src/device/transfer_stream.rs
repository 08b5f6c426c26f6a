//! The async streams. They use the read-ahead window of the blocking streams, but work on it in the background.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::{fmt, mem};

use arrow_array::RecordBatch;
use futures_core::{FusedStream, Stream};
use parking_lot::Mutex;

use super::Device;
use crate::column::DeviceBatch;
use crate::completion::Transfer;
use crate::error::{Error, Result};
use crate::transfer::{Amount, BatchTransfer, BatchUpload, Prefetch, StreamItem, Yields};
use crate::tuning::Tuning;

impl Device {
    /// Uploads the batches of a `futures::Stream` in order, as [`Device::upload_stream`] does those of an
    /// iterator. It allocates like that, and no poll blocks.
    pub fn upload_stream_async<S>(&self, batches: S) -> TransferStream<S, RecordBatch, DeviceBatch>
    where
        S: Stream<Item: StreamItem<RecordBatch>>,
    {
        TransferStream::new(self, batches, Box::new(BatchUpload::default()))
    }

    /// Downloads the batches of a `futures::Stream` in order, as [`Device::download_stream`] does those of
    /// an iterator. It allocates like that, and no poll blocks.
    pub fn download_stream_async<S>(
        &self,
        batches: S,
    ) -> TransferStream<S, DeviceBatch, RecordBatch>
    where
        S: Stream<Item: StreamItem<DeviceBatch>>,
    {
        TransferStream::new(self, batches, Box::new(self.batch_download()))
    }
}

/// A `futures::Stream` of the batches of a source, moved to the device or back. No poll blocks.
///
/// A few batches travel ahead where there is memory to spare, and small ones travel together. An error, the
/// source's included, comes after every batch before it and ends the stream. Dropping the stream cancels
/// what it has read ahead, and drops a handle to the [`Device`].
#[must_use = "a stream moves nothing until it is polled"]
pub struct TransferStream<S, From, To> {
    /// This is dropped once it has ended, or the stream has failed.
    source: Option<Pin<Box<S>>>,
    /// What is read and not yet in the window. The source's end is its last item.
    inbox: Vec<Result<Option<From>>>,
    /// Nothing contends for this mutex. It only makes the stream `Sync`.
    worker: Mutex<WorkerState<From, To>>,
    /// The number of batches in the window, as far as this thread knows.
    in_window: usize,
    /// The batches that have landed, and after them any error.
    outbox: VecDeque<Result<To>>,
    in_flight: usize,
    merge_up_to: usize,
    /// This is [`StreamWorker::spawn`], as a pointer so that the type's users need not state its bounds.
    spawn: Spawn<From, To>,
    device: Device,
}

type Spawn<From, To> = fn(StreamWorker<From, To>, &Device) -> Transfer<StreamWorker<From, To>>;

enum WorkerState<From, To> {
    Idle(Box<StreamWorker<From, To>>),
    Running(Transfer<StreamWorker<From, To>>),
    Ended,
}

/// The window, which goes to a background thread for each step that may block or call the driver.
struct StreamWorker<From, To> {
    prefetch: Prefetch<dyn BatchTransfer<In = From, Out = To> + Send>,
    inbox: Vec<Result<Option<From>>>,
    landed: Vec<To>,
    /// Whether the user has no batch left to take, and so waits for the next.
    is_awaited: bool,
    /// Whether the last step has left it to the next to start transfers.
    has_postponed_starts: bool,
}

impl<From: Send + 'static, To: Send + 'static> StreamWorker<From, To> {
    fn spawn(mut self, device: &Device) -> Transfer<Self> {
        device.spawn(move |device| {
            // Dropping this step must end its waits.
            self.prefetch.engine = device.engine.clone();
            self.step();
            Ok(self)
        })
    }

    /// Takes in what was read, takes out what has landed, and starts what it can. It waits for no transfer.
    fn step(&mut self) {
        let prefetch = &mut self.prefetch;
        for item in self.inbox.drain(..) {
            match item {
                Ok(Some(batch)) => prefetch.push(batch),
                end => prefetch.close(end.err()),
            }
        }
        while prefetch.pending.has_oldest_landed()
            && let Some(group) = prefetch.pending.pop()
        {
            match prefetch.engine.wait(group) {
                Ok(batches) => self.landed.extend(batches),
                Err(error) => prefetch.fail(error),
            }
        }
        // A start can take long, as when it pins, so a user who waits gets the landed batches first.
        self.has_postponed_starts = self.is_awaited && !self.landed.is_empty();
        if self.has_postponed_starts {
            return;
        }
        if self.is_awaited {
            prefetch.start_needed();
        }
        while prefetch.start_early().is_some() {}
    }
}

impl<From, To> StreamWorker<From, To> {
    /// Returns whether a step has work even without new batches. If not, a landing will wake the task.
    fn poll_is_due(&self, context: &mut Context<'_>) -> bool {
        let pending = &self.prefetch.pending;
        let is_needed = self.is_awaited && pending.is_empty();
        let can_start =
            self.prefetch.waiting().units > 0 && (is_needed || self.has_postponed_starts);
        if can_start || pending.has_oldest_landed() {
            return true;
        }
        if let Some(oldest) = pending.watch_oldest() {
            // A waker runs a runtime's code, which may block, panic or drop the device. So the sender's
            // thread hands the wake on.
            let (pool, waker) =
                (self.prefetch.engine.blocking_pool.clone(), context.waker().clone());
            oldest.when_done(move || pool.end(Box::new(|_| waker.wake())));
        }
        false
    }
}

/// Returns the number of groups in a window of `in_flight` batches. In a narrow window a group takes up to
/// half, or its batches would all travel alone. A wide one has groups as large as a blocking stream's.
fn async_groups(in_flight: usize, tuning: &Tuning) -> usize {
    let largest = tuning.prefetch_batches / tuning.prefetch_groups;
    in_flight.div_ceil((in_flight / 2).clamp(1, largest)).min(tuning.prefetch_groups)
}

impl<From, To> Drop for StreamWorker<From, To> {
    fn drop(&mut self) {
        if self.prefetch.engine.check_process().is_ok() {
            self.prefetch.cancel();
        }
    }
}

impl<S, From, To> TransferStream<S, From, To> {
    fn new(
        device: &Device,
        source: S,
        transfer: Box<dyn BatchTransfer<In = From, Out = To> + Send>,
    ) -> Self
    where
        From: Send + 'static,
        To: Send + 'static,
    {
        let in_flight = device.engine.tuning.async_prefetch_batches;
        let limit = Amount { units: in_flight, bytes: usize::MAX };
        let mut prefetch = Prefetch::new(&device.engine, transfer, limit);
        prefetch.keeps_sources = false;
        // No batch is handed out during a step, so a step must not wait for the sake of a later batch.
        prefetch.waits_for_kernels_early = false;
        let worker = StreamWorker {
            prefetch,
            inbox: Vec::new(),
            landed: Vec::new(),
            is_awaited: false,
            has_postponed_starts: false,
        };
        Self {
            source: Some(Box::pin(source)),
            inbox: Vec::new(),
            worker: Mutex::new(WorkerState::Idle(Box::new(worker))),
            in_window: 0,
            outbox: VecDeque::new(),
            in_flight,
            merge_up_to: 0,
            spawn: StreamWorker::spawn,
            device: device.clone(),
        }
    }

    /// Sets the most batches that are read and not yet handed out, a merged one counting once. The default
    /// is 8, and the least 1. Small batches gain from more, since they then travel in larger groups.
    pub fn in_flight(self, batches: usize) -> Self {
        Self { in_flight: batches.max(1), ..self }
    }

    /// Collects the results of a step that has ended, and starts another if there is work for it. Returns
    /// whether it did either.
    fn poll_worker(&mut self, context: &mut Context<'_>) -> bool {
        let state = self.worker.get_mut();
        match mem::replace(state, WorkerState::Ended) {
            WorkerState::Running(mut step) => match Pin::new(&mut step).poll(context) {
                Poll::Pending => *state = WorkerState::Running(step),
                Poll::Ready(outcome) => {
                    self.end_step(outcome);
                    return true;
                }
            },
            WorkerState::Idle(mut worker) => {
                worker.is_awaited = self.outbox.is_empty();
                if self.inbox.is_empty() && !worker.poll_is_due(context) {
                    *state = WorkerState::Idle(worker);
                    return false;
                }
                self.in_window += self.inbox.len();
                mem::swap(&mut worker.inbox, &mut self.inbox);
                worker.prefetch.limit.units = self.in_flight;
                worker.prefetch.groups = async_groups(self.in_flight, &self.device.engine.tuning);
                worker.prefetch.merge_up_to = self.merge_up_to;
                *state = WorkerState::Running((self.spawn)(*worker, &self.device));
                return true;
            }
            WorkerState::Ended => {}
        }
        false
    }

    fn end_step(&mut self, outcome: Result<StreamWorker<From, To>>) {
        let mut worker = match outcome {
            Ok(worker) => worker,
            Err(error) => return self.end(Some(error)),
        };
        self.outbox.extend(worker.landed.drain(..).map(Ok));
        self.in_window = worker.prefetch.amount().units;
        if worker.prefetch.is_exhausted() {
            self.end(worker.prefetch.take_failure());
        } else {
            *self.worker.get_mut() = WorkerState::Idle(Box::new(worker));
        }
    }

    fn end(&mut self, failure: Option<Error>) {
        self.source = None;
        self.inbox.clear();
        *self.worker.get_mut() = WorkerState::Ended;
        self.outbox.extend(failure.map(Err));
    }

    fn has_ended(&self) -> bool {
        matches!(*self.worker.lock(), WorkerState::Ended)
    }
}

impl<S> TransferStream<S, RecordBatch, DeviceBatch> {
    /// Merges neighbouring batches as [`UploadStream::merge_up_to`](crate::UploadStream::merge_up_to) does.
    /// A batch then waits for the source until it is full, or the source ends.
    pub fn merge_up_to(self, bytes: usize) -> Self {
        Self { merge_up_to: bytes, ..self }
    }
}

impl<S: Stream<Item: StreamItem<From>>, From, To> TransferStream<S, From, To> {
    fn poll_source(&mut self, context: &mut Context<'_>) {
        while self.inbox.len() + self.in_window + self.outbox.len() < self.in_flight
            && let Some(source) = &mut self.source
            && let Poll::Ready(item) = source.as_mut().poll_next(context)
        {
            let item = item.map(Yields::into_batch).transpose();
            if !matches!(item, Ok(Some(_))) {
                self.source = None;
            }
            self.inbox.push(item);
        }
    }
}

// Only the source is ever pinned, and it is boxed.
impl<S, From, To> Unpin for TransferStream<S, From, To> {}

impl<S: Stream<Item: StreamItem<From>>, From, To> Stream for TransferStream<S, From, To> {
    type Item = Result<To>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<To>>> {
        let this = self.get_mut();
        if let Err(forked) = this.device.engine.check_process()
            && !this.has_ended()
        {
            this.end(Some(forked));
        }
        loop {
            this.poll_source(context);
            if !this.poll_worker(context) {
                break;
            }
        }
        match this.outbox.pop_front() {
            Some(item) => Poll::Ready(Some(item)),
            None if this.has_ended() => Poll::Ready(None),
            None => Poll::Pending,
        }
    }
}

impl<S: Stream<Item: StreamItem<From>>, From, To> FusedStream for TransferStream<S, From, To> {
    fn is_terminated(&self) -> bool {
        self.has_ended() && self.outbox.is_empty()
    }
}

impl<S, From, To> fmt::Debug for TransferStream<S, From, To> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let read_ahead = self.inbox.len() + self.in_window + self.outbox.len();
        f.debug_struct("TransferStream").field("read_ahead", &read_ahead).finish_non_exhaustive()
    }
}
