//! The loader.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pinframe::arrow_array::RecordBatchIterator;
use pinframe::arrow_schema::{Schema, SchemaRef};
use pinframe::{Decoder, LoadBatches, LoadOptions, Loader, bindings};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arguments::data_type;
use crate::device::Device;
use crate::failure::{CallResult, Failure};
use crate::gil::{CustomDrop, wait};
use crate::progress::ProgressRelay;
use crate::query::Expr;
use crate::resident::Resident;
use crate::source::{Batches, Source};

/// The pairs of types to cast between, the names of the columns that the casts skip, whether they are lossy,
/// whether the device decodes, unless that is left open, and whether filtered rows get their numbers.
pub(crate) type Choices<'py> =
    (Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>, Vec<String>, bool, Option<bool>, bool);

#[pyclass(module = "pinframe._native")]
pub(crate) struct Dataset {
    #[pyo3(get)]
    warnings: Vec<String>,
    #[pyo3(get)]
    num_rows: Option<usize>,
    #[pyo3(get)]
    all_rows: Option<usize>,
    schema: SchemaRef,
    unread: Mutex<Option<pinframe::Dataset>>,
}

/// The HDF5 dataset and its block, and then `partitions`, `int96_nanoseconds` and `allow_unterminated`.
type FileOptions = (Option<String>, Option<Vec<(usize, usize)>>, bool, bool, bool);

#[derive(FromPyObject)]
enum File {
    /// A name, and contents that are not copied.
    Bytes(PathBuf, PyBackedBytes),
    Path(PathBuf),
}

impl From<File> for bindings::FileSource {
    fn from(file: File) -> Self {
        match file {
            File::Bytes(name, contents) => Self::Bytes(name, Arc::new(contents)),
            File::Path(path) => Self::Path(path),
        }
    }
}

/// `source` is a [`Source`], or files and whether they were given as a list.
#[pyfunction]
pub(crate) fn open_dataset(
    source: Bound<'_, PyAny>,
    columns: Option<Vec<String>>,
    rows: (usize, usize),
    options: FileOptions,
    filter: Option<&Expr>,
    is_reordered: bool,
) -> CallResult<Dataset> {
    let (dataset, block, partitions, int96_nanoseconds, allow_unterminated) = options;
    let py = source.py();
    let range = |(start, end)| Range { start, end };
    let mut is_reader = false;
    let loader = match source.cast::<Source>().map(Bound::get) {
        Ok(source) => {
            let batches: Box<dyn Iterator<Item = _> + Send> = match source.take()? {
                Batches::InMemory(batches) => Box::new(batches.into_iter().map(Ok)),
                Batches::Reader(batches) => {
                    is_reader = true;
                    batches
                }
            };
            let batches = batches.map(|batch| Ok(batch?));
            Loader::reader(RecordBatchIterator::new(batches, source.schema.clone()))
        }
        Err(_) => {
            let (files, is_list): (Vec<File>, bool) = source.extract()?;
            bindings::loader_with_index(
                files.into_iter().map(Into::into).collect(),
                is_list,
                is_reordered,
            )
        }
    };
    let mut loader = loader
        .rows(range(rows))
        .partitions(partitions)
        .int96_nanoseconds(int96_nanoseconds)
        .allow_unterminated(allow_unterminated);
    if let Some(columns) = columns {
        loader = loader.columns(columns);
    }
    if let Some(Expr(condition)) = filter {
        loader = loader.filter(condition.clone());
    }
    if let Some(dataset) = dataset {
        loader = loader.dataset(dataset);
    }
    if let Some(block) = block {
        loader = loader.block(block.into_iter().map(range));
    }
    let dataset = wait(py, || -> pinframe::Result<_> {
        let mut dataset = loader.open()?;
        if is_reader {
            return Ok(bindings::read_by_caller(dataset));
        }
        bindings::settle_categories(&mut dataset)?;
        Ok(dataset)
    })?;
    Ok(Dataset {
        warnings: dataset.warnings().to_vec(),
        num_rows: dataset.num_rows(),
        all_rows: bindings::all_rows(&dataset),
        schema: dataset.schema().clone(),
        unread: Some(dataset).into(),
    })
}

