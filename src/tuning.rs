//! Every tuning value, each with its reason. Sizes are in bytes.
//!
//! The values that steer transfers and memory are fields of [`Tuning`], so that a test can override any of
//! them. [`Tuning::standard`] sets them. The other modules' values follow as constants.

use std::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The values that one device runs with. A pair is for uploads and for downloads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    // The size of a chunk.
    /// A chunk of pinned memory is this long. One copy then hides its fixed cost, and other transfers still
    /// get a turn every few hundred microseconds.
    pub(crate) direct_chunk: usize,
    /// A slot of the ring, and so a staged or packed chunk, is at most this long. An upload's slots are
    /// shorter so that they stay in the last-level cache, which other machines may share.
    ///
    /// More follows from these. They size the ring, and the scheduler's window of copies. The lanes divide a
    /// download slot among them, which bounds a small transfer in both directions. An upload slot under
    /// `packing_slot` turns packing off.
    pub(crate) slot: [usize; 2],
    /// A staged transfer is cut into at least this many chunks, or one for each thread, so that staging
    /// overlaps sending.
    pub(crate) fewest_staged_chunks: usize,
    /// A bulk transfer's staged chunks are at least this many thirds of a lane's slot, since each costs a
    /// hand-off and a driver call.
    pub(crate) shortest_staged_thirds: usize,
    /// While small transfers are about, longer copies are split to this length. A small transfer waits for
    /// up to two of them.
    pub(crate) split_len: [usize; 2],

    // Planning a transfer.
    /// From this size a buffer gets an extent of its own, so that keeping one column keeps no other, and it
    /// may skip staging. A transfer of one smaller extent is small, if it also fits a lane's slot.
    pub(crate) large_buffer: usize,
    /// Smaller buffers share extents of up to this size, since a copy of a few kilobytes costs as much as one
    /// of a hundred.
    pub(crate) shared_extent: usize,
    /// Describing this many buffers takes as long as sending them, so they travel while more are described.
    /// Wrapping this many takes as long, so such a download leaves its copies to the sender.
    pub(crate) early_send_buffers: usize,
    /// Those buffers must hold at least this much. It is more than any small transfer has.
    pub(crate) early_send_bytes: usize,
    /// Once describing has taken this long, fewer buffers travel early too, if they fill two shared extents.
    pub(crate) slow_description: Duration,
    /// Compacted views start a new payload buffer after this much, since their offsets have 32 bits.
    pub(crate) payload_span: usize,

    // Medium transfers, which their callers drive on the team lane.
    /// From this size, waking a team takes less time than the caller would need to stage alone.
    pub(crate) min_team_transfer: usize,
    /// From this size the sender's start no longer shows, and a team would keep the workers from other
    /// transfers for milliseconds.
    pub(crate) max_team_transfer: usize,
    /// The team lane has the length of this many download slots. That lets the team work on while the caller
    /// is in the driver, and still fits the cache.
    pub(crate) team_slots: usize,
    /// A transfer is cut into about this many tasks, so that its end waits little for the last one.
    pub(crate) tasks_per_transfer: usize,
    /// A task has at least this many cells, since taking a shorter one would cost too much beside it.
    pub(crate) min_task_cells: usize,
    /// A task has at most this many. An upload's gains from prefetching its source up to there.
    pub(crate) max_task_cells: [usize; 2],
    /// A worker is woken for each this many bytes, since fewer are over before it has come.
    pub(crate) bytes_per_worker: usize,
    /// From this many workers, an upload's caller runs no tasks. It would add little, and launch late.
    pub(crate) unaided_team: usize,
    /// A download's kernels run this many cells ahead for each thread, which covers a kernel's round trip.
    pub(crate) cells_ahead: usize,
    /// A launch or a copy waits for this many cells, which take the link about as long as the call takes.
    pub(crate) min_launch_cells: usize,
    /// The copy engine takes a download's waiting tasks divided by this at a time, so that its last copy
    /// ends about when the team does.
    pub(crate) raw_share_divisor: usize,
    /// A team's kernel has at most this many thread blocks. They fill the link, and leave most of the GPU to
    /// the application.
    pub(crate) team_kernel_blocks: usize,
    /// An upload waits this long for its trial kernel, which an idle GPU runs in under ten microseconds.
    pub(crate) trial_timeout: Duration,
    /// After two late trials in a row, uploads make none for this long. Each costs a tenth of such an upload.
    pub(crate) trial_backoff: Duration,
    /// A team's caller spins this many times when it has nothing to do. It is few, since each pause adds to a
    /// transfer of tens of microseconds.
    pub(crate) team_spins: usize,

    // Packing.
    /// From this size, a transfer through the sender is long enough for packing to pay for its start and its
    /// end.
    pub(crate) packed_transfer: usize,
    /// A team packs from these sizes. A download needs more, since it must sample first, and would otherwise
    /// need no core.
    pub(crate) packed_team_transfer: [usize; 2],
    /// A shorter buffer is not packed, since a launch would carry too few bytes of such buffers.
    pub(crate) packed_buffer: usize,
    /// Plain bytes between packed buffers travel with those up to this length. A longer run is worth a copy
    /// of its own.
    pub(crate) carried_plain: usize,
    /// Packing needs slots of this size. With smaller ones, the launches cost more than it saves.
    pub(crate) packing_slot: usize,
    /// Tests set this to pack whatever can be packed, since timing decides otherwise.
    pub(crate) eagerness: Eagerness,

    // Allocating, and waiting for memory.
    /// Up to this size, a dropped device block may serve the next allocation of its size directly. That saves
    /// a small transfer two of its four driver calls.
    pub(crate) reused_block: usize,
    /// Pinning more than this would stall other transfers too long, so it waits until the device is quiet.
    pub(crate) disruptive_pin: usize,
    /// From this many threads, the workers can fault in a new block's pages as they unpack into it. A cold
    /// packed download then need not wait for pinning.
    pub(crate) lazy_pin_threads: usize,
    /// That is done for a block of which more than this share is packable, so that little must be staged.
    pub(crate) lazy_pin_share: f64,
    /// The first call in a wait queue looks this often for what wakes nobody: memory that a kernel, another
    /// process or an accountant has let go of, and the loss of the device.
    pub(crate) memory_poll: Duration,
    /// A call that fails although the budget has room lacks something that cannot be watched. It tries ever
    /// less often, but at least this often.
    pub(crate) longest_memory_backoff: Duration,

    // Reading ahead in a stream.
    /// A blocking stream reads up to this many batches ahead, which makes full groups of small ones.
    pub(crate) prefetch_batches: usize,
    /// It reads up to this much ahead, which keeps the link busy for a few milliseconds.
    pub(crate) prefetch_bytes: usize,
    /// The window holds this many full groups, so that some travel while the first is used.
    pub(crate) prefetch_groups: usize,
    /// An async stream reads up to this many batches ahead. It cannot size a batch without blocking its
    /// task, so the number must suit large ones too.
    pub(crate) async_prefetch_batches: usize,
    /// Even an empty batch counts for this much, so that bytes bound every group and every merge.
    pub(crate) least_batch_bytes: usize,
    /// A stream gathers a group for at most this long. A slower source gains nothing from a fuller group,
    /// and its user would only wait.
    pub(crate) longest_grouping: Duration,
    /// From this size, a stream keeps a dictionary for its next batches. Sending a smaller one again costs
    /// less than keeping its extent alive.
    pub(crate) kept_dictionary: usize,

    // Decoding pages.
    /// Tests set this, so that the device decodes even tiny files by default.
    pub(crate) always_decodes_pages: bool,
    /// Tests fix the cores' share of Snappy's pages with this, since timing decides it otherwise.
    pub(crate) fixed_core_share: Option<f64>,

    // Scheduling the link.
    /// This many small transfers can run at once on their callers' threads. They divide one download
    /// slot's length among them, so more lanes would each carry less.
    pub(crate) lanes: usize,
    /// Each direction has this many slots beyond one for each worker, so that the link has some to work
    /// on meanwhile.
    pub(crate) spare_slots: usize,
    /// This limit on each direction's slots keeps the whole ring under 200 MiB.
    pub(crate) max_slots: usize,
    /// From this many threads, the memory bus limits staging before the cores do.
    pub(crate) bus_bound_threads: usize,
    /// The driver has this many full chunks at a time. Two fill the link, and a newcomer waits for
    /// each.
    pub(crate) copy_window: usize,
    /// Short bulk copies fill the window by their bytes, up to this many, since each has a fixed cost.
    pub(crate) max_bulk_copies: usize,
    /// A copy whose end is seen this much later than twice its usual time shows that the sender had no core.
    pub(crate) stall: Duration,
    /// Two such stalls within this time show that the cores are busy.
    pub(crate) stalls_within: Duration,
    /// The driver then has copies for this long, which is two or three of the kernel's time slices.
    pub(crate) covered_stall: Duration,
    /// Small copies need no room in the window, so this limit on all copies bounds their events.
    pub(crate) max_copies: usize,
    /// This many bytes of small chunks may go ahead of each bulk turn. They take about as long as one
    /// bulk chunk.
    pub(crate) small_burst: usize,
    /// A small chunk is charged this many bytes beyond its own, for the fixed cost of a copy.
    pub(crate) small_chunk_cost: usize,
    /// Bulk copies stay short for this long after a small transfer, since more are likely to follow.
    pub(crate) short_copies_for: Duration,
    /// After this long without an event, a sender that polls sleeps between its queries to free its
    /// core.
    pub(crate) spin_for: Duration,
    /// Each such sleep is the time without an event divided by this, so it adds little to a long wait.
    pub(crate) poll_pause_divisor: u32,
    /// A sender spins this many times between two queries, to leave the driver to other threads.
    pub(crate) poll_spins: usize,
    /// The probe spins this many times between two queries, to leave the driver to other threads.
    pub(crate) probe_spins: usize,
    /// Each direction launches its packing kernels on this many streams, so that one starts as another
    /// ends.
    pub(crate) kernel_streams: usize,
    /// At most this many packing kernels are queued, since a launched chunk can no longer go raw.
    pub(crate) max_kernels: usize,
    /// One set of samples stands for this many download slots of an extent, which keeps sampling cheap.
    pub(crate) sampled_chunks: usize,
    /// Within one buffer, that set is this many blocks, so that one may be an outlier.
    pub(crate) buffer_samples: usize,
    /// Across several buffers it is this many, since their columns differ.
    pub(crate) mixed_samples: usize,
    /// A block that packs to more than this percentage of its length is not worth the work.
    pub(crate) max_packed_percent: usize,
    /// A transfer waits a microsecond for the probe for each this many bytes, which is about a
    /// hundredth of its time.
    pub(crate) bytes_per_probe_micro: usize,
    /// Even a short transfer waits this long for the probe, which is more than an idle GPU needs.
    pub(crate) min_probe_timeout: Duration,
    /// No transfer waits longer than this for the probe, since the GPU is plainly busy by then.
    pub(crate) max_probe_timeout: Duration,
    /// The link is assumed to take this many seconds a byte until it is measured, as PCIe 5 does.
    pub(crate) link_cost: f64,
    /// A codec is assumed to take a core this many seconds a byte until it is measured.
    pub(crate) codec_cost: f64,
    /// Each new measurement scales the older ones by this, so that a cost follows the last few dozen
    /// chunks.
    pub(crate) cost_decay: f64,
    /// One staged chunk in this many goes the way that seems dearer, to keep that cost up to date.
    pub(crate) trial_interval: usize,
    /// The workers' share of the cores is checked after this much packing for each, so that one
    /// interruption does not count.
    pub(crate) core_check_period: Duration,
    /// Fewer workers than this count as this many for that period, which would otherwise be too short.
    pub(crate) core_check_threads: usize,
    /// Workers that had a core for less than this share of the time are competing with the application.
    pub(crate) min_core_share: f64,
    /// Pinned chunks then go raw for this long, which leaves the cores to the application.
    pub(crate) core_backoff: Duration,
    /// A packing kernel that takes longer than this is waiting behind the application's. A sender that
    /// polls never sleeps for longer, so that it notices.
    pub(crate) late_kernel: Duration,
    /// After a late kernel, none is launched for this many times its delay. That bounds what a busy GPU
    /// can cost.
    pub(crate) gpu_backoff_factor: u32,
    /// That back-off lasts at most this long, so that one long kernel does not end packing for minutes.
    pub(crate) max_gpu_backoff: Duration,
    // The memory pools.
    /// Host blocks that miss the cache together share a region until it has this many bytes. That
    /// bounds both the number of registrations and the share that is lost to rounding.
    pub(crate) shared_region: usize,
    /// A claim breaks into no idle region that is longer than this many times its own size, since a
    /// small result would keep all of that region from being released.
    pub(crate) max_region_factor: usize,
    /// Any claim may break into an idle region of up to this size, which covers every region that small
    /// blocks share.
    pub(crate) small_region: usize,
    /// An idle ordinary region is pinned in place of a new one if it is at most this many times as long
    /// as is needed. A longer one would waste the pinned budget.
    pub(crate) max_promotion_factor: usize,
    /// A trim retires a region whose gaps exceed its length divided by this. A fuller one is worth more
    /// as a pinned cache than its gaps are.
    pub(crate) sparse_region_divisor: usize,
    /// After the driver has refused to pin, claims do not ask again for this long, since it would
    /// likely refuse.
    pub(crate) pin_backoff: Duration,
    /// A device counts as shared for this long after two threads' transfers have overlapped, since
    /// short transfers are seldom in flight at any one moment.
    pub(crate) shared_device_period: Duration,
    /// The reaper pins deferred regions after this long without a call, when pinning is unlikely to
    /// stall one.
    pub(crate) deferred_pin_delay: Duration,
    /// The reaper waits this long after a wake-up, so that a run of drops costs one round. It also
    /// polls the fences of dropped blocks this often.
    pub(crate) reaper_interval: Duration,
    /// The reaper retries a trim that failed or met a lease after this long. Nobody waits for it, so
    /// rare tries are enough.
    pub(crate) reaper_retry: Duration,
    /// Cached device memory that goes unused for one whole period of this length is given back. A
    /// steady load keeps its cache, and others get the memory within two seconds of its end.
    pub(crate) decay_period: Duration,
    /// The reaper leaves the fence for dropped exports to the next call for this long. Fencing all the
    /// device's work spoils a graph that the application is capturing, as it may be just after it has
    /// dropped a tensor.
    pub(crate) export_fence_delay: Duration,
    /// Calls fence dropped exports at most this often, so that a loop that drops one in each round
    /// shares a fence among many rounds.
    pub(crate) export_fence_interval: Duration,
    /// A fork waits this long for downloads that are filling pinned memory, which is enough for most to
    /// end.
    pub(crate) fork_wait_for_downloads: Duration,
    /// A fork checks on those downloads this often, since the end of a lease wakes nobody.
    pub(crate) fork_poll: Duration,
    /// A fork waits this long in all. Unpinning waits for the GPU's kernels, which might be waiting for
    /// the fork.
    pub(crate) max_fork_wait: Duration,
}

