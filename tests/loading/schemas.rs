//! Files that do not quite agree as one table, and types that change on the way to the device.

use std::sync::Arc;

use arrow_cast::cast;
use arrow_select::concat::concat_batches;
use pinframe::arrow_array::builder::{Int32Builder, MapBuilder, StringBuilder};
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::{Float64Type, Int8Type, Int32Type, Int64Type};
use pinframe::arrow_array::*;
use pinframe::arrow_schema::{DataType, Field, Schema};
use pinframe::{Device, Error, FileFault, LoadOptions, Loader};
use tempfile::TempDir;

use crate::files::{ipc_file, parquet};
use crate::folders::write;
use crate::support::MIB;
use crate::support::rig::standard;
use crate::{load, with_device};

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, it)| (name, it, true))).unwrap()
}

fn as_type(array: &dyn Array, data_type: &str) -> ArrayRef {
    cast(array, &data_type.parse().unwrap()).unwrap()
}

fn as_ipc(batches: &[RecordBatch]) -> Vec<u8> {
    ipc_file(batches, Default::default())
}

fn folder_of(files: &[RecordBatch], format: fn(&[RecordBatch]) -> Vec<u8>) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (position, rows) in files.iter().enumerate() {
        write(folder.path().join(position.to_string()), &format(std::slice::from_ref(rows)));
    }
    folder
}

/// The table, which must be the same whole, in batches and in ordinary memory.
#[track_caller]
fn loaded(device: &Device, loader: impl Fn() -> Loader) -> RecordBatch {
    let open = || loader().open().unwrap();
    let whole = load(device, open()).unwrap();
    assert_eq!(whole.schema_ref(), open().schema());
    let batches = device.load_batches(open(), &LoadOptions::new().batch_bytes(20_000)).unwrap();
    let batches: Vec<_> = batches.map(|batch| device.download(&batch.unwrap()).unwrap()).collect();
    let read: Vec<_> = open().read().map(Result::unwrap).collect();
    for parts in [batches, read] {
        assert_eq!(concat_batches(whole.schema_ref(), &parts).unwrap(), whole);
    }
    whole
}

#[test]
fn columns_are_matched_by_name_and_are_null_where_a_file_lacks_them() {
    let numbers = |values: &[Option<i64>]| Arc::new(Int64Array::from(values.to_vec())) as ArrayRef;
    let text = |values: &[Option<&str>]| Arc::new(StringArray::from(values.to_vec())) as ArrayRef;
    let files = [
        batch([("a", numbers(&[Some(1)])), ("b", Arc::new(NullArray::new(1)))]),
        batch([("c", numbers(&[Some(7)])), ("b", text(&[Some("x")])), ("a", numbers(&[Some(2)]))]),
        // pandas makes floats of a text column that is empty in one month.
        batch([("b", new_null_array(&DataType::Float64, 1))]),
    ];
    let expected = batch([
        ("a", numbers(&[Some(1), Some(2), None])),
        ("b", text(&[None, Some("x"), None])),
        ("c", numbers(&[None, Some(7), None])),
    ]);
    with_device(standard(), |device, _| {
        for format in [parquet, as_ipc] {
            let folder = folder_of(&files, format);
            assert_eq!(loaded(device, || Loader::file(&folder)), expected);
            let chosen = loaded(device, || Loader::file(&folder).columns(["c"]).rows(1..));
            assert_eq!(chosen, expected.project(&[2]).unwrap().slice(1, 2));
            let error = Loader::file(&folder).columns(["d"]).open().unwrap_err();
            assert!(error.to_string().contains("\"d\""), "{error}");
        }
    });
}

