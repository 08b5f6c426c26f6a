//! The front door, which only wires the parts together.

mod builder;
mod c_stream;
mod columns;
mod glue;
mod lend;
#[cfg(feature = "polars")]
mod polars;
mod reshape;
mod streams;

use std::fmt;
use std::sync::Arc;

use arrow_buffer::ArrowNativeType;
pub use builder::DeviceBuilder;
pub use columns::ColumnBuilder;
pub use reshape::Concat;

use crate::compute::Compute;
use crate::driver::{DeviceInfo, DeviceSelector};
use crate::error::{MemoryKind, Result};
use crate::memory::{MemoryUsage, PinnedBuffer};
use crate::settings::Settings;
use crate::transfer::{Download, DownloadOptions, Engine, Traffic, Upload, UploadMerged, Via};

/// A GPU, or the host device, with the pools, streams and threads that serve it.
///
/// Open one and share it: a clone is a handle to the same device, and any number of threads may
/// transfer at once. Columns and results may outlive it. Dropping the last handle blocks while
/// its transfers and kernels end and, if nothing outlives it, until all its memory is released.
#[derive(Clone)]
pub struct Device {
    compute: Arc<Compute>,
    pub(crate) engine: Arc<Engine>,
    settings: Arc<Settings>,
}

/// A device's memory and traffic at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Device memory. Its budget bounds `used`.
    pub device: MemoryUsage,
    /// Pinned host memory, the staging ring included. Its budget bounds `used + cached`.
    pub pinned: MemoryUsage,
    /// All host memory, the pinned included. Its budget bounds `used + cached`.
    pub host: MemoryUsage,
    /// Uploads so far.
    pub uploads: Traffic,
    /// Downloads so far.
    pub downloads: Traffic,
    /// Transfers that wanted pinned memory and completed, more slowly, with ordinary memory:
    /// the budget was spent, the driver refused, or pinning would have stalled other transfers.
    pub pin_fallbacks: u64,
}

impl Device {
    /// Opens an NVIDIA GPU with the default settings. Blocks and allocates like
    /// [`DeviceBuilder::build`], and never falls back to the host.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        Self::builder().device(DeviceSelector::Cuda(ordinal)).build()
    }

    /// Opens the host device, which needs no GPU: an asynchronous device in ordinary memory, for
    /// development and CI. Blocks and allocates like [`DeviceBuilder::build`].
    pub fn host() -> Result<Self> {
        Self::builder().device(DeviceSelector::Host).build()
    }

    /// Opens what [`DeviceSelector::Auto`] chooses, which [`Device::info`] then tells. Blocks and
    /// allocates like [`DeviceBuilder::build`].
    pub fn auto() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts from the default settings.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// What this device is.
    pub fn info(&self) -> &DeviceInfo {
        self.engine.driver().info()
    }

    /// What it runs with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Copies a batch, an array or several batches to the device, and blocks until they are there.
    ///
    /// It allocates device memory for what the rows reach, and no host memory for the data:
    /// large pinned buffers are sent as they are, and the rest passes through the staging ring.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory), [`NestingTooDeep`](crate::Error::NestingTooDeep),
    /// [`SchemaMismatch`](crate::Error::SchemaMismatch) among batches, or a driver's failure.
    pub fn upload<S: Upload + ?Sized>(&self, source: &S) -> Result<S::Resident> {
        self.engine.wait(source.send(Via(&self.engine))?.0)
    }

    /// Like [`Device::upload`], but batches land as one batch, or arrays as one column, with one
    /// contiguous buffer where each chunk had its own. Nothing is concatenated on the host.
    ///
    /// Dictionaries that differ become their union, and the keys are rewritten on the way.
    ///
    /// # Errors
    /// [`CannotMerge`](crate::Error::CannotMerge) where offsets, run ends or keys would overflow
    /// their type, or ordered dictionaries disagree; and those of [`Device::upload`].
    pub fn upload_merged<C: UploadMerged>(&self, chunks: &[C]) -> Result<C::Merged> {
        self.engine.wait(C::merge(chunks, Via(&self.engine))?.0)
    }

    /// Copies a batch, a column or a table to the host, and blocks once, until all of it is there.
    ///
    /// The result's buffers are pinned blocks of the pool, which the device fills directly and
    /// which return to the pool when dropped. Past the pinned budget they are ordinary memory.
    ///
    /// It first waits for any kernel that writes the columns. A slice sends only its own rows, for
    /// which one of varying size is compacted on the device. A column that is not
    /// [trusted](crate::DeviceColumn::is_trusted) is checked on the host.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory) past the host budget,
    /// [`InvalidArray`](crate::Error::InvalidArray), [`WrongDevice`](crate::Error::WrongDevice), or a
    /// driver's failure.
    pub fn download<R: Download>(&self, resident: &R) -> Result<R::Host> {
        self.download_with(resident, &DownloadOptions::new())
    }

    /// [`Device::download`], with choices.
    pub fn download_with<R: Download>(
        &self,
        resident: &R,
        options: &DownloadOptions,
    ) -> Result<R::Host> {
        let trimmed = self.compute.trimmed(resident);
        self.engine
            .wait(trimmed.as_ref().unwrap_or(resident).receive(Via(&self.engine), options)?.0)
    }

    /// Allocates `len` zeroed values from the pinned pool, to be filled in place and uploaded
    /// without staging. It blocks where the pool has to grow. Where a download would get ordinary
    /// memory, so does this.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory) past the host budget.
    pub fn allocate_pinned<T: ArrowNativeType>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        let engine = &self.engine;
        PinnedBuffer::zeroed(len, &engine.pools.host, engine.pinning(0), engine.workers())
    }

    /// Warms a pool, so that transfers of `bytes` in all find their memory ready. It allocates and
    /// blocks, and pinning stalls every CUDA call in the process meanwhile: call it at start-up.
    ///
    /// [`MemoryKind::Pinned`] serves downloads, [`MemoryKind::Device`] uploads, and
    /// [`MemoryKind::Host`] downloads that are not pinned.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory), or the driver's refusal to pin.
    pub fn reserve(&self, memory: MemoryKind, bytes: usize) -> Result<()> {
        let (pools, workers) = (&self.engine.pools, self.engine.workers());
        match memory {
            _ if bytes == 0 => Ok(()),
            MemoryKind::Device => pools.device.reserve(bytes),
            MemoryKind::Pinned => pools.host.reserve(bytes, true, workers),
            MemoryKind::Host => pools.host.reserve(bytes, false, workers),
        }
    }

    /// Gives cached and reserved memory back, except gaps beside memory that is in use. It blocks,
    /// and unpinning stalls every CUDA call in the process meanwhile.
    pub fn trim(&self) -> Result<()> {
        let pools = &self.engine.pools;
        pools.device.trim().and(pools.host.trim())
    }

    /// Memory and traffic now. It asks the driver, which can block behind pinning.
    pub fn statistics(&self) -> Statistics {
        let (pools, counters) = (&self.engine.pools, self.engine.counters());
        Statistics {
            device: pools.device.usage(),
            pinned: pools.host.usage(true),
            host: pools.host.usage(false),
            uploads: counters.uploads,
            downloads: counters.downloads,
            pin_fallbacks: counters.pin_fallbacks,
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("info", self.info())
            .field("settings", &self.settings)
            .finish()
    }
}
