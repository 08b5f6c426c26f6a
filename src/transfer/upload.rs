//! From a description to columns on the device.

use std::mem;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::describe::{ColumnDescription, Description, Dictionaries};
use super::engine::Engine;
use super::pending::{Flight, Pending};
use super::plan::{self, Extent};
use super::source::{BlocksOf, Source};
use crate::codec::{self, Shape};
use crate::column::{DeviceBuffer, DeviceColumn};
use crate::driver::{Direction, Span};
use crate::error::{Error, MemoryKind, Result};
use crate::link::Chunk;
use crate::link::PackableRange;
use crate::memory::{ALIGNMENT, Grant, Pinned, footprint};
use crate::system::{Stores, run_users_code};

const SLOW_DESCRIPTION: Duration = Duration::from_millis(1);

/// Describing so many takes as long as staging and sending them.
const MANY_BUFFERS: usize = 512;

/// One extent and its members' sources. The threads that stage it share it, and the last of them
/// releases the sources.
struct Cargo {
    extent: Extent,
    sources: Vec<Source>,
    stores: Stores,
}

/// A source's last owner runs its user's destructor. That must neither hold a sender up, nor fail an
/// upload that has read its bytes.
impl Drop for Cargo {
    fn drop(&mut self) {
        let sources = mem::take(&mut self.sources);
        run_users_code(|| {
            for source in sources {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(source)));
            }
        });
    }
}

fn footprint_of(extents: &[Extent]) -> usize {
    extents.iter().map(|extent| footprint(extent.len)).sum()
}

impl Engine {
    /// Uploads the columns that `describe` adds, one for each step.
    ///
    /// A stream passes the dictionaries of its last upload, which are not sent again. It must hand
    /// out this upload's columns only once that one has landed too.
    ///
    /// Describing usually takes microseconds, and is over before anything is allocated. Where
    /// thousands of columns or chunks make it slow, what is described so far travels meanwhile.
    pub(crate) fn upload<Step>(
        &self,
        steps: impl IntoIterator<Item = Step>,
        mut stream: Option<&mut Dictionaries>,
        mut describe: impl FnMut(&mut Description, Step) -> Result<()>,
    ) -> Result<Pending<Vec<DeviceColumn>>> {
        let mut steps = steps.into_iter().peekable();
        let mut description = stream.as_deref().map(Description::following).unwrap_or_default();
        let started = Instant::now();
        let is_worth_sending = |description: &Description| match description.unsent_bytes() {
            bytes if description.unsent().len() >= MANY_BUFFERS => bytes >= self.tuning.ahead,
            bytes => bytes >= 2 * self.tuning.shared_extent && started.elapsed() > SLOW_DESCRIPTION,
        };
        // Describes the rest, or enough to send ahead, and says whether that was all.
        let mut advance = |description: &mut Description, may_pause: bool| {
            for step in steps.by_ref() {
                describe(description, step)?;
                if may_pause && is_worth_sending(description) {
                    break;
                }
            }
            Ok::<bool, Error>(steps.peek().is_none())
        };
        let place = |description: &Description| {
            plan::place(description.unsent().iter().map(Source::len), &self.tuning)
        };
        let mut is_last = advance(&mut description, true)?;
        let mut extents = place(&description);

        self.launch(Direction::Upload, plan::Size::of(&extents), |flight| {
            let (mut grant, mut buffers) =
                (self.pools.device.grant(&self.call_options), Vec::new());
            loop {
                let unsent = description.take_unsent();
                match self.send_extents(extents, unsent, &mut grant, flight, &mut buffers) {
                    // The error is to name all that the call needs.
                    Err(Error::OutOfMemory { memory: MemoryKind::Device, asked, free, .. })
                        if !is_last =>
                    {
                        advance(&mut description, false)?;
                        let asked = asked + footprint_of(&place(&description));
                        return Err(self.pools.device.out_of_memory(asked, free));
                    }
                    sent => sent?,
                }
                if is_last {
                    break;
                }
                is_last = advance(&mut description, true)?;
                extents = place(&description);
                flight.grow(plan::Size::of(&extents));
            }
            if let Some(landed) = flight.fence()? {
                buffers
                    .iter()
                    .filter_map(DeviceBuffer::block)
                    .for_each(|it| it.written_until(&landed));
            }
            // Built while the bytes travel, and handed out once they have landed.
            let columns =
                description.columns.into_iter().map(|outline| self.resident(outline, &buffers));
            let columns: Vec<DeviceColumn> = columns.collect();
            if let Some(dictionaries) = &mut stream {
                let worth_keeping =
                    |column: &DeviceColumn| column.bytes() >= self.tuning.kept_dictionary;
                description
                    .dictionaries
                    .settle(|outline| Some(self.resident(outline, &buffers)).filter(worth_keeping));
                **dictionaries = description.dictionaries;
            }
            Ok(|| columns)
        })
    }

