//! The one table of Arrow layouts: which buffers and children each type has.

use arrow_schema::{DataType, Field, Fields, IntervalUnit, UnionFields, UnionMode};

use crate::error::{Error, Result};

/// The most levels that a column's type may have. `Int64` has one and `List<Int64>` two; a
/// dictionary's values are a level too. It bounds the stack that any call needs.
pub const MAX_NESTING: usize = 64;

/// The buffers after the validity bitmap, and the children.
pub(crate) enum Layout<'a> {
    /// Nothing at all.
    Null,
    /// One bit a row.
    Bits,
    /// This many bytes a row.
    Fixed(usize),
    /// Offsets, and the bytes between them.
    Bytes,
    /// 16-byte views, and any number of payload buffers.
    Views,
    /// Offsets into one child.
    List(&'a Field),
    /// Offsets and sizes into one child, in any order.
    ListView(&'a Field),
    /// This many rows of one child a row.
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
    /// `None` for a type that Arrow forbids, such as one of negative size.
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
            Binary | Utf8 | LargeBinary | LargeUtf8 => Self::Bytes,
            BinaryView | Utf8View => Self::Views,
            List(item) | LargeList(item) | Map(item, _) => Self::List(item),
            ListView(item) | LargeListView(item) => Self::ListView(item),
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
            Self::Null | Self::Bits | Self::Fixed(_) | Self::Bytes | Self::Views => vec![],
            Self::List(item) | Self::ListView(item) | Self::FixedList(item, _) => {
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
