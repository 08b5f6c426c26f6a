//! Callers that wait for memory are served in order, and none is forgotten.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{clock, thread};

use super::rig::{Rig, unless_short};
use super::{maybe, one_of};
use crate::completion::{CallOptions, Cancellation, WhenShort};
use crate::error::{Error, MemoryKind, Result};
use crate::memory::{Permit, Pinning};
use crate::system::PAGE;

const KINDS: [MemoryKind; 2] = [MemoryKind::Device, MemoryKind::Host];

/// The virtual clock never reaches the end of this wait.
const FOR_EVER: Duration = Duration::MAX;

fn waiting(longest: Duration) -> CallOptions {
    CallOptions { when_short: WhenShort::WaitFor(longest), ..CallOptions::default() }
}

fn take(rig: &Rig, memory: MemoryKind, pages: usize, permit: &mut Permit) -> Result<Box<dyn Send>> {
    Ok(match memory {
        MemoryKind::Device => Box::new(rig.on_device(permit, pages * PAGE)?),
        _ => Box::new(rig.on_host(permit, &[pages * PAGE], Pinning::Never)?),
    })
}

fn until_waiting(rig: &Rig, callers: usize) {
    while rig.pools.waiters() < callers {
        thread::yield_now();
    }
}

/// One of two pages is held. Callers ask for two, one and two, so the second would fit at once.
/// The last arrives as the page is dropped, and one may be cancelled meanwhile.
///
/// Time stands still, so that the first waiter's polling cannot hide a lost wake-up.
pub fn order() {
    let rig = Rig::new(2);
    let memory = one_of(&KINDS);
    let held = rig.at_once(|permit| take(&rig, memory, 1, permit)).unwrap();
    let served = Mutex::new(Vec::new());
    let cancellation = Arc::new(Cancellation::default());
    let cancelled = one_of(&[None, Some(0), Some(1), Some(2)]);
    let call = |index: usize, pages: usize| {
        let cancellation = (cancelled == Some(index)).then(|| cancellation.clone());
        let options = CallOptions { cancellation, ..waiting(FOR_EVER) };
        let outcome = rig.call(&options, |permit| {
            let taken = take(&rig, memory, pages, permit)?;
            served.lock().unwrap().push(index);
            Ok(taken)
        });
        match outcome {
            Err(Error::Cancelled) if cancelled == Some(index) => {}
            outcome => drop(outcome.unwrap()),
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| call(0, 2));
        until_waiting(&rig, 1);
        let latecomer = rig.at_once(|permit| take(&rig, memory, 1, permit));
        assert!(unless_short(latecomer).is_none(), "a later caller passed the queue");
        scope.spawn(|| call(1, 1));
        until_waiting(&rig, 2);
        scope.spawn(|| call(2, 2));
        scope.spawn(|| cancellation.set());
        drop(held);
    });
    let served = served.into_inner().unwrap();
    assert!(served.is_sorted(), "served in the order {served:?}");
    rig.end_at_zero(());
}

/// A cancellation alone ends a wait, wherever it finds the caller. The cancelled call may also be the
/// parent of the one that waits. Time stands still.
pub fn cancellation() {
    let rig = Rig::new(1);
    let memory = one_of(&KINDS);
    let held = rig.at_once(|permit| take(&rig, memory, 1, permit)).unwrap();
    let cancellation = Arc::new(Cancellation::default());
    thread::scope(|scope| {
        scope.spawn(|| cancellation.set());
        let own =
            if maybe() { Cancellation::under(Some(&cancellation)) } else { cancellation.clone() };
        let options = CallOptions { cancellation: Some(own), ..waiting(FOR_EVER) };
        let outcome = rig.call(&options, |permit| take(&rig, memory, 1, permit));
        assert!(matches!(outcome, Err(Error::Cancelled)));
    });
    rig.end_at_zero(held);
}

/// Callers arrive in any order, while time passes and a kernel may hold memory back. Each is served,
/// or refused no earlier than its deadline.
pub fn deadlines() {
    clock::passing(|| {
        let rig = Rig::new(2);
        let memory = one_of(&KINDS);
        let held = rig.at_once(|permit| rig.on_device(permit, PAGE)).unwrap();
        let call = || {
            let longest = one_of(&[Duration::ZERO, Duration::from_millis(7), FOR_EVER, FOR_EVER]);
            let options = waiting(longest);
            let pages = one_of(&[1, 2]);
            let start = Instant::now();
            let outcome = rig.call(&options, |permit| take(&rig, memory, pages, permit));
            assert!(unless_short(outcome).is_some() || start.elapsed() >= longest);
        };
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(call);
            }
            if maybe() { drop(scope.spawn(rig.drop_under_kernel(held))) } else { drop(held) }
        });
        rig.end_at_zero(());
    });
}

/// The device is lost while two callers wait. Nobody else calls the driver, so the waiters have to find the
/// loss themselves.
pub fn device_loss() {
    clock::passing(|| {
        let rig = Rig::new(1);
        let memory = one_of(&KINDS);
        let held = rig.at_once(|permit| take(&rig, memory, 1, permit)).unwrap();
        let call = || {
            let options = waiting(FOR_EVER);
            let outcome = rig.call(&options, |permit| take(&rig, memory, 1, permit));
            assert!(matches!(outcome, Err(Error::DeviceLost { .. })));
        };
        thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(call);
            }
            rig.driver.fake().lose();
        });
        drop(held);
        rig.end_at_zero(());
    });
}

/// A job that has its first memory takes more, although a caller is in the queue. That caller waits for the
/// job to end, so queueing behind it would deadlock. Time stands still.
pub fn nested_work() {
    let rig = Rig::new(2);
    let memory = MemoryKind::Device;
    thread::scope(|scope| {
        let job = rig.at_once(|permit| {
            let first = take(&rig, memory, 1, permit)?;
            scope.spawn(|| {
                rig.call(&waiting(FOR_EVER), |it| take(&rig, memory, 2, it)).map(drop).unwrap()
            });
            until_waiting(&rig, 1);
            Ok((first, take(&rig, memory, 1, permit)?))
        });
        assert!(job.is_ok(), "a job had to queue behind a caller that waits for it");
    });
    rig.end_at_zero(());
}
