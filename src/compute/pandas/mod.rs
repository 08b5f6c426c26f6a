//! Columns as pandas stores them. It has no bitmaps: a null is NaN, NaT, a code of -1, or a byte in
//! a mask, and a Boolean is a byte.

mod inbound;
mod outbound;

use arrow_schema::DataType;

pub use self::inbound::SentColumn;
pub use self::outbound::PandasForm;
use super::kernels::MissingValues;

const NOT_A_TIME: u64 = i64::MIN as u64;

/// Returns the value that pandas writes for a null of this type, and all that it takes for one.
fn null_values(data_type: &DataType) -> Option<(u64, MissingValues)> {
    match data_type {
        DataType::Float32 => Some((0x7FC0_0000, MissingValues::NAN_32)),
        DataType::Float64 => Some((0x7FF8 << 48, MissingValues::NAN_64)),
        DataType::Timestamp(..) | DataType::Duration(_) => {
            Some((NOT_A_TIME, MissingValues::between(NOT_A_TIME, NOT_A_TIME)))
        }
        _ => None,
    }
}
