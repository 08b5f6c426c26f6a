//! Every way onto a device: uploads of the host's data, and imports of what is there already.

use std::ffi::c_void;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use pinframe::arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use pinframe::arrow_array::ffi_stream::FFI_ArrowArrayStream;
use pinframe::arrow_array::{Int64Array, RecordBatch, make_array};
use pinframe::arrow_buffer::Buffer;
use pinframe::arrow_data::ArrayData;
use pinframe::arrow_schema::{DataType, Field, SchemaRef};
use pinframe::bindings::{self, ImportStream, Root};
use pinframe::{
    ArrowDeviceArray, ArrowDeviceArrayStream, DeviceBatch, DeviceColumn, DeviceTable, DlpackTensor,
    Result, Transfer,
};
use pyo3::prelude::*;

use crate::arguments::data_type;
use crate::capsules::{Capsule, CapsuleStruct, take_tensor};
use crate::chunks::read_columns;
use crate::device::Device;
use crate::exit::or_stop_at_exit;
use crate::failure::{CallResult, Failure};
use crate::gil::{CustomDrop, adopt, wait};
use crate::resident::Resident;
use crate::source::{Batches, Source};

/// The imported table, and whether it is a single column.
type Imported = CallResult<(Resident, bool)>;

/// Brings other libraries' data onto a device. Like every consumer, it trusts producers to follow
/// their protocols.
#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Importer {
    device: Device,
    merges: bool,
    /// Whether a tensor that is on the device already is copied, so that its owner may write it.
    copies: bool,
}

#[pymethods]
impl Importer {
    #[new]
    fn new(device: &Device, merges: bool, copies: bool) -> Self {
        Self { device: device.clone(), merges, copies }
    }

    /// Returns an importer that never queues for memory.
    fn without_waiting(&self) -> Self {
        Self { device: self.device.without_waiting(), ..*self }
    }

    fn host_array(
        &self,
        py: Python<'_>,
        schema: Capsule<'_>,
        array: Capsule<'_>,
        is_column: bool,
    ) -> Imported {
        let schema = FFI_ArrowSchema::take(&schema)?;
        let array = FFI_ArrowArray::take(&array)?;
        let root = bindings::root_of(&schema, is_column);
        // SAFETY: the producer's promise.
        let batch = unsafe { bindings::read_array(adopt(array), &schema, root)? };
        let table = wait(py, || self.device.upload(&batch))?.into();
        Ok((Resident::new(&self.device, table), root == Root::Column))
    }

    fn host_stream(&self, py: Python<'_>, source: &Source) -> CallResult<Resident> {
        let device = &self.device;
        let schema = source.schema.clone();
        match source.take()? {
            Batches::InMemory(batches) => wait(py, || self.upload(schema, &batches)),
            Batches::Reader(batches) => wait(py, || {
                self.with_a_batch(bindings::upload_reader(device, schema, batches, self.merges)?)
            }),
        }
    }

    /// Starts the upload of a table that is in memory, and does not wait for it.
    fn start(&self, source: &Source) -> CallResult<Upload> {
        let Batches::InMemory(batches) = source.take()? else {
            return Err(Failure::Input("only its user's thread may pull a reader".into()));
        };
        let batches: Arc<[RecordBatch]> = batches.into();
        let (sent, schema, merges) = (batches.clone(), source.schema.clone(), self.merges);
        let transfer = self.device.spawn(move |device| upload_all(device, schema, &sent, merges));
        Ok(Upload {
            device: self.device.clone(),
            _batches: batches,
            transfer: Some(transfer).into(),
        })
    }

    /// Uploads a pyarrow table from a stream of each column, unless their chunks differ.
    fn host_columns(
        &self,
        py: Python<'_>,
        schema: Capsule<'_>,
        streams: Vec<Capsule<'_>>,
    ) -> CallResult<Option<Resident>> {
        let schema = bindings::schema_of(&FFI_ArrowSchema::take(&schema)?, Root::Batch)?;
        let streams = streams.iter().map(FFI_ArrowArrayStream::take).collect::<PyResult<_>>()?;
        wait(py, || {
            // SAFETY: the producer's promise. pyarrow takes the GIL itself where it needs it.
            let Some(batches) = (unsafe { read_columns(&self.device, &schema, streams)? }) else {
                return Ok(None);
            };
            let uploaded = self.upload(schema, &batches);
            bindings::drop_on_worker(&self.device, batches);
            uploaded.map(Some)
        })
    }

