//! Which columns the device can decode, as far as the footer tells, and how their values are stored.

use arrow_schema::DataType;
use parquet::basic::{Encoding, Type};

use super::column::{Leaf, ParquetColumn};
use super::convert::LeafConversion;
use super::footer::{Footer, is_all_dictionary_encoded};
use super::leaves::leaves;
use super::spark::Calendar;
use crate::compute::pages::{
    ColumnForm, PageEncoding, ValueConversion, ValueFormat, can_decode, suits,
};
use crate::expr::nanoseconds_in;

pub(super) fn encoding_of(encoding: Encoding) -> Option<PageEncoding> {
    Some(match encoding {
        Encoding::PLAIN => PageEncoding::PLAIN,
        Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY => PageEncoding::KEYS,
        Encoding::RLE => PageEncoding::BIT_RUNS,
        Encoding::BYTE_STREAM_SPLIT => PageEncoding::SPLIT,
        Encoding::DELTA_BINARY_PACKED => PageEncoding::DELTAS,
        Encoding::DELTA_LENGTH_BYTE_ARRAY => PageEncoding::LENGTHS,
        Encoding::DELTA_BYTE_ARRAY => PageEncoding::PREFIXES,
        _ => return None,
    })
}

/// Returns whether the device can decode a column in all of a file's row groups.
pub(super) fn suits_device(footer: &Footer, column: &ParquetColumn) -> bool {
    let Some((_, format)) = format_of(column) else { return column.field.data_type().is_null() };
    // The footer lists the encodings of levels and of the dictionary too.
    #[expect(deprecated, reason = "writers list it for levels that they do not write")]
    let is_known = |encoding| {
        matches!(encoding, Encoding::RLE | Encoding::BIT_PACKED | Encoding::PLAIN)
            || encoding_of(encoding).is_some_and(|encoding| can_decode(encoding, format))
    };
    footer.nonempty_groups().map(|group| footer.chunk(group, column.leaves[0].position)).all(
        |chunk| {
            let is_category = format.conversion == ValueConversion::CATEGORY;
            chunk.encodings().all(is_known)
                && !(is_category && is_all_dictionary_encoded(chunk) == Some(false))
        },
    )
}

/// Returns `None` for a column whose pages the device has no use for.
pub(super) fn format_of(column: &ParquetColumn) -> Option<(ColumnForm, ValueFormat)> {
    let form = ColumnForm::of(column.field.data_type())?;
    let ([leaf], [values]) = (&column.leaves[..], &leaves(&column.field)[..]) else { return None };
    let (conversion, width) = match (leaf.conversion, form) {
        (Some(LeafConversion::Int96(..)), _) => (ValueConversion::INT96_TIME, 12),
        (Some(_), _) => return None,
        (None, ColumnForm::Categories { width }) => (ValueConversion::CATEGORY, width),
        (None, _) => conversion_of(leaf, values.data_type())?,
    };
    let (time_step, is_gregorian) = match leaf.conversion {
        Some(LeafConversion::Int96(unit, calendar)) => {
            (nanoseconds_in(unit) as u32, calendar == Calendar::Gregorian)
        }
        _ => (0, false),
    };
    let format = ValueFormat {
        item_level: leaf.descriptor.repeated_ancestor_def_level() as u32,
        max_level: leaf.descriptor.max_def_level() as u32,
        width: width as u32,
        conversion,
        time_step,
        is_gregorian: is_gregorian.into(),
    };
    (leaf.descriptor.max_rep_level() <= 1 && suits(format, form)).then_some((form, format))
}

/// Returns how a leaf's values become this type's, and their stored width. The `parquet` crate changes the values
/// of the pairs that are missing here in other ways.
fn conversion_of(leaf: &Leaf, data_type: &DataType) -> Option<(ValueConversion, usize)> {
    use DataType::*;
    let len = usize::try_from(leaf.descriptor.type_length()).unwrap_or(0);
    Some(match (leaf.descriptor.physical_type(), data_type) {
        (Type::BOOLEAN, Boolean) => (ValueConversion::BIT, 0),
        (Type::BYTE_ARRAY, Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView) => {
            (ValueConversion::TEXT, 0)
        }
        (Type::INT32, Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32 | Date32 | Time32(_))
        | (Type::INT32, Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..))
        | (Type::FLOAT, Float32) => (ValueConversion::INTEGER, 4),
        (Type::INT64, Int64 | UInt64 | Date64 | Time64(_) | Timestamp(..) | Duration(_))
        | (Type::INT64, Decimal64(..) | Decimal128(..) | Decimal256(..))
        | (Type::DOUBLE, Float64) => (ValueConversion::INTEGER, 8),
        (Type::FIXED_LEN_BYTE_ARRAY, Float16) if len == 2 => (ValueConversion::INTEGER, len),
        (Type::FIXED_LEN_BYTE_ARRAY, FixedSizeBinary(width)) if *width as usize == len => {
            (ValueConversion::BYTES, len)
        }
        (Type::FIXED_LEN_BYTE_ARRAY, decimal)
            if decimal.is_decimal() && Some(len) <= decimal.primitive_width() =>
        {
            (ValueConversion::BIG_ENDIAN_INTEGER, len)
        }
        _ => return None,
    })
}