/// When to pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(not(feature = "testing"), allow(unreachable_pub))]
pub enum Eagerness {
    /// A chunk is packed where that seems to win, as on a GPU. So timing decides which chunks are.
    Measured,
    /// Every whole block that has a codec is packed, whether or not it shrinks.
    Always,
}

impl Tuning {
    pub(crate) fn standard() -> Self {
        Self {
            // The size of a chunk.
            direct_chunk: 16 * MIB,
            slot: [2 * MIB, 4 * MIB],
            fewest_staged_chunks: 6,
            shortest_staged_thirds: 2,
            split_len: [MIB, 4 * MIB],
            // Planning a transfer.
            large_buffer: MIB,
            shared_extent: 16 * MIB,
            early_send_buffers: 512,
            early_send_bytes: 2 * MIB,
            slow_description: Duration::from_millis(1),
            payload_span: 1024 * MIB,
            // Medium transfers.
            min_team_transfer: 512 * KIB,
            max_team_transfer: 128 * MIB,
            team_slots: 2,
            tasks_per_transfer: 120,
            min_task_cells: 4,
            max_task_cells: [16, 8],
            bytes_per_worker: 160 * KIB,
            unaided_team: 8,
            cells_ahead: 64,
            min_launch_cells: 64,
            raw_share_divisor: 8,
            team_kernel_blocks: 128,
            trial_timeout: Duration::from_micros(60),
            trial_backoff: Duration::from_millis(100),
            team_spins: 4,
            // Packing.
            packed_transfer: 32 * MIB,
            packed_team_transfer: [2 * MIB, 12 * MIB],
            packed_buffer: 24 * KIB,
            carried_plain: 256 * KIB,
            packing_slot: MIB,
            eagerness: Eagerness::Measured,
            // Allocating, and waiting for memory.
            reused_block: MIB,
            disruptive_pin: 8 * MIB,
            lazy_pin_threads: 8,
            lazy_pin_share: 0.875,
            memory_poll: Duration::from_millis(5),
            longest_memory_backoff: Duration::from_millis(160),
            // Reading ahead in a stream.
            prefetch_batches: 256,
            prefetch_bytes: 128 * MIB,
            prefetch_groups: 8,
            async_prefetch_batches: 8,
            least_batch_bytes: 256,
            longest_grouping: Duration::from_millis(1),
            kept_dictionary: 64 * KIB,
            // Decoding pages.
            always_decodes_pages: false,
            fixed_core_share: None,
            // Scheduling the link.
            lanes: 4,
            spare_slots: 6,
            max_slots: 31,
            bus_bound_threads: 8,
            copy_window: 2,
            max_bulk_copies: 16,
            stall: Duration::from_millis(1),
            stalls_within: Duration::from_millis(500),
            covered_stall: Duration::from_millis(8),
            max_copies: 256,
            small_burst: 4 * MIB,
            small_chunk_cost: 256 * KIB,
            short_copies_for: Duration::from_millis(500),
            spin_for: Duration::from_micros(500),
            poll_pause_divisor: 8,
            poll_spins: 32,
            probe_spins: 64,
            kernel_streams: 2,
            max_kernels: 4,
            sampled_chunks: 4,
            buffer_samples: 2,
            mixed_samples: 6,
            max_packed_percent: 70,
            bytes_per_probe_micro: 5_000_000,
            min_probe_timeout: Duration::from_micros(150),
            max_probe_timeout: Duration::from_millis(1),
            link_cost: 1.0 / 50e9,
            codec_cost: 1.0 / 5e9,
            cost_decay: 0.95,
            trial_interval: 64,
            core_check_period: Duration::from_millis(5),
            core_check_threads: 4,
            min_core_share: 0.75,
            core_backoff: Duration::from_millis(100),
            late_kernel: Duration::from_millis(2),
            gpu_backoff_factor: 20,
            max_gpu_backoff: Duration::from_secs(5),
            // The memory pools.
            shared_region: 64 * MIB,
            max_region_factor: 8,
            small_region: 128 * MIB,
            max_promotion_factor: 2,
            sparse_region_divisor: 2,
            pin_backoff: Duration::from_secs(1),
            shared_device_period: Duration::from_secs(1),
            deferred_pin_delay: Duration::from_millis(500),
            reaper_interval: Duration::from_millis(10),
            reaper_retry: Duration::from_millis(900),
            decay_period: Duration::from_millis(900),
            export_fence_delay: Duration::from_secs(2),
            export_fence_interval: Duration::from_millis(10),
            fork_wait_for_downloads: Duration::from_secs(1),
            fork_poll: Duration::from_millis(1),
            max_fork_wait: Duration::from_secs(10),
        }
    }
}

