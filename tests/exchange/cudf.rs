//! The form that cuDF takes, held to the rules of its `from_arrow_device`.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt8Type;
use arrow_array::*;
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::DataType::{self, *};
use arrow_schema::{Field, Schema};
use pinframe::{Device, DeviceColumn, Error};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::structs::reimport;
use crate::support::arrays::{self, window};
use crate::support::oracle::assert_same_array;
use crate::support::rig::standard;
use crate::support::samples::{all_buffers, batch_of, schema_of};
use crate::support::schemas::{dictionary, layouts};
use crate::support::seeds::{Random, for_each_seed, on_failure, seeded};
use crate::{assert_refused, with_device};

fn assert_counted_and_padded(column: &DeviceColumn) {
    assert!(column.null_count().is_some(), "{}", column.data_type());
    assert!(column.validity().is_none_or(|bits| bits.address() % 64 == 0));
    column.children().iter().for_each(assert_counted_and_padded);
}

fn with_keys(count: usize) -> ArrayRef {
    let keys = UInt8Array::from_iter(
        [None].into_iter().chain((0..count).rev().map(|key| Some(key as u8))),
    );
    let values = Int64Array::from_iter_values(0..count as i64);
    Arc::new(DictionaryArray::<UInt8Type>::new(keys, Arc::new(values)))
}

#[test]
fn large_lists_narrow_at_any_depth_and_nulls_are_counted() {
    let nested = |list: fn(DataType, bool) -> DataType| {
        Struct(vec![Field::new("lists", list(list(Utf8View, true), true), true)].into())
    };
    let (from, to) = (nested(DataType::new_large_list), nested(DataType::new_list));
    with_device(standard(), |device, _| {
        let source = arrays::batch(&mut seeded(1), &schema_of([from, Float64]), 200);
        let resident = device.upload(&source).unwrap();
        for resident in [reimport(device, &resident, |_| {}).unwrap(), resident] {
            let converted = device.for_cudf(&resident.slice(3, 150).unwrap()).unwrap();
            converted.columns().iter().for_each(assert_counted_and_padded);
            let [ours, theirs] =
                [&resident, &converted].map(|it| it.columns()[1].buffers()[0].address());
            assert_eq!(ours, theirs);
            let back = device.download(&converted).unwrap();
            assert!(
                **back.column(0)
                    == *arrow_cast::cast(&source.column(0).slice(3, 150), &to).unwrap()
            );
            assert_same_array(back.column(1), &source.column(1).slice(3, 150));
        }
    });
}

#[test]
fn unsigned_keys_widen_only_where_a_dictionary_needs_it() {
    with_device(standard(), |device, _| {
        for (counts, keys) in [([5, 128], Int8), ([5, 129], Int16), ([256, 5], Int16)] {
            let sources = counts.map(|count| batch_of([with_keys(count)]));
            let converted = device.for_cudf(&device.upload(&sources).unwrap()).unwrap();
            for (back, source) in device.download(&converted).unwrap().iter().zip(&sources) {
                let expected = arrow_cast::cast(source.column(0), &dictionary(keys.clone(), Int64));
                assert!(*back.column(0) == expected.unwrap());
            }
        }
    });
}

#[test]
fn a_column_that_cudf_has_no_type_for_is_named() {
    with_device(standard(), |device, _| {
        let mut taken = Vec::new();
        for data_type in layouts().into_iter().chain([DataType::new_list(Float16, true), Date64]) {
            let source = arrays::batch(&mut seeded(1), &schema_of([Int8, data_type.clone()]), 0);
            match device.for_cudf(&device.upload(&source).unwrap()) {
                Ok(_) => taken.push(data_type.to_string()),
                refused => drop(assert_refused(refused, "column \"c1\" cannot be converted")),
            }
        }
        let names: Vec<_> = taken.iter().map(|name| name.split('(').next().unwrap()).collect();
        assert!(names.contains(&"LargeList") && names.contains(&"Utf8View"));
        let known =
            "Null Boolean Int8 Float64 Struct Utf8 LargeUtf8 Utf8View List LargeList Dictionary";
        assert!(names.iter().all(|name| known.split(' ').any(|known| known == *name)), "{names:?}");

        let values = Arc::new(Int64Array::from(vec![None]));
        let hidden = DictionaryArray::<UInt8Type>::new(UInt8Array::from(vec![0]), values);
        assert_refused(device.for_cudf(&device.upload(&hidden).unwrap()), "would ignore the nulls");
    });
}

