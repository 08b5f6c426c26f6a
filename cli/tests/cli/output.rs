//! The tests of `--output`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parquet::basic::Compression;
use pinframe::arrow_array::cast::AsArray;
use pinframe::arrow_array::types::Int8Type;
use pinframe::arrow_array::{
    ArrayRef, DictionaryArray, Int64Array, ListArray, RunArray, StringArray,
};
use pinframe::arrow_buffer::OffsetBuffer;
use pinframe::arrow_schema::{DataType, Field};

use crate::command::{Outcome, pinframe, roundtrip};
use crate::files::{Scratch, Table};

fn convert(input: &Path, output: &Path) -> Command {
    let mut command = roundtrip(input);
    command.arg("--output").arg(output);
    command
}

fn labels_field() -> Field {
    Field::new_dictionary("label", DataType::Int8, DataType::Utf8, true)
}

fn labels(keys: &[Option<i8>], values: &[impl AsRef<str>]) -> ArrayRef {
    let values = Arc::new(StringArray::from_iter_values(values));
    Arc::new(DictionaryArray::<Int8Type>::new(keys.iter().collect(), values))
}

fn differing_labels() -> [ArrayRef; 3] {
    [
        labels(&[Some(1), None, Some(0)], &["b", "a", "unused"]),
        labels(&[None], &[""; 0]),
        labels(&[Some(0), Some(1)], &["c", "b"]),
    ]
}

#[test]
fn a_name_that_ends_in_arrows_gets_a_stream() {
    let (scratch, table) = (Scratch::new(), Table::sample());
    let input = scratch.file("in", table.as_file(None));
    convert(&input, &scratch.path("out.arrows")).text();
    assert_eq!(Table::read_stream(&scratch.path("out.arrows")), table);
    assert_eq!(scratch.names(), ["in", "out.arrows"]);
}

#[test]
fn a_table_without_batches_keeps_its_schema() {
    let scratch = Scratch::new();
    let table = Table { batches: Vec::new(), ..Table::sample() };
    let (file, stream) = (scratch.path("out.arrow"), scratch.path("out.arrows"));
    for bytes in table.in_each_format() {
        let input = scratch.file("in", bytes);
        convert(&input, &file).text();
        convert(&input, &stream).text();
        assert_eq!(Table::read_file(&file), table);
        assert_eq!(Table::read_stream(&stream), table);
    }
}

#[test]
fn differing_dictionaries_become_one_that_keeps_every_value() {
    let (scratch, table) = (Scratch::new(), Table::of_chunks(labels_field(), differing_labels()));
    let output = scratch.path("out.arrow");
    convert(&scratch.file("in", table.as_stream(None)), &output).text();
    let written = Table::read_file(&output);
    assert_eq!(written, table);
    let values = written.batches[0].column(0).as_any_dictionary().values();
    assert_eq!(values.as_string(), &StringArray::from(vec!["b", "a", "unused", "c"]));
}

#[test]
fn nested_dictionaries_and_those_of_row_groups_are_joined_too() {
    let in_list = |labels: ArrayRef| -> ArrayRef {
        let offsets = OffsetBuffer::from_lengths([labels.len(), 0]);
        Arc::new(ListArray::new(Arc::new(labels_field()), offsets, labels, None))
    };
    let field = Field::new_list("labels", labels_field(), true);
    let (scratch, table) =
        (Scratch::new(), Table::of_chunks(field, differing_labels().map(in_list)));
    let output = scratch.path("out.arrow");
    for bytes in [table.as_stream(None), table.as_parquet(Compression::SNAPPY)] {
        convert(&scratch.file("in", bytes), &output).text();
        assert_eq!(Table::read_file(&output), table);
    }
}

#[test]
fn dictionaries_that_outgrow_their_keys_get_wider_ones() {
    let hundred = |prefix| (0..100).map(|n| format!("{prefix}{n}")).collect::<Vec<_>>();
    let chunks = ["a", "b"].map(|prefix| labels(&[Some(99)], &hundred(prefix)));
    let (scratch, table) = (Scratch::new(), Table::of_chunks(labels_field(), chunks));
    let output = scratch.path("out.arrow");
    convert(&scratch.file("in", table.as_stream(None)), &output).text();
    let words = arrow_cast::cast(Table::read_file(&output).whole().column(0), &DataType::Utf8);
    assert_eq!(words.unwrap().as_string(), &StringArray::from(vec!["a99", "b99"]));
}

#[test]
fn orders_that_are_opposed_or_unrelated_leave_the_old_file_and_fit_a_stream() {
    assert_needs_a_stream([["low", "high"], ["high", "low"]]);
    assert_needs_a_stream([["high", "highest"], ["lowest", "low"]]);
}

