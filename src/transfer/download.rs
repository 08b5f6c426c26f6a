//! A download, from top to bottom: collect, plan, allocate, submit, wrap.
//!
//! The pool's pinned blocks become the result's buffers, so the result is never copied again.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_buffer::Buffer;

use super::dictionary_cache::DictionaryCache;
use super::engine::Engine;
use super::pending::Pending;
use super::plan::{self, Extent, Part};
use super::runs::{Run, find_runs, packable_ranges};
use super::submission::Submission;
use super::wrap::Wrapping;
use crate::call::Call;
use crate::column::{DeviceColumn, Window};
use crate::driver::{Direction, Span};
use crate::error::{Error, Result};
use crate::link::{Chunk, HostWork, PackableRange};
use crate::memory::{HostBlock, Pinning};
use crate::system::cut;

/// Choices for one download; see [`Device::download_with`](crate::Device::download_with).
#[derive(Clone, Debug)]
pub struct DownloadOptions {
    pinned: bool,
}

impl DownloadOptions {
    /// What [`Device::download`](crate::Device::download) uses.
    pub fn new() -> Self {
        Self { pinned: true }
    }

    /// Whether the result should lie in pinned memory, as by default.
    ///
    /// Say no for a result that you keep for long: it then leaves the pinned budget to others,
    /// at the price of one copy through the staging ring.
    #[must_use]
    pub fn pinned(mut self, pinned: bool) -> Self {
        self.pinned = pinned;
        self
    }
}

impl Default for DownloadOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl Engine {
    /// Submits the download of some columns. `name_of` names a column by its position, for an error.
    ///
    /// A stream passes the dictionaries of its last download, which are not sent again. It must hand out
    /// this download's arrays only once that one has landed too.
    pub(crate) fn download(
        &self,
        call: &mut Call,
        columns: Vec<DeviceColumn>,
        name_of: impl FnOnce(usize) -> String + Send + 'static,
        options: &DownloadOptions,
        cache: Option<&mut DictionaryCache>,
    ) -> Result<Pending<Vec<ArrayRef>>> {
        // 1. Collect the window of each buffer that the rows reach, and join neighbours into runs.
        let mut windows = Vec::new();
        for column in &columns {
            self.check_owns(column)?;
            column.for_each_window(&mut |window| windows.push(window));
        }
        let cached = |window: &Window<'_>| cache.as_deref()?.get(window);
        let (runs, run_of) = find_runs(&windows, |window| cached(window).is_none());

        // The caller waits for the kernels that write them. On a sender's stream, that wait would hold up
        // every other transfer.
        for write in runs.iter().filter_map(|run| run.block.unfinished_write()) {
            call.options().wait_for(&write)?;
        }

        // 2. Plan: lay the runs out in extents, and sample those for packing.
        let extents = plan::place(runs.iter().map(Run::len), &self.tuning);
        let mut submission = Submission::new(self, call, Direction::Download)?;
        // A caller that drives its download queues nothing while it wraps, which for many buffers takes long.
        if !options.pinned || windows.len() >= self.tuning.early_send_buffers {
            submission.forgo_team();
        }
        submission.announce(&extents)?;
        let packable = packable_ranges(&columns, &runs, &extents, &submission)?;

        // 3 and 4. Allocate and submit.
        let destinations =
            self.send_runs(call, &mut submission, &runs, &extents, &packable, options)?;

        // 5. Wrap the blocks as Arrow buffers while the bytes travel. Nothing reads them yet.
        let mut next_cache = cache
            .is_some()
            .then(|| DictionaryCache::for_columns(&columns, self.tuning.kept_dictionary));
        let mut buffers = Vec::with_capacity(windows.len());
        for (window, run) in windows.iter().zip(run_of) {
            let buffer = match run {
                Some(run) => {
                    destinations[run].buffer(window.address - runs[run].device.start, window.len)
                }
                None => cached(window).cloned().unwrap_or_default(),
            };
            if let Some(next_cache) = &mut next_cache {
                next_cache.offer(window, &buffer);
            }
            buffers.push(buffer);
        }
        if let Some((cache, next_cache)) = cache.zip(next_cache) {
            *cache = next_cache;
        }

        // Plain arrays are made now too. Making the others may read their bytes, so it waits for the landing.
        // SAFETY: there is a buffer for each window, which is a copy of it once the transfer has landed.
        let wrapping = unsafe { Wrapping::start(columns, buffers) };
        Ok(submission.finish(()).and_then(move |()| {
            wrapping.finish().map_err(|(index, error)| Error::invalid_array(&name_of(index), error))
        }))
    }

