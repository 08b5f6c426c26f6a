//! Every way onto a device: uploads of the host's data, and imports of what is there already.

use std::ffi::c_void;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;

use pinframe::arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use pinframe::arrow_array::ffi_stream::FFI_ArrowArrayStream;
use pinframe::arrow_array::{RecordBatch, make_array};
use pinframe::arrow_buffer::Buffer;
use pinframe::arrow_data::ArrayData;
use pinframe::arrow_schema::{DataType, Field, SchemaRef};
use pinframe::bindings::{self, ImportStream, Root};
use pinframe::{
    ArrowDeviceArray, ArrowDeviceArrayStream, DeviceBatch, DeviceColumn, DeviceTable, DlpackTensor,
    Result,
};
use pyo3::prelude::*;

use crate::arguments::data_type;
use crate::capsules::{Capsule, Encapsulated, take_tensor};
use crate::device::Device;
use crate::failure::{Failure, Outcome};
use crate::gil::Owner;
use crate::load::Stream;
use crate::resident::Resident;

/// The result, and whether it is a lone column.
type Imported = Outcome<(Resident, bool)>;

/// The producers that it takes from are trusted to keep their protocols, as by every consumer.
#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Importer {
    device: Device,
    merges: bool,
}

#[pymethods]
impl Importer {
    #[new]
    fn new(device: &Device, merges: bool) -> Self {
        Self { device: device.clone(), merges }
    }

    fn host_array(
        &self,
        py: Python<'_>,
        schema: Capsule<'_>,
        array: Capsule<'_>,
        is_column: bool,
    ) -> Imported {
        let (schema, array) = (FFI_ArrowSchema::take(&schema)?, FFI_ArrowArray::take(&array)?);
        let root = bindings::root_of(&schema, is_column);
        // SAFETY: the producer's promise.
        let batch = unsafe { bindings::read_array(array, &schema, root)? };
        let table = py.detach(|| self.device.upload(&batch))?.into();
        Ok((Resident::new(&self.device, table), root == Root::Column))
    }

    fn host_stream(&self, py: Python<'_>, stream: Capsule<'_>, is_column: bool) -> Imported {
        let (stream, mut root) = (FFI_ArrowArrayStream::take(&stream)?, Root::Batch);
        let table = py.detach(|| {
            let root_of = |schema: &FFI_ArrowSchema| {
                root = bindings::root_of(schema, is_column);
                root
            };
            // SAFETY: the producer's promise.
            let (schema, batches) = unsafe { bindings::read_stream(stream, root_of)? };
            let batches = batches.collect::<Result<Vec<_>>>()?;
            match (&batches[..], self.merges) {
                ([], _) => self.empty(schema),
                (batches, true) => {
                    merged_or(self.device.upload_merged(batches), || self.device.upload(batches))
                }
                (batches, false) => self.device.upload(batches),
            }
        })?;
        Ok((Resident::new(&self.device, table), root == Root::Column))
    }

    fn device_array(
        &self,
        py: Python<'_>,
        schema: Capsule<'_>,
        array: Capsule<'_>,
        is_column: bool,
    ) -> Imported {
        let (schema, array) = (FFI_ArrowSchema::take(&schema)?, ArrowDeviceArray::take(&array)?);
        let root = bindings::root_of(&schema, is_column);
        // SAFETY: the producer's promise.
        let batch = py.detach(move || unsafe {
            if root == Root::Batch {
                return self.device.import_batch(array, &schema);
            }
            let column = self.device.import_column(array, &schema)?;
            DeviceBatch::try_new(bindings::schema_of(&schema, root)?, vec![column])
        })?;
        Ok((Resident::new(&self.device, batch.into()), root == Root::Column))
    }

    fn device_stream(&self, py: Python<'_>, stream: Capsule<'_>) -> Outcome<Resident> {
        let stream = ArrowDeviceArrayStream::take(&stream)?;
        let table = py.detach(|| {
            // SAFETY: the producer's promise.
            let batches = unsafe { self.device.import_stream(stream)? };
            self.collect(batches.schema().clone(), batches)
        })?;
        Ok(Resident::new(&self.device, table))
    }

    fn own_table(&self, py: Python<'_>, resident: &Resident) -> Outcome<Resident> {
        Ok(Resident::new(&self.device, py.detach(|| self.arranged(resident.table.clone()))?))
    }

    /// A C stream would turn their errors into text.
    fn own_stream(&self, py: Python<'_>, stream: &Stream) -> Outcome<Resident> {
        let batches = std::iter::from_fn(|| stream.next_batch());
        Ok(Resident::new(&self.device, py.detach(|| self.collect(stream.schema.clone(), batches))?))
    }

    /// `export` gives a DLPack capsule that is ready on the stream that it is called with.
    fn tensor(&self, py: Python<'_>, export: Bound<'_, PyAny>) -> Outcome<Resident> {
        let stream = py.detach(|| ImportStream::new(&self.device))?;
        let handle = stream.as_ref().map(|stream| stream.handle().addr());
        let capsule = export.call1((handle,))?.cast_into().map_err(PyErr::from)?;
        let tensor = take_tensor(&capsule)?;
        py.detach(|| {
            let imported = self.import_tensor(tensor, handle);
            drop(stream);
            imported
        })
    }

