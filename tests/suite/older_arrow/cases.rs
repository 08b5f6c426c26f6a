//! The cases for one older version, which the parent module names `older`.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, BooleanArray, RecordBatch, RecordBatchOptions, RecordBatchReader};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use arrow_schema::{ArrowError, DataType, Field, Schema};
use pinframe::{Error, ErrorKind, LoadOptions, Loader};

use super::older::arrow_array::{self as old, Array as _, RecordBatchReader as _};
use super::older::arrow_schema::{
    ArrowError as OldError, DataType as OldType, Field as OldField, SchemaRef as OldSchemaRef,
};
use super::older::{
    self, export_array, export_batch, export_reader, export_schema, import_array, import_batch,
    import_reader, import_schema,
};
use crate::support::arrays::{self, row_count};
use crate::support::oracle::{assert_same_array, assert_same_batch, assert_same_batches};
use crate::support::rig::{standard, with_device};
use crate::support::samples::{batch_of, every_layout, integers, nullable_integers};
use crate::support::schemas::{self, dictionary, layouts, leaf_types};
use crate::support::seeds::{for_each_seed, on_failure, seeded};

/// Lists the address and the size of each buffer and bitmap, for an array of any version.
macro_rules! buffers_of {
    ($array:expr) => {{
        let (mut buffers, mut rest) = (Vec::new(), vec![$array.to_data()]);
        while let Some(data) = rest.pop() {
            let bitmap = data.nulls().map(|nulls| nulls.buffer());
            buffers.extend(data.buffers().iter().chain(bitmap).map(|it| (it.as_ptr(), it.len())));
            rest.extend_from_slice(data.child_data());
        }
        buffers
    }};
}

fn assert_converts_in_place(source: &dyn Array) {
    let _note = on_failure(format!("{} rows of {}", source.len(), source.data_type()));
    let exported = export_array(source).unwrap();
    // The older version's own reading must agree too, or two mistakes could cancel out.
    assert_eq!(exported.data_type().to_string(), source.data_type().to_string());
    assert_eq!(exported.len(), source.len());
    assert_eq!(exported.logical_null_count(), source.logical_null_count());
    let imported = import_array(&exported).unwrap();
    assert_same_array(&imported, source);
    assert_eq!(buffers_of!(exported), buffers_of!(source));
    assert_eq!(buffers_of!(imported), buffers_of!(source));

    // Here it is the older version that slices.
    let (start, len) = (source.len() / 3, source.len() / 2);
    let imported = import_array(&exported.slice(start, len)).unwrap();
    assert_same_array(&imported, &source.slice(start, len));
}

fn reader_of(
    schema: OldSchemaRef,
    items: Vec<Result<old::RecordBatch, OldError>>,
) -> impl RecordBatchReader + Send + 'static {
    import_reader(old::RecordBatchIterator::new(items, schema)).unwrap()
}

#[test]
fn every_type_and_layout_converts_in_place() {
    for (seed, data_type) in (0..).zip([leaf_types(), layouts()].concat()) {
        for rows in [0, 1, 77] {
            assert_converts_in_place(&arrays::array(&mut seeded(seed), &data_type, rows));
        }
    }
}

#[test]
fn random_nested_slices_convert_in_place() {
    for_each_seed(200, |random| {
        let (schema, rows) = (schemas::schema(random, 100), row_count(random, 100));
        let source = arrays::batch(random, &schema, rows);
        assert_same_batch(&import_batch(&export_batch(&source).unwrap()).unwrap(), &source);
        for column in source.columns() {
            assert_converts_in_place(column);
        }
    });
}

#[test]
fn booleans_may_start_at_a_later_bit_than_their_validity() {
    let values = BooleanBuffer::collect_bool(200, |bit| bit % 3 == 0).slice(190, 3);
    let nulls = NullBuffer::from(vec![true, false, true]);
    assert_converts_in_place(&BooleanArray::new(values, Some(nulls)));
}

