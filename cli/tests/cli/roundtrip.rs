//! `roundtrip` on good files.

use std::io::{self, Write};
use std::sync::Arc;

use arrow_ipc::CompressionType;
use parquet::basic::Compression;
use pinframe::arrow_array::{
    ArrayRef, Int8DictionaryArray, Int64Array, RecordBatch, RecordBatchOptions,
};
use pinframe::arrow_schema::{DataType, Field, Schema, TimeUnit};
use serde_json::Value;

use crate::command::{Outcome, assert_close, number, ran_on_gpu, repository, roundtrip};
use crate::files::{Scratch, Table};

#[test]
fn the_flights_come_back_with_their_nulls_and_time_zone() {
    let scratch = Scratch::new();
    let output = scratch.path("flights.arrow");
    let flights = repository().join("datasets/flights.parquet");
    let report = roundtrip(flights).arg("--output").arg(&output).json();
    assert_eq!([&report["rows"], &report["columns"], &report["batches"]], [336_776, 19, 3]);
    assert_eq!(report["identical"], true);

    let batch = Table::read_file(&output).whole();
    assert_eq!([batch["dep_time"].null_count(), batch["tailnum"].null_count()], [8255, 2512]);
    let zoned = DataType::Timestamp(TimeUnit::Millisecond, Some("America/New_York".into()));
    assert_eq!(batch["time_hour"].data_type(), &zoned);
}

#[test]
fn rates_and_shares_follow_from_the_times() {
    let scratch = Scratch::new();
    let report = roundtrip(scratch.file("in", Table::sample().as_file(None))).json();
    let on_gpu = ran_on_gpu(&report);
    for direction in [&report["upload"], &report["download"]] {
        for call in [&direction["first"], &direction["warm"]] {
            let rate = number(&report["bytes"]) / number(&call["seconds"]) / 1e9;
            assert_close(&call["gb_per_s"], rate);
            if on_gpu {
                assert_close(&call["of_ceiling"], rate / number(&direction["ceiling_gb_per_s"]));
                assert_close(
                    &call["of_pcie_peak"],
                    rate / number(&report["link"]["peak_gb_per_s"]),
                );
            } else {
                assert_eq!([&call["of_ceiling"], &call["of_pcie_peak"]], [&Value::Null; 2]);
            }
        }
    }
}

#[test]
fn a_dictionary_that_batches_share_counts_once() {
    let values = Arc::new(Int64Array::from_iter_values(0..1000));
    let chunk: ArrayRef = Arc::new(Int8DictionaryArray::new(vec![1, 2, 3].into(), values));
    let table =
        Table::of_chunks(Field::new("x", chunk.data_type().clone(), false), vec![chunk; 10]);
    let scratch = Scratch::new();
    let report = roundtrip(scratch.file("in", table.as_file(None))).json();
    assert_eq!(report["bytes"], 1000 * 8 + 10 * 3);
}

#[test]
fn a_fallback_says_why_and_claims_no_share() {
    let scratch = Scratch::new();
    let file = scratch.file("in", Table::sample().as_file(None));
    let report = roundtrip(&file).without_gpus().json();
    let text = roundtrip(&file).without_gpus().text();
    let reason = report["fallback_reason"].as_str().unwrap();
    for words in [reason, "no GPU's", "upload, first call", "download, warm"] {
        assert!(text.contains(words), "{words:?} is not in {text}");
    }
    assert!(!text.contains('%'), "{text}");
}

#[test]
fn ipc_is_recognised_by_content_in_each_compression() {
    let (scratch, table) = (Scratch::new(), Table::sample());
    let output = scratch.path("out.arrow");
    for compression in [None, Some(CompressionType::LZ4_FRAME), Some(CompressionType::ZSTD)] {
        for (format, bytes) in [
            ("arrow-file", table.as_file(compression)),
            ("arrow-stream", table.as_stream(compression)),
        ] {
            let file = scratch.file("misnamed.parquet", bytes);
            let report = roundtrip(file).arg("--output").arg(&output).json();
            assert_eq!(report["format"], format);
            assert_eq!(Table::read_file(&output), table);
        }
    }
}

#[test]
fn parquet_is_read_in_each_compression() {
    let (scratch, table) = (Scratch::new(), Table::sample());
    let output = scratch.path("out.arrow");
    for compression in [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::GZIP(Default::default()),
        Compression::BROTLI(Default::default()),
        Compression::ZSTD(Default::default()),
        Compression::LZ4_RAW,
    ] {
        let file = scratch.file("misnamed.csv", table.as_parquet(compression));
        let report = roundtrip(file).arg("--output").arg(&output).json();
        assert_eq!(report["format"], "parquet");
        assert_eq!(Table::read_file(&output).whole(), table.whole());
    }
}

/// Encodes the sample as Parquet, with another row count in its footer.
fn parquet_claiming(rows: i8) -> Vec<u8> {
    // These are Thrift's bytes for the count's field header, its two-byte zigzag varint, and the
    // next field's header.
    let field = |rows: i8| {
        let zigzag = ((rows << 1) ^ (rows >> 7)) as u8;
        [0x16, zigzag | 0x80, zigzag >> 7, 0x19]
    };
    let mut bytes = Table::sample().as_parquet(Compression::UNCOMPRESSED);
    let at = bytes.windows(4).position(|window| window == field(100)).unwrap();
    bytes[at..at + 4].copy_from_slice(&field(rows));
    bytes
}

#[test]
fn a_parquet_row_count_may_be_unset_but_not_wrong() {
    let scratch = Scratch::new();
    assert_eq!(roundtrip(scratch.file("unset", parquet_claiming(0))).json()["rows"], 100);
    for rows in [-1, 99, 101] {
        let file = scratch.file("wrong", parquet_claiming(rows));
        roundtrip(&file).fails_on(&file, "its footer counts");
    }
}

#[test]
fn rows_without_columns_are_counted() {
    let schema = Arc::new(Schema::empty());
    let options = RecordBatchOptions::new().with_row_count(Some(5));
    let batch = RecordBatch::try_new_with_options(schema.clone(), Vec::new(), &options).unwrap();
    let (scratch, table) = (Scratch::new(), Table { schema, batches: vec![batch] });
    let report = roundtrip(scratch.file("in", table.as_stream(None))).json();
    assert_eq!([&report["rows"], &report["columns"], &report["bytes"]], [5, 0, 0]);
}

#[test]
fn a_pipe_is_read_like_a_file() {
    let (reader, mut writer) = io::pipe().unwrap();
    let feeder = std::thread::spawn(move || writer.write_all(&Table::sample().as_stream(None)));
    assert_eq!(roundtrip("/dev/stdin").stdin(reader).json()["rows"], 100);
    feeder.join().unwrap().unwrap();
}
