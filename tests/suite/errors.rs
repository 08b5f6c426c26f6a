//! Bad requests get typed errors, and leave the device as it was.

use std::sync::Arc;

use arrow_array::{ArrayRef, DictionaryArray, Int8Array, ListArray, RecordBatch, StructArray};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{Field, Schema};
use pinframe::{DeviceSelector, DeviceTable, Error, MAX_NESTING};

use crate::support::oracle::assert_same_batch;
use crate::support::rig::{miniature, standard, with_device};
use crate::support::samples::{batch_of, integers, nullable_integers, round_trip_batch};

fn in_list(inner: ArrayRef) -> ArrayRef {
    let item = Arc::new(Field::new_list_field(inner.data_type().clone(), true));
    let offsets = OffsetBuffer::from_lengths([inner.len()]);
    Arc::new(ListArray::new(item, offsets, inner, None))
}

fn in_struct(inner: ArrayRef) -> ArrayRef {
    Arc::new(StructArray::try_from(vec![("inner", inner)]).unwrap())
}

fn in_dictionary(inner: ArrayRef) -> ArrayRef {
    Arc::new(DictionaryArray::new(Int8Array::from(vec![0]), inner))
}

/// A batch whose second column, `deep`, has that many levels.
fn nested(levels: usize, wrap: fn(ArrayRef) -> ArrayRef) -> RecordBatch {
    let deep = (1..levels).fold(integers(1, 8), |inner, _| wrap(inner));
    RecordBatch::try_from_iter([("flat", integers(2, 8)), ("deep", deep)]).unwrap()
}

#[test]
fn nesting_at_the_limit_comes_back() {
    with_device(standard(), |device, _| {
        for wrap in [in_list, in_struct, in_dictionary] {
            let source = nested(MAX_NESTING, wrap);
            let back = device.download(&device.upload(&source).unwrap()).unwrap();
            assert_same_batch(&back, &source);
        }
    });
}

#[test]
fn nesting_past_the_limit_names_the_column_and_the_limit() {
    with_device(standard(), |device, strict| {
        strict.reset_counts();
        for wrap in [in_list, in_struct, in_dictionary] {
            for levels in [MAX_NESTING + 1, 500] {
                let source = nested(levels, wrap);
                let error = device.upload(&source).unwrap_err();
                let Error::NestingTooDeep { column, limit, .. } = &error else {
                    panic!("{error:?}");
                };
                assert_eq!((column.as_str(), *limit), ("deep", MAX_NESTING));
                assert!(error.to_string().contains(&MAX_NESTING.to_string()));

                let alone = device.upload(source.column(1)).unwrap_err();
                assert!(matches!(alone, Error::NestingTooDeep { .. }), "{alone:?}");
            }
        }
        assert_eq!(strict.total(), 0);
    });
}

#[test]
fn batches_of_different_schemas_name_the_odd_one() {
    let usual = nullable_integers(2, 5);
    let renamed = RecordBatch::try_from_iter([("c0", integers(1, 8)), ("other", integers(2, 8))]);
    let annotated = Schema::clone(&usual.schema()).with_metadata([("only", "here")]);
    let odd_ones = [
        nullable_integers(3, 5),
        batch_of([integers(1, 8), in_list(integers(2, 8))]),
        renamed.unwrap(),
        usual.clone().with_schema(annotated.into()).unwrap(),
    ];
    with_device(standard(), |device, _| {
        for odd in odd_ones {
            let sources = [usual.clone(), usual.clone(), odd];
            let batches = sources.iter().map(|s| device.upload(s).unwrap()).collect();
            let gathered = DeviceTable::try_new(usual.schema(), batches);
            for error in [device.upload(&sources), gathered].map(Result::unwrap_err) {
                let named = matches!(error, Error::SchemaMismatch { batch: 2, .. });
                assert!(named, "{error:?}");
            }
            assert_eq!(device.statistics().device.used, 0);
        }
    });
}

#[test]
fn columns_come_down_only_through_their_own_device() {
    let source = nullable_integers(2, 100);
    with_device(miniature(), |device, strict| {
        with_device(miniature(), |other, _| {
            let foreign = other.upload(&source).unwrap();
            let batches = vec![device.upload(&source).unwrap(), foreign.clone()];
            let mixed = DeviceTable::try_new(source.schema(), batches);
            for error in [
                device.download(&foreign).unwrap_err(),
                device.download(&foreign.columns()[0]).unwrap_err(),
                mixed.and_then(|table| device.download(&table)).unwrap_err(),
            ] {
                assert!(matches!(error, Error::WrongDevice { .. }), "{error:?}");
            }
            assert_same_batch(&other.clone().download(&foreign).unwrap(), &source);
        });
        round_trip_batch(device, strict, &source);
    });
}

#[test]
fn impossible_settings_are_named() {
    for (builder, name) in [
        (standard().streams(0), "streams"),
        (standard().threads(0), "threads"),
        (standard().staging_bytes(0), "staging_bytes"),
    ] {
        let error = builder.build().unwrap_err();
        let named = matches!(&error, Error::InvalidSetting { setting, .. } if *setting == name);
        assert!(named, "{error:?}");
    }
}

#[test]
fn a_misspelt_device_is_quoted() {
    for text in ["gpu", "cuda:", "cuda:-1", "cuda:x", "host:0"] {
        let error = text.parse::<DeviceSelector>().unwrap_err();
        assert!(matches!(error, Error::InvalidSetting { .. }), "{error:?}");
        assert!(error.to_string().contains(text), "{error}");
    }
}