    /// What a `__cuda_array_interface__` describes. `start` is an address and its GPU, and the
    /// strides count values.
    fn cuda_array(
        &self,
        owner: Bound<'_, PyAny>,
        start: (usize, i32),
        dtype: Bound<'_, PyAny>,
        dimensions: (Vec<i64>, Option<Vec<i64>>),
        ready_on: Option<usize>,
    ) -> Outcome<Resident> {
        const CUDA: i32 = 2;
        let (py, place, owner) =
            (owner.py(), (start.0, (CUDA, start.1)), Owner::new(owner.unbind()));
        let tensor = bindings::tensor_of_parts(place, &data_type(&dtype)?, dimensions, owner)?;
        py.detach(|| self.import_tensor(tensor, ready_on))
    }

    /// Uploads an aligned, row-major NumPy array.
    fn host_tensor(
        &self,
        array: Bound<'_, PyAny>,
        address: usize,
        dtype: Bound<'_, PyAny>,
        shape: Vec<usize>,
    ) -> Outcome<Resident> {
        let (py, data_type) = (array.py(), data_type(&dtype)?);
        let is_boolean = data_type == DataType::Boolean;
        let data_type = if is_boolean { DataType::UInt8 } else { data_type };
        let len: usize = shape.iter().product();
        let (bytes, owner) =
            (len * data_type.primitive_width().unwrap_or(0), AssertUnwindSafe(array.unbind()));
        let values = match NonNull::new(address as *mut u8).filter(|_| bytes > 0) {
            // SAFETY: the array has these bytes, and lives as long as the buffer.
            Some(start) => unsafe { Buffer::from_custom_allocation(start, bytes, Arc::new(owner)) },
            None => Buffer::default(),
        };
        let values = ArrayData::builder(data_type)
            .len(len)
            .add_buffer(values)
            .align_buffers(true)
            .build()?;
        py.detach(|| {
            let values = self.device.upload(&make_array(values))?;
            self.shaped(if is_boolean { self.device.to_boolean(&values)? } else { values }, &shape)
        })
    }
}

impl Importer {
    fn empty(&self, schema: SchemaRef) -> Result<DeviceTable> {
        self.device.upload(&RecordBatch::new_empty(schema)).map(Into::into)
    }

    fn collect(
        &self,
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<DeviceBatch>>,
    ) -> Result<DeviceTable> {
        self.arranged(DeviceTable::try_new(schema, batches.collect::<Result<_>>()?)?)
    }

    /// With at least one batch, and merged if that was asked for and its types allow it.
    fn arranged(&self, table: DeviceTable) -> Result<DeviceTable> {
        match (table.batches(), self.merges) {
            ([], _) => self.empty(table.schema().clone()),
            ([_, _, ..], true) => merged_or(self.device.contiguous(&table), || Ok(table)),
            _ => Ok(table),
        }
    }

    fn import_tensor(&self, tensor: DlpackTensor, ready_on: Option<usize>) -> Outcome<Resident> {
        let is_boolean = bindings::is_boolean(&tensor);
        // SAFETY: the producer's promise, for the tensor and for any stream that it has named.
        let mut column =
            unsafe { self.device.import_dlpack(tensor, ready_on.map(|it| it as *mut c_void))? };
        if !is_boolean {
            return Resident::of_column(&self.device, column);
        }
        let mut shape = vec![column.len()];
        while let (&DataType::FixedSizeList(_, size), Some(items)) =
            (column.data_type(), column.sliced_child(0))
        {
            shape.push(size as usize);
            column = items;
        }
        self.shaped(self.device.to_boolean(&column)?, &shape)
    }

    /// Each dimension after the first is a level of fixed-size lists.
    fn shaped(&self, mut column: DeviceColumn, shape: &[usize]) -> Outcome<Resident> {
        for axis in (1..shape.len()).rev() {
            let too_wide =
                |_| Failure::Input(format!("a row of shape {:?} is too wide", &shape[1..]));
            let item = Field::new_list_field(column.data_type().clone(), false);
            let lists =
                DataType::FixedSizeList(item.into(), shape[axis].try_into().map_err(too_wide)?);
            column = self
                .device
                .column_builder(&lists, shape[..axis].iter().product())
                .child(column)
                .build()?;
        }
        Resident::of_column(&self.device, column)
    }
}

fn merged_or(
    merged: Result<DeviceBatch>,
    apart: impl FnOnce() -> Result<DeviceTable>,
) -> Result<DeviceTable> {
    match merged {
        Err(pinframe::Error::CannotMerge { .. }) => apart(),
        merged => merged.map(Into::into),
    }
}

#[pyfunction]
pub(crate) fn device_type_of(array: Capsule<'_>) -> PyResult<i32> {
    ArrowDeviceArray::peek(&array, ArrowDeviceArray::device_type)
}
