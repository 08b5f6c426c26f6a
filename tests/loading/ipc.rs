//! Arrow IPC: dictionaries, growth, and headers that claim too much.

use std::sync::Arc;

use arrow_ipc::CompressionType;
use arrow_ipc::writer::{DictionaryHandling, IpcWriteOptions};
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::{Int8Type, Int32Type};
use pinframe::arrow_array::{
    Array, ArrayRef, DictionaryArray, FixedSizeListArray, Int8Array, Int32Array, Int64Array,
    LargeListArray, NullArray, RecordBatch, RunArray, StringArray, StringViewArray, StructArray,
    UnionArray,
};
use pinframe::arrow_buffer::OffsetBuffer;
use pinframe::arrow_schema::{DataType, Field, FieldRef};
use pinframe::{Device, Error, FileFault, LoadOptions, Loader, Result};

use crate::files::{file, ipc_file, ipc_stream, overwritten};
use crate::heap::{Allocated, allocated_by, alone};
use crate::load;
use crate::support::MIB;
use crate::support::rig::standard;
use crate::support::samples::batch_of;

fn with_deltas() -> IpcWriteOptions {
    IpcWriteOptions::default().with_dictionary_handling(DictionaryHandling::Delta)
}

fn read(bytes: &[u8]) -> Result<Vec<RecordBatch>> {
    let path = file(bytes);
    Loader::file(&path).open()?.read().collect()
}

#[track_caller]
fn fault_of(bytes: &[u8]) -> FileFault {
    match read(bytes).map(drop) {
        Err(Error::BadFile { fault, .. }) => fault,
        other => panic!("{other:?}"),
    }
}

fn labels(keys: &[i8], values: &[&str]) -> ArrayRef {
    let values = Arc::new(StringArray::from(values.to_vec()));
    Arc::new(DictionaryArray::<Int8Type>::new(keys.to_vec().into(), values))
}

fn field_of(array: &ArrayRef) -> FieldRef {
    Arc::new(Field::new("item", array.data_type().clone(), true))
}

fn in_struct(member: ArrayRef) -> ArrayRef {
    Arc::new(StructArray::from(vec![(field_of(&member), member)]))
}

/// Each batch adds 100 values to the dictionary, and uses them.
fn growing_dictionary(batches: usize) -> Vec<RecordBatch> {
    let words = StringArray::from_iter_values((0..100 * batches).map(|n| format!("word {n:08}")));
    let batch = |index: usize| {
        let keys = Int32Array::from_iter_values((100 * index as i32..).take(100));
        let values = Arc::new(words.slice(0, 100 * (index + 1)));
        batch_of([Arc::new(DictionaryArray::new(keys, values)) as ArrayRef])
    };
    (0..batches).map(batch).collect()
}

/// What a whole load allocates, and what a batched one does.
fn cost(device: &Device, bytes: &[u8]) -> [Allocated; 2] {
    let (path, options) = (file(bytes), LoadOptions::new().batch_bytes(16 << 10));
    let open = || Loader::file(&path).open().unwrap();
    let whole = || device.load(open(), &LoadOptions::new()).unwrap().num_rows();
    let batched = || {
        let batches = device.load_batches(open(), &options).unwrap();
        batches.map(|batch| batch.unwrap().num_rows()).sum::<usize>()
    };
    let rows = open().num_rows().unwrap();
    [allocated_by(whole), allocated_by(batched)].map(|(loaded, allocated)| {
        assert_eq!(loaded, rows);
        allocated
    })
}

/// Ten times the size must take about ten times the memory, as a file and as a stream.
fn assert_linear(size: usize, batches_of: fn(usize) -> Vec<RecordBatch>) {
    let device = standard().build().unwrap();
    let [small, large] = [size, 10 * size].map(|size| {
        let batches = batches_of(size);
        let files = [ipc_file(&batches, with_deltas()), ipc_stream(&batches, with_deltas()).0];
        // The first load also fills the device's pools.
        cost(&device, &files[0]);
        files.map(|bytes| cost(&device, &bytes)).concat()
    });
    for (small, large) in small.into_iter().zip(large) {
        println!("{small:?} grows to {large:?}");
        assert!(large.total < 15 * small.total);
    }
}

