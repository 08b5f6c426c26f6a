//! One value to put in place of nulls.

use std::fmt::Display;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::*;
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::DataType;
use half::f16;

use super::decimal::decimal_bytes;
use super::dictionaries::each_key;
use super::kernels::{Number, Type};
use crate::column::{INT128, MAX_PAYLOAD, UINT128};
use crate::error::{Error, Result};

/// What takes the place of a null. Making one from text or bytes copies them.
///
/// | From | Suits |
/// | --- | --- |
/// | A Rust number | Each integer or float type that has this very number, and each decimal type that has its digits as they are written, such as those of 0.1 |
/// | `bool` | Boolean |
/// | `&str` | The string and binary types |
/// | `&[u8]` | The binary types |
/// | An Arrow [`Scalar`] that is not null | Its own type |
///
/// What suits the values of a dictionary or of runs suits the whole column.
///
/// Only a scalar of its storage type suits an extension type. An integer also suits `pinframe.int128`
/// and `pinframe.uint128`, which are Polars' 128-bit integers.
///
/// Any value suits a column of the Null type, which becomes Int64 (UInt64 for an integer that needs
/// it), Float64, Boolean, Utf8, Binary or the scalar's type.
#[derive(Clone, Debug)]
pub struct FillValue(FillKind);

#[derive(Clone, Debug)]
enum FillKind {
    /// The number, and its digits in scientific notation, which depend on the width of a float.
    Number(Number, String),
    Boolean(bool),
    Text(String),
    Bytes(Vec<u8>),
    Row(ArrayRef),
}

macro_rules! values {
    ($($($from:ty),+ => |$value:ident| $kind:expr;)+) => {$($(
        impl From<$from> for FillValue {
            fn from($value: $from) -> Self {
                Self($kind)
            }
        }
    )+)+};
}

values! {
    i8, i16, i32, i64, u8, u16, u32, u64 => |value| FillKind::Number(Number::Integer(value.into()), format!("{value:e}"));
    f16 => |value| FillKind::Number(Number::from_bits(value.to_bits().into(), Type::F16), format!("{:e}", value.to_f64()));
    f32 => |value| FillKind::Number(Number::from_bits(value.to_bits().into(), Type::F32), format!("{value:e}"));
    f64 => |value| FillKind::Number(Number::Float(value), format!("{value:e}"));
    bool => |value| FillKind::Boolean(value);
    &str => |value| FillKind::Text(value.into());
    &[u8] => |value| FillKind::Bytes(value.into());
}

impl<T: Array> From<Scalar<T>> for FillValue {
    fn from(scalar: Scalar<T>) -> Self {
        Self(FillKind::Row(make_array(scalar.into_inner().to_data())))
    }
}

impl FillValue {
    /// Returns the type that this value gives a column of the Null type.
    pub(super) fn own_type(&self) -> DataType {
        match &self.0 {
            FillKind::Number(Number::Float(_), _) => DataType::Float64,
            FillKind::Number(integer, _) if integer.fits(Type::I64) => DataType::Int64,
            FillKind::Number(..) => DataType::UInt64,
            FillKind::Boolean(_) => DataType::Boolean,
            FillKind::Text(_) => DataType::Utf8,
            FillKind::Bytes(_) => DataType::Binary,
            FillKind::Row(row) => row.data_type().clone(),
        }
    }

    /// Returns the value as one row of a column's type.
    pub(super) fn to_row(&self, data_type: &DataType, column: &str) -> Result<ArrayRef> {
        self.row(data_type).ok_or_else(|| Error::invalid_argument(self.refusal(data_type, column)))
    }

    /// Returns the value as the storage of a column's extension type holds it.
    pub(super) fn stored_as(
        &self,
        extension: &str,
        storage: &DataType,
        column: &str,
    ) -> Result<Self> {
        let integer = match self.0 {
            FillKind::Row(_) => return Ok(self.clone()),
            FillKind::Number(Number::Integer(integer), _) => Some(integer),
            FillKind::Number(number @ Number::Float(float), _) => {
                number.fits(Type::I64).then_some(float as i128)
            }
            _ => None,
        };
        match (extension, integer) {
            (INT128, Some(integer)) | (UINT128, Some(integer @ 0..)) => {
                Ok(integer.to_le_bytes().as_slice().into())
            }
            _ => {
                let refusal =
                    self.refusal(format_args!("the extension type {extension:?}"), column);
                let remedy = format!("give an Arrow scalar of its storage type, {storage}");
                Err(Error::invalid_argument(format!("{refusal}; {remedy}")))
            }
        }
    }

