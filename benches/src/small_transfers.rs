//! Small transfers that follow each other on a thread of their own, beside a bulk transfer.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use pinframe::Result;

/// The pause after each small transfer.
const PAUSE: Duration = Duration::from_micros(200);

/// The times at which a call began and ended.
#[derive(Clone, Copy)]
pub struct Interval {
    /// The moment before the call.
    pub start: Instant,
    /// The moment after the call.
    pub end: Instant,
}

impl Interval {
    pub(crate) fn of<T>(call: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let start = Instant::now();
        let result = call()?;
        Ok((Self { start, end: Instant::now() }, result))
    }

    pub(crate) fn seconds(&self) -> f64 {
        (self.end - self.start).as_secs_f64()
    }
}

/// Returns the full duration in seconds of each small call that overlapped a bulk call.
pub fn overlapping(small: &[Interval], bulk: &[Interval]) -> Vec<f64> {
    let overlaps = |small: &&Interval| {
        bulk.iter().any(|bulk| small.start < bulk.end && bulk.start < small.end)
    };
    small.iter().filter(overlaps).map(Interval::seconds).collect()
}

/// A loop that transfers its sources in turn, and keeps the latest result of each for checking.
pub struct SmallTransfers<'a, S, R, F> {
    sources: &'a [S],
    transfer: F,
    calls: Vec<Interval>,
    latest: Vec<Option<R>>,
}

impl<'a, S: Sync, R: Send, F: Fn(&S) -> Result<R> + Sync> SmallTransfers<'a, S, R, F> {
    /// Prepares the transfers, and starts none.
    pub fn new(sources: &'a [S], transfer: F) -> Self {
        let latest = sources.iter().map(|_| None).collect();
        Self { sources, transfer, calls: Vec::new(), latest }
    }

    /// Calls `bulk` once every source has had a turn. The small transfers go on until it returns.
    pub fn during<T>(&mut self, bulk: impl FnOnce() -> Result<T>) -> Result<T> {
        let Self { sources, transfer, calls, latest } = self;
        let sources = *sources;
        let transfer = &*transfer;
        thread::scope(|scope| {
            // Each sender signals by being dropped, so a failure on one side ends the other's wait.
            let (starting, started) = mpsc::channel::<()>();
            let (running, stopped) = mpsc::channel::<()>();
            let thread = scope.spawn(move || -> Result<()> {
                let mut starting = Some(starting);
                loop {
                    for (source, latest) in sources.iter().zip(&mut *latest) {
                        if stopped.try_recv() == Err(TryRecvError::Disconnected) {
                            return Ok(());
                        }
                        let (interval, result) = Interval::of(|| transfer(source))?;
                        calls.push(interval);
                        *latest = Some(result);
                        thread::sleep(PAUSE);
                    }
                    drop(starting.take());
                }
            });
            let _ = started.recv();
            let result = bulk();
            drop(running);
            thread.join().unwrap_or_else(|panic| resume_unwind(panic)).and(result)
        })
    }

    /// Returns every call so far, and the latest results in the order of their sources.
    pub fn finish(self) -> (Vec<Interval>, Vec<R>) {
        (self.calls, self.latest.into_iter().flatten().collect())
    }
}
