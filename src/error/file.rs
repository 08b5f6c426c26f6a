//! What is wrong with a file, and what would load it.

use std::fmt;

/// What is wrong with the file of an [`Error::BadFile`](super::Error::BadFile).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileFault {
    /// No file exists at that path.
    NotFound,
    /// The operating system would not read the file.
    Unreadable,
    /// The file ends too soon.
    CutOff,
    /// The file's contents break its format's rules.
    Corrupt,
    /// The file is of another kind, or uses a feature that pinframe does not read.
    Unsupported,
    /// A part of the file claims more than a quarter of the memory that the process may use.
    TooLarge,
    /// The file lacks the chosen columns, dataset or block, or differs from the other files.
    Mismatch,
}

/// Another way to load a file that was refused. It prints as advice for Rust, and a front end in
/// another language can word its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Remedy {
    /// Give a reader of CSV to [`Loader::reader`](crate::Loader::reader).
    #[non_exhaustive]
    ReadCsv {
        /// The character that seems to separate the file's values.
        delimiter: char,
    },
    /// Give a reader of JSON, with an object on each line, to
    /// [`Loader::reader`](crate::Loader::reader).
    ReadJsonLines,
    /// Parse the file as one JSON array first.
    ReadJsonArray,
    /// Read Parquet's INT96 times in nanoseconds.
    Int96Nanoseconds,
    /// Accept an IPC stream that has no end marker.
    AllowUnterminated,
    /// Make no columns of `key=value` folders.
    NoPartitions,
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReadCsv { .. } => "give arrow-csv's reader to `Loader::reader`",
            Self::ReadJsonLines => "give arrow-json's reader to `Loader::reader`",
            Self::ReadJsonArray => {
                "write one object on each line, and give arrow-json's reader to `Loader::reader`"
            }
            Self::Int96Nanoseconds => "`Loader::int96_nanoseconds` keeps nanoseconds",
            Self::AllowUnterminated => "`Loader::allow_unterminated` accepts such a stream",
            Self::NoPartitions => "`Loader::partitions(false)` leaves the folders' names out",
        })
    }
}