/// A cancellable wait for a kernel polls at least this often, which bounds how late it ends.
pub(crate) const LONGEST_FENCE_POLL: Duration = Duration::from_millis(2);

// The system: copy loops and threads.

/// The most threads that work on futures' blocking calls at once. Further calls queue, so a flood of
/// futures cannot exhaust the process's threads.
pub(crate) const BLOCKING_POOL_MAX_WORKING: usize = 256;

/// The threads beyond that limit that only finish calls, since finishing releases memory that the working
/// ones may be waiting for.
pub(crate) const BLOCKING_POOL_SPARE_FOR_ENDS: usize = 16;

/// Threads that only wait make room for others, up to this many, which bounds the pool as a whole.
pub(crate) const BLOCKING_POOL_MAX_BLOCKED: usize = 4096;

/// An idle thread of the pool ends after this long, so a steady load starts none and a pause keeps none.
pub(crate) const BLOCKING_POOL_IDLE_TIME: Duration = Duration::from_secs(5);

/// A thread that can be interrupted asks this often whether it should stop. That is quick enough for a
/// person, and rare enough to cost nothing.
pub(crate) const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A team's caller wakes this many workers, and those wake the others. Each wake-up costs its waker about two
/// microseconds, and in a virtual machine the woken thread starts some forty later.
pub(crate) const TEAM_FIRST_WAKES: usize = 3;

