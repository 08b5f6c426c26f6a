//! `bench` on real tables, at a scale that caps every size at 2 MB. Nothing here judges a speed.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use pinframe::arrow_array::{ArrayRef, StringViewArray};
use pinframe::arrow_schema::{DataType, Field};

use crate::command::{Outcome, assert_close, number, pinframe, repository};
use crate::files::{Scratch, Table};

fn bench(cases: &[&str]) -> Command {
    let mut command = pinframe();
    command.args(["bench", "--scale", "0.0002", "--runs", "2"]).args(cases);
    command
}

fn bench_on(file: &Path, cases: &[&str]) -> Command {
    let mut command = bench(cases);
    command.arg("--data").arg(file);
    command
}

#[test]
fn a_table_alone_chooses_the_real_cases() {
    let scratch = Scratch::new();
    let file = scratch.file("sample.arrow", Table::sample().as_file(None));
    let rows = bench_on(&file, &[]).json_lines();
    let real = pinframe_benches::cases().iter().filter(|case| case.is_real());
    let names: Vec<_> = rows.iter().map(|row| row["case"].as_str().unwrap()).collect();
    assert_eq!(names, real.map(|case| case.name).collect::<Vec<_>>());

    for row in &rows {
        assert_eq!([&row["data"], &row["form"]], [file.to_str().unwrap(), "polars"]);
        assert!(number(&row["wire_bytes"]) > 0.0, "{row}");
        let rate = number(&row["bytes"]) / number(&row["seconds"]) / 1e9;
        assert_close(&row["of_ceiling"], rate / number(&row["ceiling_gb_per_s"]));
        if row["case"] == "real-16mb-upload-flood" {
            let ratio = number(&row["kernels_per_s"]) / number(&row["kernels_per_s_beside_copies"]);
            assert_close(&row["kernels_over_copies"], ratio);
        } else {
            assert!(number(&row["cpu_seconds"]) > 0.0, "{row}");
        }
    }
}

#[test]
fn a_slice_and_a_filter_count_only_what_their_rows_reach() {
    // Each row has a view of 16 bytes, and 84 bytes of payload.
    let texts = StringViewArray::from_iter_values((0..777).map(|row| format!("{row:084}")));
    let field = Field::new("text", DataType::Utf8View, false);
    let scratch = Scratch::new();
    let table = Table::of_chunks(field, [Arc::new(texts) as ArrayRef]);
    let file = scratch.file("text.arrow", table.as_file(None));
    let cases = ["real-1mb-upload", "real-slice-upload", "real-filter-upload"];
    let rows = bench_on(&file, &cases).json_lines();
    let bytes: Vec<_> = rows.iter().map(|row| number(&row["bytes"])).collect();
    assert_eq!(bytes, [1e6, 2e5, 5e5]);
}

#[test]
fn the_default_table_is_the_flights() {
    let text = bench(&["real-1mb-download"]).current_dir(repository()).text();
    for words in ["datasets/flights.parquet, as polars", "real-1mb-download", "wire ", "CPU "] {
        assert!(text.contains(words), "{words:?} is not in {text}");
    }
}

#[test]
fn a_table_without_rows_is_refused() {
    let scratch = Scratch::new();
    let table = Table { batches: Vec::new(), ..Table::sample() };
    let file = scratch.file("empty.arrow", table.as_file(None));
    bench_on(&file, &[]).fails_on(&file, "no values to repeat");
}
