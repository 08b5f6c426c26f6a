//! Gathering numeric columns into one matrix.

use arrow_schema::{DataType, FieldRef};
use smallvec::smallvec;

use super::cast::{numbers_of, numeric_type, target_type};
use super::concat::starts;
use super::kernels::{Conversion, Convert, FaultWord, Interleave, Type};
use super::nulls::is_null_type;
use super::{Compute, Exactness, FillValue};
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable, Tabular};
use crate::error::{Error, Result};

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

fn source_type(field: &FieldRef) -> Result<Type> {
    match field.data_type() {
        DataType::Boolean => Ok(Type::Bit),
        other if is_null_type(other) => Ok(Type::Bit),
        other => numeric_type(other, field.name()),
    }
}

impl Compute {
    pub(crate) fn matrix(
        &self,
        table: &DeviceTable,
        options: &MatrixOptions,
    ) -> Result<DeviceMatrix> {
        let MatrixOptions { data_type, order, exactness, .. } = options;
        let fields = table.schema().fields();
        let to_type = target_type(data_type)?;
        let fill = options.fill_bits()?;
        table.check_no_extensions()?;
        let types = fields.iter().map(source_type).collect::<Result<Vec<_>>>()?;
        let rows = table.num_rows();
        let columns = fields.len();
        let if_null = fill.unwrap_or(0);
        self.run(table.all_columns(), |job| {
            let len = rows.saturating_mul(columns);
            let values = job.allocate(len.saturating_mul(to_type.width()))?;
            let address_of = |index: usize| values.address() + (index * to_type.width()) as u64;
            let mut checks = Vec::new();
            for (index, (field, from)) in fields.iter().zip(types.iter().copied()).enumerate() {
                let column = field.name().clone();
                let has_nulls = table
                    .batches()
                    .iter()
                    .any(|batch| batch.columns()[index].null_count() != Some(0));
                let null = if has_nulls && fill.is_none() {
                    job.check(|row| Error::UnexpectedNull { column, row })?
                } else {
                    FaultWord::default()
                };
                checks.push((job.check_exact(field.name(), from, data_type, *exactness)?, null));
            }
            for (batch, row) in table
                .batches()
                .iter()
                .zip(starts(table.batches().iter().map(DeviceBatch::num_rows)))
            {
                let from_row = |fault: FaultWord| FaultWord { first_row: row as u64, ..fault };
                let conversion = |(column, &(inexact, null))| {
                    Ok(Conversion {
                        from: numbers_of(&job.typed_nulls(column, &DataType::Boolean)?)?,
                        inexact: from_row(inexact),
                        null: from_row(null),
                    })
                };
                let sources = batch
                    .columns()
                    .iter()
                    .zip(&checks)
                    .map(conversion)
                    .collect::<Result<Vec<_>>>()?;
                let len = batch.num_rows() as u64;
                let convert = |(index, &column)| Convert {
                    column,
                    len,
                    to: address_of(index * rows + row),
                    to_type,
                    if_null,
                };
                // SAFETY: each of the batch's values has its place in the matrix.
                unsafe {
                    match order {
                        MatrixOrder::RowMajor => job.launch_all(Interleave::each(
                            &sources,
                            len,
                            address_of(row * columns),
                            to_type,
                            if_null,
                        ))?,
                        MatrixOrder::ColumnMajor => {
                            job.launch_all(sources.iter().enumerate().map(convert))?
                        }
                    }
                }
            }
            // SAFETY: it has `len` numbers.
            let values =
                unsafe { job.column(data_type, len, None, (smallvec![values], vec![]), true) };
            Ok(DeviceMatrix { values, rows, columns, order: *order })
        })
    }
}
