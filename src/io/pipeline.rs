//! A dataset's batches, which a thread of their own reads and uploads ahead of their user.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use arrow_schema::SchemaRef;
use parking_lot::Mutex;

use super::Dataset;
use super::chunk::RowChunk;
use super::dataset::RowChunks;
use super::decoding::DecodeThreads;
use super::groups::{BatchSize, Groups};
use super::pages::{DeviceDecoding, PageDecoder};
use super::upload::{LandedRows, RowUpload};
use crate::column::DeviceBatch;
use crate::completion::{CallOptions, Cancellation, Role};
use crate::compute::Compute;
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::system::interrupt::{self, InterruptOnDrop};
use crate::system::spawn_thread;
use crate::transfer::{Amount, Engine, Pending, PendingGroups, Prefetch};
use crate::tuning::{INTERRUPT_POLL_INTERVAL, LOADED_BYTES_ON_THE_LINK, LOADS_ON_THE_LINK};

/// The reader pushes each batch into the window and starts it, and the user pops it.
type SharedWindow = Arc<Mutex<Prefetch<RowUpload>>>;

/// How large a load's batches are, and how far it runs ahead.
pub(super) struct Pacing {
    pub(super) batch: BatchSize,
    /// The number of batches that are started before they are asked for.
    pub(super) prefetch: usize,
    /// The bytes that the host decodes ahead.
    pub(super) decoded_ahead: usize,
}

/// Who reads the source.
enum BatchReader {
    Thread(ReadThread),
    /// The thread that asks for a batch reads it then. This is for a source that runs its user's code.
    Caller(Groups<RowChunks>),
}

struct ReadThread {
    /// The window's started batches, which can be taken while the thread holds the window's lock.
    started: Arc<PendingGroups<Result<LandedRows>>>,
    /// The thread signals here after each change to the window.
    pushed: mpsc::Receiver<()>,
    /// The user signals here after each batch that it takes.
    popped: mpsc::SyncSender<()>,
    interrupt: InterruptOnDrop,
    thread: JoinHandle<()>,
}

/// The jobs that decode pages ahead. The channel closes once the last has let go of its memory.
struct DecodingJobs {
    cancellation: Arc<Cancellation>,
    running: mpsc::Receiver<Infallible>,
}

/// It ends after its first error. Dropping it blocks until the read that is under way returns.
pub(super) struct LoadPipeline {
    /// This is gone once the batches have ended or failed.
    reading: Option<(SharedWindow, BatchReader)>,
    jobs: Option<DecodingJobs>,
    /// The dataset's schema, without the columns that the device decodes into their final place.
    schema: SchemaRef,
    engine: Engine,
}

impl LoadPipeline {
    pub(super) fn start(
        compute: &Compute,
        dataset: Dataset,
        pacing: Pacing,
        decoding: Option<DeviceDecoding>,
    ) -> Result<Self> {
        let mut engine = compute.engine.clone();
        let source_schema = dataset.schema.clone();
        let mut schema = source_schema.clone();
        let is_read_by_caller = dataset.is_read_by_caller;
        let is_encoded = decoding.iter().flat_map(|it| &it.forms).map(Option::is_some).collect();
        let (mut jobs, mut pages) = (None, None);
        if let Some(decoding) = decoding {
            let unplaced =
                (0..decoding.places.len()).filter(|&index| decoding.places[index].is_none());
            schema = Arc::new(schema.project(&unplaced.collect::<Vec<_>>())?);
            // Where memory is short, the host's decoder takes over and does the waiting.
            engine.call_options = engine.call_options.without_waiting(Role::User);
            let cancellation = Cancellation::under(engine.call_options.cancellation.as_deref());
            let options = CallOptions {
                cancellation: Some(cancellation.clone()),
                ..engine.call_options.clone()
            };
            let (alive, running) = mpsc::channel();
            let compute = compute.with_call_options(options);
            pages =
                Some(PageDecoder::new(&compute, source_schema.clone(), decoding, &pacing, alive));
            jobs = Some(DecodingJobs { cancellation, running });
        }

        let chunks = dataset.into_chunks(
            DecodeThreads::of_device(&engine),
            pacing.decoded_ahead,
            is_encoded,
        );
        let groups = Groups::new(chunks, pacing.batch);
        let limit = Amount { units: pacing.prefetch, bytes: usize::MAX };
        let mut window =
            Prefetch::new(&engine, Box::new(RowUpload::new(source_schema, pages)), limit);
        window.keeps_sources = is_read_by_caller;
        let window = Arc::new(Mutex::new(window));
        let reader = if is_read_by_caller {
            BatchReader::Caller(groups)
        } else {
            BatchReader::Thread(ReadThread::start(window.clone(), groups)?)
        };
        Ok(Self { reading: Some((window, reader)), jobs, schema, engine })
    }

    pub(super) fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Blocks until the next batch is on the device.
    pub(super) fn next(&mut self) -> Result<Option<DeviceBatch>> {
        if self.reading.is_none() {
            return Ok(None);
        }
        self.next_batch().inspect_err(|_| drop(self.stop()))
    }

