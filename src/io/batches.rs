//! A dataset's batches, which a thread of their own reads and uploads ahead of their user.

use std::fmt;
use std::iter::{FusedIterator, zip};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use arrow_schema::{DataType, SchemaRef};
use parking_lot::Mutex;

use super::chunk::RowChunk;
use super::dataset::RowChunks;
use super::groups::Groups;
use super::upload::RowUpload;
use super::{Dataset, LoadOptions};
use crate::column::{DeviceBatch, Layout};
use crate::compute::Compute;
use crate::error::{Error, Result};
use crate::system::interrupt::{self, InterruptOnDrop};
use crate::system::spawn_thread;
use crate::transfer::{Amount, Pending, PendingGroups, Prefetch};
use crate::tuning::{
    BATCHES_BESIDE_PREFETCH, DECODE_WINDOW, INTERRUPT_POLL_INTERVAL, LARGEST_LOADED_BATCH,
    LOADS_ON_THE_LINK, SMALLEST_LOADED_BATCH,
};

/// The reader pushes each batch into the window and starts it, and the user pops it.
type SharedWindow = Arc<Mutex<Prefetch<RowUpload>>>;

/// Who reads the source.
enum BatchReader {
    Thread(ReadThread),
    /// The thread that asks for a batch reads it then. This is for a source that runs its user's code.
    Caller(Groups<RowChunks>),
}

struct ReadThread {
    /// The window's started batches, which can be taken while the thread holds the window's lock.
    started: Arc<PendingGroups<DeviceBatch>>,
    /// The thread signals here after each change to the window.
    pushed: mpsc::Receiver<()>,
    /// The user signals here after each batch that it takes.
    popped: mpsc::SyncSender<()>,
    interrupt: InterruptOnDrop,
    thread: JoinHandle<()>,
}

/// A dataset's batches on the device; see [`Device::load_batches`](crate::Device::load_batches). Its
/// `next` blocks until a batch has landed, and it ends after its first error. Dropping it blocks until
/// the read that is under way returns.
#[must_use = "dropping it stops the load"]
pub struct LoadBatches {
    /// This is gone once the batches have ended or failed.
    reading: Option<(SharedWindow, BatchReader)>,
    schema: SchemaRef,
    options: LoadOptions,
    /// The number of rows that are handed out.
    rows: usize,
    compute: Compute,
}

impl LoadBatches {
    pub(crate) fn of_batches(
        compute: &Compute,
        dataset: Dataset,
        options: &LoadOptions,
    ) -> Result<Self> {
        // A caller's reader may wait for an answer to one batch before it gives the next.
        let joins = !dataset.is_read_by_caller || options.batch_bytes.is_some();
        Self::start(compute, dataset, options, DECODE_WINDOW, true, joins)
    }

    /// Unless `cuts_stored`, only what is decoded counts towards a batch's size. Unless `joins`, a
    /// batch has rows of only one of the source's.
    pub(super) fn start(
        compute: &Compute,
        dataset: Dataset,
        options: &LoadOptions,
        decoded_ahead: usize,
        cuts_stored: bool,
        joins: bool,
    ) -> Result<Self> {
        let (engine, source_schema) = (&compute.engine, dataset.schema.clone());
        engine.health().check()?;
        let schema = options.schema_after_casts(&source_schema)?;
        let share = engine.device_room() / (options.prefetch + BATCHES_BESIDE_PREFETCH);
        let fields = zip(source_schema.fields(), schema.fields());
        let share =
            share / fields.map(|(a, b)| widening(a.data_type(), b.data_type())).fold(1, usize::max);
        let batch_bytes =
            options.batch_bytes.unwrap_or(share.clamp(SMALLEST_LOADED_BATCH, LARGEST_LOADED_BATCH));
        let is_read_by_caller = dataset.is_read_by_caller;
        let chunks = dataset.into_chunks(engine.threads, decoded_ahead);
        let groups = Groups::new(chunks, batch_bytes, cuts_stored).joining(joins);
        let limit = Amount { units: options.prefetch, bytes: usize::MAX };
        let mut window = Prefetch::new(engine, Box::new(RowUpload::new(source_schema)), limit);
        window.keeps_sources = is_read_by_caller;
        let window = Arc::new(Mutex::new(window));
        let reader = if is_read_by_caller {
            BatchReader::Caller(groups)
        } else {
            BatchReader::Thread(ReadThread::start(window.clone(), groups)?)
        };
        Ok(Self {
            reading: Some((window, reader)),
            schema,
            options: options.clone(),
            rows: 0,
            compute: compute.clone(),
        })
    }

    /// Returns the schema of every batch, after its casts.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn next_batch(&mut self) -> Result<Option<DeviceBatch>> {
        self.compute.engine.check_process()?;
        self.compute.engine.call_options.check()?;
        let Some(pending) = self.next_upload()? else {
            self.stop()?;
            return Ok(None);
        };
        let batch = self.compute.engine.wait(pending)?.swap_remove(0);
        let first_row = self.rows;
        self.rows += batch.num_rows();
        self.options.cast_batch(&self.compute, batch, &self.schema, first_row).map(Some)
    }

    /// Blocks until the next batch is started, or the reader has ended.
    fn next_upload(&mut self) -> Result<Option<Pending<Vec<DeviceBatch>>>> {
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
                self.compute.engine.call_options.check()?;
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
                    self.compute.engine.begin_call()?;
                    push(&mut window.lock(), group);
                }
            }
        }
    }

    fn stop(&mut self) -> Result<()> {
        let reading = self.reading.take();
        if self.compute.engine.check_process().is_err() {
            std::mem::forget(reading);
            return Ok(());
        }
        match reading {
            Some((window, BatchReader::Thread(thread))) => thread.stop(&window),
            _ => Ok(()),
        }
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
    let (landed, landings) = mpsc::channel();
    let mut on_the_link = 0;
    loop {
        let group = groups.next();
        if matches!(group, Some(Ok(_))) && on_the_link == LOADS_ON_THE_LINK {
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

/// Returns the largest factor by which a cast from `before` to `after` widens any number.
fn widening(before: &DataType, after: &DataType) -> usize {
    let children = |data_type| Layout::of(data_type).map(|it| it.children()).unwrap_or_default();
    match before.primitive_width().zip(after.primitive_width()) {
        Some((before, after)) => after.div_ceil(before),
        None => {
            zip(children(before), children(after)).map(|(a, b)| widening(a, b)).fold(1, usize::max)
        }
    }
}

impl Iterator for LoadBatches {
    type Item = Result<DeviceBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.reading.as_ref()?;
        self.next_batch().inspect_err(|_| drop(self.stop())).transpose()
    }
}

impl FusedIterator for LoadBatches {}

impl Drop for LoadBatches {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

impl fmt::Debug for LoadBatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadBatches").field("schema", &self.schema).finish_non_exhaustive()
    }
}
