//! Recognises a file's format from its first bytes.

use super::input::InputFile;
use super::{FileResult, Problem};
use crate::error::Remedy;
use crate::io::FileFormat;

/// This many bytes are enough to recognise any format, and to guess at a text file's.
pub(super) const HEAD_BYTES: usize = 1024;

pub(super) const ARROW_MAGIC: &[u8] = b"ARROW1";
pub(super) const CONTINUATION: [u8; 4] = [0xff; 4];
pub(super) const PARQUET_MAGIC: &[u8] = b"PAR1";
pub(super) const NPY_MAGIC: &[u8] = b"\x93NUMPY";
const HDF5_MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

const SIGNATURES: &[(&[u8], FileFormat)] = &[
    (ARROW_MAGIC, FileFormat::ArrowFile),
    (&CONTINUATION, FileFormat::ArrowStream),
    (PARQUET_MAGIC, FileFormat::Parquet),
    (NPY_MAGIC, FileFormat::Npy),
    #[cfg(feature = "npy")]
    (b"PK\x03\x04", FileFormat::Npz),
    (HDF5_MAGIC, FileFormat::Hdf5),
];

/// Only binary files are compared with these, since a CSV column may be called `PARENT` or `ORCID`.
const FOREIGN_SIGNATURES: &[(&[u8], &str)] = &[
    (b"FEA1", "Feather version 1; write it again as version 2"),
    (b"PARE", "encrypted Parquet; decrypt it first"),
    (b"\x1f\x8b", "gzip; decompress it first"),
    (b"\x28\xb5\x2f\xfd", "Zstandard; decompress it first"),
    (b"\x04\x22\x4d\x18", "LZ4; decompress it first"),
    (b"\xfd7zXZ\0", "xz; decompress it first"),
    (b"BZh", "bzip2; decompress it first"),
    (b"PK\x03\x04", "a ZIP archive, such as an .npz, which needs the feature `npy`"),
    (b"PK\x05\x06", "an empty ZIP archive"),
    (b"CDF\x01", NETCDF_3),
    (b"CDF\x02", NETCDF_3),
    (b"CDF\x05", NETCDF_3),
    (b"\x0e\x03\x13\x01", "HDF4; convert it with h4toh5"),
    (b"MATLAB 5.0 MAT-file", "a MAT-file from before version 7.3; save it again with -v7.3"),
    (b"\x80\x02", PICKLE),
    (b"\x80\x03", PICKLE),
    (b"\x80\x04", PICKLE),
    (b"\x80\x05", PICKLE),
    (b"cnumpy.", PICKLE),
    (b"ORC", "ORC"),
    (b"\x89HDF", "HDF5 whose line ends were changed; copy it again as binary"),
    (b"Obj\x01", "Avro"),
    (b"SQLite format 3", "an SQLite database"),
    (b"\xff\xfe", "UTF-16 text"),
    (b"\xfe\xff", "UTF-16 text"),
];

const NETCDF_3: &str = "netCDF-3; convert it with `nccopy -k nc4`";
const PICKLE: &str = "a Python pickle, which only Python can read";

const TEXT_SIGNATURES: &[(&str, &str)] = &[
    ("version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
    ("cnumpy.", PICKLE),
    ("<", "HTML or XML, as a failed download leaves"),
];

/// Of two delimiters that are equally frequent the later one wins, since commas also occur in names
/// and numbers.
const DELIMITERS: [char; 4] = [',', '|', ';', '\t'];

pub(super) fn recognise(input: &InputFile) -> FileResult<FileFormat> {
    by_signature(&input.read(0..input.len.min(HEAD_BYTES))?).or_else(|problem| {
        // HDF5 may follow a user block, as in MATLAB's files.
        let mut starts = (9..usize::BITS - 1).map(|bit| 1 << bit).take_while(|&at| at < input.len);
        let is_hdf5 =
            |at: usize| input.read(at..at + HDF5_MAGIC.len()).is_ok_and(|it| it == HDF5_MAGIC);
        if starts.any(is_hdf5) { Ok(FileFormat::Hdf5) } else { Err(problem) }
    })
}

pub(super) fn by_signature(head: &[u8]) -> FileResult<FileFormat> {
    if head.is_empty() {
        return Err(Problem::CutOff("the file is empty".into()));
    }
    for &(signature, format) in SIGNATURES {
        if head.starts_with(signature) {
            return Ok(format);
        }
        if signature.starts_with(head) {
            return Err(Problem::CutOff("it ends inside its signature".into()));
        }
    }
    if starts_like_legacy_stream(head) {
        return Ok(FileFormat::ArrowStream);
    }
    if let Some(text) = as_text(head) {
        return Err(refuse_text(&text));
    }
    let known = FOREIGN_SIGNATURES.iter().find(|(signature, _)| head.starts_with(signature));
    Err(Problem::Foreign(known.map(|&(_, name)| name)))
}

/// Streams from before Arrow 0.15 have no signature. They open with a length that pads the schema
/// to 8 bytes, and then the schema's small offset to its root table.
fn starts_like_legacy_stream(head: &[u8]) -> bool {
    let [length, root, ..] = head.as_chunks().0 else { return false };
    let length = i32::from_le_bytes(*length);
    let root = i32::from_le_bytes(*root);
    length > root && length % 8 == 4 && (8..=32).contains(&root) && root % 4 == 0
}

/// Returns the bytes as text, if they look like text in any encoding that extends ASCII.
fn as_text(head: &[u8]) -> Option<String> {
    let is_binary = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    let text = String::from_utf8_lossy(head);
    let text = text.trim_start_matches(['\u{feff}', ' ', '\r', '\n']);
    (!head.iter().any(is_binary) && !text.starts_with('\u{fffd}')).then(|| text.into())
}

fn refuse_text(text: &str) -> Problem {
    let looks_like = |name| Problem::Foreign(Some(name));
    if let Some((_, name)) = TEXT_SIGNATURES.iter().find(|(start, _)| text.starts_with(start)) {
        return looks_like(name);
    }
    match (text.chars().next(), delimiter_of(text)) {
        (Some('{'), _) => looks_like("JSON").with_remedy(Remedy::ReadJsonLines),
        (Some('['), _) => looks_like("JSON").with_remedy(Remedy::ReadJsonArray),
        (_, Some(delimiter)) => looks_like("CSV").with_remedy(Remedy::ReadCsv { delimiter }),
        (_, None) => looks_like("text"),
    }
}

/// Returns the most frequent delimiter of the first line, outside its quotes. One word above more
/// lines is taken for a table of one column.
fn delimiter_of(text: &str) -> Option<char> {
    let mut lines = text.lines();
    let unquoted: String = lines.next()?.split('"').step_by(2).collect();
    let count = |delimiter: &char| unquoted.matches(*delimiter).count();
    let has_one_column = !unquoted.contains(' ') && lines.next().is_some_and(|it| !it.is_empty());
    let most_frequent = DELIMITERS.into_iter().max_by_key(count).filter(|it| count(it) > 0);
    most_frequent.or(has_one_column.then_some(','))
}
