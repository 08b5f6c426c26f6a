//! A table's structure without its bytes, so that the table can be rebuilt around copies of them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::SchemaRef;

use super::{
    DeviceBatch, DeviceBuffer, DeviceColumn, DeviceId, DeviceTable, Layout, Node, Origin, Stride,
};

/// A table in which each buffer is an index into a separate list.
pub(crate) struct TableStructure {
    schema: SchemaRef,
    /// The row count and the columns of each batch.
    batches: Vec<(usize, Vec<ColumnStructure>)>,
}

/// A column whose buffers are indices into [`DistinctBuffers`].
#[derive(Clone)]
struct ColumnStructure {
    node: Node<usize, ColumnStructure>,
    is_trusted: bool,
    origin: Option<Arc<Origin>>,
}

/// The parts of buffers that a table's rows reach, each listed once however many columns share it.
#[derive(Default)]
struct DistinctBuffers {
    buffers: Vec<DeviceBuffer>,
    positions: HashMap<(u64, usize), usize>,
}

impl TableStructure {
    /// Splits a table into its structure and the buffers that the structure refers to.
    pub(crate) fn of(table: &DeviceTable) -> (Self, Vec<DeviceBuffer>) {
        let mut distinct = DistinctBuffers::default();
        let mut batches = Vec::with_capacity(table.batches().len());
        for batch in table.batches() {
            let columns =
                batch.columns().iter().map(|column| distinct.add_column(column, 0..column.len()));
            batches.push((batch.num_rows(), columns.collect()));
        }
        (Self { schema: table.schema().clone(), batches }, distinct.buffers)
    }

    /// # Safety
    /// `copies` must be aligned copies on this device of the buffers that [`Self::of`] returned, in
    /// their order.
    pub(crate) unsafe fn assemble(&self, copies: &[DeviceBuffer], device: DeviceId) -> DeviceTable {
        fn column(
            structure: ColumnStructure,
            copies: &[DeviceBuffer],
            device: DeviceId,
        ) -> DeviceColumn {
            let node =
                structure.node.map(|at| copies[at].clone(), |child| column(child, copies, device));
            // SAFETY: the copies hold the original column's rows, as the caller of `assemble`
            // promises.
            let mut column = unsafe { DeviceColumn::new(node, device, structure.is_trusted) };
            column.origin = structure.origin;
            column
        }
        let batches = self.batches.iter().map(|(rows, structures)| {
            let columns = structures.iter().map(|it| column(it.clone(), copies, device)).collect();
            // SAFETY: the columns have the types and lengths that they had in the original batch.
            unsafe { DeviceBatch::new(self.schema.clone(), columns, *rows) }
        });
        DeviceTable::from_checked(self.schema.clone(), batches.collect())
    }
}

impl DistinctBuffers {
    fn add(&mut self, buffer: &DeviceBuffer, stride: Stride, rows: Range<usize>) -> usize {
        let part = buffer.slice(stride.reach(rows, buffer.len()));
        *self.positions.entry((part.address(), part.len())).or_insert_with(|| {
            self.buffers.push(part);
            self.buffers.len() - 1
        })
    }

    /// Adds the buffers of these rows. The copy starts up to seven rows early, so that no bitmap
    /// has to be shifted.
    fn add_column(&mut self, source: &DeviceColumn, rows: Range<usize>) -> ColumnStructure {
        let layout = source.layout();
        let is_whole = rows.len() == source.len();
        let rows = source.offset() + rows.start..source.offset() + rows.end;
        let lead_rows =
            if let Layout::RunEnds { .. } = layout { rows.start } else { rows.start % 8 };
        let copied = rows.start - lead_rows..rows.end;
        let validity = source.validity().map(|bits| self.add(bits, Stride::Bit, copied.clone()));
        let buffers = source.buffers().iter().enumerate();
        let buffers = buffers.map(|(index, it)| self.add(it, layout.stride(index), copied.clone()));
        let buffers = buffers.collect();
        let child = |child: &DeviceColumn| {
            self.add_column(child, layout.child_rows(copied.clone(), child.len()))
        };
        let node = Node {
            data_type: source.data_type().clone(),
            len: rows.len(),
            offset: lead_rows,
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