#[test]
fn readers_go_through_the_device_and_into_a_loader() {
    let all = every_layout(1, 5);
    let sources = [all.slice(0, 2), all.slice(2, 0), all.slice(2, 3)];
    with_device(standard(), |device, _| {
        let reader = import_reader(export_reader(&all.schema(), &sources).unwrap()).unwrap();
        assert_eq!(reader.schema(), all.schema());
        let downloads = device.download_stream(device.upload_stream(reader));
        let back = export_reader(&all.schema(), downloads).unwrap();
        assert_eq!(back.schema(), export_schema(&all.schema()).unwrap());
        let back: Vec<_> = back.map(|batch| import_batch(&batch.unwrap()).unwrap()).collect();
        assert_same_batches(&back, &sources);

        let source = nullable_integers(2, 100);
        let older = export_batch(&source).unwrap();
        let dataset = Loader::reader(reader_of(older.schema(), vec![Ok(older)])).open().unwrap();
        let loaded = device.load(dataset, &LoadOptions::new()).unwrap();
        assert_same_batch(&device.download(&loaded).unwrap(), &source);
    });
}

#[test]
fn metadata_names_and_the_order_of_dictionaries_are_kept() {
    let notes = |value: &str| HashMap::from([("note".to_owned(), value.to_owned())]);
    let grades = Field::new("a\0b", dictionary(DataType::Int8, DataType::Utf8), false)
        .with_dict_is_ordered(true)
        .with_metadata(notes("of the item"));
    let list = Field::new_list("grades", grades, true).with_metadata(notes("of the list"));
    let schema = Schema::new_with_metadata(vec![list], notes("of the schema"));

    let exported = export_schema(&schema).unwrap();
    let OldType::List(item) = exported.field(0).data_type() else { panic!("{exported}") };
    assert_eq!(exported.metadata(), &notes("of the schema"));
    assert_eq!(exported.field(0).metadata(), &notes("of the list"));
    assert_eq!(item.metadata(), &notes("of the item"));
    assert_eq!((item.name().as_str(), item.dict_is_ordered()), ("a\0b", Some(true)));

    let imported = import_schema(&exported).unwrap();
    assert_eq!(*imported, schema);
    let DataType::List(item) = imported.field(0).data_type() else { panic!("{imported}") };
    assert_eq!(item.dict_is_ordered(), Some(true));
}

#[test]
fn a_batch_without_columns_keeps_its_rows() {
    let options = RecordBatchOptions::new().with_row_count(Some(7));
    let source = RecordBatch::try_new_with_options(Schema::empty().into(), vec![], &options);
    let source = source.unwrap();
    assert_eq!(import_batch(&export_batch(&source).unwrap()).unwrap().num_rows(), 7);
    let mut reader = import_reader(export_reader(&source.schema(), [&source]).unwrap()).unwrap();
    assert_eq!(reader.next().unwrap().unwrap().num_rows(), 7);
}

#[test]
fn a_result_holds_its_source_and_cannot_write_to_it() {
    let source = old::Int64Array::from(vec![1, 2, 3]);
    let values = source.values().inner().clone();
    let imported = import_array(&source).unwrap().as_primitive::<Int64Type>().clone();
    drop(source);
    assert_eq!(values.strong_count(), 2);
    let imported = imported.unary_mut(|value| -value).unwrap_err();
    assert_eq!(imported.values(), &[1, 2, 3]);
    drop(imported);
    assert_eq!(values.strong_count(), 1);
}

#[test]
fn bytes_at_an_odd_address_stay_there() {
    let bytes = older::arrow_buffer::Buffer::from_slice_ref([7_u8; 33]).slice(1);
    let source = old::FixedSizeBinaryArray::new(16, bytes, None);
    let imported = import_array(&source).unwrap();
    assert_eq!(buffers_of!(imported), buffers_of!(source));
    assert_eq!(imported.as_fixed_size_binary().value(1), [7; 16]);
}

