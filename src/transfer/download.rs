//! From columns on the device to Arrow arrays whose buffers are the pool's blocks.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_buffer::Buffer;

use super::earlier::{Earlier, HostCopies};
use super::engine::Engine;
use super::pending::{Flight, Pending};
use super::plan::{self, Extent, Member, Part};
use super::runs::{Run, find_runs, worth_packing};
use super::wrap::{is_wrapped_unread, wrap_all};
use crate::codec;
use crate::column::{DeviceColumn, Window};
use crate::driver::{Direction, Span};
use crate::error::{Error, Result};
use crate::link::Chunk;
use crate::link::PackableRange;
use crate::memory::{HostBlock, Pinning};
use crate::system::Stores;

/// From this many, the threads have time to spare beside faulting in a new result's pages.
const AMPLE_THREADS: usize = 8;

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

/// Where a run lands.
struct Landing {
    run: usize,
    block: Arc<HostBlock>,
    offset: usize,
}

impl Landing {
    /// `len` bytes from `start` of the run, which must have them.
    fn buffer(&self, start: u64, len: usize) -> Buffer {
        let address = self.block.address() + self.offset + start as usize;
        // SAFETY: the range lies in the block, which nothing writes once the transfer has landed.
        unsafe {
            Buffer::from_custom_allocation(
                NonNull::new_unchecked(address as _),
                len,
                self.block.clone(),
            )
        }
    }
}

impl Engine {
    /// Starts a download, once the kernels that write its columns are done. That wait is the
    /// caller's own: on a sender's stream it would hold up every other transfer.
    ///
    /// `name_of` names a column by its position, for an error. A stream must hand this download's
    /// arrays out only once its earlier ones have landed too.
    pub(crate) fn download(
        &self,
        columns: Vec<DeviceColumn>,
        name_of: impl FnOnce(usize) -> String + Send + 'static,
        options: &DownloadOptions,
        stream: Option<&mut Earlier>,
    ) -> Result<Pending<Vec<ArrayRef>>> {
        columns.iter().try_for_each(|column| self.check_owns(column))?;
        let mut windows = Vec::new();
        columns
            .iter()
            .for_each(|column| column.for_each_window(&mut |window| windows.push(window)));
        let earlier = stream.as_deref();
        let kept = |window: &Window<'_>| earlier?.dictionaries.get(window);
        let (runs, run_of) = find_runs(&windows, |window| kept(window).is_none());
        runs.iter()
            .filter_map(|run| run.block.unfinished_write())
            .try_for_each(|write| self.call_options.wait_for(&write))?;
        let extents = plan::place(runs.iter().map(Run::len), &self.tuning);
        let mut to_keep =
            earlier.map(|_| HostCopies::wanted_of(&columns, self.tuning.kept_dictionary));

        let pending = self.launch(Direction::Download, plan::Size::of(&extents), |flight| {
            let own_transfers = 1 + earlier.map_or(0, |earlier| earlier.pending);
            let pinning =
                if options.pinned { Pinning::Beside(own_transfers) } else { Pinning::Never };
            let packable = worth_packing(&columns, &runs, &extents, flight)?;
            let landings = self.send_runs(&runs, &extents, &packable, pinning, flight)?;
            // Made while the bytes travel, and read only once they have landed.
            let on_host = |(window, run): (&Window<'_>, Option<usize>)| {
                let bytes = match run {
                    Some(run) => {
                        landings[run].buffer(window.address - runs[run].device.start, window.len)
                    }
                    None => kept(window).cloned().unwrap_or_default(),
                };
                to_keep.iter_mut().for_each(|copies| copies.offer(window, &bytes));
                bytes
            };
            let mut landed =
                windows.iter().zip(run_of).map(on_host).collect::<Vec<_>>().into_iter();
            // SAFETY: `landed` has a buffer for each window, and none is read yet.
            let early = columns
                .iter()
                .all(is_wrapped_unread)
                .then(|| unsafe { wrap_all(&columns, &mut landed) });
            Ok(|| (early, landed))
        })?;
        if let Some((stream, to_keep)) = stream.zip(to_keep) {
            stream.dictionaries = to_keep;
        }
        Ok(pending.and_then(move |(early, mut landed)| {
            // SAFETY: by now `landed` has a copy of each window.
            let arrays = early.unwrap_or_else(|| unsafe { wrap_all(&columns, &mut landed) });
            arrays.map_err(|(index, error)| Error::invalid_array(&name_of(index), error))
        }))
    }

