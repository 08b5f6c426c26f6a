//! A table apart from its bytes, to be put together again wherever those arrive.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::SchemaRef;

use super::{
    DeviceBatch, DeviceBuffer, DeviceColumn, DeviceId, DeviceTable, Layout, Node, Origin, Stride,
};

pub(crate) struct TableStructure {
    schema: SchemaRef,
    batches: Vec<(usize, Vec<ColumnStructure>)>,
}

/// A column whose buffers are positions among the parts.
#[derive(Clone)]
struct ColumnStructure {
    node: Node<usize, ColumnStructure>,
    is_trusted: bool,
    origin: Option<Arc<Origin>>,
}

/// The bytes that the rows reach, each once however many columns share them.
#[derive(Default)]
struct DistinctBuffers {
    parts: Vec<DeviceBuffer>,
    positions: HashMap<(u64, usize), usize>,
}

impl TableStructure {
    pub(crate) fn of(table: &DeviceTable) -> (Self, Vec<DeviceBuffer>) {
        let mut parts = DistinctBuffers::default();
        let batches = table.batches().iter().map(|batch| {
            (
                batch.num_rows(),
                batch.columns().iter().map(|it| parts.outline(it, 0..it.len())).collect(),
            )
        });
        (Self { schema: table.schema().clone(), batches: batches.collect() }, parts.parts)
    }

    /// # Safety
    /// `copies` must be this device's, and aligned copies of the parts in their order.
    pub(crate) unsafe fn assemble(&self, copies: &[DeviceBuffer], device: DeviceId) -> DeviceTable {
        fn column(
            outline: ColumnStructure,
            copies: &[DeviceBuffer],
            device: DeviceId,
        ) -> DeviceColumn {
            let node =
                outline.node.map(|at| copies[at].clone(), |child| column(child, copies, device));
            // SAFETY: it has its source's rows, by the promise to `assemble`.
            let mut column = unsafe { DeviceColumn::new(node, device, outline.is_trusted) };
            column.origin = outline.origin;
            column
        }
        let batches = self.batches.iter().map(|(rows, outlines)| {
            let columns = outlines.iter().map(|it| column(it.clone(), copies, device)).collect();
            // SAFETY: they have the types and lengths that they had.
            unsafe { DeviceBatch::new(self.schema.clone(), columns, *rows) }
        });
        DeviceTable::from_checked(self.schema.clone(), batches.collect())
    }
}

impl DistinctBuffers {
    fn add(&mut self, buffer: &DeviceBuffer, stride: Stride, rows: Range<usize>) -> usize {
        let part = buffer.slice(stride.reach(rows, buffer.len()));
        *self.positions.entry((part.address(), part.len())).or_insert_with(|| {
            self.parts.push(part);
            self.parts.len() - 1
        })
    }

    /// A slice starts up to seven rows early, so that no bitmap has to be shifted.
    fn outline(&mut self, source: &DeviceColumn, rows: Range<usize>) -> ColumnStructure {
        let (layout, is_whole) = (source.layout(), rows.len() == source.len());
        let rows = source.offset() + rows.start..source.offset() + rows.end;
        let early = if let Layout::RunEnds { .. } = layout { rows.start } else { rows.start % 8 };
        let copied = rows.start - early..rows.end;
        let validity = source.validity().map(|bits| self.add(bits, Stride::Bit, copied.clone()));
        let buffers = source.buffers().iter().enumerate();
        let buffers = buffers.map(|(index, it)| self.add(it, layout.stride(index), copied.clone()));
        let buffers = buffers.collect();
        let child = |child: &DeviceColumn| {
            self.outline(child, layout.child_rows(copied.clone(), child.len()))
        };
        let node = Node {
            data_type: source.data_type().clone(),
            len: rows.len(),
            offset: early,
            null_count: source.bitmap_null_count().filter(|&count| is_whole || count == 0),
            validity,
            buffers,
            children: source.children().iter().map(child).collect(),
        };
        let origin =
            source.origin.as_deref().map(|it| Origin { kept: source.kept(), ..it.clone() }.into());
        ColumnStructure { node, is_trusted: source.is_trusted(), origin }
    }
}
