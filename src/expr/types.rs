//! The types of expressions, which are Arrow's without their layouts.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow_schema::{DataType, Field, TimeUnit};
use half::f16;

use super::Scalar;
use super::op::{float_bits, float_of};
use crate::column::{extension_of, reads_as_storage};

/// The most digits of a decimal.
pub(super) const MAX_DIGITS: u8 = 38;
pub(super) const NANOSECONDS_PER_DAY: i128 = 86_400_000_000_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ValueType {
    Null,
    Boolean,
    Integer(IntegerType),
    /// It has this many bytes.
    Float(u8),
    Decimal {
        precision: u8,
        scale: u8,
    },
    Date,
    Timestamp(TimeUnit, Option<Arc<str>>),
    Duration(TimeUnit),
    Time(TimeUnit),
    Text,
    Bytes,
    /// Expressions can only ask whether it is null.
    Other(DataType),
}

/// One of 128 bits holds both Int64 and UInt64. Arrow has no such type, so a column of it has 38 decimal digits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct IntegerType {
    pub(super) bits: u8,
    pub(super) is_signed: bool,
}

impl IntegerType {
    pub(super) const fn signed(bits: u8) -> Self {
        Self { bits, is_signed: true }
    }

    pub(super) const fn unsigned(bits: u8) -> Self {
        Self { bits, is_signed: false }
    }

    pub(super) fn range(self) -> RangeInclusive<i128> {
        match self {
            Self { bits: 128, .. } => 1 - power_of_ten(MAX_DIGITS)..=power_of_ten(MAX_DIGITS) - 1,
            Self { bits, is_signed: true } => -(1 << (bits - 1))..=(1 << (bits - 1)) - 1,
            Self { bits, is_signed: false } => 0..=(1 << bits) - 1,
        }
    }

    pub(super) fn holds(self, values: &RangeInclusive<i128>) -> bool {
        self.range().contains(values.start()) && self.range().contains(values.end())
    }

    /// Returns the narrowest type that holds these values and all its own.
    pub(super) fn widened_for(self, values: &RangeInclusive<i128>) -> Self {
        let is_signed = self.is_signed || *values.start() < 0;
        let holds_both = |wider: &Self| wider.holds(values) && wider.holds(&self.range());
        [8, 16, 32, 64]
            .map(|bits| Self { bits, is_signed })
            .into_iter()
            .find(holds_both)
            .unwrap_or(Self::signed(128))
    }

    /// Returns the type of literals that meet no other type.
    pub(super) fn of_literals(values: &RangeInclusive<i128>) -> Self {
        let choices = [Self::signed(32), Self::signed(64), Self::unsigned(64)];
        choices.into_iter().find(|choice| choice.holds(values)).unwrap_or(Self::signed(128))
    }
}

pub(super) fn power_of_ten(exponent: u8) -> i128 {
    10_i128.pow(exponent.into())
}

pub(crate) fn nanoseconds_in(unit: TimeUnit) -> i128 {
    match unit {
        TimeUnit::Second => 1_000_000_000,
        TimeUnit::Millisecond => 1_000_000,
        TimeUnit::Microsecond => 1_000,
        TimeUnit::Nanosecond => 1,
    }
}

/// Returns whether a timestamp's ticks tell its day and its time of day.
pub(super) fn has_no_offset(zone: &Option<Arc<str>>) -> bool {
    zone.as_deref().is_none_or(|zone| matches!(zone, "UTC" | "Etc/UTC" | "+00:00"))
}

impl ValueType {
    pub(super) const INT64: Self = Self::Integer(IntegerType::signed(64));
    pub(super) const FLOAT64: Self = Self::Float(8);

