//! An application's own accounting grants or refuses each growth.

use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{panic, thread};

use arrow_schema::DataType;
use pinframe::{Accountant, Device, Error, MemoryKind};

use crate::support::oracle::assert_same_array;
use crate::support::rig::standard;
use crate::support::samples::{integers, to_ordinary_memory};
use crate::support::watch::{await_waiters, eventually, on_device, used};
use crate::support::{KIB, MIB, PATIENTLY};

type Rule = Arc<dyn Fn(MemoryKind, usize) -> bool + Send + Sync>;

#[derive(Default)]
struct Ledger {
    device: AtomicIsize,
    host: AtomicIsize,
    /// Hears of every change, with the balance after it. Without one, all is granted.
    rule: Mutex<Option<Rule>>,
}

impl Ledger {
    fn account(&self, memory: MemoryKind) -> &AtomicIsize {
        if memory == MemoryKind::Device { &self.device } else { &self.host }
    }

    fn balances(&self) -> (usize, usize) {
        (self.device.load(SeqCst) as usize, self.host.load(SeqCst) as usize)
    }

    fn obey(&self, rule: impl Fn(MemoryKind, usize) -> bool + Send + Sync + 'static) {
        *self.rule.lock().unwrap() = Some(Arc::new(rule));
    }

    fn allows(&self, memory: MemoryKind, change: isize) -> bool {
        let rule = self.rule.lock().unwrap().clone();
        rule.is_none_or(|rule| rule(memory, (self.account(memory).load(SeqCst) + change) as usize))
    }
}

impl Accountant for Ledger {
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        let granted = self.allows(memory, bytes as isize);
        if granted {
            self.account(memory).fetch_add(bytes as isize, SeqCst);
        }
        granted
    }

    fn shrink(&self, memory: MemoryKind, bytes: usize) {
        self.account(memory).fetch_sub(bytes as isize, SeqCst);
        self.allows(memory, 0);
    }
}

/// Runs `test`, after which the ledger must come back to zero.
fn with_ledger(test: fn(&Device, &Ledger)) {
    let ledger = Arc::new(Ledger::default());
    let shared = ledger.clone();
    on_device(standard().accountant(ledger.clone()), move |device, _| {
        test(device, &shared);
        shared.obey(|_, _| true);
    });
    eventually("the ledger balances", || ledger.balances() == (0, 0));
}

#[track_caller]
fn assert_refused<T>(outcome: pinframe::Result<T>, of: MemoryKind) {
    let error = outcome.err().expect("a refusal");
    let expected =
        matches!(error, Error::OutOfMemory { memory, can_fit: true, .. } if memory == of);
    assert!(expected, "{error:?}");
}

fn keep_busy(device: &Device) {
    for bytes in [KIB + 8, 3 * MIB] {
        let source = integers(1, bytes);
        drop(device.upload_async(&source));
        let resident = device.upload(&source).unwrap();
        device.cast_lossy(&resident, &DataType::Float32).unwrap();
        device.cast(&resident, &DataType::Int8).unwrap_err();
        device.download_with(&resident, &to_ordinary_memory()).unwrap();
        assert_same_array(&device.download_async(&resident).wait().unwrap(), &source);
    }
}

#[test]
fn it_knows_the_device_memory_in_use_and_all_host_memory_that_is_mapped() {
    with_ledger(|device, ledger| {
        let agrees = || {
            let statistics = device.statistics();
            let mapped = statistics.host.used + statistics.host.cached;
            ledger.balances() == (statistics.device.used, mapped)
        };
        assert!(agrees() && ledger.balances().1 > 0);
        let _kept = device.upload(&integers(1, 520)).unwrap();
        assert_eq!((ledger.balances().0, used(device).0), (1_024, 1_024));
        keep_busy(device);
        eventually("the ledger agrees", agrees);
        device.trim().unwrap();
        eventually("the ledger agrees after a trim", agrees);
    });
}

