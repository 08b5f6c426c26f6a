//! The types of a tensor's values.

use arrow_schema::DataType;

use crate::compute::kernels::Type;

/// The type of a tensor's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TensorType {
    /// A byte that is zero or one.
    Bool,
    /// A signed integer of 8 bits.
    Int8,
    /// A signed integer of 16 bits.
    Int16,
    /// A signed integer of 32 bits.
    Int32,
    /// A signed integer of 64 bits.
    Int64,
    /// An unsigned integer of 8 bits.
    UInt8,
    /// An unsigned integer of 16 bits.
    UInt16,
    /// An unsigned integer of 32 bits.
    UInt32,
    /// An unsigned integer of 64 bits.
    UInt64,
    /// IEEE's float of 16 bits.
    Float16,
    /// A float of 16 bits with the range of Float32, and 8 significant bits.
    BFloat16,
    /// IEEE's float of 32 bits.
    Float32,
    /// IEEE's float of 64 bits.
    Float64,
}

/// Each type with the kernels' type for reading or writing it, and the Arrow type that stores it.
/// They are in the order of the enum.
static TYPES: [(TensorType, Type, DataType); 13] = [
    (TensorType::Bool, Type::U8, DataType::UInt8),
    (TensorType::Int8, Type::I8, DataType::Int8),
    (TensorType::Int16, Type::I16, DataType::Int16),
    (TensorType::Int32, Type::I32, DataType::Int32),
    (TensorType::Int64, Type::I64, DataType::Int64),
    (TensorType::UInt8, Type::U8, DataType::UInt8),
    (TensorType::UInt16, Type::U16, DataType::UInt16),
    (TensorType::UInt32, Type::U32, DataType::UInt32),
    (TensorType::UInt64, Type::U64, DataType::UInt64),
    (TensorType::Float16, Type::F16, DataType::Float16),
    (TensorType::BFloat16, Type::BF16, DataType::UInt16),
    (TensorType::Float32, Type::F32, DataType::Float32),
    (TensorType::Float64, Type::F64, DataType::Float64),
];

impl TensorType {
    /// Returns the type for one of Arrow's integers, floats or Booleans.
    pub fn of(data_type: &DataType) -> Option<Self> {
        match data_type {
            DataType::Boolean => Some(Self::Bool),
            other => Type::of(other).map(Self::of_numbers),
        }
    }

    /// The bytes in one value.
    pub fn width(self) -> usize {
        self.numbers().width()
    }

    pub(in crate::compute) fn of_numbers(numbers: Type) -> Self {
        let found = TYPES[1..].iter().find(|(_, own, _)| *own == numbers);
        found.map_or(Self::Bool, |&(tensor_type, ..)| tensor_type)
    }

    pub(super) fn numbers(self) -> Type {
        TYPES[self as usize].1
    }

    pub(super) fn storage(self) -> &'static DataType {
        &TYPES[self as usize].2
    }

    pub(super) fn is_float(self) -> bool {
        self.numbers().is_float()
    }
}
