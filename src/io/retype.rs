//! Changing the types inside a loaded column, on the device.

use arrow_schema::DataType;
use smallvec::smallvec;

use crate::column::{DeviceBuffer, DeviceColumn, Layout, Node, Tabular};
use crate::compute::{Compute, Exactness};
use crate::error::{Error, Result};

pub(super) struct Retype<'a> {
    pub(super) compute: &'a Compute,
    /// Tells whether the cast of numbers of a type is checked.
    pub(super) exactness: &'a dyn Fn(&DataType) -> Exactness,
}

impl Retype<'_> {
    /// Converts a column to the type `to`, which may differ from the column's type only in its
    /// numbers, in wider keys or offsets, and in the metadata of its fields. An error names the
    /// first row that a checked cast would change.
    pub(super) fn column(&self, column: &DeviceColumn, to: &DataType) -> Result<DeviceColumn> {
        let mut outcome = self.node(column, to);
        if let Err(Error::LossyCast { row, .. }) = &mut outcome
            && !column.children().is_empty()
        {
            *row = self.first_lossy_row(column, to)?;
        }
        outcome
    }

    /// Finds the first row that a checked cast would change. A kernel reports only the item, so
    /// this searches by casting copies of some rows, which works for any layout. The copies are
    /// small, since a large one needs memory and may keep the items of other rows.
    fn first_lossy_row(&self, column: &DeviceColumn, to: &DataType) -> Result<usize> {
        let mut rows = 0..column.len();
        while rows.len() > 1 {
            let middle = rows.start + rows.len().div_ceil(8);
            let part = self.compute.copy_rows(&column.slice_rows(rows.start..middle))?;
            match self.try_rows(&part, to) {
                Ok(()) => rows.start = middle,
                Err(Error::LossyCast { .. }) => rows.end = middle,
                Err(other) => return Err(other),
            }
        }
        Ok(rows.start)
    }

    /// Fails where a checked cast would change a value that the rows use.
    fn try_rows(&self, column: &DeviceColumn, to: &DataType) -> Result<()> {
        let children = column.children().iter().zip(layout_of(to)?.children());
        match (column.data_type(), children.clone().next()) {
            (_, None) => self.node(column, to).map(drop),
            (DataType::Dictionary(keys, _), Some((values, to))) => {
                let node =
                    Node { data_type: (**keys).clone(), children: vec![], ..column.to_node() };
                // SAFETY: a dictionary's own buffers are those of a column of its keys.
                let used =
                    self.compute.take(&values.to_table(), &unsafe { self.integers(node) })?;
                self.try_rows(&used.columns()[0], to)
            }
            _ => {
                for (child, to) in children {
                    self.try_rows(child, to)?;
                }
                Ok(())
            }
        }
    }

    fn node(&self, column: &DeviceColumn, to: &DataType) -> Result<DeviceColumn> {
        let from = column.data_type();
        let layout = layout_of(to)?;
        if from.is_numeric() && from != to {
            return self.compute.cast_column(column, to, (self.exactness)(from));
        }
        let mut node = Node { data_type: to.clone(), ..column.to_node() };
        for (child, to) in node.children.iter_mut().zip(layout.children()) {
            *child = match self.node(child, to) {
                // A dictionary may have values that only other batches use.
                Err(Error::LossyCast { .. }) if matches!(from, DataType::Dictionary(..)) => {
                    self.try_rows(column, &node.data_type)?;
                    Retype { exactness: &|_| Exactness::Lossy, ..*self }.node(child, to)?
                }
                changed => changed?,
            };
        }
        let widening = match (column.layout(), layout) {
            (Layout::Dictionary { keys, .. }, Layout::Dictionary { keys: wider, .. }) => {
                (keys, wider)
            }
            (Layout::Bytes(4), Layout::Bytes(8)) | (Layout::List(_, 4), Layout::List(_, 8)) => {
                (&DataType::Int32, &DataType::Int64)
            }
            _ => (to, to),
        };
        if widening.0 != widening.1 {
            node.buffers[0] = self.widened(&node.buffers[0], widening.0, widening.1)?;
        }
        // SAFETY: each buffer and child has as many values as before, and the type that `to` gives it.
        // Keys and offsets have their old values.
        Ok(unsafe { DeviceColumn::new(node, self.compute.engine.id, column.is_trusted()) })
    }

    fn widened(
        &self,
        buffer: &DeviceBuffer,
        from: &DataType,
        to: &DataType,
    ) -> Result<DeviceBuffer> {
        let len = buffer.len() / from.primitive_width().unwrap_or(1);
        let node = Node { buffers: smallvec![buffer.clone()], ..Node::bare(from.clone(), len) };
        // SAFETY: the buffer has that many integers.
        let integers = unsafe { self.integers(node) };
        Ok(self.compute.cast_column(&integers, to, Exactness::Lossy)?.buffers()[0].clone())
    }

    /// # Safety
    /// The node must be of integers, and meet the rules of [`DeviceColumn::new`].
    unsafe fn integers(&self, node: Node<DeviceBuffer, DeviceColumn>) -> DeviceColumn {
        // SAFETY: the caller's promise, and any bytes are integers.
        unsafe { DeviceColumn::new(node, self.compute.engine.id, true) }
    }
}

fn layout_of(data_type: &DataType) -> Result<Layout<'_>> {
    Layout::of(data_type).ok_or(Error::Internal { reason: "a column was given a forbidden type" })
}