    fn next_batch(&mut self) -> Result<Option<DeviceBatch>> {
        self.engine.check_process()?;
        self.engine.call_options.check()?;
        let Some(pending) = self.next_upload()? else {
            self.stop()?;
            return Ok(None);
        };
        let LandedRows { rows, mut columns, decoding } =
            self.engine.wait(pending)?.swap_remove(0)?;
        if let Some(decoding) = decoding {
            decoding.wait(&mut columns)?;
        }
        // SAFETY: each column has all the rows, and its field's type. Only the placed ones are missing.
        Ok(Some(unsafe {
            DeviceBatch::new(self.schema.clone(), columns.into_iter().flatten().collect(), rows)
        }))
    }

    /// Blocks until the next batch is started, or the reader has ended.
    fn next_upload(&mut self) -> Result<Option<Pending<Vec<Result<LandedRows>>>>> {
        let Some((window, reader)) = &mut self.reading else { return Ok(None) };
        loop {
            if let BatchReader::Thread(thread) = reader
                && let Some(pending) = thread.started.pop()
            {
                let _ = thread.popped.try_send(());
                return Ok(Some(pending));
            }
            // The thread holds the lock while it starts a batch, which can wait for a kernel.
            let Some(mut locked) = window.try_lock_for(INTERRUPT_POLL_INTERVAL) else {
                self.engine.call_options.check()?;
                continue;
            };
            locked.start_needed();
            match reader {
                _ if locked.pending.is_empty() => {}
                BatchReader::Thread(_) => continue,
                BatchReader::Caller(_) => return Ok(locked.pending.pop()),
            }
            if locked.is_closed() {
                return locked.take_failure().map_or(Ok(None), Err);
            }
            drop(locked);
            match reader {
                BatchReader::Thread(thread) => {
                    if interrupt::receive(&thread.pushed)?.is_none() {
                        return Ok(None);
                    }
                }
                BatchReader::Caller(groups) => {
                    let group = groups.next();
                    self.engine.begin_call()?;
                    push(&mut window.lock(), group);
                }
            }
        }
    }

    pub(super) fn stop(&mut self) -> Result<()> {
        let (reading, jobs) = (self.reading.take(), self.jobs.take());
        if self.engine.check_process().is_err() {
            std::mem::forget((reading, jobs));
            return Ok(());
        }
        if let Some(jobs) = &jobs {
            jobs.cancellation.set();
        }
        let stopped = reading.map_or(Ok(()), |(window, reader)| match reader {
            BatchReader::Thread(thread) => thread.stop(&window),
            BatchReader::Caller(_) => Ok(()),
        });
        // The host's decoder may be next, and needs the jobs' memory.
        if let Some(jobs) = jobs {
            let _ = interrupt::receive(&jobs.running);
        }
        stopped
    }
}

/// Adds the source's next batch to the window, or its end.
fn push(window: &mut Prefetch<RowUpload>, group: Option<Result<Vec<RowChunk>>>) {
    match group.transpose() {
        Ok(Some(chunks)) => window.push_unit(chunks),
        end => window.close(end.err()),
    }
}

impl ReadThread {
    fn start(window: SharedWindow, groups: Groups<RowChunks>) -> Result<Self> {
        let started = window.lock().pending.clone();
        let (signal_push, pushed) = mpsc::sync_channel(1);
        let (popped, await_pop) = mpsc::sync_channel(1);
        let interrupt = InterruptOnDrop::default();
        let token = interrupt.token();
        let thread = spawn_thread("pinframe-read", move || {
            token.run(|| read_ahead(&window, groups, &signal_push, &await_pop));
        })?;
        Ok(Self { started, pushed, popped, interrupt, thread })
    }

    /// Cancels what is read ahead, and waits for the thread. A source that panicked must not pass for one
    /// that ended.
    fn stop(self, window: &SharedWindow) -> Result<()> {
        drop((self.popped, self.interrupt));
        // A source can drop its own batches, and a thread cannot wait for itself.
        if self.thread.thread().id() == thread::current().id() {
            return Ok(());
        }
        window.lock().fail(Error::Cancelled);
        self.thread.join().map_err(|_| Error::Internal { reason: "a source of batches panicked" })
    }
}

/// Reads batches and starts them, until the source ends or the user has gone.
fn read_ahead(
    window: &SharedWindow,
    mut groups: Groups<RowChunks>,
    pushed: &mpsc::SyncSender<()>,
    popped: &mpsc::Receiver<()>,
) {
    // A batch that could not start early waits for its user, and reading waits with it.
    let has_room = |window: &Prefetch<_>| window.wants_more() && window.waiting().units == 0;
    let engine = window.lock().engine.clone();
    let is_link_full =
        || engine.traffic(Direction::Upload).queued_bytes >= LOADED_BYTES_ON_THE_LINK;
    let (landed, landings) = mpsc::channel();
    let mut on_the_link = 0;
    loop {
        let group = groups.next();
        on_the_link -= landings.try_iter().count();
        while matches!(group, Some(Ok(_))) && on_the_link >= LOADS_ON_THE_LINK && is_link_full() {
            let _ = landings.recv();
            on_the_link -= 1;
        }
        let mut locked = window.lock();
        if locked.is_closed() {
            return;
        }
        push(&mut locked, group);
        if let Some(started) = locked.start_early() {
            let landed = landed.clone();
            started.when_done(move || _ = landed.send(()));
            on_the_link += 1;
        }
        let has_ended = locked.is_closed();
        drop(locked);
        let _ = pushed.try_send(());
        if has_ended {
            return;
        }
        while !has_room(&window.lock()) {
            if popped.recv().is_err() {
                return;
            }
        }
    }
}

impl Drop for LoadPipeline {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}
