//! A table on a device. A single column is a table of one column.

use std::collections::HashMap;
use std::sync::Arc;

use pinframe::arrow_array::RecordBatch;
use pinframe::arrow_array::ffi::FFI_ArrowSchema;
use pinframe::arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};
use pinframe::bindings::{PandasForm, SentColumn};
use pinframe::{
    DeviceBatch, DeviceColumn, DeviceTable, DownloadOptions, Preview, Result, bindings,
};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::arguments::{data_type, fill_value, name_of};
use crate::capsules::{Capsule, CapsuleStruct, check_request};
use crate::device::Device;
use crate::export::{Tables, device_stream, host_stream, tables_of};
use crate::failure::CallResult;
use crate::gil::wait;
use crate::host::{Host, root_field};

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Resident {
    /// The table has at least one batch.
    pub(crate) table: DeviceTable,
    #[pyo3(get)]
    pub(crate) device: Device,
}

impl Resident {
    pub(crate) fn new(device: &Device, table: DeviceTable) -> Self {
        Self { table, device: device.clone() }
    }

    pub(crate) fn of_column(device: &Device, column: DeviceColumn) -> CallResult<Self> {
        Ok(Self::new(device, DeviceBatch::from_columns([("", column)])?.into()))
    }

    pub(crate) fn empty(device: &Device, schema: SchemaRef) -> Result<Self> {
        Ok(Self::new(device, device.upload(&RecordBatch::new_empty(schema))?.into()))
    }

    /// Returns the first column in one piece, for which it may block.
    pub(crate) fn column(&self) -> Result<DeviceColumn> {
        Ok(self.batch()?.columns()[0].clone())
    }

    fn batch(&self) -> Result<DeviceBatch> {
        match self.table.batches() {
            [only] => Ok(only.clone()),
            _ => bindings::joined(&self.device, &self.table),
        }
    }

    fn first_type(&self) -> &DataType {
        self.table.schema().field(0).data_type()
    }

    /// Returns the tables that `next` yields, or without it only this table.
    fn tables(&self, next: Option<Py<PyAny>>) -> Tables {
        next.map_or_else(|| Box::new([Ok(self.table.clone())].into_iter()) as _, tables_of)
    }

    /// Returns a table with these fields. `edit` gets each batch's index and columns, and returns
    /// its new columns.
    fn rebuilt(
        &self,
        fields: Vec<FieldRef>,
        edit: impl Fn(usize, Vec<DeviceColumn>) -> Vec<DeviceColumn>,
    ) -> CallResult<Self> {
        if fields.is_empty() {
            return Ok(Self::new(&self.device, self.table.clone()));
        }
        let schema =
            Arc::new(Schema::new_with_metadata(fields, self.table.schema().metadata().clone()));
        let batches = self.table.batches().iter().enumerate();
        let batches = batches.map(|(index, it)| {
            DeviceBatch::try_new(schema.clone(), edit(index, it.columns().to_vec()))
        });
        Ok(Self::new(
            &self.device,
            DeviceTable::try_new(schema.clone(), batches.collect::<Result<_>>()?)?,
        ))
    }

    fn derive<R: Into<DeviceTable>>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&pinframe::Device, &DeviceTable) -> Result<R> + Send,
    ) -> CallResult<Self> {
        let table = wait(py, || work(&self.device, &self.table).map(Into::into))?;
        Ok(Self::new(&self.device, table))
    }

    /// Makes a conversion that the host can make instead. An error that is not the conversion's own
    /// comes again on the host's path.
    fn converted(
        &self,
        py: Python<'_>,
        convert: impl FnOnce() -> Option<DeviceTable> + Send,
    ) -> CallResult<Option<Self>> {
        Ok(wait(py, || CallResult::Ok(convert()))?.map(|table| Self::new(&self.device, table)))
    }
}

#[pymethods]
impl Resident {
    /// Returns the same table with a handle that never queues for memory.
    fn without_waiting(&self) -> Self {
        Self::new(&self.device.without_waiting(), self.table.clone())
    }

