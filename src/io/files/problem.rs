//! What is wrong with a file, before the file's name is added to make an [`Error`].

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use arrow_schema::ArrowError;

use crate::column::MAX_NESTING;
use crate::error::kind::is_exhaustion;
use crate::error::{Error, FileFault, Remedy};

pub(super) type FileResult<T> = Result<T, Problem>;

pub(super) const MAX_LISTED: usize = 20;

/// Joins the first names for a message, and counts the others.
pub(super) fn list(names: impl ExactSizeIterator<Item = String>) -> String {
    let more = (names.len() > MAX_LISTED).then(|| format!("{} more", names.len() - MAX_LISTED));
    names.take(MAX_LISTED).chain(more).collect::<Vec<_>>().join(", ")
}

#[derive(Debug)]
pub(super) enum Problem {
    Io(io::Error),
    /// A folder or a glob has no files.
    Missing(String),
    /// The file is of another kind. The text is a guess at which.
    Foreign(Option<&'static str>),
    CutOff(String),
    Corrupt(String),
    Unsupported(String),
    /// This many bytes would have to be decoded at once.
    TooLarge(usize),
    Mismatch(String),
    /// An error that names its file already, or that is not the file's fault.
    Named(Error),
    Remediable(Box<Problem>, Remedy),
}

impl Problem {
    pub(super) fn corrupt(detail: impl fmt::Display) -> Self {
        // Decoders quote the damaged data, which can run to megabytes.
        Self::Corrupt(format!("{:.300}", detail.to_string()))
    }

    pub(super) fn with_remedy(self, remedy: Remedy) -> Self {
        Self::Remediable(self.into(), remedy)
    }

    /// Rewords the problem for a file that a search found. It drops the advice to use another
    /// reader, which would not load the other files.
    pub(super) fn among_files(self) -> Self {
        match self {
            Self::Remediable(problem, _) if matches!(*problem, Self::Foreign(_)) => {
                problem.among_files()
            }
            Self::Foreign(_) => Self::Unsupported(format!(
                "the search found it, and it is {}; a glob such as `**/*.parquet` leaves it out",
                self.describe().1
            )),
            other => other,
        }
    }

    pub(super) fn changed() -> Self {
        Self::Mismatch("it has changed since it was opened".into())
    }

    pub(super) fn too_deep() -> Self {
        Self::Unsupported(format!("a column nests deeper than the limit of {MAX_NESTING} levels"))
    }

    pub(super) fn into_error(self, path: &Path) -> Error {
        match self {
            Self::Io(error) if is_exhaustion(&error) => {
                let action = "get the descriptors, memory or temporary space to read a file";
                Error::System { action, source: Arc::new(error) }
            }
            Self::Named(error @ Error::System { .. }) => error,
            problem => {
                let remedy = match &problem {
                    Self::Remediable(_, remedy) => Some(*remedy),
                    Self::Named(Error::BadFile { remedy, .. }) => *remedy,
                    _ => None,
                };
                let (fault, reason) = problem.describe();
                Error::BadFile { path: path.into(), fault, reason, remedy }
            }
        }
    }

    pub(super) fn describe(self) -> (FileFault, String) {
        const FOREIGN: &str = "not an Arrow IPC, Parquet, NumPy or HDF5 file";
        match self {
            Self::Io(error) => match error.kind() {
                io::ErrorKind::NotFound => (FileFault::NotFound, "no such file".into()),
                io::ErrorKind::UnexpectedEof => (
                    FileFault::CutOff,
                    "cut off: it ends sooner than it did, or than it says".into(),
                ),
                _ => (FileFault::Unreadable, format!("cannot read it: {error}")),
            },
            Self::Foreign(None) => (FileFault::Unsupported, FOREIGN.into()),
            Self::Foreign(Some(guess)) => {
                (FileFault::Unsupported, format!("{FOREIGN}: it looks like {guess}"))
            }
            Self::Missing(detail) => (FileFault::NotFound, detail),
            Self::CutOff(detail) => (FileFault::CutOff, format!("cut off: {detail}")),
            Self::Corrupt(detail) => (FileFault::Corrupt, format!("corrupt: {detail}")),
            Self::Unsupported(detail) => {
                (FileFault::Unsupported, format!("not supported: {detail}"))
            }
            Self::TooLarge(bytes) => (
                FileFault::TooLarge,
                format!(
                    "corrupt or too large: a part of it claims {bytes} bytes, which is more memory \
                     than one may take"
                ),
            ),
            Self::Mismatch(detail) => (FileFault::Mismatch, detail),
            Self::Remediable(problem, _) => problem.describe(),
            Self::Named(Error::BadFile { fault, reason, .. }) => (fault, reason),
            Self::Named(other) => Self::corrupt(other).describe(),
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
