//! The one table of Arrow layouts: which buffers and children each type has.

use arrow_schema::{DataType, IntervalUnit, UnionFields, UnionMode};

use crate::error::{Error, Result};

/// The most levels that a column's type may have. `Int64` has one and `List<Int64>` two; a
/// dictionary's values are a level too. It bounds the stack that any call needs.
pub const MAX_NESTING: usize = 64;

/// The width of offsets.
#[derive(Clone, Copy)]
pub(crate) enum Width {
    Narrow,
    Wide,
}

/// The buffers after the validity bitmap, and the children.
pub(crate) enum Layout<'a> {
    /// Nothing at all.
    Null,
    /// One bit a row.
    Bits,
    /// This many bytes a row.
    Fixed(usize),
    /// Offsets, and the bytes between them.
    Bytes(Width),
    /// 16-byte views, and any number of payload buffers.
    Views,
    /// Offsets into one child.
    List(Width),
    /// Offsets and sizes into one child, in any order.
    ListView(Width),
    /// This many rows of one child a row.
    FixedList(usize),
    /// Children with a row for each row.
    Struct,
    /// Type ids, and children with a row for each row.
    SparseUnion,
    /// Type ids, and offsets into the child that each names.
    DenseUnion(&'a UnionFields),
    /// Keys of this many bytes, into one child.
    Dictionary(usize),
    /// Two children: run ends of this many bytes, and values.
    RunEnds(usize),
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
            Binary | Utf8 => Self::Bytes(Width::Narrow),
            LargeBinary | LargeUtf8 => Self::Bytes(Width::Wide),
            BinaryView | Utf8View => Self::Views,
            List(_) | Map(..) => Self::List(Width::Narrow),
            LargeList(_) => Self::List(Width::Wide),
            ListView(_) => Self::ListView(Width::Narrow),
            LargeListView(_) => Self::ListView(Width::Wide),
            FixedSizeList(_, size) => Self::FixedList(usize::try_from(*size).ok()?),
            Struct(_) => Self::Struct,
            Union(_, UnionMode::Sparse) => Self::SparseUnion,
            Union(fields, UnionMode::Dense) => Self::DenseUnion(fields),
            Dictionary(keys, _) => Self::Dictionary(keys.primitive_width()?),
            RunEndEncoded(ends, _) => Self::RunEnds(ends.data_type().primitive_width()?),
        })
    }
}

pub(crate) fn check_nesting(data_type: &DataType, column: &str) -> Result<()> {
    if fits(data_type, MAX_NESTING) {
        return Ok(());
    }
    Err(Error::NestingTooDeep { column: column.into(), limit: MAX_NESTING })
}

fn fits(data_type: &DataType, levels: usize) -> bool {
    use DataType::*;
    let Some(below) = levels.checked_sub(1) else { return false };
    match data_type {
        List(child) | LargeList(child) | ListView(child) | LargeListView(child) => {
            fits(child.data_type(), below)
        }
        FixedSizeList(child, _) | Map(child, _) | RunEndEncoded(_, child) => {
            fits(child.data_type(), below)
        }
        Struct(fields) => fields.iter().all(|field| fits(field.data_type(), below)),
        Union(fields, _) => fields.iter().all(|(_, field)| fits(field.data_type(), below)),
        Dictionary(_, values) => fits(values, below),
        _ => true,
    }
}