    fn names(&self) -> Vec<&str> {
        self.table.schema().fields().iter().map(|field| field.name().as_str()).collect()
    }

    fn types(&self) -> Vec<String> {
        self.table.schema().fields().iter().map(|field| name_of(field.data_type())).collect()
    }

    /// Returns each column's extension name and metadata, which are empty where it has none.
    fn extensions(&self) -> Vec<(&str, &str)> {
        let fields = self.table.schema().fields().iter();
        let both = fields.map(|it| (it.extension_type_name(), it.extension_type_metadata()));
        both.map(|(name, text)| (name.unwrap_or_default(), text.unwrap_or_default())).collect()
    }

    fn num_columns(&self) -> usize {
        self.table.schema().fields().len()
    }

    fn num_rows(&self) -> usize {
        self.table.num_rows()
    }

    fn num_chunks(&self) -> usize {
        self.table.batches().len()
    }

    fn nbytes(&self) -> usize {
        self.table.bytes()
    }

    fn retained_bytes(&self) -> usize {
        self.table.retained_bytes()
    }

    fn metadata(&self, key: &str) -> Option<&String> {
        self.table.schema().metadata().get(key)
    }

    /// Sets a key of the schema's metadata, or removes the key if there is no text.
    fn with_metadata(&self, key: String, text: Option<String>) -> Self {
        let mut metadata: HashMap<_, _> = self.table.schema().metadata().clone().into();
        match text {
            Some(text) => metadata.insert(key, text),
            None => metadata.remove(&key),
        };
        Self::new(&self.device, bindings::with_metadata(&self.table, metadata))
    }

    fn without_metadata(&self) -> Self {
        Self::new(&self.device, bindings::with_metadata(&self.table, HashMap::new()))
    }

    /// Returns the null count of each column.
    fn null_counts(&self, py: Python<'_>) -> CallResult<Vec<usize>> {
        let count = |position: usize| {
            let chunks = self.table.batches().iter().map(|batch| &batch.columns()[position]);
            chunks.map(|chunk| self.device.null_count(chunk)).sum::<Result<usize>>()
        };
        wait(py, || (0..self.num_columns()).map(count).collect::<Result<_>>())
    }

    /// Returns whether each column may have nulls, as far as the host knows.
    fn may_have_nulls(&self) -> Vec<bool> {
        let batches = self.table.batches();
        let any = |at: usize| batches.iter().any(|it| it.columns()[at].null_count() != Some(0));
        (0..self.num_columns()).map(any).collect()
    }

    fn project(&self, positions: Vec<usize>) -> CallResult<Self> {
        Ok(Self::new(&self.device, self.table.project(&positions)?))
    }

    fn with_names(&self, names: Vec<String>) -> CallResult<Self> {
        let fields = self.table.schema().fields().iter().zip(names);
        let fields = fields.map(|(field, name)| Arc::new(Field::clone(field).with_name(name)));
        self.rebuilt(fields.collect(), |_, columns| columns)
    }

    /// Replaces the columns at each group's positions with its table's columns, which must be
    /// chunked as this table is.
    fn replace(&self, groups: Vec<(Vec<usize>, Py<Self>)>) -> CallResult<Self> {
        fn place<T: Clone>(all: &mut [T], positions: &[usize], new: &[T]) {
            for (&position, new) in positions.iter().zip(new) {
                all[position] = new.clone();
            }
        }
        let mut fields = self.table.schema().fields().to_vec();
        for (positions, new) in &groups {
            place(&mut fields, positions, new.get().table.schema().fields());
        }
        self.rebuilt(fields, |batch, mut columns| {
            for (positions, new) in &groups {
                place(&mut columns, positions, new.get().table.batches()[batch].columns());
            }
            columns
        })
    }

