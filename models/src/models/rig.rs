//! The pools and their reaper on the fake driver, with blocks that are entered in that driver's ledgers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use super::ledger::{Entry, Ledger};
use crate::call::Call;
use crate::completion::{CallOptions, Fence, Health};
use crate::driver::{Fake, SharedDriver};
use crate::error::{Error, MemoryKind, Result};
use crate::memory::{Accountant, DeviceBlock, HostBlock, Permit, Pinning, Pools, ProcessBudgets};
use crate::settings::Settings;
use crate::system::{MAPPED, PAGE, Workers};
use crate::tuning::Tuning;

pub(super) struct Rig {
    pub(super) pools: Pools,
    pub(super) driver: SharedDriver,
    health: Health,
    balance: Arc<Balance>,
}

/// A block that a model holds. Its entry leaves the ledger before the block returns to its pool.
pub(super) struct Held<Block> {
    entry: Entry,
    block: Block,
}

/// An accountant that grants everything, and notes whether a kind ever passes its budget.
struct Balance {
    budget: usize,
    device: AtomicUsize,
    host: AtomicUsize,
    /// This is a flag because the pools would catch a panic.
    has_passed_budget: AtomicBool,
}

impl Balance {
    fn new(budget: usize) -> Self {
        Self { budget, device: 0.into(), host: 0.into(), has_passed_budget: false.into() }
    }

    fn of(&self, memory: MemoryKind) -> &AtomicUsize {
        if memory == MemoryKind::Device { &self.device } else { &self.host }
    }
}

impl Accountant for Balance {
    fn try_grow(&self, memory: MemoryKind, bytes: usize) -> bool {
        let after = self.of(memory).fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.has_passed_budget.fetch_or(after > self.budget, Ordering::Relaxed);
        true
    }

    fn shrink(&self, memory: MemoryKind, bytes: usize) {
        // A real accountant takes time, in which other threads run.
        thread::yield_now();
        self.of(memory).fetch_sub(bytes, Ordering::Relaxed);
    }
}

impl Rig {
    /// Makes pools in which the device and the host each have `pages`. Half of the host's may be pinned.
    pub(super) fn new(pages: usize) -> Self {
        let budget = pages * PAGE;
        let settings = Settings {
            packing: false,
            streams: 1,
            threads: 1,
            staging_bytes: 0,
            pinned_budget: budget / 2,
            host_budget: budget,
            device_budget: budget,
            has_device_budget: true,
            device_cache: PAGE,
            idle_time: Duration::from_secs(2),
            memory_limit: budget,
        };
        let tuning = Tuning { disruptive_pin: PAGE, ..Tuning::standard() };
        MAPPED.set(Ledger::new("mapped memory", budget));
        let driver: SharedDriver = Arc::new(Fake::new(&settings));
        let balance = Arc::new(Balance::new(budget));
        let budgets = ProcessBudgets { process: Arc::default(), host: budget, pinned: budget / 2 };
        let pools =
            Pools::new(&driver, &settings, &tuning, &budgets, Some(balance.clone())).unwrap();
        Self { pools, driver, health: Health::new(), balance }
    }

    /// Runs an attempt in the retry loop of a new call.
    pub(super) fn call<T>(
        &self,
        options: &CallOptions,
        mut attempt: impl FnMut(&mut Permit) -> Result<T>,
    ) -> Result<T> {
        Call::new(options.clone())
            .run(&self.pools, &self.health, None, |call| attempt(&mut call.permit))
    }

    /// Runs an attempt as a call that does not wait for memory.
    pub(super) fn at_once<T>(&self, attempt: impl FnMut(&mut Permit) -> Result<T>) -> Result<T> {
        self.call(&CallOptions::default(), attempt)
    }

    pub(super) fn on_device(&self, permit: &mut Permit, len: usize) -> Result<Held<DeviceBlock>> {
        let block = self.pools.device.allocate(permit, len, None)?;
        let start = block.address() as usize;
        Ok(Held { entry: self.driver.fake().device_in_use.enter(start..start + len), block })
    }

