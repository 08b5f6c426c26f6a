//! Decoding units on several threads, a bounded way ahead, and handing their chunks out in order.

use std::collections::VecDeque;
use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::{thread, vec};

use super::chunk::{Arrange, DecodeUnit, Effort, RowChunk, next_rows};
use super::dataset::DatasetUnits;
use super::groups::max_open_files;
use crate::error::{Error, Result};
use crate::system::{FairPool, JobQueue, LeakedByChild, MIB, Workers};
use crate::transfer::{Dictionaries, Engine};
use crate::tuning::{INITIAL_UNDERESTIMATE, MAX_UNITS_AHEAD};

type Decoded = mpsc::Receiver<Result<Vec<RowChunk>>>;

/// The threads on which one load decodes.
pub(super) struct DecodeThreads {
    decoders: JobQueue,
    /// The device's workers, if the rows go to a device.
    workers: Option<Arc<Workers>>,
}

impl DecodeThreads {
    pub(super) fn of_device(engine: &Engine) -> Self {
        Self { decoders: engine.decoders.queue(), workers: Some(engine.workers().clone()) }
    }

    /// Returns the threads that all reads without a device share, one for each core.
    pub(super) fn of_process() -> Self {
        static SHARED: Mutex<Option<LeakedByChild<Arc<FairPool>>>> = Mutex::new(None);
        let new_pool = || FairPool::new(thread::available_parallelism().map_or(1, NonZero::get));
        // A fork can leave the lock held for good, and a forked child has none of its parent's threads.
        let decoders = match SHARED.try_lock() {
            Ok(mut shared) => {
                shared.take_if(|pool| pool.birth.is_inherited());
                shared.get_or_insert_with(|| LeakedByChild::new(new_pool())).queue()
            }
            Err(_) => new_pool().queue(),
        };
        Self { decoders, workers: None }
    }
}

/// An iterator over the chunks of some units, which decodes the units ahead on a thread pool.
pub(super) struct ParallelDecoder {
    /// The units that have not been started. This is `None` once they have ended or failed.
    units: Option<DatasetUnits>,
    window: usize,
    max_files: usize,
    /// The ratio of recent units' real size to their estimate. Headers can hide the size of text.
    underestimate: f64,
    counted: Dictionaries,
    pending: VecDeque<Result<StartedUnit>>,
    ready: vec::IntoIter<RowChunk>,
    is_abandoned: Arc<AtomicBool>,
    threads: DecodeThreads,
    /// Whether any task has gone to another thread.
    has_handed_off: bool,
}

struct StartedUnit {
    tasks: Vec<Decoded>,
    rows: Range<usize>,
    bytes: usize,
    file: usize,
    arrange: Arrange,
}

impl ParallelDecoder {
    pub(super) fn new(units: DatasetUnits, threads: DecodeThreads, window: usize) -> Self {
        Self {
            units: Some(units),
            window,
            max_files: max_open_files(),
            underestimate: INITIAL_UNDERESTIMATE,
            counted: Dictionaries::default(),
            pending: VecDeque::new(),
            ready: vec::IntoIter::default(),
            is_abandoned: Arc::default(),
            threads,
            has_handed_off: false,
        }
    }

    /// Starts units until the window is full.
    fn start_more(&mut self) {
        let mut bytes = self.pending.iter().flatten().map(|unit| unit.bytes).sum::<usize>();
        // A file's units follow each other.
        let mut files: Vec<_> = self.pending.iter().flatten().map(|unit| unit.file).collect();
        files.dedup();
        while bytes as f64 * self.underestimate < self.window as f64
            && self.pending.len() < MAX_UNITS_AHEAD
            && files.len() <= self.max_files
        {
            let Some(unit) = self.units.as_mut().and_then(Iterator::next) else {
                self.units = None;
                return;
            };
            let unit = unit.and_then(|unit| self.start(unit));
            match &unit {
                Ok(unit) => {
                    bytes += unit.bytes;
                    files.extend(Some(unit.file).filter(|file| files.last() != Some(file)));
                }
                Err(_) => self.units = None,
            }
            self.pending.push_back(unit);
            // With nothing to overlap, planning ahead would only delay the first rows.
            if !self.has_handed_off {
                return;
            }
        }
    }

    fn finish(&mut self, unit: StartedUnit) -> Result<Vec<RowChunk>> {
        let estimate = unit.bytes.max(MIB);
        let chunks = unit.finish(&mut self.threads.decoders)?;
        let bytes: usize = chunks.iter().map(|chunk| chunk.decoded_bytes(&mut self.counted)).sum();
        self.underestimate =
            (bytes as f64 / estimate as f64).max(self.underestimate / 2.0).max(1.0);
        Ok(chunks)
    }

    fn start(&mut self, unit: DecodeUnit) -> Result<StartedUnit> {
        let DecodeUnit { tasks, rows, bytes, effort, file, arrange } = unit;
        self.has_handed_off |= effort != Effort::Positions;
        let mut results = Vec::with_capacity(tasks.len());
        for task in tasks {
            let (sender, result) = mpsc::channel();
            let is_abandoned = self.is_abandoned.clone();
            let decode = move || {
                if !is_abandoned.load(Ordering::Relaxed) {
                    let _ = sender.send((task.decode)());
                }
            };
            match (effort, &self.threads.workers) {
                (Effort::Positions, _) => decode(),
                (Effort::Headers, Some(workers)) => workers.spawn(decode),
                _ => self.threads.decoders.spawn(Box::new(decode))?,
            }
            results.push(result);
        }
        Ok(StartedUnit { tasks: results, rows, bytes, file, arrange })
    }
}

impl StartedUnit {
    /// Waits for the unit's tasks, and puts their columns side by side.
    fn finish(self, decoders: &mut JobQueue) -> Result<Vec<RowChunk>> {
        let mismatch = Error::Internal { reason: "a reader's parts do not fit together" };
        let decoded = |task: Decoded| decoders.wait_for(&task)?.unwrap_or(Err(mismatch.clone()));
        let mut tasks = self.tasks.into_iter().map(decoded);
        let no_columns = || Ok(vec![RowChunk::of(self.rows.end, [])]);
        let mut chunks = tasks.next().unwrap_or_else(no_columns)?;
        for task in tasks {
            let task = task?;
            if !task.iter().map(|it| it.rows).eq(chunks.iter().map(|it| it.rows)) {
                return Err(mismatch);
            }
            for (chunk, more) in chunks.iter_mut().zip(task) {
                chunk.columns.extend(more.columns);
            }
        }
        let Self { rows: mut rest, mut arrange, .. } = self;
        let wanted = |chunk: RowChunk| arrange(chunk.slice(next_rows(&mut rest, chunk.rows)));
        let chunks = chunks.into_iter().map(wanted).collect();
        if rest.end == 0 { Ok(chunks) } else { Err(mismatch) }
    }
}

impl Iterator for ParallelDecoder {
    type Item = Result<RowChunk>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(chunk) = self.ready.next() {
                return Some(Ok(chunk));
            }
            self.start_more();
            match self.pending.pop_front()?.and_then(|unit| self.finish(unit)) {
                Ok(chunks) => self.ready = chunks.into_iter(),
                Err(error) => {
                    self.units = None;
                    self.is_abandoned.store(true, Ordering::Relaxed);
                    self.pending.clear();
                    return Some(Err(error));
                }
            }
        }
    }
}

impl Drop for ParallelDecoder {
    fn drop(&mut self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }
}
