//! A source that has been opened, and whose rows have yet to be read.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, iter};

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::{DataType, SchemaRef};

use super::chunk::{DecodeUnit, RowChunk, next_rows};
use super::decoding::{DecodeThreads, ParallelDecoder};
use super::filter::RowFilter;
use super::groups::{BatchSize, Groups};
use super::loader::ScanOptions;
use crate::column::Layout;
use crate::error::{Error, Result};
use crate::system::LeakedByChild;
use crate::tuning::{DECODE_WINDOW, MAX_HOST_BATCH_BYTES};

pub(super) type RowChunks = Box<dyn Iterator<Item = Result<RowChunk>> + Send>;
pub(super) type DatasetUnits = Box<dyn Iterator<Item = Result<DecodeUnit>> + Send>;

/// A kind of file that a [`Loader`](crate::Loader) reads, with the feature of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileFormat {
    /// An Arrow IPC file, or Feather 2: `ipc`.
    ArrowFile,
    /// An Arrow IPC stream: `ipc`.
    ArrowStream,
    /// A Parquet file: `parquet`.
    Parquet,
    /// One NumPy array: `npy`.
    Npy,
    /// An HDF5 file: `hdf5`.
    Hdf5,
    /// A ZIP archive of NumPy arrays: `npy`.
    Npz,
}

impl fmt::Display for FileFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ArrowFile => "Arrow IPC file",
            Self::ArrowStream => "Arrow IPC stream",
            Self::Parquet => "Parquet",
            Self::Npy => "NumPy",
            Self::Hdf5 => "HDF5",
            Self::Npz => "NumPy archive",
        })
    }
}

/// What a [`Loader`](crate::Loader) has opened, for [`Device::load`](crate::Device::load) or
/// [`Device::load_batches`](crate::Device::load_batches). No method that borrows it reads or blocks.
pub struct Dataset {
    /// The columns and the number of rows that are read. A filter leaves fewer.
    pub(super) schema: SchemaRef,
    pub(super) rows: Option<usize>,
    pub(super) filter: Option<RowFilter>,
    /// The number of rows in all the files, chosen or not.
    #[cfg_attr(not(any(feature = "bindings", feature = "files")), expect(dead_code))]
    pub(crate) all_rows: Option<usize>,
    /// The bytes of each column's text, as far as the headers tell.
    pub(super) text_bytes: Vec<usize>,
    /// Whether every column is known to go from its files straight into the staging ring.
    pub(super) is_stored: bool,
    /// Whether every file holds every column, with the schema's type.
    pub(super) is_uniform: bool,
    /// Whether every file has each column as pages that the device can decode.
    pub(super) has_pages: Vec<bool>,
    /// The bytes of the chosen rows' share of those pages, once they are decompressed.
    pub(super) page_bytes: usize,
    pub(super) files: Vec<PathBuf>,
    pub(super) format: Option<FileFormat>,
    pub(super) warnings: Vec<String>,
    pub(super) source: DatasetSource,
    /// Whether only the thread that asks for a batch may read the source, and never ahead.
    pub(crate) is_read_by_caller: bool,
}

pub(super) enum DatasetSource {
    /// The plan, and what is kept of the first files, by their index in the plan.
    #[cfg(feature = "files")]
    Files(super::files::ReadPlan, std::collections::HashMap<usize, super::files::KeptFile>),
    Reader(RowChunks),
}

/// Some rows of one split of a dataset, counted among those that pass its filter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Portion {
    pub(crate) split: usize,
    pub(crate) rows: Range<usize>,
}

pub(crate) fn read_only_once() -> Error {
    Error::invalid_argument("a reader can be read only once; load it, and use the table")
}

impl Dataset {
    pub(super) fn of_reader(
        mut reader: Box<dyn RecordBatchReader + Send>,
        scan: &ScanOptions,
    ) -> Result<Self> {
        if scan.dataset.is_some() || scan.block.is_some() {
            return Err(Error::invalid_argument("a reader has no datasets and no blocks"));
        }
        let declared = reader.schema();
        let mut rest = scan.rows.clone();
        let mut index = 0;
        let positions = scan.positions(&declared)?;
        let schema = Arc::new(declared.project(&positions)?);
        let is_chosen = |name: &String| !scan.filter_columns.contains(name);
        let filter =
            scan.filter.as_ref().map(|it| RowFilter::new(it, &schema, is_chosen)).transpose()?;
        let chunks = iter::from_fn(move || {
            if rest.end == 0 {
                return None;
            }
            let chunk = reader.next()?.map_err(Error::from).and_then(|batch| {
                if batch.schema_ref().fields() != declared.fields() {
                    let expected = declared.clone();
                    let found = batch.schema();
                    return Err(Error::SchemaMismatch { batch: index, expected, found });
                }
                let rows = next_rows(&mut rest, batch.num_rows());
                index += 1;
                let arrays = positions.iter().map(|&position| batch.column(position).clone());
                Ok(RowChunk::of(batch.num_rows(), arrays).slice(rows))
            });
            if chunk.is_err() {
                rest = 0..0;
            }
            Some(chunk)
        });
        let text_bytes = vec![0; schema.fields().len()];
        let source = DatasetSource::Reader(Box::new(chunks.fuse()));
        Ok(Self {
            has_pages: vec![false; schema.fields().len()],
            page_bytes: 0,
            schema,
            rows: None,
            filter,
            all_rows: None,
            is_uniform: true,
            text_bytes,
            is_stored: false,
            files: Vec::new(),
            format: None,
            warnings: Vec::new(),
            source,
            is_read_by_caller: false,
        })
    }

    /// The chosen columns, before any cast.
    pub fn schema(&self) -> &SchemaRef {
        self.filter.as_ref().map_or(&self.schema, |filter| &filter.schema)
    }