#[test]
fn ten_times_the_deltas_take_ten_times_the_memory() {
    alone(|| assert_linear(60, growing_dictionary));
}

#[test]
fn ten_times_the_batches_take_ten_times_the_memory() {
    alone(|| assert_linear(100, |count| vec![batch_of([labels(&[0; 50], &["a"])]); count]));
}

#[test]
fn ten_times_the_columns_take_ten_times_the_memory() {
    let wide = |count| vec![batch_of(vec![labels(&[0], &["a"]); count]); 2];
    alone(|| assert_linear(100, wide));
}

#[test]
fn batches_share_a_dictionary_with_all_its_deltas_until_it_is_replaced() {
    let columns = [
        labels(&[0], &["a"]),
        labels(&[1, 0], &["a", "b"]),
        labels(&[0], &["c"]),
        labels(&[2, 0], &["c", "a", "d"]),
    ];
    let batches = columns.clone().map(|column| batch_of([column]));
    let found = read(&ipc_stream(&batches, with_deltas()).0).unwrap();
    assert_eq!(found, batches);
    let values = |at: usize| found[at].column(0).as_any_dictionary().values().to_data();
    assert!(values(0).ptr_eq(&values(1)) && values(2).ptr_eq(&values(3)));

    // These dictionaries lie within the values of another.
    let batches = columns.map(|inner| {
        let keys = Int8Array::from_iter_values(0..inner.len() as i8);
        batch_of([Arc::new(DictionaryArray::new(keys, in_struct(inner))) as ArrayRef])
    });
    assert_eq!(read(&ipc_stream(&batches, with_deltas()).0).unwrap(), batches);
}

#[test]
fn a_key_of_a_later_delta_is_corrupt() {
    let keys = [1, 0, 1, 1, 0, 0, 1, 0, 1, 1, 1];
    for wrap in [|column| column, in_struct] {
        let columns = [labels(&keys, &["a", "b"]), labels(&[2], &["a", "b", "c"])];
        let mut bytes = ipc_stream(&columns.map(|it| batch_of([wrap(it)])), with_deltas()).0;
        assert!(read(&bytes).is_ok());
        let at = bytes.windows(keys.len()).position(|it| it == keys.map(|key| key as u8)).unwrap();
        bytes[at] = 2;
        assert_eq!(fault_of(&bytes), FileFault::Corrupt);
    }
}

#[test]
fn keys_widen_only_for_dictionaries_that_differ() {
    let hundred = |prefix: &str| {
        let words: Vec<_> = (0..100).map(|n| format!("{prefix}{n}")).collect();
        batch_of([labels(&[99], &words.iter().map(String::as_str).collect::<Vec<_>>())])
    };
    let keys_for = |streams: &[&[RecordBatch]]| {
        let paths: Vec<_> =
            streams.iter().map(|it| file(&ipc_stream(it, with_deltas()).0)).collect();
        let dataset = Loader::files(&paths).open().unwrap();
        let batch = load(&standard().build().unwrap(), dataset).unwrap();
        batch.column(0).as_any_dictionary().keys().data_type().clone()
    };
    assert_eq!(keys_for(&[&[hundred("a")], &[hundred("a"), hundred("a")]]), DataType::Int8);
    assert_eq!(keys_for(&[&[hundred("a")], &[hundred("b")]]), DataType::Int16);
    assert_eq!(keys_for(&[&[hundred("a"), hundred("b")]]), DataType::Int16);

    let members = ["a", "b"].map(|name| (name, hundred(name).column(0).clone()));
    let pair = batch_of([Arc::new(StructArray::try_from(members.to_vec()).unwrap()) as ArrayRef]);
    let pair = [pair];
    assert_eq!(read(&ipc_file(&pair, with_deltas())).unwrap(), pair);
}

