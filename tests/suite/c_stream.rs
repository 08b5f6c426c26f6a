//! The host Arrow C stream, for callers on another version of Arrow.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use arrow_array::cast::AsArray;
use arrow_array::ffi_stream::{FFI_ArrowArrayStream, RecordBatchStreamReader};
use arrow_array::types::Decimal128Type;
use arrow_array::{
    ArrayRef, FixedSizeBinaryArray, RecordBatch, RecordBatchIterator, RecordBatchReader,
    StructArray,
};
use arrow_buffer::Buffer;
use arrow_schema::{ArrowError, DataType, Schema, SchemaRef};
use pinframe::testing::Strict;
use pinframe::{Device, DeviceTable, Error, WhenShort};

use crate::support::MIB;
use crate::support::arrays::{self, row_count};
use crate::support::oracle::assert_same_batches;
use crate::support::rig::{miniature, standard, with_device};
use crate::support::samples::{
    assert_clean_in_the_end, batch_of, every_layout, integers, nullable_integers, round_trip_batch,
    schema_of,
};
use crate::support::schemas;
use crate::support::seeds::for_each_seed;

fn stream_of(
    schema: SchemaRef,
    items: impl IntoIterator<Item = Result<RecordBatch, ArrowError>>,
) -> FFI_ArrowArrayStream {
    let items: Vec<_> = items.into_iter().collect();
    FFI_ArrowArrayStream::new(Box::new(RecordBatchIterator::new(items, schema)))
}

fn upload(device: &Device, stream: FFI_ArrowArrayStream) -> Result<DeviceTable, Error> {
    // SAFETY: every stream here has batches with the layout of its schema.
    unsafe { device.upload_c_stream(stream) }
}

fn export(batches: &[RecordBatch]) -> FFI_ArrowArrayStream {
    stream_of(batches[0].schema(), batches.iter().cloned().map(Ok))
}

fn import(stream: FFI_ArrowArrayStream) -> (SchemaRef, Vec<RecordBatch>) {
    let reader = RecordBatchStreamReader::try_new(stream).unwrap();
    (reader.schema(), reader.map(Result::unwrap).collect())
}

#[test]
fn every_layout_goes_in_and_out_with_an_empty_batch_in_the_middle() {
    let all = every_layout(1, 5);
    let schema = Schema::clone(&all.schema()).with_metadata([("kept", "yes")]);
    let all = all.with_schema(schema.into()).unwrap();
    let sources = [all.slice(0, 2), all.slice(2, 0), all.slice(2, 3)];
    with_device(standard(), |device, _| {
        let table = upload(device, export(&sources)).unwrap();
        assert_same_batches(&device.download(&table).unwrap(), &sources);
        let (schema, back) = import(device.download_c_stream(&table).unwrap());
        assert_eq!(schema, all.schema());
        assert_same_batches(&back, &sources);
    });
}

#[test]
fn random_batches_go_in_and_out() {
    with_device(miniature(), |device, _| {
        for_each_seed(60, |random| {
            let schema = schemas::schema(random, 100);
            let sources = [(); 2].map(|()| {
                let rows = row_count(random, 100);
                arrays::batch(random, &schema, rows)
            });
            let table = upload(device, export(&sources)).unwrap();
            let (_, back) = import(device.download_c_stream(&table).unwrap());
            assert_same_batches(&back, &sources);
        });
    });
}

/// A stream that gives the buffers of `column` another type, to make what arrow-rs would not.
fn relabelled(column: ArrayRef, data_type: DataType) -> FFI_ArrowArrayStream {
    stream_of(schema_of([data_type]), [Ok(batch_of([column]))])
}

#[test]
fn a_decimal_buffer_aligned_to_only_eight_bytes_is_accepted() {
    let digits = Buffer::from_slice_ref([0_i64, 12_345, 0]).slice(8);
    assert_eq!(digits.as_ptr().addr() % 16, 8);
    let column = Arc::new(FixedSizeBinaryArray::new(16, digits, None));
    with_device(standard(), |device, _| {
        let table = upload(device, relabelled(column, DataType::Decimal128(5, 2)));
        let back = device.download(&table.unwrap()).unwrap();
        assert_eq!(back[0].column(0).as_primitive::<Decimal128Type>().values(), &[12_345]);
    });
}