impl Dataset {
    pub(crate) fn start(
        &self,
        choices: Choices<'_>,
    ) -> CallResult<(pinframe::Dataset, LoadOptions)> {
        let (pairs, uncast, lossy, on_device, numbers_rows) = choices;
        let cast = if lossy { LoadOptions::cast_lossy } else { LoadOptions::cast };
        let decoder = match on_device {
            None => Decoder::Auto,
            Some(true) => Decoder::Device,
            Some(false) => Decoder::Host,
        };
        let options = bindings::with_uncast(LoadOptions::new().decoder(decoder), uncast);
        let mut options = bindings::with_row_numbers(options, numbers_rows);
        for (from, to) in &pairs {
            options = cast(options, data_type(from)?, data_type(to)?);
        }
        let dataset =
            self.unread.lock().take().ok_or_else(|| Failure::Input("it is read already".into()))?;
        Ok((dataset, options))
    }

    pub(crate) fn cast_names(&self, loaded: &Schema) -> Vec<String> {
        let pairs = self.schema.fields().iter().zip(loaded.fields());
        let changed = pairs.filter(|(old, new)| old.data_type() != new.data_type());
        changed.map(|(old, _)| old.name().clone()).collect()
    }
}

/// Both loads also return the names of the columns whose type changes.
#[pymethods]
impl Dataset {
    fn metadata(&self, key: &str) -> Option<&String> {
        self.schema.metadata().get(key)
    }

    /// Its last result is the number of rows that were read, before any filter.
    fn load(
        &self,
        py: Python<'_>,
        device: &Device,
        choices: Choices<'_>,
        progress: Option<Py<PyAny>>,
    ) -> CallResult<(Resident, Vec<String>, usize)> {
        let (dataset, options) = self.start(choices)?;
        let relay = ProgressRelay::default();
        let options = if progress.is_some() { relay.added_to(options) } else { options };
        let (batch, rows) =
            relay.wait(py, progress, || bindings::load_and_count(device, dataset, &options))?;
        let names = self.cast_names(batch.schema());
        Ok((Resident::new(device, batch.into()), names, rows))
    }

    fn load_batches(
        &self,
        py: Python<'_>,
        device: &Device,
        choices: Choices<'_>,
        batch_bytes: Option<usize>,
        prefetch: usize,
        reports_progress: bool,
    ) -> CallResult<(Stream, Vec<String>)> {
        let (dataset, options) = self.start(choices)?;
        let mut options = options.prefetch(prefetch);
        let relay = ProgressRelay::default();
        if reports_progress {
            options = relay.added_to(options);
        }
        if let Some(bytes) = batch_bytes {
            options = options.batch_bytes(bytes);
        }
        let batches = wait(py, || device.load_batches(dataset, &options))?;
        let schema = batches.schema().clone();
        let names = self.cast_names(&schema);
        let batches = CustomDrop::without_gil(Mutex::new(Some(batches)));
        Ok((Stream { batches, schema, relay, device: device.clone() }, names))
    }
}

/// The package's `Batches` lets one call in at a time, and knows why a stream has ended.
#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Stream {
    /// The batches, or `None` once the stream is closed.
    batches: CustomDrop<Mutex<Option<LoadBatches>>>,
    schema: SchemaRef,
    relay: ProgressRelay,
    #[pyo3(get)]
    device: Device,
}

#[pymethods]
impl Stream {
    fn next(&self, py: Python<'_>, progress: Option<Py<PyAny>>) -> CallResult<Option<Resident>> {
        let next = || self.batches.lock().as_mut().and_then(Iterator::next).transpose();
        let batch = self.relay.wait(py, progress, next)?;
        Ok(batch.map(|batch| Resident::new(&self.device, batch.into())))
    }

    /// Returns the number of rows that were read, before any filter, unless the stream is closed.
    fn rows_read(&self, py: Python<'_>) -> Option<usize> {
        py.detach(|| self.batches.lock().as_ref().map(bindings::rows_read))
    }

    /// Returns a table of the batches' schema, without rows.
    fn empty(&self, py: Python<'_>) -> CallResult<Resident> {
        wait(py, || Resident::empty(&self.device, self.schema.clone()))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| *self.batches.lock() = None);
    }
}