/// A team's worker leaves once it has found no task for this long. That covers the allocations and
/// the kernels that its next tasks may be waiting for.
pub(crate) const TEAM_PATIENCE: Duration = Duration::from_micros(200);

/// One job faults in this much of a new mapping. That is two huge pages, which are worth a job and still
/// spread a region over the threads.
pub(crate) const TOUCHED_BYTES_PER_JOB: usize = 4 * MIB;

/// Intel's prefetcher stops at each page's end. Reading this many pages side by side, and prefetching as
/// many more, makes its cores about a quarter faster, and AMD's up to four times slower.
#[cfg(target_arch = "x86_64")]
pub(crate) const COPY_PAGES_SIDE_BY_SIDE: usize = 8;

// The driver, the codecs and the kernels.

/// At exit, threads get this long to leave the driver. A call that never returns must not hang the exit.
pub(crate) const MAX_EXIT_WAIT: Duration = Duration::from_secs(5);

/// Where a GPU has no memory pool, a block's size is rounded up to a multiple of the next power of two
/// divided by this. Similar sizes then share their cached blocks, and waste at most a sixteenth.
pub(crate) const SIZE_CLASS_DIVISOR: usize = 32;

/// Those sizes are at least this far apart, so that small blocks fall into few classes.
pub(crate) const MIN_SIZE_CLASS: usize = 512;

