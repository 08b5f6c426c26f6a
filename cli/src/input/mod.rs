//! Reads a whole file as a table, or says what is wrong with it.

mod format;
mod ipc;
mod parquet;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::thread;

use bytes::Bytes;
use pinframe::MAX_NESTING;
use pinframe::arrow_schema::ArrowError;

pub(crate) use self::format::Format;
use crate::console::{self, Failure};
use crate::contain;
use crate::table::Table;

/// Parquet's footer is parsed by recursion, before its depth can be checked.
const STACK_BYTES: usize = 256 << 20;

pub(crate) struct Input {
    pub(crate) format: Format,
    pub(crate) table: Table,
    /// A reason to doubt that the table is whole.
    pub(crate) warning: Option<&'static str>,
}

/// Reads `path`, which may be a pipe. `memory_limit` bounds any one allocation.
pub(crate) fn read(path: &Path, memory_limit: usize) -> Result<Input, Failure> {
    let last_words = console::complaint(&format!(
        "{}: corrupt or too large: reading it needs more memory than this process may use",
        path.display()
    ));
    let contained = || {
        contain::limit_allocations(memory_limit, last_words, || {
            contain::catch_panic(|| decode(path))
        })
    };
    let decoded = thread::scope(|scope| {
        let decoder = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, contained);
        decoder.map(|decoder| decoder.join().ok().flatten())
    })?;
    decoded
        .unwrap_or_else(|| Err(Problem::corrupt("its contents contradict each other")))
        .map_err(|problem| Failure::of_file(path, problem))
}

fn decode(path: &Path) -> Result<Input, Problem> {
    let mut file = File::open(path)?;
    let mut contents = Vec::new();
    (&mut file).take(format::HEAD_BYTES).read_to_end(&mut contents)?;
    let format = Format::recognise(&contents)?;
    file.read_to_end(&mut contents)?;

    let contents = Bytes::from(contents);
    let (table, warning) = match format {
        Format::ArrowFile => (ipc::read_file(&contents.into())?, None),
        Format::ArrowStream => ipc::read_stream(&contents.into())?,
        Format::Parquet => (parquet::read(&contents)?, None),
    };
    if i64::try_from(table.rows()).is_err() {
        return Err(Problem::corrupt("it claims an impossible number of rows"));
    }
    Ok(Input { format, table, warning })
}

#[derive(Debug)]
enum Problem {
    Io(io::Error),
    Empty,
    /// Another kind of file, with a guess at which.
    Foreign(Option<&'static str>),
    CutOff(String),
    Corrupt(String),
    Unsupported(String),
    TooDeep,
}

impl Problem {
    fn corrupt(detail: impl fmt::Display) -> Self {
        // Decoders quote the damaged data, which can run to megabytes.
        Self::Corrupt(format!("{:.300}", detail.to_string()))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const FOREIGN: &str = "not an Arrow IPC or Parquet file";
        match self {
            Self::Io(error) => match error.kind() {
                io::ErrorKind::NotFound => write!(f, "no such file"),
                io::ErrorKind::IsADirectory => write!(f, "is a directory; name one file in it"),
                _ => write!(f, "cannot read it: {error}"),
            },
            Self::Empty => write!(f, "the file is empty"),
            Self::Foreign(None) => write!(f, "{FOREIGN}"),
            Self::Foreign(Some(guess)) => write!(f, "{FOREIGN}: it looks like {guess}"),
            Self::CutOff(detail) => write!(f, "cut off: {detail}"),
            Self::Corrupt(detail) => write!(f, "corrupt: {detail}"),
            Self::Unsupported(detail) => write!(f, "not supported: {detail}"),
            Self::TooDeep => {
                write!(f, "a column nests deeper than the limit of {MAX_NESTING} levels")
            }
        }
    }
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<ArrowError> for Problem {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::NotYetImplemented(detail) => Self::Unsupported(detail),
            ArrowError::ParquetError(detail) => Self::corrupt(detail),
            other => Self::corrupt(other),
        }
    }
}
