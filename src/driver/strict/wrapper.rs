//! The driver that a [`Strict`](super::Strict) puts in front of the real one.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::rules::Clock;
use super::{Call, StrictState};
use crate::driver::{
    Access, DeviceInfo, Direction, Driver, EventId, Launch, Module, Peer, SharedDriver, Span,
    StreamId,
};
use crate::error::{Error, Result};

const FRESH_POISON: u8 = 0xA5;
const FREED_POISON: u8 = 0xDD;

pub(super) struct Wrapper {
    pub(super) driver: SharedDriver,
    pub(super) state: Arc<Mutex<StrictState>>,
}

impl Wrapper {
    /// The lock is held across the call, so that the rules see calls in the driver's order.
    fn admit(&self, call: Call) -> Result<MutexGuard<'_, StrictState>> {
        let mut state = self.state.lock();
        state.admit(call).map(|()| state)
    }

    /// Admits a call that uses this range of the device.
    fn touch(
        &self,
        call: Call,
        address: u64,
        len: usize,
        stream: &StreamId,
    ) -> Result<MutexGuard<'_, StrictState>> {
        let mut state = self.admit(call)?;
        let now = state.rules.step(stream.0);
        let verdict = state.rules.touch(address, len, &now);
        state.enforce(verdict).map(|()| state)
    }

    /// A lost GPU runs nothing more. The driver underneath is healthy, so for the same effect a
    /// call that waits or releases still does so before it reports the loss.
    fn even_if_lost(&self, call: Call, action: impl FnOnce() -> Result<()>) -> Result<()> {
        let admitted = self.state.lock().admit(call);
        if matches!(admitted, Ok(()) | Err(Error::DeviceLost { .. })) {
            action()?;
        }
        admitted
    }

    fn wait(&self, call: Call, work: Clock, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        self.note_wait();
        while self.state.lock().is_held() {
            thread::sleep(Duration::from_micros(200));
        }
        self.even_if_lost(call, || wait().map(|()| self.state.lock().rules.saw_finish(&work)))
    }
}

impl Driver for Wrapper {
    fn info(&self) -> &DeviceInfo {
        self.driver.info()
    }

    fn create_stream(&self, is_urgent: bool) -> Result<StreamId> {
        let mut state = self.admit(Call::CreateStream)?;
        let stream = self.driver.create_stream(is_urgent)?;
        state.streams += 1;
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: &StreamId) {
        // Its clock stays, in case the driver gives the same name to another.
        self.state.lock().streams -= 1;
        // SAFETY: the caller's promise.
        unsafe { self.driver.destroy_stream(stream) };
    }

    unsafe fn borrow_stream(&self, handle: usize) -> Result<StreamId> {
        // SAFETY: the caller's promise.
        unsafe { self.driver.borrow_stream(handle) }
    }

    fn synchronize(&self, stream: &StreamId) -> Result<()> {
        let work = self.state.lock().rules.step(stream.0);
        self.wait(Call::Synchronize, work, || self.driver.synchronize(stream))
    }

    fn create_event(&self) -> Result<EventId> {
        let mut state = self.admit(Call::CreateEvent)?;
        let event = self.driver.create_event()?;
        state.rules.events.insert(event.0, Clock::default());
        Ok(event)
    }

    unsafe fn destroy_event(&self, event: &EventId) {
        self.state.lock().rules.events.remove(&event.0);
        // SAFETY: the caller's promise.
        unsafe { self.driver.destroy_event(event) };
    }

    fn record(&self, event: &EventId, stream: &StreamId) -> Result<()> {
        let mut state = self.admit(Call::Record)?;
        let work = state.rules.step(stream.0);
        state.rules.events.insert(event.0, work);
        self.driver.record(event, stream)
    }

    fn record_all(&self, event: &EventId) -> Result<()> {
        drop(self.admit(Call::Record)?);
        self.driver.record_all(event)
    }

    fn can_record_all(&self) -> bool {
        self.driver.can_record_all()
    }

    unsafe fn borrow_event(&self, handle: usize) -> Result<EventId> {
        // SAFETY: the caller's promise.
        unsafe { self.driver.borrow_event(handle) }
    }

    fn prefetch(&self, address: u64, len: usize, to: Direction, stream: &StreamId) -> Result<()> {
        let _in_order = self.touch(Call::Prefetch, address, len, stream)?;
        self.driver.prefetch(address, len, to, stream)
    }

    fn as_peer(&self) -> Peer {
        self.driver.as_peer()
    }

    fn can_copy_from(&self, peer: &Peer) -> bool {
        self.admit(Call::ReachPeer).is_ok() && self.driver.can_copy_from(peer)
    }

    unsafe fn copy_from_peer(
        &self,
        peer: &Peer,
        from: u64,
        to: u64,
        len: usize,
        stream: &StreamId,
    ) -> Result<()> {
        let _in_order = self.touch(Call::CopyFromPeer, to, len, stream)?;
        // SAFETY: the caller's promise.
        unsafe { self.driver.copy_from_peer(peer, from, to, len, stream) }
    }

    fn is_on_device(&self, address: u64) -> Result<bool> {
        self.driver.is_on_device(address)
    }

    fn stream_wait(&self, stream: &StreamId, event: &EventId) -> Result<()> {
        let mut state = self.admit(Call::StreamWait)?;
        state.rules.stream_wait(stream.0, event.0);
        self.driver.stream_wait(stream, event)
    }

    fn wait_event(&self, event: &EventId) -> Result<()> {
        let work = self.state.lock().rules.events.get(&event.0).cloned().unwrap_or_default();
        self.wait(Call::WaitEvent, work, || self.driver.wait_event(event))
    }

