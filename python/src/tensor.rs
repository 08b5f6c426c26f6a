//! Tensors, which are numbers without nulls in a shape.

use pinframe::arrow_schema::{DataType, Field};
use pinframe::bindings::{self, Consumer, ExportedTensor, ShapedValues};
use pinframe::{DeviceColumn, DeviceMatrix, DownloadOptions, FillValue, MatrixOrder};
use pyo3::prelude::*;

use crate::arguments::{default_fill, name_of};
use crate::capsules::tensor_capsule;
use crate::device::Device;
use crate::failure::{CallResult, Failure};
use crate::gil::wait;
use crate::host::HostBuffer;

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Tensor {
    shaped: ShapedValues,
    /// Whether the values are Booleans, which are stored as one byte each.
    is_boolean: bool,
    /// Whether no column shares the tensor's memory, so that a consumer may write it.
    #[pyo3(get)]
    is_own: bool,
    #[pyo3(get)]
    device: Device,
}

fn refuse<T>(reason: impl Into<String>) -> CallResult<T> {
    Err(Failure::NoTensor(reason.into()))
}

/// Refuses an extension type other than a tensor, since the numbers that it is stored as are not
/// its values.
pub(crate) fn refuse_extension(field: &Field) -> CallResult<()> {
    match field.extension_type_name() {
        None | Some("arrow.fixed_shape_tensor") => Ok(()),
        Some(name) => refuse(format!(
            "a tensor has plain numbers, and {:?} has the extension type {name}",
            field.name()
        )),
    }
}

impl Tensor {
    pub(crate) fn of_matrix(device: &Device, matrix: DeviceMatrix) -> CallResult<Self> {
        let shape = vec![matrix.num_rows(), matrix.num_columns()];
        let order = matrix.order();
        let shaped = ShapedValues::new(matrix.into_values(), shape, order)?;
        Ok(Self { shaped, is_boolean: false, is_own: true, device: device.clone() })
    }

    /// Makes a tensor of a column. A float's nulls become NaN, unless there is a fill value. It
    /// shares the column's memory where it can, and may block. `is_own` says that the column is a
    /// new copy already.
    pub(crate) fn of_column(
        device: &Device,
        mut column: DeviceColumn,
        is_own: bool,
        fill: Option<FillValue>,
        may_copy: bool,
    ) -> CallResult<Self> {
        let mut shape = vec![column.len()];
        while let (DataType::FixedSizeList(item, size), Some(items)) =
            (column.data_type(), column.sliced_child(0))
        {
            refuse_extension(item)?;
            if device.null_count(&column)? > 0 {
                return refuse(
                    "a tensor has no null rows; `filter` them out, or `fill_null` with a list",
                );
            }
            shape.push(*size as usize);
            column = items;
        }
        if *column.data_type() == DataType::Null {
            if !may_copy {
                return refuse("a column of the Null type has no memory to share");
            }
            let filled = device.fill_null(&column, fill.unwrap_or(f64::NAN.into()))?;
            return Self::of_column(device, filled, true, None, true)?.reshape(shape);
        }
        let data_type = column.data_type().clone();
        let is_boolean = data_type == DataType::Boolean;
        if !(is_boolean || data_type.is_integer() || data_type.is_floating()) {
            return refuse(format!(
                "a tensor has integers, floats or Booleans, and this column has {data_type}"
            ));
        }
        let nulls = device.null_count(&column)?;
        if nulls > 0 {
            if !may_copy {
                return refuse(format!(
                    "a tensor has no nulls, and replacing this column's {nulls} takes a copy"
                ));
            }
            let Some(fill) = fill.or_else(|| default_fill(&data_type)) else {
                return refuse(format!(
                    "a tensor has no nulls, and this column has {nulls}; ask for `column.tensor(fill=0)`, \
                     or `filter` them out"
                ));
            };
            column = device.fill_null(&column, fill)?;
        }
        if is_boolean && !may_copy {
            return refuse("Booleans are bits, so a tensor of them is a copy");
        } else if is_boolean {
            column = device.to_bytes(&column)?;
        }
        Ok(Self {
            shaped: ShapedValues::new(column, shape, MatrixOrder::RowMajor)?,
            is_boolean,
            is_own: is_own || is_boolean || nulls > 0,
            device: device.clone(),
        })
    }

    fn with(&self, values: DeviceColumn, shape: Vec<usize>) -> CallResult<Self> {
        let shaped = ShapedValues::new(values, shape, self.shaped.order())?;
        Ok(Self { shaped, device: self.device.clone(), ..*self })
    }

    fn export(&self, consumer: Consumer) -> CallResult<ExportedTensor> {
        // SAFETY: a consumer that names a stream keeps it alive during the call.
        let mut tensor = unsafe { self.shaped.export(&self.device, consumer)? };
        if self.is_boolean {
            tensor.mark_boolean();
        }
        Ok(tensor)
    }
}

#[pymethods]
impl Tensor {
    fn shape(&self) -> Vec<usize> {
        self.shaped.shape().to_vec()
    }

    fn dtype(&self) -> String {
        name_of(if self.is_boolean { &DataType::Boolean } else { self.shaped.values().data_type() })
    }

    fn is_row_major(&self) -> bool {
        self.shaped.order() == MatrixOrder::RowMajor
    }

    fn reshape(&self, shape: Vec<usize>) -> CallResult<Self> {
        self.with(self.shaped.values().clone(), shape)
    }

    /// Queues a copy on the device.
    fn copied(&self, py: Python<'_>) -> CallResult<Self> {
        let values = wait(py, || bindings::copy_numbers(&self.device, self.shaped.values()))?;
        Ok(Self { is_own: true, ..self.with(values, self.shape())? })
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
        let mut tensor = wait(py, || self.export(consumer))?;
        if self.is_own {
            tensor.mark_writable(is_copied);
        }
        Ok(tensor_capsule(py, tensor, is_versioned)?)
    }

    /// Waits until the values are ready, and returns their address. They count as exported from
    /// here on.
    fn address(&self, py: Python<'_>) -> CallResult<usize> {
        Ok(wait(py, || self.export(Consumer::Thread))?.address())
    }

    fn download(&self, py: Python<'_>, pinned: bool) -> CallResult<HostBuffer> {
        let options = DownloadOptions::new().pinned(pinned);
        let values =
            wait(py, || self.device.download_with(self.shaped.values(), &options))?.to_data();
        let width = values.data_type().primitive_width().unwrap_or(0);
        Ok(HostBuffer(values.buffers()[0].slice(values.offset() * width)))
    }
}