/// All host devices together may use the process's memory limit divided by this. That leaves room for
/// the same columns on the host.
pub(crate) const HOST_DEVICE_MEMORY_DIVISOR: usize = 4;

/// With up to this many distinct views in a block, comparing all rows with each is quicker than hashing.
pub(crate) const MAX_COMPARED_VIEWS: usize = 10;

/// The hash table of a block's distinct views has 2 to this power of slots. Its 64 entries then seldom
/// collide, and it is still quick to clear.
pub(crate) const VIEW_HASH_BITS: u32 = 10;

/// Once this many streams for jobs are busy, a job queues behind the oldest, so that jobs which wait for
/// one long kernel do not create streams without end.
pub(crate) const MAX_JOB_STREAMS: usize = 16;

/// A job allocates the words for its checks this many at a time, so that even a wide table's checks come
/// back in one small copy.
pub(crate) const CHECKS_PER_PAGE: usize = 512;

/// A block of the `interleave` kernel uses about this much shared memory. Larger tiles leave a
/// multiprocessor too few blocks to hide its waits.
pub(crate) const INTERLEAVE_TILE_BYTES: u64 = 24 << 10;

/// `contiguous` compacts no column below this size, which cannot waste enough to be worth the wait for
/// measuring it.
pub(crate) const MIN_COMPACTED_BYTES: usize = 4 * KIB;

/// `contiguous` measures views this many at a time, which bounds its scratch memory.
pub(crate) const VIEWS_MEASURED_AT_ONCE: usize = 1 << 20;

/// `contiguous` keeps an allocation that exceeds what the columns need by no more than that need divided
/// by this, since a copy would gain little.
pub(crate) const TOLERATED_WASTE_DIVISOR: usize = 8;

/// A copy between devices that cannot reach each other passes about this much through the host at a
/// time, or one buffer if that is larger. That fills the link, and bounds the pinned memory.
pub(crate) const MAX_BYTES_THROUGH_HOST: usize = 256 * MIB;

/// Such a copy also takes no more than the host budget divided by this, which leaves room for other calls.
pub(crate) const THROUGH_HOST_BUDGET_DIVISOR: usize = 4;

/// A route between two GPUs is tested with a pattern of this size, which spans many pages and takes little
/// time.
pub(crate) const PEER_PATTERN_BYTES: usize = MIB;

/// How many allowed ranges a twin remembers. No twin's inner loop uses more buffers than this, and each
/// one more lengthens the check of every access.
pub(crate) const TWIN_RECENT_RANGES: usize = 8;

// Describing columns, and exchanging them with other libraries.

/// A compaction of views records its position once in this many rows. A fill can then start anywhere
/// after reading at most a page of views, and the records take little memory.
pub(crate) const VIEW_ROWS_PER_CHECKPOINT: usize = 256;

/// From this many views, one thread would take longer to measure them than workers take to wake.
pub(crate) const MIN_VIEWS_MEASURED_IN_PARALLEL: usize = 32 * 1024;

/// A task measures this many views, which is short enough for the workers to end together.
pub(crate) const VIEWS_MEASURED_PER_TASK: usize = 16 * VIEW_ROWS_PER_CHECKPOINT;

/// From this length, strings that lie end to end are a source of their own, which needs no views
/// to be read. A source for fewer bytes would cost more to make than it saves.
pub(crate) const MIN_VERBATIM_STRETCH: usize = 32 * KIB;

/// Compaction asks for the string this many rows ahead of the one that it copies. That outlasts a
/// miss even where half the rows have none, and more gains nothing.
pub(crate) const PREFETCHED_STRINGS: usize = 32;

/// The first sample of views has this many, which settles most whole columns in a microsecond or two.
pub(crate) const MIN_SAMPLED_VIEWS: usize = 64;

/// A sample has at most one view in this many, which is one for each cache line.
pub(crate) const ROWS_PER_SAMPLED_VIEW: usize = 4;

/// At most this many views are sampled to judge whether compacting could pay. That is enough for a
/// clear answer, and costs little beside a pass over all rows.
pub(crate) const MAX_SAMPLED_VIEWS: usize = 1024;

/// From this many rows, the device converts a table for pandas or Polars. The host's pass over fewer
/// costs about as much as the launches and the waits.
#[cfg(any(feature = "bindings", feature = "polars"))]
pub(crate) const MIN_CONVERTED_ROWS: usize = 1 << 16;

/// Such a conversion waits this many nanoseconds for each value to see a kernel start. That is about
/// what the host would take, so beside a long kernel a call takes at most twice the host's time.
#[cfg(any(feature = "bindings", feature = "polars"))]
pub(crate) const CONVERSION_PATIENCE_NANOS: u64 = 1;

/// It waits at least this long, which an idle GPU never needs.
#[cfg(any(feature = "bindings", feature = "polars"))]
pub(crate) const MIN_CONVERSION_PATIENCE: Duration = Duration::from_micros(500);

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

/// Decoding runs this many bytes ahead of a reader of batches. That keeps the threads busy, and
/// bounds the memory that a load takes outside the budgets.
pub(crate) const DECODE_WINDOW: usize = 256 * MIB;

