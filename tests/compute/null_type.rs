//! A column of the Null type stands in for nulls of any type.

use std::sync::Arc;

use arrow_array::*;
use arrow_schema::{DataType, Field, Schema};
use pinframe::{Error, FillValue, MatrixOptions, MatrixOrder};

use crate::support::inputs::{shared, split};
use crate::support::numbers::NUMBER_TYPES;
use crate::support::on_standard_device;
use crate::support::oracle::{assert_same_array, assert_same_batches};
use crate::support::samples::batch_of;
use crate::support::schemas::dictionary;

/// The Null type, and each encoding of it.
fn null_columns(rows: usize) -> [ArrayRef; 3] {
    let field = |name, data_type| Arc::new(Field::new(name, data_type, name == "values"));
    let runs = DataType::RunEndEncoded(
        field("run_ends", DataType::Int32),
        field("values", DataType::Null),
    );
    [DataType::Null, dictionary(DataType::Int8, DataType::Null), runs]
        .map(|it| new_null_array(&it, rows))
}

/// Three batches, one of them empty, whose field has metadata.
fn chunks_of(column: ArrayRef) -> Vec<RecordBatch> {
    let field = Field::new("fee", column.data_type().clone(), true).with_metadata([("unit", "$")]);
    let batch = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![column]).unwrap();
    split(&batch, &[30, 0, 40])
}

#[test]
fn it_counts_every_row() {
    on_standard_device(|device| {
        for source in null_columns(70) {
            let column = device.upload(&source).unwrap().slice(3, 60).unwrap();
            assert_eq!(device.null_count(&column).unwrap(), 60);
            let everything = device.upload(&BooleanArray::from(vec![true; 60])).unwrap();
            let masked = device.with_validity(&column, &everything).unwrap();
            assert_eq!(device.null_count(&masked).unwrap(), 60);
        }
        assert_eq!(device.upload(&NullArray::new(70)).unwrap().null_count(), Some(70));
    });
}

#[test]
fn it_takes_the_type_of_its_fill() {
    let text = "a text too long to be inline";
    let cases: [(FillValue, ArrayRef); 8] = [
        (7_u8.into(), shared(Int64Array::from_value(7, 70))),
        (u64::MAX.into(), shared(UInt64Array::from_value(u64::MAX, 70))),
        (2.0_f32.into(), shared(Float64Array::from_value(2.0, 70))),
        (true.into(), shared(BooleanArray::from(vec![true; 70]))),
        (text.into(), shared(StringArray::from(vec![text; 70]))),
        (text.as_bytes().into(), shared(BinaryArray::from(vec![text.as_bytes(); 70]))),
        (Date32Array::new_scalar(3).into(), shared(Date32Array::from_value(3, 70))),
        (StringViewArray::new_scalar(text).into(), shared(StringViewArray::from(vec![text; 70]))),
    ];
    on_standard_device(|device| {
        for source in null_columns(70) {
            let table = device.upload(&chunks_of(source)).unwrap();
            for (value, expected) in cases.clone() {
                let filled = device.download(&device.fill_null(&table, value).unwrap()).unwrap();
                assert_same_batches(&filled, &chunks_of(expected));
            }
            let null = Scalar::new(Int8Array::new_null(1));
            assert_fails!(device.fill_null(&table, null), Error::InvalidArgument { .. });
        }
        let empty = batch_of([shared(NullArray::new(0)), shared(Int8Array::new_null(0))]);
        let filled = device.fill_null(&device.upload(&empty).unwrap(), 0).unwrap();
        assert_eq!(filled.schema().field(0).data_type(), &DataType::Int64);
    });
}

#[test]
fn it_casts_to_nulls_of_every_number_type() {
    on_standard_device(|device| {
        for source in null_columns(70) {
            let table = device.upload(&chunks_of(source)).unwrap();
            for to in NUMBER_TYPES {
                let cast = device.download(&device.cast(&table, &to).unwrap()).unwrap();
                assert_same_batches(&cast, &chunks_of(new_null_array(&to, 70)));
            }
        }
    });
}

#[test]
fn it_is_the_fill_of_a_matrix() {
    on_standard_device(|device| {
        for source in null_columns(3) {
            let batch = batch_of([shared(Int8Array::from(vec![1, 2, 3])), source]);
            let table = device.upload(&split(&batch, &[1, 2])).unwrap();
            let options = MatrixOptions::new(DataType::Int16);
            assert_fails!(
                device.matrix(&table, &options),
                Error::UnexpectedNull { column, row: 0, .. } if column == "c1"
            );
            for (order, expected) in [
                (MatrixOrder::RowMajor, [1, 9, 2, 9, 3, 9]),
                (MatrixOrder::ColumnMajor, [1, 2, 3, 9, 9, 9]),
            ] {
                let matrix = device.matrix(&table, &options.clone().fill(9).order(order)).unwrap();
                let values = device.download(matrix.values()).unwrap();
                assert_same_array(&values, &Int16Array::from(expected.to_vec()));
            }
        }
    });
}

#[test]
fn it_keeps_no_row_as_a_mask_and_gives_null_rows_as_indices() {
    on_standard_device(|device| {
        let numbers = device.upload(&Int8Array::from(vec![1, 2, 3])).unwrap();
        for source in null_columns(3) {
            let nulls = device.upload(&source).unwrap();
            assert!(device.filter(&numbers, &nulls).unwrap().is_empty());
            for result in [device.take(&numbers, &nulls), device.with_validity(&numbers, &nulls)] {
                let back = device.download(&result.unwrap()).unwrap();
                assert_same_array(&back, &Int8Array::new_null(3));
            }
        }
    });
}
