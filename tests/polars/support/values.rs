//! What each row means, read from either library's memory, whatever its layout or unit.

use arrow_array::cast::AsArray;
use arrow_array::types::{Int16Type, Int32Type, Int64Type, RunEndIndexType};
use arrow_array::{Array, RecordBatch};
use arrow_schema::{DataType as Arrow, TimeUnit as ArrowUnit};
use polars::polars_utils;
use polars::prelude::{DataFrame, DataType, Series, TimeUnit};
use polars_arrow::array as pl;
use polars_arrow::datatypes::PhysicalType;
use polars_arrow::types::NativeType;
use polars_arrow::with_match_primitive_type_full;

use super::seeds::on_failure;

pub(crate) const NANOSECONDS_A_DAY: i128 = 86_400_000_000_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Null,
    Bit(bool),
    /// Strings and categories, and the bits of plain numbers.
    Bytes(Vec<u8>),
    Nanoseconds(i128),
    Decimal {
        digits: i128,
        scale: usize,
    },
    Sequence(Vec<Value>),
}

#[track_caller]
pub(crate) fn assert_same_values(actual: &[Value], expected: &[Value]) {
    assert_eq!(actual.len(), expected.len(), "number of rows");
    for (row, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(actual, expected, "row {row}");
    }
}

#[track_caller]
pub(crate) fn assert_same_series(actual: &Series, expected: &Series) {
    let _note = on_failure(format!("in a column of {:?}", expected.dtype()));
    assert_eq!((actual.name(), actual.dtype()), (expected.name(), expected.dtype()));
    assert_same_values(&of_series(actual), &of_series(expected));
}

#[track_caller]
pub(crate) fn assert_same_frame(actual: &DataFrame, expected: &DataFrame) {
    assert_eq!(actual.shape(), expected.shape());
    for (actual, expected) in actual.columns().iter().zip(expected.columns()) {
        assert_same_series(actual.as_materialized_series(), expected.as_materialized_series());
    }
}

/// Checks that the batches are valid Arrow, and that the frame has their names and values.
#[track_caller]
pub(crate) fn assert_same_table(frame: &DataFrame, batches: &[RecordBatch]) {
    let rows = batches.iter().map(RecordBatch::num_rows).sum();
    assert_eq!(frame.shape(), (rows, batches[0].num_columns()));
    for (index, field) in batches[0].schema_ref().fields().iter().enumerate() {
        let _note = on_failure(format!("in a column of {}", field.data_type()));
        let series = frame.columns()[index].as_materialized_series();
        assert_eq!(series.name().as_str(), field.name());
        let values: Vec<_> = batches.iter().flat_map(|b| of_array(b.column(index))).collect();
        assert_same_values(&of_series(series), &values);
    }
}

/// Reads a series' values, and checks the length and the null count that it remembers.
pub(crate) fn of_series(series: &Series) -> Vec<Value> {
    let values: Vec<_> =
        series.chunks().iter().flat_map(|chunk| of_chunk(&**chunk, series.dtype())).collect();
    let nulls = values.iter().filter(|value| **value == Value::Null).count();
    assert_eq!((series.len(), series.null_count()), (values.len(), nulls), "(rows, nulls)");
    values
}

fn of_chunk(chunk: &dyn pl::Array, dtype: &DataType) -> Vec<Value> {
    (0..chunk.len()).map(|row| polars_value(chunk, dtype, row)).collect()
}

fn typed<A: pl::Array>(chunk: &dyn pl::Array) -> &A {
    chunk.as_any().downcast_ref().expect("a chunk that matches its dtype")
}

fn polars_value(chunk: &dyn pl::Array, dtype: &DataType, row: usize) -> Value {
    let bytes = || {
        let PhysicalType::Primitive(native) = chunk.dtype().to_physical_type() else {
            panic!("{dtype} is no number")
        };
        with_match_primitive_type_full!(native, |$T| {
            let value = typed::<pl::PrimitiveArray<$T>>(chunk).value(row);
            NativeType::to_le_bytes(&value).to_vec()
        })
    };
    match dtype {
        DataType::Extension(_, storage) => polars_value(chunk, storage, row),
        DataType::Struct(fields) => {
            let children = typed::<pl::StructArray>(chunk).values().iter().zip(fields);
            let values: Vec<_> =
                children.map(|(child, field)| polars_value(&**child, field.dtype(), row)).collect();
            if chunk.is_valid(row) {
                return Value::Sequence(values);
            }
            assert!(values.iter().all(|v| *v == Value::Null), "a null struct has live fields");
            Value::Null
        }
        DataType::Null => Value::Null,
        _ if chunk.is_null(row) => Value::Null,
        DataType::Boolean => Value::Bit(typed::<pl::BooleanArray>(chunk).value(row)),
        DataType::String => Value::Bytes(typed::<pl::Utf8ViewArray>(chunk).value(row).into()),
        DataType::Binary => Value::Bytes(typed::<pl::BinaryViewArray>(chunk).value(row).into()),
        DataType::BinaryOffset => {
            Value::Bytes(typed::<pl::BinaryArray<i64>>(chunk).value(row).into())
        }
        DataType::List(item) => {
            Value::Sequence(of_chunk(&*typed::<pl::ListArray<i64>>(chunk).value(row), item))
        }
        DataType::Array(item, _) => {
            Value::Sequence(of_chunk(&*typed::<pl::FixedSizeListArray>(chunk).value(row), item))
        }
        DataType::Categorical(_, mapping) | DataType::Enum(_, mapping) => {
            let key = bytes().iter().rev().fold(0, |key, &byte| key << 8 | u32::from(byte));
            Value::Bytes(mapping.cat_to_str(key).expect("a key in the mapping").into())
        }
        DataType::Decimal(_, scale) => Value::Decimal { digits: signed(&bytes()), scale: *scale },
        DataType::Date => Value::Nanoseconds(signed(&bytes()) * NANOSECONDS_A_DAY),
        DataType::Time => Value::Nanoseconds(signed(&bytes())),
        DataType::Datetime(unit, _) | DataType::Duration(unit) => {
            let nanoseconds = match unit {
                TimeUnit::Milliseconds => 1_000_000,
                TimeUnit::Microseconds => 1_000,
                TimeUnit::Nanoseconds => 1,
            };
            Value::Nanoseconds(signed(&bytes()) * nanoseconds)
        }
        _ => Value::Bytes(bytes()),
    }
}

