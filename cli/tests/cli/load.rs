//! The tests of `load`.

use std::process::Command;
use std::sync::Arc;

use pinframe::arrow_array::{ArrayRef, Int32Array, Int64Array};
use pinframe::arrow_schema::{DataType, Field};

use crate::command::{Outcome, number, pinframe, ran_on_gpu};
use crate::files::{Scratch, Table};
use crate::terminal::{ERASE_LINE, standard_error_on_a_terminal};

fn load() -> Command {
    let mut command = pinframe();
    command.arg("load");
    command
}

fn counting(rows: i64) -> Table {
    let column: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows));
    Table::of_chunks(Field::new("n", DataType::Int64, false), [column])
}

#[test]
fn a_file_of_several_budgets_passes_through_unchanged() {
    let (scratch, table) = (Scratch::new(), counting(2_000_000));
    let (file, output) = (scratch.file("in", table.as_file(None)), scratch.path("out"));
    let report = load().arg(&file).args(["--budget", "4MiB", "-o"]).arg(&output).json();
    ran_on_gpu(&report);
    assert_eq!(
        [&report["rows"], &report["bytes"], &report["device_budget"]],
        [2_000_000, 16_000_000, 4 << 20]
    );
    assert!((1.0..=f64::from(4 << 20)).contains(&number(&report["peak_device_bytes"])));
    let written = Table::read_file(&output);
    assert_eq!(report["batches"], written.batches.len());
    assert_eq!(written.whole(), table.batches[0]);
    assert!(load().arg(&file).text().contains("rows 2,000,000"));
}

#[test]
fn progress_shows_on_a_terminal_alone_and_is_erased() {
    let scratch = Scratch::new();
    let file = scratch.file("in", counting(1000).as_file(None));
    assert_eq!(load().arg(&file).exits_with(0).1, "");

    let mut command = load();
    command.arg(&file);
    let shown = standard_error_on_a_terminal(command);
    let (_, after_the_bar) = shown.rsplit_once("8.00 kB loaded").expect(&shown);
    assert!(shown.contains(&"█".repeat(24)), "{shown:?}");
    assert_eq!(after_the_bar.trim_start(), ERASE_LINE, "{shown:?}");
}

#[test]
fn rows_count_through_all_files_and_are_cast() {
    let scratch = Scratch::new();
    let ([file, _, parquet], output) = (counting(5).in_each_format(), scratch.path("out.arrows"));
    let choice = ["--rows", "3..7", "--column", "n", "--cast", "Int64=Int32", "-o"];
    load()
        .args([scratch.file("a", file), scratch.file("b", parquet)])
        .args(choice)
        .arg(&output)
        .json();
    assert_eq!(
        Table::read_stream(&output).batches[0]["n"].as_ref(),
        &Int32Array::from(vec![3, 4, 0, 1])
    );
}

#[test]
fn a_failure_after_some_batches_leaves_the_old_output() {
    let scratch = Scratch::new();
    let (file, output) =
        (scratch.file("in", counting(40_000).as_file(None)), scratch.file("out", "old"));
    let mut command = load();
    command.arg(file).args(["--budget", "600KB", "--cast", "Int64=Int16", "-o"]).arg(&output);
    assert!(command.exits_with(1).1.contains("32768"));
    assert_eq!((scratch.names().len(), std::fs::read(output).unwrap()), (2, b"old".to_vec()));
}

#[test]
fn a_stream_cut_between_batches_fails_and_leaves_the_old_output_unless_it_is_allowed() {
    let (scratch, table) = (Scratch::new(), counting(5));
    let whole = table.as_stream(None);
    let file = scratch.file("in", &whole[..whole.len() - 8]);
    let output = scratch.file("out", "old");
    for name in ["load", "roundtrip"] {
        std::fs::write(&output, "old").unwrap();
        let mut command = pinframe();
        command.arg(name).arg(&file).arg("-o").arg(&output);
        command.fails_on(&file, "--allow-unterminated");
        assert_eq!(std::fs::read(&output).unwrap(), b"old");

        let (_, warning) = command.arg("--allow-unterminated").exits_with(0);
        assert!(warning.contains("no end marker"), "{warning}");
        assert_eq!(Table::read_file(&output), table);
    }
}

#[test]
fn csv_is_told_its_way_in() {
    let scratch = Scratch::new();
    let file = scratch.file("data.parquet", "year,month\n2013,1\n");
    load().arg(&file).fails_on(&file, "CSV; convert it");
}

#[test]
fn values_that_make_no_sense_are_wrong_usage() {
    for wrong in
        [["--budget", "lots"], ["--budget", "0"], ["--rows", "5..2"], ["--cast", "Utf8=Int8"]]
    {
        assert!(load().arg("file").args(wrong).exits_with(2).1.contains("expected"));
    }
}
