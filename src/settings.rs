//! The settings that a device runs with.

use std::time::Duration;

/// What a [`Device`](crate::Device) runs with, defaults filled in. Sizes are in bytes.
/// [`DeviceBuilder`](crate::DeviceBuilder) explains each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Streams in each direction's pool.
    pub streams: usize,
    /// Threads that stage and touch memory. As many again decode files.
    pub threads: usize,
    /// Whether large transfers are packed on the link where that wins.
    pub packing: bool,
    /// The size of the staging ring.
    pub staging_bytes: usize,
    /// The most pinned memory held at once.
    pub pinned_budget: usize,
    /// The most host memory held at once, pinned or not.
    pub host_budget: usize,
    /// The most device memory in use at once.
    pub device_budget: usize,
    /// Whether that budget was set, and does not follow the GPU.
    pub(crate) has_device_budget: bool,
    /// The most unused device memory that stays cached for over two seconds.
    pub device_cache: usize,
    /// How long the device is idle before it gives all cached memory back.
    pub idle_time: Duration,
    /// What this process may use: the machine's memory, or its cgroup's limit where that is less.
    pub memory_limit: usize,
}