    /// The number of chosen rows. Files tell it in advance, unless there is a filter. A reader does not.
    pub fn num_rows(&self) -> Option<usize> {
        self.rows.filter(|_| self.filter.is_none())
    }

    /// The least memory that the chosen rows take, in bytes. It is exact for columns of fixed size
    /// without nulls, and zero with a filter.
    pub fn least_bytes(&self) -> usize {
        self.least_bytes_as(&self.schema)
            .filter(|_| self.filter.is_none())
            .fold(0, usize::saturating_add)
    }

    /// The dataset's files, in the order of their rows.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// The format of the first file.
    pub fn format(&self) -> Option<FileFormat> {
        self.format
    }

    /// Reasons to doubt that the dataset is complete, each with its file's name.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Reads the dataset into ordinary memory instead of onto a device, as the file's own batches
    /// or parts of them. It blocks in `next`, and ends after its first error. It decodes ahead on a
    /// thread for each core. All such reads share those threads, which stay until the process ends.
    ///
    /// # Errors
    /// Each item can be an error of [`Loader::open`](crate::Loader::open), or [`Error::System`] without threads.
    /// A dataset with a filter gives only [`Error::InvalidArgument`], since that needs a device. So does an
    /// iterator in a forked child, if the parent had begun it.
    pub fn read(self) -> impl Iterator<Item = Result<RecordBatch>> + Send + 'static {
        // The threads are those of the process that asks for the first batch, which may be a forked child.
        iter::once(self).flat_map(|dataset| {
            let mut batches = LeakedByChild::new(dataset.read_on(DecodeThreads::of_process()));
            let mut failure = Some(Err(Error::invalid_argument(
                "a forked child cannot go on with a read that its parent began",
            )));
            iter::from_fn(move || {
                if batches.birth.is_inherited() { failure.take() } else { batches.next() }
            })
        })
    }

    pub(super) fn read_on(
        self,
        threads: DecodeThreads,
    ) -> impl Iterator<Item = Result<RecordBatch>> {
        let schema = self.schema.clone();
        let mut has_failed = false;
        let chunks: RowChunks = match self.filter {
            None => self.into_chunks(threads, DECODE_WINDOW, Vec::new()),
            Some(_) => Box::new(iter::once(Err(Error::invalid_argument(
                "a filter needs a device; use load_batches",
            )))),
        };
        let cut = |chunk: Result<RowChunk>| -> RowChunks {
            match chunk {
                Ok(it) if it.unread_bytes(true) > MAX_HOST_BATCH_BYTES => Box::new(
                    Groups::new(iter::once(Ok(it)), BatchSize::of(MAX_HOST_BATCH_BYTES))
                        .flatten()
                        .flatten()
                        .map(Ok),
                ),
                whole => Box::new(iter::once(whole)),
            }
        };
        chunks.flat_map(cut).map_while(move |chunk| {
            if has_failed {
                return None;
            }
            let batch = chunk.and_then(|chunk| chunk.to_batch(&schema));
            has_failed = batch.is_err();
            Some(batch)
        })
    }

    /// Returns the least bytes that each column takes, once it has its type in this schema.
    pub(super) fn least_bytes_as(&self, schema: &SchemaRef) -> impl Iterator<Item = usize> {
        let rows = self.rows.unwrap_or(0);
        let fields = schema.fields().iter().zip(&self.text_bytes);
        fields.map(move |(field, &text)| least_bytes(field.data_type(), rows).saturating_add(text))
    }

    /// Returns the same dataset once more without its filter, unless its source can be read only once.
    pub(super) fn again(&self) -> Option<Self> {
        match &self.source {
            DatasetSource::Reader(_) => None,
            #[cfg(feature = "files")]
            DatasetSource::Files(plan, kept) => Some(Self {
                schema: self.schema.clone(),
                filter: None,
                text_bytes: self.text_bytes.clone(),
                has_pages: self.has_pages.clone(),
                files: Vec::new(),
                warnings: Vec::new(),
                source: DatasetSource::Files(plan.keeping_open(kept), Default::default()),
                ..*self
            }),
        }
    }

    /// Leaves out the first rows of what [`Self::again`] has returned. Only reading it takes that into account.
    #[cfg_attr(not(feature = "files"), expect(unused_mut))]
    pub(super) fn skip(mut self, rows: usize) -> Self {
        #[cfg(feature = "files")]
        if let DatasetSource::Files(plan, _) = &mut self.source {
            plan.skip(rows);
        }
        self
    }

    /// The columns for which `is_encoded` holds are left as pages. It may be empty.
    pub(super) fn into_chunks(
        self,
        threads: DecodeThreads,
        window: usize,
        is_encoded: Vec<bool>,
    ) -> RowChunks {
        match self.source {
            DatasetSource::Reader(chunks) => chunks,
            #[cfg(feature = "files")]
            DatasetSource::Files(plan, kept) => Box::new(ParallelDecoder::new(
                plan.units(kept, window, is_encoded),
                threads,
                window,
            )),
        }
    }
}

/// Returns the bytes that this many rows take in the buffers and children that are indexed by row.
pub(super) fn least_bytes(data_type: &DataType, rows: usize) -> usize {
    let Some(layout) = Layout::of(data_type) else { return 0 };
    let own =
        (0..layout.buffer_count()).map(|it| layout.stride(it).bytes(rows).unwrap_or(usize::MAX));
    let child_rows = rows.saturating_mul(layout.child_rows_per_row().unwrap_or(0));
    let children = layout.children().into_iter().map(|child| least_bytes(child, child_rows));
    own.chain(children).fold(0, usize::saturating_add)
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Dataset");
        fields
            .field("schema", self.schema())
            .field("rows", &self.num_rows())
            .finish_non_exhaustive()
    }
}
