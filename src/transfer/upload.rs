//! From a description to columns on the device.

use std::ops::Range;
use std::sync::Arc;

use super::describe::{Description, Outline};
use super::engine::{Engine, Flight, Underway};
use super::piece::Piece;
use super::plan::{self, Extent};
use super::source::Source;
use crate::column::{DeviceBuffer, DeviceColumn, Node};
use crate::driver::{Direction, Span};
use crate::error::Result;
use crate::memory::ALIGNMENT;
use crate::system::Stores;

/// One extent and its members' sources. The threads that stage it share it, and the last of them
/// releases the sources.
struct Cargo {
    extent: Extent,
    sources: Vec<Source>,
    stores: Stores,
}

impl Engine {
    pub(crate) fn upload(&self, description: Description) -> Result<Underway<Vec<DeviceColumn>>> {
        let Description { columns, sources, .. } = description;
        let extents = plan::place(sources.iter().map(Source::len), &self.sizes);
        let mut buffers = vec![DeviceBuffer::EMPTY; sources.len()];
        let mut sources: Vec<Option<Source>> = sources.into_iter().map(Some).collect();
        let size = plan::Size::of(&extents);
        self.launch(Direction::Upload, size, |flight| {
            let mut grant = self.pools.device.grant(size.bytes)?;
            // Each extent is on its way while the next is allocated, which takes milliseconds
            // where the device pool has to grow.
            for mut extent in extents {
                let block = Arc::new(grant.allocate(extent.len, flight.own_stream())?);
                flight.hold(block.clone());
                let mut own_sources = Vec::with_capacity(extent.members.len());
                for member in &mut extent.members {
                    let source = sources[member.item].take().expect("an item has one place");
                    buffers[member.item] = DeviceBuffer::new(&block, member.offset, source.len());
                    member.item = own_sources.len();
                    own_sources.push(source);
                }
                let cargo = Arc::new(Cargo { extent, sources: own_sources, stores: self.stores });
                // SAFETY: the block is new and as long as the extent, and the flight holds it.
                let pieces = unsafe { self.upload_pieces(cargo, block.address(), flight) };
                flight.send(pieces)?;
            }
            // Built while the bytes travel, and handed out once they have landed.
            let columns = columns.into_iter().map(|outline| self.resident(outline, &buffers));
            let columns: Vec<DeviceColumn> = columns.collect();
            Ok(|| columns)
        })
    }

    /// # Safety
    /// `device` must start unused memory for the extent, which the flight holds.
    unsafe fn upload_pieces(
        &self,
        cargo: Arc<Cargo>,
        device: u64,
        flight: &Flight<'_>,
    ) -> Vec<Piece> {
        let pinned = self.pinned_prefix(&cargo);
        if !pinned.is_empty() {
            flight.hold(cargo.clone());
        }
        let span = |host, range: &Range<usize>| {
            vec![Span { host, device: device + range.start as u64, len: range.len() }]
        };
        let direct = plan::cut(0..pinned.len(), self.sizes.direct_piece).map(|range| {
            // SAFETY: the caller's promise, and the flight holds the cargo's immutable buffer.
            unsafe { Piece::direct(span(pinned[range.clone()].as_ptr() as usize, &range)) }
        });
        let staged =
            plan::cut(pinned.len()..cargo.extent.len, flight.staged_piece_len()).map(|range| {
                let cargo = cargo.clone();
                // SAFETY: the caller's promise.
                unsafe { Piece::staged(span(0, &range), move |slot| cargo.fill(range, slot)) }
            });
        direct.chain(staged).collect()
    }

    /// The leading bytes of a large buffer that need no staging. An unaligned tail does need it,
    /// for the zeros that follow.
    fn pinned_prefix<'a>(&self, cargo: &'a Cargo) -> &'a [u8] {
        let [only] = &cargo.sources[..] else { return &[] };
        let bytes = only.verbatim();
        let bytes = &bytes[..bytes.len() - bytes.len() % ALIGNMENT];
        let start = bytes.as_ptr() as usize;
        let worth_asking = cargo.extent.len >= self.sizes.large_buffer && !bytes.is_empty();
        if worth_asking && self.driver().is_pinned(start..start + bytes.len()) {
            bytes
        } else {
            &[]
        }
    }

    fn resident(&self, Outline(node): Outline, buffers: &[DeviceBuffer]) -> DeviceColumn {
        let buffer = |index: usize| buffers[index].clone();
        let node = Node {
            data_type: node.data_type,
            len: node.len,
            offset: node.offset,
            null_count: node.null_count,
            validity: node.validity.map(buffer),
            buffers: node.buffers.into_iter().map(buffer).collect(),
            children: node
                .children
                .into_iter()
                .map(|child| self.resident(child, buffers))
                .collect(),
        };
        // SAFETY: an outline and its sources are a valid array, and nobody sees it before they land.
        unsafe { DeviceColumn::new(node, self.id) }
    }
}

impl Cargo {
    /// Writes a range of the extent, with zeros for padding: no earlier tenant's bytes may show.
    fn fill(&self, range: Range<usize>, slot: &mut [u8]) {
        for part in self.extent.parts(range) {
            let source = &self.sources[part.item];
            let data_len = (source.len() - part.start).min(part.within.len());
            let (data, padding) = slot[part.within].split_at_mut(data_len);
            source.fill(part.start, data, self.stores);
            padding.fill(0);
        }
    }
}
