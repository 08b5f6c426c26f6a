//! The only code that calls a device: one narrow trait, with CUDA and the host behind it.

mod cuda;
mod handles;
mod host;
mod info;
mod kernel;
#[cfg(feature = "testing")]
pub(crate) mod strict;
mod twin;

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use handles::{Event, Stream};
pub use info::{DeviceInfo, DeviceSelector};
pub(crate) use kernel::{Kernel, Launch, Module, THREADS, ptx_module};
pub(crate) use twin::{AllowedRanges, AnyBytes, Memory, as_bytes};

use crate::error::{Error, Result};
use crate::system::check_first_process;

pub(crate) type SharedDriver = Arc<dyn Driver>;

/// CUDA's code for exhausted memory, which every driver reports as an [`Error::Driver`].
pub(crate) const OUT_OF_MEMORY: i32 = 2;

/// Which way bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the host to the device.
    Upload,
    /// From the device to the host.
    Download,
}

impl Direction {
    #[cfg(feature = "metrics")]
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Upload => "upload",
            Self::Download => "download",
        }
    }
}

/// One contiguous copy between host and device addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) host: usize,
    pub(crate) device: u64,
    pub(crate) len: usize,
}

/// What queued work does to a piece of device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// A driver's name for a live stream. Only drivers make one, and it cannot be copied.
#[derive(Debug)]
pub(crate) struct StreamId(usize);

impl StreamId {
    pub(crate) fn handle(&self) -> usize {
        self.0
    }
}

/// A driver's name for a live event. Only drivers make one, and it cannot be copied.
#[derive(Debug)]
pub(crate) struct EventId(usize);

impl EventId {
    pub(crate) fn handle(&self) -> usize {
        self.0
    }
}

/// The facts that another driver needs in order to read this one's memory.
pub(crate) enum Peer {
    Host,
    Cuda { ordinal: u32, context: usize },
}

/// The kind and the amount of memory that a driver is to allocate.
#[derive(Clone, Copy, Default)]
pub(crate) struct AllocatorOptions {
    pub(crate) budget: Option<usize>,
    pub(crate) is_unified: bool,
}