    fn slice(&self, offset: usize, len: usize) -> CallResult<Self> {
        let slice = self.table.slice(offset, len)?;
        let slice = if slice.batches().is_empty() {
            self.table.batches()[0].slice(0, 0)?.into()
        } else {
            slice
        };
        Ok(Self::new(&self.device, slice))
    }

    fn take(&self, py: Python<'_>, indices: &Self) -> CallResult<Self> {
        self.derive(py, |device, table| device.take(table, &indices.column()?))
    }

    fn filter(&self, py: Python<'_>, mask: &Self) -> CallResult<Self> {
        self.derive(py, |device, table| device.filter(table, &mask.column()?))
    }

    /// Returns the positions of the rows that a filter by this column keeps.
    fn positions_of_true(&self, py: Python<'_>) -> CallResult<Self> {
        let positions = wait(py, || bindings::positions_of_true(&self.device, &self.column()?))?;
        Self::of_column(&self.device, positions)
    }

    fn cast(&self, py: Python<'_>, dtype: Bound<'_, PyAny>, lossy: bool) -> CallResult<Self> {
        let to = data_type(&dtype)?;
        self.derive(
            py,
            |device, table| {
                if lossy { device.cast_lossy(table, &to) } else { device.cast(table, &to) }
            },
        )
    }

    /// Fills nulls. The table must have a column, and all its columns must have one type.
    fn fill_null(&self, py: Python<'_>, value: Bound<'_, PyAny>) -> CallResult<Self> {
        let value = fill_value(&value, self.first_type())?;
        self.derive(py, |device, table| device.fill_null(table, value))
    }

    fn is_valid(&self, py: Python<'_>) -> CallResult<Self> {
        self.derive(py, |device, table| {
            let mask = |batch: &DeviceBatch| {
                DeviceBatch::from_columns([("", device.all_valid(&[&batch.columns()[0]])?)])
            };
            let masks = table.batches().iter().map(mask).collect::<Result<Vec<_>>>()?;
            DeviceTable::try_new(masks[0].schema().clone(), masks)
        })
    }

    fn contiguous(&self, py: Python<'_>) -> CallResult<Self> {
        self.derive(py, |device, table| device.contiguous(table))
    }

    fn for_cudf(&self, py: Python<'_>) -> CallResult<Self> {
        self.derive(py, |device, table| device.for_cudf(table))
    }

    /// Returns the table with Polars' views in place of offsets, unless the host is to make them.
    fn for_polars(&self, py: Python<'_>) -> CallResult<Option<Self>> {
        self.converted(py, || bindings::for_polars(&self.device, &self.table))
    }

