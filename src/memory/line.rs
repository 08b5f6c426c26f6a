//! The callers that wait for one kind of memory, in order of arrival.
//!
//! A waiter holds none of what it has taken, but it does hold its inputs. Where the waiters' inputs leave the
//! first in line too little, keeping to the order would stop them all. Then a later one goes first, if it
//! fits and has inputs that its caller may drop afterwards.
//!
//! The budget is not always what is short: the GPU may be full, or the driver's pool at its limit with gaps
//! in it. Then nobody knows what fits, so each time that the first is refused, one such waiter gets a try.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;

use crate::system::sync::atomic::{AtomicUsize, Ordering};
use crate::system::sync::thread::{self, Thread, ThreadId};

/// The blocks that a call reads: each one's footprint, by its address.
pub(crate) type Inputs = HashMap<u64, usize>;

/// What a call waits for.
pub(super) struct Demand {
    pub(super) bytes: usize,
    pub(super) inputs: Inputs,
    pub(super) once_served: OnceServed,
    /// Whether it was refused in its turn although the budget had room.
    pub(super) is_refused_with_room: bool,
}

/// What becomes of a call's place when it has its first memory.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnceServed {
    /// A transfer has taken all that it needs, and leaves.
    Leaves,
    /// A job that only queued behind others leaves too, but its nested calls pass the line. If it stayed,
    /// the jobs that come meanwhile would queue in turn, and the line would never empty.
    Passes,
    /// A job that was short of memory stays first until it has ended, since it allocates in steps.
    Stays,
}

struct Waiter {
    thread: Thread,
    arrival: u64,
    demand: Demand,
}

pub(super) struct Line {
    budget: usize,
    state: Mutex<State>,
    /// So that the usual case, an empty line, takes no lock.
    len: AtomicUsize,
}

#[derive(Default)]
struct State {
    waiters: VecDeque<Waiter>,
    /// The jobs that have left, and whose nested calls pass.
    passing: Vec<ThreadId>,
    arrivals: u64,
    /// How many waiters hold each block.
    holders: HashMap<u64, usize>,
    /// The footprint of those blocks.
    held: usize,
}

/// This thread's place, which it keeps until it drops this, though not in the line once served.
pub(super) struct Place<'a> {
    line: &'a Line,
    arrival: u64,
}

impl Line {
    pub(super) fn new(budget: usize) -> Self {
        Self { budget, state: Mutex::default(), len: AtomicUsize::new(0) }
    }

    pub(super) fn len(&self) -> usize {
        self.len.load(Ordering::SeqCst)
    }

    /// Whether the waiters' own inputs keep them from being served. Where the budget has room, those are
    /// blamed only if they take most of it.
    pub(super) fn is_deadlocked(&self) -> bool {
        let state = self.state.lock();
        let is_refused =
            state.waiters.front().is_some_and(|first| first.demand.is_refused_with_room);
        state.is_first_blocked(self.budget) || (is_refused && state.held > self.budget / 2)
    }

    /// The bytes that this thread must take at once so as not to lose them, unless somebody is ahead of it.
    pub(super) fn my_turn(&self) -> Option<usize> {
        if self.len() == 0 {
            return Some(0);
        }
        let (state, me) = (self.state.lock(), thread::current().id());
        match state.waiters.front() {
            _ if state.passing.contains(&me) => Some(0),
            Some(first) if first.thread.id() != me => None,
            Some(first) if first.demand.once_served != OnceServed::Stays => {
                Some(first.demand.bytes)
            }
            _ => Some(0),
        }
    }

    /// The bytes that this other thread is waiting for.
    pub(super) fn asked_by(&self, thread: ThreadId) -> Option<usize> {
        let state = self.state.lock();
        state.position(thread).map(|position| state.waiters[position].demand.bytes)
    }

    /// Call it once memory is free, so that a thread that joins meanwhile sees that or is woken.
    pub(super) fn wake_first(&self) {
        if self.len() > 0 {
            self.state.lock().wake_first();
        }
    }

