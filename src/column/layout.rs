//! The one table of Arrow layouts: which buffers and children each type has.

use std::ops::Range;

use arrow_schema::{DataType, Field, Fields, IntervalUnit, UnionFields, UnionMode};

use crate::error::{Error, Result};

/// The most levels that a column's type may have. `Int64` has one and `List<Int64>` two; a
/// dictionary's values are a level too. It bounds the stack that any call needs.
pub const MAX_NESTING: usize = 64;

/// The most bytes in one payload buffer of views: other readers take a view's offset as signed.
pub(crate) const MAX_PAYLOAD: usize = i32::MAX as usize;

/// The buffers that a type has after its validity bitmap, and its children. Widths are in bytes.
#[derive(Clone, Copy)]
pub(crate) enum Layout<'a> {
    /// No buffers and no children.
    Null,
    /// One bit for each row.
    Bits,
    /// This many bytes for each row.
    Fixed(usize),
    /// Offsets of this width, and the bytes between them.
    Bytes(usize),
    /// 16-byte views, and any number of payload buffers.
    Views,
    /// Offsets of this width into one child.
    List(&'a Field, usize),
    /// Offsets and sizes of this width into one child, in any order.
    ListView(&'a Field, usize),
    /// This many rows of one child for each row.
    FixedList(&'a Field, usize),
    /// Children with a row for each row.
    Struct(&'a Fields),
    /// Type ids, and children with a row for each row.
    SparseUnion(&'a UnionFields),
    /// Type ids, and offsets into the child that each names.
    DenseUnion(&'a UnionFields),
    /// Keys into one child.
    Dictionary { keys: &'a DataType, values: &'a DataType },
    /// Two children with a row for each run.
    RunEnds { ends: &'a Field, values: &'a Field },
}

impl<'a> Layout<'a> {
    /// Returns `None` for a type that Arrow forbids, such as one of negative size.
    pub(crate) fn of(data_type: &'a DataType) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            Null => Self::Null,
            Boolean => Self::Bits,
            Int8 | UInt8 => Self::Fixed(1),
            Int16 | UInt16 | Float16 => Self::Fixed(2),
            Int32 | UInt32 | Float32 | Decimal32(..) | Date32 | Time32(_) => Self::Fixed(4),
            Int64 | UInt64 | Float64 | Decimal64(..) | Date64 | Time64(_) => Self::Fixed(8),
            Timestamp(..) | Duration(_) | Interval(IntervalUnit::DayTime) => Self::Fixed(8),
            Interval(IntervalUnit::YearMonth) => Self::Fixed(4),
            Decimal128(..) | Interval(IntervalUnit::MonthDayNano) => Self::Fixed(16),
            Decimal256(..) => Self::Fixed(32),
            FixedSizeBinary(width) => Self::Fixed(usize::try_from(*width).ok()?),
            Binary | Utf8 => Self::Bytes(4),
            LargeBinary | LargeUtf8 => Self::Bytes(8),
            BinaryView | Utf8View => Self::Views,
            List(item) | Map(item, _) => Self::List(item, 4),
            LargeList(item) => Self::List(item, 8),
            ListView(item) => Self::ListView(item, 4),
            LargeListView(item) => Self::ListView(item, 8),
            FixedSizeList(item, size) => Self::FixedList(item, usize::try_from(*size).ok()?),
            Struct(fields) => Self::Struct(fields),
            Union(fields, UnionMode::Sparse) => Self::SparseUnion(fields),
            Union(fields, UnionMode::Dense) => Self::DenseUnion(fields),
            Dictionary(keys, values) => Self::Dictionary { keys, values },
            RunEndEncoded(ends, values) => Self::RunEnds { ends, values },
        })
    }

    /// The types of the children, in order.
    pub(crate) fn children(&self) -> Vec<&'a DataType> {
        match *self {
            Self::Null | Self::Bits | Self::Fixed(_) | Self::Bytes(_) | Self::Views => vec![],
            Self::List(item, _) | Self::ListView(item, _) | Self::FixedList(item, _) => {
                vec![item.data_type()]
            }
            Self::Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
            Self::SparseUnion(fields) | Self::DenseUnion(fields) => {
                fields.iter().map(|(_, field)| field.data_type()).collect()
            }
            Self::Dictionary { values, .. } => vec![values],
            Self::RunEnds { ends, values } => vec![ends.data_type(), values.data_type()],
        }
    }

    /// Returns whether any bytes at all are a valid array of this layout.
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self, Self::Null | Self::Bits | Self::Fixed(_))
    }

    pub(crate) fn has_validity(&self) -> bool {
        !matches!(
            self,
            Self::Null | Self::SparseUnion(_) | Self::DenseUnion(_) | Self::RunEnds { .. }
        )
    }

    /// Returns the number of buffers after the validity. Views have their payload buffers beyond
    /// these.
    pub(crate) fn buffer_count(&self) -> usize {
        match self {
            Self::Null | Self::FixedList(..) | Self::Struct(_) | Self::RunEnds { .. } => 0,
            Self::Bytes(_) | Self::ListView(..) | Self::DenseUnion(_) => 2,
            _ => 1,
        }
    }

    /// Returns the index of the buffer that a kernel means by "the values".
    pub(crate) fn values_buffer(&self) -> Option<usize> {
        match self {
            Self::Bytes(_) => Some(1),
            Self::List(..) | Self::ListView(..) => None,
            _ => (self.buffer_count() > 0).then_some(0),
        }
    }

    pub(crate) fn stride(&self, buffer: usize) -> Stride {
        match (*self, buffer) {
            (Self::Bits, _) => Stride::Bit,
            (Self::Fixed(width) | Self::ListView(_, width), _) => Stride::Bytes(width),
            (Self::Bytes(width) | Self::List(_, width), 0) => Stride::Offsets(width),
            (Self::Views, 0) => Stride::Bytes(16),
            (Self::SparseUnion(_) | Self::DenseUnion(_), 0) => Stride::Bytes(1),
            (Self::DenseUnion(_), _) => Stride::Bytes(4),
            (Self::Dictionary { keys, .. }, _) => {
                Stride::Bytes(keys.primitive_width().unwrap_or(0))
            }
            _ => Stride::PointedInto,
        }
    }

    /// Returns how many rows of each child belong to one row, or `None` where offsets or keys
    /// decide that.
    pub(crate) fn child_rows_per_row(&self) -> Option<usize> {
        match *self {
            Self::Struct(_) | Self::SparseUnion(_) => Some(1),
            Self::FixedList(_, size) => Some(size),
            _ => None,
        }
    }

    /// Returns the rows of a child that these rows can reach.
    pub(crate) fn child_rows(&self, rows: Range<usize>, child_len: usize) -> Range<usize> {
        self.child_rows_per_row().map_or(0..child_len, |each| rows.start * each..rows.end * each)
    }
}