    /// Sends sources in these extents, and appends each one's place on the device to `buffers`.
    fn send_extents(
        &self,
        extents: Vec<Extent>,
        (sources, mut shapes): (Vec<Source>, Vec<(usize, Shape)>),
        grant: &mut Grant<'_>,
        flight: &mut Flight<'_>,
        buffers: &mut Vec<DeviceBuffer>,
    ) -> Result<()> {
        grant.ensure(footprint_of(&extents))?;
        let first = buffers.len();
        buffers.resize(first + sources.len(), DeviceBuffer::EMPTY);
        let mut sources: Vec<Option<Source>> = sources.into_iter().map(Some).collect();
        shapes.sort_by_key(|&(item, _)| item);
        // Each extent is on its way while the next is allocated, which takes milliseconds where the
        // device pool has to grow.
        for mut extent in extents {
            let block = Arc::new(grant.allocate(extent.len, flight.own_stream())?);
            flight.hold(block.clone());
            let shape = match extent.members[..] {
                [only] => shapes.binary_search_by_key(&only.item, |&(item, _)| item).ok(),
                _ => None,
            };
            let mut own_sources = Vec::with_capacity(extent.members.len());
            for member in &mut extent.members {
                let source = sources[member.item].take().expect("an item has one place");
                buffers[first + member.item] =
                    DeviceBuffer::new(&block, member.offset, source.len());
                member.item = own_sources.len();
                own_sources.push(source);
            }
            let cargo = Arc::new(Cargo { extent, sources: own_sources, stores: self.link.stores });
            let packable = match shape {
                Some(found) => worth_packing(&cargo.sources[0], shapes[found].1, flight)?,
                None => Vec::new(),
            };
            // SAFETY: the block is new and as long as the extent, and the flight holds it.
            let chunks = unsafe { self.cut_into_chunks(cargo, block.address(), &packable, flight) };
            flight.send(chunks)?;
        }
        Ok(())
    }

    /// # Safety
    /// `device` must start unused memory for the extent, which the flight holds.
    unsafe fn cut_into_chunks(
        &self,
        cargo: Arc<Cargo>,
        device: u64,
        packable: &[PackableRange],
        flight: &mut Flight<'_>,
    ) -> Vec<Chunk> {
        let pinned = self.pinned_prefix(&cargo, flight);
        if !pinned.is_empty() {
            flight.hold(cargo.clone());
        }
        // Only the workers are done with a source that is plainly staged. The sender is with the others.
        if !pinned.is_empty() || !packable.is_empty() {
            flight.leave_to_caller(cargo.clone());
        }
        let span = |host, range: &Range<usize>| {
            vec![Span { host, device: device + range.start as u64, len: range.len() }]
        };
        let chunk = |range: Range<usize>| match pinned.get(range.clone()) {
            // SAFETY: the caller's promise, and the flight holds the cargo's immutable buffer.
            Some(bytes) => unsafe { Chunk::direct(span(bytes.as_ptr() as usize, &range)) },
            None => {
                let cargo = cargo.clone();
                // SAFETY: the caller's promise.
                unsafe { Chunk::staged(span(0, &range), move |slot| cargo.fill(range, slot)) }
            }
        };
        let direct_len = if flight.returns_early() { usize::MAX } else { self.tuning.direct_chunk };
        let mut chunks = Vec::new();
        for (range, packed_range) in PackableRange::partition(packable, cargo.extent.len) {
            if let Some(&PackableRange { shape, .. }) = packed_range {
                let (cargo, start) = (cargo.clone(), range.start);
                let pack = move |cells: &mut [u8]| {
                    codec::pack(shape, &BlocksOf(&cargo.sources[0], start), cells, cargo.stores)
                };
                // SAFETY: that is what `pack` does.
                chunks.push(unsafe { chunk(range).packable(shape, flight.savings(), pack) });
            } else {
                let middle = pinned.len().clamp(range.start, range.end);
                let direct = crate::system::cut(range.start..middle, direct_len);
                let staged = crate::system::cut(middle..range.end, flight.staged_chunk_len());
                chunks.extend(direct.chain(staged).map(chunk));
            }
        }
        chunks
    }

    /// The leading bytes of a large buffer that need no staging. An unaligned tail does need it,
    /// for the zeros that follow. The flight keeps them pinned, if a pool could unpin them.
    fn pinned_prefix<'a>(&self, cargo: &'a Cargo, flight: &Flight<'_>) -> &'a [u8] {
        let [only] = &cargo.sources[..] else { return &[] };
        let bytes = only.verbatim();
        let bytes = &bytes[..bytes.len() - bytes.len() % ALIGNMENT];
        let start = bytes.as_ptr() as usize;
        let worth_asking = cargo.extent.len >= self.tuning.large_buffer && !bytes.is_empty();
        if !worth_asking {
            return &[];
        }
        // The lease comes first, so that the driver's answer stays true.
        let lease = match self.pools.process.lease(start) {
            Pinned::ByOthers => None,
            Pinned::While(lease) => Some(lease),
            Pinned::NoLonger => return &[],
        };
        if !self.driver().is_pinned(start..start + bytes.len()) {
            return &[];
        }
        if let Some(lease) = lease {
            flight.hold(lease);
        }
        bytes
    }

    fn resident(&self, outline: ColumnDescription, buffers: &[DeviceBuffer]) -> DeviceColumn {
        let node = match outline {
            ColumnDescription::New(node) => node,
            ColumnDescription::Resident(column) => return column,
        };
        let node = node.map(|index| buffers[index].clone(), |child| self.resident(child, buffers));
        // SAFETY: an outline and its sources are a valid array, and nobody sees it before they land.
        unsafe { DeviceColumn::new(node, self.id, true) }
    }
}

fn worth_packing(
    source: &Source,
    shape: Shape,
    flight: &mut Flight<'_>,
) -> Result<Vec<PackableRange>> {
    let Some(probe) = flight.probe() else { return Ok(Vec::new()) };
    let measure = |start| codec::packed_len(shape, &BlocksOf(source, start));
    let packable = probe.sample_host(source.len(), shape, measure);
    let is_packed = !packable.is_empty() && flight.gpu_is_responsive(probe)?;
    Ok(if is_packed { packable } else { Vec::new() })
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
