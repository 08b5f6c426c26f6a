//! A device that only tracks address ranges, and panics at a misuse of them.

#[path = "../../../src/driver/handles.rs"]
mod handles;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use handles::{Event, Stream};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result};
use crate::models::ledger::{Entry, Ledger};
use crate::settings::Settings;

pub(crate) type SharedDriver = Arc<dyn Driver>;

pub(crate) const OUT_OF_MEMORY: i32 = 2;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Upload,
    Download,
}

pub(crate) struct StreamId(usize);

pub(crate) struct EventId(usize);

impl EventId {
    pub(crate) fn handle(&self) -> usize {
        self.0
    }
}

pub(crate) struct DeviceInfo;

impl DeviceInfo {
    /// The device is endless, so only the budget is ever short.
    pub(crate) fn total_memory(&self) -> usize {
        usize::MAX
    }
}

/// pinframe's files expect a trait of this name. There is only one driver here, so its methods are defined
/// on the trait object.
pub(crate) trait Driver: Send + Sync {
    fn fake(&self) -> &Fake;
}

pub(crate) struct Fake {
    /// The device memory that the models hold, or that their kernels use.
    pub(crate) device_in_use: Ledger,
    pub(crate) host_in_use: Ledger,
    pub(crate) pinned: Ledger,
    allocated: Ledger,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Whether each stream has a kernel running. No stream ever runs a second one.
    is_busy: Vec<bool>,
    /// The stream on which each event was recorded.
    events: Vec<Option<usize>>,
    allocations: BTreeMap<u64, Entry>,
    pins: BTreeMap<usize, Entry>,
    pool_bytes: usize,
    most_allocated: usize,
    refuses_pins: bool,
    is_lost: bool,
}

impl State {
    fn has_passed(&self, event: &EventId) -> bool {
        self.events[event.0].is_none_or(|stream| !self.is_busy[stream])
    }
}

impl Fake {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            device_in_use: Ledger::new("device memory in use", settings.device_budget),
            host_in_use: Ledger::new("host memory in use", settings.host_budget),
            pinned: Ledger::new("pinned memory", settings.pinned_budget),
            allocated: Ledger::new("allocated device memory", usize::MAX),
            state: Mutex::default(),
            changed: Condvar::default(),
        }
    }

    /// Makes a new stream with a kernel that runs until [`Self::end_kernel`].
    pub(crate) fn start_kernel(&self) -> StreamId {
        let mut state = self.state.lock();
        state.is_busy.push(true);
        StreamId(state.is_busy.len() - 1)
    }

    pub(crate) fn end_kernel(&self, stream: &StreamId) {
        self.state.lock().is_busy[stream.0] = false;
        self.changed.notify_all();
    }

    pub(crate) fn most_allocated(&self) -> usize {
        self.state.lock().most_allocated
    }

    pub(crate) fn refuse_pins(&self) {
        self.state.lock().refuses_pins = true;
    }

    pub(crate) fn lose(&self) {
        self.state.lock().is_lost = true;
        self.changed.notify_all();
    }

    /// Starts a driver call, which fails if the device is lost.
    fn call(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.state.lock();
        if state.is_lost {
            return Err(Error::DeviceLost { call: "any", code: 700, name: "lost".into() });
        }
        Ok(state)
    }
}

impl Driver for Fake {
    fn fake(&self) -> &Fake {
        self
    }
}

impl dyn Driver + '_ {
    pub(crate) fn info(&self) -> &DeviceInfo {
        &DeviceInfo
    }

    pub(crate) fn create_stream(&self, _is_urgent: bool) -> Result<StreamId> {
        let mut state = self.fake().call()?;
        state.is_busy.push(false);
        Ok(StreamId(state.is_busy.len() - 1))
    }

    pub(crate) unsafe fn destroy_stream(&self, _: &StreamId) {}

    /// The pools wait only for their own stream, which runs no kernel.
    pub(crate) fn synchronize(&self, _: &StreamId) -> Result<()> {
        self.fake().call().map(drop)
    }

    pub(crate) fn create_event(&self) -> Result<EventId> {
        let mut state = self.fake().call()?;
        state.events.push(None);
        Ok(EventId(state.events.len() - 1))
    }

    pub(crate) unsafe fn destroy_event(&self, _: &EventId) {}

    pub(crate) fn record(&self, event: &EventId, stream: &StreamId) -> Result<()> {
        self.fake().call()?.events[event.0] = Some(stream.0);
        Ok(())
    }

    /// No model runs a kernel beside an export, so the event has nothing to wait for.
    pub(crate) fn record_all(&self, _: &EventId) -> Result<()> {
        self.fake().call().map(drop)
    }

    pub(crate) fn can_record_all(&self) -> bool {
        true
    }

    pub(crate) fn stream_wait(&self, _: &StreamId, _: &EventId) -> Result<()> {
        unreachable!("no model orders streams")
    }

    pub(crate) fn wait_event(&self, event: &EventId) -> Result<()> {
        let is_pending = |state: &mut State| !state.is_lost && !state.has_passed(event);
        self.fake().changed.wait_while(&mut self.fake().call()?, is_pending);
        self.fake().call().map(drop)
    }

    pub(crate) fn has_passed(&self, event: &EventId) -> Result<bool> {
        Ok(self.fake().call()?.has_passed(event))
    }

    pub(crate) fn allocate(&self, len: usize, _: &StreamId) -> Result<u64> {
        let mut state = self.fake().call()?;
        let allocated = &self.fake().allocated;
        let entry = allocated.enter_anywhere(len);
        let address = entry.range.start as u64;
        state.allocations.insert(address, entry);
        state.pool_bytes = state.pool_bytes.max(allocated.bytes());
        state.most_allocated = state.most_allocated.max(allocated.bytes());
        Ok(address)
    }

    pub(crate) unsafe fn free(&self, address: u64, len: usize, _: &StreamId) -> Result<()> {
        let mut state = self.fake().call()?;
        let entry = state.allocations.remove(&address).expect("a live allocation");
        assert_eq!(entry.range.len(), len);
        assert!(!self.fake().device_in_use.touches(&entry.range), "freed while in use");
        drop(entry);
        Ok(())
    }

    pub(crate) fn trim(&self, keep: usize) -> Result<()> {
        let mut state = self.fake().call()?;
        state.pool_bytes = state.pool_bytes.min(keep).max(self.fake().allocated.bytes());
        Ok(())
    }

    pub(crate) fn pool_bytes(&self) -> Result<usize> {
        Ok(self.fake().call()?.pool_bytes)
    }

    pub(crate) fn free_bytes(&self) -> Result<usize> {
        Ok(self.info().total_memory() - self.pool_bytes()?)
    }

    pub(crate) fn admit_foreign(&self, _: Range<u64>) -> Result<()> {
        Ok(())
    }

    pub(crate) fn dismiss_foreign(&self, _: Range<u64>, release: &mut dyn FnMut()) {
        release();
    }

    pub(crate) unsafe fn pin(&self, address: usize, len: usize) -> Result<()> {
        let mut state = self.fake().call()?;
        if state.refuses_pins {
            return Err(Error::Driver { call: "pin", code: OUT_OF_MEMORY, name: "full".into() });
        }
        state.pins.insert(address, self.fake().pinned.enter(address..address + len));
        Ok(())
    }

    pub(crate) unsafe fn unpin(&self, address: usize) -> Result<()> {
        let mut state = self.fake().call()?;
        let entry = state.pins.remove(&address).expect("a pinned region");
        assert!(!self.fake().host_in_use.touches(&entry.range), "unpinned while in use");
        drop(entry);
        Ok(())
    }
}