/// `Dataset::read` makes the columns that are still in their file in batches of about this size,
/// since one chunk of them can be larger than memory.
pub(crate) const MAX_HOST_BATCH_BYTES: usize = 64 * MIB;

/// A whole load has no reader to keep pace with, so it may decode further ahead: by the process's
/// memory limit divided by this.
pub(crate) const WHOLE_LOAD_WINDOW_DIVISOR: usize = 16;

/// That window stops growing at this size, so that a large machine does not spend its memory on it.
pub(crate) const MAX_WHOLE_LOAD_WINDOW: usize = 1024 * MIB;

/// A load keeps this many batches ahead of its reader by default, so that one can cross the link
/// while another waits to be taken.
pub(crate) const DEFAULT_PREFETCH: usize = 2;

/// A thread that decodes gets a stack of this size, since readers recurse through a schema's
/// levels.
pub(crate) const DECODER_STACK_BYTES: usize = 32 * MIB;

/// The decoding threads are replaced once they have all been in other loads' jobs for this long. Few healthy jobs take as
/// long, and a needless replacement costs only the start of the new threads.
pub(crate) const DECODER_STALL_TIME: Duration = Duration::from_millis(500);

/// At most this many units are started ahead, since units that take no memory would never fill the
/// window.
pub(crate) const MAX_UNITS_AHEAD: usize = 256;

/// Until a unit has been measured, units are assumed to take this many times their estimate, since
/// headers can hide the size of text.
pub(crate) const INITIAL_UNDERESTIMATE: f64 = 8.0;

/// A batch that was sized by the average row is kept if it is at most this many times too large.
/// Finding the exact row would take a search.
pub(crate) const BATCH_SIZE_TOLERANCE: f64 = 1.25;

/// One stage of a load may keep one file open for this many of the process's descriptors. A few
/// stages do so at once, a file may take two descriptors, and the application needs some too.
pub(crate) const DESCRIPTORS_PER_OPEN_FILE: usize = 16;

/// One stage of a load never keeps more files open than this, however high the limit on descriptors
/// is, since the application shares that limit.
pub(crate) const MAX_OPEN_FILES: usize = 64;

/// One warp copies 256 rows of text up to this many bytes, which takes it a few milliseconds. Longer rows are spread
/// over the whole GPU.
pub(crate) const MAX_TEXT_TILE_BYTES: usize = 256 * KIB;

/// A filter lists at once as many rows as take a quarter of its table's bytes. Within these limits on the rows and on
/// the number of lists, launches would cost more than the memory is worth.
pub(crate) const FEWEST_LISTED_ROWS: usize = 1 << 17;
pub(crate) const MAX_ROW_LISTS: usize = 32;

/// A take of up to this many rows from several batches sorts them on the host, which then takes under a millisecond.
/// Marking them on the device takes time for every batch and row of the table.
pub(crate) const MAX_HOST_SORTED_ROWS: usize = 1 << 14;

/// Expressions, and tables that grow.
pub(crate) mod eval {
    use super::{KIB, MIB};

    /// A message shows this many levels of an expression, which keeps it to a few lines.
    pub(crate) const SHOWN_EXPRESSION_DEPTH: usize = 5;

    /// Every GPU gives a block this much shared memory without being asked. The deepest stack needs half of it.
    pub(crate) const SHARED_BYTES: usize = 48 * KIB;

    /// One launch has this many reductions. Their accumulators then leave the shared memory to the stack.
    pub(crate) const REDUCTIONS_PER_LAUNCH: usize = 32;

    /// A reduction has at most this many blocks, which is several for each place on the largest GPUs. It must not
    /// depend on the GPU, since it decides the order in which floats are added.
    pub(crate) const MAX_REDUCING_BLOCKS: usize = 1584;

    /// A search for the top rows has room for this many. Sorting them takes no longer than a second pass would.
    pub(crate) const FEWEST_CANDIDATES: usize = 4096;

    /// The number of rows that a sample's threshold leaves varies more, the smaller k is. This much room makes a
    /// further pass rare.
    pub(crate) const fn candidates_per_sampled_row(k: usize) -> usize {
        2 + 12 / (k + 1)
    }

    /// A growing table joins batches once they are this many times as long as their longest. A row is then copied
    /// under five times in 10,000 appends, and a question meets a few dozen batches at most.
    pub(crate) const GROWTH_PER_JOIN: usize = 8;

    /// It joins at most this much, which bounds an append's time and memory. A batch of an eighth of this already
    /// takes a question far longer to read than to describe.
    pub(crate) const MAX_JOINED_BYTES: usize = 256 * MIB;
}

/// Values for the pages that the device decodes.
pub(crate) mod pages {
    use super::{Duration, KIB, MIB};

    /// By default a load waits a nanosecond for each this many bytes to see a kernel run, which is about half of
    /// what the host would take for them. If none does, the host decodes.
    pub(crate) const BYTES_PER_PATIENT_NANO: usize = 20;

    /// That wait is at least what an idle GPU never needs, and at most a moment.
    pub(crate) const PATIENCE: (Duration, Duration) =
        (Duration::from_micros(500), Duration::from_millis(100));

    /// By default the host decodes less than this. It takes about as long, and spares a small program the loading
    /// of the kernels.
    pub(crate) const MIN_DEVICE_BYTES: usize = MIB;

    /// It also decodes batches that are shorter than this, since a job takes about a millisecond however short.
    pub(crate) const MIN_DEVICE_BATCH: usize = 8 * MIB;

