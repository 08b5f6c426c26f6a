//! Chunks land as one contiguous column, or the error says why they cannot.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int16Type};
use arrow_array::{
    Array, ArrayRef, DictionaryArray, Int8Array, Int16Array, Int64Array, ListArray, NullArray,
    RecordBatch, RecordBatchOptions, RunArray, StringArray, StringViewArray,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field, Schema};
use pinframe::testing::{Call, Fault, Strict};
use pinframe::{Device, DeviceBuilder, Error};
use rand::Rng;

use crate::support::arrays::{self, row_count, window};
use crate::support::image::assert_holds;
use crate::support::oracle::{Keys, compare_rows};
use crate::support::rig::{miniature, standard, with_device};
use crate::support::samples::{batch_of, nullable_integers};
use crate::support::schemas;
use crate::support::seeds::for_each_seed;

#[track_caller]
fn assert_joins(merged: &ArrayRef, chunks: &[ArrayRef]) {
    merged.to_data().validate_full().unwrap();
    let mut start = 0;
    for chunk in chunks {
        let verdict = compare_rows(
            Keys::LookedUp,
            &merged.slice(start, chunk.len()).to_data(),
            &chunk.to_data(),
        );
        assert_eq!(verdict, Ok(()), "from row {start} of {}", merged.data_type());
        start += chunk.len();
    }
    assert_eq!(merged.len(), start);
}

#[track_caller]
fn merged(device: &Device, strict: &Strict, chunks: &[ArrayRef]) -> Result<ArrayRef, Error> {
    let resident = device.upload_merged(chunks)?;
    let back = device.download(&resident).unwrap();
    assert_joins(&back, chunks);
    assert_holds(strict, &resident, &back);
    Ok(back)
}

#[track_caller]
fn refusal(device: &Device, field: Field, chunks: &[ArrayRef]) -> String {
    let schema = Arc::new(Schema::new(vec![field]));
    let batch =
        |chunk: &ArrayRef| RecordBatch::try_new(schema.clone(), vec![chunk.clone()]).unwrap();
    let batches: Vec<_> = chunks.iter().map(batch).collect();
    let error = device.upload_merged(&batches).unwrap_err();
    assert!(matches!(&error, Error::CannotMerge { column, .. } if column == "x"), "{error:?}");
    assert_eq!(device.upload(&batches).unwrap().batches().len(), chunks.len());
    error.to_string()
}

fn words(keys: &[i8], values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    let values = Arc::new(StringArray::from_iter_values(values));
    Arc::new(DictionaryArray::new(Int8Array::from(keys.to_vec()), values))
}

fn random_chunks_merge(builder: DeviceBuilder) {
    const MOST_ROWS: usize = 120;
    let (mut refused, mut cases) = (0, 0);
    with_device(builder, |device, strict| {
        for_each_seed(400, |random| {
            let field = schemas::field(random, 5 * MOST_ROWS);
            let rows = row_count(random, MOST_ROWS);
            let parent = arrays::column(random, &field, rows);
            let chunk = |_| {
                let (start, rows) = window(random, parent.len());
                if random.random() {
                    parent.slice(start, rows)
                } else {
                    arrays::column(random, &field, rows)
                }
            };
            let chunks: Vec<_> = (0..1 + cases % 5).map(chunk).collect();
            cases += 1;
            if let Err(error) = merged(device, strict, &chunks) {
                assert!(matches!(error, Error::CannotMerge { .. }), "{error:?}");
                assert!(error.to_string().contains("dictionaries"), "{error}");
                refused += 1;
            }
        });
    });
    assert!(refused <= 1 + cases / 10, "{refused} of {cases} were refused");
}

#[test]
fn random_chunks() {
    random_chunks_merge(standard());
}

#[test]
fn random_chunks_in_bulk() {
    random_chunks_merge(miniature());
}

