//! The streams that jobs run on, made as they are needed.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::completion::Fence;
use crate::driver::{SharedDriver, Stream};
use crate::error::Result;

/// With this many busy, a job queues behind the oldest.
const MOST_KEPT: usize = 16;

/// The streams that no job is adding to, each with the end of its work.
#[derive(Default)]
pub(super) struct Streams(Mutex<VecDeque<(Stream, Option<Arc<Fence>>)>>);

impl Streams {
    /// A stream that delays a job no more than `awaited` does. Any other might be waiting for
    /// someone's long kernel.
    pub(super) fn take(&self, driver: &SharedDriver, awaited: &[Arc<Fence>]) -> Result<Stream> {
        let is_free = |end: &Arc<Fence>| {
            end.is_known_passed() || awaited.iter().any(|fence| Arc::ptr_eq(fence, end))
        };
        let take_free = |or_oldest: bool| {
            let mut streams = self.0.lock();
            let free = streams.iter().position(|(_, end)| end.as_ref().is_none_or(is_free));
            let index = free.or((or_oldest && streams.len() >= MOST_KEPT).then_some(0))?;
            streams.remove(index)
        };
        let taken = take_free(false).or_else(|| {
            // Outside the lock, since any driver call can stall.
            let ends: Vec<_> = self.0.lock().iter().filter_map(|(_, end)| end.clone()).collect();
            let _ = ends.iter().any(|end| end.is_over());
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
        self.0.get_mut().iter().filter_map(|(_, end)| end.as_ref()).for_each(|end| _ = end.wait());
    }
}
