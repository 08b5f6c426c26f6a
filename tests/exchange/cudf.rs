//! The form that cuDF takes, held to the rules of its `from_arrow_device`.

use std::sync::Arc;

use arrow_array::types::UInt8Type;
use arrow_array::*;
use arrow_buffer::OffsetBuffer;
use arrow_schema::DataType::{self, *};
use arrow_schema::{Field, Schema};
use pinframe::{DeviceColumn, Error};

use crate::structs::reimport;
use crate::support::arrays;
use crate::support::oracle::assert_same_array;
use crate::support::rig::standard;
use crate::support::samples::{batch_of, schema_of};
use crate::support::schemas::{dictionary, layouts};
use crate::support::seeds::seeded;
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
