//! A real asynchronous device in ordinary memory: each stream is a queue that a thread serves.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::{
    AllocatorOptions, DeviceInfo, DeviceSelector, Direction, Driver, EventId, Launch, Memory, Peer,
    Span, StreamId, out_of_memory,
};
use crate::error::{Error, Result};
use crate::system::{HUGE_PAGE, Heap, Mapping, memory_limit, spawn_thread};
use crate::tuning::HOST_DEVICE_MEMORY_DIVISOR;

/// The alignment that CUDA gives its allocations.
const ALIGNMENT: usize = 256;

/// The bytes of all host devices' pools. They share one capacity, as devices on one GPU do.
static ALL_POOLS: AtomicUsize = AtomicUsize::new(0);

type StreamTask = Box<dyn FnOnce() + Send>;

type StreamQueue = mpsc::Sender<StreamTask>;

/// A point in a stream's queue, set once the stream has passed it.
type Marker = Arc<OnceLock<()>>;

pub(super) struct Host {
    info: DeviceInfo,
    next_id: AtomicUsize,
    streams: Mutex<HashMap<usize, (StreamQueue, JoinHandle<()>)>>,
    events: Mutex<HashMap<usize, Marker>>,
    pinned: Mutex<BTreeMap<usize, usize>>,
    pool: Arc<Mutex<EmulatedPool>>,
    /// The first bad access or panic of a twin, which ruins this device as a kernel's fault ruins a GPU.
    lost: Arc<OnceLock<Error>>,
}

#[derive(Default)]
struct EmulatedPool {
    heap: Heap,
    bytes: usize,
    freeing_stream: Option<usize>,
}

impl EmulatedPool {
    fn take(&mut self, len: usize, capacity: usize) -> Option<usize> {
        if let Some(address) = self.heap.take(len) {
            return Some(address);
        }
        let region_len = len.checked_next_multiple_of(HUGE_PAGE)?;
        let room = capacity.checked_sub(region_len)?;
        let others = ALL_POOLS.load(Ordering::Relaxed) - self.bytes;
        self.trim(room.saturating_sub(others));
        let region = Arc::new(Mapping::new(region_len).ok()?);
        let grown = |all: usize| (all <= room).then_some(all + region_len);
        ALL_POOLS.fetch_update(Ordering::Relaxed, Ordering::Relaxed, grown).ok()?;
        let address = region.address();
        self.bytes += region_len;
        self.heap.add(region, len);
        Some(address)
    }

    fn trim(&mut self, keep: usize) {
        while self.bytes > keep
            && let Some(region) = self.heap.remove_idle(0, usize::MAX)
        {
            self.bytes -= region.len();
            ALL_POOLS.fetch_sub(region.len(), Ordering::Relaxed);
        }
    }
}