    pub(crate) fn of(data_type: &DataType) -> Self {
        use DataType::*;
        let bytes = data_type.primitive_width().unwrap_or(0) as u8;
        match *data_type {
            Null => Self::Null,
            Boolean => Self::Boolean,
            Int8 | Int16 | Int32 | Int64 => Self::Integer(IntegerType::signed(8 * bytes)),
            UInt8 | UInt16 | UInt32 | UInt64 => Self::Integer(IntegerType::unsigned(8 * bytes)),
            Float16 | Float32 | Float64 => Self::Float(bytes),
            Decimal32(precision @ ..=38, scale @ 0..=38)
            | Decimal64(precision @ ..=38, scale @ 0..=38)
            | Decimal128(precision @ ..=38, scale @ 0..=38) => {
                Self::Decimal { precision, scale: scale as u8 }
            }
            Date32 => Self::Date,
            Date64 => Self::Timestamp(TimeUnit::Millisecond, None),
            Timestamp(unit, ref zone) => Self::Timestamp(unit, zone.clone()),
            Duration(unit) => Self::Duration(unit),
            Time32(unit) | Time64(unit) => Self::Time(unit),
            Utf8 | LargeUtf8 | Utf8View => Self::Text,
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Self::Bytes,
            Dictionary(_, ref values) => match Self::of(values) {
                plain
                    if !matches!(
                        (&plain, &**values),
                        (Self::Other(_), _) | (_, Dictionary(..))
                    ) =>
                {
                    plain
                }
                _ => Self::Other(data_type.clone()),
            },
            _ => Self::Other(data_type.clone()),
        }
    }

    pub(crate) fn of_field(field: &Field) -> Self {
        match extension_of(field, []) {
            Some(name) if !reads_as_storage(name) => Self::Other(field.data_type().clone()),
            _ => Self::of(field.data_type()),
        }
    }

    pub(super) fn of_scalar(scalar: &Scalar) -> Self {
        match *scalar {
            Scalar::Null => Self::Null,
            Scalar::Boolean(_) => Self::Boolean,
            Scalar::Integer(value) => Self::Integer(IntegerType::of_literals(&(value..=value))),
            Scalar::Float(_) => Self::FLOAT64,
            Scalar::Decimal(_, scale) => Self::Decimal { precision: MAX_DIGITS, scale },
            Scalar::Text(_) => Self::Text,
            Scalar::Bytes(_) => Self::Bytes,
            Scalar::Date(_) => Self::Date,
            Scalar::Timestamp(_, unit, ref zone) => Self::Timestamp(unit, zone.clone()),
            Scalar::Duration(_, unit) => Self::Duration(unit),
            Scalar::Time(_, unit) => Self::Time(unit),
        }
    }

    /// Returns the type of a column of its values.
    pub(crate) fn data_type(&self) -> DataType {
        use DataType::*;
        match *self {
            Self::Null => Null,
            Self::Boolean => Boolean,
            Self::Integer(IntegerType { bits, is_signed }) => match (bits, is_signed) {
                (8, true) => Int8,
                (16, true) => Int16,
                (32, true) => Int32,
                (64, true) => Int64,
                (8, false) => UInt8,
                (16, false) => UInt16,
                (32, false) => UInt32,
                (64, false) => UInt64,
                _ => Decimal128(MAX_DIGITS, 0),
            },
            Self::Float(2) => Float16,
            Self::Float(4) => Float32,
            Self::Float(_) => Float64,
            Self::Decimal { precision, scale } => Decimal128(precision, scale as i8),
            Self::Date => Date32,
            Self::Timestamp(unit, ref zone) => Timestamp(unit, zone.clone()),
            Self::Duration(unit) => Duration(unit),
            Self::Time(unit @ (TimeUnit::Second | TimeUnit::Millisecond)) => Time32(unit),
            Self::Time(unit) => Time64(unit),
            Self::Text => LargeUtf8,
            Self::Bytes => LargeBinary,
            Self::Other(ref data_type) => data_type.clone(),
        }
    }

