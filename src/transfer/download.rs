//! From columns on the device to Arrow arrays whose buffers are the pool's blocks.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::{mem, slice};

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;

use super::engine::{Engine, Flight, Underway};
use super::piece::Piece;
use super::plan::{self, Extent, Member, Part};
use crate::column::{DeviceBuffer, DeviceColumn};
use crate::driver::{Direction, Span};
use crate::error::{Error, Result};
use crate::memory::{DeviceBlock, HostBlock, Pinning, padded};
use crate::system::Stores;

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

/// What a stream's earlier downloads mean for its next.
#[derive(Default)]
pub(crate) struct Earlier {
    /// How many may still be under way. Pinning may stall them, as they are the caller's own.
    pub(super) underway: usize,
    /// The buffers of the last one's large dictionaries, which need not travel again.
    dictionaries: HashMap<Identity, Kept>,
}

impl Earlier {
    /// True if that released anything.
    pub(super) fn forget(&mut self) -> bool {
        !mem::take(&mut self.dictionaries).is_empty()
    }
}

/// A buffer's block, address and length.
type Identity = (usize, u64, usize);

struct Kept {
    on_host: Buffer,
    /// Keeps the identity from being reused, and not the device's memory.
    _block: Option<Weak<DeviceBlock>>,
}

fn identity(buffer: &DeviceBuffer) -> Identity {
    (buffer.block().map_or(0, |block| Arc::as_ptr(block).addr()), buffer.address(), buffer.len())
}

/// Buffers that lie end to end, or on top of each other, in one allocation: one copy's worth.
struct Run<'a> {
    block: &'a Arc<DeviceBlock>,
    device: Range<u64>,
}

