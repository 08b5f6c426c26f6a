//! The settings that a device runs with, and the sizes derived from them.

use std::time::Duration;

use crate::system::{KIB, MIB};

/// What a [`Device`](crate::Device) runs with, defaults filled in. Sizes are in bytes.
/// [`DeviceBuilder`](crate::DeviceBuilder) explains each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Streams in each direction's pool.
    pub streams: usize,
    /// Threads that stage and touch memory.
    pub threads: usize,
    /// The size of the staging ring.
    pub staging_bytes: usize,
    /// The most pinned memory held at once.
    pub pinned_budget: usize,
    /// The most host memory held at once, pinned or not.
    pub host_budget: usize,
    /// The most device memory in use at once.
    pub device_budget: usize,
    /// The most unused device memory that stays cached for over two seconds.
    pub device_cache: usize,
    /// How long the device is idle before it gives all cached memory back.
    pub idle_time: Duration,
    /// What this process may use: the machine's memory, or its cgroup's limit where that is less.
    pub memory_limit: usize,
}

/// The thresholds that decide a transfer's path, in bytes. docs/architecture.md gives the reasons.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    /// From this size a buffer gets its own extent and may skip staging.
    pub(crate) large_buffer: usize,
    /// The most that smaller buffers share in one extent.
    pub(crate) shared_extent: usize,
    /// One piece that needs no staging.
    pub(crate) direct_piece: usize,
    /// The longest copy, up and down, while small transfers are about. They wait for up to two.
    pub(crate) yielding_piece: [usize; 2],
    /// The most that one slot of the ring holds.
    pub(crate) slot: usize,
    /// Up to this size, a dropped device block may serve the next allocation of its size directly.
    pub(crate) reused_block: usize,
    /// From this size, growing the pinned pool would stall other transfers too long.
    pub(crate) disruptive_pin: usize,
    /// From this size, a stream keeps a dictionary for its next batches instead of resending it.
    pub(crate) kept_dictionary: usize,
    /// Compacted views start a new payload buffer after this much, since their offsets are 32-bit.
    pub(crate) payload_span: usize,
}

impl Sizes {
    pub(crate) fn standard() -> Self {
        Self {
            large_buffer: MIB,
            shared_extent: 16 * MIB,
            direct_piece: 16 * MIB,
            yielding_piece: [2 * MIB, 4 * MIB],
            slot: 4 * MIB,
            reused_block: MIB,
            disruptive_pin: 8 * MIB,
            kept_dictionary: 64 * KIB,
            payload_span: 1024 * MIB,
        }
    }

    #[cfg(feature = "testing")]
    pub(crate) fn miniature() -> Self {
        Self {
            large_buffer: 256,
            shared_extent: 1024,
            direct_piece: 512,
            yielding_piece: [128, 256],
            slot: 256,
            kept_dictionary: 64,
            payload_span: 256,
            ..Self::standard()
        }
    }
}
