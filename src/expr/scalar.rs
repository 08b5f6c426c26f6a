//! Single values: literals, and the answers of reductions.

use std::fmt;
use std::sync::Arc;

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, DecimalType};
use arrow_schema::{DataType, TimeUnit};

use super::ValueType;
use super::op::nearest_quotient;
use crate::error::{Error, Result};

/// One value on the host: a literal of an [`Expr`](crate::Expr), or the answer of a
/// [`Reduction`](crate::Reduction).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// No value.
    Null,
    /// True or false.
    Boolean(bool),
    /// An integer of any width.
    Integer(i128),
    /// A float of any width.
    Float(f64),
    /// Up to 38 digits, and how many of them follow the point. So `Decimal(125, 2)` is 1.25.
    Decimal(i128, u8),
    /// Text.
    Text(String),
    /// Bytes.
    Bytes(Vec<u8>),
    /// Days since 1970-01-01.
    Date(i32),
    /// Ticks since 1970-01-01. With a time zone it is an instant, and the ticks count from midnight in UTC.
    Timestamp(i64, TimeUnit, Option<Arc<str>>),
    /// A length of time.
    Duration(i64, TimeUnit),
    /// Ticks since midnight.
    Time(i64, TimeUnit),
}

impl Scalar {
    /// Copies the rows of an array of any type that expressions take.
    ///
    /// # Errors
    /// [`Error::WrongType`] for another type, such as a list.
    pub fn from_array(array: &dyn Array) -> Result<Vec<Self>> {
        let data_type = array.data_type();
        let of_type = ValueType::of(data_type);
        if let ValueType::Other(_) = of_type {
            return Err(Error::wrong_type("", data_type, "a type that expressions take"));
        }
        let nulls = array.logical_nulls();
        let is_null = |row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        let each = |value: &dyn Fn(usize) -> Self| {
            Ok((0..array.len())
                .map(|row| if is_null(row) { Self::Null } else { value(row) })
                .collect())
        };
        match data_type {
            DataType::Dictionary(..) if !array.as_any_dictionary().values().is_empty() => {
                let dictionary = array.as_any_dictionary();
                let (keys, values) =
                    (dictionary.normalized_keys(), Self::from_array(dictionary.values())?);
                each(&|row| values[keys[row]].clone())
            }
            DataType::Null | DataType::Dictionary(..) => each(&|_| Self::Null),
            DataType::Boolean => each(&|row| array.as_boolean().value(row).into()),
            DataType::Utf8 => each(&|row| array.as_string::<i32>().value(row).into()),
            DataType::LargeUtf8 => each(&|row| array.as_string::<i64>().value(row).into()),
            DataType::Utf8View => each(&|row| array.as_string_view().value(row).into()),
            DataType::Binary => each(&|row| array.as_binary::<i32>().value(row).into()),
            DataType::LargeBinary => each(&|row| array.as_binary::<i64>().value(row).into()),
            DataType::BinaryView => each(&|row| array.as_binary_view().value(row).into()),
            DataType::FixedSizeBinary(_) => {
                each(&|row| array.as_fixed_size_binary().value(row).into())
            }
            _ => {
                let data = array.to_data();
                let width = data_type.primitive_width().unwrap_or(0);
                let bytes = &data.buffers()[0][data.offset() * width..];
                each(&|row| of_type.scalar_of_bytes(&bytes[row * width..][..width]))
            }
        }
    }

    /// Returns the value of a Boolean.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Boolean(value) = *self { Some(value) } else { None }
    }

    /// Returns the value of an integer.
    pub fn as_i128(&self) -> Option<i128> {
        if let Self::Integer(value) = *self { Some(value) } else { None }
    }

    /// Returns a float, or an integer or a decimal rounded to one.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Float(value) => Some(value),
            Self::Integer(value) => Some(value as f64),
            Self::Decimal(digits, scale) => {
                Some(nearest_quotient(digits, 10_i128.checked_pow(scale.into())?))
            }
            _ => None,
        }
    }

    pub(super) fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Text(text) => Some(text.as_bytes()),
            Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }
}

macro_rules! scalars_from {
    ($variant:ident: $($type:ty),*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

scalars_from!(Boolean: bool);
scalars_from!(Integer: i8, i16, i32, i64, i128, u8, u16, u32, u64);
scalars_from!(Float: f32, f64);
scalars_from!(Text: &str, &String, String);
scalars_from!(Bytes: &[u8], Vec<u8>);

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        Self::Integer(value as i128)
    }
}

impl<T: Into<Self>> From<Option<T>> for Scalar {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// Text is quoted, and a time is shown by its ticks.
impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Boolean(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            &Self::Decimal(digits, scale @ ..=38) => {
                f.write_str(&Decimal128Type::format_decimal(digits, 39, scale as i8))
            }
            Self::Text(text) => write!(f, "{text:?}"),
            other => write!(f, "{other:?}"),
        }
    }
}
