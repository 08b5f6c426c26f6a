//! The bounds that a footer's statistics give, as far as they can be trusted.

use arrow_schema::DataType;
use parquet::basic::{ColumnOrder, SortOrder};
use parquet::file::statistics::Statistics;

use super::column::ParquetColumn;
use super::footer::Footer;
use super::value_format::format_of;
use crate::compute::pages::ValueConversion;
use crate::expr::{ColumnBounds, Scalar, ValueType};

/// Returns the bounds of a column that is not nested, in one row group.
pub(super) fn bounds_of(
    footer: &Footer,
    column: &ParquetColumn,
    group: usize,
) -> Option<ColumnBounds> {
    let statistics = footer.chunk(group, column.leaves[0].position).statistics()?;
    let nulls = statistics.null_count_opt();
    let range = range_of(footer, column, statistics);
    Some(ColumnBounds {
        may_be_null: nulls != Some(0) || column.field.data_type().is_null(),
        may_be_valid: nulls != Some(footer.rows_in(group) as u64)
            || statistics.min_bytes_opt().is_some(),
        range,
    })
}

fn range_of(
    footer: &Footer,
    column: &ParquetColumn,
    statistics: &Statistics,
) -> Option<(Scalar, Scalar)> {
    let leaf = &column.leaves[0];
    // Old writers compared all values as signed ones.
    let is_ordered = match footer.metadata.file_metadata().column_order(leaf.position) {
        ColumnOrder::UNKNOWN => false,
        ColumnOrder::TYPE_DEFINED_ORDER(_) | ColumnOrder::IEEE_754_TOTAL_ORDER
            if !statistics.is_min_max_deprecated() =>
        {
            true
        }
        _ => {
            leaf.descriptor.sort_order() == SortOrder::SIGNED
                || matches!(statistics, Statistics::Float(_) | Statistics::Double(_))
        }
    };
    let (low, high) =
        statistics.min_bytes_opt().zip(statistics.max_bytes_opt()).filter(|_| is_ordered)?;
    let of_type = ValueType::of(column.field.data_type());
    // Values that are converted as they are read, as INT96 times are, have no such format. Several writers have
    // ordered the bytes of long decimals wrongly.
    match format_of(column)?.1.conversion {
        ValueConversion::TEXT | ValueConversion::BYTES | ValueConversion::CATEGORY
            if of_type.is_text() =>
        {
            if statistics.max_is_exact() {
                return Some((low.into(), high.into()));
            }
            // A maximum that was only cut off is below its row. No text has this byte, so it makes a true bound.
            (of_type == ValueType::Text).then(|| (low.into(), [high, &[0xff]].concat().into()))
        }
        ValueConversion::BIT => Some(((low[0] != 0).into(), (high[0] != 0).into())),
        ValueConversion::INTEGER if *column.field.data_type() != DataType::Float16 => {
            match [low, high].map(|bytes| of_type.scalar_of_bytes(bytes)) {
                [Scalar::Float(low), Scalar::Float(high)] if low.is_nan() || high.is_nan() => None,
                // Writers leave NaN out, and it is above every other float.
                [low @ Scalar::Float(_), _] if statistics.nan_count_opt() != Some(0) => {
                    Some((low, f64::NAN.into()))
                }
                [low, high] => Some((low, high)),
            }
        }
        _ => None,
    }
}
