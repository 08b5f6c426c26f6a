//! Decoding units on several threads, a bounded way ahead, and handing their chunks out in order.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::{io, vec};

use super::chunk::{Arrange, DecodeTask, DecodeUnit, RowChunk, next_rows};
use super::dataset::DatasetUnits;
use super::groups::max_open_files;
use crate::error::{Error, Result};
use crate::system::{MIB, interrupt};
use crate::transfer::Dictionaries;
use crate::tuning::{DECODER_STACK_BYTES, INITIAL_UNDERESTIMATE, MAX_UNITS_AHEAD};

type Decoded = mpsc::Receiver<Result<Vec<RowChunk>>>;

pub(super) struct ParallelDecoder {
    /// Gone once they have ended or failed.
    units: Option<DatasetUnits>,
    window: usize,
    max_files: usize,
    /// How many times their estimate units have lately taken. Headers can hide the size of text.
    underestimate: f64,
    counted: Dictionaries,
    pending: VecDeque<Result<StartedUnit>>,
    ready: vec::IntoIter<RowChunk>,
    is_abandoned: Arc<AtomicBool>,
    threads: usize,
    /// Not the device's own, whose staging would wait behind a long decode. Many files need none.
    pool: Option<rayon::ThreadPool>,
}

struct StartedUnit {
    tasks: Vec<Decoded>,
    rows: Range<usize>,
    bytes: usize,
    file: usize,
    arrange: Arrange,
}

impl ParallelDecoder {
    pub(super) fn new(units: DatasetUnits, threads: usize, window: usize) -> Self {
        let (pending, ready, is_abandoned, counted, pool) = Default::default();
        let (units, underestimate, max_files) =
            (Some(units), INITIAL_UNDERESTIMATE, max_open_files());
        Self {
            units,
            window,
            max_files,
            underestimate,
            counted,
            pending,
            ready,
            is_abandoned,
            threads,
            pool,
        }
    }

    fn start_more(&mut self) {
        let mut bytes = self.pending.iter().flatten().map(|unit| unit.bytes).sum::<usize>();
        let mut files: HashSet<_> = self.pending.iter().flatten().map(|unit| unit.file).collect();
        while bytes as f64 * self.underestimate < self.window as f64
            && self.pending.len() < MAX_UNITS_AHEAD
            && files.len() <= self.max_files
        {
            let Some(unit) = self.units.as_mut().and_then(Iterator::next) else {
                self.units = None;
                return;
            };
            let unit = unit.and_then(|unit| self.start(unit)).inspect_err(|_| self.units = None);
            bytes += unit.as_ref().map_or(0, |unit| unit.bytes);
            files.extend(unit.iter().map(|unit| unit.file));
            self.pending.push_back(unit);
            // With nothing to overlap, planning ahead would only delay the first rows.
            if self.pool.is_none() {
                return;
            }
        }
    }

    fn finish(&mut self, unit: StartedUnit) -> Result<Vec<RowChunk>> {
        let (estimate, chunks) = (unit.bytes.max(MIB), unit.finish()?);
        let bytes: usize = chunks.iter().map(|chunk| chunk.decoded_bytes(&mut self.counted)).sum();
        self.underestimate =
            (bytes as f64 / estimate as f64).max(self.underestimate / 2.0).max(1.0);
        Ok(chunks)
    }

    fn start(&mut self, unit: DecodeUnit) -> Result<StartedUnit> {
        let DecodeUnit { tasks, rows, bytes, is_quick, file, arrange } = unit;
        if !is_quick && self.pool.is_none() {
            self.pool = Some(decoder_pool(self.threads)?);
        }
        let start = |task: DecodeTask| {
            let ((sender, decoded), is_abandoned) = (mpsc::channel(), self.is_abandoned.clone());
            let decode = move || {
                if !is_abandoned.load(Ordering::Relaxed) {
                    let _ = sender.send((task.decode)());
                }
            };
            match self.pool.as_ref().filter(|_| !is_quick) {
                Some(pool) => pool.spawn_fifo(decode),
                None => decode(),
            }
            decoded
        };
        Ok(StartedUnit {
            tasks: tasks.into_iter().map(start).collect(),
            rows,
            bytes,
            file,
            arrange,
        })
    }
}

pub(super) fn decoder_pool(threads: usize) -> Result<rayon::ThreadPool> {
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(DECODER_STACK_BYTES)
        .thread_name(|_| "pinframe-read".into())
        .panic_handler(drop)
        .build()
        .map_err(|error| Error::no_thread(io::Error::other(error)))
}

impl StartedUnit {
    fn finish(self) -> Result<Vec<RowChunk>> {
        let lost = Error::Internal { reason: "a reader's parts do not fit together" };
        let decoded = |task: Decoded| interrupt::receive(&task)?.unwrap_or(Err(lost.clone()));
        let mut tasks = self.tasks.into_iter().map(decoded);
        let no_columns = || Ok(vec![RowChunk::of(self.rows.end, [])]);
        let mut chunks = tasks.next().unwrap_or_else(no_columns)?;
        for task in tasks {
            let task = task?;
            if !task.iter().map(|it| it.rows).eq(chunks.iter().map(|it| it.rows)) {
                return Err(lost);
            }
            chunks
                .iter_mut()
                .zip(task)
                .for_each(|(chunk, more)| chunk.columns.extend(more.columns));
        }
        let (mut rest, mut arrange) = (self.rows, self.arrange);
        let wanted = |chunk: RowChunk| arrange(chunk.slice(next_rows(&mut rest, chunk.rows)));
        let chunks = chunks.into_iter().map(wanted).collect();
        if rest.end == 0 { Ok(chunks) } else { Err(lost) }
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
