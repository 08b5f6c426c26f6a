//! [`Device`], whose methods only wire the parts together.

mod builder;
mod c_stream;
mod columns;
mod exchange;
mod futures;
mod glue;
mod lend;
mod load;
mod places;
#[cfg(feature = "polars")]
mod polars;
mod reshape;
mod sparse;
mod spill;
mod statistics;
mod streams;
mod transfer_stream;

use std::fmt;
use std::sync::Arc;

use arrow_buffer::ArrowNativeType;
pub use builder::DeviceBuilder;
pub use columns::ColumnBuilder;
pub use reshape::Concat;
pub use spill::{InUse, Spillable};
pub use statistics::Statistics;
pub use transfer_stream::TransferStream;

use crate::call::Call;
use crate::column::Resident;
use crate::completion::{CallOptions, WhenShort};
use crate::compute::Compute;
use crate::driver::{DeviceInfo, DeviceSelector, Direction};
use crate::error::{MemoryKind, Result};
use crate::memory::{HostKind, PinnedBuffer};
use crate::settings::Settings;
use crate::transfer::{Download, DownloadOptions, Engine, Pending, Upload, UploadMerged};

/// Shows the rest of a call to `tracing` and NVTX.
macro_rules! observe {
    ($device:expr, $name:literal) => {
        // In a forked child, even a subscriber's locks may be held for ever.
        $device.engine.begin_call()?;
        let _operation = $crate::observe::operation!($name, device = %$device.info().selector()).entered();
    };
}
pub(crate) use observe;

/// A GPU, or the host device, with the pools, streams and threads that serve it.
///
/// Open one and share it: a clone is a handle to the same device, and any number of threads may
/// transfer at once. Columns and results may outlive it, and results are then unpinned. Dropping the
/// last handle blocks while its transfers and kernels end and, if no column outlives it, until all its
/// other memory is released.
#[derive(Clone)]
pub struct Device {
    pub(crate) compute: Compute,
    pub(crate) engine: Engine,
    settings: Arc<Settings>,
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

    /// Returns what this device is.
    pub fn info(&self) -> &DeviceInfo {
        self.engine.driver().info()
    }

    /// Returns the settings that this device runs with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Returns a handle to the same device, whose calls and futures do this when memory is short. The calls
    /// of a new device fail at once.
    ///
    /// Calls that wait for one kind of memory are served in the order in which they ran short. While
    /// any waits, later calls that need that kind count as short too. A reshape that was short keeps
    /// its turn until it returns. At its deadline a call fails with
    /// [`OutOfMemory`](crate::Error::OutOfMemory). One that can never fit does so at once.
    ///
    /// A waiting call holds no memory but its inputs. The exception is an upload of over 512 buffers,
    /// which sends the first ones while it describes the rest. It finds a shortage only when it gets
    /// there, and holds memory until then.
    ///
    /// Calls can wait for each other's inputs. Where the inputs of waiting reshapes leave too little
    /// for the first in line, one of those reshapes goes first if it fits. Where the budget has room
    /// but the driver or an accountant refuses, one of them gets a try after each refusal of the first.
    /// If none fits, they wait until a deadline, and the error says that they were waiting for each
    /// other. pinframe cannot see what else a caller holds, such as the table whose mask it is
    /// uploading. In that case the error gives only the number of waiters.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use pinframe::{Device, WhenShort};
    /// let device = Device::auto()?.when_short(WhenShort::WaitFor(Duration::from_secs(2)));
    /// # Ok::<(), pinframe::Error>(())
    /// ```
    #[must_use]
    pub fn when_short(&self, when_short: WhenShort) -> Self {
        self.with_call_options(CallOptions { when_short, ..self.engine.call_options.clone() })
    }

    /// Copies a batch, an array or several batches to the device, and blocks until they are there.
    ///
    /// It allocates device memory for what the rows reach, and no host memory for the data:
    /// large pinned buffers are sent as they are, and the rest passes through the staging ring.
    ///
    /// # Slices of views, list views and dense unions
    /// String and binary views send their payload as it is, unless the rows reach under half of it or
    /// a buffer passes 2 GiB. Then they are compacted, and send only what the rows reach. A payload of
    /// up to a byte a row is always sent as it is. A large array is judged from a sample where that
    /// leaves no doubt. Batches that share a payload stop compacting it once that has cost as much as
    /// sending it.
    ///
    /// Compacting takes a pass over the views before they move, which the device's threads share from
    /// 32,768 rows on. The strings are gathered during staging. Those that lie end to end, as a
    /// slice's do, are copied as one range.
    ///
    /// A list view or a dense union takes a pass over its rows on the caller's thread. If they reach
    /// under half of their span, it sends item by item, which allocates in proportion to the rows.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory), [`NestingTooDeep`](crate::Error::NestingTooDeep),
    /// [`SchemaMismatch`](crate::Error::SchemaMismatch) among batches, or a driver's failure.
    pub fn upload<S: Upload + ?Sized>(&self, source: &S) -> Result<S::Resident> {
        let pending = self.start_upload(|engine, call| source.submit(engine, call))?;
        self.engine.wait(pending)
    }