#[test]
fn a_thousand_batches_land_in_the_copies_of_one() {
    let whole = nullable_integers(3, 100_000);
    let batches: Vec<_> = (0..1000).map(|index| whole.slice(index * 100, 100)).collect();
    with_device(standard(), |device, strict| {
        drop(device.upload(&whole).unwrap());
        let (copies, bytes) =
            (strict.count(Call::CopyToDevice), device.statistics().uploads.bytes());
        let resident = device.upload_merged(&batches).unwrap();
        assert_eq!(strict.count(Call::CopyToDevice), 2 * copies);
        assert_eq!(device.statistics().uploads.bytes(), 2 * bytes);
        assert_eq!(device.download(&resident).unwrap(), whole);
    });
}

#[test]
fn batches_without_columns_add_up_their_rows() {
    let rows = |rows| {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(Arc::new(Schema::empty()), vec![], &options).unwrap()
    };
    with_device(standard(), |device, _| {
        assert_eq!(device.upload_merged(&[rows(2), rows(0), rows(3)]).unwrap().num_rows(), 5);
        let without_schema = device.upload_merged::<RecordBatch>(&[]);
        assert!(matches!(without_schema, Err(Error::CannotMerge { .. })), "{without_schema:?}");
    });
}

#[test]
fn chunks_of_different_types_or_none_are_refused() {
    let chunks =
        [Arc::new(Int64Array::from(vec![1])) as ArrayRef, Arc::new(Int8Array::from(vec![1]))];
    with_device(standard(), |device, _| {
        let error = device.upload_merged(&chunks).unwrap_err();
        assert!(error.to_string().contains("chunk 1 is Int8, not Int64"), "{error}");
        let error =
            device.upload_merged(&chunks.clone().map(|chunk| batch_of([chunk]))).unwrap_err();
        assert!(matches!(error, Error::SchemaMismatch { batch: 1, .. }), "{error:?}");
        assert!(matches!(device.upload_merged(&chunks[..0]), Err(Error::CannotMerge { .. })));
    });
}

#[test]
fn dictionaries_become_their_union() {
    let pair = [words(&[1, 0], ["a", "b", "unused"]), words(&[0, 1, 1], ["c", "a"])];
    let copies: Vec<_> = (0..300).map(|_| words(&[1], ["b", "c"])).collect();
    with_device(standard(), |device, strict| {
        let back = merged(device, strict, &[&pair[..], &copies].concat()).unwrap();
        let values = back.as_dictionary::<Int8Type>().values().as_string::<i32>();
        assert_eq!(values.iter().flatten().collect::<Vec<_>>(), ["a", "b", "unused", "c"]);
    });
}

#[test]
fn keys_may_fill_their_type_but_not_pass_it() {
    let numbered = |numbers: std::ops::Range<i32>| words(&[0, 27], numbers.map(|n| n.to_string()));
    with_device(standard(), |device, strict| {
        merged(device, strict, &[numbered(0..100), numbered(100..128)]).unwrap();
        let chunks = [numbered(0..100), numbered(100..129)];
        let message =
            refusal(device, Field::new("x", chunks[0].data_type().clone(), true), &chunks);
        assert!(message.contains("more values than its keys can name"), "{message}");
    });
}

#[test]
fn ordered_dictionaries_may_grow_but_not_disagree() {
    let first = words(&[1], ["low", "high"]);
    let field = Field::new("x", first.data_type().clone(), true).with_dict_is_ordered(true);
    let schema = Arc::new(Schema::new(vec![field.clone()]));
    let grown = [first.clone(), words(&[2], ["low", "high", "top"])];
    with_device(standard(), |device, _| {
        let batches =
            grown.clone().map(|chunk| RecordBatch::try_new(schema.clone(), vec![chunk]).unwrap());
        assert_joins(
            device.download(&device.upload_merged(&batches).unwrap()).unwrap().column(0),
            &grown,
        );
        let message = refusal(device, field, &[first, words(&[0], ["high", "low"])]);
        assert!(message.contains("ordered dictionaries differ"), "{message}");
    });
}

