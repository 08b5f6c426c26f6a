//! Dictionaries are shared where they can be, and become their union where they differ.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, BooleanArray, DictionaryArray, Int8Array, RecordBatch, StringArray};
use arrow_schema::{Field, Schema};
use pinframe::{Device, DeviceColumn, DeviceTable, Error};

use crate::support::inputs::{shared, sliced_column};
use crate::support::on_standard_device;
use crate::support::oracle::assert_same_array;
use crate::support::rows::Rows;
use crate::support::schemas::{KEY_TYPES, dictionary, layouts};
use crate::support::seeds::{on_failure, seeded};

fn words(keys: &[i8], values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    let values = shared(StringArray::from_iter_values(values));
    shared(DictionaryArray::new(Int8Array::from(keys.to_vec()), values))
}

fn numbered(numbers: Range<i32>) -> ArrayRef {
    words(&[0, 27], numbers.map(|number| number.to_string()))
}

/// Each chunk is a batch of its own upload, with one column named `x`.
fn table_of(device: &Device, chunks: &[ArrayRef], ordered: bool) -> DeviceTable {
    let field = Field::new("x", chunks[0].data_type().clone(), true).with_dict_is_ordered(ordered);
    let schema = Arc::new(Schema::new(vec![field]));
    let upload = |chunk: &ArrayRef| {
        device.upload(&RecordBatch::try_new(schema.clone(), vec![chunk.clone()]).unwrap()).unwrap()
    };
    DeviceTable::try_new(schema.clone(), chunks.iter().map(upload).collect()).unwrap()
}

/// Checks the rows of the joined chunks, and gives their dictionary.
#[track_caller]
fn union_of(device: &Device, chunks: &[ArrayRef], ordered: bool) -> Vec<String> {
    let joined = device.contiguous(&table_of(device, chunks, ordered)).unwrap();
    let back = device.download(&joined).unwrap();
    Rows::of_arrays(chunks).assert_in_batch(&back);
    assert_eq!(back.schema().field(0).dict_is_ordered(), Some(ordered));
    let values = back.column(0).as_any_dictionary().values().as_string::<i32>();
    values.iter().flatten().map(String::from).collect()
}

#[track_caller]
fn assert_refused(device: &Device, chunks: &[ArrayRef], ordered: bool, why: &str) {
    let table = table_of(device, chunks, ordered);
    let rows = Int8Array::from_iter_values(0..table.num_rows() as i8);
    let taken = device.take(&table, &device.upload(&rows).unwrap());
    for result in [device.concat(table.batches()), device.contiguous(&table), taken] {
        assert_fails!(
            result,
            Error::CannotMerge { column, reason, .. } if column == "x" && reason.contains(why)
        );
    }
    // A filter joins nothing.
    let mask = BooleanArray::from_iter((0..table.num_rows()).map(|row| row != 1));
    let kept = device.filter(&table, &device.upload(&mask).unwrap()).unwrap();
    Rows::of_arrays(chunks).filter(&mask).assert_in(&device.download(&kept).unwrap());
}

#[test]
fn a_union_lists_values_in_order_of_first_appearance() {
    let mut chunks = vec![words(&[1, 0], ["a", "b", "unused"]), words(&[0, 1, 1], ["c", "a"])];
    chunks.extend((0..140).map(|_| words(&[1], ["b", "c"])));
    on_standard_device(|device| {
        assert_eq!(union_of(device, &chunks, false), ["a", "b", "unused", "c"]);
    });
}

#[test]
fn keys_may_fill_their_type_but_not_pass_it() {
    on_standard_device(|device| {
        assert_eq!(union_of(device, &[numbered(0..100), numbered(100..128)], false).len(), 128);
        assert_refused(device, &[numbered(0..100), numbered(100..129)], false, "keys");
    });
}

#[test]
fn ordered_dictionaries_may_grow_but_not_disagree() {
    let (short, long) = (words(&[1], ["low", "high"]), words(&[2, 0], ["low", "high", "top"]));
    on_standard_device(|device| {
        for chunks in [[short.clone(), long.clone()], [long, short.clone()]] {
            assert_eq!(union_of(device, &chunks, true), ["low", "high", "top"]);
        }
        assert_refused(device, &[short, words(&[0], ["high", "low"])], true, "ordered");
    });
}

