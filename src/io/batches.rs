//! A dataset's batches, which a thread of their own reads and uploads ahead of their user.

use std::collections::VecDeque;
use std::fmt;
use std::iter::{FusedIterator, zip};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use arrow_schema::{DataType, SchemaRef};

use super::chunk::RowChunk;
use super::dataset::RowChunks;
use super::groups::Groups;
use super::{Dataset, LoadOptions, upload};
use crate::column::{DeviceBatch, Layout};
use crate::completion::{CallOptions, Role};
use crate::compute::Compute;
use crate::driver::Direction;
use crate::error::{Error, Result};
use crate::system::interrupt::{self, InterruptOnDrop};
use crate::system::{MIB, spawn_thread};
use crate::transfer::{Dictionaries, Engine, Pending};
use crate::tuning::DECODE_WINDOW;

const LARGEST_BATCH: usize = 64 * MIB;

/// Beside those that are read ahead, the user holds one or two, and needs room for results.
const BATCHES_BESIDE_PREFETCH: usize = 6;

/// One keeps the link busy while the next is started.
const MOST_ON_THE_LINK: usize = 2;

enum Ahead {
    Started(Pending<DeviceBatch>),
    /// It could not start early. Its user tries again once the batches before it are handed out, and
    /// reading waits until the second field is dropped.
    Deferred(Vec<RowChunk>, mpsc::Sender<()>),
    Failed(Error),
}

/// Who reads the source.
enum Reader {
    Thread(ReadThread),
    /// The thread that asks for a batch reads it then. This is for a source that runs its user's code.
    Caller(Groups<RowChunks>),
}

struct ReadThread {
    ahead: mpsc::Receiver<Ahead>,
    interrupt: InterruptOnDrop,
    thread: JoinHandle<()>,
}

/// A dataset's batches on the device; see [`Device::load_batches`](crate::Device::load_batches). Its
/// `next` blocks until a batch has landed, and it ends after its first error. Dropping it blocks until
/// the read that is under way returns.
#[must_use = "dropping it stops the load"]
pub struct LoadBatches {
    /// This is gone once the batches have ended or failed.
    reader: Option<Reader>,
    deferred: VecDeque<Vec<RowChunk>>,
    resume: Option<mpsc::Sender<()>>,
    source_schema: SchemaRef,
    schema: SchemaRef,
    options: LoadOptions,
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
        window: usize,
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
        let batch_bytes = options.batch_bytes.unwrap_or(share.clamp(1 << 16, LARGEST_BATCH));
        let is_read_by_caller = dataset.is_read_by_caller;
        let chunks = dataset.into_chunks(engine.threads, window);
        let groups = Groups::new(chunks, batch_bytes, cuts_stored).joining(joins);
        let reader = match is_read_by_caller {
            true => Reader::Caller(groups),
            false => {
                Reader::Thread(ReadThread::start(engine, &source_schema, groups, options.prefetch)?)
            }
        };
        Ok(Self {
            reader: Some(reader),
            deferred: VecDeque::new(),
            resume: None,
            source_schema,
            schema,
            options: options.clone(),
            rows: 0,
            compute: compute.clone(),
        })
    }

    /// The schema of every batch, after its casts.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn next_batch(&mut self) -> Result<Option<DeviceBatch>> {
        let engine = &self.compute.engine;
        engine.check_process().and(engine.call_options.check())?;
        let pending = loop {
            if let Some(group) = self.deferred.pop_front() {
                let start = || upload::start(engine, &self.source_schema, &group, None);
                match engine.start(Direction::Upload, start) {
                    Err(Error::CannotMerge { .. }) if group.len() > 1 => {
                        let halves = group.chunks(group.len().div_ceil(2)).rev();
                        halves.for_each(|half| self.deferred.push_front(half.to_vec()));
                        continue;
                    }
                    started => break started?,
                }
            }
            match &mut self.reader {
                Some(Reader::Thread(thread)) => match interrupt::receive(&thread.ahead)? {
                    Some(Ahead::Started(pending)) => break pending,
                    Some(Ahead::Deferred(group, resume)) => {
                        self.deferred.push_back(group);
                        self.resume = Some(resume);
                    }
                    Some(Ahead::Failed(error)) => return Err(error),
                    None => return self.stop().map(|()| None),
                },
                Some(Reader::Caller(groups)) => match groups.next() {
                    Some(group) => self.deferred.push_back(group?),
                    None => return self.stop().map(|()| None),
                },
                None => return Ok(None),
            }
        };
        self.resume.take_if(|_| self.deferred.is_empty());
        let batch = engine.wait(pending)?;
        let first_row = self.rows;
        self.rows += batch.num_rows();
        self.options.cast_batch(&self.compute, batch, &self.schema, first_row).map(Some)
    }

    fn stop(&mut self) -> Result<()> {
        self.deferred.clear();
        let (reader, resume) = (self.reader.take(), self.resume.take());
        if self.compute.engine.check_process().is_err() {
            std::mem::forget((reader, resume));
            return Ok(());
        }
        match reader {
            Some(Reader::Thread(thread)) => thread.stop(resume),
            _ => Ok(()),
        }
    }
}

