//! What each format's reader must do.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::SchemaRef;

use super::input::InputFile;
use super::{FileResult, Problem};
use crate::expr::ColumnBounds;
use crate::io::FileFormat;
use crate::io::chunk::DecodeUnit;
use crate::io::loader::ScanOptions;

/// A reader gives a field of times this key in its metadata where the file does not say whether they are
/// instants or local times. They then take the zone of the other files' times, and the key is removed.
pub(super) const ZONE_UNKNOWN: &str = "pinframe:zone_unknown";

/// A reader gives a field this key where its numbers count time from a date, with a value such as
/// `days since 2020-01-01`. Files whose values differ are a conflict.
pub(super) const TIME_UNITS: &str = "pinframe:time_units";

pub(super) type RowRanges = Vec<Range<usize>>;
pub(super) type FileUnits = Box<dyn Iterator<Item = FileResult<DecodeUnit>> + Send>;

/// The size of one dictionary in a file. The sum over a column's dictionaries tells how wide its
/// keys must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct DictionarySize {
    /// A hash of the dictionary's bytes in the file, so that equal dictionaries count once.
    pub(super) fingerprint: u64,
    /// An upper bound on the number of values.
    pub(super) len: usize,
}

/// A reader's parsed headers, without its descriptor.
pub(super) struct ClosedReader {
    /// An estimate of the memory that they take.
    pub(super) bytes: usize,
    /// This must be given the same file, unchanged.
    pub(super) reopen: Box<dyn FnOnce(Arc<InputFile>) -> Box<dyn FormatReader> + Send>,
}

/// The reader of one file, whose headers have been read and checked.
pub(super) trait FormatReader: Send {
    /// Returns the schema, which also lists the columns that cannot be read. Decoded arrays have
    /// exactly these types.
    fn schema(&self) -> SchemaRef;
    fn rows(&self) -> usize;

    /// Returns the row count of each part that can be read without the others.
    fn row_groups(&self) -> Vec<usize> {
        vec![self.rows()]
    }

    /// Returns the rows of an array's chunks, which are decoded whole, and how many of the first lie before row zero.
    fn chunk_rows(&self, _column: usize) -> (usize, usize) {
        (1, 0)
    }

    /// Refuses a column that the schema lists but that cannot be read.
    fn check(&self, _column: usize) -> FileResult<()> {
        Ok(())
    }

    /// Returns the bytes of a column's text, where the headers tell them.
    fn text_bytes(&self, _column: usize) -> usize {
        0
    }

    /// Returns whether the headers say that all of a column's rows are null.
    fn has_only_nulls(&self, _column: usize) -> bool {
        false
    }

    /// Returns what the headers tell of a column's values in a row group.
    fn bounds(&self, _column: usize, _row_group: usize) -> ColumnBounds {
        ColumnBounds::UNKNOWN
    }

    /// Lists the dictionaries that a column's rows use, at any depth. Only those with keys of 8 or
    /// 16 bits need to be listed.
    fn dictionaries(&self, _column: usize) -> FileResult<Vec<DictionarySize>> {
        Ok(Vec::new())
    }

    /// Returns whether a column needs no decoding.
    fn is_stored(&self, _column: usize) -> bool {
        false
    }

    /// Returns the decompressed bytes of a column's pages, if the device can decode those.
    fn page_bytes(&self, _column: usize) -> Option<usize> {
        None
    }

    /// Makes the units give such a column as its pages.
    fn leave_encoded(&mut self, _column: usize) {}

    /// Closes the file, and keeps its headers if those are dear to parse again.
    fn close(self: Box<Self>) -> Option<ClosedReader> {
        None
    }

    fn warning(&self) -> Option<&'static str> {
        None
    }

    /// Plans the units that decode these columns and ranges of rows. Both must ascend, and the rows must
    /// exist. No unit has rows of two ranges. `window` is how many bytes are decoded ahead.
    fn units(self: Box<Self>, columns: Vec<usize>, rows: RowRanges, window: usize) -> FileUnits;
}

/// Cuts ranges of a file's rows where its row groups end. Each part has its group's position, and rows that count
/// from that group's start.
#[cfg(any(feature = "ipc", feature = "parquet"))]
pub(super) fn by_row_group(row_groups: &[usize], ranges: RowRanges) -> Vec<(usize, Range<usize>)> {
    let (mut parts, mut group, mut start) = (Vec::new(), 0, 0);
    for mut rest in ranges {
        while !rest.is_empty() {
            let end = start + row_groups[group];
            if rest.start < end {
                parts.push((group, rest.start - start..rest.end.min(end) - start));
                rest.start = rest.end.min(end);
            } else {
                (group, start) = (group + 1, end);
            }
        }
    }
    parts
}

pub(super) fn reader_of(
    format: FileFormat,
    input: &Arc<InputFile>,
    scan: &ScanOptions,
) -> FileResult<Box<dyn FormatReader>> {
    let has_datasets = matches!(format, FileFormat::Hdf5 | FileFormat::Npz);
    if scan.dataset.is_some() && !has_datasets {
        let reason = format!("it is {format}, and only HDF5 and .npz have datasets");
        return Err(Problem::Mismatch(reason));
    }
    if scan.block.is_some() && format != FileFormat::Hdf5 {
        let reason = format!("it is {format}, and only HDF5 has blocks");
        return Err(Problem::Mismatch(reason));
    }
    Ok(match format {
        #[cfg(feature = "ipc")]
        FileFormat::ArrowFile => Box::new(super::ipc::Ipc::open_file(input)?),
        #[cfg(feature = "ipc")]
        FileFormat::ArrowStream => Box::new(super::ipc::Ipc::open_stream(input, scan)?),
        #[cfg(feature = "parquet")]
        FileFormat::Parquet => Box::new(super::parquet::Parquet::open(input, scan)?),
        #[cfg(feature = "npy")]
        FileFormat::Npy => Box::new(super::npy::open(input)?),
        #[cfg(feature = "npy")]
        FileFormat::Npz => Box::new(super::npy::open_archive(input, scan)?),
        #[cfg(feature = "hdf5")]
        FileFormat::Hdf5 => Box::new(super::hdf5::open(input, scan)?),
        #[allow(unreachable_patterns)]
        other => {
            let reason = format!("it is {other}, and pinframe was built without that feature");
            return Err(Problem::Unsupported(reason));
        }
    })
}