#[test]
fn differing_dictionaries_of_every_layout_join_as_in_a_merged_upload() {
    on_standard_device(|device| {
        let random = &mut seeded(0);
        // Int8 cannot name two dictionaries of up to 100 values.
        for (values, key) in layouts().into_iter().zip(KEY_TYPES[1..].iter().cycle()) {
            let data_type = dictionary(key.clone(), values);
            let _note = on_failure(format!("with {data_type}"));
            let [one, other] = [(); 2].map(|()| sliced_column(device, random, &data_type, 50));
            let (chunks, columns): (Vec<_>, Vec<_>) = [one.clone(), other, one].into_iter().unzip();
            let back = device.download(&device.concat(&columns).unwrap()).unwrap();
            Rows::of_arrays(&chunks).assert_in_array(back.clone());
            let merged = device.download(&device.upload_merged(&chunks).unwrap()).unwrap();
            assert_same_array(
                back.as_any_dictionary().values(),
                merged.as_any_dictionary().values(),
            );
        }
    });
}

#[test]
fn results_share_the_values_of_one_dictionary() {
    let address = |column: &DeviceColumn| column.children()[0].buffers()[1].address();
    on_standard_device(|device| {
        let column = device.upload(&numbered(0..100)).unwrap();
        let downloads = device.statistics().downloads;
        let joined = device.concat(&[column.clone(), column.slice(1, 1).unwrap()]);
        assert_eq!(device.statistics().downloads, downloads);
        let taken = device.take(&column, &device.upload(&Int8Array::from(vec![1])).unwrap());
        let mask = device.upload(&BooleanArray::from(vec![false, true])).unwrap();
        let own = device.contiguous(&column.slice(1, 1).unwrap());
        for result in [joined, taken, device.filter(&column, &mask), own] {
            assert_eq!(address(&result.unwrap()), address(&column));
        }
    });
}

#[test]
fn a_take_minds_only_the_dictionaries_of_the_batches_that_it_reads() {
    on_standard_device(|device| {
        let batch = |names: Range<u32>| {
            RecordBatch::try_from_iter([("word", words(&[99], names.map(|n| n.to_string())))])
                .unwrap()
        };
        let table = device.upload(&[batch(0..100), batch(100..200)]).unwrap();
        let second = device.upload(&Int8Array::from(vec![1])).unwrap();
        assert_eq!(
            device.download(&device.take(&table, &second).unwrap()).unwrap(),
            batch(100..200)
        );
    });
}

fn with_a_null(is_ordered: bool) -> RecordBatch {
    let values = shared(StringArray::from(vec!["low", "high"]));
    let grades = shared(DictionaryArray::new(Int8Array::from(vec![Some(1), None]), values));
    let field =
        Field::new("grade", grades.data_type().clone(), true).with_dict_is_ordered(is_ordered);
    RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![grades]).unwrap()
}

#[test]
fn a_fill_extends_a_shared_dictionary_once() {
    on_standard_device(|device| {
        let table = device.upload(&vec![with_a_null(false); 50]).unwrap();
        let filled = device.fill_null(&table, "none").unwrap();
        assert_eq!(device.statistics().downloads.transfers, 1);
        for batch in device.download(&filled).unwrap() {
            assert_same_array(batch.column(0), &words(&[1, 2], ["low", "high", "none"]));
        }
    });
}

#[test]
fn a_fill_adds_no_category_to_an_ordered_dictionary() {
    on_standard_device(|device| {
        let grades = device.upload(&with_a_null(true)).unwrap();
        let filled = device.download(&device.fill_null(&grades, "low").unwrap()).unwrap();
        assert_same_array(filled.column(0), &words(&[1, 0], ["low", "high"]));
        assert!(matches!(device.fill_null(&grades, "none"), Err(Error::InvalidArgument { .. })));
    });
}