    /// A page of up to this many bytes or places never leaves a load to the host. A block takes some 50 ms for it.
    pub(crate) const LONG_PAGE_BYTES: usize = 8 * MIB;

    /// A whole load gathers row groups into batches of between these sizes. A smaller one's launches would cost
    /// more than its kernels, and a larger one would only take more scratch space.
    pub(crate) const WHOLE_BATCH_BYTES: (usize, usize) = (16 * MIB, 256 * MIB);

    /// Within those sizes it makes this many batches, so that the first starts and the last ends soon.
    pub(crate) const FEWEST_WHOLE_BATCHES: usize = 12;

    /// It cuts no row group of up to this size, which covers a million rows of an ordinary table.
    pub(crate) const LARGEST_UNCUT_BYTES: usize = 384 * MIB;

    /// It keeps this many batches under way. One batch's kernels take longer than its bytes do, and fill only
    /// a part of the GPU.
    pub(crate) const WHOLE_PREFETCH: usize = 12;

    /// A batch's pages and scratch space take up to about this many times its decoded size. That is the case
    /// for text that does not compress.
    pub(crate) const SCRATCH_FACTOR: usize = 3;

    /// By default the host takes over if a batch's pages are this many times its size. They would be sent and
    /// read again for each batch.
    pub(crate) const MAX_WORK_FACTOR: usize = 4;

    /// It also does if a batch's text and items measure this many times its size, since it can cut them finer.
    pub(crate) const MAX_OVERSHOOT: usize = 2;

    /// The host takes over if a batch's pages that outgrow a slot need this much ordinary memory. Two batches hold
    /// theirs at once.
    pub(crate) const MAX_LONG_SEGMENT_BYTES: usize = 384 * MIB;

    /// It also has fixed-size lists whose rows are longer than this, since one thread clears a null row.
    pub(crate) const MAX_FIXED_LIST_BYTES: usize = MIB;

    /// Neighbouring pages are read together up to this length, which hides the cost of a read and stays in a
    /// core's cache.
    pub(crate) const SEGMENT_BYTES: usize = 256 * KIB;

    /// A chunk that the cores decompress is about this long. It takes them as long as a whole slot that they only
    /// read, and at a load's end all wait for the last.
    pub(crate) const DECOMPRESSED_CHUNK_BYTES: usize = 384 * KIB;

    /// The cores start with all of Snappy if the pages come to at most this for each thread. A core has one page
    /// done four times sooner than a block has, so the GPU gains only where pages are many.
    pub(crate) const CORES_ALONE_BYTES: usize = 3 * MIB;

    /// The cores' share of Snappy moves by this much with each batch.
    pub(crate) const CORE_SHARE_STEP: f64 = 0.125;
}

/// How far a training loader runs ahead.
pub(crate) mod train {
    /// Steps are made in blocks of about this size, whose fixed cost is then small beside that of handing them out.
    pub(crate) const BLOCK_BYTES: usize = 32 * super::MIB;

    /// About six blocks are alive at once, and together they take less than half a window.
    pub(crate) const BLOCKS_PER_WINDOW: usize = 16;

    /// More steps in a block would gain nothing, and cost host memory.
    pub(crate) const MAX_BLOCK_STEPS: usize = 1024;

    /// Tensors that are made for each step alone take a job each, so their blocks are shorter and the first is soon ready.
    pub(crate) const MAX_LONE_STEPS: usize = 32;
}

/// Values for files of every format.
#[cfg(feature = "files")]
pub(crate) mod files {
    /// Headers are read on up to this many threads, whatever the number of cores, since the threads
    /// mostly wait for storage.
    pub(crate) const MAX_OPENING_THREADS: usize = 8;

    /// This many of a dataset's first files stay open after their headers are read, so that a load
    /// of a few files reads those only once.
    pub(crate) const MAX_FILES_KEPT_OPEN: usize = 16;

    /// Of the later files, the parsed headers are kept up to this size in all. That serves a thousand ordinary
    /// Parquet files, whose footers take as long to parse as their pages take to send.
    pub(crate) const KEPT_HEADER_BYTES: usize = 48 * super::MIB;

    /// A decoded column that its conversion makes over this many times larger is converted a batch
    /// at a time. Converting it ahead would overrun the decoding window.
    pub(crate) const MAX_EAGER_GROWTH: usize = 8;
}

/// Values for the arrays of NumPy and HDF5.
#[cfg(any(feature = "hdf5", feature = "npy"))]
pub(crate) mod arrays {
    use super::MIB;

    /// One thread decodes about this much of an array at a time, which is worth a task and still
    /// spreads a file over the threads.
    pub(crate) const TASK_BYTES: usize = 4 * MIB;

    /// A unit takes at most this much, to bound its memory. Where one row of HDF5 chunks is larger,
    /// each chunk is decoded again for several units.
    pub(crate) const MAX_UNIT_BYTES: usize = 128 * MIB;

    /// A string of variable length is guessed to take this much, since no header tells its length.
    pub(crate) const VARIABLE_TEXT_BYTES: usize = 256;
}

/// Values for NumPy's archives.
#[cfg(feature = "npy")]
pub(crate) mod npy {
    use super::{KIB, MIB};

    /// Each compressed array that is being read has a buffer of this size. It is small, since an
    /// archive may have many arrays.
    pub(crate) const INFLATE_BUFFER_BYTES: usize = 16 * KIB;

    /// Arrays that must be inflated whole move to a temporary file past this size, so that small
    /// archives need no file and large ones little memory.
    pub(crate) const MAX_SPOOL_MEMORY: usize = 16 * MIB;
}

