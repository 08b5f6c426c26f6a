//! Prints results on standard output, and progress and failures on standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pinframe::{Error, Remedy};

/// The reason why a command stopped early.
#[derive(Debug)]
pub(crate) enum Failure {
    Message(String),
    /// Standard output was closed, as `head` does once it has enough.
    ReaderLeft,
}

impl Failure {
    pub(crate) fn of_file(path: &Path, cause: impl Display) -> Self {
        Self::Message(format!("{}: {cause}", path.display()))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::BadFile { path, reason, remedy: Some(remedy), .. } => {
                Self::of_file(&path, format_args!("{reason}; {}", advice(remedy)))
            }
            other => Self::Message(other.to_string()),
        }
    }
}

/// Words a remedy for a user of the command. The library's own wording names Rust calls.
fn advice(remedy: Remedy) -> String {
    match remedy {
        Remedy::ReadCsv { .. } | Remedy::ReadJsonLines | Remedy::ReadJsonArray => {
            "convert it to Parquet or Arrow IPC first".into()
        }
        Remedy::Int96Nanoseconds => "--int96-nanoseconds keeps nanoseconds".into(),
        Remedy::AllowUnterminated => "--allow-unterminated accepts such a stream".into(),
        Remedy::NoPartitions => "`load --no-partitions` leaves the folders' names out".into(),
        other => other.to_string(),
    }
}

/// Prints a result and a newline. Unlike `println!`, it does not panic on a closed pipe.
pub(crate) fn print(result: impl Display) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    writeln!(stdout, "{result}").and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::ReaderLeft,
        _ => Failure::Message(format!("cannot write to standard output: {error}")),
    })
}

/// Prints one line on standard error.
pub(crate) fn complain(message: &str) {
    // There is nowhere left to report a failure of standard error.
    let _ = io::stderr().write_all(complaint(message).as_bytes());
}

/// Makes one plain line, since file names and decoders' errors can hold line breaks and escapes.
fn complaint(message: &str) -> String {
    let parts: Vec<_> =
        message.split(char::is_control).map(str::trim).filter(|part| !part.is_empty()).collect();
    format!("pinframe: {}\n", parts.join(" "))
}

/// Starts a bar on standard error. It is drawn only on a terminal, and erased when it is dropped.
pub(crate) fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {bar:24} {elapsed:>3} {wide_msg}")
        .expect("the template is well formed");
    let bar =
        ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complaint_is_one_line_without_escapes() {
        assert_eq!(complaint("a\r\n\tb \x1b[31mc\n\n"), "pinframe: a b [31mc\n");
    }
}
