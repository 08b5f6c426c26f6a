//! A struct that breaks the interface's rules is an error, and is released all the same.

use std::ffi::c_char;
use std::ptr;
use std::sync::Arc;

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::types::Int8Type;
use arrow_array::{
    DictionaryArray, Int32Array, Int64Array, RecordBatch, RecordBatchIterator, StringArray,
};
use arrow_schema::ffi::FFI_ArrowSchema;
use arrow_schema::{DataType, Field, Schema};
use pinframe::{ArrowDeviceArray, ArrowDeviceArrayStream, Error};

use crate::structs::{CDeviceArray, reimport};
use crate::support::rig::standard;
use crate::support::samples::batch_of;
use crate::{assert_refused, eventually, with_device};

fn sample() -> RecordBatch {
    batch_of([
        Arc::new(Int64Array::from(vec![Some(1), None])) as _,
        Arc::new(StringArray::from(vec!["a", "bc"])) as _,
        Arc::new(DictionaryArray::<Int8Type>::from_iter(["x", "y"])) as _,
    ])
}

#[test]
fn each_broken_field_of_an_array_is_named() {
    type Change = fn(&mut CDeviceArray);
    let cases: [(Change, &str); 17] = [
        (|root| root.array.length = -1, "negative"),
        (|root| root.array.child(0).offset = -1, "column \"c0\""),
        (|root| root.array.child(0).offset = i64::MAX, "too large"),
        (|root| root.array.child(0).length = i64::MAX / 2, "malformed"),
        (|root| root.array.length = 3, "too few for 3"),
        (|root| root.array.n_children = 2, "children"),
        (|root| root.array.n_children = -1, "children"),
        (|root| root.array.children = ptr::null_mut(), "children"),
        (|root| root.array.child(2).dictionary = ptr::null_mut(), "dictionary"),
        (|root| root.array.child(1).n_buffers = 2, "column \"c1\""),
        (|root| root.array.child(1).buffers = ptr::null_mut(), "buffers do not fit"),
        (|root| *root.array.child(0).buffer(1) = 0, "is null"),
        (|root| *root.array.child(1).buffer(2) = 0, "is null"),
        (|root| *root.array.child(0).buffer(0) = 0, "no validity"),
        (|root| root.array.child(0).null_count = 3, "null count"),
        (|root| root.device_type = 4, "type 4"),
        (|root| (root.device_type, root.device_id) = (2, 99), "cuda:99"),
    ];
    with_device(standard(), |device, _| {
        let resident = device.upload(&sample()).unwrap();
        for (change, words) in cases {
            assert_refused(reimport(device, &resident, change), words);
        }
        let release_child = |root: &mut CDeviceArray| {
            let child = root.array.child(1);
            // SAFETY: the child is live, and its parent skips a released one.
            unsafe { child.release.unwrap()(child) };
        };
        assert_refused(reimport(device, &resident, release_child), "released");
        let with_null_rows = |root: &mut CDeviceArray| {
            (root.array.null_count, *root.array.buffer(0)) = (-1, *root.array.child(0).buffer(0));
        };
        assert_refused(reimport(device, &resident, with_null_rows), "null rows");
        drop(resident);
        eventually("each was released", || device.statistics().device.used == 0);
    });
}

#[test]
fn bad_offsets_and_hidden_nulls_are_found() {
    with_device(standard(), |device, _| {
        let resident = device.upload(&sample()).unwrap();
        let with_offsets = |offsets: [i32; 3], words| {
            let offsets = device.upload(&Int32Array::from(offsets.to_vec())).unwrap();
            let point = |it: &mut CDeviceArray| {
                *it.array.child(1).buffer(1) = offsets.buffers()[0].address()
            };
            assert_refused(
                reimport(device, &resident, point).and_then(|it| device.download(&it)),
                words,
            );
        };
        with_offsets([0, 1, -3], "negative");
        with_offsets([0, 9, 3], "column \"c1\" is not valid");

        let strict_schema = Schema::new(vec![Field::new("c0", DataType::Int64, false)]);
        let schema = FFI_ArrowSchema::try_from(strict_schema).unwrap();
        for (rows, is_valid) in [(1, true), (2, false)] {
            let first_rows = resident.project(&[0]).unwrap().slice(0, rows).unwrap();
            // SAFETY: it is an export, of the same layout.
            let imported = unsafe {
                device.import_batch(device.export_batch(&first_rows).unwrap().0, &schema)
            };
            assert_eq!(imported.is_ok(), is_valid, "{imported:?}");
        }
    });
}

#[test]
fn a_broken_schema_is_an_error_and_no_panic() {
    let of = |format, children| FFI_ArrowSchema::try_new(format, children, None).unwrap();
    let deep = (0..200).fold(of("l", vec![]), |item, _| of("+l", vec![item]));
    let mut unnamed = of("l", vec![]);
    with_device(standard(), |device, _| {
        let column = device.upload(&Int64Array::from(vec![1])).unwrap();
        // SAFETY: it is an export, and no schema lets it be read.
        let import =
            |schema: &_| unsafe { device.import_column(device.export_column(&column)?.0, schema) };
        assert_refused(import(&FFI_ArrowSchema::empty()), "released");
        assert_refused(import(&of("+l", vec![])), "do not fit");
        assert_refused(import(&of("+r", vec![of("i", vec![])])), "do not fit");
        assert_refused(import(&of("?", vec![])), "not supported");
        assert_refused(import(&of("w:-1", vec![])), "no array has its type");
        assert!(matches!(import(&deep), Err(Error::NestingTooDeep { .. })));
        let format = (&raw mut unnamed).cast::<*const c_char>();
        for text in [ptr::null(), c"\xFF".as_ptr()] {
            // SAFETY: the format is the first field, and is put back.
            unsafe {
                let own = format.replace(text);
                assert_refused(import(&*format.cast()), "format");
                format.write(own);
            }
        }
        // SAFETY: they hold nothing.
        unsafe {
            assert_refused(device.import_column(ArrowDeviceArray::empty(), &unnamed), "released");
            assert_refused(device.import_stream(ArrowDeviceArrayStream::empty()), "released");
        }
    });
}

#[test]
fn a_column_that_nests_too_deep_is_called_by_its_own_name() {
    let nested = (0..70).fold(DataType::Int64, |item, _| DataType::new_list(item, true));
    let field = Field::new("deep", nested, true);
    let of_field = FFI_ArrowSchema::try_from(&field).unwrap();
    let schema = Arc::new(Schema::new(vec![Field::new("flat", DataType::Int64, true), field]));
    let of_batch = FFI_ArrowSchema::try_from(&*schema).unwrap();
    with_device(standard(), |device, _| {
        let column = device.upload(&Int64Array::from(vec![1])).unwrap();
        let array = || device.export_column(&column).unwrap().0;
        let empty = RecordBatch::new_empty(schema.clone());
        let reader = RecordBatchIterator::new([Ok(empty.clone())], schema.clone());
        let no_batches: [pinframe::DeviceBatch; 0] = [];
        // SAFETY: they are exports, and no schema lets them be read.
        let results = unsafe {
            [
                device.upload(&empty).map(drop),
                device.upload_c_stream(FFI_ArrowArrayStream::new(Box::new(reader))).map(drop),
                device.import_column(array(), &of_field).map(drop),
                device.import_column(array(), &of_batch).map(drop),
                device.import_batch(array(), &of_batch).map(drop),
                device.import_stream(device.export_stream(schema.clone(), no_batches)).map(drop),
            ]
        };
        for result in results {
            assert_refused(result, "column \"deep\" nests deeper");
        }
    });
}
