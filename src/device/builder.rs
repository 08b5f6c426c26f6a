//! Choosing a device and its settings.

use std::num::NonZero;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::Device;
use crate::compute::Compute;
use crate::driver::{self, AllocatorOptions, DeviceSelector, SharedDriver};
use crate::error::{Error, Result};
use crate::link::RingShape;
use crate::memory::{Accountant, Process, ProcessBudgets};
use crate::settings::Settings;
use crate::system::memory_limit;
use crate::transfer::Engine;
use crate::tuning::{
    DEFAULT_DEVICE_CACHE, DEFAULT_IDLE_TIME, DEFAULT_STREAMS, MAX_DEFAULT_THREADS, Tuning,
};

/// Settings for a [`Device`]. The defaults are the fast path. Sizes are in bytes, and only
/// [`DeviceBuilder::build`] allocates or blocks.
///
/// ```
/// let device = pinframe::Device::builder().threads(4).pinned_budget(1 << 30).build()?;
/// assert_eq!(device.settings().threads, 4);
/// # Ok::<(), pinframe::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceBuilder {
    device: DeviceSelector,
    streams: Option<usize>,
    threads: Option<usize>,
    packing: Option<bool>,
    is_unified: bool,
    staging_bytes: Option<usize>,
    pinned_budget: Option<usize>,
    host_budget: Option<usize>,
    device_budget: Option<usize>,
    device_cache: Option<usize>,
    idle_time: Option<Duration>,
    accountant: Option<Arc<dyn Accountant>>,
    tuning: Option<Tuning>,
    #[cfg(feature = "testing")]
    strict: Option<crate::testing::Strict>,
}

impl DeviceBuilder {
    /// The device to open. The default is [`DeviceSelector::Auto`].
    pub fn device(self, device: DeviceSelector) -> Self {
        Self { device, ..self }
    }

    /// The number of streams in each direction's pool, from 1 to 64. The default is 2: one stream
    /// fills the link, and the second lets other transfers in between its chunks.
    pub fn streams(self, streams: usize) -> Self {
        Self { streams: Some(streams), ..self }
    }

    /// The number of threads that stage and touch memory, from 1 to 1,024. As many again decode files, for
    /// all of the device's loads together. They sleep when idle.
    /// The default is the process's CPU quota less an eighth, up to 14.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Whether kernels may carry transfers of 512 KiB or more, and pack them, as by default. That trades
    /// the threads' time, and a little of the GPU's, for speed. The columns are the same either way.
    /// [`Settings::packing`] tells whether the device can: the host device has no link to save.
    ///
    /// Packing gives way to kernels that are running. But one that starts during a transfer, and fills
    /// the GPU with blocks that run long, holds that transfer up until one of them ends.
    pub fn packing(self, packing: bool) -> Self {
        Self { packing: Some(packing), ..self }
    }

    /// Whether columns lie in unified memory, whose pages move to whichever side touches them, so that
    /// [`Device::lend_to_host`] works on a GPU. The default is no. Giving such memory back to the
    /// driver waits for all work on the GPU.
    ///
    /// It refuses more than the GPU has free, unless you set [`DeviceBuilder::device_budget`] higher
    /// than that. Then pages are evicted as needed, which is slow and has been seen to hang GPUs.
    pub fn unified(self, is_unified: bool) -> Self {
        Self { is_unified, ..self }
    }

    /// The most that the staging ring may take, at least 64 KiB. By default it takes 6 MiB a
    /// thread and 48 MiB more, but never over 198 MiB or half the pinned budget. Where that
    /// budget has no room for it, the ring is ordinary memory.
    pub fn staging_bytes(self, bytes: usize) -> Self {
        Self { staging_bytes: Some(bytes), ..self }
    }

    /// The most pinned memory that results, the cache and the ring may hold together. Past it,
    /// transfers complete with ordinary memory. The default is half of
    /// [`Settings::memory_limit`], and it is never more than the host budget. What the process's other
    /// devices hold counts against the default, and not against a budget that you set.
    pub fn pinned_budget(self, bytes: usize) -> Self {
        Self { pinned_budget: Some(bytes), ..self }
    }

    /// The most host memory, pinned or not, that the device may hold. Past it, a download fails.
    /// The default is three quarters of [`Settings::memory_limit`], or the pinned budget where that
    /// is set higher. That default too bounds all the process's devices together.
    pub fn host_budget(self, bytes: usize) -> Self {
        Self { host_budget: Some(bytes), ..self }
    }

    /// The most device memory that columns and scratch space may use. Past it, a call fails. The
    /// default is all of the device's memory, or with [`unified`](Self::unified) what is free of it.
    pub fn device_budget(self, bytes: usize) -> Self {
        Self { device_budget: Some(bytes), ..self }
    }

    /// The most unused device memory that the pool keeps, since other programs need the rest. More
    /// stays for at most two seconds after its last use, or four after an export. The default is 64 MiB.
    pub fn device_cache(self, bytes: usize) -> Self {
        Self { device_cache: Some(bytes), ..self }
    }

    /// How long the device must be idle before it gives back all cached memory, of the host and of
    /// the device, except what [`Device::reserve`] asked for. The default is a minute.
    pub fn idle_time(self, idle_time: Duration) -> Self {
        Self { idle_time: Some(idle_time), ..self }
    }

    /// Lets the application's own accounting grant or refuse each growth, within the budgets.
    pub fn accountant(self, accountant: Arc<dyn Accountant>) -> Self {
        Self { accountant: Some(accountant), ..self }
    }