/// A device with CUDA's semantics: work on one stream runs in order, later, and streams are
/// ordered against each other only through events. Any call may stall.
pub(crate) trait Driver: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Creates a stream. The kernels of an urgent one pass those of others that have not started.
    fn create_stream(&self, is_urgent: bool) -> Result<StreamId>;
    /// # Safety
    /// The stream must not be used again.
    unsafe fn destroy_stream(&self, stream: &StreamId);
    /// Names a stream of the application's, once it is found fit for our events.
    ///
    /// # Safety
    /// `handle` must be a `CUstream` that stays live for as long as the name is used.
    unsafe fn borrow_stream(&self, handle: usize) -> Result<StreamId>;
    /// Blocks until the stream has run all its work.
    fn synchronize(&self, stream: &StreamId) -> Result<()>;

    fn create_event(&self) -> Result<EventId>;
    /// # Safety
    /// The event must not be used again.
    unsafe fn destroy_event(&self, event: &EventId);
    /// Makes the event stand for the work now queued on the stream.
    fn record(&self, event: &EventId, stream: &StreamId) -> Result<()>;
    /// Makes the event stand for all work now queued on the device. An old driver waits for that
    /// work instead.
    fn record_all(&self, event: &EventId) -> Result<()>;
    /// Returns whether [`Driver::record_all`] returns without waiting.
    fn can_record_all(&self) -> bool {
        true
    }
    /// Names an event of the application's.
    ///
    /// # Safety
    /// `handle` must be a `CUevent` that stays live for as long as the name is used.
    unsafe fn borrow_event(&self, handle: usize) -> Result<EventId>;
    /// Holds back the stream's later work until the event's work is done.
    fn stream_wait(&self, stream: &StreamId, event: &EventId) -> Result<()>;
    /// Blocks until the event's work is done.
    fn wait_event(&self, event: &EventId) -> Result<()>;
    /// Returns whether the event's work is done.
    fn has_passed(&self, event: &EventId) -> Result<bool>;

    /// Allocates from this driver's own pool, for work ordered after this point of the stream.
    fn allocate(&self, len: usize, stream: &StreamId) -> Result<u64>;
    /// # Safety
    /// This must be a live allocation, and its every use ordered before this point of the stream.
    unsafe fn free(&self, address: u64, len: usize, stream: &StreamId) -> Result<()>;
    /// Gives the pool's unused memory back to the device, until the pool holds `keep` bytes.
    fn trim(&self, keep: usize) -> Result<()>;
    /// Returns the bytes that the pool holds, in use or not.
    fn pool_bytes(&self) -> Result<usize>;
    /// Returns the bytes of the device that no process holds.
    fn free_bytes(&self) -> Result<usize>;

    /// Queues a move of unified memory's pages.
    fn prefetch(&self, _address: u64, _len: usize, _: Direction, _: &StreamId) -> Result<()> {
        Ok(())
    }

    fn as_peer(&self) -> Peer;
    /// Returns whether the driver offers copies straight from the peer's memory.
    fn can_copy_from(&self, peer: &Peer) -> bool;
    /// Queues a copy from a peer that it can copy from, which may be itself.
    ///
    /// # Safety
    /// As for [`Driver::copy`].
    unsafe fn copy_from_peer(
        &self,
        peer: &Peer,
        from: u64,
        to: u64,
        len: usize,
        stream: &StreamId,
    ) -> Result<()>;

    /// Returns whether the address is device memory, which the host should not simply read.
    fn is_on_device(&self, _address: u64) -> Result<bool> {
        Ok(false)
    }
    /// Accepts another library's memory, unless it can tell that the memory is not this device's.
    fn admit_foreign(&self, _memory: Range<u64>) -> Result<()> {
        Ok(())
    }
    /// Calls `release`, which gives admitted memory back to its owner, with the device's context
    /// current.
    fn dismiss_foreign(&self, _memory: Range<u64>, release: &mut dyn FnMut()) {
        release();
    }

    /// # Safety
    /// The range must stay mapped until it is unpinned.
    unsafe fn pin(&self, address: usize, len: usize) -> Result<()>;
    /// # Safety
    /// `address` must start a range that the caller pinned, and that no queued work uses.
    unsafe fn unpin(&self, address: usize) -> Result<()>;
    /// Returns whether the range lies within one pinned region, whoever pinned it.
    fn is_pinned(&self, range: Range<usize>) -> bool;
    /// Returns whether kernels reach this pinned byte under the host's own address.
    fn is_mapped(&self, _address: usize) -> bool {
        true
    }

    /// Queues a copy.
    ///
    /// # Safety
    /// Until it is done, both ranges must stay valid, nothing may write the source, and nothing
    /// else may use the destination.
    unsafe fn copy(&self, direction: Direction, span: Span, stream: &StreamId) -> Result<()>;

    /// Queues a write of `byte` over a device range.
    ///
    /// # Safety
    /// As for the destination of [`Driver::copy`].
    unsafe fn fill(&self, address: u64, len: usize, byte: u8, stream: &StreamId) -> Result<()>;
    /// Loads a kernel, so that its first launch need not. This may wait for all work on the device.
    fn load(&self, _module: &Module, _name: &'static CStr) -> Result<()> {
        Ok(())
    }
    /// Queues a kernel.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], which is the way to call this.
    unsafe fn launch(&self, launch: &Launch<'_>, stream: &StreamId) -> Result<()>;
    /// Queues a pause.
    #[cfg(feature = "testing")]
    fn pause(&self, duration: std::time::Duration, stream: &StreamId) -> Result<()>;
    /// Tells the strict wrapper that this thread is about to block on a completion.
    fn note_wait(&self) {}
    /// Tells the strict wrapper that the kernels queued on the stream so far used the block that
    /// starts here.
    fn note_use(&self, _block: u64, _access: Access, _stream: &StreamId) {}
    /// Tells the strict wrapper that the stream's next kernel does the work of this copy.
    fn note_packed_copy(&self, _span: Span, _stream: &StreamId) {}
}

/// Opens the selected device. Only `Auto` falls back to the host, and only where there is no
/// driver or no GPU. A driver that does not start is an error, as is a GPU that cannot be opened. A
/// GPU's pool gets a limit to suit the budget, if there is one.
pub(crate) fn open(selector: DeviceSelector, options: AllocatorOptions) -> Result<SharedDriver> {
    check_first_process()?;
    Ok(match selector.or_environment()? {
        DeviceSelector::Cuda(ordinal) => Arc::new(cuda::Cuda::open(ordinal, options)?),
        DeviceSelector::Host => Arc::new(host::Host::new(None, options)),
        DeviceSelector::Auto => match cuda::Cuda::open(0, options) {
            Err(
                reason @ (Error::NoDriver { is_installed: false, .. } | Error::NoSuchDevice { .. }),
            ) => {
                tracing::warn!(target: "pinframe", %reason, "using the host device in place of a GPU");
                Arc::new(host::Host::new(Some(reason), options))
            }
            opened => Arc::new(opened?),
        },
    })
}

pub(crate) fn list() -> Result<Vec<DeviceInfo>> {
    check_first_process()?;
    match cuda::list() {
        Err(Error::NoDriver { is_installed: false, .. }) => Ok(Vec::new()),
        listed => listed,
    }
}

fn out_of_memory(call: &'static str) -> Error {
    Error::Driver { call, code: OUT_OF_MEMORY, name: "CUDA_ERROR_OUT_OF_MEMORY".into() }
}