    fn device_array(
        &self,
        py: Python<'_>,
        schema: Capsule<'_>,
        array: Capsule<'_>,
        is_column: bool,
    ) -> Imported {
        let schema = FFI_ArrowSchema::take(&schema)?;
        let array = ArrowDeviceArray::take(&array)?;
        let root = bindings::root_of(&schema, is_column);
        let array = adopt(array);
        let columns = bindings::schema_of(&schema, root)?;
        let schema = CustomDrop::with_gil(schema);
        // SAFETY: the producer's promise.
        let batch = wait(py, move || unsafe {
            match root {
                Root::Batch => self.device.import_batch(array, &schema),
                Root::Column => {
                    DeviceBatch::try_new(columns, vec![self.device.import_column(array, &schema)?])
                }
            }
        })?;
        Ok((Resident::new(&self.device, batch.into()), root == Root::Column))
    }

    fn device_stream(&self, py: Python<'_>, stream: Capsule<'_>) -> CallResult<Resident> {
        let stream = CustomDrop::with_gil(ArrowDeviceArrayStream::take(&stream)?);
        wait(py, || {
            // SAFETY: the producer's promise.
            let open = || unsafe { bindings::import_stream(&self.device, stream, adopt) };
            let mut batches = or_stop_at_exit(open)?;
            let schema = batches.schema().clone();
            let batches = std::iter::from_fn(|| or_stop_at_exit(|| batches.next()));
            self.merged_if_asked(DeviceTable::try_new(schema, batches.collect::<Result<_>>()?)?)
        })
    }

    /// Stacks this device's own tables, which have one schema, below each other.
    fn stacked(
        &self,
        py: Python<'_>,
        first: &Resident,
        rest: Vec<Py<Resident>>,
    ) -> CallResult<Resident> {
        let tables = std::iter::once(first).chain(rest.iter().map(Py::get));
        let batches = tables.flat_map(|it| it.table.batches()).cloned().collect();
        let table = DeviceTable::try_new(first.table.schema().clone(), batches)?;
        wait(py, || self.merged_if_asked(table))
    }

    /// Uploads the numbers of a range as a column. They must fit Int64.
    fn range(&self, py: Python<'_>, start: i64, step: i64, length: i64) -> CallResult<Resident> {
        wait(py, || {
            let numbers = (0..length).map(|index| start.wrapping_add(step.wrapping_mul(index)));
            let numbers = Int64Array::from_iter_values(numbers);
            Resident::of_column(&self.device, self.device.upload(&numbers)?)
        })
    }

    /// Imports a tensor. `export` is called with a stream, and must return a DLPack capsule that is
    /// ready on it.
    fn tensor(&self, py: Python<'_>, export: Bound<'_, PyAny>) -> CallResult<Resident> {
        let stream = py.detach(|| ImportStream::new(&self.device))?;
        let handle = stream.as_ref().map(|stream| stream.handle().addr());
        let capsule = export.call1((handle,))?.cast_into().map_err(PyErr::from)?;
        let tensor = take_tensor(&capsule)?;
        wait(py, || {
            let imported = self.import_tensor(tensor, handle);
            drop(stream);
            imported
        })
    }

    /// Imports the array that a `__cuda_array_interface__` describes. `start` is an address and its
    /// GPU, and the strides count values.
    fn cuda_array(
        &self,
        owner: Bound<'_, PyAny>,
        start: (usize, i32),
        dtype: Bound<'_, PyAny>,
        dimensions: (Vec<i64>, Option<Vec<i64>>),
        ready_on: Option<usize>,
    ) -> CallResult<Resident> {
        const CUDA: i32 = 2;
        let py = owner.py();
        let place = (start.0, (CUDA, start.1));
        let owner = CustomDrop::with_gil(owner.unbind());
        let tensor = bindings::tensor_from_parts(place, &data_type(&dtype)?, dimensions, owner)?;
        wait(py, || self.import_tensor(tensor, ready_on))
    }