#[test]
fn a_column_of_nulls_takes_the_type_of_the_other_files() {
    let stream = |column: ArrayRef| file(&ipc_stream(&[batch_of([column])], with_deltas()).0);
    let numbers = stream(Arc::new(Int64Array::from(vec![Some(1), None])));
    let nulls = stream(Arc::new(StringArray::new_null(2)));
    let text = stream(Arc::new(StringArray::from(vec![None, Some("a")])));
    let dataset = Loader::files([&nulls, &numbers]).open().unwrap();
    assert_eq!(dataset.schema().field(0).data_type(), &DataType::Int64);
    assert!(Loader::files([&text, &numbers]).open().is_err());
}

/// Columns of three rows, most of which have counts that no buffer bounds.
fn columns_with_counts() -> Vec<ArrayRef> {
    let nulls = |rows| Arc::new(NullArray::new(rows)) as ArrayRef;
    let numbers: ArrayRef = Arc::new(Int32Array::from(vec![Some(1), None, Some(3)]));
    let runs: ArrayRef =
        Arc::new(RunArray::<Int32Type>::try_new(&vec![3].into(), &numbers.slice(0, 1)).unwrap());
    let required = Field::new("item", runs.data_type().clone(), false);
    let members = [(0, field_of(&numbers))].into_iter().collect();
    let offsets = Some(vec![0, 1, 2].into());
    let union = UnionArray::try_new(members, vec![0; 3].into(), offsets, vec![numbers.clone()]);
    let lengths = OffsetBuffer::from_lengths([1, 0, 2]);
    vec![
        numbers,
        nulls(3),
        Arc::new(StructArray::new_empty_fields(3, None)),
        Arc::new(StructArray::from(vec![(Arc::new(required), runs)])),
        Arc::new(LargeListArray::new(field_of(&nulls(0)), lengths, nulls(3), None)),
        Arc::new(FixedSizeListArray::new(field_of(&nulls(0)), 2, nulls(6), None)),
        Arc::new(DictionaryArray::new(Int8Array::from(vec![0; 3]), nulls(3))),
        Arc::new(StringViewArray::from(vec!["a text that lies in a payload buffer"; 3])),
        Arc::new(union.unwrap()),
        labels(&[0, 1, 0], &["a", "b"]),
    ]
}

/// A damaged file must give its rows or an error that names it, and neither may take much memory.
fn assert_contained(device: &Device, bytes: &[u8], damage: &str) -> bool {
    let path = file(bytes);
    let (outcome, allocated) = allocated_by(|| load(device, Loader::file(&path).open()?).map(drop));
    // Arrow reserves up to 64 MiB for a compressed buffer before it sees what is in it.
    assert!(allocated.peak < 80 * MIB, "{damage}: {allocated:?}");
    let is_named =
        matches!(outcome, Ok(()) | Err(Error::BadFile { .. } | Error::DoesNotFit { .. }));
    assert!(is_named, "{damage}: {outcome:?}");
    outcome.is_err()
}

#[test]
fn no_damaged_count_or_length_is_allocated() {
    let huge: [&[u8]; 3] = [&[0xff; 8], &i32::MAX.to_le_bytes(), &(1_i64 << 44).to_le_bytes()];
    let options = |codec| {
        let options = IpcWriteOptions::try_new(8, false, arrow_ipc::MetadataVersion::V5);
        options.unwrap().try_with_compression(codec).unwrap()
    };
    alone(|| {
        let (device, mut files) = (standard().build().unwrap(), Vec::new());
        for column in columns_with_counts() {
            files.push(ipc_stream(&[batch_of([column])], options(None)).0);
        }
        let compressible = [batch_of([labels(&[0; 500], &["a"; 100])])];
        for codec in [CompressionType::LZ4_FRAME, CompressionType::ZSTD] {
            files.push(ipc_file(&compressible, options(Some(codec))));
        }
        for (index, bytes) in files.iter().enumerate() {
            assert!(read(bytes).is_ok());
            let mut refusals = 0;
            for (offset, damaged) in overwritten(bytes, &huge, 4) {
                let damage = format!("file {index} at {offset}");
                refusals += usize::from(assert_contained(&device, &damaged, &damage));
            }
            assert!(refusals > 0);
        }
    });
}