    fn has_passed(&self, event: &EventId) -> Result<bool> {
        let work = self.state.lock().rules.events.get(&event.0).cloned().unwrap_or_default();
        let admitted = self.state.lock().admit(Call::QueryEvent);
        let passed = match admitted {
            Ok(()) if self.state.lock().is_held() => false,
            Ok(()) => self.driver.has_passed(event)?,
            // This waits for the reason that `even_if_lost` gives.
            Err(Error::DeviceLost { .. }) => self.driver.wait_event(event).is_ok(),
            Err(_) => false,
        };
        if passed {
            self.state.lock().rules.saw_finish(&work);
        }
        admitted.map(|()| passed)
    }

    fn allocate(&self, len: usize, stream: &StreamId) -> Result<u64> {
        let mut state = self.admit(Call::Allocate)?;
        state.enforce(if len == 0 { Err("allocation of no bytes") } else { Ok(()) })?;
        let address = self.driver.allocate(len, stream)?;
        state.rules.allocated(address, len, stream.0);
        // SAFETY: nobody else has the allocation yet.
        unsafe { self.driver.fill(address, len, FRESH_POISON, stream)? };
        Ok(address)
    }

    unsafe fn free(&self, address: u64, len: usize, stream: &StreamId) -> Result<()> {
        self.even_if_lost(Call::Free, || {
            let mut state = self.state.lock();
            let verdict = state.rules.free(address, len, stream.0);
            state.enforce(verdict)?;
            // SAFETY: the rules have just confirmed the caller's promise.
            unsafe {
                self.driver.fill(address, len, FREED_POISON, stream)?;
                self.driver.free(address, len, stream)
            }
        })
    }

    fn trim(&self, keep: usize) -> Result<()> {
        self.even_if_lost(Call::Trim, || self.driver.trim(keep))
    }

    fn pool_bytes(&self) -> Result<usize> {
        self.driver.pool_bytes()
    }

    fn free_bytes(&self) -> Result<usize> {
        self.driver.free_bytes()
    }

    fn admit_foreign(&self, memory: Range<u64>) -> Result<()> {
        self.driver.admit_foreign(memory.clone())?;
        self.state.lock().rules.foreign.push(memory);
        Ok(())
    }

    fn dismiss_foreign(&self, memory: Range<u64>, release: &mut dyn FnMut()) {
        let mut state = self.state.lock();
        if let Some(index) = state.rules.foreign.iter().position(|admitted| *admitted == memory) {
            state.rules.foreign.swap_remove(index);
        }
        drop(state);
        self.driver.dismiss_foreign(memory, release);
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<()> {
        let mut state = self.admit(Call::Pin)?;
        let verdict = state.rules.may_pin(&(address..address + len));
        state.enforce(verdict)?;
        // SAFETY: the caller's promise.
        unsafe { self.driver.pin(address, len)? };
        state.rules.pinned(address..address + len);
        Ok(())
    }

    unsafe fn unpin(&self, address: usize) -> Result<()> {
        self.even_if_lost(Call::Unpin, || {
            let mut state = self.state.lock();
            let verdict = state.rules.unpin(address);
            state.enforce(verdict)?;
            // SAFETY: the rules have just confirmed the caller's promise.
            unsafe { self.driver.unpin(address) }
        })
    }

    fn is_pinned(&self, range: Range<usize>) -> bool {
        self.driver.is_pinned(range)
    }

    fn is_mapped(&self, address: usize) -> bool {
        self.driver.is_mapped(address)
    }

    fn load(&self, module: &Module, name: &'static CStr) -> Result<()> {
        drop(self.admit(Call::Load)?);
        self.driver.load(module, name)
    }

    unsafe fn copy(&self, direction: Direction, span: Span, stream: &StreamId) -> Result<()> {
        let call = match direction {
            Direction::Upload => Call::CopyToDevice,
            Direction::Download => Call::CopyToHost,
        };
        let mut state = self.admit(call)?;
        if let Some(observer) = &state.on_copy {
            observer(call, span.len);
        }
        let verdict = state.rules.copy(span, stream.0);
        state.enforce(verdict)?;
        if let Some(delay) = state.next_delay() {
            self.driver.pause(delay, stream)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.driver.copy(direction, span, stream) }
    }

    unsafe fn launch(&self, launch: &Launch<'_>, stream: &StreamId) -> Result<()> {
        let mut state = self.admit(Call::Launch)?;
        state.enforce(if launch.blocks == 0 { Err("launch of no blocks") } else { Ok(()) })?;
        state.kernels.insert(launch.name);
        if let Some(delay) = state.next_delay() {
            self.driver.pause(delay, stream)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.driver.launch(launch, stream) }
    }

    unsafe fn fill(&self, address: u64, len: usize, byte: u8, stream: &StreamId) -> Result<()> {
        let _in_order = self.touch(Call::Fill, address, len, stream)?;
        // SAFETY: the caller's promise.
        unsafe { self.driver.fill(address, len, byte, stream) }
    }

    fn pause(&self, duration: Duration, stream: &StreamId) -> Result<()> {
        self.driver.pause(duration, stream)
    }

    fn note_wait(&self) {
        self.state.lock().note_wait();
    }

    fn note_packed_copy(&self, span: Span, stream: &StreamId) {
        let mut state = self.state.lock();
        let verdict = state.rules.copy(span, stream.0);
        let _ = state.enforce(verdict);
    }

    fn note_use(&self, block: u64, access: Access, stream: &StreamId) {
        let mut state = self.state.lock();
        let verdict = state.rules.kernel(block, access, stream.0);
        // The kernels are queued already, so the list of violations is all that can tell.
        let _ = state.enforce(verdict);
    }
}