#[test]
fn over_two_billion_items_are_refused_unless_a_slice_reaches_few() {
    const ITEMS: usize = 1 << 31;
    with_device(standard(), |device, _| {
        let (item, offsets) =
            (Field::new_list_field(Null, true), OffsetBuffer::from_lengths([ITEMS, 3]));
        let lists =
            LargeListArray::new(item.into(), offsets, Arc::new(NullArray::new(ITEMS + 3)), None);
        let resident = device.upload(&lists).unwrap();
        assert!(matches!(device.for_cudf(&resident), Err(Error::TooLarge { .. })));
        let last = device.for_cudf(&resident.slice(1, 1).unwrap()).unwrap();
        assert_eq!(
            (last.data_type(), last.children()[0].len()),
            (&DataType::new_list(Null, true), 3)
        );
    });
}

#[test]
fn an_extension_type_is_refused_unless_its_storage_reads_the_same() {
    let tagged = |name, storage| {
        Field::new("x", storage, true).with_metadata([("ARROW:extension:name", name)])
    };
    with_device(standard(), |device, _| {
        let convert = |field: Field| {
            let empty = RecordBatch::new_empty(Schema::new(vec![field]).into());
            device.for_cudf(&device.upload(&empty).unwrap())
        };
        let period = tagged("pandas.period", Int64);
        for field in [Field::new_list("x", period.clone(), true), period] {
            let error = assert_refused(convert(field), "extension type \"pandas.period\"");
            assert!(matches!(error, Error::CannotConvert { column, .. } if column == "x"));
        }
        assert_eq!(convert(tagged("arrow.json", Utf8)).unwrap().columns()[0].data_type(), &Utf8);
    });
}

/// Holds each level to cuDF's rules. It reads the buffers themselves, since a download may compact a slice.
fn assert_keeps_the_rules(device: &Device, column: &DeviceColumn) {
    let nulls_of = |column: &DeviceColumn| device.download(column).unwrap().logical_nulls();
    let nulls = nulls_of(column);
    let null_rows =
        || (0..column.len()).filter(|&row| nulls.as_ref().is_some_and(|it| it.is_null(row)));
    assert_eq!(column.null_count(), Some(null_rows().count()));
    match column.data_type() {
        Struct(fields) => {
            for index in 0..fields.len() {
                let field = nulls_of(&column.sliced_child(index).unwrap());
                assert!(null_rows().all(|row| field.as_ref().is_some_and(|it| it.is_null(row))));
            }
        }
        Utf8 | LargeUtf8 | List(_) if !column.is_empty() => {
            let offset_type = if *column.data_type() == LargeUtf8 { Int64 } else { Int32 };
            let offsets = device.column_builder(&offset_type, column.offset() + column.len() + 1);
            let offsets = offsets.buffer(column.buffers()[0].clone()).build().unwrap();
            let offsets = arrow_cast::cast(&device.download(&offsets).unwrap(), &Int64).unwrap();
            let offsets = offsets.as_primitive::<types::Int64Type>().values();
            assert!(column.offset() > 0 || offsets[0] == 0, "the first offset is {}", offsets[0]);
            let offsets = &offsets[column.offset()..];
            assert!(null_rows().all(|row| offsets[row] == offsets[row + 1]), "a null is not empty");
        }
        _ => {}
    }
    for child in column.children() {
        assert_eq!(child.offset(), 0);
        assert_keeps_the_rules(device, child);
    }
}

