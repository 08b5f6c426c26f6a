//! One Arrow array on a device.

use std::fmt;
use std::sync::Arc;

use arrow_schema::DataType;
use smallvec::SmallVec;

use super::{DeviceBuffer, DeviceId};

/// One level of an Arrow array, with any kind of buffer and of child.
#[derive(Clone)]
pub(crate) struct Node<Buffer, Child> {
    pub(crate) data_type: DataType,
    pub(crate) len: usize,
    pub(crate) offset: usize,
    pub(crate) null_count: usize,
    pub(crate) validity: Option<Buffer>,
    pub(crate) buffers: SmallVec<[Buffer; 2]>,
    pub(crate) children: Vec<Child>,
}

/// An Arrow array on a device, in Arrow's standard layout.
///
/// A clone shares the memory, which goes back to the pool with the last handle. The host knows
/// every size, so no method copies data, calls the device or blocks.
#[derive(Clone)]
pub struct DeviceColumn {
    node: Arc<Node<DeviceBuffer, DeviceColumn>>,
    device: DeviceId,
    /// What the library that these very values came from knows of them, beyond their Arrow type.
    /// A column with other values must not inherit it.
    #[cfg(feature = "polars")]
    pub(crate) origin: Option<Arc<dyn std::any::Any + Send + Sync>>,
}

impl DeviceColumn {
    /// # Safety
    /// The buffers must hold a valid array of this shape: a download does not check it.
    pub(crate) unsafe fn new(node: Node<DeviceBuffer, Self>, device: DeviceId) -> Self {
        Self {
            node: Arc::new(node),
            device,
            #[cfg(feature = "polars")]
            origin: None,
        }
    }

    pub(crate) fn device(&self) -> DeviceId {
        self.device
    }

    /// Visits every buffer, parents before children.
    pub(crate) fn for_each_buffer<'a>(&'a self, visit: &mut impl FnMut(&'a DeviceBuffer)) {
        self.validity().into_iter().chain(self.buffers()).for_each(&mut *visit);
        self.children().iter().for_each(|child| child.for_each_buffer(visit));
    }

    /// Visits the values of each outermost dictionary.
    pub(crate) fn for_each_dictionary(&self, visit: &mut impl FnMut(&Self)) {
        match self.data_type() {
            DataType::Dictionary(..) => visit(&self.children()[0]),
            _ => self.children().iter().for_each(|child| child.for_each_dictionary(visit)),
        }
    }

    /// The Arrow type.
    pub fn data_type(&self) -> &DataType {
        &self.node.data_type
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.node.len
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.node.len == 0
    }

    /// The first row's position in the buffers, as in Arrow's C data interface. An upload makes
    /// it zero.
    pub fn offset(&self) -> usize {
        self.node.offset
    }

    /// The rows that the validity bitmap marks as null. As in arrow-rs, that is none for the
    /// types without a bitmap: Null, unions and run-end encoding.
    pub fn null_count(&self) -> usize {
        self.node.null_count
    }

    /// The validity bitmap. An upload leaves it out where there are no nulls.
    pub fn validity(&self) -> Option<&DeviceBuffer> {
        self.node.validity.as_ref()
    }

    /// The buffers after the validity bitmap, in the order of the Arrow specification.
    pub fn buffers(&self) -> &[DeviceBuffer] {
        &self.node.buffers
    }

    /// The child arrays. A dictionary's values are its one child.
    pub fn children(&self) -> &[DeviceColumn] {
        &self.node.children
    }

    /// The length of all its buffers and its children's, without padding.
    pub fn bytes(&self) -> usize {
        let mut bytes = 0;
        self.for_each_buffer(&mut |buffer| bytes += buffer.len());
        bytes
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
