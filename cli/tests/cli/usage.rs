//! What all commands share: flags, exit codes and standard output.

use std::io;

use crate::command::{Outcome, pinframe};
use crate::files::{Scratch, Table};

#[test]
fn wrong_usage_exits_with_2_and_names_the_mistake() {
    for (line, mistake) in [
        ("", "Usage"),
        ("roundtrip", "<FILE>"),
        ("doctor --device tpu", "tpu"),
        ("doctor --threads 0", "--threads"),
        ("load f --cast Int64=Int32 --cast-lossy Int64=Int8", "Int64 more than once"),
        ("bench tall-sideways", "tall-sideways"),
        ("bench --runs 0", "--runs"),
        ("bench --scale 0", "--scale"),
        ("bench --scale NaN", "--scale"),
    ] {
        let (stdout, stderr) = pinframe().args(line.split_whitespace()).exits_with(2);
        assert!(stdout.is_empty() && stderr.contains(mistake), "{line}: {stderr}");
    }
}

#[test]
fn a_gpu_that_was_asked_for_is_never_replaced() {
    let by_flag = pinframe().args(["doctor", "--device", "cuda:999"]).exits_with(1);
    let by_variable = pinframe().arg("doctor").env("PINFRAME_DEVICE", "cuda:999").exits_with(1);
    for (stdout, stderr) in [by_flag, by_variable] {
        assert_eq!((stdout.as_str(), stderr.lines().count()), ("", 1), "{stderr}");
    }
}

#[test]
fn the_flag_outranks_the_variable() {
    let report =
        pinframe().args(["--device", "host", "doctor"]).env("PINFRAME_DEVICE", "cuda:999").json();
    assert_eq!(report["device"], "host");
    assert!(report["fallback_reason"].is_null());
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let scratch = Scratch::new();
    let file = scratch.file("in", Table::sample().as_file(None));
    for args in [["roundtrip", file.to_str().unwrap()], ["bench", "--list"], ["doctor", "--json"]] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        assert_eq!(pinframe().args(args).stdout(writer).exits_with(0).1, "");
    }
}