#[test]
fn a_refusal_or_a_panic_is_a_shortage_that_passes() {
    with_ledger(|device, ledger| {
        let source = integers(1, 2 * MIB);
        let resident = device.upload(&source).unwrap();
        let rules: [fn(MemoryKind, usize) -> bool; 2] =
            [|_, _| false, |_, _| panic::resume_unwind(Box::new("on purpose"))];
        for rule in rules {
            ledger.obey(rule);
            assert_refused(device.upload(&source), MemoryKind::Device);
            assert_refused(device.allocate::<u8>(1), MemoryKind::Device);
            assert_refused(device.download_async(&resident).wait(), MemoryKind::Host);
        }
        assert_refused(device.allocate::<u8>(100 * MIB), MemoryKind::Device);
        assert!(device.statistics().device.peak < 100 * MIB);
        // The rule still panics, now in `shrink`.
        drop(resident);
        eventually("the column is given back", || ledger.balances().0 == 0);
        ledger.obey(|_, _| true);
        keep_busy(device);
    });
}

#[test]
fn the_host_cache_is_released_before_a_refusal_counts() {
    with_ledger(|device, ledger| {
        let limit = ledger.balances().1 + 7 * MIB;
        ledger.obey(move |memory, balance| memory == MemoryKind::Device || balance <= limit);
        for bytes in [4 * MIB, 6 * MIB] {
            let source = integers(1, bytes);
            assert_same_array(&device.download(&device.upload(&source).unwrap()).unwrap(), &source);
        }
    });
}

#[test]
fn a_refused_call_gains_by_a_table_that_another_has_just_spilled() {
    with_ledger(|device, ledger| {
        let table = device.spillable(device.upload(&integers(1, 4 * MIB)).unwrap()).unwrap();
        device.trim().unwrap();
        let (other, is_first) = (device.clone(), AtomicBool::new(true));
        ledger.obey(move |memory, balance| {
            let fits = memory != MemoryKind::Device || balance <= 5 * MIB;
            // It stands for a thread that runs between this refusal and the search for a table.
            if !fits && is_first.swap(false, SeqCst) {
                thread::scope(|scope| {
                    scope.spawn(|| {
                        other.allocate::<u8>(2 * MIB).and_then(|_| other.trim()).unwrap()
                    });
                });
            }
            fits
        });
        device.allocate::<u8>(2 * MIB).unwrap();
        assert!(!table.is_on_device());
    });
}

#[test]
fn a_waiter_asks_again_until_it_is_granted() {
    with_ledger(|device, ledger| {
        let (device, source) = (device.when_short(PATIENTLY), integers(1, 2 * MIB));
        let resident = device.upload(&source).unwrap();
        ledger.obey(|_, _| false);
        let (upload, download) = (device.upload_async(&source), device.download_async(&resident));
        await_waiters(&device, 2);
        ledger.obey(|_, _| true);
        upload.wait().unwrap();
        assert_same_array(&download.wait().unwrap(), &source);
    });
}

/// Grants up to a limit of device memory, and is slow to note a release.
struct Slow {
    room: AtomicUsize,
    has_begun_to_shrink: AtomicBool,
}

impl Accountant for Slow {
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        memory != MemoryKind::Device
            || self.room.fetch_update(SeqCst, SeqCst, |room| room.checked_sub(bytes)).is_ok()
    }

    fn shrink(&self, memory: MemoryKind, bytes: usize) {
        if memory == MemoryKind::Device {
            self.has_begun_to_shrink.store(true, SeqCst);
            thread::sleep(Duration::from_millis(100));
            self.room.fetch_add(bytes, SeqCst);
        }
    }
}

#[test]
fn it_hears_of_a_release_before_it_is_asked_for_those_bytes_again() {
    const BUDGET: usize = 32 * MIB;
    let slow = Arc::new(Slow { room: BUDGET.into(), has_begun_to_shrink: false.into() });
    on_device(standard().device_budget(BUDGET).accountant(slow.clone()), move |device, _| {
        let first = device.allocate::<u8>(BUDGET).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                drop(first);
                device.trim().unwrap();
            });
            eventually("the release begins", || slow.has_begun_to_shrink.load(SeqCst));
            device.allocate::<u8>(BUDGET).unwrap();
        });
    });
}

#[test]
fn a_device_whose_ring_is_refused_does_not_open() {
    let ledger = Arc::new(Ledger::default());
    ledger.obey(|_, _| false);
    assert_refused(standard().accountant(ledger.clone()).build(), MemoryKind::Host);
    assert_eq!(ledger.balances(), (0, 0));
}