/// Polars exports its Null columns so. An empty struct has the same one buffer.
#[test]
fn a_null_column_with_one_buffer_is_accepted() {
    let column = Arc::new(StructArray::new_empty_fields(1, None));
    with_device(standard(), |device, _| {
        let table = upload(device, relabelled(column, DataType::Null));
        let (_, back) = import(device.download_c_stream(&table.unwrap()).unwrap());
        assert_eq!(back[0].column(0).logical_null_count(), 1);
    });
}

#[test]
fn a_stream_of_no_batches_keeps_its_schema() {
    let schema = every_layout(1, 0).schema();
    with_device(standard(), |device, _| {
        let table = upload(device, stream_of(schema.clone(), []));
        let (back_schema, back) = import(device.download_c_stream(&table.unwrap()).unwrap());
        assert_eq!(back_schema, schema);
        assert!(back.is_empty());
    });
}

#[test]
fn a_producers_failure_is_passed_on_and_nothing_stays_on_the_device() {
    let source = nullable_integers(2, 100);
    let failure = ArrowError::ComputeError("the disk caught fire".into());
    with_device(standard(), |device, strict| {
        let stream = stream_of(source.schema(), [Ok(source.clone()), Err(failure)]);
        let error = upload(device, stream).unwrap_err();
        assert!(matches!(error, Error::Arrow { .. }), "{error:?}");
        assert!(error.to_string().contains("the disk caught fire"), "{error}");
        assert_eq!(device.statistics().device.used, 0);
        round_trip_batch(device, strict, &source);
    });
}

#[test]
fn a_released_stream_is_an_error() {
    with_device(standard(), |device, _| {
        let error = upload(device, FFI_ArrowArrayStream::empty());
        assert!(matches!(error, Err(Error::Arrow { .. })), "{error:?}");
    });
}

#[test]
fn an_upload_releases_the_stream_and_its_batches() {
    let source = nullable_integers(1, 100);
    let values = source.column(0).to_data().buffers()[0].clone();
    let stream = stream_of(source.schema(), [Ok(source)]);
    with_device(standard(), |device, _| {
        let _table = upload(device, stream).unwrap();
        assert_eq!(values.strong_count(), 1);
    });
}

#[test]
fn a_stream_outlives_its_device_and_may_be_dropped_half_read() {
    let sources = [nullable_integers(2, 100), nullable_integers(2, 7)];
    let strict = Strict::new();
    let stream = {
        let device = standard().strict(&strict).build().unwrap();
        device.download_c_stream(&device.upload(&sources).unwrap())
    };
    let mut reader = RecordBatchStreamReader::try_new(stream.unwrap()).unwrap();
    let first = reader.next().unwrap().unwrap();
    drop(reader);
    assert_same_batches(&[first], &sources[..1]);
    assert_clean_in_the_end(&strict);
}

#[test]
fn a_stream_that_outgrows_the_budget_is_refused_without_being_read_on() {
    let batch = batch_of([integers(0, MIB)]);
    for when_short in [WhenShort::Fail, WhenShort::WaitFor(Duration::from_secs(600))] {
        let (reads, schema) = (Arc::new(AtomicUsize::new(0)), batch.schema());
        let counter = reads.clone();
        let batches = vec![batch.clone(); 300].into_iter().map(move |batch| {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(batch)
        });
        let stream = FFI_ArrowArrayStream::new(Box::new(RecordBatchIterator::new(batches, schema)));
        with_device(standard().device_budget(8 * MIB), |device, _| {
            let error = upload(&device.when_short(when_short), stream).unwrap_err();
            assert!(matches!(error, Error::OutOfMemory { can_fit: false, .. }), "{error}");
            assert_eq!(reads.load(Ordering::Relaxed), 9);
        });
    }
}
