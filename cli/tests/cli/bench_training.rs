//! `bench`'s cases of training, at their smallest scale. Nothing here judges a speed.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use pinframe::arrow_array::{ArrayRef, Float32Array, RecordBatch};
use pinframe::arrow_schema::{DataType, Field};
use pinframe_benches::RowCensus;

use crate::command::{Outcome, assert_close, number, pinframe, repository};
use crate::files::{Scratch, Table};

fn bench(cases: &[&str]) -> Command {
    let mut command = pinframe();
    command.args(["bench", "--scale", "0.0001"]).args(cases).current_dir(repository());
    command
}

#[test]
fn an_epoch_has_a_time_for_each_step_and_a_rate_of_rows() {
    let scratch = Scratch::new();
    // An earlier run at a larger size has left this file.
    fs::create_dir(scratch.path("train-parquet")).unwrap();
    let stale = scratch.file("train-parquet/0108.parquet", "stale");
    let mut command = bench(&["train-resident", "train-parquet"]);
    let rows = command.args(["--runs", "1", "--files"]).arg(scratch.path("")).json_lines();

    // The flights have 14 columns of numbers, and the smallest sizes are 10 and 60 MB.
    let counts: Vec<_> = rows.iter().map(|row| number(&row["rows"])).collect();
    assert_eq!(counts, [178_571.0, 108.0 * 9921.0]);
    for row in &rows {
        assert_eq!(row["runs"], 1);
        assert_eq!(row["data"], "datasets/flights.parquet");
        let [rows, steps, seconds] = ["rows", "steps", "seconds"].map(|key| number(&row[key]));
        assert_eq!(steps, (rows / 8192.0).ceil());
        assert_close(&row["p50_us"], seconds / steps * 1e6);
        assert_close(&row["rows_per_s"], rows / seconds);
    }
    assert!(!stale.exists());
    assert_eq!(fs::read_dir(scratch.path("train-parquet")).unwrap().count(), 108);
}

#[test]
fn the_table_shows_both_figures() {
    let text = bench(&["train-resident"]).args(["--runs", "1"]).text();
    assert!(text.contains("µs a step") && text.contains("million rows/s"), "{text}");
}

#[test]
fn a_table_of_one_number_is_refused() {
    let scratch = Scratch::new();
    let column = Arc::new(Float32Array::from(vec![1.0, 2.0])) as ArrayRef;
    let table = Table::of_chunks(Field::new("a", DataType::Float32, false), [column]);
    let file = scratch.file("one.arrow", table.as_file(None));
    let (_, stderr) = bench(&["train-resident"]).arg("--data").arg(file).exits_with(1);
    assert!(stderr.contains("needs two columns"), "{stderr}");
}

#[test]
fn an_epoch_must_hold_each_row_once_in_another_order() {
    let column = |values: [Option<f32>; 3]| Arc::new(Float32Array::from_iter(values)) as ArrayRef;
    let x = column([Some(1.0), Some(2.0), None]);
    let y = column([Some(4.0), Some(5.0), Some(6.0)]);
    let numbers = RecordBatch::try_from_iter([("x", x), ("y", y)]).unwrap();
    let is_right = |x: &[f32], y: &[f32]| {
        let mut census = RowCensus::new(&numbers, 3, 1);
        census.add(x, y);
        census.verify().is_ok()
    };
    assert!(is_right(&[0.0, 1.0, 2.0], &[6.0, 4.0, 5.0]));
    assert!(!is_right(&[1.0, 2.0, 0.0], &[4.0, 5.0, 6.0]), "unshuffled");
    assert!(!is_right(&[2.0, 1.0], &[5.0, 4.0]), "short");
    assert!(!is_right(&[2.0, 1.0, 2.0], &[5.0, 4.0, 5.0]), "doubled");
    assert!(!is_right(&[0.0, 1.0, 2.0], &[6.0, 5.0, 4.0]), "mispaired");
}