fn assert_needs_a_stream(orders: [[&str; 2]; 2]) {
    let ordered = labels_field().with_dict_is_ordered(true);
    let chunks = orders.map(|order| labels(&[Some(0)], &order));
    let (scratch, table) = (Scratch::new(), Table::of_chunks(ordered, chunks));
    let input = scratch.file("in", table.as_stream(None));
    let output = scratch.file("out.arrow", "precious");
    convert(&input, &output).fails_on(&output, ".arrows");
    assert_eq!(fs::read(&output).unwrap(), b"precious");
    assert_eq!(scratch.names(), ["in", "out.arrow"]);

    convert(&input, &scratch.path("out.arrows")).text();
    assert_eq!(Table::read_stream(&scratch.path("out.arrows")), table);
}

#[test]
fn a_new_file_gets_ordinary_permissions_and_a_replaced_one_keeps_its_own() {
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let (scratch, table) = (Scratch::new(), Table::sample());
    let (input, output) = (scratch.file("in", table.as_file(None)), scratch.path("out.arrow"));
    convert(&input, &output).text();
    assert_eq!(mode(&output), mode(&input));

    let (old, link) = (scratch.file("old", "old"), scratch.path("link"));
    fs::set_permissions(&old, Permissions::from_mode(0o640)).unwrap();
    symlink(&old, &link).unwrap();
    convert(&input, &link).text();
    assert_eq!((mode(&old), Table::read_file(&old)), (0o640, table));
}

#[test]
fn an_output_that_cannot_or_must_not_be_written_is_refused() {
    let (scratch, bytes) = (Scratch::new(), Table::sample().as_stream(None));
    let (input, protected) = (scratch.file("in", &bytes), scratch.file("protected", ""));
    fs::set_permissions(&protected, Permissions::from_mode(0o444)).unwrap();
    for (output, cause) in [
        (scratch.path("absent/out.arrow"), "no such directory"),
        (scratch.path("."), "not a regular file"),
        (scratch.path("./in"), "overwrite the input"),
        (protected, "read-only"),
    ] {
        convert(&input, &output).fails_on(&output, cause);
    }
    assert_eq!(fs::read(&input).unwrap(), bytes);
}

#[test]
fn the_suffix_of_another_format_is_refused_before_the_input_is_opened() {
    let scratch = Scratch::new();
    for name in ["x.csv", "x.JSON", "x.npy", "x.npz", "x.h5", "x.parquet.gz"] {
        let output = scratch.path(name);
        convert(&scratch.path("absent"), &output).fails_on(&output, "end the name in .parquet");
    }
    assert_eq!(scratch.names(), [""; 0]);
}

#[test]
fn an_output_that_is_among_a_folders_files_is_refused() {
    let (scratch, bytes) = (Scratch::new(), Table::sample().as_file(None));
    let [_, output] = ["a.arrow", "b.arrow"].map(|name| scratch.file(name, &bytes));
    let mut command = pinframe();
    command.arg("load").arg(scratch.path(".")).arg("--output").arg(&output);
    command.fails_on(&output, "overwrite the input");
    assert_eq!(fs::read(&output).unwrap(), bytes);
}

/// Starts a load that would write for days, and waits until it has a draft.
fn start_endless_load(scratch: &Scratch, mut command: Command) -> Child {
    // Parquet gets each of the rows that these few runs stand for.
    let (ends, value) = (Int64Array::from(vec![1 << 50]), Int64Array::from(vec![7]));
    let runs: ArrayRef = Arc::new(RunArray::try_new(&ends, &value).unwrap());
    let table = Table::of_chunks(Field::new("x", runs.data_type().clone(), true), [runs]);
    let input = scratch.file("in", table.as_stream(None));
    command.arg("load").arg(input).arg("--output").arg(scratch.file("out.parquet", "old"));
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
    let is_draft = |name: &String| name.starts_with('.');
    while !scratch.names().iter().any(is_draft) {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(5));
    }
    child
}

fn send(child: &Child, signal: i32) {
    // SAFETY: `kill` has no preconditions, and the child has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

#[test]
fn a_signal_ends_the_command_and_leaves_no_draft() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        let (scratch, mut command) = (Scratch::new(), pinframe());
        // SAFETY: `signal` is safe to call between `fork` and `exec`.
        unsafe {
            // The tests may themselves have been started with this signal ignored.
            command.pre_exec(move || {
                libc::signal(signal, libc::SIG_DFL);
                Ok(())
            })
        };
        let mut child = start_endless_load(&scratch, command);
        send(&child, signal);
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(scratch.names(), ["in", "out.parquet"]);
        assert_eq!(fs::read(scratch.path("out.parquet")).unwrap(), b"old");
    }
}

#[test]
fn a_hang_up_under_nohup_is_ignored() {
    let (scratch, mut command) = (Scratch::new(), Command::new("nohup"));
    command.arg(pinframe().get_program());
    let mut child = start_endless_load(&scratch, command);
    send(&child, libc::SIGHUP);
    send(&child, libc::SIGTERM);
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
}
