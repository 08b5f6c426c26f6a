//! An upload, from top to bottom: describe, plan, allocate, submit.

use std::mem;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use super::describe::{ColumnDescription, Description, Dictionaries};
use super::engine::Engine;
use super::pending::Pending;
use super::plan::{self, Extent};
use super::source::{BlocksOf, Source};
use super::submission::Submission;
use crate::call::Call;
use crate::codec::{self, Shape};
use crate::column::{DeviceBuffer, DeviceColumn};
use crate::driver::{Direction, Span};
use crate::error::{Error, MemoryKind, Result};
use crate::link::{Chunk, Fill, HostWork, PackableRange};
use crate::memory::{ALIGNMENT, PinStatus, footprint};
use crate::system::{Stores, cut, run_users_code};

impl Engine {
    /// Submits the upload of some columns. `describe` adds each of them to the description.
    ///
    /// A stream passes the dictionaries of its last upload, which are not sent again. It must hand out this
    /// upload's columns only once that one has landed too.
    pub(crate) fn upload<Column>(
        &self,
        call: &mut Call,
        columns: impl IntoIterator<Item = Column>,
        sent_dictionaries: Option<&mut Dictionaries>,
        mut describe: impl FnMut(&mut Description, Column) -> Result<()>,
    ) -> Result<Pending<Vec<DeviceColumn>>> {
        let mut submission = Submission::new(self, call, Direction::Upload)?;
        let mut description =
            sent_dictionaries.as_deref().map(Description::following).unwrap_or_default();
        let mut buffers = Vec::new();

        // 1. Describe each column as the buffers that its rows reach. That usually takes microseconds.
        // Where thousands of columns or batches make it slow, what is described so far travels meanwhile.
        let started = Instant::now();
        let mut columns = columns.into_iter().peekable();
        while let Some(column) = columns.next() {
            describe(&mut description, column)?;
            if !self.is_worth_sending_early(&description, started) || columns.peek().is_none() {
                continue;
            }
            match self.send_described(call, &mut submission, &mut description, &mut buffers) {
                // The error is to name all the memory that the call needs.
                Err(Error::OutOfMemory { memory: MemoryKind::Device, asked, free, .. }) => {
                    for column in columns {
                        describe(&mut description, column)?;
                    }
                    let rest = total_footprint(&self.plan_unsent(&description));
                    return Err(self.pools.device.out_of_memory(asked + rest, free));
                }
                sent => sent?,
            }
        }

        // 2 to 4. Plan, allocate and submit.
        self.send_described(call, &mut submission, &mut description, &mut buffers)?;

        // An upload that returns early leaves a fence, for which the users of its columns wait.
        if let Some(landed) = submission.fence()? {
            for block in buffers.iter().filter_map(DeviceBuffer::block) {
                block.written_until(&landed);
            }
        }

        // 5. Build the columns while the bytes travel. Nobody sees them before those have landed.
        let Description { columns, mut dictionaries, .. } = description;
        let columns =
            columns.into_iter().map(|column| self.build_column(column, &buffers)).collect();
        if let Some(sent) = sent_dictionaries {
            dictionaries.settle(|values| {
                let values = self.build_column(values, &buffers);
                (values.bytes() >= self.tuning.kept_dictionary).then_some(values)
            });
            *sent = dictionaries;
        }
        Ok(submission.finish(columns))
    }