    pub(crate) fn is_text(&self) -> bool {
        matches!(self, Self::Text | Self::Bytes)
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self, Self::Float(_))
    }

    /// Returns whether arithmetic takes it as a number.
    pub(super) fn is_numeric(&self) -> bool {
        matches!(self, Self::Boolean | Self::Integer(_) | Self::Float(_) | Self::Decimal { .. })
    }

    /// Returns whether the interpreter needs 128 bits for its values.
    pub(super) fn is_wide(&self) -> bool {
        match self {
            Self::Integer(integer) => !IntegerType::signed(64).holds(&integer.range()),
            other => other.is_text() || matches!(other, Self::Decimal { .. }),
        }
    }

    /// Returns the digits after the point of an integer or a decimal.
    pub(super) fn scale(&self) -> Option<u8> {
        match *self {
            Self::Integer(_) => Some(0),
            Self::Decimal { scale, .. } => Some(scale),
            _ => None,
        }
    }

    /// Returns the nanoseconds that one step of a date or a time stands for.
    pub(super) fn tick(&self) -> Option<i128> {
        match *self {
            Self::Date => Some(NANOSECONDS_PER_DAY),
            Self::Timestamp(unit, _) | Self::Duration(unit) | Self::Time(unit) => {
                Some(nanoseconds_in(unit))
            }
            _ => None,
        }
    }

    /// Returns whether two dates or times can be compared. A local time is no instant, and neither is a date.
    pub(super) fn has_clock_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Timestamp(_, one), Self::Timestamp(_, other)) => {
                one.is_some() == other.is_some()
            }
            (Self::Timestamp(_, zone), Self::Date) | (Self::Date, Self::Timestamp(_, zone)) => {
                has_no_offset(zone)
            }
            (Self::Date, Self::Date)
            | (Self::Duration(_), Self::Duration(_))
            | (Self::Time(_), Self::Time(_)) => true,
            _ => false,
        }
    }

    /// Returns the value that the interpreter holds as these bits.
    pub(crate) fn scalar(&self, bits: i128) -> Scalar {
        match *self {
            Self::Boolean => Scalar::Boolean(bits != 0),
            Self::Integer(_) => Scalar::Integer(bits),
            Self::Float(_) => Scalar::Float(float_of(bits)),
            Self::Decimal { scale, .. } => Scalar::Decimal(bits, scale),
            Self::Date => Scalar::Date(bits as i32),
            Self::Timestamp(unit, ref zone) => Scalar::Timestamp(bits as i64, unit, zone.clone()),
            Self::Duration(unit) => Scalar::Duration(bits as i64, unit),
            Self::Time(unit) => Scalar::Time(bits as i64, unit),
            Self::Null | Self::Text | Self::Bytes | Self::Other(_) => Scalar::Null,
        }
    }

    /// Returns the number or the time that is stored as 1 to 16 little-endian bytes.
    pub(crate) fn scalar_of_bytes(&self, bytes: &[u8]) -> Scalar {
        let is_signed = !matches!(self, Self::Integer(IntegerType { is_signed: false, .. }));
        let is_negative = is_signed && bytes[bytes.len() - 1] >= 0x80;
        let mut extended = [if is_negative { 0xff } else { 0 }; 16];
        extended[..bytes.len()].copy_from_slice(bytes);
        let bits = i128::from_le_bytes(extended);
        match self {
            Self::Float(2) => Scalar::Float(f16::from_bits(bits as u16).into()),
            Self::Float(4) => Scalar::Float(f32::from_bits(bits as u32).into()),
            _ => self.scalar(bits),
        }
    }

    /// Returns whether its values can equal one of another type.
    pub(super) fn is_comparable_with(&self, other: &Self) -> bool {
        *other == Self::Null
            || self.is_numeric() && other.is_numeric()
            || self.is_text() && other.is_text()
            || self.has_clock_of(other)
    }

    /// Returns the interpreter's bits for its value that equals a number or a time, if there is one.
    pub(super) fn bits_of(&self, scalar: &Scalar) -> Option<i128> {
        let exactly =
            |value: i128, divisor: i128| (value % divisor == 0).then_some(value / divisor);
        let (digits, scale) = match *scalar {
            _ if !self.is_comparable_with(&Self::of_scalar(scalar)) => return None,
            Scalar::Boolean(value) => (value.into(), 0),
            Scalar::Integer(value) => (value, 0),
            Scalar::Decimal(..) | Scalar::Float(_) if self.is_float() => {
                return scalar.as_f64().map(float_bits);
            }
            Scalar::Decimal(digits, scale @ ..=MAX_DIGITS) => (digits, scale),
            Scalar::Float(value) => {
                let factor = power_of_ten(self.scale().unwrap_or(0)) as f64;
                let digits = (value * factor).round_ties_even();
                return (digits / factor == value && digits.abs() < 1e38).then_some(digits as i128);
            }
            Scalar::Date(days) => {
                return exactly(i128::from(days) * NANOSECONDS_PER_DAY, self.tick()?);
            }
            Scalar::Timestamp(ticks, unit, _)
            | Scalar::Duration(ticks, unit)
            | Scalar::Time(ticks, unit) => {
                return exactly(i128::from(ticks) * nanoseconds_in(unit), self.tick()?);
            }
            _ => return None,
        };
        match self.scale().unwrap_or(0) {
            _ if self.is_float() => {
                (digits as f64 as i128 == digits).then(|| float_bits(digits as f64))
            }
            own if own >= scale => digits.checked_mul(power_of_ten(own - scale)),
            own => exactly(digits, power_of_ten(scale - own)),
        }
    }
}