    /// Uploads an aligned, row-major NumPy array.
    fn host_tensor(
        &self,
        array: Bound<'_, PyAny>,
        address: usize,
        dtype: Bound<'_, PyAny>,
        shape: Vec<usize>,
    ) -> CallResult<Resident> {
        let py = array.py();
        let data_type = data_type(&dtype)?;
        let is_boolean = data_type == DataType::Boolean;
        let data_type = if is_boolean { DataType::UInt8 } else { data_type };
        let len: usize = shape.iter().product();
        let bytes = len * data_type.primitive_width().unwrap_or(0);
        let owner = AssertUnwindSafe(array.unbind());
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
        wait(py, || {
            let values = self.device.upload(&make_array(values))?;
            self.shaped(if is_boolean { self.device.to_boolean(&values)? } else { values }, &shape)
        })
    }
}

impl Importer {
    fn upload(&self, schema: SchemaRef, batches: &[RecordBatch]) -> Result<Resident> {
        Ok(Resident::new(&self.device, upload_all(&self.device, schema, batches, self.merges)?))
    }

    fn with_a_batch(&self, table: DeviceTable) -> Result<Resident> {
        match table.batches() {
            [] => Resident::empty(&self.device, table.schema().clone()),
            _ => Ok(Resident::new(&self.device, table)),
        }
    }

    /// Merges the table's batches, if that was asked for and its types allow it.
    fn merged_if_asked(&self, table: DeviceTable) -> Result<Resident> {
        self.with_a_batch(match (table.batches(), self.merges) {
            ([_, _, ..], true) => merged_or(bindings::joined(&self.device, &table), || Ok(table))?,
            _ => table,
        })
    }

    fn import_tensor(&self, tensor: DlpackTensor, ready_on: Option<usize>) -> CallResult<Resident> {
        let is_boolean = bindings::is_boolean(&tensor);
        // SAFETY: the producer's promise, for the tensor and for any stream that it has named.
        let mut column =
            unsafe { self.device.import_dlpack(tensor, ready_on.map(|it| it as *mut c_void))? };
        if !is_boolean && !self.copies {
            return Resident::of_column(&self.device, column);
        }
        let mut shape = vec![column.len()];
        while let (&DataType::FixedSizeList(_, size), Some(items)) =
            (column.data_type(), column.sliced_child(0))
        {
            shape.push(size as usize);
            column = items;
        }
        let values = if is_boolean {
            self.device.to_boolean(&column)?
        } else {
            bindings::copy_numbers(&self.device, &column)?
        };
        if self.copies {
            // The owner may write its tensor once this call returns, on a stream that is unknown here.
            self.device.wait_for(&values)?;
        }
        self.shaped(values, &shape)
    }

    /// Gives a column of values a shape, in which each dimension after the first is a level of
    /// fixed-size lists.
    fn shaped(&self, mut column: DeviceColumn, shape: &[usize]) -> CallResult<Resident> {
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

/// An upload that runs in the background. Dropping it cancels that.
#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Upload {
    device: Device,
    /// The batches are kept, so that no worker waits for the GIL to release them.
    _batches: Arc<[RecordBatch]>,
    transfer: Mutex<Option<Transfer<DeviceTable>>>,
}

#[pymethods]
impl Upload {
    fn wait(&self, py: Python<'_>) -> CallResult<Resident> {
        let transfer = self.transfer.lock().take();
        let transfer = transfer.ok_or_else(|| Failure::Input("it has ended".into()))?;
        Ok(Resident::new(&self.device, wait(py, || transfer.wait())?))
    }

    /// Waits for an upload whose result nobody has taken, and releases its memory.
    fn discard(&self, py: Python<'_>) -> CallResult<()> {
        let transfer = self.transfer.lock().take();
        wait(py, || {
            drop(transfer.map(Transfer::wait));
            CallResult::Ok(())
        })
    }
}

/// Uploads batches as a table that has at least one.
fn upload_all(
    device: &pinframe::Device,
    schema: SchemaRef,
    batches: &[RecordBatch],
    merges: bool,
) -> Result<DeviceTable> {
    match (batches, merges) {
        ([], _) => device.upload(&RecordBatch::new_empty(schema)).map(Into::into),
        (all, true) => merged_or(device.upload_merged(all), || device.upload(all)),
        (all, false) => device.upload(all),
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
