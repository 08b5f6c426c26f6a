//! Numbers of any type, and the one definition of converting them.

use arrow_schema::DataType;
use half::f16;

use super::{Bits, FaultWord, Integers};
use crate::column::DeviceColumn;
use crate::driver::Memory;
use crate::expr::nearest_f16;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(u64)]
pub(crate) enum Type {
    #[default]
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    F32,
    F64,
    /// A Boolean's bit, which kernels only read.
    Bit,
    /// Arrow has no bfloat16, so kernels only write it.
    BF16,
}

/// Each type with Arrow's name for it. Within each kind, the narrow ones come first.
pub(crate) const NUMERIC_TYPES: [(Type, DataType); 11] = [
    (Type::I8, DataType::Int8),
    (Type::I16, DataType::Int16),
    (Type::I32, DataType::Int32),
    (Type::I64, DataType::Int64),
    (Type::U8, DataType::UInt8),
    (Type::U16, DataType::UInt16),
    (Type::U32, DataType::UInt32),
    (Type::U64, DataType::UInt64),
    (Type::F16, DataType::Float16),
    (Type::F32, DataType::Float32),
    (Type::F64, DataType::Float64),
];

impl Type {
    pub(crate) fn of(data_type: &DataType) -> Option<Self> {
        NUMERIC_TYPES.iter().find(|(_, arrow)| arrow == data_type).map(|&(own, _)| own)
    }

    pub(crate) fn width(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bit => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub(crate) fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Returns the minimum and the maximum of an integer type.
    pub(crate) fn bounds(self) -> (i128, i128) {
        let count = 1_i128 << (8 * self.width());
        if self.is_signed() { (-count / 2, count / 2 - 1) } else { (0, count - 1) }
    }

    /// Returns the number of bits in a float type's mantissa.
    fn mantissa(self) -> u32 {
        match self {
            Self::BF16 => 7,
            Self::F16 => 10,
            Self::F32 => 23,
            _ => 52,
        }
    }
}

/// The exact value of a number of any type.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    pub(crate) fn from_bits(bits: u64, from: Type) -> Self {
        let unused = 64 - 8 * from.width();
        match from {
            _ if from.is_float() => Self::Float(widen(bits, from)),
            _ if from.is_signed() => Self::Integer(((bits << unused) as i64 >> unused).into()),
            _ => Self::Integer((bits << unused >> unused).into()),
        }
    }

    /// Returns the nearest value of a type as Rust's `as` finds it, in the low bytes.
    pub(crate) fn to_bits(self, to: Type) -> u64 {
        match (self, to) {
            // Going through a double would round twice.
            (Self::Integer(value), Type::F32) => (value as f32).to_bits().into(),
            (Self::Integer(value), Type::F16 | Type::F64) => narrow(value as f64, to),
            (Self::Integer(value), Type::BF16) => narrow(with_sticky_bit(value), to),
            (Self::Integer(value), _) => value as u64,
            (Self::Float(value), _) if to.is_float() => narrow(value, to),
            (Self::Float(value), _) => (value as i128).clamp(to.bounds().0, to.bounds().1) as u64,
        }
    }

    /// Returns whether the type holds this number exactly. Every float type has NaN.
    pub(crate) fn fits(self, to: Type) -> bool {
        match (self, Self::from_bits(self.to_bits(to), to)) {
            (Self::Integer(one), Self::Integer(other)) => one == other,
            (Self::Float(one), Self::Float(other)) => one == other || one.is_nan(),
            (Self::Integer(whole), Self::Float(float))
            | (Self::Float(float), Self::Integer(whole)) => {
                float.fract() == 0.0 && float as i128 == whole
            }
        }
    }
}

/// Returns a 64-bit integer as a double that rounds to a narrow float as the integer itself does.
fn with_sticky_bit(value: i128) -> f64 {
    let size = value.abs();
    let size = if size >> 53 == 0 { size } else { (size | ((size & 2047) + 2047)) & !2047 };
    (value.signum() * size) as f64
}

fn nearest_bf16(value: f64) -> u32 {
    // Rounding the first time to odd makes the second rounding the only one that counts.
    let single = value as f32;
    let toward_zero = single.to_bits() - u32::from(f64::from(single).abs() > value.abs());
    let odd = toward_zero | u32::from(f64::from(single) != value);
    (odd + 0x7fff + (odd >> 16 & 1)) >> 16
}

