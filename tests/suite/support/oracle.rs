//! Compares arrays row by row and bit by bit, whatever their physical layout.
//!
//! Arrow's own `==` is no judge here: it skips the dictionary entries that no row uses, and it
//! shares its idea of offsets with the code under test.

use std::ops::Range;

use arrow_array::{Array, RecordBatch};
use arrow_buffer::bit_util::get_bit;
use arrow_data::ArrayData;
use arrow_schema::{DataType, UnionMode};

#[track_caller]
pub(crate) fn assert_same_batches(actual: &[RecordBatch], expected: &[RecordBatch]) {
    assert_eq!(actual.len(), expected.len(), "number of batches");
    for (actual, expected) in actual.iter().zip(expected) {
        assert_same_batch(actual, expected);
    }
}

#[track_caller]
pub(crate) fn assert_same_batch(actual: &RecordBatch, expected: &RecordBatch) {
    assert_eq!(actual.schema(), expected.schema());
    assert_eq!(actual.num_rows(), expected.num_rows(), "number of rows");
    for (actual, expected) in actual.columns().iter().zip(expected.columns()) {
        assert_same_array(actual, expected);
    }
}

/// Checks that `actual` passes Arrow's full validation and holds what `expected` holds.
#[track_caller]
pub(crate) fn assert_same_array(actual: &dyn Array, expected: &dyn Array) {
    assert_same_data(&actual.to_data(), &expected.to_data());
}

#[track_caller]
pub(crate) fn assert_same_data(actual: &ArrayData, expected: &ArrayData) {
    let verdict = actual.validate_full().map_err(|error| error.to_string());
    if let Err(reason) = verdict.and_then(|()| compare(actual, expected)) {
        panic!("{reason}\nin a column of {}", expected.data_type());
    }
}

/// Describes the first difference, if there is one.
pub(crate) fn compare(actual: &ArrayData, expected: &ArrayData) -> Result<(), String> {
    compare_rows(Keys::AsTheyAre, actual, expected)?;
    compare_dictionaries(actual, expected)
}

/// What a dictionary's row is compared by.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keys {
    AsTheyAre,
    LookedUp,
}

pub(crate) fn compare_rows(
    keys: Keys,
    actual: &ArrayData,
    expected: &ArrayData,
) -> Result<(), String> {
    let shape = |data: &ArrayData| (data.data_type().clone(), data.len(), data.null_count());
    if shape(actual) != shape(expected) {
        let (actual, expected) = (shape(actual), shape(expected));
        return Err(format!("(type, rows, nulls) are {actual:?}, not {expected:?}"));
    }
    if !plainly_identical(actual, expected) {
        for row in 0..expected.len() {
            let (actual, expected) = (value(keys, actual, row), value(keys, expected, row));
            if actual != expected {
                let (actual, expected) = (format!("{actual:?}"), format!("{expected:?}"));
                return Err(format!("row {row} is {actual:.400}, not {expected:.400}"));
            }
        }
    }
    Ok(())
}

/// Rows carry only their keys, so each dictionary is compared whole, unused entries included.
fn compare_dictionaries(actual: &ArrayData, expected: &ArrayData) -> Result<(), String> {
    let mut children = actual.child_data().iter().zip(expected.child_data());
    children.try_for_each(|(actual_child, expected_child)| match expected.data_type() {
        DataType::Dictionary(..) => compare(actual_child, expected_child)
            .map_err(|reason| format!("in a dictionary, {reason}")),
        _ => compare_dictionaries(actual_child, expected_child),
    })
}

/// A short cut for long primitive columns.
fn plainly_identical(actual: &ArrayData, expected: &ArrayData) -> bool {
    let rows = 0..expected.len();
    expected.data_type().primitive_width().is_some_and(|width| {
        actual.nulls() == expected.nulls()
            && slots(actual, 0, width, rows.clone()) == slots(expected, 0, width, rows)
    })
}

