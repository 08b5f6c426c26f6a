//! Plain driver calls that bypass the transfer engine, on a GPU or on the host device.
//!
//! The project's benchmarks measure pinframe against these. None of this is stable API.

use std::ffi::CStr;
use std::sync::Arc;

#[cfg(feature = "polars")]
use arrow_array::{ArrayRef, RecordBatch};
#[cfg(feature = "polars")]
use polars::prelude::DataFrame;

use crate::call::Call;
use crate::device::Device;
use crate::driver::{AllowedRanges, Direction, Launch, Module, SharedDriver, Span, Stream};
use crate::error::{Error, Result};
use crate::memory::DeviceBlock;
use crate::system::Mapping;

/// A stream of the device's driver.
pub struct RawStream {
    stream: Stream,
    device: Device,
}

impl RawStream {
    /// Creates a stream.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { stream: Stream::new(device.engine.driver())?, device: device.clone() })
    }

    /// Allocates from the device's pool for work on this stream. The memory is not zeroed.
    pub fn allocate(&self, len: usize) -> Result<RawBlock> {
        let pool = &self.device.engine.pools.device;
        pool.allocate(&mut Call::new(Default::default()).permit, len, Some(&self.stream))
            .map(RawBlock)
    }

    /// Queues a copy from the host to the device.
    ///
    /// # Safety
    /// Until the copy is done, both ranges must stay valid, nothing may write the source, and
    /// nothing else may use the destination.
    pub unsafe fn upload(&self, host: usize, device: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.driver().copy(Direction::Upload, Span { host, device, len }, &self.stream) }
    }

    /// Queues a copy from the device to the host.
    ///
    /// # Safety
    /// The rules of [`Self::upload`] apply.
    pub unsafe fn download(&self, device: u64, host: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.driver().copy(Direction::Download, Span { host, device, len }, &self.stream) }
    }

    /// Queues a copy within the device.
    ///
    /// # Safety
    /// The rules of [`Self::upload`] apply.
    pub unsafe fn copy_on_device(&self, from: u64, to: u64, len: usize) -> Result<()> {
        let driver = self.driver();
        // SAFETY: the caller's promise.
        unsafe { driver.copy_from_peer(&driver.as_peer(), from, to, len, &self.stream) }
    }

    /// Queues a kernel with 256 threads in each block. The host device runs `twin` in its place.
    ///
    /// # Safety
    /// `argument` must be the kernel's one struct, and the memory that it names must stay valid
    /// until the kernel is done.
    pub unsafe fn launch(
        &self,
        kernel: &'static RawKernel,
        blocks: u32,
        argument: &[u64],
        twin: impl FnOnce() + Clone + Send + 'static,
    ) -> Result<()> {
        let launch = Launch {
            module: &kernel.module,
            name: kernel.name,
            blocks,
            shared_bytes: 0,
            argument: argument.as_ptr().cast(),
            argument_size: size_of_val(argument),
            allowed: &AllowedRanges::new(&**self.driver()),
            make_twin: &|| {
                let twin = twin.clone();
                Box::new(move |_| twin())
            },
        };
        // SAFETY: the caller's promise.
        unsafe { self.driver().launch(&launch, &self.stream) }
    }

    /// Blocks until the stream has run all its work.
    pub fn synchronize(&self) -> Result<()> {
        self.driver().synchronize(&self.stream)
    }

    fn driver(&self) -> &SharedDriver {
        self.device.engine.driver()
    }
}

/// A kernel in a PTX module of its own.
pub struct RawKernel {
    module: Module,
    name: &'static CStr,
}

impl RawKernel {
    /// Names a kernel. A driver caches by name, so neither name may be one of pinframe's.
    pub const fn new(module: &'static str, ptx: &'static str, name: &'static CStr) -> Self {
        Self { module: Module::new(module, ptx), name }
    }
}

/// Device memory that returns to the pool when it is dropped.
pub struct RawBlock(DeviceBlock);

impl RawBlock {
    /// Returns the device address of the first byte.
    pub fn address(&self) -> u64 {
        self.0.address()
    }
}

/// Fresh, zeroed host pages. They are huge pages where the system has those.
pub struct RawMapping(Arc<Mapping>);

impl RawMapping {
    /// Maps at least `len` bytes, and touches none of them.
    pub fn new(len: usize) -> Result<Self> {
        match Mapping::new(len) {
            Ok(mapping) => Ok(Self(Arc::new(mapping))),
            Err(source) => Err(Error::System { action: "map memory", source: Arc::new(source) }),
        }
    }

    /// Returns the host address of the first byte.
    pub fn address(&self) -> usize {
        self.0.address()
    }

    /// Returns the number of bytes, which is a whole number of pages.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Pins the pages until the result is dropped. This blocks.
    ///
    /// # Safety
    /// No queued work may use the pages when the result is dropped.
    pub unsafe fn pin(&self, device: &Device) -> Result<RawPin> {
        let driver = device.engine.driver();
        // SAFETY: the result keeps the pages mapped until it has unpinned them.
        unsafe { driver.pin(self.address(), self.size())? };
        Ok(RawPin { driver: driver.clone(), mapping: self.0.clone() })
    }
}

/// A guard that unpins a [`RawMapping`] when it is dropped.
pub struct RawPin {
    driver: SharedDriver,
    mapping: Arc<Mapping>,
}

impl Drop for RawPin {
    fn drop(&mut self) {
        // SAFETY: `RawMapping::pin` pinned this range, and its caller promised that it is idle.
        let _ = unsafe { self.driver.unpin(self.mapping.address()) };
    }
}

/// Returns the bytes that have crossed the link in both directions. Unlike [`Device::statistics`],
/// this makes no driver call, so it cannot disturb a transfer that is timed next.
pub fn wire_bytes(device: &Device) -> u64 {
    [Direction::Upload, Direction::Download]
        .map(|way| device.engine.traffic(way).wire_bytes)
        .iter()
        .sum()
}

/// Converts at least one batch to a frame on the same memory, as a download does.
#[cfg(feature = "polars")]
pub fn frame_of(batches: &[RecordBatch]) -> Result<DataFrame> {
    crate::interop::polars::frame_of(batches)
}

/// Converts every chunk of every column to an array on the same memory, as an upload does.
#[cfg(feature = "polars")]
pub fn arrow_chunks(frame: &DataFrame) -> Result<Vec<ArrayRef>> {
    crate::interop::polars::arrow_chunks(frame)
}
