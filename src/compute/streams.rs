//! The streams that jobs run on, made as they are needed.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::completion::Fence;
use crate::driver::{SharedDriver, Stream};
use crate::error::Result;
use crate::tuning::MAX_JOB_STREAMS;

/// The streams that no job is using, each with the fence that follows its last work.
#[derive(Default)]
pub(super) struct Streams(Mutex<VecDeque<(Stream, Option<Arc<Fence>>)>>);

impl Streams {
    /// Takes a stream that delays a job no more than `awaited` does. Any other might be waiting for
    /// the application's long kernel.
    pub(super) fn take(&self, driver: &SharedDriver, awaited: &[Arc<Fence>]) -> Result<Stream> {
        let is_free = |end: &Arc<Fence>| {
            end.is_known_passed() || awaited.iter().any(|fence| Arc::ptr_eq(fence, end))
        };
        let take_free = |or_oldest: bool| {
            let mut streams = self.0.lock();
            let free = streams.iter().position(|(_, end)| end.as_ref().is_none_or(is_free));
            let index = free.or((or_oldest && streams.len() >= MAX_JOB_STREAMS).then_some(0))?;
            streams.remove(index)
        };
        let taken = take_free(false).or_else(|| {
            // The driver is asked outside the lock, since any driver call can stall.
            let ends: Vec<_> = self.0.lock().iter().filter_map(|(_, end)| end.clone()).collect();
            for end in ends {
                if end.is_over() {
                    break;
                }
            }
            take_free(true)
        });
        taken.map_or_else(|| Stream::new(driver), |(stream, _)| Ok(stream))
    }

    pub(super) fn give_back(&self, stream: Stream, end: Option<Arc<Fence>>) {
        self.0.lock().push_back((stream, end));
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        for end in self.0.get_mut().iter().filter_map(|(_, end)| end.as_ref()) {
            let _ = end.wait();
        }
    }
}
