//! Values without nulls in a shape.

use super::TensorType;
use crate::column::{DeviceColumn, checked_range};
use crate::compute::MatrixOrder;
use crate::error::{Error, Result};

/// Values of one type on a device, row-major, with no gaps and no nulls. It comes from
/// [`Query::tensor`](crate::Query::tensor), and
/// [`Device::export_dlpack`](crate::Device::export_dlpack) hands it to a library that may write it.
///
/// A clone or a slice shares the memory. No method copies data, calls the device or blocks.
#[derive(Clone, Debug)]
pub struct DeviceTensor {
    values: DeviceColumn,
    tensor_type: TensorType,
    shape: Vec<usize>,
    /// Only the bindings and the export of a matrix make a column-major one, which has two dimensions.
    order: MatrixOrder,
    /// Whether no table shares the memory, so that a consumer may write it.
    is_writable: bool,
}

impl DeviceTensor {
    /// Gives a shape to a table's own values, which must have no nulls.
    pub(crate) fn shared(
        values: DeviceColumn,
        tensor_type: TensorType,
        shape: Vec<usize>,
        order: MatrixOrder,
    ) -> Self {
        let len = shape.iter().fold(1, |all: usize, &len| all.saturating_mul(len));
        assert!(!shape.is_empty() && len == values.len());
        assert_eq!(values.data_type(), tensor_type.storage());
        Self { values, tensor_type, shape, order, is_writable: false }
    }

    /// Marks a tensor whose values were made for it.
    pub(super) fn into_writable(self) -> Self {
        Self { is_writable: true, ..self }
    }

    /// Returns a writable tensor of this type with other values, which must be new, without nulls, and
    /// as many as the shape has.
    pub(crate) fn with_values(&self, values: DeviceColumn, shape: Vec<usize>) -> Self {
        Self::shared(values, self.tensor_type, shape, self.order).into_writable()
    }

    pub(crate) fn order(&self) -> MatrixOrder {
        self.order
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// All values as one column, to lend or to download. Bool is stored as UInt8, and BFloat16 as
    /// UInt16.
    pub fn values(&self) -> &DeviceColumn {
        &self.values
    }

    /// The type of the values.
    pub fn tensor_type(&self) -> TensorType {
        self.tensor_type
    }

    /// The length of each dimension, of which there is at least one.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Returns `len` rows from `offset` on, along the first dimension. The slice keeps all of the
    /// tensor's memory alive.
    ///
    /// # Errors
    /// [`Error::SliceOutOfBounds`].
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        if self.order == MatrixOrder::ColumnMajor {
            return Err(Error::invalid_argument("a column-major matrix has no contiguous rows"));
        }
        let rows = checked_range(self.shape[0], offset, len)?;
        let width = self.values.len().checked_div(self.shape[0]).unwrap_or(0);
        let values = self.values.slice_rows(rows.start * width..rows.end * width);
        let mut shape = self.shape.clone();
        shape[0] = len;
        Ok(Self { values, shape, ..*self })
    }
}
