//! The words for types, and for values of fixed width.

use arrow_array::make_array;
use arrow_buffer::Buffer;
use arrow_cast::display::{ArrayFormatter, FormatOptions};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Field, TimeUnit};

use crate::column::{INT128, UINT128, enum_entry};

const UUID: &str = "arrow.uuid";
const BOOL8: &str = "arrow.bool8";

const OPTIONS: FormatOptions<'static> = FormatOptions::new()
    .with_display_error(false)
    .with_datetime_format(Some("%Y-%m-%d"))
    .with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.f"))
    .with_timestamp_tz_format(Some("%Y-%m-%d %H:%M:%S%.f %:z"));

/// Returns NumPy's name for a number or a Boolean, and otherwise the extension's or arrow-rs's name.
pub(super) fn type_name(field: &Field, extension: Option<&str>) -> String {
    match (field.data_type(), extension) {
        (_, Some(INT128)) => "int128".into(),
        (_, Some(UINT128)) => "uint128".into(),
        (_, Some(extension)) => extension.into(),
        _ if enum_entry(field).is_some() => "Enum".into(),
        (DataType::Boolean, _) => "bool".into(),
        (number, _) if number.is_integer() || number.is_floating() => {
            number.to_string().to_lowercase()
        }
        (other, _) => other.to_string(),
    }
}

/// Returns whether values of fixed width are only bytes, which [`format`] does not take.
pub(super) fn is_plain_bytes(data_type: &DataType, extension: Option<&str>) -> bool {
    match (data_type, extension) {
        (DataType::FixedSizeBinary(16), Some(INT128 | UINT128 | UUID)) => false,
        _ => matches!(data_type, DataType::FixedSizeBinary(_)),
    }
}

/// Formats the bytes of one value.
pub(super) fn format(data_type: &DataType, extension: Option<&str>, bytes: &[u8]) -> String {
    let sign = if bytes.last().is_some_and(|byte| byte.cast_signed() < 0) { -1 } else { 0 };
    let integer = bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i128::from(byte));
    let formatted = match (data_type, extension) {
        (DataType::FixedSizeBinary(_), Some(INT128)) => Ok(integer.to_string()),
        (DataType::FixedSizeBinary(_), Some(UINT128)) => Ok(integer.cast_unsigned().to_string()),
        (DataType::FixedSizeBinary(_), _) => {
            let hex = format!("{:032x}", integer.swap_bytes());
            Ok([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
        }
        (DataType::Int8, Some(BOOL8)) => Ok((integer != 0).to_string()),
        (DataType::Duration(unit), _) => Ok(duration(integer, *unit)),
        (DataType::Timestamp(unit, Some(_)), _) => by_arrow(data_type, bytes).or_else(|_| {
            by_arrow(&DataType::Timestamp(*unit, None), bytes).map(|time| time + " UTC")
        }),
        _ => by_arrow(data_type, bytes),
    };
    // A date or a time can lie beyond the calendar or the clock.
    formatted.unwrap_or_else(|_| format!("<out of range: {integer}>"))
}

fn by_arrow(data_type: &DataType, bytes: &[u8]) -> Result<String, ArrowError> {
    let data = ArrayData::builder(data_type.clone()).len(1).add_buffer(Buffer::from(bytes));
    let array = make_array(data.align_buffers(true).build()?);
    ArrayFormatter::try_new(&array, &OPTIONS)?.value(0).try_to_string()
}

/// Writes a duration as in `1d 2h 3.5s`. arrow-rs gives either only seconds or a whole sentence.
fn duration(ticks: i128, unit: TimeUnit) -> String {
    let per_second = match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    };
    let (mut rest, mut parts) = (ticks.abs(), Vec::new());
    for (seconds, letter) in [(86_400, 'd'), (3_600, 'h'), (60, 'm')] {
        if rest >= seconds * per_second {
            parts.push(format!("{}{letter}", rest / (seconds * per_second)));
            rest %= seconds * per_second;
        }
    }
    if rest > 0 || parts.is_empty() {
        parts.push(format!("{}s", rest as f64 / per_second as f64));
    }
    format!("{}{}", if ticks < 0 { "-" } else { "" }, parts.join(" "))
}
