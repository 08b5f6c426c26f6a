//! Opening files and reading their headers, several at once, since each mostly waits for storage.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use super::input::InputFile;
use super::reader::{ClosedReader, FormatReader, reader_of};
use super::{FileResult, Problem, format};
use crate::error::{Error, Result};
use crate::io::FileFormat;
use crate::io::groups::max_open_files;
use crate::io::loader::ScanOptions;
use crate::system::interrupt::{self, InterruptOnDrop};
use crate::system::reader_threads;
use crate::tuning::files::MAX_OPENING_THREADS;

/// A file whose headers have been read.
pub(in crate::io) struct OpenedFile {
    pub(super) input: Arc<InputFile>,
    pub(super) format: FileFormat,
    pub(super) reader: Box<dyn FormatReader>,
}

impl OpenedFile {
    /// Recognises a file's format and reads its headers. Call it inside [`InputFile::guard`].
    pub(super) fn of(input: &Arc<InputFile>, scan: &ScanOptions) -> FileResult<Self> {
        let format = format::recognise(input)?;
        let reader = reader_of(format, input, scan)?;
        if i64::try_from(reader.rows()).is_err() {
            return Err(Problem::corrupt("it claims an impossible number of rows"));
        }
        Ok(Self { input: input.clone(), format, reader })
    }
}

/// What a dataset keeps of a file between reading its headers and reading its rows.
pub(in crate::io) enum KeptFile {
    Open(OpenedFile),
    Closed(ClosedFile),
}

pub(in crate::io) struct ClosedFile {
    format: FileFormat,
    reader: ClosedReader,
}

impl OpenedFile {
    /// Closes the file. It keeps the parsed headers if `room` has the bytes for them, and takes those from it.
    pub(super) fn close(self, room: &AtomicUsize) -> Option<ClosedFile> {
        let reader = self.reader.close()?;
        room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |room| {
            room.checked_sub(reader.bytes)
        })
        .ok()?;
        Some(ClosedFile { format: self.format, reader })
    }
}

impl ClosedFile {
    /// `input` must be the same file, unchanged.
    pub(super) fn reopen(self, input: Arc<InputFile>) -> OpenedFile {
        OpenedFile { reader: (self.reader.reopen)(input.clone()), input, format: self.format }
    }
}

/// Runs jobs on threads of its own, a few ahead, and gives their results in order.
///
/// Dropping it does not wait for the jobs, one of which may be reading a pipe. It interrupts them.
pub(super) struct OrderedJobs<Jobs, T> {
    jobs: Jobs,
    ahead: usize,
    pending: VecDeque<mpsc::Receiver<Result<T>>>,
    /// The pool is started for the first job.
    pool: Option<rayon::ThreadPool>,
    interrupt: InterruptOnDrop,
}

impl<Jobs: ExactSizeIterator, T> OrderedJobs<Jobs, T> {
    pub(super) fn new(jobs: Jobs) -> Self {
        let ahead = jobs.len().min(max_open_files()).min(2 * MAX_OPENING_THREADS);
        Self {
            jobs,
            ahead,
            pending: VecDeque::new(),
            pool: None,
            interrupt: InterruptOnDrop::default(),
        }
    }
}

impl<Jobs, T> OrderedJobs<Jobs, T>
where
    Jobs: Iterator<Item: FnOnce() -> Result<T> + Send + 'static>,
    T: Send + 'static,
{
    fn next_result(&mut self) -> Result<Option<T>> {
        while self.pending.len() < self.ahead
            && let Some(job) = self.jobs.next()
        {
            let pool = match &mut self.pool {
                Some(pool) => pool,
                none => none.insert(reader_threads(self.ahead.min(MAX_OPENING_THREADS))?),
            };
            let (sender, result) = mpsc::channel();
            let token = self.interrupt.token();
            pool.spawn_fifo(move || {
                if !token.is_interrupted() {
                    let _ = sender.send(token.run(job));
                }
            });
            self.pending.push_back(result);
        }
        let Some(result) = self.pending.pop_front() else { return Ok(None) };
        let panicked = Error::Internal { reason: "opening a file panicked" };
        interrupt::receive(&result)?.unwrap_or(Err(panicked)).map(Some)
    }
}

impl<Jobs, T> Iterator for OrderedJobs<Jobs, T>
where
    Jobs: Iterator<Item: FnOnce() -> Result<T> + Send + 'static>,
    T: Send + 'static,
{
    type Item = Result<T>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_result().transpose()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn jobs_run_side_by_side_and_only_a_few_ahead() {
        // The first job cannot end before the second has run.
        let (signal, signalled) = mpsc::channel();
        let started = Arc::new(AtomicUsize::new(0));
        let mut signalled = Some(signalled);
        let jobs = (0..1000_usize).map(|index| {
            let signal = signal.clone();
            let signalled = signalled.take();
            let started = started.clone();
            move || {
                started.fetch_add(1, Ordering::Relaxed);
                match signalled {
                    Some(signalled) => signalled.recv_timeout(Duration::from_secs(60)).unwrap(),
                    None => drop(signal.send(())),
                }
                Ok(index)
            }
        });
        let mut count = 0;
        for result in OrderedJobs::new(jobs) {
            assert_eq!(result.unwrap(), count);
            assert!(started.load(Ordering::Relaxed) <= count + 2 * MAX_OPENING_THREADS);
            count += 1;
        }
        assert_eq!(count, 1000);
    }
}
