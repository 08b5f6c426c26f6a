//! Tells a file's format from its first bytes.

use super::{Problem, ipc, parquet};

/// Enough to recognise any format, and to guess at a text file's.
pub(super) const HEAD_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    ArrowFile,
    ArrowStream,
    Parquet,
}

const SIGNATURES: [(&[u8], Format); 3] = [
    (ipc::FILE_MAGIC, Format::ArrowFile),
    (&ipc::CONTINUATION, Format::ArrowStream),
    (parquet::MAGIC, Format::Parquet),
];

const FOREIGN_SIGNATURES: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
    (b"FEA1", "Feather version 1; write it again as version 2"),
    (b"PARE", "encrypted Parquet; decrypt it first"),
    (b"\x1f\x8b", "gzip; decompress it first"),
    (b"\x28\xb5\x2f\xfd", "Zstandard; decompress it first"),
    (b"\x04\x22\x4d\x18", "LZ4; decompress it first"),
    (b"\xfd7zXZ\0", "xz; decompress it first"),
    (b"BZh", "bzip2; decompress it first"),
    (b"PK\x03\x04", "a ZIP archive or a spreadsheet"),
    (b"\x89HDF", "HDF5"),
    (b"\x93NUMPY", "a NumPy array"),
    (b"Obj\x01", "Avro"),
    (b"SQLite format 3", "an SQLite database"),
    (b"\xff\xfe", "UTF-16 text"),
    (b"\xfe\xff", "UTF-16 text"),
];

impl Format {
    pub(super) fn recognise(head: &[u8]) -> Result<Self, Problem> {
        if head.is_empty() {
            return Err(Problem::Empty);
        }
        for (signature, format) in SIGNATURES {
            if head.starts_with(signature) {
                return Ok(format);
            }
            if signature.starts_with(head) {
                return Err(Problem::CutOff("it ends inside its signature".into()));
            }
        }
        if ipc::starts_like_legacy_stream(head) {
            return Ok(Self::ArrowStream);
        }
        let known = FOREIGN_SIGNATURES
            .iter()
            .find_map(|&(signature, name)| head.starts_with(signature).then_some(name));
        Err(Problem::Foreign(known.or_else(|| guess_text(head))))
    }

    /// The name for people.
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::ArrowFile => "Arrow IPC file",
            Self::ArrowStream => "Arrow IPC stream",
            Self::Parquet => "Parquet",
        }
    }

    /// The name in JSON.
    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::ArrowFile => "arrow-file",
            Self::ArrowStream => "arrow-stream",
            Self::Parquet => "parquet",
        }
    }
}

fn guess_text(head: &[u8]) -> Option<&'static str> {
    let is_binary = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    if head.iter().any(is_binary) {
        return None;
    }
    let text = String::from_utf8_lossy(head);
    let first_line = text.trim_start_matches('\u{feff}').trim_start().lines().next()?;
    Some(if first_line.starts_with(['{', '[']) {
        "JSON; convert it first, with Polars or pyarrow for example"
    } else if first_line.starts_with('<') {
        "HTML or XML, as a failed download leaves"
    } else if first_line.contains([',', ';', '\t']) {
        "CSV; convert it first, with Polars or pyarrow for example"
    } else {
        "text"
    })
}
