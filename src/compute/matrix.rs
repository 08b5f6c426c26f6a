//! Gathering numeric columns into one matrix.

use arrow_schema::DataType;

use super::cast::{numeric_type, target_type};
use super::nulls::is_null_type;
use super::{Compute, Exactness, FillValue, TensorType};
use crate::column::{DeviceColumn, DeviceTable};
use crate::error::Result;

/// Which neighbours in a matrix are neighbours in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum MatrixOrder {
    /// Row after row, as in C and PyTorch.
    #[default]
    RowMajor,
    /// Column after column, as in Fortran and cuBLAS.
    ColumnMajor,
}

/// Choices for [`Device::matrix`](crate::Device::matrix).
#[derive(Clone, Debug)]
#[must_use]
pub struct MatrixOptions {
    data_type: DataType,
    order: MatrixOrder,
    fill: Option<FillValue>,
    exactness: Exactness,
}

impl MatrixOptions {
    /// A row-major matrix of this integer or float type, in which a null or a changed value is an
    /// error.
    pub fn new(data_type: DataType) -> Self {
        Self { data_type, order: MatrixOrder::default(), fill: None, exactness: Exactness::Checked }
    }

    /// Sets the order of the values in memory.
    pub fn order(self, order: MatrixOrder) -> Self {
        Self { order, ..self }
    }

    /// Sets the number that stands for a null. The matrix's type must have it exactly.
    pub fn fill(self, value: impl Into<FillValue>) -> Self {
        Self { fill: Some(value.into()), ..self }
    }

    /// Sets whether values convert as in [`Device::cast_lossy`](crate::Device::cast_lossy).
    pub fn lossy(self, lossy: bool) -> Self {
        Self { exactness: if lossy { Exactness::Lossy } else { Exactness::Checked }, ..self }
    }

    fn fill_bits(&self) -> Result<Option<u64>> {
        let bits = |value: &FillValue| {
            let row = value.to_row(&self.data_type, "")?.to_data();
            let mut bytes = [0; 8];
            let width = target_type(&self.data_type)?.width();
            bytes[..width].copy_from_slice(&row.buffers()[0][..width]);
            Ok(u64::from_le_bytes(bytes))
        };
        self.fill.as_ref().map(bits).transpose()
    }
}

/// Numbers of one type in one buffer on a device, with no gaps and no nulls.
///
/// A clone shares the memory. No method copies data, calls the device or blocks.
#[derive(Clone, Debug)]
pub struct DeviceMatrix {
    pub(crate) values: DeviceColumn,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) order: MatrixOrder,
}

impl DeviceMatrix {
    /// All values as one column, to lend or to download.
    pub fn values(&self) -> &DeviceColumn {
        &self.values
    }

    /// Turns the matrix into the column of all its values.
    pub fn into_values(self) -> DeviceColumn {
        self.values
    }

    /// The number of rows.
    pub fn num_rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn num_columns(&self) -> usize {
        self.columns
    }

    /// The order of the values.
    pub fn order(&self) -> MatrixOrder {
        self.order
    }
}

impl Compute {
    pub(crate) fn matrix(
        &self,
        table: &DeviceTable,
        options: &MatrixOptions,
    ) -> Result<DeviceMatrix> {
        let &MatrixOptions { order, exactness, .. } = options;
        let to = TensorType::of_numbers(target_type(&options.data_type)?);
        let fill = options.fill_bits()?;
        table.check_no_extensions()?;
        let fields = table.schema().fields();
        for field in fields {
            if *field.data_type() != DataType::Boolean && !is_null_type(field.data_type()) {
                numeric_type(field.data_type(), field.name())?;
            }
        }
        let values = self.plain_matrix(table, to, fill, exactness, order)?.values().clone();
        Ok(DeviceMatrix { values, rows: table.num_rows(), columns: fields.len(), order })
    }
}
