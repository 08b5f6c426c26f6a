//! `bench`, at a scale that takes no time. Nothing here judges a speed.

use std::process::Command;

use pinframe::Device;
use pinframe_benches::{Failure, Reshaping};

use crate::command::{Outcome, assert_close, number, pinframe, ran_on_gpu};

fn bench(cases: &[&str]) -> Command {
    let mut command = pinframe();
    command.args(["bench", "--scale", "0.0001"]).args(cases);
    command
}

#[test]
fn the_list_names_every_case() {
    let listed = bench(&["--list"]).json_lines();
    let listed: Vec<_> = listed.iter().map(|line| line["case"].as_str().unwrap()).collect();
    let cases: Vec<_> = pinframe_benches::cases().iter().map(|case| case.name).collect();
    assert_eq!(listed, cases);
    assert_eq!(bench(&["--list"]).text().lines().count(), cases.len());
}

#[test]
fn a_row_agrees_with_itself_and_with_the_flags() {
    let row = bench(&["tall-download"]).args(["--threads", "3", "--streams", "5"]).json();
    assert_eq!([&row["case"], &row["direction"]], ["tall-download", "download"]);
    assert_eq!([&row["runs"], &row["threads"], &row["streams"]], [5, 3, 5]);
    assert_eq!(row["scale"], 0.0001);
    assert!(["min_seconds", "seconds", "max_seconds"].map(|key| number(&row[key])).is_sorted());
    assert!(row.get("p50_us").is_none());
    // It is too small to be packed.
    assert_eq!(row["wire_bytes"], 10 * (12_500 * 8_u64).next_multiple_of(64));
    assert!(number(&row["cpu_seconds"]) > 0.0);
    assert_eq!(row.get("over_unpacked").is_some(), row["packing"] == true);
    assert_eq!(bench(&["tiny-upload"]).arg("--no-packing").json()["packing"], false);

    let rate = number(&row["bytes"]) / number(&row["seconds"]) / 1e9;
    assert_close(&row["gb_per_s"], rate);
    assert_close(&row["of_ceiling"], rate / number(&row["ceiling_gb_per_s"]));
    assert_close(&row["over_baseline"], rate / number(&row["baseline_gb_per_s"]));
    if ran_on_gpu(&row) {
        assert_close(&row["of_pcie_peak"], rate / number(&row["pcie_peak_gb_per_s"]));
    } else {
        assert!(row["of_pcie_peak"].is_null());
    }
}

#[test]
fn a_case_beside_other_work_ends_with_that_work() {
    let cases = ["tall-download-busy-cores", "tall-upload-long-kernel"];
    let rows = bench(&cases).args(["--runs", "2"]).json_lines();
    let has_cpu_time: Vec<_> = rows.iter().map(|row| !row["cpu_seconds"].is_null()).collect();
    assert_eq!(has_cpu_time, [false, true]);
}

#[test]
fn an_export_has_a_latency_and_no_rate() {
    let row = bench(&["export"]).json();
    assert!(number(&row["p50_us"]) <= number(&row["p99_us"]));
    assert!(["gb_per_s", "of_ceiling", "direction"].iter().all(|&field| row[field].is_null()));
    assert!(!bench(&["export"]).text().contains("NaN"));
}

#[test]
fn latency_and_cold_cases_have_fields_of_their_own() {
    let rows = bench(&["tiny-upload", "tall-download-cold"]).args(["--runs", "2"]).json_lines();
    let row = |case| rows.iter().find(|row| row["case"] == case).unwrap();
    let (tiny, cold) = (row("tiny-upload"), row("tall-download-cold"));
    assert!(number(&tiny["p50_us"]) <= number(&tiny["p99_us"]));
    assert_eq!(tiny["latency_calls"], 6);
    assert!(number(&cold["setup_seconds"]) > 0.0);
    assert_eq!(cold["runs"], 2);
}