impl Drop for EmulatedPool {
    fn drop(&mut self) {
        ALL_POOLS.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Host {
    pub(super) fn new(fallback_reason: Option<Error>, options: AllocatorOptions) -> Self {
        let info = DeviceInfo {
            selector: DeviceSelector::Host,
            name: "host".into(),
            total_memory: memory_limit() / HOST_DEVICE_MEMORY_DIVISOR,
            pci_bus_id: None,
            cuda_version: None,
            is_unified: options.is_unified,
            fallback_reason,
        };
        Self {
            info,
            next_id: AtomicUsize::new(0),
            streams: Mutex::default(),
            events: Mutex::default(),
            pinned: Mutex::default(),
            pool: Arc::default(),
            lost: Arc::default(),
        }
    }

    fn enqueue(&self, stream: &StreamId, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let streams = self.streams.lock();
        let sent = streams.get(&stream.0).and_then(|(queue, _)| queue.send(Box::new(task)).ok());
        sent.ok_or(Error::Internal { reason: "a host stream has stopped" })
    }

    fn mark(&self, stream: &StreamId) -> Result<Marker> {
        let marker = Marker::default();
        let passed = marker.clone();
        self.enqueue(stream, move || *passed.get_or_init(|| ()))?;
        Ok(marker)
    }

    fn health(&self) -> Result<()> {
        self.lost.get().cloned().map_or(Ok(()), Err)
    }

    /// An event that was never recorded counts as passed.
    fn marker_of(&self, event: &EventId) -> Marker {
        self.events.lock().get(&event.0).cloned().unwrap_or_else(|| Arc::new(().into()))
    }
}

impl Driver for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn create_stream(&self, _is_urgent: bool) -> Result<StreamId> {
        let (queue, tasks) = mpsc::channel::<StreamTask>();
        let thread = spawn_thread("pinframe-stream", || {
            for task in tasks {
                task();
            }
        })?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.streams.lock().insert(id, (queue, thread));
        Ok(StreamId(id))
    }

    unsafe fn destroy_stream(&self, stream: &StreamId) {
        let removed = self.streams.lock().remove(&stream.0);
        if let Some((queue, thread)) = removed {
            drop(queue);
            let _ = thread.join();
        }
    }

    unsafe fn borrow_stream(&self, _handle: usize) -> Result<StreamId> {
        Err(Error::invalid_argument("the host device takes no CUDA stream; use `lend_to_host`"))
    }

    fn synchronize(&self, stream: &StreamId) -> Result<()> {
        self.mark(stream)?.wait();
        self.health()
    }

    fn create_event(&self) -> Result<EventId> {
        Ok(EventId(self.next_id.fetch_add(1, Ordering::Relaxed)))
    }

    unsafe fn destroy_event(&self, event: &EventId) {
        self.events.lock().remove(&event.0);
    }

    fn record(&self, event: &EventId, stream: &StreamId) -> Result<()> {
        let marker = self.mark(stream)?;
        self.events.lock().insert(event.0, marker);
        Ok(())
    }

    /// A consumer of ordinary memory has no queue, and pinframe's own work leaves fences.
    fn record_all(&self, _event: &EventId) -> Result<()> {
        Ok(())
    }

    unsafe fn borrow_event(&self, _handle: usize) -> Result<EventId> {
        Err(Error::invalid_argument("the host device cannot wait for a CUDA event"))
    }

    fn as_peer(&self) -> Peer {
        Peer::Host
    }

    fn can_copy_from(&self, peer: &Peer) -> bool {
        matches!(peer, Peer::Host)
    }

    unsafe fn copy_from_peer(
        &self,
        _peer: &Peer,
        from: u64,
        to: u64,
        len: usize,
        stream: &StreamId,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and both sides are ordinary memory.
        unsafe {
            self.copy(Direction::Upload, Span { host: from as usize, device: to, len }, stream)
        }
    }

    fn stream_wait(&self, stream: &StreamId, event: &EventId) -> Result<()> {
        let marker = self.marker_of(event);
        self.enqueue(stream, move || *marker.wait())
    }

    fn wait_event(&self, event: &EventId) -> Result<()> {
        self.marker_of(event).wait();
        self.health()
    }

    fn has_passed(&self, event: &EventId) -> Result<bool> {
        if self.marker_of(event).get().is_none() {
            return Ok(false);
        }
        // A twin that was stopped has not done its work, so the event must not pass for done.
        self.health()?;
        Ok(true)
    }

    fn allocate(&self, len: usize, stream: &StreamId) -> Result<u64> {
        let len =
            len.checked_next_multiple_of(ALIGNMENT).ok_or_else(|| out_of_memory("allocate"))?;
        if let Some(address) = self.pool.lock().heap.take(len) {
            return Ok(address as u64);
        }
        // As on a GPU, memory whose free is queued can be reused. The stream that frees has no
        // other work.
        let freeing = self.pool.lock().freeing_stream;
        self.synchronize(freeing.map(StreamId).as_ref().unwrap_or(stream))?;
        let address = self.pool.lock().take(len, self.info.total_memory);
        address.map(|address| address as u64).ok_or_else(|| out_of_memory("allocate"))
    }

    unsafe fn free(&self, address: u64, len: usize, stream: &StreamId) -> Result<()> {
        self.pool.lock().freeing_stream = Some(stream.0);
        let pool = self.pool.clone();
        let len = len.next_multiple_of(ALIGNMENT);
        self.enqueue(stream, move || _ = pool.lock().heap.give_back(address as usize, len))
    }

    fn trim(&self, keep: usize) -> Result<()> {
        self.pool.lock().trim(keep);
        Ok(())
    }

    fn pool_bytes(&self) -> Result<usize> {
        Ok(self.pool.lock().bytes)
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.info.total_memory.saturating_sub(ALL_POOLS.load(Ordering::Relaxed)))
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<()> {
        self.pinned.lock().insert(address, address + len);
        Ok(())
    }

    unsafe fn unpin(&self, address: usize) -> Result<()> {
        self.pinned.lock().remove(&address);
        Ok(())
    }

    fn is_pinned(&self, range: Range<usize>) -> bool {
        let pinned = self.pinned.lock();
        pinned.range(..=range.start).next_back().is_some_and(|(_, &end)| range.end <= end)
    }

    unsafe fn copy(&self, direction: Direction, span: Span, stream: &StreamId) -> Result<()> {
        let (from, to) = match direction {
            Direction::Upload => (span.host, span.device as usize),
            Direction::Download => (span.device as usize, span.host),
        };
        // SAFETY: the caller keeps both ranges valid and exclusive until the task has run.
        let copy =
            move || unsafe { ptr::copy_nonoverlapping(from as *const u8, to as _, span.len) };
        self.enqueue(stream, copy)
    }

    unsafe fn launch(&self, launch: &Launch<'_>, stream: &StreamId) -> Result<()> {
        // A GPU would copy as many bytes as the PTX declares, whatever the struct holds.
        if launch.module.argument_size(launch.name) != Some(launch.argument_size) {
            return Err(Error::Internal { reason: "a kernel's struct does not match its PTX" });
        }
        let twin = (launch.make_twin)();
        let name = launch.name.to_string_lossy();
        let allowed = launch.allowed.clone();
        let lost = self.lost.clone();
        self.enqueue(stream, move || {
            // SAFETY: the caller keeps the allowed ranges valid and free of races until this has run.
            if let Err(error) = unsafe { Memory::run(&name, allowed, twin) } {
                lost.get_or_init(|| error);
            }
        })
    }

    unsafe fn fill(&self, address: u64, len: usize, byte: u8, stream: &StreamId) -> Result<()> {
        // SAFETY: the caller keeps the range valid and exclusive until the task has run.
        self.enqueue(stream, move || unsafe { ptr::write_bytes(address as *mut u8, byte, len) })
    }

    #[cfg(feature = "testing")]
    fn pause(&self, duration: std::time::Duration, stream: &StreamId) -> Result<()> {
        self.enqueue(stream, move || std::thread::sleep(duration))
    }
}
