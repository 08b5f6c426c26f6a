//! No rows, no columns, no batches and no bytes.

use std::sync::Arc;

use arrow_array::builder::{Int32Builder, ListBuilder};
use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, NullArray, RecordBatch, RecordBatchOptions, StringArray, StructArray,
    make_array, new_empty_array, new_null_array,
};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::{DataType, Schema, UnionFields, UnionMode};
use pinframe::DeviceTable;
use pinframe::testing::Call;

use crate::support::oracle::assert_same_batches;
use crate::support::rig::{standard, with_device};
use crate::support::samples::{batch_of, every_layout, round_trip, round_trip_batch};
use crate::support::schemas::layouts;

#[test]
fn rows_without_columns_keep_their_count() {
    let options = RecordBatchOptions::new().with_row_count(Some(5));
    let source = RecordBatch::try_new_with_options(Schema::empty().into(), vec![], &options);
    let source = source.unwrap();
    with_device(standard(), |device, strict| {
        assert_eq!(round_trip_batch(device, strict, &source).num_rows(), 5);
        let table = device.upload(&[source.clone(), source]).unwrap();
        assert_eq!(table.num_rows(), 10);
    });
}

#[test]
fn lists_keep_one_more_offset_than_they_have_rows() {
    let no_rows = ListBuilder::new(Int32Builder::new()).finish();
    let mut one_empty_row = ListBuilder::new(ListBuilder::new(Int32Builder::new()));
    one_empty_row.append(true);
    with_device(standard(), |device, strict| {
        let back = round_trip(device, strict, &no_rows);
        assert_eq!(back.as_list::<i32>().value_offsets(), [0]);

        let back = round_trip(device, strict, &one_empty_row.finish());
        let outer = back.as_list::<i32>();
        assert_eq!(outer.value_offsets(), [0, 0]);
        assert_eq!(outer.values().as_list::<i32>().value_offsets(), [0]);
    });
}

#[test]
fn an_empty_column_without_offsets_gains_its_one_offset() {
    let nothing = Buffer::from_vec(Vec::<i32>::new());
    let source = ArrayData::builder(DataType::Utf8).buffers(vec![nothing.clone(), nothing]);
    let source = make_array(source.build().unwrap());
    with_device(standard(), |device, strict| {
        let back = round_trip(device, strict, &source);
        assert_eq!(back.as_string::<i32>().value_offsets(), [0]);
    });
}

#[test]
fn an_empty_batch_does_not_end_the_table() {
    let all = every_layout(1, 5);
    let sources = [all.slice(0, 2), all.slice(2, 0), all.slice(2, 3)];
    with_device(standard(), |device, _| {
        let table = device.upload(&sources).unwrap();
        assert_eq!(table.num_rows(), 5);
        assert_same_batches(&device.download(&table).unwrap(), &sources);
    });
}

#[test]
fn a_table_may_have_no_batches() {
    let schema = every_layout(1, 0).schema();
    with_device(standard(), |device, _| {
        let table = DeviceTable::try_new(schema.clone(), vec![]).unwrap();
        assert_eq!(table.schema(), &schema);
        assert_eq!((table.num_rows(), table.bytes()), (0, 0));
        assert!(device.download(&table).unwrap().is_empty());

        let table = device.upload(&Vec::<RecordBatch>::new()).unwrap();
        assert!(device.download(&table).unwrap().is_empty());
    });
}

#[test]
fn every_layout_comes_back_with_no_rows_and_with_only_nulls() {
    with_device(standard(), |device, strict| {
        for data_type in layouts() {
            round_trip(device, strict, &new_empty_array(&data_type));
            round_trip(device, strict, &new_null_array(&data_type, 70));
        }
    });
}

#[test]
fn a_union_of_no_variants_comes_back() {
    with_device(standard(), |device, strict| {
        for mode in [UnionMode::Sparse, UnionMode::Dense] {
            let data_type = DataType::Union(UnionFields::empty(), mode);
            round_trip(device, strict, &new_empty_array(&data_type));
        }
    });
}

#[test]
fn empty_strings_have_offsets_and_no_payload() {
    let source = StringArray::from(vec![""; 100]);
    with_device(standard(), |device, strict| {
        round_trip(device, strict, &source);
        assert!(device.upload(&source).unwrap().buffers()[1].is_empty());
    });
}

#[test]
fn rows_without_bytes_need_no_memory_and_no_copy() {
    let rows = 1 << 40;
    let source = batch_of([
        Arc::new(NullArray::new(rows)) as ArrayRef,
        Arc::new(StructArray::new_empty_fields(rows, None)),
    ]);
    with_device(standard(), |device, strict| {
        strict.reset_counts();
        let back = device.download(&device.upload(&source).unwrap()).unwrap();
        assert_eq!(back.schema(), source.schema());
        assert!(back.columns().iter().all(|column| column.len() == rows));
        for call in [Call::Allocate, Call::CopyToDevice, Call::CopyToHost] {
            assert_eq!(strict.count(call), 0, "{call:?}");
        }
    });
}
