//! Small transfers, one after another on a thread of their own, beside a bulk one.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;

const PAUSE: Duration = Duration::from_micros(200);

/// When a call began and ended.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    start: Instant,
    end: Instant,
}

impl Interval {
    pub(super) fn of<T>(call: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let start = Instant::now();
        let result = call()?;
        Ok((Self { start, end: Instant::now() }, result))
    }

    pub(super) fn seconds(&self) -> f64 {
        (self.end - self.start).as_secs_f64()
    }
}

/// The whole seconds of each small call that shared any time with a bulk one.
pub(super) fn overlapping(small: &[Interval], bulk: &[Interval]) -> Vec<f64> {
    let overlaps = |small: &&Interval| {
        bulk.iter().any(|bulk| small.start < bulk.end && bulk.start < small.end)
    };
    small.iter().filter(overlaps).map(Interval::seconds).collect()
}

/// Transfers its sources in turn, and keeps each one's latest result to be checked.
pub(super) struct Chatter<'a, S, R, F> {
    sources: &'a [S],
    transfer: F,
    calls: Vec<Interval>,
    latest: Vec<Option<R>>,
}

impl<'a, S: Sync, R: Send, F: Fn(&S) -> Result<R> + Sync> Chatter<'a, S, R, F> {
    pub(super) fn new(sources: &'a [S], transfer: F) -> Self {
        let latest = sources.iter().map(|_| None).collect();
        Self { sources, transfer, calls: Vec::new(), latest }
    }

    /// Calls `bulk` once every source has had a turn, and goes on until it returns.
    pub(super) fn during<T>(&mut self, bulk: impl FnOnce() -> Result<T>) -> Result<T> {
        let Self { sources, transfer, calls, latest } = self;
        let (sources, transfer) = (*sources, &*transfer);
        thread::scope(|scope| {
            // Each signals by being dropped, so that a failure on one side ends the other's wait.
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

    /// Every call so far, and the latest results in the order of their sources.
    pub(super) fn finish(self) -> (Vec<Interval>, Vec<R>) {
        (self.calls, self.latest.into_iter().flatten().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_counts_whole_if_any_of_it_overlaps() {
        let zero = Instant::now();
        let at = |seconds| zero + Duration::from_secs(seconds);
        let interval = |(start, end)| Interval { start: at(start), end: at(end) };
        let small = [(0, 9), (9, 11), (12, 13), (19, 23), (23, 30), (29, 45)].map(interval);
        assert_eq!(overlapping(&small, &[(10, 20), (30, 40)].map(interval)), [2.0, 1.0, 4.0, 16.0]);
    }

    #[test]
    fn small_calls_begin_before_the_bulk_and_go_on_beside_it() {
        let (sender, calls) = mpsc::channel();
        let mut chatter = Chatter::new(&[1, 2, 3], |&source| {
            sender.send(source).unwrap();
            Ok(10 * source)
        });
        let bulk = || {
            let before: Vec<i32> = calls.try_iter().take(3).collect();
            Ok((before, calls.iter().take(4).collect::<Vec<_>>()))
        };
        assert_eq!(chatter.during(bulk).unwrap(), (vec![1, 2, 3], vec![1, 2, 3, 1]));
        assert_eq!(chatter.finish().1, [10, 20, 30]);
    }
}