    /// Sends every run on its way, and gives the place where each will land.
    fn send_runs(
        &self,
        runs: &[Run<'_>],
        extents: &[Extent],
        packable: &[Vec<PackableRange>],
        pinning: Pinning,
        flight: &mut Flight<'_>,
    ) -> Result<Vec<Landing>> {
        let lens = extents.iter().map(|extent| extent.len);
        // The device never touches where packed chunks land, so pinning that can wait for a lull.
        let is_unpacked_into = |index: usize| {
            let packed: usize =
                packable[index].iter().map(|packed_range| packed_range.bytes.len()).sum();
            self.threads >= AMPLE_THREADS && packed > extents[index].len / 8 * 7
        };
        let mut claim =
            self.pools.host.claim_sparing(lens, pinning, &is_unpacked_into, self.workers())?;
        let mut landings = Vec::with_capacity(runs.len());
        runs.iter().for_each(|run| flight.hold(run.block.clone()));

        while let Some(blocks) = claim.next() {
            // Pinning stalls the sender, so only what the driver already has can overlap it.
            let stalls_next = claim.will_pin();
            let direct_len = if stalls_next { usize::MAX } else { self.tuning.direct_chunk };
            let mut chunks = Vec::new();
            for (index, mut block) in blocks {
                if let Some(lease) = block.take_lease() {
                    flight.hold(lease);
                }
                let (extent, block) = (&extents[index], Arc::new(block));
                if matches!(pinning, Pinning::Beside(_))
                    && !block.is_pinned()
                    && !claim.has_spared(index)
                {
                    flight.note_fallback();
                }
                flight.hold(block.clone());
                let plan = (extent, if stalls_next { &[][..] } else { &packable[index] });
                // SAFETY: the block is new and as long as the extent, and the flight holds it and
                // the runs.
                chunks.extend(unsafe { download_chunks(plan, runs, &block, direct_len, flight) });
                let landing = |member: &Member| Landing {
                    run: member.item,
                    block: block.clone(),
                    offset: member.offset,
                };
                landings.extend(extent.members.iter().map(landing));
            }
            // The workers start with what shrinks most, and the link takes what they leave.
            chunks.sort_by_key(|&(packed_len, _)| packed_len);
            let chunks = chunks.into_iter().map(|(_, chunk)| chunk).collect();
            if stalls_next { flight.send_to_driver(chunks)? } else { flight.send(chunks)? }
        }
        landings.sort_unstable_by_key(|landing| landing.run);
        Ok(landings)
    }
}

/// Each chunk with what a sample of it packs to, or zero.
///
/// # Safety
/// `block` must be unused memory for the extent, which the flight holds, like the runs.
unsafe fn download_chunks(
    (extent, packable): (&Extent, &[PackableRange]),
    runs: &[Run<'_>],
    block: &HostBlock,
    direct_len: usize,
    flight: &mut Flight<'_>,
) -> Vec<(usize, Chunk)> {
    let landing_place = |range: &Range<usize>| {
        let (address, len) = (block.address() + range.start, range.len());
        // SAFETY: this range of the block is one chunk's alone, and its ticket holds the block.
        move || unsafe { slice::from_raw_parts_mut(address as *mut u8, len) }
    };
    let chunk = |range: Range<usize>| {
        let spans = |host: usize| {
            let span = |part: Part| Span {
                host: host + part.within.start,
                device: runs[part.item].device.start + part.start as u64,
                len: part.within.len().min(runs[part.item].len() - part.start),
            };
            extent.parts(range.clone()).map(span).collect()
        };
        let to = landing_place(&range);
        let empty_slot =
            move |slot: &mut [u8]| Stores::Streaming.copy(&mut to()[..slot.len()], slot);
        // SAFETY: the caller's promise, and nothing writes a block that has another holder.
        unsafe {
            match block.is_pinned() {
                true => Chunk::direct(spans(block.address() + range.start)),
                false => Chunk::staged(spans(0), empty_slot),
            }
        }
    };
    let raw_len = if block.is_pinned() { direct_len } else { flight.staged_chunk_len() };
    let mut chunks = Vec::new();
    for (range, packed_range) in PackableRange::partition(packable, extent.len) {
        if let Some(&PackableRange { shape, packed_len, .. }) = packed_range {
            let to = landing_place(&range);
            let unpack = move |cells: &mut [u8]| codec::unpack(shape, cells, to());
            // SAFETY: it is no upload.
            let chunk = unsafe { chunk(range).packable(shape, flight.savings(), unpack) };
            chunks.push((packed_len, chunk));
        } else {
            chunks.extend(crate::system::cut(range, raw_len).map(|range| (0, chunk(range))));
        }
    }
    chunks
}