    /// Like [`Device::upload`], but it returns once the driver has all the copies. For pinned memory that
    /// is at once, unless other uploads or over a dozen unaligned buffers hold it up. Whatever then uses the
    /// result is ordered after the copies, so a kernel or another library can queue its work meanwhile.
    ///
    /// It does not pack, and its pinned buffers do not make way for other transfers. Where those
    /// matter, use [`Device::upload_async`].
    pub fn enqueue_upload<S: Upload + ?Sized>(&self, source: &S) -> Result<S::Resident> {
        let engine = &self.engine;
        let mut call = engine.call();
        call.returns_early = true;
        let pending =
            engine.start(&mut call, Direction::Upload, |call| source.submit(engine, call))?;
        engine.finish_early(pending)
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
        let pending = self.start_upload(|engine, call| C::submit_merged(chunks, engine, call))?;
        self.engine.wait(pending)
    }

    /// Copies a batch, a column or a table to the host, and blocks once, until all of it is there.
    ///
    /// The result's buffers are pinned blocks of the pool, which return to it when dropped. The device
    /// fills them directly, except for what travels packed. Past the pinned budget they are ordinary memory.
    ///
    /// It first waits for any kernel that writes the columns. A column that is not
    /// [trusted](crate::DeviceColumn::is_trusted) is checked on the host.
    ///
    /// A slice sends only its own rows. If those vary in size, it is first compacted on the device.
    /// That is skipped where the slice has over half of the rows, or the device has no room for it.
    /// Then all the text or items that its offsets point into come down.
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
        let pending = self.start_download(resident, |resident, engine, call| {
            resident.submit(engine, call, options)
        })?;
        self.engine.wait(pending)
    }

    /// Allocates `len` zeroed values from the pinned pool, to be filled in place and uploaded
    /// without staging. It blocks where the pool has to grow. Where a download would get ordinary
    /// memory, so does this.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory) past the host budget.
    pub fn allocate_pinned<T: ArrowNativeType>(&self, len: usize) -> Result<PinnedBuffer<T>> {
        self.engine.allocate_pinned(len)
    }

    /// Warms a pool, so that transfers of `bytes` in all find their memory ready. It allocates and
    /// blocks, and pinning stalls every CUDA call in the process meanwhile: call it at start-up. It
    /// never queues for memory, though it may wait for a kernel that still uses dropped memory.
    ///
    /// [`MemoryKind::Pinned`] serves downloads, [`MemoryKind::Device`] uploads, and
    /// [`MemoryKind::Host`] downloads that are not pinned.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory), or the driver's refusal to pin.
    pub fn reserve(&self, memory: MemoryKind, bytes: usize) -> Result<()> {
        let (pools, workers) = (&self.engine.pools, self.engine.workers());
        observe!(self, "reserve");
        let mut call = Call::new(CallOptions {
            when_short: WhenShort::Fail,
            ..self.engine.call_options.clone()
        });
        call.run(pools, self.engine.health(), None, |Call { permit, .. }| match memory {
            _ if bytes == 0 => Ok(()),
            MemoryKind::Device => pools.device.reserve(permit, bytes),
            MemoryKind::Pinned => pools.host.reserve(permit, bytes, HostKind::Pinned, workers),
            MemoryKind::Host => pools.host.reserve(permit, bytes, HostKind::Ordinary, workers),
        })
    }

    /// Gives cached and reserved memory back. Results in host regions that are over half empty are
    /// unpinned, so that the gaps beside them go too. It blocks, and unpinning stalls every CUDA call in
    /// the process meanwhile.
    pub fn trim(&self) -> Result<()> {
        observe!(self, "trim");
        let pools = &self.engine.pools;
        pools.device.trim().and(pools.host.trim())
    }

    /// Returns a handle whose calls never queue for memory, for an attempt that has another way to go.
    #[cfg(any(feature = "bindings", feature = "polars"))]
    pub(crate) fn without_waiting(&self) -> Self {
        let options = &self.engine.call_options;
        self.with_call_options(options.without_waiting(options.role))
    }

    fn with_call_options(&self, options: CallOptions) -> Self {
        let compute = self.compute.with_call_options(options);
        Self { engine: compute.engine.clone(), compute, settings: self.settings.clone() }
    }

    /// Makes a call that submits an upload, and submits it again if memory was short.
    fn start_upload<T>(
        &self,
        submit: impl Fn(&Engine, &mut Call) -> Result<Pending<T>>,
    ) -> Result<Pending<T>> {
        let engine = &self.engine;
        engine.start(&mut engine.call(), Direction::Upload, |call| submit(engine, call))
    }

    /// Makes such a call for a download. Slices that keep much more than their rows are compacted first.
    fn start_download<R: Resident, T>(
        &self,
        resident: &R,
        submit: impl Fn(&R, &Engine, &mut Call) -> Result<Pending<T>>,
    ) -> Result<Pending<T>> {
        let engine = &self.engine;
        engine.start(&mut engine.call(), Direction::Download, |call| {
            let compacted = self.compute.trimmed(resident, call.options());
            submit(compacted.as_ref().unwrap_or(resident), engine, call)
        })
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
