//! A device's statistics and health.

use super::Device;
use crate::driver::Direction;
use crate::error::Result;
use crate::link::Traffic;
use crate::memory::MemoryUsage;

/// A device's memory and traffic at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Device memory. Its budget bounds `used`, and the driver's pool to within a step of 32 MiB.
    pub device: MemoryUsage,
    /// Pinned host memory, the staging ring included. Its budget bounds `used + cached`.
    pub pinned: MemoryUsage,
    /// All host memory, the pinned included. Its budget bounds `used + cached`.
    pub host: MemoryUsage,
    /// The bytes of the device that no process holds.
    pub free_device_memory: usize,
    /// The totals of the uploads so far, and those in flight.
    pub uploads: Traffic,
    /// The totals of the downloads so far, and those in flight.
    pub downloads: Traffic,
    /// The number of transfers that wanted pinned memory and completed, more slowly, with ordinary
    /// memory: the budget was spent, the driver refused, or pinning would have stalled other
    /// transfers.
    pub pin_fallbacks: u64,
    /// The bytes of loaded columns that the device has decoded from Parquet's pages.
    pub bytes_decoded_on_device: u64,
    /// The bytes of all other loaded columns, which crossed the link as columns.
    pub bytes_decoded_on_host: u64,
    /// The number of calls that are waiting for memory.
    pub waiting_for_memory: usize,
    /// Whether the device still works. It is false once a call has found the device lost, and in a
    /// forked child.
    pub is_healthy: bool,
}

impl Device {
    /// Returns the current memory use and traffic, which are all zero in a forked child. It asks
    /// the driver, which can block behind pinning.
    pub fn statistics(&self) -> Statistics {
        let engine = &self.engine;
        if engine.begin_call().is_err() {
            return Statistics::default();
        }
        let pools = &engine.pools;
        let free = engine.driver().free_bytes();
        let (bytes_decoded_on_device, bytes_decoded_on_host) = engine.counters.loaded();
        Statistics {
            device: pools.device.usage(),
            pinned: pools.host.pinned_usage(),
            host: pools.host.total_usage(),
            free_device_memory: free.inspect_err(|error| engine.health().note(error)).unwrap_or(0),
            uploads: engine.traffic(Direction::Upload),
            downloads: engine.traffic(Direction::Download),
            pin_fallbacks: engine.counters.pin_fallbacks(),
            bytes_decoded_on_device,
            bytes_decoded_on_host,
            waiting_for_memory: pools.waiters(),
            is_healthy: engine.health().check().is_ok(),
        }
    }

    /// Asks the driver whether the device still works, which can block behind pinning.
    ///
    /// # Errors
    /// [`DeviceLost`](crate::Error::DeviceLost), as after anyone's kernel has faulted, and
    /// [`Forked`](crate::Error::Forked).
    pub fn health(&self) -> Result<()> {
        let health = self.engine.health();
        health.check()?;
        self.engine.pools.device.check_for_loss(health);
        health.check()
    }

    /// Sets the `metrics` gauges from [`Device::statistics`]. Call it before each scrape; counters and
    /// histograms need no such call.
    #[cfg(feature = "metrics")]
    pub fn record_metrics(&self) {
        let now = self.statistics();
        let device = self.info().selector().to_string();
        let set = |name: &'static str, labels: &[(&'static str, &'static str)], value: usize| {
            let labels = labels.iter().map(|&(key, text)| metrics::Label::new(key, text));
            let labels: Vec<_> =
                [metrics::Label::new("device", device.clone())].into_iter().chain(labels).collect();
            metrics::gauge!(name, labels).set(value as f64);
        };
        for (memory, usage) in [("device", now.device), ("pinned", now.pinned), ("host", now.host)]
        {
            for (state, bytes) in
                [("used", usage.used), ("cached", usage.cached), ("budget", usage.budget)]
            {
                set("pinframe_memory_bytes", &[("memory", memory), ("state", state)], bytes);
            }
        }
        for (direction, traffic) in [("upload", now.uploads), ("download", now.downloads)] {
            set("pinframe_transfers_in_flight", &[("direction", direction)], traffic.in_flight);
            set("pinframe_queued_bytes", &[("direction", direction)], traffic.queued_bytes);
        }
        set("pinframe_free_device_memory_bytes", &[], now.free_device_memory);
        set("pinframe_waiting_for_memory", &[], now.waiting_for_memory);
        set("pinframe_healthy", &[], now.is_healthy.into());
    }
}
