//! Mutable access to a column's values, which resets whatever a write could make false.

use std::sync::Arc;

use super::{DeviceColumn, Kept, Layout};

/// A column that may be lent for writing, and not otherwise changed: its batch or its parent relies
/// on its shape. It comes from [`DeviceBatch::column_by_name_mut`](super::DeviceBatch::column_by_name_mut) or any
/// `&mut DeviceColumn`. No method copies data, calls the device or blocks.
#[derive(Debug)]
pub struct ColumnMut<'a>(pub(crate) &'a mut DeviceColumn);

impl<'a> From<&'a mut DeviceColumn> for ColumnMut<'a> {
    fn from(column: &'a mut DeviceColumn) -> Self {
        Self(column)
    }
}

impl<'a> ColumnMut<'a> {
    /// The column, to read or to ask about.
    pub fn column(&self) -> &DeviceColumn {
        self.0
    }

    /// Returns the column's [children](DeviceColumn::children), each whole even where the column is
    /// a slice. From here on the column counts as written.
    pub fn into_children(self) -> Vec<ColumnMut<'a>> {
        let column = self.0;
        column.keep_only(Kept::Type);
        let has_runs = matches!(column.layout(), Layout::RunEnds { .. });
        column.trusted &=
            !has_runs && column.children().iter().all(DeviceColumn::is_valid_after_any_write);
        Arc::make_mut(&mut column.node).children.iter_mut().map(ColumnMut).collect()
    }
}

impl DeviceColumn {
    /// Returns whether the column stays valid whatever a loan writes, at any depth. Loans write no
    /// offsets.
    fn is_valid_after_any_write(&self) -> bool {
        match self.layout() {
            Layout::List(..) | Layout::ListView(..) | Layout::FixedList(..) | Layout::Struct(_) => {
                self.children().iter().all(Self::is_valid_after_any_write)
            }
            layout => layout.is_plain(),
        }
    }

    /// Returns whether no other handle can see the column's values, or those of its items if it is
    /// a fixed-size list.
    pub(crate) fn has_exclusive_values(&mut self) -> bool {
        let buffer = self.layout().values_buffer();
        Arc::get_mut(&mut self.node).is_some_and(|node| match buffer {
            Some(index) => node.buffers[index].is_exclusive(),
            None => node.children[0].has_exclusive_values(),
        })
    }

    /// Resets the trust and the [`Origin`](super::Origin) that a write to the values could make
    /// false.
    pub(crate) fn forget_values(&mut self) {
        self.keep_only(Kept::Type);
        self.trusted &= self.is_valid_after_any_write();
        if let Layout::FixedList(..) = self.layout() {
            Arc::make_mut(&mut self.node).children[0].forget_values();
        }
    }
}
