//! The bytes that a column's rows reach, as far as the host can tell.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::DataType;

use super::layout::Stride;
use super::{DeviceBuffer, DeviceColumn, Layout};
use crate::memory::{DeviceBlock, padded};

/// A borrowed range of a buffer's bytes. Only an empty window has no block.
#[derive(Clone, Copy)]
pub(crate) struct Window<'a> {
    pub(crate) block: Option<&'a Arc<DeviceBlock>>,
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Window<'_> {
    /// Returns the window's addresses, extended to the next multiple of 64 bytes where the block
    /// goes that far. Foreign memory may end sooner.
    pub(crate) fn with_padding(&self) -> Range<u64> {
        let end = self.address + padded(self.len) as u64;
        self.address..self.block.map_or(end, |block| end.min(block.end()))
    }
}

impl DeviceBuffer {
    pub(crate) fn window(&self, bytes: Range<usize>) -> Window<'_> {
        debug_assert!(bytes.end <= self.len());
        match bytes.len() {
            0 => Window { block: None, address: 0, len: 0 },
            len => {
                Window { block: self.block(), address: self.address() + bytes.start as u64, len }
            }
        }
    }
}

impl DeviceColumn {
    /// Returns the part of a buffer that belongs to the column's rows. A buffer that offsets point
    /// into is returned whole.
    pub(crate) fn window(&self, buffer: usize) -> Window<'_> {
        self.window_of(buffer, self.rows())
    }

    /// Visits the validity and then each buffer, parents before children.
    pub(crate) fn for_each_window<'a>(&'a self, visit: &mut impl FnMut(Window<'a>)) {
        self.visit_windows(0..self.len(), &mut |window, _| visit(window));
    }

    /// Visits the windows of `rows` in the order of [`Self::for_each_window`]. Each but the
    /// validity comes with its column's type and its index among that column's buffers.
    pub(crate) fn visit_windows<'a>(
        &'a self,
        rows: Range<usize>,
        visit: &mut impl FnMut(Window<'a>, Option<(&DataType, usize)>),
    ) {
        let rows = self.offset() + rows.start..self.offset() + rows.end;
        if let Some(validity) = self.validity() {
            visit(validity.window(Stride::Bit.reach(rows.clone(), validity.len())), None);
        }
        for index in 0..self.buffers().len() {
            visit(self.window_of(index, rows.clone()), Some((self.data_type(), index)));
        }
        for child in self.children() {
            child.visit_windows(self.layout().child_rows(rows.clone(), child.len()), visit);
        }
    }

    fn window_of(&self, index: usize, rows: Range<usize>) -> Window<'_> {
        let buffer = &self.buffers()[index];
        buffer.window(self.layout().stride(index).reach(rows, buffer.len()))
    }

    /// Returns whether the column is a slice whose windows hold much that its rows do not reach.
    pub(crate) fn is_small_slice(&self) -> bool {
        self.is_small_slice_at(self.len())
    }

    fn is_small_slice_at(&self, len: usize) -> bool {
        let is_small = len < self.unsliced_len() && len <= self.unsliced_len() / 2;
        let layout = self.layout();
        let is_small_child =
            |child: &Self| child.is_small_slice_at(layout.child_rows(0..len, child.len()).len());
        match layout {
            Layout::Null | Layout::Bits | Layout::Fixed(_) | Layout::Dictionary { .. } => false,
            Layout::Struct(_) | Layout::SparseUnion(_) | Layout::FixedList(..) => {
                self.children().iter().any(is_small_child)
            }
            Layout::Views => is_small && self.buffers().len() > 1,
            _ => is_small,
        }
    }
}