    /// Sends the buffers that are described and not yet sent, and appends their places on the device to
    /// `buffers`.
    fn send_described(
        &self,
        call: &mut Call,
        submission: &mut Submission<'_>,
        description: &mut Description,
        buffers: &mut Vec<DeviceBuffer>,
    ) -> Result<()> {
        // 2. Plan: lay the buffers out in extents, and take the budget for all of them.
        let extents = self.plan_unsent(description);
        let (sources, mut shapes) = description.take_unsent();
        submission.announce(&extents);
        self.pools.device.acquire(&mut call.permit, total_footprint(&extents))?;

        let first = buffers.len();
        buffers.resize(first + sources.len(), DeviceBuffer::EMPTY);
        let mut sources: Vec<Option<Source>> = sources.into_iter().map(Some).collect();
        shapes.sort_by_key(|&(item, _)| item);
        for mut extent in extents {
            // 3. Allocate. That takes milliseconds where the pool has to grow, so the extent before this
            // one is already on its way.
            let stream = submission.own_stream();
            let block =
                Arc::new(self.pools.device.allocate(&mut call.permit, extent.len, stream)?);
            submission.hold(block.clone());

            // Only a buffer with an extent of its own is packed.
            let shape = match extent.members[..] {
                [only] => shapes.binary_search_by_key(&only.item, |&(item, _)| item).ok(),
                _ => None,
            };
            let mut own_sources = Vec::with_capacity(extent.members.len());
            for member in &mut extent.members {
                let source = sources[member.item].take().expect("a buffer is in one extent");
                buffers[first + member.item] =
                    DeviceBuffer::new(&block, member.offset, source.len());
                member.item = own_sources.len();
                own_sources.push(source);
            }
            let packable = match shape {
                Some(found) => packable_ranges(&own_sources[0], shapes[found].1, submission)?,
                None => Vec::new(),
            };

            // 4. Submit: cut the extent into chunks, and hand them to the link.
            let source = ExtentSource { extent, sources: own_sources, stores: self.link.stores };
            // SAFETY: the block is new and as long as the extent, and the submission holds it.
            let chunks =
                unsafe { self.upload_chunks(source, block.address(), &packable, submission) };
            submission.send(chunks)?;
        }
        Ok(())
    }

    /// Cuts an extent into chunks: direct where its bytes are pinned, and otherwise staged.
    ///
    /// # Safety
    /// `device` must be the start of unused memory for the extent, which the submission holds.
    unsafe fn upload_chunks(
        &self,
        source: ExtentSource,
        device: u64,
        packable: &[PackableRange],
        submission: &mut Submission<'_>,
    ) -> Vec<Chunk> {
        let source = Arc::new(source);
        let pinned = self.pinned_prefix(&source, submission);
        if !pinned.is_empty() {
            submission.hold(source.clone());
        }
        // A source that is only staged is released by the worker that reads it last. A pinned or packable one
        // lives until its chunks end, on the sender's thread, which must not run a user's destructor.
        if !pinned.is_empty() || !packable.is_empty() {
            submission.keep_source(source.clone());
        }

        let fill_from = |start| HostWork::FillFrom { source: source.clone(), start };
        let raw_chunk = |range: Range<usize>| {
            let span = Span { host: 0, device: device + range.start as u64, len: range.len() };
            // SAFETY: the caller has promised the device's side, and the submission holds the immutable
            // buffer that `pinned` is part of.
            unsafe {
                match pinned.get(range.clone()) {
                    Some(bytes) => {
                        Chunk::direct(vec![Span { host: bytes.as_ptr() as usize, ..span }])
                    }
                    None => Chunk::staged(vec![span], fill_from(range.start)),
                }
            }
        };
        // An upload that returns early skips the queue, so it has no turns to take.
        let direct_len =
            if submission.returns_early() { usize::MAX } else { self.tuning.direct_chunk };
        let mut chunks = Vec::new();
        for (range, packable) in PackableRange::partition(packable, source.extent.len) {
            if let Some(&PackableRange { shape, .. }) = packable {
                let (work, total) = (fill_from(range.start), submission.packed_total());
                // SAFETY: an `ExtentSource` packs with the codec of that shape.
                chunks.push(unsafe { raw_chunk(range).packable(shape, work, total) });
            } else {
                let pinned_end = pinned.len().clamp(range.start, range.end);
                let direct = cut(range.start..pinned_end, direct_len);
                let staged = cut(pinned_end..range.end, submission.staged_chunk_len());
                chunks.extend(direct.chain(staged).map(raw_chunk));
            }
        }
        chunks
    }

