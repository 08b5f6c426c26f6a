//! The unit of work on the link: copies that are queued together and finish together.
//!
//! A chunk is plain data. The scheduler sees only its length and whether it is staged or packable, so a new
//! kind of host work is a variant of [`HostWork`] and an arm in [`Chunk::stage`]. Staging may fail, and a
//! chunk is split only after it is staged. So such work may also fill its slot all at once, as decompressing
//! whole pages must. What is too long for a slot goes as a direct chunk, from a pinned block of its own.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Traffic;
use super::ring::Slot;
use crate::codec::{self, CELL, CellRun, Piece, Shape};
use crate::driver::{Direction, Driver, Span, StreamId};
use crate::error::{Error, Result};
use crate::system::Stores;

/// The bytes of an upload, of which any range can be produced on demand.
pub(crate) trait Fill: Send + Sync {
    /// Writes the bytes from `start` on into all of `slot`.
    fn fill(&self, start: usize, slot: &mut [u8]);

    /// Packs the blocks from `start` on, one into each cell. Returns the bytes that cross the link.
    fn pack(&self, start: usize, shape: Shape, cells: &mut [u8]) -> usize;
}

/// What a thread does with staging memory. It stands for a whole extent.
#[derive(Clone)]
pub(crate) enum HostWork {
    /// Before an upload, it fills that memory from the extent's source.
    FillFrom(Arc<dyn Fill>),
    /// After a download, it empties that memory into the extent's host block, which is at this address.
    EmptyInto(usize),
}

impl HostWork {
    /// Moves the extent's bytes from `offset` on into or out of all of `staged`.
    ///
    /// # Safety
    /// A download's block must have those bytes, and nothing else may be using them.
    unsafe fn copy(&self, offset: usize, staged: &mut [u8]) {
        match self {
            Self::FillFrom(source) => source.fill(offset, staged),
            Self::EmptyInto(block) => {
                // SAFETY: the caller's promise.
                let to = unsafe { slice::from_raw_parts_mut((block + offset) as _, staged.len()) };
                Stores::Streaming.copy(to, staged);
            }
        }
    }

    /// Moves a piece into or out of its cells. If it has a shape, this returns the bytes that it takes on the
    /// link, and otherwise zero.
    ///
    /// # Safety
    /// As for [`HostWork::copy`], for the bytes of the piece.
    pub(super) unsafe fn move_piece(&self, piece: &Piece, cells: &mut [u8]) -> usize {
        match (self, piece.shape) {
            (Self::FillFrom(source), Some(shape)) => source.pack(piece.offset, shape, cells),
            (Self::EmptyInto(block), Some(shape)) => {
                // SAFETY: the caller's promise.
                let to =
                    unsafe { slice::from_raw_parts_mut((block + piece.offset) as _, piece.len) };
                codec::unpack(shape, cells, to)
            }
            (_, None) => {
                // SAFETY: the caller's promise.
                unsafe { self.copy(piece.offset, &mut cells[..piece.len]) };
                0
            }
        }
    }
}

/// The other way that a chunk can go, which is through a slot and packed.
struct Packing {
    pieces: Vec<Piece>,
    is_chosen: bool,
    wire_len: usize,
    /// The sum of the transfer's packed chunks.
    total: Arc<Mutex<Traffic>>,
}

impl Packing {
    /// Returns the bytes of a slot that the cells take.
    fn cells_len(&self) -> usize {
        self.pieces.iter().map(Piece::cells).sum::<usize>() * CELL
    }
}

pub(crate) struct Chunk {
    spans: Vec<Span>,
    len: usize,
    /// The bytes of `len` that have left as chunks of their own.
    split_off: usize,
    /// The position in its extent of a chunk that needs a slot even when it goes raw.
    staged_from: Option<usize>,
    /// This is `None` for a chunk that can only go directly, and once a raw chunk is staged.
    work: Option<HostWork>,
    packing: Option<Packing>,
}