#[test]
fn cases_that_share_the_device_count_their_bytes_and_have_no_baseline() {
    const RANDOM: usize = 12_500 * 80;
    const TASK: usize = 104 * 8;
    let cases = [
        ("fair-download", "download", RANDOM),
        ("fair-download-async", "download", RANDOM),
        ("fair-upload", "upload", RANDOM),
        ("fair-upload-async", "upload", RANDOM),
        ("concurrent-download", "download", 64 * 20 * TASK),
        ("duplex", "both", 2 * RANDOM),
    ];
    let rows = bench(&cases.map(|(case, ..)| case)).args(["--runs", "2"]).json_lines();
    assert_eq!(rows.len(), cases.len());
    for (row, (case, direction, bytes)) in rows.iter().zip(cases) {
        assert_eq!([&row["case"], &row["direction"]], [case, direction]);
        assert_eq!([&row["bytes"], &row["runs"]], [bytes, 2], "{row}");
        assert!(row.get("over_baseline").is_some_and(|value| value.is_null()), "{row}");
        let rate = number(&row["bytes"]) / number(&row["seconds"]) / 1e9;
        assert_close(&row["of_ceiling"], rate / number(&row["ceiling_gb_per_s"]));
        if ran_on_gpu(row) {
            let ways = if direction == "both" { 2.0 } else { 1.0 };
            assert_close(&row["of_pcie_peak"], rate / ways / number(&row["pcie_peak_gb_per_s"]));
        }
    }
}

#[test]
fn the_table_has_a_row_for_each_step_of_the_ladder() {
    let text = bench(&["ladder"]).args(["--runs", "1"]).text();
    for words in ["of PCIe peak", "ladder/baseline", "ladder/pool-8-streams"] {
        assert!(text.contains(words), "{words:?} is not in {text}");
    }
}

#[test]
fn cases_on_the_device_count_what_they_read_and_write() {
    const ROWS: f64 = 12_500.0;
    // The ranges are bytes for each of tall's rows, which have 80. A mask keeps about half.
    let cases = [
        ("concat", 160.0..=160.0),
        ("cast", 120.0..=120.0),
        ("filter", 118.0..=122.0),
        ("take", 82.0..=82.0),
        ("matrix", 120.0..=120.0),
        ("matrix-column-major", 120.0..=120.0),
        ("expression", 32.12..=32.13),
        ("reduce", 80.0..=80.0),
    ];
    for (case, bytes_per_row) in cases {
        let row = bench(&[case]).args(["--runs", "2"]).json();
        assert!(bytes_per_row.contains(&(number(&row["bytes"]) / ROWS)), "{row}");
    }
}

#[test]
fn a_case_on_the_device_has_a_ceiling_but_no_link_and_no_baseline() {
    let row = bench(&["lineitem-filter"]).json();
    let rate = number(&row["bytes"]) / number(&row["seconds"]) / 1e9;
    assert_close(&row["of_ceiling"], rate / number(&row["ceiling_gb_per_s"]));
    for field in ["direction", "of_pcie_peak", "over_baseline", "baseline_gb_per_s"] {
        assert!(row.get(field).is_some_and(|value| value.is_null()), "{field} of {row}");
    }

    let text = bench(&["cast"]).args(["--runs", "2"]).text();
    let line = text.lines().find(|line| line.starts_with("cast ")).unwrap();
    assert_eq!(line.split_whitespace().filter(|&cell| cell == "-").count(), 2, "{line}");
}

#[test]
fn a_result_of_other_values_or_too_few_columns_is_wrong() {
    let device = Device::auto().unwrap();
    for case in pinframe_benches::cases() {
        let Some((workload, reshape)) = case.reshape() else { continue };
        let batch = workload.generate(0.00001).unwrap();
        let [reshaping, one_row_later] = [0, 1].map(|start| {
            Reshaping::new(reshape, &device, batch.slice(start, batch.num_rows() - 1)).unwrap()
        });
        let result = reshaping.call().unwrap();
        reshaping.verify(&result).unwrap();
        for wrong in [&one_row_later.call().unwrap(), &result[..result.len() - 1]] {
            let verdict = reshaping.verify(wrong);
            assert!(matches!(verdict, Err(Failure::WrongResult(_))), "{}: {verdict:?}", case.name);
        }
    }
}

#[test]
fn load_cases_count_their_columns_and_can_keep_their_files() {
    let scratch = crate::files::Scratch::new();
    let cases = [
        "load-ipc",
        "load-overlap",
        "load-npy",
        "load-hdf5",
        "load-hdf5-gzip",
        "load-parquet",
        "load-folder",
    ];
    let rows = bench(&cases).args(["--runs", "1", "--files"]).arg(scratch.path("")).json_lines();
    let bytes: Vec<_> = rows.iter().map(|row| number(&row["bytes"]) as usize).collect();
    assert_eq!(bytes[..5], [250_000, 250_000, 1 << 20, 1 << 20, 1 << 20]);
    assert_eq!((rows.len(), scratch.names().len()), (7, 6));
    assert_eq!(std::fs::read_dir(scratch.path("lineitem-folder")).unwrap().count(), 1000);
}
