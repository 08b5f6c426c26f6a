//! From columns on the device to Arrow arrays whose buffers are the pool's blocks.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};
use arrow_data::ArrayData;

use super::engine::{Engine, Flight};
use super::piece::Piece;
use super::plan::{self, Extent};
use crate::column::{DeviceBuffer, DeviceColumn};
use crate::driver::{Direction, Span};
use crate::error::{Error, Result};
use crate::memory::{DeviceBlock, HostBlock, Pinning, padded};
use crate::system::copy_streaming;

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

/// Buffers that lie end to end, or on top of each other, in one allocation: one copy's worth.
struct Run<'a> {
    block: &'a Arc<DeviceBlock>,
    device: Range<u64>,
}

/// Where a run has landed.
type Landing = (Arc<HostBlock>, usize);

impl Engine {
    pub(crate) fn download(
        &self,
        columns: &[&DeviceColumn],
        options: &DownloadOptions,
    ) -> Result<Vec<ArrayRef>> {
        if columns.iter().any(|column| column.device() != self.id) {
            return Err(Error::WrongDevice);
        }
        let mut buffers = Vec::new();
        columns
            .iter()
            .for_each(|column| column.for_each_buffer(&mut |buffer| buffers.push(buffer)));
        let (runs, run_of) = find_runs(&buffers);
        let landings = self.download_runs(&runs, options)?;

        let mut landed = buffers.iter().zip(run_of).map(|(buffer, run)| {
            let Some((run, (block, offset))) =
                run.and_then(|i| Some((&runs[i], landings[i].as_ref()?)))
            else {
                return MutableBuffer::new(0).into();
            };
            let address = block.address() + offset + (buffer.address() - run.device.start) as usize;
            // SAFETY: the buffer's bytes have landed there, in a block that nothing writes again.
            unsafe {
                let start = NonNull::new_unchecked(address as *mut u8);
                Buffer::from_custom_allocation(start, buffer.len(), block.clone())
            }
        });
        // SAFETY: `landed` has a copy of each buffer, in the order of `for_each_buffer`.
        Ok(columns.iter().map(|column| make_array(unsafe { wrap(column, &mut landed) })).collect())
    }

    fn download_runs(
        &self,
        runs: &[Run<'_>],
        options: &DownloadOptions,
    ) -> Result<Vec<Option<Landing>>> {
        let lens = runs.iter().map(|run| (run.device.end - run.device.start) as usize);
        let extents = plan::place(lens, &self.sizes);
        self.fly(Direction::Download, &extents, |flight| {
            let pinning = match options.pinned {
                true if flight.is_alone() => Pinning::UpTo(usize::MAX),
                true => Pinning::UpTo(self.sizes.disruptive_pin),
                false => Pinning::Never,
            };
            let lens = extents.iter().map(|extent| extent.len);
            let mut claim = self.pools.host.claim(lens, pinning, self.workers())?;
            let mut landings = vec![None; runs.len()];
            runs.iter().for_each(|run| flight.hold(run.block.clone()));

            while let Some(blocks) = claim.next() {
                // Pinning stalls the sender, so only what the driver already has can overlap it.
                let stalls_next = claim.will_pin();
                let direct_len = if stalls_next { usize::MAX } else { self.sizes.direct_piece };
                let mut pieces = Vec::new();
                for (index, block) in blocks {
                    let (extent, block) = (&extents[index], Arc::new(block));
                    if options.pinned && !block.is_pinned() {
                        flight.note_fallback();
                    }
                    flight.hold(block.clone());
                    // SAFETY: the block is new and as long as the extent; the flight holds it and the runs.
                    pieces.extend(unsafe {
                        download_pieces(extent, runs, &block, direct_len, flight)
                    });
                    for member in &extent.members {
                        landings[member.item] = Some((block.clone(), member.offset));
                    }
                }
                if stalls_next { flight.send_to_driver(pieces)? } else { flight.send(pieces)? }
            }
            Ok(landings)
        })
    }
}

/// The runs, and for each buffer the run that holds it. An empty buffer has none.
fn find_runs<'a>(buffers: &[&'a DeviceBuffer]) -> (Vec<Run<'a>>, Vec<Option<usize>>) {
    let mut by_address: Vec<usize> = (0..buffers.len()).collect();
    by_address.sort_by_key(|&index| buffers[index].address());
    let (mut runs, mut run_of) = (Vec::<Run<'a>>::new(), vec![None; buffers.len()]);
    for index in by_address {
        let buffer = buffers[index];
        let Some(block) = buffer.block() else { continue };
        let device = buffer.address()..buffer.address() + padded(buffer.len()) as u64;
        match runs.last_mut() {
            Some(run) if Arc::ptr_eq(run.block, block) && device.start <= run.device.end => {
                run.device.end = run.device.end.max(device.end);
            }
            _ => runs.push(Run { block, device }),
        }
        run_of[index] = Some(runs.len() - 1);
    }
    (runs, run_of)
}

/// # Safety
/// `block` must be unused memory for the extent, which the flight holds, like the runs.
unsafe fn download_pieces(
    extent: &Extent,
    runs: &[Run<'_>],
    block: &HostBlock,
    direct_len: usize,
    flight: &Flight<'_>,
) -> impl Iterator<Item = Piece> {
    let piece_len = if block.is_pinned() { direct_len } else { flight.staged_piece_len() };
    plan::cut(0..extent.len, piece_len).map(move |range| {
        let destination = block.address() + range.start;
        let spans = |host: usize| {
            let span = |part: plan::Part| Span {
                host: host + part.within.start,
                device: runs[part.item].device.start + part.start as u64,
                len: part.within.len(),
            };
            extent.parts(range.clone()).map(span).collect()
        };
        let empty_slot = move |slot: &mut [u8]| {
            // SAFETY: this range of the block is the piece's alone, and its ticket holds the block.
            let bytes = unsafe { slice::from_raw_parts_mut(destination as *mut u8, slot.len()) };
            copy_streaming(bytes, slot);
        };
        // SAFETY: the caller's promise, and nothing writes a resident buffer.
        unsafe {
            match block.is_pinned() {
                true => Piece::direct(spans(destination)),
                false => Piece::staged(spans(0), empty_slot),
            }
        }
    })
}

/// Builds the array with no pass over its rows.
///
/// # Safety
/// `landed` must yield a copy of each of the column's buffers, parents before children.
unsafe fn wrap(column: &DeviceColumn, landed: &mut impl Iterator<Item = Buffer>) -> ArrayData {
    let validity = column.validity().and_then(|_| landed.next());
    let buffers = landed.take(column.buffers().len()).collect();
    // SAFETY: a device column is a valid array with a true null count, and these are its bytes.
    unsafe {
        let bits = validity.map(|bits| BooleanBuffer::new(bits, column.offset(), column.len()));
        ArrayData::builder(column.data_type().clone())
            .len(column.len())
            .offset(column.offset())
            .nulls(bits.map(|bits| NullBuffer::new_unchecked(bits, column.null_count())))
            .buffers(buffers)
            .child_data(column.children().iter().map(|child| wrap(child, landed)).collect())
            .build_unchecked()
    }
}