    /// Returns these forms of the columns at these positions in one chunk, unless the host is to make
    /// them. A form that has no name of its own is codes of that type.
    fn for_pandas(
        &self,
        py: Python<'_>,
        forms: Vec<(usize, Bound<'_, PyString>)>,
    ) -> CallResult<Option<Self>> {
        let parse = |(position, name): (usize, Bound<'_, PyString>)| -> CallResult<_> {
            let form = match name.to_str()? {
                "arrow" => PandasForm::Arrow,
                "numpy" => PandasForm::Numpy,
                "mask" => PandasForm::Mask,
                "mask with NaN" => PandasForm::MaskWithNan,
                "large text" => PandasForm::LargeText,
                _ => PandasForm::Codes(data_type(&name)?),
            };
            Ok((position, form))
        };
        let forms = forms.into_iter().map(parse).collect::<CallResult<Vec<_>>>()?;
        let made = forms.iter().filter(|(_, form)| *form != PandasForm::Arrow).count();
        let (device, values) = (&self.device, made * self.num_rows());
        self.converted(py, || {
            let can_convert =
                made == 0 || bindings::can_convert(device, Some(&self.table), values, 0);
            let batch = can_convert.then(|| self.batch().ok())??;
            bindings::for_pandas(device, &batch, &forms).ok().map(Into::into)
        })
    }

    /// Takes these columns for a frame's arrays, and returns the frame with the types of `like`, unless
    /// the host is to convert it. Each column is whether it is Arrow already, its position, its place in
    /// a matrix's rows, and the position of its mask.
    fn of_pandas(
        &self,
        py: Python<'_>,
        columns: Vec<(bool, usize, Option<usize>, Option<usize>)>,
        like: &Self,
    ) -> CallResult<Option<Self>> {
        let columns = columns.into_iter().map(|(is_arrow, position, item, mask)| match is_arrow {
            true => SentColumn::Arrow(position),
            false => SentColumn::Numpy { position, item, mask },
        });
        let (columns, like) = (columns.collect::<Vec<_>>(), &like.table.batches()[0]);
        self.converted(py, || bindings::of_pandas(&self.device, &self.table, &columns, like).ok())
    }

    fn copy_to(&self, py: Python<'_>, target: &Device) -> CallResult<Self> {
        Ok(Self::new(target, wait(py, || self.device.copy_to(&self.table, target))?))
    }

    fn download(
        &self,
        py: Python<'_>,
        is_column: bool,
        merges: bool,
        pinned: bool,
    ) -> CallResult<Host> {
        let options = DownloadOptions::new().pinned(pinned);
        let batches = wait(py, || {
            if merges {
                self.device.download_with(&self.batch()?, &options).map(|batch| vec![batch])
            } else {
                self.device.download_with(&self.table, &options)
            }
        })?;
        Ok(Host::new(batches, is_column, self.table.bytes()))
    }

    /// Returns the text or the HTML that shows at most this many rows and columns.
    fn preview(
        &self,
        py: Python<'_>,
        title: &str,
        limits: (usize, usize),
        is_html: bool,
    ) -> CallResult<String> {
        wait(py, || {
            let preview = Preview::with_limits(&self.device, &self.table, limits.0, limits.1);
            let preview = preview.titled(title);
            CallResult::Ok(if is_html { preview.to_html() } else { preview.to_string() })
        })
    }

    fn schema<'py>(&self, py: Python<'py>, is_column: bool) -> CallResult<Capsule<'py>> {
        Ok(FFI_ArrowSchema::try_from(&root_field(self.table.schema(), is_column))?
            .into_capsule(py)?)
    }

    fn check_request(&self, requested: Option<Capsule<'_>>, is_column: bool) -> CallResult<()> {
        check_request(requested.as_ref(), root_field(self.table.schema(), is_column).data_type())
    }

    fn device_array<'py>(
        &self,
        py: Python<'py>,
        is_column: bool,
    ) -> CallResult<(Capsule<'py>, Capsule<'py>)> {
        let (array, _) = wait(py, || {
            if is_column {
                self.device.export_column(&self.column()?)
            } else {
                self.device.export_batch(&self.batch()?)
            }
        })?;
        Ok((self.schema(py, is_column)?, array.into_capsule(py)?))
    }

    /// Exports a host stream of this table, or of the tables of this schema that `next` yields.
    fn host_stream<'py>(
        &self,
        py: Python<'py>,
        is_column: bool,
        next: Option<Py<PyAny>>,
    ) -> PyResult<Capsule<'py>> {
        host_stream(py, &self.device, (self.table.schema(), is_column), self.tables(next))
    }

    /// Works like [`Self::host_stream`], but the stream shares the device's own memory.
    fn device_stream<'py>(
        &self,
        py: Python<'py>,
        next: Option<Py<PyAny>>,
    ) -> PyResult<Capsule<'py>> {
        device_stream(py, &self.device, self.table.schema(), self.tables(next))
    }
}

/// Puts the columns of all these tables in one table, with the first one's metadata. It copies
/// nothing.
#[pyfunction]
pub(crate) fn side_by_side(device: &Device, tables: Vec<Py<Resident>>) -> CallResult<Resident> {
    let tables: Vec<_> = tables.iter().map(|it| &it.get().table).collect();
    Ok(Resident::new(device, bindings::side_by_side(device, &tables)?))
}
