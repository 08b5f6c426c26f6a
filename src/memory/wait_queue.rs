//! The calls that wait for one kind of memory, in order of arrival.
//!
//! A waiting call holds nothing that it has allocated, but it does hold its inputs. Where the waiters'
//! inputs leave too little for the first of them, keeping the order would stop them all. Then a later call
//! goes first, if it fits and has inputs that its caller may drop afterwards.
//!
//! The budget is not always what is short. The GPU may be full, or the driver's pool may be at its limit
//! with gaps in it. Nobody knows what fits then, so each time that the first is refused, the smallest call
//! with inputs gets a try.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;

use crate::completion::CallId;
use crate::system::sync::atomic::{AtomicUsize, Ordering};
use crate::system::sync::thread::{self, Thread};

/// The footprint of each device block that a call reads, by the block's address.
pub(crate) type Inputs = HashMap<u64, usize>;

/// What a call waits for.
pub(crate) struct Demand {
    pub(crate) bytes: usize,
    pub(crate) inputs: Inputs,
    /// Whether the call lacked memory. Otherwise it has only met the queue.
    pub(crate) was_short: bool,
    /// Whether the call stays first until it has ended. Otherwise it leaves once it has its first memory.
    pub(crate) stays_first: bool,
    /// Whether the call was refused in its turn although the budget had room.
    pub(crate) was_refused_with_room: bool,
}

struct Waiter {
    call: CallId,
    thread: Thread,
    arrival: u64,
    demand: Demand,
}

pub(crate) struct WaitQueue {
    budget: usize,
    waiters: Mutex<Waiters>,
    /// The number of waiters, kept outside the lock so that an empty queue costs a call nothing.
    len: AtomicUsize,
}

#[derive(Default)]
struct Waiters {
    in_order: VecDeque<Waiter>,
    arrivals: u64,
    /// The number of waiters that hold each block as an input.
    holders: HashMap<u64, usize>,
    /// The footprint of all those blocks.
    held: usize,
}

/// A call's place in a queue. The call keeps its time of arrival until it drops this, even once it is
/// served.
pub(crate) struct QueuePlace<'a> {
    queue: &'a WaitQueue,
    call: CallId,
    arrival: Option<u64>,
}

impl WaitQueue {
    pub(super) fn new(budget: usize) -> Self {
        Self { budget, waiters: Mutex::default(), len: AtomicUsize::new(0) }
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(Ordering::SeqCst)
    }

    /// Returns a place for the call, which is in the queue only once it has [joined](QueuePlace::join).
    pub(crate) fn place(&self, call: CallId) -> QueuePlace<'_> {
        QueuePlace { queue: self, call, arrival: None }
    }

    /// Returns whether the waiters' own inputs keep them from being served. Where the budget has room,
    /// the inputs are blamed only if they take most of it.
    pub(crate) fn is_deadlocked(&self) -> bool {
        let waiters = self.waiters.lock();
        let first = waiters.in_order.front();
        let was_refused = first.is_some_and(|first| first.demand.was_refused_with_room);
        waiters.is_first_blocked(self.budget) || (was_refused && waiters.held > self.budget / 2)
    }

    /// Returns whether no other call is ahead of this one.
    pub(crate) fn is_turn_of(&self, call: CallId) -> bool {
        self.turn_of(call).is_some()
    }

    /// Returns `None` if another call is ahead of this one. Otherwise it returns the bytes that this call
    /// must take at once, because it leaves the queue as it takes any.
    pub(super) fn turn_of(&self, call: CallId) -> Option<usize> {
        if self.len() == 0 {
            return Some(0);
        }
        match self.waiters.lock().in_order.front() {
            Some(first) if first.call != call => None,
            Some(first) if !first.demand.stays_first => Some(first.demand.bytes),
            _ => Some(0),
        }
    }

    /// Returns whether the waiters have only met the queue, and `spare` bytes serve them all. A later call
    /// then need not join them. If it did, a steady load would keep the queue from ever emptying.
    pub(super) fn is_only_draining(&self, spare: usize) -> bool {
        let waiters = self.waiters.lock();
        let mut demands = waiters.in_order.iter().map(|waiter| &waiter.demand);
        let leave =
            |spare: usize, it: &Demand| spare.checked_sub(it.bytes).filter(|_| !it.was_short);
        demands.try_fold(spare, leave).is_some()
    }

    /// Returns the bytes that this call waits for, if it is in the queue.
    pub(super) fn asked_by(&self, call: CallId) -> Option<usize> {
        let waiters = self.waiters.lock();
        waiters.position(call).map(|position| waiters.in_order[position].demand.bytes)
    }

    /// Call this after the memory is free, so that a call that joins meanwhile either sees it or is woken.
    pub(super) fn wake_first(&self) {
        if self.len() > 0 {
            self.waiters.lock().wake_first();
        }
    }

    /// Takes a call that has its first memory out of the queue, unless it [stays](Demand::stays_first).
    pub(super) fn note_served(&self, call: CallId) {
        if self.len() == 0 {
            return;
        }
        self.update(|waiters| {
            if waiters.position(call).is_some_and(|at| !waiters.in_order[at].demand.stays_first) {
                waiters.remove(call);
            }
        });
    }

    fn update(&self, change: impl FnOnce(&mut Waiters)) {
        let mut waiters = self.waiters.lock();
        change(&mut waiters);
        waiters.break_deadlock(self.budget);
        self.len.store(waiters.in_order.len(), Ordering::SeqCst);
        waiters.wake_first();
    }
}

