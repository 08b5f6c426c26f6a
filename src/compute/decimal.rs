//! Writing numbers as the values of decimal types.

use arrow_buffer::{Buffer, i256};
use arrow_schema::DataType;

/// Returns the bytes of a number in a decimal type, if that type can hold its every digit. `number`
/// is as `{:e}` writes it, so a float has the fewest digits that name it: 0.1 is a tenth, and not
/// the nearest binary fraction.
pub(super) fn decimal_bytes(number: &str, data_type: &DataType) -> Option<Buffer> {
    let (DataType::Decimal32(precision, scale)
    | DataType::Decimal64(precision, scale)
    | DataType::Decimal128(precision, scale)
    | DataType::Decimal256(precision, scale)) = *data_type
    else {
        return None;
    };
    // NaN and the infinities have no exponent.
    let (mantissa, exponent) = number.split_once('e')?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut digits = format!("{whole}{fraction}");
    if whole.trim_start_matches('-') != "0" {
        let zeros = exponent.parse::<isize>().ok()? + isize::from(scale) - fraction.len() as isize;
        digits += &"0".repeat(usize::try_from(zeros).ok()?);
    }
    if digits.trim_start_matches('-').len() > precision.into() {
        return None;
    }

    // A type can be spelled with a precision that its width does not hold.
    let unscaled = i256::from_string(&digits)?;
    let width = data_type.primitive_width()?;
    let unused = (256 - 8 * width) as u8;
    ((unscaled << unused) >> unused == unscaled)
        .then(|| Buffer::from(&unscaled.to_le_bytes()[..width]))
}