impl Chunk {
    /// Makes a chunk that is copied to or from pinned memory.
    ///
    /// # Safety
    /// The spans must be valid for [`Driver::copy`] until the chunk's transfer has ended.
    pub(crate) unsafe fn direct(spans: Vec<Span>) -> Self {
        let len = spans.iter().map(|span| span.len).sum();
        Self { spans, len, split_off: 0, staged_from: None, work: None, packing: None }
    }

    /// Makes a chunk that is copied through a slot, and starts at `offset` of its extent. The spans' host
    /// addresses count from the slot's start. They cover the slot in order, with no gaps but a download's
    /// padding.
    ///
    /// # Safety
    /// The device's side must be as for [`Chunk::direct`]. The chunk's part of a download's block must reach
    /// to the end of the last span, and be this chunk's alone until its transfer has ended.
    pub(crate) unsafe fn staged(spans: Vec<Span>, work: HostWork, offset: usize) -> Self {
        let len = spans.last().map_or(0, |span| span.host + span.len);
        let staged_from = Some(offset);
        Self { spans, len, split_off: 0, staged_from, work: Some(work), packing: None }
    }

    /// Lets the chunk go packed, as these pieces. If it does, it is added to `total`.
    ///
    /// # Safety
    /// The pieces must be the very bytes that the spans are, and `work` as for [`Chunk::staged`]. A source
    /// must write valid cells of each piece's shape, since the kernel that unpacks them trusts their headers.
    pub(crate) unsafe fn packable(
        self,
        pieces: Vec<Piece>,
        work: HostWork,
        total: Arc<Mutex<Traffic>>,
    ) -> Self {
        let packing = Packing { pieces, is_chosen: false, wire_len: 0, total };
        Self { work: Some(work), packing: Some(packing), ..self }
    }

    /// Returns the work and the pieces of a chunk that may be packed.
    pub(super) fn packed_form(&self) -> Option<(HostWork, Vec<Piece>)> {
        Some((self.work.clone()?, self.packing.as_ref()?.pieces.clone()))
    }

