//! Making batches of columns, and adding, replacing and renaming columns.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use pinframe::{DeviceBatch, DeviceTable, Error};

use crate::support::inputs::{shared, sliced_column, split};
use crate::support::on_standard_device;
use crate::support::oracle::{assert_same_batch, assert_same_batches};
use crate::support::rig::{standard, with_device};
use crate::support::samples::{batch_of, integers, nullable_integers};
use crate::support::schemas::layouts;
use crate::support::seeds::seeded;

const LENS: [usize; 3] = [13, 0, 27];

fn tagged(name: &str) -> (Field, ArrayRef) {
    let field = Field::new(name, DataType::Int64, false).with_metadata([("unit", "µs")]);
    (field, integers(0, 8 * 40))
}

fn batch(columns: impl IntoIterator<Item = (Field, ArrayRef)>) -> RecordBatch {
    let (fields, columns): (Vec<_>, _) = columns.into_iter().unzip();
    let schema = Schema::new(fields).with_metadata([("kept", "yes")]);
    RecordBatch::try_new(Arc::new(schema), columns).unwrap()
}

#[test]
fn a_column_of_any_layout_is_added_or_replaces_in_position_without_a_driver_call() {
    let source = batch([tagged("a"), tagged("b")]);
    with_device(standard(), |device, strict| {
        let whole = device.upload(&source).unwrap();
        let table = device.upload(&split(&source, &LENS)).unwrap();
        for data_type in layouts() {
            let (array, column) = sliced_column(device, &mut seeded(0), &data_type, 40);
            let new = |name| (Field::new(name, data_type.clone(), true), array.clone());
            for (name, expected) in [
                ("a", batch([new("a"), tagged("b")])),
                ("c", batch([tagged("a"), tagged("b"), new("c")])),
            ] {
                device.trim().unwrap();
                strict.reset_counts();
                let whole = whole.with_column(name, column.clone()).unwrap();
                let table = table.with_column(name, column.clone()).unwrap();
                assert_eq!(strict.total(), 0);
                assert_same_batch(&device.download(&whole).unwrap(), &expected);
                assert_same_batches(&device.download(&table).unwrap(), &split(&expected, &LENS));
            }
        }
        assert_same_batch(&device.download(&whole).unwrap(), &source);
    });
}

#[test]
fn a_given_or_renamed_field_keeps_its_metadata() {
    let expected = batch([tagged("z"), tagged("b")]);
    on_standard_device(|device| {
        let source = batch([tagged("a")]);
        let (field, column) = (tagged("b").0, device.upload(&tagged("b").1).unwrap());
        let whole = device.upload(&source).unwrap().with_field(field.clone(), column.clone());
        let whole = whole.unwrap().rename("a", "z").unwrap().rename("b", "b").unwrap();
        assert_same_batch(&device.download(&whole).unwrap(), &expected);

        let table = device.upload(&split(&source, &LENS)).unwrap();
        let table = table.with_field(field, column.clone()).unwrap().rename("a", "z").unwrap();
        assert_same_batches(&device.download(&table).unwrap(), &split(&expected, &LENS));

        let no_batches = DeviceTable::try_new(source.schema(), vec![]).unwrap();
        let wider = no_batches.with_field(tagged("b").0, column.slice(0, 0).unwrap()).unwrap();
        assert_eq!(wider.rename("a", "z").unwrap().schema(), expected.schema_ref());
    });
}

#[test]
fn columns_make_a_batch() {
    let arrays = [integers(0, 16), shared(StringArray::from(vec![Some("x"), None]))];
    let expected = batch_of(arrays.clone());
    on_standard_device(|device| {
        let columns = arrays.map(|array| device.upload(&array).unwrap());
        let named = DeviceBatch::from_columns(["c0", "c1"].into_iter().zip(columns.clone()));
        for made in [named, DeviceBatch::try_new(expected.schema(), columns.into())] {
            assert_same_batch(&device.download(&made.unwrap()).unwrap(), &expected);
        }
    });
}

#[test]
fn columns_that_do_not_fit_their_batch_are_refused() {
    let source = batch([tagged("a"), tagged("twin"), tagged("twin")]);
    on_standard_device(|device| {
        let whole = device.upload(&source).unwrap();
        let fitting = &whole.columns()[0];
        let short = fitting.slice(0, 13).unwrap();
        let with_nulls = device.upload(nullable_integers(1, 40).column(0)).unwrap();
        let text = Field::new("x", DataType::Utf8, true);
        macro_rules! check {
            ($target:expr) => {
                assert_fails!(
                    $target.with_column("x", short.clone()),
                    Error::LengthMismatch { column, expected: 40, found: 13, .. } if column == "x"
                );
                assert_fails!(
                    $target.with_column("twin", fitting.clone()),
                    Error::AmbiguousColumn { column, .. } if column == "twin"
                );
                assert_fails!(
                    $target.with_field(text.clone(), fitting.clone()),
                    Error::WrongType { column, .. } if column == "x"
                );
                assert_fails!(
                    $target.with_field(tagged("x").0, with_nulls.clone()),
                    Error::InvalidArray { column, .. } if column == "x"
                );
                assert_fails!(
                    $target.rename("x", "y"),
                    Error::NoSuchColumn { column, count: 3, .. } if column == "x"
                );
                assert_fails!($target.rename("twin", "y"), Error::AmbiguousColumn { .. });
                assert_fails!($target.rename("a", "twin"), Error::InvalidArgument { .. });
            };
        }
        check!(whole);
        let table = device.upload(&split(&source, &LENS)).unwrap();
        check!(table);

        let with_last = |last: &[_]| {
            DeviceBatch::try_new(source.schema(), [&whole.columns()[..2], last].concat())
        };
        let float = device.cast_lossy(fitting, &DataType::Float64).unwrap();
        assert_fails!(with_last(&[float]), Error::WrongType { column, .. } if column == "twin");
        assert_fails!(with_last(&[with_nulls]), Error::InvalidArray { .. });
        assert_fails!(with_last(&[]), Error::InvalidArgument { .. });
        assert_fails!(
            with_last(&[fitting.clone(), fitting.clone()]),
            Error::InvalidArgument { .. }
        );
        let named = DeviceBatch::from_columns([("a", fitting.clone()), ("b", short.clone())]);
        for made in [named, with_last(&[short])] {
            assert_fails!(made, Error::LengthMismatch { expected: 40, found: 13, .. });
        }
    });
}