    pub(super) fn on_host(
        &self,
        permit: &mut Permit,
        lens: &[usize],
        pinning: Pinning,
    ) -> Result<Vec<Held<HostBlock>>> {
        let hold = |(position, block): (usize, HostBlock)| {
            let range = block.address()..block.address() + lens[position];
            let held = Held { entry: self.driver.fake().host_in_use.enter(range), block };
            held.check(&self.driver);
            held
        };
        let claim =
            self.pools.host.claim(permit, lens.iter().copied(), pinning, &|_| false, &Workers)?;
        let blocks: Vec<_> = claim.flatten().map(hold).collect();
        assert_eq!(blocks.len(), lens.len());
        Ok(blocks)
    }

    /// Drops the block while a kernel uses its memory. Returns a function that ends the kernel.
    pub(super) fn drop_under_kernel(&self, held: Held<DeviceBlock>) -> impl FnOnce() + use<> {
        let Held { entry, block } = held;
        let driver = self.driver.clone();
        let stream = driver.fake().start_kernel();
        let fence = Fence::record(&driver, &stream).unwrap();
        if super::maybe() {
            block.read_until(&fence)
        } else {
            block.written_until(&fence)
        }
        move || {
            drop(entry);
            driver.fake().end_kernel(&stream);
        }
    }

    /// Drops the pools and `late` at the same time, and waits until all memory is back.
    pub(super) fn end_at_zero(self, late: impl Send) {
        let Self { pools, driver, balance, .. } = self;
        assert_eq!(pools.waiters(), 0);
        thread::scope(|scope| {
            scope.spawn(|| drop(late));
            drop(pools);
        });
        // The reaper may outlive the pools. If it never ends, this runs into the limit on steps.
        while Arc::strong_count(&balance) > 1 {
            thread::yield_now();
        }
        assert_eq!(MAPPED.with_borrow(Ledger::bytes), 0, "host memory is still mapped");
        let left = [&balance.device, &balance.host].map(|bytes| bytes.load(Ordering::Relaxed));
        assert_eq!(left, [0, 0], "the accountant is not at zero");
        let has_passed_budget = balance.has_passed_budget.load(Ordering::Relaxed);
        assert!(!has_passed_budget, "the accountant was asked for more than the budget");
        if let Ok(bytes) = driver.pool_bytes() {
            assert_eq!((bytes, driver.fake().pinned.bytes()), (0, 0), "the driver holds memory");
        }
    }
}

impl Held<DeviceBlock> {
    pub(super) fn drop_as_exported(self) {
        self.block.note_export();
    }
}

impl Held<HostBlock> {
    /// Asserts that the block is mapped, and pinned if and only if it says so.
    pub(super) fn check(&self, driver: &SharedDriver) {
        let range = &self.entry.range;
        assert_mapped(range);
        assert_eq!(driver.fake().pinned.covers(range), self.block.is_pinned());
    }
}

/// A host block that the device is done with, so that its region may be unpinned.
pub(super) struct Landed {
    range: Range<usize>,
    _block: HostBlock,
}

impl From<Held<HostBlock>> for Landed {
    fn from(Held { entry, mut block }: Held<HostBlock>) -> Self {
        let range = entry.range.clone();
        drop(entry);
        drop(block.take_lease());
        Self { range, _block: block }
    }
}

impl Drop for Landed {
    fn drop(&mut self) {
        assert_mapped(&self.range);
    }
}

fn assert_mapped(range: &Range<usize>) {
    let is_mapped = |byte: usize| MAPPED.with_borrow(|mapped| mapped.covers(&(byte..byte + 1)));
    let mut bytes = range.clone().step_by(PAGE).chain([range.end - 1]);
    assert!(bytes.all(is_mapped), "a live block is not mapped");
}

/// Returns what a call got, or `None` if memory was short. Any other failure panics.
pub(super) fn unless_short<T>(outcome: Result<T>) -> Option<T> {
    match outcome {
        Err(Error::OutOfMemory { .. }) => None,
        outcome => Some(outcome.unwrap()),
    }
}
