//! The unit of work on the link.

use super::ring::Slot;
use crate::driver::{Direction, Driver, Span, StreamId};
use crate::error::Result;

/// Work on the host for a staged piece, given the piece's bytes of a slot.
type Staging = Box<dyn FnOnce(&mut [u8]) + Send>;

/// Copies that are queued together and finish together.
pub(super) struct Piece {
    spans: Vec<Span>,
    len: usize,
    /// The bytes of that which have left as pieces of their own.
    split_off: usize,
    staged: bool,
    staging: Option<Staging>,
}

impl Piece {
    /// Copies to or from pinned memory.
    ///
    /// # Safety
    /// As for [`Driver::copy`], until the flight that carries the piece has ended.
    pub(super) unsafe fn direct(spans: Vec<Span>) -> Self {
        Self {
            len: spans.iter().map(|span| span.len).sum(),
            spans,
            split_off: 0,
            staged: false,
            staging: None,
        }
    }

    /// Copies through a slot. The spans' host addresses count from the slot's start, and cover it
    /// from there in order, with no gaps but a download's padding. `staging` fills the slot before an
    /// upload, or empties it after a download.
    ///
    /// # Safety
    /// As for [`Piece::direct`], for the device's side.
    pub(super) unsafe fn staged(
        spans: Vec<Span>,
        staging: impl FnOnce(&mut [u8]) + Send + 'static,
    ) -> Self {
        let len = spans.last().map_or(0, |span| span.host + span.len);
        Self { spans, len, split_off: 0, staged: true, staging: Some(Box::new(staging)) }
    }

    pub(super) fn len(&self) -> usize {
        self.len - self.split_off
    }

    pub(super) fn is_staged(&self) -> bool {
        self.staged
    }

    /// Takes the first `len` bytes of the copies as a direct piece, if there are more.
    ///
    /// # Safety
    /// As for [`Piece::enqueue`], until that piece too has ended. A staged piece's slot must be ready
    /// for the copies, and cannot be emptied before then.
    pub(super) unsafe fn split_front(&mut self, len: usize, slot: Option<&Slot>) -> Option<Self> {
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
        // SAFETY: promised for the slot by the caller, and for the rest by this piece's maker.
        Some(unsafe { Self::direct(front) })
    }

    pub(super) fn is_split(&self) -> bool {
        self.split_off > 0
    }

    fn base(&self, slot: Option<&Slot>) -> usize {
        slot.filter(|_| self.staged).map_or(0, |slot| slot.address_for(self.len))
    }

    pub(super) fn stage(&mut self, slot: &mut Slot) {
        if let Some(staging) = self.staging.take() {
            staging(&mut slot.bytes()[..self.len]);
        }
    }

    /// Queues the copies. After an error, some of them may be queued all the same.
    ///
    /// # Safety
    /// A staged piece needs a slot, which nothing else may use until the stream is past the copies.
    pub(super) unsafe fn enqueue(
        &self,
        driver: &dyn Driver,
        direction: Direction,
        slot: Option<&Slot>,
        stream: &StreamId,
    ) -> Result<()> {
        let base = self.base(slot);
        self.spans.iter().try_for_each(|&span| {
            // SAFETY: promised for the slot by the caller, and for the rest by the piece's maker.
            unsafe { driver.copy(direction, Span { host: base + span.host, ..span }, stream) }
        })
    }
}
