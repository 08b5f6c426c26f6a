//! Tensors, which are numbers without nulls in a shape, and the specs by which they are made.

use std::sync::Arc;

use pinframe::arrow_array::{ArrayRef, Int64Array, LargeBinaryArray, UInt64Array};
use pinframe::arrow_schema::DataType;
use pinframe::bindings::{self, Consumer, ExportedTensor};
use pinframe::{Coefficients, DeviceTensor, DownloadOptions, Error, FillValue, MatrixOrder, Query};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyString};

use crate::arguments::{fill_value, tensor_type, tensor_type_name};
use crate::capsules::tensor_capsule;
use crate::device::Device;
use crate::failure::{CallResult, Failure};
use crate::gil::wait;
use crate::host::HostBuffer;
use crate::resident::Resident;

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Tensor {
    tensor: DeviceTensor,
    #[pyo3(get)]
    device: Device,
}

impl Tensor {
    pub(crate) fn new(device: &Device, tensor: DeviceTensor) -> Self {
        Self { tensor, device: device.clone() }
    }

    fn export(&self, py: Python<'_>, consumer: Consumer) -> CallResult<ExportedTensor> {
        // SAFETY: a consumer that names a stream keeps it alive during the call.
        unsafe {
            // Giving up the GIL can cost more than the whole of a training step.
            match bindings::export_if_ready(&self.device, &self.tensor, consumer)? {
                Some(exported) => Ok(exported),
                None => wait(py, || bindings::export_tensor(&self.device, &self.tensor, consumer)),
            }
        }
    }
}

#[pymethods]
impl Tensor {
    fn shape(&self) -> &[usize] {
        self.tensor.shape()
    }

    fn dtype(&self) -> &'static str {
        tensor_type_name(self.tensor.tensor_type())
    }

    fn is_row_major(&self) -> bool {
        bindings::order_of(&self.tensor) == MatrixOrder::RowMajor
    }

    /// Whether no column shares the tensor's memory, so that a consumer may write it.
    #[getter]
    fn is_own(&self) -> bool {
        bindings::is_writable(&self.tensor)
    }

    fn dlpack_device(&self) -> (i32, u32) {
        self.device.dlpack_device()
    }

    /// Queues a copy on the device.
    fn copied(&self, py: Python<'_>) -> CallResult<Self> {
        Ok(Self::new(&self.device, wait(py, || bindings::copy_tensor(&self.device, &self.tensor))?))
    }

    /// Exports a DLPack capsule. Without a stream this thread waits for the values, and with -1
    /// nobody does. `is_copied` says that the tensor was made for this consumer alone.
    fn dlpack<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        is_versioned: bool,
        is_copied: bool,
    ) -> CallResult<Bound<'py, PyAny>> {
        let consumer = match stream.map(usize::try_from) {
            None => Consumer::Thread,
            Some(Ok(stream)) => Consumer::Stream(stream),
            Some(Err(_)) => Consumer::Unordered,
        };
        let mut tensor = self.export(py, consumer)?;
        if is_copied {
            tensor.mark_copied();
        }
        Ok(tensor_capsule(py, tensor, is_versioned)?)
    }

    /// Waits until the values are ready, and returns their address. They count as exported from
    /// here on.
    fn address(&self, py: Python<'_>) -> CallResult<usize> {
        Ok(self.export(py, Consumer::Thread)?.address())
    }

    fn download(&self, py: Python<'_>, pinned: bool) -> CallResult<HostBuffer> {
        let options = DownloadOptions::new().pinned(pinned);
        let values =
            wait(py, || self.device.download_with(self.tensor.values(), &options))?.to_data();
        let width = self.tensor.tensor_type().width();
        Ok(HostBuffer(values.buffers()[0].slice(values.offset() * width)))
    }
}

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct TensorSpec(pub(crate) pinframe::TensorSpec);

/// Numbers in row-major order, and their shape.
type ShapedNumbers = (Vec<f64>, Vec<usize>);

/// The spec rounds a float itself, once it knows the tensor's type.
fn constant(value: &Bound<'_, PyAny>) -> CallResult<FillValue> {
    fill_value(value, &DataType::Float64)
}