#[test]
fn values_stay_the_same_in_the_common_type() {
    // These are enough rows for plain columns to stay in their file until they are staged.
    let some = || (0..5000).map(|row| (row % 7 != 3).then_some(row % 100));
    let numbers: ArrayRef = Arc::new(Int32Array::from_iter(some()));
    let text: ArrayRef =
        Arc::new(StringArray::from_iter(some().map(|it| Some(format!("{:04}", it?)))));
    let bytes = as_type(&text, "Binary");
    let days = as_type(&numbers, "Date32");
    let seconds = as_type(&as_type(&numbers, "Int64"), "Timestamp(s, \"+09:00\")");
    let (clock, span) =
        (as_type(&numbers, "Time32(s)"), as_type(&as_type(&numbers, "Int64"), "Duration(s)"));
    let pairs = some().map(|it| it.map(|it| [Some(it), None]));
    let lists: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(pairs));
    let cases = [
        (&numbers, "Int32", "Int64"),
        (&numbers, "UInt64", "Int8"),
        (&numbers, "Int64", "Float32"),
        (&numbers, "Float16", "Float32"),
        (&numbers, "Int64", "Decimal32(5, 2)"),
        (&numbers, "Decimal128(38, 1)", "Decimal64(9, 4)"),
        (&numbers, "Dictionary(Int8, Int32)", "Float64"),
        (&text, "Utf8", "Utf8View"),
        (&text, "LargeUtf8", "Dictionary(Int8, Utf8)"),
        (&text, "Dictionary(UInt8, LargeUtf8)", "Dictionary(Int8, Utf8)"),
        (&bytes, "FixedSizeBinary(4)", "BinaryView"),
        (&bytes, "FixedSizeBinary(4)", "LargeBinary"),
        (&days, "Date32", "Date64"),
        (&days, "Date32", "Timestamp(ns)"),
        (&seconds, "Timestamp(s, \"+09:00\")", "Timestamp(ns, \"+09:00\")"),
        (&clock, "Time32(s)", "Time64(µs)"),
        (&clock, "Time32(s)", "Time32(ms)"),
        (&span, "Duration(s)", "Duration(ns)"),
        (&lists, "List(Int8)", "LargeList(Int64)"),
        (&lists, "FixedSizeList(2 x Int8)", "FixedSizeList(2 x Int64)"),
        (&lists, "FixedSizeList(2 x Int8)", "List(Float32)"),
        (&lists, "ListView(Int8)", "List(Int16)"),
        (&lists, "ListView(Int8)", "ListView(Int16)"),
    ];
    with_device(standard(), |device, _| {
        for (values, one, other) in cases {
            let folder =
                folder_of(&[one, other].map(|it| batch([("x", as_type(values, it))])), as_ipc);
            let table = loaded(device, || Loader::file(&folder).rows(11..9990));
            let expected = cast(values, table.column(0).data_type()).unwrap();
            assert_eq!(
                &table.column(0).slice(0, 4989),
                &expected.slice(11, 4989),
                "{one}, {other}"
            );
            assert_eq!(
                &table.column(0).slice(4989, 4990),
                &expected.slice(0, 4990),
                "{one}, {other}"
            );
        }
    });
}

#[test]
fn structs_and_maps_are_matched_at_any_depth() {
    let mut maps = MapBuilder::new(None, StringBuilder::new(), Int32Builder::new());
    for row in 0..3 {
        maps.keys().append_value(format!("key {row}"));
        maps.values().append_value(row);
        maps.append(true).unwrap();
    }
    let maps: ArrayRef = Arc::new(maps.finish());
    let wider = |name: &str| {
        let pair =
            [Field::new("k", DataType::LargeUtf8, false), Field::new(name, DataType::Int64, true)];
        cast(&maps, &DataType::Map(Field::new_struct("e", pair.to_vec(), false).into(), false))
            .unwrap()
    };
    let nested = |rows: RecordBatch| batch([("s", Arc::new(StructArray::from(rows)) as ArrayRef)]);
    let flags: ArrayRef = Arc::new(BooleanArray::from(vec![true; 3]));
    let files = [
        nested(batch([("m", wider("v"))])),
        nested(batch([("b", flags.clone()), ("m", maps.clone())])),
    ];
    let expected = [new_null_array(&DataType::Boolean, 3), flags]
        .map(|it| nested(batch([("m", wider("v")), ("b", it)])));
    let folder = folder_of(&files, as_ipc);
    with_device(standard(), |device, _| {
        let table = loaded(device, || Loader::file(&folder).rows(..5));
        assert_eq!(table, concat_batches(expected[0].schema_ref(), &expected).unwrap().slice(0, 5));
    });
}

#[test]
fn a_value_that_widening_would_change_is_an_error_that_names_it() {
    let far = as_type(&StringArray::from(vec!["2000-01-01", "9999-12-31"]), "Timestamp(µs)");
    let cases: [(ArrayRef, &str, &str); 3] = [
        (Arc::new(Int64Array::from(vec![i64::MIN, (1 << 53) + 1])), "Float32", "9007199254740993"),
        (Arc::new(UInt64Array::from(vec![0, u64::MAX])), "Int8", "18446744073709551615"),
        (far, "Timestamp(ns)", "9999-12-31"),
    ];
    with_device(standard(), |device, _| {
        for (values, other, named) in cases {
            let other = as_type(&Int64Array::from(vec![1]), other);
            let folder = folder_of(&[batch([("id", values)]), batch([("id", other)])], parquet);
            let error = load(device, Loader::file(&folder).open().unwrap()).unwrap_err();
            let Error::BadFile { path, fault: FileFault::Mismatch, reason, .. } = &error else {
                panic!("{error}")
            };
            assert!(
                path.ends_with("0") && reason.contains("\"id\"") && reason.contains(named),
                "{error}"
            );
            assert_eq!(loaded(device, || Loader::file(&folder).rows(..1)).num_rows(), 1);
        }
    });
}

