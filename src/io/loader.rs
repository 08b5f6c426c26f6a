//! The builder that says what to load.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
#[cfg(feature = "files")]
use std::{path::Path, sync::Arc};

use arrow_array::RecordBatchReader;
use arrow_schema::Schema;

use super::Dataset;
#[cfg(feature = "files")]
use super::files;
use crate::column::positions_of;
use crate::error::{Error, Result};
use crate::expr::Expr;

/// Names a dataset, and the columns and rows that are wanted of it. Only [`Loader::open`] reads or
/// blocks.
///
/// ```
/// # #[cfg(feature = "parquet")] {
/// use pinframe::{Device, LoadOptions, Loader};
///
/// let flights = Loader::file("datasets/flights.parquet").columns(["dep_delay"]).open()?;
/// let mut rows = 0;
/// for batch in Device::auto()?.load_batches(flights, &LoadOptions::new())? {
///     rows += batch?.num_rows();
/// }
/// assert_eq!(rows, 336_776);
/// # }
/// # Ok::<(), pinframe::Error>(())
/// ```
#[must_use]
pub struct Loader {
    source: LoaderSource,
    scan: ScanOptions,
}

enum LoaderSource {
    #[cfg(feature = "files")]
    Files {
        sources: Vec<files::FileSource>,
        is_list: bool,
    },
    Reader(Box<dyn RecordBatchReader + Send>),
}

/// The columns and rows to read, and how to read them. [`Loader`]'s methods describe each field.
#[derive(Clone, Debug)]
pub(super) struct ScanOptions {
    pub(super) columns: Option<Vec<String>>,
    pub(super) rows: Range<usize>,
    pub(super) filter: Option<Expr>,
    /// The last of the `columns`, which are read only for the filter.
    pub(super) filter_columns: Vec<String>,
    pub(super) dataset: Option<String>,
    pub(super) block: Option<Vec<Range<usize>>>,
    pub(super) has_partitions: bool,
    pub(super) int96_nanoseconds: bool,
    pub(super) allows_unterminated: bool,
    /// Whether the columns of a pandas index follow the chosen ones.
    pub(super) reads_index: bool,
    /// Whether the rows will leave their order, so that even a single file's RangeIndex needs a column.
    pub(super) is_reordered: bool,
}

impl Default for ScanOptions {
    fn default() -> Self {
        Self {
            columns: None,
            rows: range_of(..),
            filter: None,
            filter_columns: Vec::new(),
            dataset: None,
            block: None,
            has_partitions: true,
            int96_nanoseconds: false,
            allows_unterminated: false,
            reads_index: false,
            is_reordered: false,
        }
    }
}

impl ScanOptions {
    /// Returns the positions of the chosen columns, in the order in which they were named.
    pub(super) fn positions(&self, schema: &Schema) -> Result<Vec<usize>> {
        match &self.columns {
            Some(names) => {
                positions_of(schema, &names.iter().map(String::as_str).collect::<Vec<_>>())
            }
            None => Ok((0..schema.fields().len()).collect()),
        }
    }
}

fn range_of(bounds: impl RangeBounds<usize>) -> Range<usize> {
    let start = match bounds.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match bounds.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => usize::MAX,
    };
    start..end
}

impl Loader {
    /// Loads a file, a folder or a glob. Each file's format is recognised from its content, and a
    /// pipe is first copied to a temporary file.
    ///
    /// A folder is searched in depth, and its `key=value` folders become columns. Files come in sorted
    /// order, without those whose names begin with `_` or `.`. They get one schema: columns are matched
    /// by name, a file that lacks one has nulls there, and types widen to what holds all the values.
    #[cfg(feature = "files")]
    pub fn file(path: impl AsRef<Path>) -> Self {
        let sources = vec![files::FileSource::Path(path.as_ref().into())];
        Self::of(LoaderSource::Files { sources, is_list: false })
    }

    /// Loads files, folders and globs, whose rows follow each other in this order. The `key=value`
    /// folders right above each file become columns.
    #[cfg(feature = "files")]
    pub fn files(paths: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        let sources = paths.into_iter().map(|path| files::FileSource::Path(path.as_ref().into()));
        Self::of(LoaderSource::Files { sources: sources.collect(), is_list: true })
    }

    /// Loads the contents of one file. They are not copied, except that HDF5 is read from a
    /// temporary file.
    #[cfg(feature = "files")]
    pub fn bytes(contents: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let sources = vec![files::FileSource::Bytes("<bytes>".into(), Arc::new(contents))];
        Self::of(LoaderSource::Files { sources, is_list: false })
    }

