//! One Arrow array on a device.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::DataType;
use smallvec::SmallVec;

use super::size::{distinct_bytes, retained_bytes};
use super::{DeviceBuffer, DeviceId, Kept, Layout, Origin};
use crate::error::{Error, Result};

/// One level of an Arrow array, with any kind of buffer and of child.
#[derive(Clone, Debug)]
pub(crate) struct Node<Buffer, Child> {
    pub(crate) data_type: DataType,
    pub(crate) len: usize,
    pub(crate) offset: usize,
    pub(crate) null_count: Option<usize>,
    pub(crate) validity: Option<Buffer>,
    pub(crate) buffers: SmallVec<[Buffer; 2]>,
    pub(crate) children: Vec<Child>,
}

impl<Buffer, Child> Node<Buffer, Child> {
    /// Returns a node that has no buffers or children yet.
    pub(crate) fn bare(data_type: DataType, len: usize) -> Self {
        Self {
            data_type,
            len,
            offset: 0,
            null_count: None,
            validity: None,
            buffers: SmallVec::new(),
            children: Vec::new(),
        }
    }

    pub(crate) fn map<B, C>(
        self,
        buffer: impl Fn(Buffer) -> B,
        child: impl FnMut(Child) -> C,
    ) -> Node<B, C> {
        let Self { data_type, len, offset, null_count, validity, buffers, children } = self;
        let validity = validity.map(&buffer);
        let buffers = buffers.into_iter().map(&buffer).collect();
        let children = children.into_iter().map(child).collect();
        Node { data_type, len, offset, null_count, validity, buffers, children }
    }
}

/// An Arrow array on a device, in Arrow's standard layout.
///
/// A clone or a slice shares the memory, which goes back to the pool with the last handle. The host
/// knows every size, so no method copies data, calls the device or blocks.
#[derive(Clone)]
pub struct DeviceColumn {
    pub(super) node: Arc<Node<DeviceBuffer, DeviceColumn>>,
    /// The range of the node's rows that belongs to this handle.
    visible: Range<usize>,
    /// The length of the column that this one was sliced from, whose memory it still holds.
    unsliced_len: usize,
    device: DeviceId,
    pub(super) trusted: bool,
    /// Whether the user called [`Self::assume_valid`]. That promise keeps the column trusted even
    /// where another library may write its memory.
    is_assumed_valid: bool,
    pub(crate) origin: Option<Arc<Origin>>,
}

impl DeviceColumn {
    /// # Safety
    /// The node must be one that `check_shape` would pass, with aligned buffers and a true null
    /// count or none. If `trusted`, its buffers must be valid Arrow too: nothing will check them.
    pub(crate) unsafe fn new(
        node: Node<DeviceBuffer, Self>,
        device: DeviceId,
        trusted: bool,
    ) -> Self {
        let trusted = (trusted
            || Layout::of(&node.data_type).is_some_and(|layout| layout.is_plain()))
            && node.children.iter().all(Self::is_trusted);
        Self {
            visible: 0..node.len,
            unsliced_len: node.len,
            node: Arc::new(node),
            device,
            trusted,
            is_assumed_valid: false,
            origin: None,
        }
    }

    pub(crate) fn device(&self) -> DeviceId {
        self.device
    }