    /// Returns the copies of a download's direct and packable chunk, as far as they reach these bytes of its
    /// extent.
    pub(super) fn spans_within(&self, bytes: Range<usize>) -> impl Iterator<Item = Span> {
        let Some(HostWork::EmptyInto(block)) = self.work else {
            unreachable!("a packable download has a block");
        };
        let host = block + bytes.start..block + bytes.end;
        self.spans.iter().filter_map(move |span| {
            let start = span.host.max(host.start);
            let len = (span.host + span.len).min(host.end).saturating_sub(start);
            let device = span.device + (start - span.host) as u64;
            (len > 0).then_some(Span { host: start, device, len })
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len - self.split_off
    }

    /// Returns whether the chunk needs a slot even when it goes raw.
    pub(crate) fn is_staged(&self) -> bool {
        self.staged_from.is_some()
    }

    /// Returns the shape of a packable chunk's longest packed piece, by which its cost is judged.
    pub(crate) fn shape(&self) -> Option<Shape> {
        self.packing.as_ref()?.pieces.iter().max_by_key(|piece| piece.packed_bytes())?.shape
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.packed().is_some()
    }

    pub(crate) fn choose_packed(&mut self) {
        if let Some(packing) = &mut self.packing {
            packing.is_chosen = true;
        }
    }

    /// Makes the chunk raw for good. Any cells that it has staged are void.
    pub(crate) fn choose_raw(&mut self) {
        self.packing = None;
    }

    /// Does the host's work on the slot: before the copy of an upload, or after that of a download.
    pub(crate) fn stage(&mut self, slot: &mut Slot) -> Result<()> {
        // A source may run a file's reader, and its panic must fail only this transfer.
        catch_unwind(AssertUnwindSafe(|| self.work_on(slot.bytes())))
            .map_err(|_| Error::Internal { reason: "staging panicked" })
    }

    fn work_on(&mut self, mut slot: &mut [u8]) {
        if let Some(packing) = self.packing.as_mut().filter(|packing| packing.is_chosen) {
            // The work stays, since a busy GPU can still make the chunk raw.
            let work = self.work.as_ref().expect("a packable chunk has work");
            for piece in &packing.pieces {
                let cells =
                    slot.split_off_mut(..piece.cells() * CELL).expect("a chunk fits its slot");
                // SAFETY: the chunk's maker has promised that its bytes are the chunk's alone.
                packing.wire_len += unsafe { work.move_piece(piece, cells) };
            }
        } else if let Some(offset) = self.staged_from
            // The work is taken, so that this thread lets go of the source and the sender need not.
            && let Some(work) = self.work.take()
        {
            // SAFETY: as above.
            unsafe { work.copy(offset, &mut slot[..self.len]) };
        }
    }

    /// Queues the copies, or the kernel of a packed chunk. After an error, some may be queued all the same.
    ///
    /// # Safety
    /// A staged or packed chunk needs a slot, which nothing else may use until the stream is past the
    /// chunk. An upload must have been staged into it.
    pub(crate) unsafe fn enqueue(
        &self,
        driver: &dyn Driver,
        direction: Direction,
        slot: Option<&Slot>,
        stream: &StreamId,
    ) -> Result<()> {
        if let Some((packing, slot)) = self.packed().zip(slot) {
            let cells = CellRun::of_slot(slot.address_for(packing.cells_len()));
            let pieces = packing.pieces.iter().copied();
            // SAFETY: the kernel uses the same slot and device ranges as the copies below would. An upload's
            // buffers are aligned and padded.
            return unsafe { codec::enqueue_packed_copy(direction, cells, pieces, driver, stream) };
        }
        let base = self.host_base(slot);
        for &span in &self.spans {
            // SAFETY: the caller has promised the slot, and the chunk's maker the rest.
            unsafe { driver.copy(direction, Span { host: base + span.host, ..span }, stream)? };
        }
        Ok(())
    }

    /// Takes the first `len` bytes of the copies as a direct chunk, if there are more than that.
    ///
    /// # Safety
    /// The slot must be as for [`Chunk::enqueue`] until the new chunk too has ended. So it must be ready
    /// for the copies, and must not be emptied before then.
    pub(crate) unsafe fn split_front(&mut self, len: usize, slot: Option<&Slot>) -> Option<Self> {
        if self.spans.iter().map(|span| span.len).sum::<usize>() <= len {
            return None;
        }
        let base = self.host_base(slot);
        let mut front = Vec::new();
        let mut room = len;
        for span in &mut self.spans {
            let taken = span.len.min(room);
            if taken > 0 {
                front.push(Span { host: base + span.host, device: span.device, len: taken });
            }
            span.host += taken;
            span.device += taken as u64;
            span.len -= taken;
            room -= taken;
        }
        self.spans.retain(|span| span.len > 0);
        self.split_off += len;
        // SAFETY: the caller has promised the slot, and this chunk's maker the rest.
        Some(unsafe { Self::direct(front) })
    }

    /// Counts the chunk if it was packed, and releases all that it holds.
    pub(crate) fn settle(self) {
        if let Some(packing) = self.packed() {
            let mut total = packing.total.lock();
            total.add_bytes(self.is_staged(), packing.pieces.iter().map(Piece::packed_bytes).sum());
            total.wire_bytes += packing.wire_len as u64;
        }
    }

    fn packed(&self) -> Option<&Packing> {
        self.packing.as_ref().filter(|packing| packing.is_chosen)
    }

    /// Returns the address that the spans' host addresses count from.
    fn host_base(&self, slot: Option<&Slot>) -> usize {
        slot.filter(|_| self.is_staged()).map_or(0, |slot| slot.address_for(self.len))
    }
}
