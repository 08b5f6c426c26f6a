//! A completion resolves once, after all its tickets, and wakes whoever polled it last.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use super::{maybe, one_of};
use crate::completion::{CallOptions, Cancellation, Completion, Ticket, Transfer};
use crate::error::{Error, Result};

/// A counter that is not shuttle's atomic, because a look at it must not change the schedule.
#[derive(Clone, Default)]
struct Count(Arc<AtomicUsize>);

impl Count {
    fn add(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

/// A value that counts its own release, which takes long enough for other threads to run.
struct Memory(Count);

impl Drop for Memory {
    fn drop(&mut self) {
        thread::yield_now();
        self.0.add();
    }
}

struct Task {
    thread: Thread,
    wakes: Count,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.wakes.add();
        self.thread.unpark();
    }
}

/// Polls up to three times without being woken, with a new waker each time. It then waits until the last
/// waker is woken, and the next poll must be ready.
fn drive<T>(mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
    let mut poll_anew = || {
        let wakes = Count::default();
        let waker = Waker::from(Arc::new(Task { thread: thread::current(), wakes: wakes.clone() }));
        (poll(&mut Context::from_waker(&waker)), wakes)
    };
    let mut wakes = Count::default();
    for _ in 0..one_of(&[1, 2, 3]) {
        match poll_anew() {
            (Poll::Ready(output), _) => return output,
            (Poll::Pending, latest) => wakes = latest,
        }
    }
    while wakes.get() == 0 {
        thread::park();
    }
    let (Poll::Ready(output), _) = poll_anew() else { panic!("woken before the outcome") };
    assert_eq!(wakes.get(), 1);
    output
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Success,
    Failure,
    Dropped,
}

impl Ending {
    fn any() -> Self {
        one_of(&[Self::Success, Self::Success, Self::Failure, Self::Dropped])
    }

    fn end(self, ticket: Ticket) {
        match self {
            Self::Success => ticket.end(Ok(())),
            Self::Failure => ticket.end(Err(Error::WrongDevice)),
            Self::Dropped => drop(ticket),
        }
    }

    fn of<T>(outcome: &Result<T>) -> Self {
        match outcome {
            Ok(_) => Self::Success,
            Err(Error::WrongDevice) => Self::Failure,
            Err(Error::Internal { .. }) => Self::Dropped,
            Err(other) => panic!("nobody failed with {other}"),
        }
    }
}

/// Three tickets hold memory, and end, fail or are dropped, while a waiter and a watcher look on.
pub fn tickets() {
    let (completion, first) = Completion::new(None);
    let endings = [(); 3].map(|()| Ending::any());
    let watcher = completion.watcher();
    let released = Count::default();
    let continued = Count::default();
    thread::scope(|scope| {
        for (ticket, ending) in [first.split(), first.split(), first].into_iter().zip(endings) {
            let released = &released;
            scope.spawn(move || {
                ticket.hold(Arc::new(Memory(released.clone())));
                thread::yield_now();
                assert_eq!(released.get(), 0, "memory was released under a live ticket");
                ending.end(ticket);
            });
        }
        let seen = released.clone();
        let continued = continued.clone();
        scope.spawn(|| {
            watcher.when_done(move || {
                assert_eq!(seen.get(), 3, "the watcher ran before memory was released");
                continued.add();
            })
        });
        let outcome =
            if maybe() { completion.wait() } else { drive(|context| completion.poll(context)) };
        assert_eq!(released.get(), 3, "the waiter woke before memory was released");
        match Ending::of(&outcome) {
            Ending::Success => assert!(endings == [Ending::Success; 3], "a failure was lost"),
            failure => assert!(endings.contains(&failure)),
        }
    });
    assert_eq!(continued.get(), 1);
}

/// The tickets hear of a cancellation or of a dropped completion, and keep their memory meanwhile.
pub fn cancellation() {
    let cancellation = Arc::new(Cancellation::default());
    let released = Count::default();
    let (completion, first) = Completion::new(Some(cancellation.clone()));
    first.hold(Arc::new(Memory(released.clone())));
    let work = |ticket: Ticket| {
        while ticket.status().is_ok() {
            thread::yield_now();
        }
        assert_eq!(released.get(), 0, "memory was released under a live ticket");
        let status = ticket.status();
        ticket.end(status);
    };
    thread::scope(|scope| {
        for ticket in [first.split(), first] {
            scope.spawn(move || work(ticket));
        }
        if maybe() {
            return drop(completion);
        }
        scope.spawn(|| cancellation.set());
        assert!(matches!(drive(|context| completion.poll(context)), Err(Error::Cancelled)));
        assert_eq!(released.get(), 1, "the waiter woke before memory was released");
    });
    assert_eq!(released.get(), 1);
}

/// A transfer gives its result once, or is dropped, while its promise is fulfilled, fails or is
/// dropped. The result is released exactly once.
pub fn transfer() {
    let cancellation = Arc::new(Cancellation::default());
    let released = Count::default();
    let (mut transfer, promise) = Transfer::new(cancellation.clone());
    let ending = Ending::any();
    let options = CallOptions { cancellation: Some(cancellation), ..CallOptions::default() };
    let is_dropped = Count::default();
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::yield_now();
            if is_dropped.get() > 0 {
                assert!(options.check().is_err(), "dropping the transfer did not cancel the call");
            }
            match ending {
                Ending::Success => promise.fulfil(Ok(Memory(released.clone()))),
                Ending::Failure => promise.fulfil(Err(Error::WrongDevice)),
                Ending::Dropped => drop(promise),
            }
        });
        let mut poll = |context: &mut Context<'_>| Pin::new(&mut transfer).poll(context);
        let mut no_waker = Context::from_waker(Waker::noop());
        if maybe() {
            let outcome = drive(&mut poll);
            assert!(Ending::of(&outcome) == ending && released.get() == 0);
            assert!(matches!(poll(&mut no_waker), Poll::Ready(Err(_))), "a second result");
            drop(transfer);
            assert!(options.check().is_ok(), "a finished call was cancelled");
        } else {
            drop(maybe().then(|| poll(&mut no_waker)));
            drop(transfer);
            is_dropped.add();
        }
    });
    assert_eq!(released.get(), usize::from(ending == Ending::Success));
}