impl Run<'_> {
    fn len(&self) -> usize {
        (self.device.end - self.device.start) as usize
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
    /// A stream must hand this download's arrays out only once its earlier ones have landed too.
    pub(crate) fn download(
        &self,
        columns: Vec<DeviceColumn>,
        options: &DownloadOptions,
        stream: Option<&mut Earlier>,
    ) -> Result<Underway<Vec<ArrayRef>>> {
        if columns.iter().any(|column| column.device() != self.id) {
            return Err(Error::WrongDevice);
        }
        let mut buffers = Vec::new();
        columns
            .iter()
            .for_each(|column| column.for_each_buffer(&mut |buffer| buffers.push(buffer)));
        let earlier = stream.as_deref();
        let kept = |buffer: &DeviceBuffer| {
            earlier?.dictionaries.get(&identity(buffer)).map(|kept| &kept.on_host)
        };
        let (runs, run_of) = find_runs(&buffers, |buffer| kept(buffer).is_none());
        let extents = plan::place(runs.iter().map(Run::len), &self.sizes);
        let mut to_keep =
            if earlier.is_some() { self.dictionaries_to_keep(&columns) } else { HashMap::new() };

        let underway = self.launch(Direction::Download, plan::Size::of(&extents), |flight| {
            let own_transfers = 1 + earlier.map_or(0, |earlier| earlier.underway);
            let pinning = if options.pinned { self.pinning(own_transfers) } else { Pinning::Never };
            let landings = self.send_runs(&runs, &extents, pinning, flight)?;
            // Made while the bytes travel, and read only once they have landed.
            let on_host = |(&buffer, run): (&&DeviceBuffer, Option<usize>)| {
                let on_host = match run {
                    Some(run) => landings[run]
                        .buffer(buffer.address() - runs[run].device.start, buffer.len()),
                    None => kept(buffer).cloned().unwrap_or_default(),
                };
                if let Some(kept) = to_keep.get_mut(&identity(buffer)) {
                    kept.on_host = on_host.clone();
                }
                on_host
            };
            let mut landed =
                buffers.iter().zip(run_of).map(on_host).collect::<Vec<_>>().into_iter();
            let columns = columns.clone();
            // SAFETY: by then `landed` has a copy of each buffer, in the order of `for_each_buffer`.
            let array = move |column| make_array(unsafe { wrap(&column, &mut landed) });
            Ok(|| columns.into_iter().map(array).collect())
        })?;
        if let Some(stream) = stream {
            stream.dictionaries = to_keep;
        }
        Ok(underway)
    }

    /// An entry for each buffer of a large dictionary, with its host side still to be filled in.
    fn dictionaries_to_keep(&self, columns: &[DeviceColumn]) -> HashMap<Identity, Kept> {
        let mut to_keep = HashMap::new();
        let mut keep = |values: &DeviceColumn| {
            if values.bytes() >= self.sizes.kept_dictionary {
                values.for_each_buffer(&mut |buffer| {
                    let _block = buffer.block().map(Arc::downgrade);
                    to_keep.insert(identity(buffer), Kept { on_host: Buffer::default(), _block });
                });
            }
        };
        columns.iter().for_each(|column| column.for_each_dictionary(&mut keep));
        to_keep
    }

    /// Sends every run on its way, and gives the place where each will land.
    fn send_runs(
        &self,
        runs: &[Run<'_>],
        extents: &[Extent],
        pinning: Pinning,
        flight: &mut Flight<'_>,
    ) -> Result<Vec<Landing>> {
        let lens = extents.iter().map(|extent| extent.len);
        let mut claim = self.pools.host.claim(lens, pinning, self.workers())?;
        let mut landings = Vec::with_capacity(runs.len());
        runs.iter().for_each(|run| flight.hold(run.block.clone()));

        while let Some(blocks) = claim.next() {
            // Pinning stalls the sender, so only what the driver already has can overlap it.
            let stalls_next = claim.will_pin();
            let direct_len = if stalls_next { usize::MAX } else { self.sizes.direct_piece };
            let mut pieces = Vec::new();
            for (index, block) in blocks {
                let (extent, block) = (&extents[index], Arc::new(block));
                if matches!(pinning, Pinning::UpTo(_)) && !block.is_pinned() {
                    flight.note_fallback();
                }
                flight.hold(block.clone());
                // SAFETY: the block is new and as long as the extent, and the flight holds it and
                // the runs.
                pieces.extend(unsafe { download_pieces(extent, runs, &block, direct_len, flight) });
                let landing = |member: &Member| Landing {
                    run: member.item,
                    block: block.clone(),
                    offset: member.offset,
                };
                landings.extend(extent.members.iter().map(landing));
            }
            if stalls_next { flight.send_to_driver(pieces)? } else { flight.send(pieces)? }
        }
        landings.sort_unstable_by_key(|landing| landing.run);
        Ok(landings)
    }
}

/// The runs, and for each buffer the run that holds it. An empty or unwanted one has none.
fn find_runs<'a>(
    buffers: &[&'a DeviceBuffer],
    wanted: impl Fn(&DeviceBuffer) -> bool,
) -> (Vec<Run<'a>>, Vec<Option<usize>>) {
    let mut by_address: Vec<usize> = (0..buffers.len()).collect();
    by_address.sort_by_key(|&index| buffers[index].address());
    let (mut runs, mut run_of) = (Vec::<Run<'a>>::new(), vec![None; buffers.len()]);
    for index in by_address {
        let buffer = buffers[index];
        let Some(block) = buffer.block().filter(|_| wanted(buffer)) else { continue };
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
            let span = |part: Part| Span {
                host: host + part.within.start,
                device: runs[part.item].device.start + part.start as u64,
                len: part.within.len(),
            };
            extent.parts(range.clone()).map(span).collect()
        };
        let empty_slot = move |slot: &mut [u8]| {
            // SAFETY: this range of the block is the piece's alone, and its ticket holds the block.
            let bytes = unsafe { slice::from_raw_parts_mut(destination as *mut u8, slot.len()) };
            Stores::Streaming.copy(bytes, slot);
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
