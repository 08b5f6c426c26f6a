//! The bytes of one extent of an upload, as the link asks for them.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{iter, mem};

use super::plan::Extent;
use super::source::{BlocksOf, Source};
use crate::codec::{self, BLOCK, Piece, Shape};
use crate::link::Fill;
use crate::system::{Stores, run_users_code};

/// The bytes of one extent, from the sources of its members. The extent's chunks share it.
pub(super) struct ExtentSource {
    /// The members' items are positions in `sources`.
    pub(super) extent: Extent,
    pub(super) sources: Vec<(Source, Option<Shape>)>,
    pub(super) stores: Stores,
}

impl ExtentSource {
    /// Returns the whole extent as one plain piece, at this address on the device.
    pub(super) fn whole(&self, device: u64) -> Piece {
        Piece { offset: 0, device, len: self.extent.len, shape: None }
    }

    /// Returns the extent's pieces, in which each buffer's whole blocks have its shape.
    pub(super) fn pieces(&self, device: u64) -> Vec<Piece> {
        let buffers = self.extent.members.iter().filter_map(|member| {
            let (source, shape) = &self.sources[member.item];
            Some((member.offset..member.offset + source.len(), (*shape)?))
        });
        let mut pieces = Vec::new();
        self.whole(device).divide(buffers, &mut pieces);
        pieces
    }

    /// Cuts a range into chunks for slots: of about `wanted` bytes, and at most `most`.
    pub(super) fn staged_chunks(
        &self,
        bytes: Range<usize>,
        wanted: usize,
        most: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let mut start = bytes.start;
        iter::from_fn(move || {
            let end = match &self.sources[..] {
                [(Source::Computed(only), _)] => only.chunk_end(start, wanted, most),
                _ => start + wanted,
            };
            let end = end.min(bytes.end);
            Some(mem::replace(&mut start, end)..end).filter(|chunk| !chunk.is_empty())
        })
    }

    /// Returns the bytes that the block at `start` would take on the link.
    pub(super) fn packed_len(&self, start: usize, shape: Shape) -> usize {
        codec::packed_len(shape, &self.blocks_from(start))
    }

    fn blocks_from(&self, start: usize) -> BlocksOf<'_> {
        let part = self.extent.parts(start..start + BLOCK).next().expect("a block is in a buffer");
        BlocksOf(&self.sources[part.item].0, part.start)
    }
}

impl Fill for ExtentSource {
    fn fill(&self, start: usize, slot: &mut [u8]) {
        for part in self.extent.parts(start..start + slot.len()) {
            let (source, _) = &self.sources[part.item];
            let data_len = (source.len() - part.start).min(part.within.len());
            let (data, padding) = slot[part.within].split_at_mut(data_len);
            source.fill(part.start, data, self.stores);
            // No bytes of an earlier transfer may show.
            padding.fill(0);
        }
    }

    fn pack(&self, start: usize, shape: Shape, cells: &mut [u8]) -> usize {
        codec::pack(shape, &self.blocks_from(start), cells, self.stores)
    }
}

impl Drop for ExtentSource {
    fn drop(&mut self) {
        // A source's last owner runs its user's destructor. That must neither hold a sender up, nor fail
        // an upload that has read its bytes.
        let sources = mem::take(&mut self.sources);
        run_users_code(|| {
            for source in sources {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(source)));
            }
        });
    }
}