impl ReadThread {
    fn start(
        engine: &Engine,
        schema: &SchemaRef,
        groups: Groups<RowChunks>,
        prefetch: usize,
    ) -> Result<Self> {
        // The thread holds one more while it waits to send it.
        let (sender, ahead) = mpsc::sync_channel(prefetch - 1);
        // Side by side, two batches would both land when the second does.
        let series = Some(Arc::default());
        let engine = engine.with_call_options(CallOptions {
            series,
            ..engine.call_options.impatient(Role::ReadAhead)
        });
        let schema = schema.clone();
        let interrupt = InterruptOnDrop::default();
        let token = interrupt.token();
        let thread = spawn_thread("pinframe-read", move || {
            token.run(|| read_ahead(&engine, &schema, groups, &sender));
        })?;
        Ok(Self { ahead, interrupt, thread })
    }

    /// A source that panicked must not pass for one that ended.
    fn stop(self, resume: Option<mpsc::Sender<()>>) -> Result<()> {
        drop((self.ahead, self.interrupt, resume));
        // A source can drop its own batches, and a thread cannot wait for itself.
        if self.thread.thread().id() == thread::current().id() {
            return Ok(());
        }
        self.thread.join().map_err(|_| Error::Internal { reason: "a source of batches panicked" })
    }
}

/// How many times larger casts make the numbers that they widen most.
fn widening(before: &DataType, after: &DataType) -> usize {
    let children = |data_type| Layout::of(data_type).map(|it| it.children()).unwrap_or_default();
    match before.primitive_width().zip(after.primitive_width()) {
        Some((before, after)) => after.div_ceil(before),
        None => {
            zip(children(before), children(after)).map(|(a, b)| widening(a, b)).fold(1, usize::max)
        }
    }
}

fn read_ahead(
    engine: &Engine,
    schema: &SchemaRef,
    groups: Groups<RowChunks>,
    user: &mpsc::SyncSender<Ahead>,
) {
    let ((landed, landings), mut on_the_link) = (mpsc::channel(), 0);
    let mut sent = Dictionaries::default();
    for group in groups {
        let group = match group {
            Ok(group) => group,
            Err(error) => return drop(user.send(Ahead::Failed(error))),
        };
        if on_the_link == MOST_ON_THE_LINK && landings.recv().is_ok() {
            on_the_link -= 1;
        }
        let is_heard = match engine
            .observed(Direction::Upload, || upload::start(engine, schema, &group, Some(&mut sent)))
        {
            Ok(pending) => {
                let landed = landed.clone();
                pending.watcher().when_done(move || _ = landed.send(()));
                on_the_link += 1;
                drop(group);
                user.send(Ahead::Started(pending)).is_ok()
            }
            Err(_) => {
                sent = Dictionaries::default();
                let (resume, resumed) = mpsc::channel();
                user.send(Ahead::Deferred(group, resume)).is_ok() && resumed.recv().is_err()
            }
        };
        if !is_heard {
            return;
        }
    }
}

impl Iterator for LoadBatches {
    type Item = Result<DeviceBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.reader.as_ref()?;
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
