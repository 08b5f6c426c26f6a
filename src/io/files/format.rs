//! Tells a file's format from its first bytes.

use super::input::Input;
use super::{Outcome, Problem};
use crate::io::FileFormat;

/// Enough to recognise any format, and to guess at a text file's.
pub(super) const HEAD_BYTES: usize = 1024;

pub(super) const ARROW_MAGIC: &[u8] = b"ARROW1";
pub(super) const CONTINUATION: [u8; 4] = [0xff; 4];
pub(super) const PARQUET_MAGIC: &[u8] = b"PAR1";
const HDF5_MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

const SIGNATURES: [(&[u8], FileFormat); 5] = [
    (ARROW_MAGIC, FileFormat::ArrowFile),
    (&CONTINUATION, FileFormat::ArrowStream),
    (PARQUET_MAGIC, FileFormat::Parquet),
    (b"\x93NUMPY", FileFormat::Npy),
    (HDF5_MAGIC, FileFormat::Hdf5),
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
    (b"PK\x03\x04", "a ZIP archive, such as an .npz or a spreadsheet; unpack it first"),
    (b"\x89HDF", "HDF5 whose line ends were changed; copy it again as binary"),
    (b"Obj\x01", "Avro"),
    (b"SQLite format 3", "an SQLite database"),
    (b"\xff\xfe", "UTF-16 text"),
    (b"\xfe\xff", "UTF-16 text"),
];

pub(super) fn recognise(input: &Input) -> Outcome<FileFormat> {
    by_signature(&input.read(0..input.len.min(HEAD_BYTES))?).or_else(|problem| {
        // HDF5 may follow a block of its user's, as in MATLAB's files.
        let mut starts = (9..usize::BITS - 1).map(|bit| 1 << bit).take_while(|&at| at < input.len);
        let is_hdf5 =
            |at: usize| input.read(at..at + HDF5_MAGIC.len()).is_ok_and(|it| it == HDF5_MAGIC);
        if starts.any(is_hdf5) { Ok(FileFormat::Hdf5) } else { Err(problem) }
    })
}

pub(super) fn by_signature(head: &[u8]) -> Outcome<FileFormat> {
    if head.is_empty() {
        return Err(Problem::CutOff("the file is empty".into()));
    }
    for (signature, format) in SIGNATURES {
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
    let known = FOREIGN_SIGNATURES.iter().find(|(signature, _)| head.starts_with(signature));
    Err(Problem::Foreign(known.map(|&(_, name)| name).or_else(|| guess_text(head))))
}

/// Streams from before Arrow 0.15 have no signature. They open with a length that pads the schema
/// to 8 bytes, and then the schema's small offset to its root table.
fn starts_like_legacy_stream(head: &[u8]) -> bool {
    let [length, root, ..] = head.as_chunks().0 else { return false };
    let (length, root) = (i32::from_le_bytes(*length), i32::from_le_bytes(*root));
    length > root && length % 8 == 4 && (8..=32).contains(&root) && root % 4 == 0
}

fn guess_text(head: &[u8]) -> Option<&'static str> {
    let is_binary = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
    if head.iter().any(is_binary) {
        return None;
    }
    let text = String::from_utf8_lossy(head);
    let first_line = text.trim_start_matches('\u{feff}').trim_start().lines().next()?;
    Some(if first_line.starts_with(['{', '[']) {
        "JSON; convert it first, or in Rust give arrow-json's reader to `Loader::reader`"
    } else if first_line.starts_with('<') {
        "HTML or XML, as a failed download leaves"
    } else if first_line.contains([',', ';', '\t']) {
        "CSV; convert it first, or in Rust give arrow-csv's reader to `Loader::reader`"
    } else {
        "text"
    })
}