    /// Sends every run to a new host block, and returns where each will land.
    fn send_runs(
        &self,
        call: &mut Call,
        submission: &mut Submission<'_>,
        runs: &[Run<'_>],
        extents: &[Extent],
        packable: &[Vec<PackableRange>],
        options: &DownloadOptions,
    ) -> Result<Vec<Destination>> {
        // 3. Allocate: claim a block for each extent. The device never touches a block that workers unpack
        // into, so pinning it can wait until later, if the workers have time to fault its pages in.
        let pinning = if options.pinned {
            Pinning::Preferred { own_transfers: 1 + call.earlier_transfers }
        } else {
            Pinning::Never
        };
        let can_pin_later = |index: usize| {
            let packed: usize = packable[index].iter().map(PackableRange::packed_bytes).sum();
            self.threads >= self.tuning.lazy_pin_threads
                && packed as f64 > extents[index].len as f64 * self.tuning.lazy_pin_share
        };
        let lens = extents.iter().map(|extent| extent.len);
        let (pool, workers) = (&self.pools.host, self.workers());
        let mut claim = pool.claim(&mut call.permit, lens, pinning, &can_pin_later, workers)?;
        for run in runs {
            submission.hold(run.block.clone());
        }

        // 4. Submit. A cold pool pins one region at a time, and the device fills each while the next is pinned.
        let mut destinations = Vec::with_capacity(runs.len());
        while let Some(blocks) = claim.next() {
            // Pinning stalls the sender, so only long raw copies that the driver already has can overlap it.
            let pins_next = claim.will_pin();
            let direct_len = if pins_next { usize::MAX } else { self.tuning.direct_chunk };
            let is_whole = blocks.len() == extents.len();
            let mut chunks = Vec::new();
            for (index, mut block) in blocks {
                if options.pinned && !block.is_pinned() && !claim.is_pinned_later(index) {
                    submission.note_fallback();
                }
                if let Some(lease) = block.take_lease() {
                    submission.hold(lease);
                }
                let (extent, block) = (&extents[index], Arc::new(block));
                submission.hold(block.clone());
                let packable = if pins_next { &[][..] } else { &packable[index] };
                // SAFETY: the block is new and as long as the extent, and the submission holds it and the runs.
                chunks.extend(unsafe {
                    download_chunks(extent, runs, &block, packable, direct_len, submission)
                });
                for member in &extent.members {
                    let block = block.clone();
                    destinations.push(Destination {
                        run: member.item,
                        block,
                        offset: member.offset,
                    });
                }
            }
            // The workers start with what shrinks most, and the link takes what they leave.
            chunks.sort_by_key(|&(packed_len, _)| packed_len);
            let chunks = chunks.into_iter().map(|(_, chunk)| chunk).collect();
            if is_whole {
                submission.send_all(chunks)?;
            } else if pins_next {
                submission.send_to_driver(chunks)?;
            } else {
                submission.send(chunks)?;
            }
        }
        destinations.sort_unstable_by_key(|destination| destination.run);
        Ok(destinations)
    }
}

/// Cuts an extent into chunks: direct if its block is pinned, and otherwise staged. Each comes with the
/// packed length of its sample, or with zero if it is not packable.
///
/// # Safety
/// `block` must be unused memory for the extent. The submission must hold it, and the runs.
unsafe fn download_chunks(
    extent: &Extent,
    runs: &[Run<'_>],
    block: &HostBlock,
    packable: &[PackableRange],
    direct_len: usize,
    submission: &mut Submission<'_>,
) -> Vec<(usize, Chunk)> {
    let spans = |range: Range<usize>, host: usize| {
        let span = |part: Part| Span {
            host: host + part.within.start,
            device: runs[part.item].device.start + part.start as u64,
            len: part.within.len().min(runs[part.item].len().saturating_sub(part.start)),
        };
        extent.parts(range).map(span).filter(|span| span.len > 0).collect()
    };
    let work = HostWork::EmptyInto(block.address());
    let raw_chunk = |range: Range<usize>| {
        let start = range.start;
        // SAFETY: the caller has promised both sides, and no two chunks share a range of the block. Nothing
        // writes a device block that has another holder.
        unsafe {
            if block.is_pinned() {
                Chunk::direct(spans(range, block.address() + start))
            } else {
                Chunk::staged(spans(range, 0), work.clone(), start)
            }
        }
    };
    let raw_len = if block.is_pinned() { direct_len } else { submission.staged_chunk_len() };
    let mut chunks = Vec::new();
    for (range, packable) in PackableRange::partition(packable, extent.len) {
        if let Some(packed) = packable {
            let total = submission.packed_total();
            // SAFETY: this range of the block is the chunk's alone, and the pieces are its runs' bytes.
            let chunk = unsafe { raw_chunk(range).packable(packed.pieces, work.clone(), total) };
            chunks.push((packed.packed_len, chunk));
        } else {
            chunks.extend(cut(range, raw_len).map(|range| (0, raw_chunk(range))));
        }
    }
    // A gap between two packable chunks may be nothing but padding.
    chunks.retain(|(_, chunk)| chunk.len() > 0);
    chunks
}

/// The place on the host where a run lands.
struct Destination {
    run: usize,
    block: Arc<HostBlock>,
    offset: usize,
}

impl Destination {
    /// Returns the `len` bytes from `start` of the run, which must have them.
    fn buffer(&self, start: u64, len: usize) -> Buffer {
        let address = self.block.address() + self.offset + start as usize;
        // SAFETY: the range lies in the block, which nothing writes once the transfer has landed.
        unsafe {
            let start = NonNull::new_unchecked(address as *mut u8);
            Buffer::from_custom_allocation(start, len, self.block.clone())
        }
    }
}
