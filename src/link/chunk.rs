//! The unit of work on the link: copies that are queued together and finish together.
//!
//! A chunk is plain data. The scheduler sees only its length and whether it is staged or packable, so a new
//! kind of host work is a variant of [`HostWork`] and an arm in [`Chunk::stage`]. Staging may fail, and a
//! chunk is split only after it is staged. So such work may also fill its slot all at once, as decompressing
//! whole pages must. What is too long for a slot goes as a direct chunk, from a pinned block of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Traffic;
use super::ring::Slot;
use crate::codec::{self, BLOCK, CELL, Shape};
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

/// What a thread does with a chunk's slot, if the chunk is staged or packed.
pub(crate) enum HostWork {
    /// Before an upload, it fills the slot from this position of the source.
    FillFrom { source: Arc<dyn Fill>, start: usize },
    /// After a download, it empties the slot into host memory at this address.
    EmptyInto { address: usize },
}

/// The other way that a chunk can go, which is through a slot and packed.
struct Packing {
    shape: Shape,
    is_chosen: bool,
    wire_len: usize,
    /// The sum of the transfer's packed chunks.
    total: Arc<Mutex<Traffic>>,
}

pub(crate) struct Chunk {
    spans: Vec<Span>,
    len: usize,
    /// The bytes of `len` that have left as chunks of their own.
    split_off: usize,
    is_staged: bool,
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
        Self { spans, len, split_off: 0, is_staged: false, work: None, packing: None }
    }

    /// Makes a chunk that is copied through a slot. The spans' host addresses count from the slot's start.
    /// They cover the slot in order, with no gaps but a download's padding.
    ///
    /// # Safety
    /// The device's side must be as for [`Chunk::direct`]. The memory of [`HostWork::EmptyInto`] must reach
    /// to the end of the last span, and be this chunk's alone until its transfer has ended.
    pub(crate) unsafe fn staged(spans: Vec<Span>, work: HostWork) -> Self {
        let len = spans.last().map_or(0, |span| span.host + span.len);
        Self { spans, len, split_off: 0, is_staged: true, work: Some(work), packing: None }
    }

    /// Lets the sender pack a chunk that is one copy of whole blocks. If it does, it adds the chunk to `total`.
    ///
    /// # Safety
    /// `work` must be as for [`Chunk::staged`]. A source must write valid cells of this shape, since the
    /// kernel that unpacks them trusts their headers.
    pub(crate) unsafe fn packable(
        self,
        shape: Shape,
        work: HostWork,
        total: Arc<Mutex<Traffic>>,
    ) -> Self {
        assert!(self.spans.len() == 1 && self.len.is_multiple_of(BLOCK));
        let packing = Packing { shape, is_chosen: false, wire_len: 0, total };
        Self { work: Some(work), packing: Some(packing), ..self }
    }

    pub(crate) fn len(&self) -> usize {
        self.len - self.split_off
    }

    /// Returns whether the chunk needs a slot even when it goes raw.
    pub(crate) fn is_staged(&self) -> bool {
        self.is_staged
    }

    /// Returns the shape of a chunk that may be packed.
    pub(crate) fn shape(&self) -> Option<Shape> {
        self.packing.as_ref().map(|packing| packing.shape)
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

    fn work_on(&mut self, slot: &mut [u8]) {
        let len = self.len;
        // SAFETY: the chunk's maker has promised that this memory is the chunk's alone.
        let destination = |address| unsafe { slice::from_raw_parts_mut(address as *mut u8, len) };
        if let Some(packing) = self.packing.as_mut().filter(|packing| packing.is_chosen) {
            // The work stays, since a busy GPU can still make the chunk raw.
            let cells = &mut slot[..cells_len(len)];
            packing.wire_len = match self.work.as_ref().expect("a packable chunk has work") {
                HostWork::FillFrom { source, start } => source.pack(*start, packing.shape, cells),
                HostWork::EmptyInto { address } => {
                    codec::unpack(packing.shape, cells, destination(*address))
                }
            };
        } else if self.is_staged {
            // The work is taken, so that this thread lets go of the source and the sender need not.
            match self.work.take() {
                Some(HostWork::FillFrom { source, start }) => source.fill(start, &mut slot[..len]),
                Some(HostWork::EmptyInto { address }) => {
                    Stores::Streaming.copy(destination(address), &slot[..len]);
                }
                None => {}
            }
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
        if let Some((&Packing { shape, .. }, slot)) = self.packed().zip(slot) {
            let cells = slot.address_for(cells_len(self.len));
            let span = Span { host: cells, device: self.spans[0].device, len: self.len };
            // SAFETY: the kernel uses the same slot and device range as the copy below would. An upload's
            // extent is aligned.
            return unsafe { codec::enqueue_packed_copy(direction, shape, span, driver, stream) };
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
            total.add_bytes(self.is_staged, self.len);
            total.wire_bytes += packing.wire_len as u64;
        }
    }

    fn packed(&self) -> Option<&Packing> {
        self.packing.as_ref().filter(|packing| packing.is_chosen)
    }

    /// Returns the address that the spans' host addresses count from.
    fn host_base(&self, slot: Option<&Slot>) -> usize {
        slot.filter(|_| self.is_staged).map_or(0, |slot| slot.address_for(self.len))
    }
}

/// Returns the bytes of a slot that the cells of a packed chunk take.
fn cells_len(chunk_len: usize) -> usize {
    chunk_len / BLOCK * CELL
}