    /// Returns the value if it is a number, or a Boolean as zero or one.
    pub(super) fn to_number(&self) -> Option<Number> {
        match &self.0 {
            &FillKind::Number(number, _) => Some(number),
            &FillKind::Boolean(value) => Some(Number::Integer(value.into())),
            FillKind::Row(row) if row.logical_null_count() > 0 => None,
            FillKind::Row(row) if let Some(value) = decoded(row) => {
                Self(FillKind::Row(value)).to_number()
            }
            FillKind::Row(row) if let Some(flags) = row.as_boolean_opt() => {
                Some(Number::Integer(flags.value(0).into()))
            }
            FillKind::Row(row) => {
                let of_type = Type::of(row.data_type())?;
                let (data, width) = (row.to_data(), of_type.width());
                let mut bytes = [0; 8];
                bytes[..width]
                    .copy_from_slice(&data.buffers()[0][data.offset() * width..][..width]);
                Some(Number::from_bits(u64::from_le_bytes(bytes), of_type))
            }
            FillKind::Text(_) | FillKind::Bytes(_) => None,
        }
    }

    /// Names the value for an error's message.
    pub(super) fn in_words(&self) -> String {
        match &self.0 {
            FillKind::Number(Number::Integer(value), _) => value.to_string(),
            FillKind::Number(Number::Float(value), _) => format!("{value:?}"),
            FillKind::Boolean(value) => value.to_string(),
            FillKind::Text(_) => "this text".into(),
            FillKind::Bytes(bytes) => format!("{} bytes", bytes.len()),
            FillKind::Row(row) if row.logical_null_count() > 0 => "a null".into(),
            FillKind::Row(row) => format!("a value of {}", row.data_type()),
        }
    }

    fn refusal(&self, column_type: impl Display, column: &str) -> String {
        let value = self.in_words();
        let place =
            if column.is_empty() { String::new() } else { format!(" in column {column:?}") };
        format!("{value} cannot fill the nulls of {column_type}{place}")
    }

    fn row(&self, data_type: &DataType) -> Option<ArrayRef> {
        match (&self.0, data_type) {
            (FillKind::Row(row), _) if row.data_type() == data_type => {
                (row.logical_null_count() == 0).then(|| row.clone())
            }
            (FillKind::Row(row), _) if let Some(value) = decoded(row) => {
                Self(FillKind::Row(value)).row(data_type)
            }
            (_, DataType::Dictionary(keys, values)) => each_key(keys, self.row(values)?).ok(),
            (_, DataType::RunEndEncoded(ends, values)) => {
                let children =
                    [Self::from(1).row(ends.data_type())?, self.row(values.data_type())?];
                let run = ArrayData::builder(data_type.clone())
                    .len(1)
                    .child_data(children.map(|child| child.to_data()).into());
                run.build().ok().map(make_array)
            }
            (FillKind::Number(number, digits), _) => {
                let bytes = match Type::of(data_type) {
                    Some(to) if number.fits(to) => Buffer::from_slice_ref([number.to_bits(to)])
                        .slice_with_length(0, to.width()),
                    _ => decimal_bytes(digits, data_type)?,
                };
                let row = ArrayData::builder(data_type.clone()).len(1).add_buffer(bytes);
                row.build().ok().map(make_array)
            }
            (&FillKind::Boolean(value), DataType::Boolean) => {
                Some(Arc::new(BooleanArray::from(vec![value])))
            }
            (FillKind::Text(text), _) if text.len() > MAX_PAYLOAD => None,
            (FillKind::Text(text), DataType::Utf8) => {
                Some(Arc::new(StringArray::from_iter_values([text])))
            }
            (FillKind::Text(text), DataType::LargeUtf8) => {
                Some(Arc::new(LargeStringArray::from_iter_values([text])))
            }
            (FillKind::Text(text), DataType::Utf8View) => {
                Some(Arc::new(StringViewArray::from_iter_values([text])))
            }
            (FillKind::Text(text), _) => binary_row(text.as_bytes(), data_type),
            (FillKind::Bytes(bytes), _) => binary_row(bytes, data_type),
            (FillKind::Boolean(_) | FillKind::Row(_), _) => None,
        }
    }
}

/// Returns the value that one row of a dictionary or of runs stands for.
fn decoded(row: &dyn Array) -> Option<ArrayRef> {
    if let Some(dictionary) = row.as_any_dictionary_opt() {
        return row
            .is_valid(0)
            .then(|| dictionary.values().slice(dictionary.normalized_keys()[0], 1));
    }
    downcast_run_array! {
        row => Some(row.values().slice(row.get_physical_index(0), 1)),
        _ => None,
    }
}

fn binary_row(bytes: &[u8], data_type: &DataType) -> Option<ArrayRef> {
    Some(match data_type {
        _ if bytes.len() > MAX_PAYLOAD => return None,
        DataType::Binary => Arc::new(BinaryArray::from_iter_values([bytes])),
        DataType::LargeBinary => Arc::new(LargeBinaryArray::from_iter_values([bytes])),
        DataType::BinaryView => Arc::new(BinaryViewArray::from_iter_values([bytes])),
        &DataType::FixedSizeBinary(width) if width as usize == bytes.len() => make_array(
            ArrayData::builder(data_type.clone()).len(1).add_buffer(bytes.into()).build().ok()?,
        ),
        _ => return None,
    })
}
