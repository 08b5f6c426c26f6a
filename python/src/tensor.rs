//! Numbers without nulls, in a shape.

use pinframe::arrow_schema::DataType;
use pinframe::bindings::{Consumer, Exported, Shaped};
use pinframe::{DeviceColumn, DeviceMatrix, DownloadOptions, FillValue, MatrixOrder};
use pyo3::prelude::*;

use crate::arguments::{default_fill, name_of};
use crate::capsules::tensor_capsule;
use crate::device::Device;
use crate::failure::{Failure, Outcome};
use crate::host::HostBuffer;

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Tensor {
    shaped: Shaped,
    /// Its values are then bytes.
    is_boolean: bool,
    #[pyo3(get)]
    device: Device,
}

fn refuse<T>(reason: impl Into<String>) -> Outcome<T> {
    Err(Failure::NoTensor(reason.into()))
}

impl Tensor {
    pub(crate) fn of_matrix(device: &Device, matrix: DeviceMatrix) -> Outcome<Self> {
        let (shape, order) = (vec![matrix.num_rows(), matrix.num_columns()], matrix.order());
        let shaped = Shaped::new(matrix.into_values(), shape, order)?;
        Ok(Self { shaped, is_boolean: false, device: device.clone() })
    }

    /// A float's nulls become NaN, unless there is a fill value. It may block.
    pub(crate) fn of_column(
        device: &Device,
        mut column: DeviceColumn,
        fill: Option<FillValue>,
        may_copy: bool,
    ) -> Outcome<Self> {
        let mut shape = vec![column.len()];
        while let (&DataType::FixedSizeList(_, size), Some(items)) =
            (column.data_type(), column.sliced_child(0))
        {
            if device.null_count(&column)? > 0 {
                return refuse(
                    "a tensor has no null rows; `filter` them out, or `fill_null` with a list",
                );
            }
            shape.push(size as usize);
            column = items;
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
            let Some(fill) = fill.or_else(|| default_fill(&data_type)).filter(|_| may_copy) else {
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
            shaped: Shaped::new(column, shape, MatrixOrder::RowMajor)?,
            is_boolean,
            device: device.clone(),
        })
    }

    fn with(&self, values: DeviceColumn, shape: Vec<usize>) -> Outcome<Self> {
        let shaped = Shaped::new(values, shape, self.shaped.order())?;
        Ok(Self { shaped, is_boolean: self.is_boolean, device: self.device.clone() })
    }

    fn export(&self, consumer: Consumer) -> Outcome<Exported> {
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

    fn reshape(&self, shape: Vec<usize>) -> Outcome<Self> {
        self.with(self.shaped.values().clone(), shape)
    }

    /// Without a stream this thread waits, and with -1 nobody does.
    fn dlpack<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        is_versioned: bool,
        copies: bool,
    ) -> Outcome<Bound<'py, PyAny>> {
        let consumer = match stream.map(usize::try_from) {
            None => Consumer::Thread,
            Some(Ok(stream)) => Consumer::Stream(stream),
            Some(Err(_)) => Consumer::Unordered,
        };
        let tensor = py.detach(|| {
            if !copies {
                return self.export(consumer);
            }
            let values = self.device.copy_to(self.shaped.values(), &self.device)?;
            let mut tensor = self.with(values, self.shape())?.export(consumer)?;
            tensor.mark_copied();
            Ok(tensor)
        })?;
        Ok(tensor_capsule(py, tensor, is_versioned)?)
    }

    /// Waits until the values are ready. They count as exported from here on.
    fn address(&self, py: Python<'_>) -> Outcome<usize> {
        py.detach(|| Ok(self.export(Consumer::Thread)?.address()))
    }

    fn download(&self, py: Python<'_>, pinned: bool) -> Outcome<HostBuffer> {
        let options = DownloadOptions::new().pinned(pinned);
        let values =
            py.detach(|| self.device.download_with(self.shaped.values(), &options))?.to_data();
        let width = values.data_type().primitive_width().unwrap_or(0);
        Ok(HostBuffer(values.buffers()[0].slice(values.offset() * width)))
    }
}
