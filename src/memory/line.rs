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
    /// Whether it allocates in steps, or through nested calls, and so stays first until it has ended.
    pub(super) keeps_turn: bool,
    /// Whether it was refused in its turn although the budget had room.
    pub(super) is_refused_with_room: bool,
}

pub(super) struct Line {
    budget: usize,
    state: Mutex<State>,
    /// So that the usual case, an empty line, takes no lock.
    len: AtomicUsize,
}

#[derive(Default)]
struct State {
    waiters: VecDeque<(Thread, Demand)>,
    /// How many waiters hold each block.
    holders: HashMap<u64, usize>,
    /// The footprint of those blocks.
    held: usize,
}

/// This thread's place, which it keeps until it drops this, though not in the line once served.
pub(super) struct Place<'a> {
    line: &'a Line,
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
        let is_refused = state.waiters.front().is_some_and(|(_, first)| first.is_refused_with_room);
        state.is_first_blocked(self.budget) || (is_refused && state.held > self.budget / 2)
    }

    /// The bytes that this thread must take at once so as not to lose them, unless somebody is ahead of it.
    pub(super) fn my_turn(&self) -> Option<usize> {
        if self.len() == 0 {
            return Some(0);
        }
        match self.state.lock().waiters.front() {
            Some((first, _)) if first.id() != thread::current().id() => None,
            Some((_, demand)) if !demand.keeps_turn => Some(demand.bytes),
            _ => Some(0),
        }
    }

    /// The bytes that this other thread is waiting for.
    pub(super) fn asked_by(&self, thread: ThreadId) -> Option<usize> {
        let state = self.state.lock();
        state.position(thread).map(|position| state.waiters[position].1.bytes)
    }

    /// Call it once memory is free, so that a thread that joins meanwhile sees that or is woken.
    pub(super) fn wake_first(&self) {
        if self.len() > 0 {
            self.state.lock().wake_first();
        }
    }

    pub(super) fn join(&self, demand: Demand) -> Place<'_> {
        self.change(|state| state.insert_me(state.waiters.len(), demand));
        Place { line: self }
    }

    /// This thread has its memory. Unless it keeps its turn, it holds nobody up while it uses it.
    pub(super) fn note_served(&self) {
        if self.len() > 0 {
            self.change(|state| state.remove_me_if(|demand| !demand.keeps_turn));
        }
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
        self.waiters.iter().position(|(waiter, _)| waiter.id() == thread)
    }

    fn wake_first(&self) {
        if let Some((first, _)) = self.waiters.front() {
            first.unpark();
        }
    }

    fn insert_me(&mut self, position: usize, demand: Demand) {
        for (&block, &bytes) in &demand.inputs {
            let holders = self.holders.entry(block).or_default();
            *holders += 1;
            if *holders == 1 {
                self.held += bytes;
            }
        }
        self.waiters.insert(position, (thread::current(), demand));
    }

    fn remove_me_if(&mut self, condition: impl FnOnce(&Demand) -> bool) {
        let position = self.position(thread::current().id());
        let position = position.filter(|&position| condition(&self.waiters[position].1));
        let Some((_, demand)) = position.and_then(|at| self.waiters.remove(at)) else { return };
        for (block, bytes) in demand.inputs {
            match self.holders.remove(&block) {
                Some(holders @ 2..) => _ = self.holders.insert(block, holders - 1),
                _ => self.held -= bytes,
            }
        }
    }

    fn is_first_blocked(&self, budget: usize) -> bool {
        self.waiters
            .front()
            .is_some_and(|(_, first)| first.bytes > budget.saturating_sub(self.held))
    }

    fn break_deadlock(&mut self, budget: usize) {
        if self.is_first_blocked(budget) {
            let room = budget.saturating_sub(self.held);
            let can_go = |(_, it): &(Thread, Demand)| !it.inputs.is_empty() && it.bytes <= room;
            self.move_to_front(self.waiters.iter().position(can_go));
        }
    }

    /// Gives a try to the waiter with inputs that asks for least, if that is less than `bytes`.
    fn let_smallest_holder_pass(&mut self, bytes: usize) {
        let demands = self.waiters.iter().map(|(_, demand)| demand).enumerate();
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
    /// For a call that has had its turn, and needs more than it knew.
    pub(super) fn go_first(&self, demand: Demand) {
        self.line.change(|state| {
            let Demand { bytes, is_refused_with_room, .. } = demand;
            state.remove_me_if(|_| true);
            state.insert_me(0, demand);
            if is_refused_with_room {
                state.let_smallest_holder_pass(bytes);
            }
        });
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if self.line.len() > 0 {
            self.line.change(|state| state.remove_me_if(|_| true));
        }
    }
}