#[test]
fn a_conflict_names_the_column_both_types_and_both_files_and_matters_only_if_chosen() {
    let numbers: ArrayRef = Arc::new(Int32Array::from(vec![1]));
    let files =
        ["Int32", "Utf8"].map(|it| batch([("zip", as_type(&numbers, it)), ("n", numbers.clone())]));
    let folder = folder_of(&files, parquet);
    let message = Loader::file(&folder).open().unwrap_err().to_string();
    let paths = ["0", "1"].map(|name| folder.path().join(name).display().to_string());
    for part in ["\"zip\"", "Int32", "Utf8", &paths[0], &paths[1]] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(Loader::file(&folder).columns(["n"]).open().unwrap().num_rows(), Some(2));
}

fn words(range: std::ops::Range<usize>) -> ArrayRef {
    let words: Vec<String> = range.map(|word| format!("word {word}")).collect();
    Arc::new(words.iter().map(String::as_str).collect::<DictionaryArray<Int8Type>>())
}

#[test]
fn keys_widen_for_the_words_of_all_row_groups_and_files() {
    let groups = [0..100, 100..200].map(|range| batch([("w", words(range))]));
    let expected = StringArray::from_iter_values((0..200).map(|word| format!("word {word}")));
    let check = |table: RecordBatch| {
        assert_eq!(table.column(0).as_any_dictionary().values().len(), 200);
        assert_eq!(as_type(table.column(0), "Utf8").as_string(), &expected);
    };
    with_device(standard(), |device, _| {
        check(loaded(device, || Loader::bytes(parquet(&groups))));
        let folder = folder_of(&groups, as_ipc);
        check(loaded(device, || Loader::file(&folder)));
        // A reader has no headers, so only a whole load finds that out.
        let reader = RecordBatchIterator::new(groups.clone().map(Ok), groups[0].schema());
        check(load(device, Loader::reader(reader).open().unwrap()).unwrap());
    });
}

#[test]
fn categories_whose_orders_differ_keep_their_values_and_lose_the_order() {
    let ordered = |values: ArrayRef| {
        let field = Field::new("w", values.data_type().clone(), true).with_dict_is_ordered(true);
        RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![values]).unwrap()
    };
    with_device(standard(), |device, _| {
        for (second, is_ordered) in [(0..3, true), (1..4, false)] {
            let folder = folder_of(&[ordered(words(0..2)), ordered(words(second.clone()))], as_ipc);
            let table = load(device, Loader::file(&folder).open().unwrap()).unwrap();
            assert_eq!(table.schema().field(0).dict_is_ordered(), Some(is_ordered));
            assert_eq!(&table.column(0).slice(2, 3), &words(second));
        }
    });
}

#[test]
fn casts_reach_any_depth_and_name_the_row_that_would_change() {
    let rows = (0..100)
        .map(|row| (row != 5).then(|| vec![Some(if row == 61 { 0.1 } else { 0.5 }); row % 4]));
    let lists: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Float64Type, _, _>(rows));
    let floats =
        Float64Array::from_iter_values((0..100).map(|row| if row == 61 { 0.1 } else { 0.5 }));
    let columns = [
        lists.clone(),
        as_type(&lists, "LargeListView(Float64)"),
        Arc::new(StructArray::from(batch([("inner", lists)]))),
        as_type(&floats, "Dictionary(Int8, Float64)"),
    ];
    with_device(standard(), |device, _| {
        for column in columns {
            let open = || Loader::bytes(as_ipc(&[batch([("x", column.clone())])])).open().unwrap();
            let lossy = LoadOptions::new().cast_lossy(DataType::Float64, DataType::Float32);
            let table = device.download(&device.load(open(), &lossy).unwrap()).unwrap();
            let expected = column.data_type().to_string().replace("Float64", "Float32");
            assert_eq!(table.column(0), &as_type(&column, &expected));

            let checked = LoadOptions::new().cast(DataType::Float64, DataType::Float32);
            let error = device
                .load(open(), &checked.batch_bytes(40 * column.get_buffer_memory_size() / 100))
                .unwrap_err();
            assert!(
                matches!(&error, Error::LossyCast { column, row: 61, .. } if column == "x"),
                "{error}"
            );
        }
    });
}

#[test]
fn long_rows_that_lie_together_do_not_make_a_batch_too_large() {
    let long = "x".repeat(100_000);
    let rows = || (0..100_300).map(|row| if row < 100_000 { "short" } else { &long });
    let columns: [ArrayRef; 3] = [
        Arc::new(StringArray::from_iter_values(rows())),
        Arc::new(StringViewArray::from_iter_values(rows())),
        Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(
            rows().map(|it| Some(vec![Some(1); it.len() / 8])),
        )),
    ];
    with_device(standard().device_budget(16 * MIB), |device, _| {
        for column in columns {
            let file = as_ipc(&[batch([("x", column.clone())])]);
            let mut first = 0;
            for part in device
                .load_batches(Loader::bytes(file).open().unwrap(), &LoadOptions::new())
                .unwrap()
            {
                let part = device.download(&part.unwrap()).unwrap();
                assert_eq!(part.column(0), &column.slice(first, part.num_rows()));
                first += part.num_rows();
            }
            assert_eq!(first, column.len());
        }
    });
}