/// Reads an array's values, and checks that it passes Arrow's full validation.
pub(crate) fn of_array(array: &dyn Array) -> Vec<Value> {
    array.to_data().validate_full().unwrap();
    arrow_values(array)
}

fn arrow_values(array: &dyn Array) -> Vec<Value> {
    (0..array.len()).map(|row| arrow_value(array, row)).collect()
}

fn arrow_value(array: &dyn Array, row: usize) -> Value {
    let items = |items: &dyn Array| Value::Sequence(arrow_values(items));
    match array.data_type() {
        Arrow::Null => Value::Null,
        _ if array.is_null(row) => Value::Null,
        Arrow::Boolean => Value::Bit(array.as_boolean().value(row)),
        Arrow::Utf8 => Value::Bytes(array.as_string::<i32>().value(row).into()),
        Arrow::LargeUtf8 => Value::Bytes(array.as_string::<i64>().value(row).into()),
        Arrow::Utf8View => Value::Bytes(array.as_string_view().value(row).into()),
        Arrow::Binary => Value::Bytes(array.as_binary::<i32>().value(row).into()),
        Arrow::LargeBinary => Value::Bytes(array.as_binary::<i64>().value(row).into()),
        Arrow::BinaryView => Value::Bytes(array.as_binary_view().value(row).into()),
        Arrow::FixedSizeBinary(_) => Value::Bytes(array.as_fixed_size_binary().value(row).into()),
        Arrow::List(_) => items(&array.as_list::<i32>().value(row)),
        Arrow::LargeList(_) => items(&array.as_list::<i64>().value(row)),
        Arrow::ListView(_) => items(&array.as_list_view::<i32>().value(row)),
        Arrow::LargeListView(_) => items(&array.as_list_view::<i64>().value(row)),
        Arrow::FixedSizeList(..) => items(&array.as_fixed_size_list().value(row)),
        Arrow::Map(..) => items(&array.as_map().value(row)),
        Arrow::Struct(_) => Value::Sequence(
            array.as_struct().columns().iter().map(|child| arrow_value(child, row)).collect(),
        ),
        Arrow::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            let key = slot(dictionary.keys(), row);
            let key = key.iter().rev().fold(0, |key, &byte| key << 8 | usize::from(byte));
            arrow_value(dictionary.values(), key)
        }
        Arrow::RunEndEncoded(ends, _) => match ends.data_type() {
            Arrow::Int16 => run_value::<Int16Type>(array, row),
            Arrow::Int32 => run_value::<Int32Type>(array, row),
            _ => run_value::<Int64Type>(array, row),
        },
        number => arrow_number(number, slot(array, row)),
    }
}

fn run_value<R: RunEndIndexType>(array: &dyn Array, row: usize) -> Value {
    let runs = array.as_run::<R>();
    arrow_value(runs.values(), runs.get_physical_index(row))
}

fn slot(array: &dyn Array, row: usize) -> Vec<u8> {
    let width = array.data_type().primitive_width().unwrap();
    array.to_data().buffers()[0][row * width..][..width].into()
}

fn arrow_number(data_type: &Arrow, bytes: Vec<u8>) -> Value {
    match *data_type {
        Arrow::Decimal32(_, scale)
        | Arrow::Decimal64(_, scale)
        | Arrow::Decimal128(_, scale)
        | Arrow::Decimal256(_, scale) => {
            Value::Decimal { digits: signed(&bytes), scale: scale.try_into().unwrap() }
        }
        Arrow::Date32 => Value::Nanoseconds(signed(&bytes) * NANOSECONDS_A_DAY),
        Arrow::Date64 => Value::Nanoseconds(signed(&bytes) * 1_000_000),
        Arrow::Timestamp(unit, _)
        | Arrow::Duration(unit)
        | Arrow::Time32(unit)
        | Arrow::Time64(unit) => Value::Nanoseconds(signed(&bytes) * nanoseconds_in(unit)),
        _ => Value::Bytes(bytes),
    }
}

pub(crate) fn nanoseconds_in(unit: ArrowUnit) -> i128 {
    match unit {
        ArrowUnit::Second => 1_000_000_000,
        ArrowUnit::Millisecond => 1_000_000,
        ArrowUnit::Microsecond => 1_000,
        ArrowUnit::Nanosecond => 1,
    }
}

fn signed(little_endian: &[u8]) -> i128 {
    let (&top, rest) = little_endian.split_last().unwrap();
    rest.iter().rev().fold(i128::from(top as i8), |sum, &byte| {
        sum.checked_mul(256).expect("a value within 128 bits") + i128::from(byte)
    })
}
