//! An upload, from top to bottom: describe, plan, allocate, submit.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::describe::{ColumnDescription, Description, Dictionaries};
use super::engine::Engine;
use super::extent_source::ExtentSource;
use super::pending::Pending;
use super::plan::{self, Extent};
use super::source::Source;
use super::submission::Submission;
use crate::call::Call;
use crate::column::{DeviceBuffer, DeviceColumn};
use crate::driver::{Direction, Span};
use crate::error::{Error, MemoryKind, Result};
use crate::link::{Chunk, Fill, HostWork, PackableRange, Pull};
use crate::memory::{ALIGNMENT, PinStatus, footprint};
use crate::system::cut;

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
        describe: impl FnMut(&mut Description, Column) -> Result<()>,
    ) -> Result<Pending<Vec<DeviceColumn>>> {
        self.upload_into(call, columns, sent_dictionaries, describe, |columns| columns)
    }

    /// Does as [`Engine::upload`], and has `build` make the result from the columns while their bytes travel.
    pub(crate) fn upload_into<Column, T: Send + 'static>(
        &self,
        call: &mut Call,
        columns: impl IntoIterator<Item = Column>,
        sent_dictionaries: Option<&mut Dictionaries>,
        mut describe: impl FnMut(&mut Description, Column) -> Result<()>,
        build: impl FnOnce(Vec<DeviceColumn>) -> T,
    ) -> Result<Pending<T>> {
        let mut submission = Submission::new(self, call, Direction::Upload)?;
        let description = sent_dictionaries.as_deref().map(Description::following);
        let mut description = description.unwrap_or_default().with_workers(self.workers());
        let mut buffers = Vec::new();

        // 1. Describe each column as the buffers that its rows reach. That usually takes microseconds.
        // Where thousands of columns or batches make it slow, what is described so far travels meanwhile.
        let started = Instant::now();
        let mut columns = columns.into_iter().peekable();
        while let Some(column) = columns.next() {
            describe(&mut description, column)?;
            let (described, left) = (description.columns.len().max(1), columns.size_hint().0);
            submission.expect_bytes(
                (description.unsent_bytes() / described).saturating_mul(described + left),
            );
            if !self.is_worth_sending_early(&description, started) || columns.peek().is_none() {
                continue;
            }
            submission.forgo_team();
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
        Ok(submission.finish(build(columns)))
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
        let first = buffers.len();
        buffers.resize(first + description.unsent().len(), DeviceBuffer::EMPTY);
        let sources = self.take_sources(description, &extents);
        submission.announce(&extents)?;
        self.pools.device.acquire(&mut call.permit, total_footprint(&extents))?;
        let mut pull = self.start_pull(&sources, submission)?;

        for (extent, source) in extents.iter().zip(sources) {
            // 3. Allocate. That takes milliseconds where the pool has to grow, so the extent before this
            // one is already on its way.
            let stream = submission.own_stream();
            let block =
                Arc::new(self.pools.device.allocate(&mut call.permit, extent.len, stream)?);
            submission.hold(block.clone());
            for (member, (source, _)) in extent.members.iter().zip(&source.sources) {
                buffers[first + member.item] =
                    DeviceBuffer::new(&block, member.offset, source.len());
            }

            // 4. Submit. A medium upload's kernels pull the extent. Any other is cut into chunks for the link.
            if let Some(started) = &mut pull
                && !started.gpu_is_responsive()?
            {
                pull = None;
            }
            if let Some(pull) = &mut pull {
                // SAFETY: the block is new and as long as the extent, and the submission holds it for
                // longer than the pull lasts.
                unsafe { pull.place(block.address())? };
                submission.count_staged(extent.len);
            } else {
                let packable = packable_ranges(&source, block.address(), submission)?;
                // SAFETY: the block is new and as long as the extent, and the submission holds it.
                let chunks =
                    unsafe { self.upload_chunks(source, block.address(), &packable, submission) };
                submission.send(chunks)?;
            }
        }
        if let Some(pull) = pull {
            submission.land_last(pull);
        }
        Ok(())
    }

    /// Takes the unsent sources from the description, and gathers those of each extent.
    fn take_sources(
        &self,
        description: &mut Description,
        extents: &[Extent],
    ) -> Vec<Arc<ExtentSource>> {
        let (sources, shapes) = description.take_unsent();
        let mut sources: Vec<_> = sources.into_iter().map(|it| (Some(it), None)).collect();
        for (item, shape) in shapes {
            let (source, own_shape) = &mut sources[item];
            let len = source.as_ref().map_or(0, Source::len);
            *own_shape = (len >= self.tuning.packed_buffer).then_some(shape);
        }
        let gather = |extent: &Extent| {
            let mut extent = extent.clone();
            let mut own = Vec::with_capacity(extent.members.len());
            for member in &mut extent.members {
                let (source, shape) = &mut sources[member.item];
                member.item = own.len();
                own.push((source.take().expect("a buffer is in one extent"), *shape));
            }
            Arc::new(ExtentSource { extent, sources: own, stores: self.link.stores })
        };
        extents.iter().map(gather).collect()
    }

    /// Sets a team to work on a medium upload, unless some of it is pinned and so needs no core.
    fn start_pull<'a>(
        &self,
        sources: &[Arc<ExtentSource>],
        submission: &mut Submission<'a>,
    ) -> Result<Option<Pull<'a>>> {
        let Some((lane, team)) = submission.take_team() else { return Ok(None) };
        if sources.iter().any(|source| !self.pinned_prefix(source, submission).is_empty()) {
            return Ok(None);
        }
        // The cores must touch each byte anyway, so packing is tried without sampling.
        let packs = lane.packs();
        let extents = sources.iter().map(|source| {
            let pieces = if packs { source.pieces(0) } else { vec![source.whole(0)] };
            (source.clone() as Arc<dyn Fill>, pieces)
        });
        // SAFETY: buffers are aligned and padded in their extents, and an `ExtentSource` packs with the
        // codec of the shape that it is given.
        unsafe { Pull::start(lane, team, extents) }.map(Some)
    }

    /// Cuts an extent into chunks: direct where its bytes are pinned, and otherwise staged.
    ///
    /// # Safety
    /// `device` must be the start of unused memory for the extent, which the submission holds.
    unsafe fn upload_chunks(
        &self,
        source: Arc<ExtentSource>,
        device: u64,
        packable: &[PackableRange],
        submission: &mut Submission<'_>,
    ) -> Vec<Chunk> {
        let pinned = self.pinned_prefix(&source, submission);
        if !pinned.is_empty() {
            submission.hold(source.clone());
        }
        // A source that is only staged is released by the worker that reads it last. A pinned or packable one
        // lives until its chunks end, on the sender's thread, which must not run a user's destructor.
        if !pinned.is_empty() || !packable.is_empty() {
            submission.keep_source(source.clone());
        }

        let work = HostWork::FillFrom(source.clone());
        let raw_chunk = |range: Range<usize>| {
            let span = Span { host: 0, device: device + range.start as u64, len: range.len() };
            // SAFETY: the caller has promised the device's side, and the submission holds the immutable
            // buffer that `pinned` is part of.
            unsafe {
                match pinned.get(range.clone()) {
                    Some(bytes) => {
                        Chunk::direct(vec![Span { host: bytes.as_ptr() as usize, ..span }])
                    }
                    None => Chunk::staged(vec![span], work.clone(), range.start),
                }
            }
        };
        // An upload that returns early skips the queue, so it has no turns to take.
        let direct_len =
            if submission.returns_early() { usize::MAX } else { self.tuning.direct_chunk };
        let mut chunks = Vec::new();
        for (range, packable) in PackableRange::partition(packable, source.extent.len) {
            if let Some(packed) = packable {
                let total = submission.packed_total();
                // SAFETY: an `ExtentSource` packs with the codec of the shape that it is given.
                chunks
                    .push(unsafe { raw_chunk(range).packable(packed.pieces, work.clone(), total) });
            } else {
                let pinned_end = pinned.len().clamp(range.start, range.end);
                let direct = cut(range.start..pinned_end, direct_len);
                let (wanted, most) = (submission.staged_chunk_len(), self.upload_slot_len());
                let staged = source.staged_chunks(pinned_end..range.end, wanted, most);
                chunks.extend(direct.chain(staged).map(raw_chunk));
            }
        }
        chunks
    }

    /// Returns the leading bytes of a large buffer that need no staging, and has the submission keep them
    /// pinned. An unaligned tail does need staging, for the zeros that follow it.
    fn pinned_prefix<'a>(&self, source: &'a ExtentSource, submission: &Submission<'_>) -> &'a [u8] {
        let [(only, _)] = &source.sources[..] else { return &[] };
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

/// Samples an extent, and returns the ranges that are worth packing.
fn packable_ranges(
    source: &ExtentSource,
    device: u64,
    submission: &mut Submission<'_>,
) -> Result<Vec<PackableRange>> {
    let Some(probe) = submission.probe() else { return Ok(Vec::new()) };
    let packed_len = |start, shape| source.packed_len(start, shape);
    let ranges = probe.sample_host(&source.pieces(device), packed_len);
    if ranges.is_empty() || !submission.gpu_is_responsive(probe)? {
        return Ok(Vec::new());
    }
    Ok(ranges)
}
