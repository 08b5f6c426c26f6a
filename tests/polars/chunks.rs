//! How chunks become batches, and slices that other bridges have got wrong.

use arrow_array::cast::AsArray;
use pinframe::{DeviceBatch, DeviceTable};
use polars::prelude::*;

use crate::support::dtypes::{self, CATEGORIES};
use crate::support::frames::{self, frame_of};
use crate::support::on_each_device;
use crate::support::seeds::seeded;
use crate::support::values::{assert_same_frame, assert_same_table};

#[test]
fn a_batch_ends_where_every_column_ends_a_chunk() {
    let cases: [(&[usize], &[usize], &[usize]); 4] = [
        (&[2, 0, 3], &[2, 3], &[2, 3]),
        (&[2, 0, 3], &[5], &[5]),
        (&[1, 3, 2, 0], &[0, 4, 1, 1], &[4, 2]),
        (&[0, 0], &[0], &[0]),
    ];
    on_each_device(|device| {
        for (left, right, batches) in cases {
            let random = &mut seeded(1);
            let left = frames::series(random, &DataType::Int32, left).with_name("left".into());
            let right = frames::series(random, &DataType::String, right).with_name("right".into());
            let scalar = frames::scalar(random, &DataType::Int8, left.len()).unwrap();
            let frame =
                DataFrame::new(left.len(), vec![left.into(), scalar, right.into()]).unwrap();
            let table = device.upload_polars(&frame).unwrap();
            let rows: Vec<_> = table.batches().iter().map(DeviceBatch::num_rows).collect();
            assert_eq!(rows, batches);
            assert_same_frame(&device.download_polars(&table).unwrap(), &frame);
        }
    });
}

#[test]
fn a_frame_without_columns_keeps_its_height() {
    on_each_device(|device| {
        for height in [0, 7] {
            let frame = DataFrame::new(height, Vec::new()).unwrap();
            let (table, merged) =
                (device.upload_polars(&frame), device.upload_polars_merged(&frame));
            assert_eq!(device.download_polars(&table.unwrap()).unwrap().shape(), (height, 0));
            assert_eq!(device.download_polars(&merged.unwrap()).unwrap().shape(), (height, 0));
        }
    });
}

#[test]
fn a_table_without_batches_keeps_its_dtypes() {
    on_each_device(|device| {
        for dtype in dtypes::leaves() {
            let frame = frame_of(frames::series(&mut seeded(0), &dtype, &[0]));
            let schema = device.upload_polars(&frame).unwrap().schema().clone();
            let table = DeviceTable::try_new(schema, Vec::new()).unwrap();
            assert_same_frame(&device.download_polars(&table).unwrap(), &frame);
        }
    });
}

#[test]
fn sliced_structs_and_arrays_with_nulls_are_offset_once() {
    let numbers = Series::new("n".into(), [1, 2, 3]);
    let records = StructChunked::from_series("records".into(), 3, [numbers].iter()).unwrap();
    let records = records.with_outer_validity(Some([true, true, false].into())).into_series();
    let pair = |row: i32| (row != 3).then(|| Series::new("".into(), [2 * row, 2 * row + 1]));
    let pairs = Series::new("pairs".into(), [0, 1, 2, 3, 4].map(pair));
    let pairs = pairs.cast(&DataType::Array(DataType::Int32.into(), 2)).unwrap();
    on_each_device(|device| {
        for frame in [records.slice(1, 2), pairs.slice(1, 3)].map(frame_of) {
            let table = device.upload_polars(&frame).unwrap();
            assert_same_frame(&device.download_polars(&table).unwrap(), &frame);
            assert_same_table(&frame, &device.download(&table).unwrap());
        }
    });
}

#[test]
fn a_null_column_is_only_a_length() {
    on_each_device(|device| {
        let column = device.upload_polars(&Series::new_null("fee".into(), 1)).unwrap();
        assert!(column.buffers().is_empty() && column.validity().is_none());
        assert_eq!(device.download(&column).unwrap().logical_null_count(), 1);
    });
}

#[test]
fn a_slice_keeps_every_category_in_order() {
    let fresh = Categories::random("".into(), CategoricalPhysical::U16);
    on_each_device(|device| {
        for dtype in [dtypes::enumeration(CATEGORIES), DataType::from_categories(fresh.clone())] {
            let series = Series::new("fruit".into(), CATEGORIES).cast(&dtype).unwrap().slice(3, 2);
            let array = device.download(&device.upload_polars(&series).unwrap()).unwrap();
            let dictionary = array.as_any_dictionary();
            let categories: Vec<_> =
                dictionary.values().as_string_view().iter().flatten().collect();
            assert_eq!(categories, CATEGORIES);
            assert_eq!(dictionary.normalized_keys(), [3, 4]);
        }
    });
}

#[test]
fn categories_outlive_the_series_that_was_uploaded() {
    on_each_device(|device| {
        let dtype =
            DataType::from_categories(Categories::random("".into(), CategoricalPhysical::U8));
        let resident =
            device.upload_polars(&Series::new("".into(), CATEGORIES).cast(&dtype).unwrap());
        drop(dtype);
        let back = device.download_polars(&resident.unwrap()).unwrap();
        assert_eq!(back.cast(&DataType::String).unwrap(), Series::new("".into(), CATEGORIES));
    });
}
