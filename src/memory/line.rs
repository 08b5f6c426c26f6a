//! The callers that wait for one kind of memory, in order of arrival.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::system::sync::atomic::{AtomicUsize, Ordering};
use crate::system::sync::thread::{self, Thread, ThreadId};

/// Each waiter with the bytes that it asks for.
type Waiters = VecDeque<(Thread, usize)>;

#[derive(Default)]
pub(super) struct Line {
    waiters: Mutex<Waiters>,
    /// So that the usual case, an empty line, takes no lock.
    len: AtomicUsize,
}

/// This thread's place, which it keeps until it drops this, though not in the line once served.
pub(super) struct Place<'a> {
    pub(super) line: &'a Line,
}

impl Line {
    pub(super) fn len(&self) -> usize {
        self.len.load(Ordering::SeqCst)
    }

    /// The bytes that this thread has waited for, if any, unless somebody is ahead of it.
    pub(super) fn my_turn(&self) -> Option<usize> {
        if self.len() == 0 {
            return Some(0);
        }
        match self.waiters.lock().front() {
            Some((first, asked)) => (first.id() == thread::current().id()).then_some(*asked),
            None => Some(0),
        }
    }

    /// The bytes that this other thread is waiting for.
    pub(super) fn asked_by(&self, thread: ThreadId) -> Option<usize> {
        self.waiters.lock().iter().find(|(waiter, _)| waiter.id() == thread).map(|it| it.1)
    }

    /// Call it once memory is free, so that a thread that joins meanwhile sees that or is woken.
    pub(super) fn wake_first(&self) {
        if self.len() > 0 {
            self.waiters.lock().front().inspect(|(first, _)| first.unpark());
        }
    }

    pub(super) fn join(&self, asked: usize) -> Place<'_> {
        self.change(|waiters| waiters.push_back((thread::current(), asked)));
        Place { line: self }
    }

    /// This thread has its memory, and holds nobody up while it uses it.
    pub(super) fn leave(&self) {
        if self.len() > 0 {
            self.change(|_| {});
        }
    }

    /// Takes this thread out, and lets `put_back` give it another position.
    fn change(&self, put_back: impl FnOnce(&mut Waiters)) {
        let (mut waiters, me) = (self.waiters.lock(), thread::current().id());
        waiters.retain(|(waiter, _)| waiter.id() != me);
        put_back(&mut waiters);
        self.len.store(waiters.len(), Ordering::SeqCst);
        waiters.front().inspect(|(first, _)| first.unpark());
    }
}

impl Place<'_> {
    /// For a call that has had its turn, and needs more than it knew.
    pub(super) fn go_first(&self, asked: usize) {
        self.line.change(|waiters| waiters.push_front((thread::current(), asked)));
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.line.leave();
    }
}