/// The space that one row takes in a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Stride {
    Bit,
    Bytes(usize),
    /// This many bytes, with one more entry after the last row.
    Offsets(usize),
    /// No fixed space, since offsets or views point into the buffer.
    PointedInto,
}

impl Stride {
    /// Returns the least size of a buffer of this many rows, or `None` if that overflows.
    pub(crate) fn bytes(self, rows: usize) -> Option<usize> {
        match self {
            Self::Bit => Some(rows.div_ceil(8)),
            Self::Bytes(width) => rows.checked_mul(width),
            Self::Offsets(width) => rows.checked_add(1)?.checked_mul(width),
            Self::PointedInto => Some(0),
        }
    }

    /// Returns the bytes that these rows can reach.
    pub(crate) fn reach(self, rows: Range<usize>, buffer_len: usize) -> Range<usize> {
        match self {
            Self::Bit if rows.is_empty() => 0..0,
            Self::Bit => rows.start / 8..rows.end.div_ceil(8),
            Self::Bytes(width) => rows.start * width..rows.end * width,
            Self::Offsets(width) => rows.start * width..(rows.end + 1) * width,
            Self::PointedInto => 0..buffer_len,
        }
    }
}

pub(crate) fn check_nesting(data_type: &DataType, column: &str) -> Result<()> {
    if fits(data_type, MAX_NESTING) {
        return Ok(());
    }
    Err(Error::NestingTooDeep { column: column.into(), limit: MAX_NESTING })
}

fn fits(data_type: &DataType, levels: usize) -> bool {
    let children = Layout::of(data_type).map(|layout| layout.children()).unwrap_or_default();
    levels > 0 && children.into_iter().all(|child| fits(child, levels - 1))
}