    /// Puts the strict wrapper around the driver. Use each wrapper for one device.
    #[cfg(feature = "testing")]
    pub fn strict(self, strict: &crate::testing::Strict) -> Self {
        Self { strict: Some(strict.clone()), ..self }
    }

    /// Shrinks chunks, slots and thresholds to hundreds of bytes, so that a test's small data takes
    /// the paths of bulk data.
    #[cfg(feature = "testing")]
    pub fn miniature(self) -> Self {
        Self { tuning: Some(Tuning::miniature()), ..self }
    }

    /// Shrinks the thresholds so that buffers of 8 KiB are packed, on the host device too. It
    /// replaces [`DeviceBuilder::miniature`].
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn miniature_packing(self, eagerness: crate::testing::Eagerness) -> Self {
        Self { tuning: Some(Tuning::miniature_packing(eagerness)), ..self }
    }

    /// As [`DeviceBuilder::miniature_packing`], but transfers go on a team lane of this many slots.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn miniature_team(self, eagerness: crate::testing::Eagerness, slots: usize) -> Self {
        Self { tuning: Some(Tuning::miniature_team(eagerness, slots)), ..self }
    }

    /// Opens the device. It starts threads, allocates and pins the staging ring, and blocks for
    /// some tenths of a second where the process has no CUDA context yet. A GPU's first device also
    /// loads the packing kernels, which waits for the work that is running there.
    ///
    /// # Errors
    /// [`Error::NoDriver`], [`Error::NoSuchDevice`], [`Error::InvalidSetting`], [`Error::Forked`],
    /// and [`Error::OutOfMemory`] where the host budget cannot hold the ring.
    pub fn build(self) -> Result<Device> {
        let quota = thread::available_parallelism().map_or(1, NonZero::get);
        let streams = check_range("streams", self.streams, 1..=64)?.unwrap_or(DEFAULT_STREAMS);
        let threads = check_range("threads", self.threads, 1..=1024)?;
        // A sender that has to share its core leaves the link idle.
        let threads = threads.unwrap_or((quota - quota / 8).min(MAX_DEFAULT_THREADS));
        let staging =
            check_range("staging_bytes", self.staging_bytes, RingShape::MIN_BYTES..=usize::MAX)?;

        let memory_limit = memory_limit();
        let default_host_budget = (memory_limit / 4 * 3).max(self.pinned_budget.unwrap_or(0));
        let host_budget = self.host_budget.unwrap_or(default_host_budget);
        let pinned_budget = self.pinned_budget.unwrap_or(memory_limit / 2).min(host_budget);
        // A ring too small to be worth pinning is better off large and ordinary.
        let ring_budget =
            if pinned_budget < RingShape::MIN_BYTES { host_budget } else { pinned_budget };
        let staging = staging.unwrap_or((ring_budget / 2).max(RingShape::MIN_BYTES));
        let tuning = self.tuning.unwrap_or_else(Tuning::standard);
        // A strict driver must see every allocation, so that it can poison or fail it. The copies that it holds
        // back must not pass for busy cores.
        #[cfg(feature = "testing")]
        let tuning = match self.strict {
            Some(_) => Tuning { reused_block: 0, stalls_within: Duration::ZERO, ..tuning },
            None => tuning,
        };

        let driver = self.open_driver()?;
        // Unified pages that are on the host would leave the GPU looking free for ever.
        let all_memory =
            if self.is_unified { driver.free_bytes()? } else { driver.info().total_memory() };
        let has_link = driver.info().selector() != DeviceSelector::Host;
        let packing = self.packing.unwrap_or(true) && (has_link || tuning.packed_transfer == 0);
        let ring = RingShape::new(threads, staging, packing, &tuning);
        let mut settings = Settings {
            streams,
            threads,
            packing,
            staging_bytes: ring.bytes(),
            pinned_budget,
            host_budget,
            device_budget: self.device_budget.unwrap_or(all_memory),
            has_device_budget: self.device_budget.is_some(),
            device_cache: self.device_cache.unwrap_or(DEFAULT_DEVICE_CACHE),
            idle_time: self.idle_time.unwrap_or(DEFAULT_IDLE_TIME),
            memory_limit,
        };
        // A default budget bounds all the devices of the process together, and one that is set only this one.
        let budgets = ProcessBudgets {
            process: Process::this().clone(),
            host: self.host_budget.map_or(default_host_budget, |_| usize::MAX),
            pinned: self.pinned_budget.map_or(memory_limit / 2, |_| usize::MAX),
        };
        let engine = Engine::new(driver, &mut settings, tuning, ring, &budgets, self.accountant)?;
        let compute = Compute::new(engine.clone());
        #[cfg(feature = "polars")]
        compute.load_conversions();
        Ok(Device { compute, engine, settings: Arc::new(settings) })
    }

    fn open_driver(&self) -> Result<SharedDriver> {
        let driver = driver::open(
            self.device,
            AllocatorOptions { budget: self.device_budget, is_unified: self.is_unified },
        )?;
        #[cfg(feature = "testing")]
        if let Some(strict) = &self.strict {
            return Ok(strict.wrap(driver));
        }
        Ok(driver)
    }
}

fn check_range(
    setting: &'static str,
    value: Option<usize>,
    range: RangeInclusive<usize>,
) -> Result<Option<usize>> {
    let reason = match value {
        Some(value) if value < *range.start() => format!("{value} is less than {}", range.start()),
        Some(value) if value > *range.end() => format!("{value} is more than {}", range.end()),
        _ => return Ok(value),
    };
    Err(Error::InvalidSetting { setting, reason })
}
