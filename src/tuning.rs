//! Every tuning value, each with its reason.

use crate::system::{KIB, MIB};

/// The thresholds that decide a transfer's path, in bytes. docs/architecture.md gives the reasons.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// From this size a buffer gets its own extent and may skip staging.
    pub(crate) large_buffer: usize,
    /// The most that smaller buffers share in one extent.
    pub(crate) shared_extent: usize,
    /// From this size, many small buffers travel while more are described. No small transfer has it.
    pub(crate) ahead: usize,
    /// One chunk that needs no staging.
    pub(crate) direct_chunk: usize,
    /// The longest copy, up and down, while small transfers are about. They wait for up to two.
    pub(crate) yielding_chunk: [usize; 2],
    /// The most that one slot of the ring holds, up and down. An upload's stay in the cache.
    pub(crate) slot: [usize; 2],
    /// Up to this size, a dropped device block may serve the next allocation of its size directly.
    pub(crate) reused_block: usize,
    /// From this size, growing the pinned pool would stall other transfers too long.
    pub(crate) disruptive_pin: usize,
    /// From this size, a stream keeps a dictionary for its next batches instead of resending it.
    pub(crate) kept_dictionary: usize,
    /// Compacted views start a new payload buffer after this much, since their offsets are 32-bit.
    pub(crate) payload_span: usize,
    /// From this size, a transfer is long enough for packing to pay for its start and its end.
    pub(crate) packed_transfer: usize,
    /// Through smaller slots, the launches would cost more than packing saves.
    pub(crate) packing_slot: usize,
    pub(crate) eagerness: Eagerness,
    // Scheduling the link.
}

/// When to pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(not(feature = "testing"), allow(unreachable_pub))]
pub enum Eagerness {
    /// Where that seems to win, as on a GPU. So timing decides which chunks are packed.
    Measured,
    /// Every whole block that has a codec, whether or not it shrinks.
    Always,
}

impl Tuning {
    pub(crate) fn standard() -> Self {
        Self {
            large_buffer: MIB,
            shared_extent: 16 * MIB,
            ahead: 2 * MIB,
            direct_chunk: 16 * MIB,
            yielding_chunk: [MIB, 4 * MIB],
            slot: [2 * MIB, 4 * MIB],
            reused_block: MIB,
            disruptive_pin: 8 * MIB,
            kept_dictionary: 64 * KIB,
            payload_span: 1024 * MIB,
            packed_transfer: 32 * MIB,
            packing_slot: MIB,
            eagerness: Eagerness::Measured,
            // Scheduling the link.
        }
    }

    #[cfg(feature = "testing")]
    pub(crate) fn miniature() -> Self {
        Self {
            large_buffer: 256,
            shared_extent: 1024,
            ahead: 512,
            direct_chunk: 512,
            yielding_chunk: [128, 256],
            slot: [256; 2],
            kept_dictionary: 64,
            payload_span: 256,
            ..Self::standard()
        }
    }

    #[cfg(feature = "testing")]
    pub(crate) fn miniature_packing(eagerness: Eagerness) -> Self {
        use crate::codec::{BLOCK, CELL};
        Self {
            large_buffer: BLOCK,
            shared_extent: 2 * BLOCK,
            direct_chunk: 8 * BLOCK,
            yielding_chunk: [BLOCK, 2 * BLOCK],
            slot: [3 * CELL + 128, 4 * CELL],
            packed_transfer: 0,
            packing_slot: CELL,
            eagerness,
            ..Self::standard()
        }
    }
}

// The system: copy loops and threads.

// The driver, the codecs and the kernels.

// Describing columns, and exchanging them with other libraries.

/// A compaction of views records its position once in this many rows. Filling a slot can then start
/// anywhere after a short walk, and the records take little memory.
pub(crate) const VIEW_ROWS_PER_CHECKPOINT: usize = 1024;

/// At most this many views are sampled to judge whether compacting could pay. That is enough for a
/// clear answer, and costs little beside a pass over all rows.
pub(crate) const MAX_SAMPLED_VIEWS: usize = 1024;

/// Python uploads a reader of up to this size as one merged batch, which saves a join on the device.
/// A larger one would hold too much on the host before anything is sent.
#[cfg(feature = "bindings")]
pub(crate) const MAX_MERGED_READER_BYTES: usize = 128 * MIB;

/// A table that is exported as a host stream is downloaded in slices of up to this size, which is
/// enough to fill the link.
#[cfg(feature = "bindings")]
pub(crate) const MAX_EXPORT_SLICE_BYTES: usize = 32 * MIB;

/// This many such slices fit the host budget, since a consumer such as DuckDB holds one on each of
/// its threads.
#[cfg(feature = "bindings")]
pub(crate) const EXPORT_SLICES_PER_HOST_BUDGET: usize = 128;

/// A device starts at most this many threads by default. More only wait for the same memory bus.
pub(crate) const MAX_DEFAULT_THREADS: usize = 14;

/// One stream fills the link, and a second lets other transfers in between its chunks.
pub(crate) const DEFAULT_STREAMS: usize = 2;

/// The pool keeps this much unused device memory by default. That serves small calls without the
/// driver, and leaves the rest to other programs.
pub(crate) const DEFAULT_DEVICE_CACHE: usize = 64 * MIB;

/// A device gives back its cached memory after this long without a call. Pinning it again is slow,
/// so an ordinary pause between calls must not lose it.
pub(crate) const DEFAULT_IDLE_TIME: std::time::Duration = std::time::Duration::from_secs(60);

// The loader.