/// One changed count contradicts the others, so this changes each that equals the number of rows.
#[test]
fn rows_that_take_no_bytes_are_not_allocated() {
    const ROWS: i64 = 0x1234;
    let nulls = Arc::new(NullArray::new(ROWS as usize)) as ArrayRef;
    let ends = Int64Array::from(vec![ROWS]);
    let runs: ArrayRef = Arc::new(RunArray::try_new(&ends, &Int8Array::from(vec![1])).unwrap());
    let required = Field::new("item", runs.data_type().clone(), false);
    let columns: [(ArrayRef, bool); 4] = [
        (nulls.clone(), false),
        (runs.clone(), false),
        (Arc::new(StructArray::from(vec![(Arc::new(required), runs)])), true),
        (Arc::new(DictionaryArray::new(Int8Array::from(vec![0]), nulls)), true),
    ];
    alone(|| {
        let device = standard().build().unwrap();
        for (column, is_refused) in columns {
            let mut bytes = ipc_stream(&[batch_of([column])], with_deltas()).0;
            for at in (0..bytes.len() - 8).step_by(4) {
                if bytes[at..at + 8] == ROWS.to_le_bytes() {
                    bytes[at..at + 8].copy_from_slice(&(1_i64 << 50).to_le_bytes());
                }
            }
            if is_refused {
                assert_eq!(fault_of(&bytes), FileFault::TooLarge);
            } else {
                assert!(!assert_contained(&device, &bytes, "2^50 rows"));
            }
        }
    });
}

#[test]
fn a_schema_whose_fields_share_one_long_name_is_not_copied_out() {
    let name = |index: usize| if index == 0 { "x".repeat(MIB) } else { index.to_string() };
    let column = |index| (name(index), Arc::new(NullArray::new(0)) as ArrayRef);
    let batch = RecordBatch::try_from_iter((0..1000).map(column)).unwrap();
    let (mut bytes, ends) = ipc_stream(&[batch], with_deltas());
    let message = arrow_ipc::root_as_message(&bytes[8..ends[0]]).unwrap();
    let offsets = message.header_as_schema().unwrap().fields().unwrap().bytes();
    let start = offsets.as_ptr().addr() - bytes.as_ptr().addr();
    // Each offset counts from its own place, and all are turned to the first field.
    let first = u32::from_le_bytes(*offsets.first_chunk().unwrap());
    for index in 0..1000 {
        bytes[start + 4 * index..][..4].copy_from_slice(&(first - 4 * index as u32).to_le_bytes());
    }
    alone(|| assert!(assert_contained(&standard().build().unwrap(), &bytes, "a shared name")));
}

#[test]
fn a_footer_that_lists_one_batch_many_times_is_corrupt() {
    let numbers = |rows| batch_of([Arc::new(Int64Array::from(vec![7; rows])) as ArrayRef]);
    let mut bytes = ipc_file(&[numbers(1000), numbers(1)], with_deltas());
    let (rest, end) = bytes.split_at(bytes.len() - 10);
    let footer = &rest[rest.len() - usize::from(u16::from_le_bytes([end[0], end[1]]))..];
    let blocks = arrow_ipc::root_as_footer(footer).unwrap().recordBatches().unwrap().bytes();
    let (start, len) = (blocks.as_ptr().addr() - bytes.as_ptr().addr(), blocks.len() / 2);
    bytes.copy_within(start..start + len, start + len);
    assert!(read(&bytes).unwrap_err().to_string().contains("overlap"));
}
