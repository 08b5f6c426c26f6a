//! `roundtrip` on files that it must refuse.

use std::sync::Arc;
use std::thread;

use arrow_ipc::CompressionType;
use parquet::data_type::FixedLenByteArrayType;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use pinframe::MAX_NESTING;
use pinframe::arrow_array::{ArrayRef, Int64Array};
use pinframe::arrow_schema::{DataType, Field};

use crate::command::{Outcome, roundtrip};
use crate::files::{Scratch, Table};

#[track_caller]
fn assert_refused(contents: &[u8], cause: &str) {
    let scratch = Scratch::new();
    let file = scratch.file("data.arrow", contents);
    roundtrip(&file).arg("--output").arg(scratch.path("out.arrow")).fails_on(&file, cause);
    assert_eq!(scratch.names(), ["data.arrow"]);
}

#[test]
fn missing_empty_and_directory() {
    let scratch = Scratch::new();
    for (path, cause) in [(scratch.path("absent"), "no such file"), (scratch.path("."), "no files")]
    {
        roundtrip(&path).fails_on(&path, cause);
    }
    assert_refused(b"", "empty");
}

#[test]
fn foreign_files_are_named() {
    assert_refused(b"year,month\n2013,1\n", "CSV");
    assert_refused(b"\xef\xbb\xbf {\"year\": 2013, \"month\": 1}", "JSON");
    assert_refused(b"<!DOCTYPE html>", "HTML");
    assert_refused(b"\x1f\x8b\x08\0\0\0\0\0", "gzip");
    assert_refused(b"FEA1\0\0\0\0FEA1", "Feather version 1");
    assert_refused(b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "git lfs pull");
    assert_refused(&[0; 64], "not an Arrow IPC, Parquet, NumPy or HDF5 file");
}

#[test]
fn cut_off_files() {
    for bytes in Table::sample().in_each_format() {
        // The last two fall inside a stream's final length prefix.
        for length in [3, 6, 101, bytes.len() - 101, bytes.len() - 6, bytes.len() - 1] {
            assert_refused(&bytes[..length], "cut off");
        }
    }
}

/// Replaces every occurrence of a 64-bit length.
fn with_length_changed(mut bytes: Vec<u8>, old: i64, new: i64) -> Vec<u8> {
    for at in 0..bytes.len() - 8 {
        if bytes[at..at + 8] == old.to_le_bytes() {
            bytes[at..at + 8].copy_from_slice(&new.to_le_bytes());
        }
    }
    bytes
}

#[test]
fn ipc_lengths_of_terabytes() {
    const ROWS: i64 = 1000;
    let column: ArrayRef =
        Arc::new(Int64Array::from_iter((0..ROWS).map(|row| (row > 0).then_some(7))));
    let table = Table::of_chunks(Field::new("x", DataType::Int64, true), [column]);
    // The body is the values and a validity bitmap, padded to 64 bytes.
    let (rows, values, body) = (ROWS, ROWS * 8, ROWS * 8 + 128);
    for claimed in [1 << 42, -2] {
        for (bytes, length) in [
            (table.as_file(None), rows),
            (table.as_file(None), body),
            (table.as_stream(None), values),
            (table.as_stream(Some(CompressionType::ZSTD)), values),
            (table.as_stream(Some(CompressionType::LZ4_FRAME)), values),
        ] {
            assert_refused(&with_length_changed(bytes, length, claimed), "corrupt");
        }
    }
    assert_refused(&with_length_changed(table.as_stream(None), body, 1 << 42), "cut off");
}

#[test]
fn a_parquet_width_that_comes_to_terabytes() {
    let schema = parse_message_type("message m { optional fixed_len_byte_array(2000000000) x; }");
    let mut writer =
        SerializedFileWriter::new(Vec::new(), Arc::new(schema.unwrap()), Default::default())
            .unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let all_null = vec![0; 10_000];
    column.typed::<FixedLenByteArrayType>().write_batch(&[], Some(&all_null), None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    assert_refused(&writer.into_inner().unwrap(), "more memory");
}

#[test]
fn nesting_past_the_limit() {
    let nested = |levels| {
        let wrap = |inner, _| Field::new_struct("x", vec![inner], true);
        Table::of_chunks((1..levels).fold(Field::new("x", DataType::Int8, true), wrap), [])
    };
    // The writers recurse past a test thread's stack.
    let writer = thread::Builder::new().stack_size(256 << 20);
    let files = writer.spawn(move || nested(1000).in_each_format()).unwrap();
    for bytes in files.join().unwrap() {
        assert_refused(&bytes, "nests deeper");
    }
    let scratch = Scratch::new();
    let deepest = scratch.file("deepest", nested(MAX_NESTING).as_file(None));
    assert_eq!(roundtrip(deepest).json()["columns"], 1);
}

#[test]
fn text_that_is_not_utf8() {
    for mut bytes in Table::sample().in_each_format() {
        let value = "näme 50".as_bytes();
        let at = bytes.windows(value.len()).position(|window| window == value).unwrap();
        bytes[at + 2] = 0xff;
        assert_refused(&bytes, "corrupt");
    }
}
