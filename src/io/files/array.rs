//! What NumPy's arrays and HDF5's datasets have in common.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::{Field, FieldRef};

use super::FileResult;
use super::element::{Element, RecordMember, StridedBytes, product, tensor_field, tensor_of};
use super::reader::TIME_UNITS;
use crate::io::chunk::ChunkColumn;

/// Some members of an array's elements, each by its position and with its column's field.
pub(super) type Members = Arc<[(usize, FieldRef)]>;

/// The work of one thread, which produces a column for each of some [`Members`].
pub(super) type ReadTask = Box<dyn FnOnce() -> FileResult<Vec<ChunkColumn>> + Send>;

/// An array in a file. Its first dimension is its rows.
pub(super) trait FileArray: Send + Sync + 'static {
    /// The state that the reads of one file's arrays share. It is dropped after the last of them.
    type Shared: Default + Send + Sync;

    fn info(&self) -> &ArrayInfo;

    /// Refuses a member that cannot be read.
    fn check(&self, member: usize) -> FileResult<()>;

    /// Returns whether the values go from the file straight into the staging ring.
    fn is_stored(&self) -> bool;

    fn chunking(&self) -> Option<Chunking> {
        None
    }

    /// Returns the task that reads these members and rows. Calls must come in the order of their
    /// rows, but the tasks may run in any order.
    fn read(
        self: Arc<Self>,
        shared: Arc<Self::Shared>,
        members: Members,
        rows: Range<usize>,
    ) -> ReadTask;
}

/// How an array is cut into chunks, each of which is decoded whole.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Chunking {
    pub(super) rows: usize,
    /// How many rows of the first chunk lie before the array's first row.
    pub(super) skipped_rows: usize,
    pub(super) bytes: usize,
}

/// An array's name, shape and type.
pub(super) struct ArrayInfo {
    pub(super) name: String,
    /// The shape is empty for a scalar.
    pub(super) shape: Vec<usize>,
    /// A record has one member for each of its columns, and any other array has a single member.
    pub(super) members: Vec<RecordMember>,
    pub(super) is_record: bool,
    pub(super) element_bytes: usize,
    /// Whether values may be null, although their type has no null.
    pub(super) is_masked: bool,
    /// The unit and the date from which the numbers count time, if they do.
    pub(super) time_units: Option<String>,
}

impl ArrayInfo {
    pub(super) fn new(
        name: &str,
        shape: Vec<usize>,
        element: Element,
        element_bytes: usize,
    ) -> FileResult<Self> {
        let is_record = matches!(element, Element::Record(_));
        let members = match element {
            Element::Record(members) => members,
            element => vec![RecordMember { name: name.into(), offset: 0, element }],
        };
        let name = name.into();
        let info = Self {
            name,
            shape,
            members,
            is_record,
            element_bytes,
            is_masked: false,
            time_units: None,
        };
        // This refuses a size that overflows.
        product(&[product(info.row_shape())?, element_bytes, info.rows()])?;
        Ok(info)
    }

    /// Returns the number of rows. A scalar is one row.
    pub(super) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub(super) fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    pub(super) fn row_elements(&self) -> usize {
        self.row_shape().iter().product()
    }

    /// Estimates the memory that a row takes, as it lies in the file or once it is decoded,
    /// whichever is more.
    pub(super) fn row_bytes(&self) -> usize {
        let decoded = self.members.iter().map(|member| member.element.decoded_bytes());
        let bytes = decoded.fold(0, usize::saturating_add).max(self.element_bytes);
        self.row_elements().saturating_mul(bytes)
    }

    /// Returns the array's element, unless that is a record.
    pub(super) fn plain_element(&self) -> Option<&Element> {
        self.members.first().filter(|_| !self.is_record).map(|member| &member.element)
    }

    /// Returns a field for each member, under that member's name.
    pub(super) fn fields(&self) -> FileResult<Vec<Field>> {
        let field = |member: &RecordMember| {
            let item = member.element.field(&member.name)?;
            let is_nullable = item.is_nullable() || self.is_masked;
            let mut field = tensor_field(item.with_nullable(is_nullable), self.row_shape())?;
            field.metadata_mut().extend(self.time_units.as_ref().map(|units| (TIME_UNITS, units)));
            Ok(field)
        };
        self.members.iter().map(field).collect()
    }

    pub(super) fn check(&self, member: usize) -> FileResult<()> {
        let RecordMember { name, offset, element } = &self.members[member];
        element.check(name, self.element_bytes.saturating_sub(*offset))
    }

    /// Decodes rows whose elements lie end to end, in C order.
    pub(super) fn decode(
        &self,
        members: &Members,
        bytes: &[u8],
        rows: usize,
    ) -> FileResult<Vec<ChunkColumn>> {
        let count = rows * self.row_elements();
        let elements = StridedBytes { bytes, offset: 0, stride: self.element_bytes, count };
        let decode = |(member, field): &(usize, FieldRef)| {
            let RecordMember { name, offset, element } = &self.members[*member];
            self.column_of(element.decode(name, elements.after(*offset))?, field, rows)
        };
        members.iter().map(decode).collect()
    }

    /// Gathers decoded elements into rows.
    pub(super) fn column_of(
        &self,
        items: ArrayRef,
        field: &Field,
        rows: usize,
    ) -> FileResult<ChunkColumn> {
        tensor_of(items, field, self.row_shape(), rows).map(ChunkColumn::Decoded)
    }
}
