//! Callers that wait for memory are served in order, and none is forgotten.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{clock, thread};

use super::rig::{Rig, unless_short};
use super::{maybe, one_of};
use crate::completion::{Cancellation, CallOptions, WhenShort};
use crate::error::{Error, MemoryKind, Result};
use crate::memory::Pinning;
use crate::system::PAGE;

const KINDS: [MemoryKind; 2] = [MemoryKind::Device, MemoryKind::Host];

/// The clock never gets there.
const FOR_EVER: Duration = Duration::MAX;

fn waiting(patience: Duration) -> CallOptions {
    CallOptions { when_short: WhenShort::WaitFor(patience), ..CallOptions::default() }
}

fn take(rig: &Rig, memory: MemoryKind, pages: usize, terms: &CallOptions) -> Result<Box<dyn Send>> {
    Ok(match memory {
        MemoryKind::Device => Box::new(rig.on_device(pages * PAGE, terms)?),
        _ => Box::new(rig.on_host(&[pages * PAGE], Pinning::Never)?),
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
/// Time stands still, so that the first in line's periodic look cannot hide a lost wake-up.
pub fn order() {
    let (rig, memory) = (Rig::new(2), one_of(&KINDS));
    let held = take(&rig, memory, 1, &CallOptions::default()).unwrap();
    let (served, cancellation) = (Mutex::new(Vec::new()), Arc::new(Cancellation::default()));
    let cancelled = one_of(&[None, Some(0), Some(1), Some(2)]);
    let call = |index: usize, pages: usize| {
        let cancellation = (cancelled == Some(index)).then(|| cancellation.clone());
        let terms = CallOptions { cancellation, ..waiting(FOR_EVER) };
        let note = |_: &_| served.lock().unwrap().push(index);
        match rig.patiently(&terms, || take(&rig, memory, pages, &terms).inspect(note)) {
            Err(Error::Cancelled) if cancelled == Some(index) => {}
            outcome => drop(outcome.unwrap()),
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| call(0, 2));
        until_waiting(&rig, 1);
        let impatient = take(&rig, memory, 1, &CallOptions::default());
        assert!(unless_short(impatient).is_none(), "a later caller passed the line");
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

/// A cancellation alone ends a wait, wherever it finds the caller. It may be that of the call which
/// started this one. Time stands still.
pub fn cancellation() {
    let (rig, memory) = (Rig::new(1), one_of(&KINDS));
    let held = take(&rig, memory, 1, &CallOptions::default()).unwrap();
    let cancellation = Arc::new(Cancellation::default());
    thread::scope(|scope| {
        scope.spawn(|| cancellation.set());
        let own =
            if maybe() { Cancellation::under(Some(&cancellation)) } else { cancellation.clone() };
        let terms = CallOptions { cancellation: Some(own), ..waiting(FOR_EVER) };
        let outcome = rig.patiently(&terms, || take(&rig, memory, 1, &terms));
        assert!(matches!(outcome, Err(Error::Cancelled)));
    });
    rig.end_at_zero(held);
}

/// Callers arrive in any order, while time passes and a kernel may hold memory back. Each is served,
/// or refused no earlier than its deadline.
pub fn deadlines() {
    clock::passing(|| {
        let (rig, memory) = (Rig::new(2), one_of(&KINDS));
        let held = rig.on_device(PAGE, &CallOptions::default()).unwrap();
        let call = || {
            let patience = one_of(&[Duration::ZERO, Duration::from_millis(7), FOR_EVER, FOR_EVER]);
            let (terms, pages, start) = (waiting(patience), one_of(&[1, 2]), Instant::now());
            let outcome = rig.patiently(&terms, || take(&rig, memory, pages, &terms));
            assert!(unless_short(outcome).is_some() || start.elapsed() >= patience);
        };
        thread::scope(|scope| {
            (0..3).for_each(|_| drop(scope.spawn(call)));
            if maybe() { drop(scope.spawn(rig.drop_under_kernel(held))) } else { drop(held) }
        });
        rig.end_at_zero(());
    });
}

/// Nobody else calls the driver, so the line has to find the loss by itself.
pub fn device_loss() {
    clock::passing(|| {
        let (rig, memory) = (Rig::new(1), one_of(&KINDS));
        let held = take(&rig, memory, 1, &CallOptions::default()).unwrap();
        let call = || {
            let terms = waiting(FOR_EVER);
            let outcome = rig.patiently(&terms, || take(&rig, memory, 1, &terms));
            assert!(matches!(outcome, Err(Error::DeviceLost { .. })));
        };
        thread::scope(|scope| {
            (0..2).for_each(|_| drop(scope.spawn(call)));
            rig.driver.fake().lose();
        });
        drop(held);
        rig.end_at_zero(());
    });
}