fn category_array(categories: &[Bound<'_, PyAny>]) -> CallResult<ArrayRef> {
    fn text<'a>(given: &'a Bound<'_, PyAny>) -> Option<&'a [u8]> {
        match given.cast::<PyString>() {
            Ok(text) => text.to_str().ok().map(str::as_bytes),
            Err(_) => given.cast::<PyBytes>().ok().map(|bytes| bytes.as_bytes()),
        }
    }
    if let Some(texts) = categories.iter().map(text).collect::<Option<Vec<_>>>() {
        return Ok(Arc::new(LargeBinaryArray::from_vec(texts)));
    }
    if !categories.iter().any(|it| it.is_instance_of::<PyBool>()) {
        if let Ok(signed) = categories.iter().map(|it| it.extract()).collect::<PyResult<Vec<i64>>>()
        {
            return Ok(Arc::new(Int64Array::from(signed)));
        }
        if let Ok(unsigned) =
            categories.iter().map(|it| it.extract()).collect::<PyResult<Vec<u64>>>()
        {
            return Ok(Arc::new(UInt64Array::from(unsigned)));
        }
    }
    let rule = "the categories must be all text, or all integers of one 64-bit type, and none null";
    Err(Failure::Input(rule.into()))
}

/// Turns the errors which say that a column is no tensor into the one that DLPack's consumers expect.
fn as_refusal(error: Error) -> Failure {
    match error {
        Error::UnexpectedNull { .. } => Failure::NoTensor(format!(
            "{error}, as in `column.tensor(fill=0)`, or `filter` the nulls out"
        )),
        Error::WrongType { .. } | Error::UnequalLists { .. } => {
            Failure::NoTensor(error.to_string())
        }
        other => other.into(),
    }
}

#[pymethods]
impl TensorSpec {
    #[staticmethod]
    fn column(name: String) -> Self {
        Self(pinframe::TensorSpec::column(name))
    }

    #[staticmethod]
    fn matrix(names: Vec<String>) -> Self {
        Self(pinframe::TensorSpec::matrix(names))
    }

    #[staticmethod]
    fn padded(name: String, length: Option<usize>, value: Bound<'_, PyAny>) -> CallResult<Self> {
        Ok(Self(pinframe::TensorSpec::padded(name, length, constant(&value)?)))
    }

    #[staticmethod]
    fn lengths(name: String) -> Self {
        Self(pinframe::TensorSpec::lengths(name))
    }

    #[staticmethod]
    fn items(name: String) -> Self {
        Self(pinframe::TensorSpec::items(name))
    }

    #[staticmethod]
    fn offsets(name: String, includes_end: bool) -> Self {
        Self(pinframe::TensorSpec::offsets(name).include_end(includes_end))
    }

    #[staticmethod]
    fn codes(
        name: String,
        categories: Option<Vec<Bound<'_, PyAny>>>,
        unknown: Option<i64>,
    ) -> CallResult<Self> {
        let spec = match categories {
            Some(categories) => {
                pinframe::TensorSpec::codes_in(name, &category_array(&categories)?)?
            }
            None => pinframe::TensorSpec::codes(name),
        };
        Ok(Self(match unknown {
            Some(code) => spec.unknown(code),
            None => spec,
        }))
    }

    /// Returns the spec with those of these options that are given.
    fn with_options(
        &self,
        dtype: Option<Bound<'_, PyAny>>,
        fill: Option<Bound<'_, PyAny>>,
        lossy: Option<bool>,
        scale: Option<ShapedNumbers>,
        shift: Option<ShapedNumbers>,
    ) -> CallResult<Self> {
        let mut spec = self.0.clone();
        if let Some(dtype) = dtype {
            spec = spec.dtype(tensor_type(&dtype)?);
        }
        if let Some(fill) = fill {
            spec = spec.fill(constant(&fill)?);
        }
        if let Some(lossy) = lossy {
            spec = spec.lossy(lossy);
        }
        if let Some((values, shape)) = scale {
            spec = spec.scale(Coefficients::with_shape(&values, &shape)?);
        }
        if let Some((values, shape)) = shift {
            spec = spec.shift(Coefficients::with_shape(&values, &shape)?);
        }
        Ok(Self(spec))
    }

    /// Gives a spec of a column or a matrix these options, where it has none of its own.
    fn with_defaults(
        &self,
        dtype: Option<Bound<'_, PyAny>>,
        fill: Option<Bound<'_, PyAny>>,
        lossy: bool,
    ) -> CallResult<Self> {
        let dtype = dtype.as_ref().map(tensor_type).transpose()?;
        let fill = fill.as_ref().map(constant).transpose()?;
        Ok(Self(bindings::with_defaults(self.0.clone(), dtype, fill, lossy)))
    }

    fn names(&self) -> &[String] {
        self.0.columns()
    }

    /// Makes the tensor from the columns that it names.
    fn evaluate(&self, py: Python<'_>, rows: &Resident) -> CallResult<Tensor> {
        let tensor = wait(py, || Query::new(&rows.device, rows.table.clone()).tensor(&self.0))?;
        Ok(Tensor::new(&rows.device, tensor))
    }

    /// Makes a matrix of all the columns, whose names need not differ.
    fn of_table(&self, py: Python<'_>, rows: &Resident, is_row_major: bool) -> CallResult<Tensor> {
        let order = if is_row_major { MatrixOrder::RowMajor } else { MatrixOrder::ColumnMajor };
        let tensor =
            wait(py, || bindings::tensor_of_all(&rows.device, &rows.table, &self.0, order))?;
        Ok(Tensor::new(&rows.device, tensor))
    }

    /// Makes the tensor of a lone column. If it `may_share`, the spec must change no value, and the
    /// tensor is in the column's own memory where that can be.
    fn of_column(
        &self,
        py: Python<'_>,
        column: &Resident,
        may_share: bool,
        may_copy: bool,
    ) -> CallResult<Tensor> {
        let Resident { device, table } = column;
        let tensor = wait(py, || {
            let shared = match may_share {
                true => bindings::shared_tensor(device, table).map_err(as_refusal)?,
                false => Err("converting, scaling or shifting a column takes a copy"),
            };
            shared.or_else(|reason| match may_copy {
                true => bindings::tensor_of_all(device, table, &self.0, MatrixOrder::RowMajor)
                    .map_err(as_refusal),
                false => Err(Failure::NoTensor(reason.into())),
            })
        })?;
        Ok(Tensor::new(device, tensor))
    }
}