#[test]
fn offsets_and_run_ends_may_fill_their_type_but_not_pass_it() {
    let list = |items: usize| -> ArrayRef {
        let item = Arc::new(Field::new_list_field(DataType::Null, true));
        Arc::new(ListArray::new(
            item,
            OffsetBuffer::from_lengths([items]),
            Arc::new(NullArray::new(items)),
            None,
        ))
    };
    let run = |rows: i16| -> ArrayRef {
        Arc::new(
            RunArray::<Int16Type>::try_new(
                &Int16Array::from(vec![rows]),
                &Int64Array::from(vec![7]),
            )
            .unwrap(),
        )
    };
    with_device(standard(), |device, _| {
        let full = device.upload_merged(&[list(1 << 30), list((1 << 30) - 1)]).unwrap();
        assert_eq!(
            device.download(&full).unwrap().as_list::<i32>().value_offsets(),
            [0, 1 << 30, i32::MAX]
        );
        assert_eq!(device.upload_merged(&[run(i16::MAX - 1), run(1)]).unwrap().len(), 32_767);
        for chunks in [[list(1 << 30), list(1 << 30)], [run(i16::MAX), run(1)]] {
            let message =
                refusal(device, Field::new("x", chunks[0].data_type().clone(), true), &chunks);
            assert!(message.contains("overflow"), "{message}");
        }
    });
}

#[test]
fn slices_of_one_view_array_send_its_payload_once_and_as_it_is() {
    let whole = StringViewArray::from_iter_values((0..20_000).map(|row| format!("{row:030}")));
    let slices: Vec<ArrayRef> =
        (0..200).map(|index| Arc::new(whole.slice(index * 100, 100)) as _).collect();
    with_device(standard(), |device, strict| {
        let back = merged(device, strict, &slices).unwrap();
        assert_eq!(back.as_string_view().data_buffers(), whole.data_buffers());
    });
}

/// So many chunks take long enough to describe that the first columns are sent meanwhile.
#[test]
fn a_slow_description_still_lands_whole_or_names_all_that_it_needs() {
    let whole = nullable_integers(6, 20_000);
    let batches: Vec<_> = (0..10_000).map(|index| whole.slice(index * 2, 2)).collect();
    // Values and validity, each in units of 512 bytes.
    let needed = 6 * (160_256 + 2560);
    with_device(miniature().device_budget(needed), |device, _| {
        assert_eq!(device.download(&device.upload_merged(&batches).unwrap()).unwrap(), whole);
    });
    with_device(miniature().device_budget(needed / 2), |device, strict| {
        let Err(Error::OutOfMemory { asked, free, .. }) = device.upload_merged(&batches) else {
            panic!("it cannot fit")
        };
        assert_eq!((asked, free, device.statistics().device.used), (needed, needed / 2, 0));
        assert_ne!(strict.count(Call::Allocate), 0);
    });
}

#[test]
fn many_columns_go_ahead_and_a_refusal_still_names_all_that_they_need() {
    let wide = nullable_integers(2_000, 1_024);
    let mut needed = 0;
    with_device(standard(), |device, strict| {
        let resident = device.upload(&wide).unwrap();
        assert_eq!(strict.count(Call::Allocate), 8);
        needed = resident.bytes();
        assert_eq!(device.download(&resident).unwrap(), wide);
    });
    for is_the_driver_full in [false, true] {
        with_device(standard().device_budget(needed / 2), |device, strict| {
            if is_the_driver_full {
                strict.fail_every(Call::Allocate, Fault::OutOfMemory);
            }
            let Err(Error::OutOfMemory { asked, can_fit, .. }) = device.upload(&wide) else {
                panic!("it cannot fit")
            };
            assert!(asked >= needed && !can_fit);
            assert_eq!(device.statistics().device.used, 0);
        });
    }
}