impl QueuePlace<'_> {
    /// Puts the call in the queue, to be woken on this thread. A call that has had its turn, and needs
    /// more than it knew, gets the place of its first arrival back.
    pub(crate) fn join(&mut self, demand: Demand) {
        self.queue.update(|waiters| {
            let may_be_passed = self.arrival.is_some() && demand.was_refused_with_room;
            let bytes = demand.bytes;
            waiters.arrivals += 1;
            let arrival = *self.arrival.get_or_insert(waiters.arrivals);
            waiters.remove(self.call);
            waiters.insert(Waiter { call: self.call, thread: thread::current(), arrival, demand });
            if may_be_passed {
                waiters.let_smallest_holder_pass(bytes);
            }
        });
    }

    pub(crate) fn has_joined(&self) -> bool {
        self.arrival.is_some()
    }

    /// Gives up the place and the time of arrival.
    pub(crate) fn leave(&mut self) {
        if self.arrival.take().is_some() {
            self.queue.update(|waiters| waiters.remove(self.call));
        }
    }
}

impl Drop for QueuePlace<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Waiters {
    fn position(&self, call: CallId) -> Option<usize> {
        self.in_order.iter().position(|waiter| waiter.call == call)
    }

    fn wake_first(&self) {
        if let Some(first) = self.in_order.front() {
            first.thread.unpark();
        }
    }

    /// Inserts a waiter before the first one that arrived later.
    fn insert(&mut self, waiter: Waiter) {
        for (&block, &bytes) in &waiter.demand.inputs {
            let holders = self.holders.entry(block).or_default();
            *holders += 1;
            if *holders == 1 {
                self.held += bytes;
            }
        }
        let later = self.in_order.iter().position(|other| other.arrival > waiter.arrival);
        self.in_order.insert(later.unwrap_or(self.in_order.len()), waiter);
    }

    fn remove(&mut self, call: CallId) {
        let Some(waiter) = self.position(call).and_then(|at| self.in_order.remove(at)) else {
            return;
        };
        for (block, bytes) in waiter.demand.inputs {
            match self.holders.remove(&block) {
                Some(holders @ 2..) => _ = self.holders.insert(block, holders - 1),
                _ => self.held -= bytes,
            }
        }
    }

    fn is_first_blocked(&self, budget: usize) -> bool {
        let room = budget.saturating_sub(self.held);
        self.in_order.front().is_some_and(|first| first.demand.bytes > room)
    }

    fn break_deadlock(&mut self, budget: usize) {
        if self.is_first_blocked(budget) {
            let room = budget.saturating_sub(self.held);
            let can_go = |it: &Waiter| !it.demand.inputs.is_empty() && it.demand.bytes <= room;
            self.move_to_front(self.in_order.iter().position(can_go));
        }
    }

    /// Gives a try to the waiter with inputs that asks for least, if that is less than `bytes`.
    fn let_smallest_holder_pass(&mut self, bytes: usize) {
        let demands = self.in_order.iter().map(|waiter| &waiter.demand).enumerate();
        let smaller = demands.filter(|(_, it)| !it.inputs.is_empty() && it.bytes < bytes);
        self.move_to_front(smaller.min_by_key(|(_, it)| it.bytes).map(|(position, _)| position));
    }

    fn move_to_front(&mut self, position: Option<usize>) {
        if let Some(waiter) = position.and_then(|at| self.in_order.remove(at)) {
            self.in_order.push_front(waiter);
        }
    }
}