    /// Loads any mix of paths and contents. A pandas index is read beside the chosen columns.
    #[cfg(all(feature = "bindings", feature = "files"))]
    pub(crate) fn with_index(
        sources: Vec<files::FileSource>,
        is_list: bool,
        is_reordered: bool,
    ) -> Self {
        let scan = ScanOptions { reads_index: true, is_reordered, ..ScanOptions::default() };
        Self { source: LoaderSource::Files { sources, is_list }, scan }
    }

    /// Loads any other source of batches, such as arrow-rs's readers of CSV and JSON.
    pub fn reader(reader: impl RecordBatchReader + Send + 'static) -> Self {
        Self::of(LoaderSource::Reader(Box::new(reader)))
    }

    fn of(source: LoaderSource) -> Self {
        Self { source, scan: ScanOptions::default() }
    }

    /// Loads only these columns, in this order.
    pub fn columns(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.scan.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Loads only these rows, counted through all files, as far as there are any.
    pub fn rows(mut self, rows: impl RangeBounds<usize>) -> Self {
        self.scan.rows = range_of(rows);
        self
    }

    /// Loads only the rows for which a condition is true. It may name columns that are not loaded, and sees the
    /// values before any cast. A second call adds to the first.
    ///
    /// Partitions and Parquet's row groups are skipped where their values or their statistics rule them out. The
    /// device filters the rest batch by batch, so only the rows that pass need to fit. [`Loader::rows`] and the rows
    /// that errors name count before the filter.
    pub fn filter(mut self, condition: Expr) -> Self {
        self.scan.filter = Some(match self.scan.filter {
            Some(earlier) => earlier & condition,
            None => condition,
        });
        self
    }

    /// Whether `key=value` folders become columns, as they do by default.
    #[cfg(feature = "files")]
    pub fn partitions(mut self, are_columns: bool) -> Self {
        self.scan.has_partitions = are_columns;
        self
    }

    /// Whether Parquet's INT96 times, which Spark and Hive write, are read in nanoseconds. Those hold
    /// only the years 1678 to 2261. By default they are read in microseconds. Either way, a time that
    /// the unit cannot hold is an error.
    #[cfg(feature = "parquet")]
    pub fn int96_nanoseconds(mut self, is_on: bool) -> Self {
        self.scan.int96_nanoseconds = is_on;
        self
    }

    /// Whether an IPC stream may lack its end marker. By default that is an error, since a stream
    /// that was cut off between two batches looks the same.
    #[cfg(feature = "ipc")]
    pub fn allow_unterminated(mut self, is_allowed: bool) -> Self {
        self.scan.allows_unterminated = is_allowed;
        self
    }

    /// Loads the HDF5 dataset at this path, or the group whose equally long datasets are the
    /// columns. Without it, a file must have only one dataset. In an `.npz` it names an array, and
    /// `/` names them all.
    #[cfg(any(feature = "hdf5", feature = "npy"))]
    pub fn dataset(mut self, path: impl Into<String>) -> Self {
        self.scan.dataset = Some(path.into());
        self
    }

    /// Loads only this block of an HDF5 dataset: a range for each of its first dimensions, clipped
    /// to its shape. [`Loader::rows`] counts within it.
    #[cfg(feature = "hdf5")]
    pub fn block(mut self, ranges: impl IntoIterator<Item: RangeBounds<usize>>) -> Self {
        self.scan.block = Some(ranges.into_iter().map(range_of).collect());
        self
    }

    /// Finds the files, and reads and checks their headers, several at once. It reads rows only for the
    /// categories of an ordered dictionary that a filter compares.
    ///
    /// # Errors
    /// [`Error::BadFile`] names a file and what is wrong with it, or with what was chosen from it.
    /// It also names a folder or a glob without files, and two files whose types conflict.
    /// [`Error::InvalidArgument`] is for a range that ends before it starts, or no file at all. A filter
    /// is checked as a [`Query`](crate::Query) checks it.
    pub fn open(self) -> Result<Dataset> {
        let Self { source, mut scan } = self;
        if let (Some(chosen), Some(condition)) = (&mut scan.columns, &scan.filter) {
            let names = condition.column_names().into_iter().map(String::from);
            scan.filter_columns = names.filter(|name| !chosen.contains(name)).collect();
            chosen.extend_from_slice(&scan.filter_columns);
        }
        let ranges = || scan.block.iter().flatten().chain([&scan.rows]);
        if let Some(range) = ranges().find(|range| range.end < range.start) {
            return Err(Error::invalid_argument(format!(
                "the range {range:?} ends before it starts"
            )));
        }
        match source {
            #[cfg(feature = "files")]
            LoaderSource::Files { sources, is_list } => files::open_all(sources, is_list, scan),
            LoaderSource::Reader(reader) => Dataset::of_reader(reader, &scan),
        }
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("choice", &self.scan).finish_non_exhaustive()
    }
}