/// Processors differ in what they make of a NaN's payload, so here it is moved by its bits.
fn move_nan(bits: u64, from: Type, to: Type) -> u64 {
    let [from_sign, to_sign] = [from, to].map(|float| 8 * float.width() - 1);
    let payload = match bits << (64 - from.mantissa()) >> (64 - to.mantissa()) {
        0 => 1 << (to.mantissa() - 1),
        payload => payload,
    };
    let exponent = (1 << to_sign) - (1 << to.mantissa());
    (bits >> from_sign & 1) << to_sign | exponent | payload
}

pub(super) fn widen(bits: u64, from: Type) -> f64 {
    let value = match from {
        Type::F16 => f16::from_bits(bits as u16).to_f64(),
        Type::BF16 => f32::from_bits((bits as u32) << 16).into(),
        Type::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    };
    if value.is_nan() { f64::from_bits(move_nan(bits, from, Type::F64)) } else { value }
}

pub(super) fn narrow(value: f64, to: Type) -> u64 {
    match to {
        _ if value.is_nan() => move_nan(value.to_bits(), Type::F64, to),
        Type::F16 => nearest_f16(value).to_bits().into(),
        Type::BF16 => nearest_bf16(value).into(),
        Type::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Numbers {
    values: u64,
    pub(crate) of_type: Type,
    validity: Bits,
}

impl Numbers {
    /// Describes a column of numbers for a kernel. Booleans count as zero and one.
    pub(crate) fn of(column: &DeviceColumn) -> Option<Self> {
        let of_type = match column.data_type() {
            DataType::Boolean => Type::Bit,
            other => Type::of(other)?,
        };
        Some(Self::stored_as(column, of_type))
    }

    /// Describes a column whose values are stored as numbers of this type, as dates are.
    pub(crate) fn stored_as(column: &DeviceColumn, of_type: Type) -> Self {
        let values = match of_type {
            Type::Bit => Bits::values(column).0,
            _ => column.window(0).address,
        };
        Self { values, of_type, validity: Bits::validity(column) }
    }

    /// Describes unsigned 64-bit words without nulls.
    pub(crate) fn words(address: u64) -> Self {
        Self { values: address, of_type: Type::U64, validity: Bits::ALL }
    }

    pub(super) fn at(&self, memory: &Memory, row: u64) -> Option<Number> {
        let bits = match self.of_type {
            Type::Bit => Bits(self.values).at(memory, row).into(),
            other => Integers::new(self.values, other.width(), false).at(memory, row),
        };
        self.validity.at(memory, row).then(|| Number::from_bits(bits, self.of_type))
    }
}

/// If it is set, a number becomes a double, is multiplied by `scale`, and has `shift` added.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Scaling {
    pub(crate) is_set: u64,
    pub(crate) scale: f64,
    pub(crate) shift: f64,
}

impl Scaling {
    fn apply(self, number: Number) -> Number {
        let value = match number {
            _ if self.is_set == 0 => return number,
            Number::Integer(value) => value as f64,
            Number::Float(value) => value,
        };
        let value = value * self.scale + self.shift;
        // Processors differ in the NaN that arithmetic makes, so there is only one.
        Number::Float(if value.is_nan() { f64::from_bits(0x7ff8 << 48) } else { value })
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Conversion {
    pub(crate) from: Numbers,
    pub(crate) scaling: Scaling,
    pub(crate) inexact: FaultWord,
    pub(crate) null: FaultWord,
}

impl Conversion {
    pub(super) fn at(&self, memory: &Memory, row: u64, to: Type, if_null: u64) -> u64 {
        self.convert(memory, self.from.at(memory, row), row, to, if_null)
    }

    /// Returns the bits for a number or a null, whose faults are reported for this row.
    pub(super) fn convert(
        &self,
        memory: &Memory,
        number: Option<Number>,
        row: u64,
        to: Type,
        if_null: u64,
    ) -> u64 {
        let Some(number) = number.map(|number| self.scaling.apply(number)) else {
            self.null.report(memory, row);
            return if_null;
        };
        if self.inexact.word != 0 && !number.fits(to) {
            self.inexact.report(memory, row);
        }
        number.to_bits(to)
    }
}
