//! The unit of work on the link.

use std::sync::Arc;

use super::ring::Slot;
use crate::codec::{self, BLOCK, CELL, Shape};
use crate::driver::{Direction, Driver, Span, StreamId};
use crate::error::Result;

/// Work on the host for a staged chunk, given the chunk's bytes of a slot.
type Staging = Box<dyn FnOnce(&mut [u8]) + Send>;

/// The same for a packed chunk, given its cells. It gives the bytes of them that travel.
type Coding = Box<dyn FnMut(&mut [u8]) -> usize + Send>;

/// Counts the bytes of one transfer that travelled packed.
#[derive(Default)]
pub(crate) struct Savings(parking_lot::Mutex<PackedBytes>);

#[derive(Clone, Copy, Default)]
pub(crate) struct PackedBytes {
    pub(crate) direct_bytes: u64,
    pub(crate) staged_bytes: u64,
    pub(crate) wire_bytes: u64,
}

impl Savings {
    pub(crate) fn get(&self) -> PackedBytes {
        *self.0.lock()
    }

    fn add(&self, was_staged: bool, len: usize, wire_len: usize) {
        let sum = &mut *self.0.lock();
        *if was_staged { &mut sum.staged_bytes } else { &mut sum.direct_bytes } += len as u64;
        sum.wire_bytes += wire_len as u64;
    }
}

/// The other way that a chunk can go: through a slot, packed.
struct Packing {
    shape: Shape,
    coding: Coding,
    is_chosen: bool,
    wire_len: usize,
    savings: Arc<Savings>,
}

/// Copies that are queued together and finish together.
pub(crate) struct Chunk {
    spans: Vec<Span>,
    len: usize,
    /// The bytes of that which have left as chunks of their own.
    split_off: usize,
    staged: bool,
    staging: Option<Staging>,
    packing: Option<Box<Packing>>,
}

impl Chunk {
    /// Copies to or from pinned memory.
    ///
    /// # Safety
    /// As for [`Driver::copy`], until the flight that carries the chunk has ended.
    pub(crate) unsafe fn direct(spans: Vec<Span>) -> Self {
        Self {
            len: spans.iter().map(|span| span.len).sum(),
            spans,
            split_off: 0,
            staged: false,
            staging: None,
            packing: None,
        }
    }

    /// Copies through a slot. The spans' host addresses count from the slot's start, and cover it
    /// from there in order, with no gaps but a download's padding. `staging` fills the slot before an
    /// upload, or empties it after a download.
    ///
    /// # Safety
    /// As for [`Chunk::direct`], for the device's side.
    pub(crate) unsafe fn staged(
        spans: Vec<Span>,
        staging: impl FnOnce(&mut [u8]) + Send + 'static,
    ) -> Self {
        let len = spans.last().map_or(0, |span| span.host + span.len);
        let staging: Staging = Box::new(staging);
        Self { spans, len, split_off: 0, staged: true, staging: Some(staging), packing: None }
    }

    /// Lets the sender pack a chunk that is one copy of whole blocks.
    ///
    /// # Safety
    /// Before an upload, `coding` must pack a block into each cell, under this shape.
    pub(crate) unsafe fn packable(
        self,
        shape: Shape,
        savings: Arc<Savings>,
        coding: impl FnMut(&mut [u8]) -> usize + Send + 'static,
    ) -> Self {
        assert!(self.spans.len() == 1 && self.len.is_multiple_of(BLOCK));
        let packing =
            Packing { shape, coding: Box::new(coding), is_chosen: false, wire_len: 0, savings };
        Self { packing: Some(Box::new(packing)), ..self }
    }

    /// Only a chunk that may be packed has one.
    pub(crate) fn shape(&self) -> Option<Shape> {
        self.packing.as_ref().map(|packing| packing.shape)
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.packed().is_some()
    }

    pub(crate) fn choose_packed(&mut self) {
        self.packing.iter_mut().for_each(|packing| packing.is_chosen = true);
    }

    /// For good. Whatever it had staged is void.
    pub(crate) fn choose_raw(&mut self) {
        self.packing = None;
    }

    /// Counts what packing saved, and lets go of all that the chunk holds.
    pub(crate) fn settle(self) {
        if let Some(Packing { savings, wire_len, .. }) = self.packed() {
            savings.add(self.staged, self.len, *wire_len);
        }
    }

    fn packed(&self) -> Option<&Packing> {
        self.packing.as_deref().filter(|packing| packing.is_chosen)
    }

    fn cells_len(&self) -> usize {
        self.len / BLOCK * CELL
    }

    pub(crate) fn len(&self) -> usize {
        self.len - self.split_off
    }

    pub(crate) fn is_staged(&self) -> bool {
        self.staged
    }

    /// Takes the first `len` bytes of the copies as a direct chunk, if there are more.
    ///
    /// # Safety
    /// As for [`Chunk::enqueue`], until that chunk too has ended. A staged chunk's slot must be ready
    /// for the copies, and cannot be emptied before then.
    pub(crate) unsafe fn split_front(&mut self, len: usize, slot: Option<&Slot>) -> Option<Self> {
        if self.spans.iter().map(|span| span.len).sum::<usize>() <= len {
            return None;
        }
        let (base, mut room, mut front) = (self.base(slot), len, Vec::new());
        self.spans.retain_mut(|span| {
            let taken = span.len.min(room);
            front.extend((taken > 0).then_some(Span {
                host: base + span.host,
                len: taken,
                ..*span
            }));
            *span = Span {
                host: span.host + taken,
                device: span.device + taken as u64,
                len: span.len - taken,
            };
            room -= taken;
            span.len > 0
        });
        self.split_off += len;
        // SAFETY: promised for the slot by the caller, and for the rest by this chunk's maker.
        Some(unsafe { Self::direct(front) })
    }

    pub(crate) fn is_split(&self) -> bool {
        self.split_off > 0
    }

    fn base(&self, slot: Option<&Slot>) -> usize {
        slot.filter(|_| self.staged).map_or(0, |slot| slot.address_for(self.len))
    }

    pub(crate) fn stage(&mut self, slot: &mut Slot) {
        let cells_len = self.cells_len();
        if let Some(packing) = self.packing.as_mut().filter(|packing| packing.is_chosen) {
            packing.wire_len = (packing.coding)(&mut slot.bytes()[..cells_len]);
        } else if let Some(staging) = self.staging.take() {
            staging(&mut slot.bytes()[..self.len]);
        }
    }

    /// Queues the copies, or the kernel. After an error, some of them may be queued all the same.
    ///
    /// # Safety
    /// A staged or packed chunk needs a slot, which nothing else may use until the stream is past the
    /// chunk. An upload's must be staged.
    pub(crate) unsafe fn enqueue(
        &self,
        driver: &dyn Driver,
        direction: Direction,
        slot: Option<&Slot>,
        stream: &StreamId,
    ) -> Result<()> {
        if let Some((&Packing { shape, .. }, slot)) = self.packed().zip(slot) {
            let cells = slot.address_for(self.cells_len());
            let span = Span { host: cells, device: self.spans[0].device, len: self.len };
            // SAFETY: as below, for the same device range. An upload's extent is aligned.
            return unsafe { codec::enqueue_packed_copy(direction, shape, span, driver, stream) };
        }
        let base = self.base(slot);
        self.spans.iter().try_for_each(|&span| {
            // SAFETY: promised for the slot by the caller, and for the rest by the chunk's maker.
            unsafe { driver.copy(direction, Span { host: base + span.host, ..span }, stream) }
        })
    }
}