    pub(super) fn join(&self, demand: Demand) -> Place<'_> {
        let mut arrival = 0;
        self.change(|state| {
            state.arrivals += 1;
            arrival = state.arrivals;
            state.insert_me(arrival, demand);
        });
        Place { line: self, arrival }
    }

    /// This thread has its memory; see [`OnceServed`].
    pub(super) fn note_served(&self) {
        if self.len() == 0 {
            return;
        }
        self.change(|state| {
            let me = thread::current().id();
            match state.position(me).map(|position| state.waiters[position].demand.once_served) {
                Some(OnceServed::Leaves) => state.remove_me(),
                Some(OnceServed::Passes) => {
                    state.remove_me();
                    state.passing.push(me);
                }
                Some(OnceServed::Stays) | None => {}
            }
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.break_deadlock(self.budget);
        self.len.store(state.waiters.len(), Ordering::SeqCst);
        state.wake_first();
    }
}

impl State {
    fn position(&self, thread: ThreadId) -> Option<usize> {
        self.waiters.iter().position(|waiter| waiter.thread.id() == thread)
    }

    fn wake_first(&self) {
        if let Some(first) = self.waiters.front() {
            first.thread.unpark();
        }
    }

    /// It goes before the first waiter that arrived later.
    fn insert_me(&mut self, arrival: u64, demand: Demand) {
        for (&block, &bytes) in &demand.inputs {
            let holders = self.holders.entry(block).or_default();
            *holders += 1;
            if *holders == 1 {
                self.held += bytes;
            }
        }
        let later = self.waiters.iter().position(|waiter| waiter.arrival > arrival);
        let waiter = Waiter { thread: thread::current(), arrival, demand };
        self.waiters.insert(later.unwrap_or(self.waiters.len()), waiter);
    }

    fn remove_me(&mut self) {
        let me = thread::current().id();
        self.passing.retain(|&thread| thread != me);
        let Some(waiter) = self.position(me).and_then(|at| self.waiters.remove(at)) else { return };
        for (block, bytes) in waiter.demand.inputs {
            match self.holders.remove(&block) {
                Some(holders @ 2..) => _ = self.holders.insert(block, holders - 1),
                _ => self.held -= bytes,
            }
        }
    }

    fn is_first_blocked(&self, budget: usize) -> bool {
        self.waiters
            .front()
            .is_some_and(|first| first.demand.bytes > budget.saturating_sub(self.held))
    }

    fn break_deadlock(&mut self, budget: usize) {
        if self.is_first_blocked(budget) {
            let room = budget.saturating_sub(self.held);
            let can_go = |it: &Waiter| !it.demand.inputs.is_empty() && it.demand.bytes <= room;
            self.move_to_front(self.waiters.iter().position(can_go));
        }
    }

    /// Gives a try to the waiter with inputs that asks for least, if that is less than `bytes`.
    fn let_smallest_holder_pass(&mut self, bytes: usize) {
        let demands = self.waiters.iter().map(|waiter| &waiter.demand).enumerate();
        let smaller = demands.filter(|(_, it)| !it.inputs.is_empty() && it.bytes < bytes);
        self.move_to_front(smaller.min_by_key(|(_, it)| it.bytes).map(|(position, _)| position));
    }

    fn move_to_front(&mut self, position: Option<usize>) {
        if let Some(waiter) = position.and_then(|at| self.waiters.remove(at)) {
            self.waiters.push_front(waiter);
        }
    }
}

impl Place<'_> {
    /// For a call that has had its turn, and needs more than it knew. It gets the place of its arrival
    /// back, which is the first unless it had passed others.
    pub(super) fn rejoin(&self, demand: Demand) {
        self.line.change(|state| {
            let Demand { bytes, is_refused_with_room, .. } = demand;
            state.remove_me();
            state.insert_me(self.arrival, demand);
            if is_refused_with_room {
                state.let_smallest_holder_pass(bytes);
            }
        });
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.line.change(State::remove_me);
    }
}
