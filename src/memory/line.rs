//! The callers that wait for one kind of memory, in order of arrival.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::system::sync::atomic::{AtomicUsize, Ordering};
use crate::system::sync::thread::{self, Thread};

#[derive(Default)]
pub(super) struct Line {
    waiters: Mutex<VecDeque<Thread>>,
    /// So that the usual case, an empty line, takes no lock.
    len: AtomicUsize,
}

/// This thread's place, until it is dropped.
pub(super) struct Place<'a> {
    pub(super) line: &'a Line,
}

impl Line {
    pub(super) fn len(&self) -> usize {
        self.len.load(Ordering::SeqCst)
    }

    /// Whether nobody is ahead of this thread.
    pub(super) fn is_my_turn(&self) -> bool {
        self.len() == 0
            || self.waiters.lock().front().is_none_or(|first| first.id() == thread::current().id())
    }

    /// Call it once memory is free, so that a thread that joins meanwhile sees that or is woken.
    pub(super) fn wake_first(&self) {
        if self.len() > 0 {
            self.waiters.lock().front().inspect(|first| first.unpark());
        }
    }

    pub(super) fn join(&self) -> Place<'_> {
        let mut waiters = self.waiters.lock();
        waiters.push_back(thread::current());
        self.len.store(waiters.len(), Ordering::SeqCst);
        Place { line: self }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let (mut waiters, me) = (self.line.waiters.lock(), thread::current().id());
        if let Some(position) = waiters.iter().position(|waiter| waiter.id() == me) {
            waiters.remove(position);
        }
        self.line.len.store(waiters.len(), Ordering::SeqCst);
        waiters.front().inspect(|first| first.unpark());
    }
}
