//! Number types and fill values, as Python passes them.

use pinframe::arrow_array::Scalar;
use pinframe::arrow_schema::DataType;
use pinframe::{FillValue, TensorType, bindings};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyString};
use pyo3_arrow::{PyArray, PyDataType};

use crate::failure::{CallResult, Failure};

/// The numeric and Boolean types, under NumPy's names.
static PLAIN_TYPES: [(&str, DataType); 12] = [
    ("bool", DataType::Boolean),
    ("int8", DataType::Int8),
    ("int16", DataType::Int16),
    ("int32", DataType::Int32),
    ("int64", DataType::Int64),
    ("uint8", DataType::UInt8),
    ("uint16", DataType::UInt16),
    ("uint32", DataType::UInt32),
    ("uint64", DataType::UInt64),
    ("float16", DataType::Float16),
    ("float32", DataType::Float32),
    ("float64", DataType::Float64),
];

/// Returns NumPy's name for a numeric or Boolean type, and otherwise arrow-rs's.
pub(crate) fn name_of(data_type: &DataType) -> String {
    let found = PLAIN_TYPES.iter().find(|(_, known)| known == data_type);
    found.map_or_else(|| data_type.to_string(), |(name, _)| (*name).into())
}

/// Parses one of NumPy's names, or an Arrow type.
pub(crate) fn data_type(given: &Bound<'_, PyAny>) -> CallResult<DataType> {
    let Ok(name) = given.extract::<String>() else {
        return Ok(given.extract::<PyDataType>()?.into_inner());
    };
    let found = PLAIN_TYPES.iter().find(|(known, _)| *known == name);
    found.map(|(_, data_type)| data_type.clone()).ok_or_else(|| {
        let names = PLAIN_TYPES.each_ref().map(|(name, _)| *name).join(", ");
        Failure::Input(format!("the type {name:?} is none of {names}"))
    })
}

const BFLOAT16: &str = "bfloat16";

pub(crate) fn tensor_type_name(tensor_type: TensorType) -> &'static str {
    let found = PLAIN_TYPES.iter().find(|(_, known)| TensorType::of(known) == Some(tensor_type));
    found.map_or(BFLOAT16, |(name, _)| name)
}

/// Parses what [`data_type`] does, or the name of bfloat16.
pub(crate) fn tensor_type(given: &Bound<'_, PyAny>) -> CallResult<TensorType> {
    if given.extract::<String>().is_ok_and(|name| name == BFLOAT16) {
        return Ok(TensorType::BFloat16);
    }
    let data_type = data_type(given).map_err(|failure| match failure {
        Failure::Input(reason) => Failure::Input(format!("{reason}, {BFLOAT16}")),
        other => other,
    })?;
    TensorType::of(&data_type).ok_or_else(|| {
        Failure::Input(format!("a tensor has integers, floats or Booleans, and not {data_type}"))
    })
}

/// Rounds a value to a column's float type. Python has one kind of float, so 0.1 stands for the
/// nearest value of a narrower type.
fn nearest(value: f64, data_type: &DataType) -> f64 {
    let rounded = match data_type {
        DataType::Float16 => bindings::nearest_f16(value),
        DataType::Float32 => (value as f32).into(),
        DataType::FixedSizeList(items, _) | DataType::RunEndEncoded(_, items) => {
            nearest(value, items.data_type())
        }
        DataType::Dictionary(_, values) => nearest(value, values),
        _ => value,
    };
    if rounded.is_finite() { rounded } else { value }
}

/// Converts a plain value, or an Arrow array of one row, to a fill value for a column of that type.
pub(crate) fn fill_value(given: &Bound<'_, PyAny>, data_type: &DataType) -> CallResult<FillValue> {
    Ok(if given.is_instance_of::<PyBool>() {
        given.extract::<bool>()?.into()
    } else if given.is_instance_of::<PyInt>() {
        let number = given.extract::<i64>().map(FillValue::from);
        let number = number.or_else(|_| given.extract::<u64>().map(FillValue::from));
        number.map_err(|_| Failure::Input(format!("{given} does not fit 64 bits")))?
    } else if given.is_instance_of::<PyFloat>() {
        nearest(given.extract()?, data_type).into()
    } else if given.is_instance_of::<PyString>() {
        given.extract::<String>()?.as_str().into()
    } else if let Ok(bytes) = given.cast::<PyBytes>() {
        bytes.as_bytes().into()
    } else if given.is_none() {
        return Err(Failure::Input("the fill value cannot be None".into()));
    } else {
        match given.extract::<PyArray>()?.into_inner() {
            (row, _) if row.len() == 1 => Scalar::new(row).into(),
            _ => return Err(Failure::Input("a fill value is one row".into())),
        }
    })
}