    pub(crate) fn layout(&self) -> Layout<'_> {
        Layout::of(self.data_type()).expect("no column has a forbidden type")
    }

    /// Returns the range that the column's rows take in its buffers.
    pub(crate) fn rows(&self) -> Range<usize> {
        self.offset()..self.offset() + self.len()
    }

    pub(crate) fn unsliced_len(&self) -> usize {
        self.unsliced_len
    }

    /// Marks a new column that shares the rows of `source` as a slice, if `source` is one.
    pub(crate) fn sliced_like(self, source: &Self) -> Self {
        Self { unsliced_len: source.unsliced_len, ..self }
    }

    /// Returns a key that is equal for columns of one type that are the same rows of the same
    /// memory.
    pub(crate) fn identity(&self) -> Vec<u64> {
        let shape = [self.offset(), self.len(), self.buffers().len(), self.validity().iter().len()];
        let buffers = self.validity().into_iter().chain(self.buffers());
        let places = buffers.flat_map(|buffer| [buffer.address(), buffer.len() as u64]);
        let own = shape.map(|count| count as u64).into_iter().chain(places);
        own.chain(self.children().iter().flat_map(Self::identity)).collect()
    }

    /// Returns whether the column is known to share its buffers with rows other than its own.
    pub(crate) fn is_slice(&self) -> bool {
        self.rows() != (0..self.unsliced_len())
    }

    /// Returns the validity bitmap, unless the host knows that it marks no null.
    pub(crate) fn nulls(&self) -> Option<&DeviceBuffer> {
        self.validity().filter(|_| self.bitmap_null_count() != Some(0))
    }

    pub(crate) fn to_node(&self) -> Node<DeviceBuffer, Self> {
        Node {
            len: self.len(),
            offset: self.offset(),
            null_count: self.bitmap_null_count(),
            ..(*self.node).clone()
        }
    }

    /// Drops the validity bitmap of a column that was found to have no nulls.
    pub(crate) fn without_validity(self) -> Self {
        let node = Node { validity: None, null_count: Some(0), ..(*self.node).clone() };
        Self { node: Arc::new(node), ..self }
    }

    /// Returns the part of the first buffer that belongs to the column's rows.
    pub(crate) fn values_slice(&self) -> DeviceBuffer {
        let buffer = &self.buffers()[0];
        buffer.slice(self.layout().stride(0).reach(self.rows(), buffer.len()))
    }

    /// Returns some bytes of one of the column's buffers, which must have them, as a UInt8 column.
    #[cfg(feature = "preview")]
    pub(crate) fn bytes_of(&self, buffer: &DeviceBuffer, bytes: Range<usize>) -> Self {
        let mut node = Node::bare(DataType::UInt8, bytes.len());
        node.buffers.push(buffer.slice(bytes));
        // SAFETY: the buffer has a byte for each row, and bytes need no alignment and are always valid.
        unsafe { Self::new(node, self.device, true) }
    }

    /// Returns the length of the buffer or child that the offsets of strings, lists or list views
    /// point into.
    pub(crate) fn offset_limit(&self) -> usize {
        match self.layout() {
            Layout::Bytes(_) => self.buffers()[1].len(),
            _ => self.children()[0].len(),
        }
    }

    /// Returns whether another library may have written any of the column's buffers.
    pub(crate) fn is_overwritable(&self) -> bool {
        let mut is_overwritable = false;
        self.for_each_buffer(&mut |buffer| is_overwritable |= buffer.is_overwritable());
        is_overwritable
    }

    /// Returns how much of the column's [`Origin`] still applies.
    pub(crate) fn kept(&self) -> Kept {
        match self.origin.as_ref().map_or(Kept::Name, |origin| origin.kept) {
            kept if kept > Kept::Type && self.is_overwritable() => Kept::Type,
            kept => kept,
        }
    }

    /// Returns a slice of the column, and panics if the rows do not exist.
    pub(crate) fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.len());
        Self {
            visible: self.visible.start + rows.start..self.visible.start + rows.end,
            ..self.clone()
        }
    }

    /// Returns each child as [`Self::sliced_child`] does.
    pub(crate) fn sliced_children(&self) -> impl Iterator<Item = Self> {
        (0..).map_while(|index| self.sliced_child(index))
    }

    /// Copies the [`Origin`] of `source` to this column, limited to what `kept` says still applies.
    pub(crate) fn with_origin_of(mut self, source: &Self, kept: Kept) -> Self {
        self.origin.clone_from(&source.origin);
        self.keep_only(kept.min(source.kept()));
        self
    }

    /// Limits what the column's [`Origin`] claims to `kept`.
    pub(super) fn keep_only(&mut self, kept: Kept) {
        if let Some(origin) = self.origin.as_mut().filter(|origin| origin.kept > kept) {
            Arc::make_mut(origin).kept = kept;
        }
    }

    /// Records a new name in the column's [`Origin`], if it has one.
    pub(super) fn named(mut self, name: &str) -> Self {
        if let Some(origin) = self.origin.as_mut().filter(|origin| &*origin.name != name) {
            Arc::make_mut(origin).name = name.into();
        }
        self
    }

    /// Visits every buffer, parents before children.
    pub(crate) fn for_each_buffer<'a>(&'a self, visit: &mut impl FnMut(&'a DeviceBuffer)) {
        for buffer in self.validity().into_iter().chain(self.buffers()) {
            visit(buffer);
        }
        for child in self.children() {
            child.for_each_buffer(visit);
        }
    }

    /// Visits every buffer, and tells whether it lies in another block than the one before it. Views can have thousands
    /// of buffers, whose neighbours mostly share a block.
    pub(crate) fn for_each_buffer_by_block(&self, mut visit: impl FnMut(&DeviceBuffer, bool)) {
        let mut last = None;
        self.for_each_buffer(&mut |buffer| {
            let block = buffer.block().map(Arc::as_ptr);
            visit(buffer, block != last);
            last = block;
        });
    }

    /// Visits the values of each outermost dictionary.
    pub(crate) fn for_each_dictionary(&self, visit: &mut impl FnMut(&Self)) {
        if let DataType::Dictionary(..) = self.data_type() {
            visit(&self.children()[0]);
        } else {
            for child in self.children() {
                child.for_each_dictionary(visit);
            }
        }
    }

    /// The Arrow type.
    pub fn data_type(&self) -> &DataType {
        &self.node.data_type
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.visible.len()
    }

    /// Returns whether the column has no rows.
    pub fn is_empty(&self) -> bool {
        self.visible.is_empty()
    }

    /// The first row's position in the buffers, as in Arrow's C data interface. An upload makes
    /// it zero, and a slice adds to it.
    pub fn offset(&self) -> usize {
        self.node.offset + self.visible.start
    }

    /// The number of null rows, if the host knows it. [`Device::null_count`](crate::Device::null_count)
    /// counts them otherwise, and says which rows are null.
    ///
    /// After an upload the host knows it, except for a dictionary, runs or a union with null values.
    pub fn null_count(&self) -> Option<usize> {
        match self.data_type() {
            DataType::Null => Some(self.len()),
            _ if self.may_have_unmarked_nulls() => None,
            _ => self.bitmap_null_count(),
        }
    }

    /// Returns whether a row may be null although the column's own bitmap does not say so.
    pub(crate) fn may_have_unmarked_nulls(&self) -> bool {
        match self.data_type() {
            _ if self.is_empty() => false,
            DataType::Null => true,
            DataType::Dictionary(..) | DataType::RunEndEncoded(..) | DataType::Union(..) => {
                self.children().iter().any(|child| child.null_count() != Some(0))
            }
            _ => false,
        }
    }

    /// Returns the number of nulls in the column's own bitmap, if the host knows it. Arrow's C
    /// structs and its rule for non-nullable fields use this count.
    pub(crate) fn bitmap_null_count(&self) -> Option<usize> {
        match self.node.null_count {
            _ if self.node.validity.is_none() || self.is_empty() => Some(0),
            _ if self.validity().is_some_and(DeviceBuffer::is_overwritable) => None,
            Some(count) if count == 0 || self.len() == self.node.len => Some(count),
            _ => None,
        }
    }

    /// The validity bitmap. An upload leaves it out where it would mark no row. It does not mark the
    /// nulls among a dictionary's values, as [`Device::all_valid`](crate::Device::all_valid) does.
    pub fn validity(&self) -> Option<&DeviceBuffer> {
        self.node.validity.as_ref()
    }

    /// The buffers after the validity bitmap, in the order of the Arrow specification.
    pub fn buffers(&self) -> &[DeviceBuffer] {
        &self.node.buffers
    }

    /// The child arrays, which a slice leaves whole. A dictionary's values are its one child.
    pub fn children(&self) -> &[DeviceColumn] {
        &self.node.children
    }

    /// Returns one child without copying it. The child of a struct, a fixed-size list or a sparse
    /// union is sliced to this column's rows, and any other is whole.
    pub fn sliced_child(&self, index: usize) -> Option<Self> {
        let child = self.children().get(index)?;
        Some(child.slice_rows(self.layout().child_rows(self.rows(), child.len())))
    }

    /// Returns `len` rows from `offset` on. The slice shares the column's memory and keeps all of
    /// it alive. [`Device::contiguous`](crate::Device::contiguous) gives it memory of its own.
    ///
    /// # Errors
    /// [`Error::SliceOutOfBounds`].
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        Ok(self.slice_rows(checked_range(self.len(), offset, len)?))
    }

    /// The bytes that the rows take in all buffers, without padding. Bytes that several buffers share
    /// count once. What offsets or keys point into counts whole, even for a slice.
    pub fn bytes(&self) -> usize {
        distinct_bytes([self])
    }

    /// The size of every allocation that the column keeps alive, each counted once. That is more
    /// than [`DeviceColumn::bytes`] for a slice, and for small buffers that were uploaded with
    /// others. [`Device::contiguous`](crate::Device::contiguous) brings it down to about that.
    ///
    /// Adopted memory counts with the size that was adopted, and an import with all its buffers.
    pub fn retained_bytes(&self) -> usize {
        retained_bytes([self])
    }

    /// Returns whether the column is known to be valid Arrow, so that a download need not check it.
    ///
    /// Offsets, keys or text that were adopted, imported, lent for writing or exported as a tensor are
    /// not, nor is any column made from them. Numbers and Booleans are valid whatever their bytes.
    pub fn is_trusted(&self) -> bool {
        self.trusted && (self.is_assumed_valid || !self.may_be_invalidated())
    }

    /// Returns whether bytes that the column's validity depends on were exported as a tensor, so
    /// that another library may have written them.
    fn may_be_invalidated(&self) -> bool {
        let mut own = self.validity().into_iter().chain(self.buffers());
        match self.layout() {
            layout if layout.is_plain() => false,
            Layout::RunEnds { .. } if self.children()[0].is_overwritable() => true,
            _ => {
                own.any(DeviceBuffer::is_overwritable)
                    || !self.children().iter().all(Self::is_trusted)
            }
        }
    }

    /// Marks the column as trusted until it is next lent for writing.
    ///
    /// # Safety
    /// Once the work queued on it is done, it must be and stay an array that arrow-rs's
    /// `validate_full` would pass. So must each of its [children](DeviceColumn::children) as a whole,
    /// even where this is a slice.
    #[must_use]
    pub unsafe fn assume_valid(mut self) -> Self {
        if !(self.trusted && self.is_assumed_valid) {
            self.trusted = true;
            self.is_assumed_valid = true;
            for child in &mut Arc::make_mut(&mut self.node).children {
                // SAFETY: a valid array's children are valid.
                *child = unsafe { child.clone().assume_valid() };
            }
        }
        self
    }
}

pub(crate) fn checked_range(rows: usize, offset: usize, len: usize) -> Result<Range<usize>> {
    match offset.checked_add(len) {
        Some(end) if end <= rows => Ok(offset..end),
        _ => Err(Error::SliceOutOfBounds { offset, len, rows }),
    }
}

impl fmt::Debug for DeviceColumn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceColumn")
            .field("data_type", self.data_type())
            .field("len", &self.len())
            .field("null_count", &self.null_count())
            .field("bytes", &self.bytes())
            .finish_non_exhaustive()
    }
}