#[test]
fn a_batch_that_does_not_match_its_reader_is_an_error() {
    let longs = integers(0, 80);
    let schema = Arc::new(Schema::new(vec![Field::new("c0", DataType::Int64, false)]));
    let mismatches = [
        batch_of([arrays::array(&mut seeded(0), &DataType::Int8, 10)]),
        batch_of([longs.clone(), longs.clone()]),
        batch_of([arrow_array::new_null_array(&DataType::Int64, 10)]),
        RecordBatch::try_from_iter([("other", longs.clone())]).unwrap(),
    ];
    for batch in mismatches {
        let items = vec![Ok(export_batch(&batch).unwrap())];
        assert!(reader_of(export_schema(&schema).unwrap(), items).next().unwrap().is_err());
        assert!(export_reader(&schema, [batch]).unwrap().next().unwrap().is_err());
    }
    // Only the batch's claim that it may have nulls differs here.
    let nullable = RecordBatch::try_from_iter_with_nullable([("c0", longs, true)]).unwrap();
    let items = vec![Ok(export_batch(&nullable).unwrap())];
    let batch = reader_of(export_schema(&schema).unwrap(), items).next().unwrap().unwrap();
    assert_eq!(batch.schema(), schema);
}

#[test]
fn a_batch_may_name_a_lists_item_otherwise_than_its_column() {
    let list_of = |name| OldType::List(OldField::new(name, OldType::Int8, true).into());
    let schema =
        older::arrow_schema::Schema::new(vec![OldField::new("c0", list_of("element"), true)]);
    let columns = vec![old::new_null_array(&list_of("item"), 3)];
    let options = old::RecordBatchOptions::new().with_match_field_names(false);
    let source = old::RecordBatch::try_new_with_options(schema.into(), columns, &options).unwrap();
    let read = reader_of(source.schema(), vec![Ok(source.clone())]).next().unwrap().unwrap();
    assert_eq!(read, import_batch(&source).unwrap());
    with_device(standard(), |device, _| {
        let back = device.download(&device.upload(&read).unwrap()).unwrap();
        assert_eq!((back.schema(), back.column(0).null_count()), (read.schema(), 3));
    });
}

#[test]
fn a_map_with_nullable_keys_is_an_error() {
    let children = ["key", "value"].map(|name| OldField::new(name, OldType::Int8, true));
    let entries = OldField::new_struct("entries", children.to_vec(), false);
    let source = old::new_empty_array(&OldType::Map(entries.into(), false));
    let error = import_array(&source).unwrap_err();
    assert!(matches!(error, Error::Arrow(_)) && error.to_string().contains("key"), "{error}");
}

#[test]
fn a_readers_errors_keep_their_variant_and_cause() {
    let source = nullable_integers(1, 10);
    let older = export_batch(&source).unwrap();
    let timeout = OldError::IoError("the store is slow".into(), io::ErrorKind::TimedOut.into());
    let reader = reader_of(older.schema(), vec![Ok(older), Err(timeout)]);
    with_device(standard(), |device, _| {
        let mut uploads = device.upload_stream(reader);
        assert_eq!(uploads.next().unwrap().unwrap().num_rows(), 10);
        let error = uploads.next().unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Retry, "{error}");

        let ours = device.upload(&source).unwrap().slice(11, 1).unwrap_err();
        let (text, schema) = (ours.to_string(), source.schema());
        let mut reader = export_reader(&schema, [Err::<RecordBatch, _>(ours)]).unwrap();
        let Some(Err(OldError::ExternalError(cause))) = reader.next() else { panic!("{text}") };
        assert_eq!(cause.downcast_ref::<Error>().unwrap().to_string(), text);

        let failure = Err::<RecordBatch, _>(ArrowError::ParseError("line 3".into()));
        let error = export_reader(&schema, [failure]).unwrap().next().unwrap().unwrap_err();
        assert!(matches!(&error, OldError::ParseError(text) if text == "line 3"), "{error:?}");
    });
}