    /// Returns the leading bytes of a large buffer that need no staging, and has the submission keep them
    /// pinned. An unaligned tail does need staging, for the zeros that follow it.
    fn pinned_prefix<'a>(&self, source: &'a ExtentSource, submission: &Submission<'_>) -> &'a [u8] {
        let [only] = &source.sources[..] else { return &[] };
        let bytes = only.verbatim();
        let bytes = &bytes[..bytes.len() - bytes.len() % ALIGNMENT];
        if source.extent.len < self.tuning.large_buffer || bytes.is_empty() {
            return &[];
        }
        // The lease comes first, so that the driver's answer stays true.
        let start = bytes.as_ptr() as usize;
        let lease = match self.pools.process.lease(start) {
            PinStatus::NotInPool => None,
            PinStatus::Leased(lease) => Some(lease),
            PinStatus::Unpinning => return &[],
        };
        if !self.driver().is_pinned(start..start + bytes.len()) {
            return &[];
        }
        if let Some(lease) = lease {
            submission.hold(lease);
        }
        bytes
    }

    fn is_worth_sending_early(&self, description: &Description, started: Instant) -> bool {
        let (tuning, bytes) = (&self.tuning, description.unsent_bytes());
        if description.unsent().len() >= tuning.early_send_buffers {
            bytes >= tuning.early_send_bytes
        } else {
            bytes >= 2 * tuning.shared_extent && started.elapsed() > tuning.slow_description
        }
    }

    fn plan_unsent(&self, description: &Description) -> Vec<Extent> {
        plan::place(description.unsent().iter().map(Source::len), &self.tuning)
    }

    fn build_column(&self, column: ColumnDescription, buffers: &[DeviceBuffer]) -> DeviceColumn {
        let node = match column {
            ColumnDescription::New(node) => node,
            ColumnDescription::Resident(column) => return column,
        };
        let node =
            node.map(|index| buffers[index].clone(), |child| self.build_column(child, buffers));
        // SAFETY: a description and its sources are a valid array, and nobody sees it before they land.
        unsafe { DeviceColumn::new(node, self.id, true) }
    }
}

fn total_footprint(extents: &[Extent]) -> usize {
    extents.iter().map(|extent| footprint(extent.len)).sum()
}

/// Samples a buffer, and returns the ranges that are worth packing.
fn packable_ranges(
    source: &Source,
    shape: Shape,
    submission: &mut Submission<'_>,
) -> Result<Vec<PackableRange>> {
    let Some(probe) = submission.probe() else { return Ok(Vec::new()) };
    let packed_len = |start| codec::packed_len(shape, &BlocksOf(source, start));
    let ranges = probe.sample_host(source.len(), shape, packed_len);
    if ranges.is_empty() || !submission.gpu_is_responsive(probe)? {
        return Ok(Vec::new());
    }
    Ok(ranges)
}

/// The bytes of one extent, from the sources of its members. The extent's chunks share it.
struct ExtentSource {
    extent: Extent,
    sources: Vec<Source>,
    stores: Stores,
}

impl Fill for ExtentSource {
    fn fill(&self, start: usize, slot: &mut [u8]) {
        for part in self.extent.parts(start..start + slot.len()) {
            let source = &self.sources[part.item];
            let data_len = (source.len() - part.start).min(part.within.len());
            let (data, padding) = slot[part.within].split_at_mut(data_len);
            source.fill(part.start, data, self.stores);
            // No bytes of an earlier transfer may show.
            padding.fill(0);
        }
    }

    fn pack(&self, start: usize, shape: Shape, cells: &mut [u8]) -> usize {
        codec::pack(shape, &BlocksOf(&self.sources[0], start), cells, self.stores)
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
