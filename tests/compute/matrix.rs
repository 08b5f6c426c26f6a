//! Numeric columns become one contiguous matrix.

use arrow_array::{ArrayRef, Float64Array, Int32Array, RecordBatch, StringArray};
use arrow_cast::cast;
use arrow_schema::DataType;
use pinframe::{Device, DeviceMatrix, DeviceTable, Error, MatrixOptions, MatrixOrder};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::support::arrays::{self, row_count};
use crate::support::inputs::{amid_junk, shared, split};
use crate::support::numbers::*;
use crate::support::on_standard_device;
use crate::support::samples::{batch_of, schema_of};
use crate::support::seeds::{Random, on_failure, seeded};

const ORDERS: [MatrixOrder; 2] = [MatrixOrder::RowMajor, MatrixOrder::ColumnMajor];
const FILL: u8 = 42;

#[track_caller]
fn assert_matrix(
    device: &Device,
    matrix: &DeviceMatrix,
    source: &RecordBatch,
    to: &DataType,
    order: MatrixOrder,
) {
    let (rows, columns) = (source.num_rows(), source.num_columns());
    assert_eq!((matrix.num_rows(), matrix.num_columns(), matrix.order()), (rows, columns, order));
    let back = device.download(matrix.values()).unwrap();
    assert_eq!((back.data_type(), back.len()), (to, rows * columns));
    let (actual, fill) = (bits_of(&back), bits_for(Number::Integer(FILL.into()), to));
    for (index, column) in source.columns().iter().enumerate() {
        let column = match column.data_type() {
            DataType::Boolean => cast(column, &DataType::UInt8).unwrap(),
            _ => column.clone(),
        };
        for (row, bits) in bits_of(&column).into_iter().enumerate() {
            let at = if order == MatrixOrder::RowMajor {
                row * columns + index
            } else {
                index * rows + row
            };
            let expected = bits.map_or(fill, |bits| lossy(bits, column.data_type(), to));
            assert_eq!(actual[at], Some(expected), "row {row} of column {index}");
        }
    }
}

/// A sliced table of random types and bits, in both orders.
fn check_random(device: &Device, random: &mut Random, rows: usize, columns: usize, to: &DataType) {
    let _note = on_failure(format!("{rows} by {columns} of {to}"));
    let types = [&NUMBER_TYPES[..], &[DataType::Boolean]].concat();
    let schema = schema_of((0..columns).map(|_| types.choose(random).unwrap().clone()));
    let whole = arrays::batch(random, &schema, rows + 5);
    let cut = random.random_range(0..=rows + 5);
    let table = device.upload(&split(&whole, &[cut, 0, rows + 5 - cut])).unwrap();
    for order in ORDERS {
        let options = MatrixOptions::new(to.clone()).order(order).fill(FILL).lossy(true);
        let matrix = device.matrix(&table.slice(3, rows).unwrap(), &options).unwrap();
        assert_matrix(device, &matrix, &whole.slice(3, rows), to, order);
    }
}

#[test]
fn any_number_of_mixed_columns_in_both_orders() {
    on_standard_device(|device| {
        let random = &mut seeded(0);
        for (columns, to) in (1..=70).chain([140, 300]).zip(NUMBER_TYPES.iter().cycle()) {
            let rows = row_count(random, 300);
            check_random(device, random, rows, columns, to);
        }
    });
}

#[test]
fn every_type_over_many_tiles() {
    on_standard_device(|device| {
        let random = &mut seeded(1);
        for (to, columns) in NUMBER_TYPES.iter().zip([1, 2, 3, 10, 33].into_iter().cycle()) {
            check_random(device, random, 1 + 60_000 / columns, columns, to);
        }
    });
}

