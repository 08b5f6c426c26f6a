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
    staged: bool,
    staging: Option<Staging>,
}

impl Piece {
    /// Copies to or from pinned memory.
    ///
    /// # Safety
    /// As for [`Driver::copy`], until the flight that carries the piece has ended.
    pub(super) unsafe fn direct(spans: Vec<Span>) -> Self {
        Self { len: spans.iter().map(|span| span.len).sum(), spans, staged: false, staging: None }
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
        Self { spans, len, staged: true, staging: Some(Box::new(staging)) }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_staged(&self) -> bool {
        self.staged
    }

    /// Shortens a direct piece to `len`, and gives the rest.
    pub(super) fn split_off(&mut self, len: usize) -> Option<Self> {
        if self.staged || self.len <= len {
            return None;
        }
        let (mut room, mut rest) = (len, Vec::new());
        self.spans.retain_mut(|span| {
            let kept = span.len.min(room);
            rest.extend((kept < span.len).then(|| Span {
                host: span.host + kept,
                device: span.device + kept as u64,
                len: span.len - kept,
            }));
            (span.len, room) = (kept, room - kept);
            kept > 0
        });
        self.len = len;
        // SAFETY: its maker's promise covers each part of it.
        Some(unsafe { Self::direct(rest) })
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
        let base = slot.filter(|_| self.staged).map_or(0, |slot| slot.address_for(self.len));
        self.spans.iter().try_for_each(|&span| {
            // SAFETY: promised for the slot by the caller, and for the rest by the piece's maker.
            unsafe { driver.copy(direction, Span { host: base + span.host, ..span }, stream) }
        })
    }
}