#[derive(Debug, PartialEq)]
enum Value<'a> {
    Null,
    Bit(bool),
    Bytes(&'a [u8]),
    Sequence(Vec<Value<'a>>),
    Variant(i8, Box<Value<'a>>),
}

fn value(keys: Keys, data: &ArrayData, row: usize) -> Value<'_> {
    assert!(row < data.len(), "row {row} of {}", data.len());
    if data.is_null(row) {
        return Value::Null;
    }
    let position = data.offset() + row;
    let children = data.child_data();
    let slot = |width| Value::Bytes(slots(data, 0, width, row..row + 1));
    let items = |rows: Range<usize>| {
        Value::Sequence(rows.map(|row| value(keys, &children[0], row)).collect())
    };
    match data.data_type() {
        DataType::Null => Value::Null,
        DataType::Boolean => Value::Bit(get_bit(&data.buffers()[0], position)),
        DataType::FixedSizeBinary(width) => slot(*width as usize),
        DataType::Dictionary(key, _) if keys == Keys::LookedUp => value(
            keys,
            &children[0],
            little_endian(slots(data, 0, key.primitive_width().unwrap(), row..row + 1)),
        ),
        DataType::Dictionary(key, _) => slot(key.primitive_width().unwrap()),
        DataType::Binary | DataType::LargeBinary | DataType::Utf8 | DataType::LargeUtf8 => {
            Value::Bytes(&data.buffers()[1][index(data, 0, row)..index(data, 0, row + 1)])
        }
        DataType::BinaryView | DataType::Utf8View => Value::Bytes(viewed_bytes(data, row)),
        DataType::List(_) | DataType::LargeList(_) | DataType::Map(..) => {
            items(index(data, 0, row)..index(data, 0, row + 1))
        }
        DataType::ListView(_) | DataType::LargeListView(_) => {
            let start = index(data, 0, row);
            items(start..start + index(data, 1, row))
        }
        DataType::FixedSizeList(_, size) => {
            items(position * *size as usize..(position + 1) * *size as usize)
        }
        DataType::Struct(_) => {
            Value::Sequence(children.iter().map(|child| value(keys, child, position)).collect())
        }
        DataType::Union(fields, mode) => {
            let id = data.buffers()[0][position] as i8;
            let child = fields.iter().position(|(field, _)| field == id).unwrap();
            let child_row = match mode {
                UnionMode::Sparse => position,
                UnionMode::Dense => index(data, 1, row),
            };
            Value::Variant(id, Box::new(value(keys, &children[child], child_row)))
        }
        DataType::RunEndEncoded(..) => value(keys, &children[1], run_at(&children[0], position)),
        primitive => slot(primitive.primitive_width().unwrap()),
    }
}

fn viewed_bytes(data: &ArrayData, row: usize) -> &[u8] {
    let view = slots(data, 0, 16, row..row + 1);
    match little_endian(&view[..4]) {
        len @ ..=12 => &view[4..][..len],
        len => {
            let payload = &data.buffers()[1 + little_endian(&view[8..12])];
            &payload[little_endian(&view[12..])..][..len]
        }
    }
}

fn run_at(run_ends: &ArrayData, position: usize) -> usize {
    let (mut low, mut high) = (0, run_ends.len());
    while low < high {
        let middle = low.midpoint(high);
        if index(run_ends, 0, middle) <= position {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

/// The offset, size or run end that a buffer holds for `row`.
pub(crate) fn index(data: &ArrayData, buffer: usize, row: usize) -> usize {
    let width = index_width(data.data_type());
    little_endian(slots(data, buffer, width, row..row + 1))
}

/// The bytes in each offset or size of a type, or in each value of an integer type.
pub(crate) fn index_width(data_type: &DataType) -> usize {
    match data_type {
        DataType::LargeBinary
        | DataType::LargeUtf8
        | DataType::LargeList(_)
        | DataType::LargeListView(_) => 8,
        other => other.primitive_width().unwrap_or(4),
    }
}

fn slots(data: &ArrayData, buffer: usize, width: usize, rows: Range<usize>) -> &[u8] {
    &data.buffers()[buffer][(data.offset() + rows.start) * width..][..rows.len() * width]
}

fn little_endian(bytes: &[u8]) -> usize {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    usize::from_le_bytes(word)
}