fn type_for_cudf(random: &mut Random, depth: usize) -> DataType {
    let leaves = [Null, Boolean, Int16, Utf8, LargeUtf8, Utf8View];
    let mut child = |name| Field::new(name, type_for_cudf(random, depth - 1), true);
    if depth == 0 {
        return leaves.choose(random).unwrap().clone();
    }
    let (one, other) = (child("a"), child("b"));
    match random.random_range(0..4) {
        0 => List(one.into()),
        1 => LargeList(one.into()),
        _ => Struct(vec![one, other].into()),
    }
}

#[test]
fn null_structs_have_null_fields_and_null_lists_and_strings_are_empty() {
    with_device(standard(), |device, _| {
        for_each_seed(150, |random| {
            let depth = random.random_range(0..=3);
            let data_type = type_for_cudf(random, depth);
            let _note = on_failure(format!("with {data_type}"));
            let (start, len) = window(random, 70);
            let whole = device.upload(&arrays::array(random, &data_type, 70)).unwrap();
            let slice = whole.slice(start, len).unwrap();

            // A new bitmap hides rows that have something under them, and gives the children offsets.
            let mask: BooleanArray =
                (0..len).map(|_| random.random_bool(0.9).then_some(true)).collect();
            let mask = device.all_valid(&[&slice, &device.upload(&mask).unwrap()]).unwrap();
            let masked = device.with_validity(&slice, &mask).unwrap();
            for column in [whole, slice, masked] {
                let converted = device.for_cudf(&column).unwrap();
                assert_counted_and_padded(&converted);
                assert_keeps_the_rules(device, &converted);
                let expected = device.download(&column).unwrap();
                let expected = arrow_cast::cast(&expected, converted.data_type()).unwrap();
                assert_same_array(&device.download(&converted).unwrap(), &expected);

                let again = device.for_cudf(&converted).unwrap();
                assert_eq!(addresses(&again), addresses(&converted));
            }
        });
    });
}

fn addresses(column: &DeviceColumn) -> Vec<u64> {
    all_buffers(column).iter().map(|buffer| buffer.address()).collect()
}

#[test]
fn a_null_struct_costs_its_fields_only_a_bitmap_and_a_shared_dictionary_is_mended_once() {
    let nulls = || Some(NullBuffer::from(vec![true, false, true]));
    let record = |values: ArrayRef, nulls| {
        let field = Field::new("x", values.data_type().clone(), false);
        Arc::new(StructArray::new(vec![field].into(), vec![values], nulls))
    };
    let lists = ListArray::new(
        Field::new_list_field(Int64, true).into(),
        OffsetBuffer::from_lengths([1, 1, 1]),
        Arc::new(Int64Array::from(vec![1, 2, 3])),
        nulls(),
    );
    let field = Field::new("x", lists.data_type().clone(), true);
    let values = StructArray::new(vec![field].into(), vec![Arc::new(lists)], None);
    let keys = DictionaryArray::new(Int8Array::from(vec![2, 1, 0]), Arc::new(values));
    let source = batch_of([
        record(Arc::new(Int64Array::from(vec![1, 2, 3])), nulls()) as ArrayRef,
        record(Arc::new(keys), nulls()),
    ]);
    with_device(standard(), |device, _| {
        let table = device.upload(&[source.clone(), source.clone()]).unwrap();
        let converted = device.for_cudf(&table).unwrap();
        let [one, other] = [0, 1].map(|batch| converted.batches()[batch].columns());
        for (column, source) in one.iter().zip(source.columns()) {
            assert_keeps_the_rules(device, column);
            assert_same_array(&device.download(column).unwrap(), source);
        }
        let values = |columns: &[DeviceColumn]| columns[0].children()[0].buffers()[0].address();
        assert_eq!(values(one), values(table.batches()[0].columns()));
        let dictionary =
            |columns: &[DeviceColumn]| addresses(&columns[1].children()[0].children()[0]);
        assert_eq!(dictionary(one), dictionary(other));
    });
}