#[test]
fn a_checked_matrix_takes_the_values_that_a_checked_cast_takes() {
    on_standard_device(|device| {
        let random = &mut seeded(2);
        for (from, to) in
            NUMBER_TYPES.iter().flat_map(|from| NUMBER_TYPES.iter().map(move |to| (from, to)))
        {
            let _note = on_failure(format!("from {from} to {to}"));
            let bits = awkward(from);
            let fits: Vec<_> = bits.iter().map(|&bits| exact(bits, from, to).is_some()).collect();
            let (bare, masked) =
                (numbers(from, bits.clone(), None), numbers(from, bits, Some(fits.clone().into())));
            let options = MatrixOptions::new(to.clone()).fill(FILL);
            let matrix = device.matrix(&amid_junk(device, random, &masked), &options).unwrap();
            assert_matrix(device, &matrix, &batch_of([masked]), to, MatrixOrder::RowMajor);
            if let Some(first) = fits.iter().position(|fits| !fits) {
                let refused = device.matrix(&amid_junk(device, random, &bare), &options);
                assert_fails!(refused, Error::LossyCast { row, .. } if row == first);
            }
        }
    });
}

#[test]
fn the_first_null_or_lossy_value_is_named() {
    let floats = (0..30_000).map(|row| match row {
        ..20_000 => Some(1.0),
        20_000..25_000 => Some(0.5),
        _ => None,
    });
    let source = batch_of([
        shared(Int32Array::from(vec![1; 30_000])),
        shared(Float64Array::from_iter(floats)),
    ]);
    on_standard_device(|device| {
        let table = device.upload(&split(&source, &[9_000, 0, 21_000])).unwrap();
        for order in ORDERS {
            let options = |to| MatrixOptions::new(to).order(order);
            for options in [options(DataType::Float32), options(DataType::Int8).lossy(true)] {
                assert_fails!(
                    device.matrix(&table, &options),
                    Error::UnexpectedNull { column, row: 25_000, .. } if column == "c1"
                );
            }
            assert_fails!(
                device.matrix(&table, &options(DataType::Int8).fill(0)),
                Error::LossyCast { column, row: 20_000, to: DataType::Int8, .. } if column == "c1"
            );

            // A bitmap alone is no null.
            let front =
                device.matrix(&table.slice(1, 24_999).unwrap(), &options(DataType::Float16));
            assert_matrix(
                device,
                &front.unwrap(),
                &source.slice(1, 24_999),
                &DataType::Float16,
                order,
            );
        }
    });
}

#[test]
fn nan_fills_a_matrix_of_floats() {
    on_standard_device(|device| {
        let column = device.upload(&Int32Array::from(vec![Some(1), None])).unwrap();
        let matrix = device.matrix(&column, &MatrixOptions::new(DataType::Float32).fill(f64::NAN));
        let back = device.download(&matrix.unwrap().into_values()).unwrap();
        assert_eq!(bits_of(&back), [1.0, f32::NAN].map(|float| Some(float.to_bits().into())));
    });
}

#[test]
fn no_batches_or_no_columns_make_an_empty_matrix() {
    let source = batch_of([shared(Int32Array::from(vec![1; 3]))]);
    on_standard_device(|device| {
        for (table, source) in [
            (DeviceTable::try_new(source.schema(), vec![]).unwrap(), source.slice(0, 0)),
            (
                device.upload(&source).unwrap().select(&[]).unwrap().into(),
                source.project(&[]).unwrap(),
            ),
        ] {
            let matrix = device.matrix(&table, &MatrixOptions::new(DataType::Int8)).unwrap();
            assert_matrix(device, &matrix, &source, &DataType::Int8, MatrixOrder::RowMajor);
        }
    });
}

#[test]
fn unsuitable_columns_types_and_fills_are_refused() {
    let columns: [ArrayRef; 2] =
        [shared(Int32Array::from(vec![Some(1), None])), shared(StringArray::from(vec!["x"; 2]))];
    on_standard_device(|device| {
        let batch = device.upload(&batch_of(columns)).unwrap();
        let (numbers, bytes) = (&batch.columns()[0], || MatrixOptions::new(DataType::UInt8));
        assert_fails!(
            device.matrix(&batch, &bytes().fill(0)),
            Error::WrongType { column, .. } if column == "c1"
        );
        assert_fails!(
            device.matrix(numbers, &MatrixOptions::new(DataType::Utf8)),
            Error::InvalidArgument { .. }
        );
        for options in [bytes().fill(-1), bytes().fill(0.5), bytes().fill("0")] {
            assert_fails!(device.matrix(numbers, &options), Error::InvalidArgument { .. });
        }
    });
}
