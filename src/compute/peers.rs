//! Copying columns from one device to another, buffer by buffer.

use std::collections::HashMap;
use std::ops::Range;

use arrow_array::ArrayRef;
use arrow_schema::DataType;
use smallvec::smallvec;

use super::Compute;
use crate::column::{DeviceBuffer, DeviceColumn, DeviceTable, Kept, Layout, Node, Stride, Tabular};
use crate::driver::Direction;
use crate::error::Result;
use crate::system::MIB;
use crate::transfer::DownloadOptions;

/// About this much passes through the host at a time, or one buffer if that is larger.
const THROUGH_HOST: usize = 256 * MIB;

/// The bytes to copy, each once however many columns share them.
#[derive(Default)]
struct Cargo {
    parts: Vec<DeviceBuffer>,
    positions: HashMap<(u64, usize), usize>,
}

/// A column whose buffers are positions in the cargo.
struct Outline<'a> {
    node: Node<usize, Outline<'a>>,
    source: &'a DeviceColumn,
}

impl Cargo {
    fn add(&mut self, buffer: &DeviceBuffer, stride: Stride, rows: Range<usize>) -> usize {
        let part = buffer.part(stride.reach(rows, buffer.len()));
        *self.positions.entry((part.address(), part.len())).or_insert_with(|| {
            self.parts.push(part);
            self.parts.len() - 1
        })
    }

    /// A slice starts up to seven rows early, so that no bitmap has to be shifted.
    fn outline<'a>(&mut self, source: &'a DeviceColumn, rows: Range<usize>) -> Outline<'a> {
        let (layout, is_whole) = (source.layout(), rows.len() == source.len());
        let rows = source.offset() + rows.start..source.offset() + rows.end;
        let early = if let Layout::RunEnds { .. } = layout { rows.start } else { rows.start % 8 };
        let copied = rows.start - early..rows.end;
        let validity = source.validity().map(|bits| self.add(bits, Stride::Bit, copied.clone()));
        let buffers = source.buffers().iter().enumerate();
        let buffers = buffers.map(|(index, it)| self.add(it, layout.stride(index), copied.clone()));
        let buffers = buffers.collect();
        let child = |child: &'a DeviceColumn| {
            self.outline(child, layout.child_rows(copied.clone(), child.len()))
        };
        let node = Node {
            data_type: source.data_type().clone(),
            len: rows.len(),
            offset: early,
            null_count: source.null_count().filter(|&count| is_whole || count == 0),
            validity,
            buffers,
            children: source.children().iter().map(child).collect(),
        };
        Outline { node, source }
    }
}

impl Compute {
    /// Blocks until the copy is done, since the two devices share no fences.
    pub(crate) fn copy_to(&self, table: &DeviceTable, target: &Self) -> Result<DeviceTable> {
        target.engine.health().check()?;
        let written = self.after_writes(table.all_columns())?;
        written.map_or(Ok(()), |written| self.engine.terms.wait_for(&written))?;
        let mut cargo = Cargo::default();
        let mut outlines: Vec<Vec<_>> =
            table.schema().fields().iter().map(|_| Vec::new()).collect();
        for batch in table.batches() {
            for (chunks, column) in outlines.iter_mut().zip(batch.columns()) {
                chunks.push(cargo.outline(column, 0..column.len()));
            }
        }
        let copies = match target.engine.driver().reach(&self.engine.driver().as_peer()) {
            true => target.fetch_from_peer(self, &cargo.parts)?,
            false => self.send_through_host(&cargo.parts, target)?,
        };
        let mut outlines = outlines.into_iter();
        table.map_columns(|field, _| {
            let chunks = outlines.next().into_iter().flatten();
            Ok((field.clone(), chunks.map(|chunk| target.arrived(chunk, &copies)).collect()))
        })
    }

    fn arrived(
        &self,
        Outline { node, source }: Outline<'_>,
        copies: &[DeviceBuffer],
    ) -> DeviceColumn {
        let node = node.map(|index| copies[index].clone(), |child| self.arrived(child, copies));
        // SAFETY: it has the source's rows, in new and aligned buffers.
        unsafe { DeviceColumn::new(node, self.engine.id, source.is_trusted()) }
            .made_from(source, Kept::Order)
    }

    fn fetch_from_peer(&self, source: &Self, parts: &[DeviceBuffer]) -> Result<Vec<DeviceBuffer>> {
        let (driver, peer) = (self.engine.driver(), source.engine.driver().as_peer());
        self.run([], |job| {
            // All of them first, so that a shortage finds nothing queued.
            let copies = parts.iter().map(|part| job.allocate(part.len()));
            let copies = copies.collect::<Result<Vec<_>>>()?;
            let mut pairs = parts.iter().zip(&copies).filter(|(part, _)| !part.is_empty());
            // SAFETY: the parts are written, and outlive the wait or the drain. Each copy is new.
            let queued = pairs.try_for_each(|(part, copy)| unsafe {
                driver.copy_from_peer(&peer, part.address(), copy.address(), part.len(), job.stream)
            });
            let done = queued.and_then(|()| driver.synchronize(job.stream));
            done.inspect_err(|_| self.engine.health().drain(&**driver, job.stream)).map(|()| copies)
        })
    }

    fn send_through_host(
        &self,
        parts: &[DeviceBuffer],
        target: &Self,
    ) -> Result<Vec<DeviceBuffer>> {
        let (from, to, mut copies) = (&self.engine, &target.engine, Vec::new());
        let most = THROUGH_HOST.min(from.pools.host.usage(false).budget / 4);
        while copies.len() < parts.len() {
            let (rest, mut bytes) = (&parts[copies.len()..], 0);
            let fits = |part: &&DeviceBuffer| {
                bytes += part.len();
                bytes <= most
            };
            let group = &rest[..rest.iter().take_while(fits).count().max(1)];
            let as_bytes = |part: &DeviceBuffer| {
                let bytes = Node::bare(DataType::UInt8, part.len());
                self.assemble(Node { buffers: smallvec![part.clone()], ..bytes }, "")
            };
            let columns = group.iter().map(as_bytes).collect::<Result<Vec<_>>>()?;
            let options = DownloadOptions::new();
            let download = || from.download(columns.clone(), |_| String::new(), &options, None);
            let arrays: Vec<ArrayRef> = from.wait(from.start(Direction::Download, download)?)?;
            let upload = || to.upload(&arrays, None, |it, array| it.push([&**array], None));
            let landed = to.wait(to.start(Direction::Upload, upload)?)?;
            copies.extend(landed.iter().map(|column| column.buffers()[0].clone()));
        }
        Ok(copies)
    }
}
