//! Opens the files that the command is given, and reads one whole.

use std::path::Path;

use pinframe::{FileFormat, Loader};

use crate::args::ReadArgs;
use crate::console::Failure;
use crate::contain;
use crate::output::Destination;
use crate::table::Table;

pub(crate) struct Input {
    pub(crate) format: FileFormat,
    pub(crate) table: Table,
    /// The reasons to doubt that the table is whole. Each starts with the file's name.
    pub(crate) warnings: Vec<String>,
}

/// Reads `path`, which may be a pipe, into ordinary memory.
pub(crate) fn read(
    path: &Path,
    reading: &ReadArgs,
    destination: Option<&Destination>,
    memory_limit: usize,
) -> Result<Input, Failure> {
    contained(&[path], || {
        let dataset = reading.apply_to(Loader::file(path)).open()?;
        if let Some(destination) = destination {
            destination.check_against(&dataset)?;
        }
        if dataset.least_bytes() > memory_limit {
            return Err(Failure::of_file(path, TOO_LARGE));
        }
        let schema = dataset.schema().clone();
        let warnings = dataset.warnings().to_vec();
        let format = dataset.format().expect("a file has a format");
        let batches = dataset.read().collect::<Result<_, _>>()?;
        Ok(Input { format, table: Table { schema, batches }, warnings })
    })
}

const TOO_LARGE: &str =
    "corrupt or too large: reading it needs more memory than this process may use";

/// Runs work that reads these files. A decoder's panic, which the loader turns into an error, prints
/// nothing.
pub(crate) fn contained<T>(
    paths: &[impl AsRef<Path>],
    work: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let subject = match paths {
        [only] => only.as_ref(),
        _ => Path::new("one of the files"),
    };
    contain::catch_panic(work)
        .unwrap_or_else(|| Err(Failure::of_file(subject, "corrupt: reading it panicked")))
}

/// Returns a format's name in JSON.
pub(crate) fn key_of(format: FileFormat) -> String {
    match format {
        FileFormat::ArrowFile => "arrow-file".into(),
        FileFormat::ArrowStream => "arrow-stream".into(),
        FileFormat::Npy => "npy".into(),
        FileFormat::Npz => "npz".into(),
        other => other.to_string().to_lowercase(),
    }
}