/// Values for HDF5 files.
#[cfg(feature = "hdf5")]
pub(crate) mod hdf5 {
    use super::MIB;

    /// A file gets at most this many raw readers for its threads, since each takes a descriptor.
    pub(crate) const MAX_RAW_READERS: usize = 8;

    /// One read touches at most this many bytes of chunks, since `rust_hdf5` keeps every chunk that
    /// a read touches until the read ends.
    pub(crate) const MAX_TOUCHED_BYTES: usize = 64 * MIB;
}

/// Values for Arrow IPC files and streams.
#[cfg(feature = "ipc")]
pub(crate) mod ipc {
    use super::KIB;

    /// This much is read at the start of a message. It holds the whole header of a batch of some
    /// twenty columns, which then takes one read.
    pub(crate) const HEAD_BYTES: usize = 1024;

    /// The starts of this many messages are read together, which bounds their memory.
    pub(crate) const HEADS_AT_ONCE: usize = 4096;

    /// Up to this many threads read them, since each read waits for the system or the disk.
    pub(crate) const HEAD_READERS: usize = 4;

    /// A thread is worth starting only for this many reads.
    pub(crate) const MIN_HEADS_PER_READER: usize = 64;

    /// From this size a plain buffer is read straight into the staging ring. A shorter one is not
    /// worth a read of its own, and is read with its neighbours.
    pub(crate) const MIN_STORED_BYTES: usize = 16 * KIB;

    /// Buffers that lie closer than this are read together, since the bytes between them cost less
    /// than another read.
    pub(crate) const MAX_READ_GAP: usize = 4 * KIB;
}

/// Values for Parquet files.
#[cfg(feature = "parquet")]
pub(crate) mod parquet {
    use super::{KIB, MIB};

    /// A decoded chunk has at most this many rows. Arrays this short stay in the cache, and the
    /// allocator reuses their memory.
    pub(crate) const MAX_CHUNK_ROWS: usize = 1 << 17;

    /// A chunk of wide rows has fewer, so that all its columns together take about this much.
    pub(crate) const CHUNK_BYTES: usize = 32 * MIB;

    /// A row group that does not fit the decoding window this many times is decoded in several
    /// units. As one unit it would overshoot the window, and leave threads idle while it is handed
    /// out.
    pub(crate) const MIN_UNITS_PER_WINDOW: usize = 4;

    /// Each of those units takes about this much, so that several fit the window.
    pub(crate) const UNIT_BYTES: usize = 64 * MIB;

    /// This much is read for a page's header, which does not tell its own length. Few headers are
    /// longer, and those are read again.
    pub(crate) const PAGE_HEADER_READ_BYTES: usize = 256;

    /// One task reads the page headers of neighbouring column chunks of up to this size together, which is
    /// some fifty headers.
    pub(crate) const HEADER_TASK_BYTES: usize = 2 * MIB;

    /// A worker keeps its buffer for compressed pages up to this size, which holds the usual page.
    pub(crate) const SPARE_BUFFER_BYTES: usize = 1280 * KIB;

    /// This much of a page of lists is read first, to count its rows. That holds the levels of long lists.
    pub(crate) const LEVELS_READ_BYTES: usize = 8 * KIB;

    /// A page whose levels need more than this goes to the host. Every worker may hold as much.
    pub(crate) const MAX_LEVELS_READ_BYTES: usize = 16 * MIB;

    /// The host decodes a column chunk of more pages than this, since their descriptions would take too much
    /// memory.
    pub(crate) const MAX_DEVICE_PAGES: usize = 1 << 18;

    /// Brotli's decoder takes its input through a buffer of this size, which is allocated for each
    /// page and so is kept small.
    pub(crate) const BROTLI_BUFFER_BYTES: usize = 32 * KIB;

    /// Where no entry of a dictionary is longer than this, each key is counted as the longest
    /// entry. That saves ordinary columns a pass over their keys.
    pub(crate) const SHORT_ENTRY_BYTES: usize = 64;

    /// Planning measures the entries of a dictionary page only up to this size, since one thread
    /// plans for all that decode.
    pub(crate) const MAX_MEASURED_PAGE_BYTES: usize = 128 * KIB;

    /// Planning counts each key as at least the longest entry divided by this, which bounds its
    /// error where that entry is also the most frequent.
    pub(crate) const MAX_TEXT_UNDERESTIMATE: usize = 2;
}
/// By default a loaded batch is at most this large. More would only delay the first.
pub(crate) const LARGEST_LOADED_BATCH: usize = 64 * MIB;
/// By default a loaded batch is at least this large, since each has a fixed cost.
pub(crate) const SMALLEST_LOADED_BATCH: usize = 64 * KIB;
/// Beside the batches that are read ahead, the user holds one or two, and needs room for results.
pub(crate) const BATCHES_BESIDE_PREFETCH: usize = 6;
/// One loaded batch keeps the link busy while the next is started. More would only hold host memory.
pub(crate) const LOADS_ON_THE_LINK: usize = 2;
/// More do start while the link has less than this queued, since it takes that much to fill the ring.
pub(crate) const LOADED_BYTES_ON_THE_LINK: usize = 48 * MIB;

// Waiting for completion.

/// A cancellable wait for a kernel sleeps for the time that it has waited divided by this, so polling adds
/// at most an eighth to the wait.
pub(crate) const FENCE_POLL_DIVISOR: u32 = 8;

/// An interrupted thread checks this often whether its cancelled transfer has ended. That is soon, so the
/// interval is short.
pub(crate) const INTERRUPTED_WAIT_POLL: Duration = Duration::from_millis(1);
