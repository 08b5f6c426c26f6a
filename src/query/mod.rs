//! Questions about resident tables, and tables that grow.

mod growing;

use std::fmt;

pub use self::growing::GrowingTable;
use crate::column::{DeviceBatch, DeviceColumn, DeviceTable};
use crate::compute::{DeviceTensor, TensorSpec};
use crate::device::{Device, observe};
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::expr::{Expr, Reduction, Scalar};

/// A table with its device, which answers questions in the form of [`Expr`]essions.
///
/// ```
/// # use std::sync::Arc;
/// # use pinframe::arrow_array::{ArrayRef, Int64Array, RecordBatch};
/// use pinframe::{Device, Query, Scalar, col, len};
///
/// # let delays: ArrayRef = Arc::new(Int64Array::from(vec![Some(75), None, Some(-4), Some(61)]));
/// # let batch = RecordBatch::try_from_iter([("delay", delays)])?;
/// let device = Device::auto()?;
/// let flights = Query::new(&device, device.upload(&batch)?);
/// let answers = flights.reduce_where(&col("delay").gt(60), &[len(), col("delay").mean()])?;
/// assert_eq!(answers, [Scalar::Integer(2), Scalar::Float(68.0)]);
/// # Ok::<(), pinframe::Error>(())
/// ```
///
/// Each question is answered at once, and blocks until the device has checked every row. Its result and a little
/// scratch space come from the device pool. A clone shares the table.
///
/// # Errors
/// Before any work, a question can fail with [`Error::NoSuchColumn`], [`Error::AmbiguousColumn`],
/// [`Error::WrongType`], [`Error::ExpressionTooLarge`], or [`Error::InvalidArgument`] for a literal that does not
/// suit. Then it can fail with [`Error::Overflow`], or as [`Device::filter`] does.
#[derive(Clone)]
pub struct Query {
    device: Device,
    table: DeviceTable,
}

impl Query {
    /// Takes a table or a batch of this device. It copies nothing. The questions wait for memory and are cancelled
    /// as this handle's own calls are, so within [`Device::spawn`], give it the closure's handle.
    pub fn new(device: &Device, table: impl Into<DeviceTable>) -> Self {
        Self { device: device.clone(), table: table.into() }
    }

    #[cfg(feature = "preview")]
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// The table.
    pub fn table(&self) -> &DeviceTable {
        &self.table
    }

    /// The table, by value.
    pub fn into_table(self) -> DeviceTable {
        self.table
    }

    /// Computes an expression for every row, as one new column. Just a [`col`](crate::col) of one batch is shared.
    pub fn evaluate(&self, expression: &Expr) -> Result<DeviceColumn> {
        observe!(self.device, "evaluate");
        Ok(self.device.compute.evaluate((&self.table).into(), expression)?.1)
    }

    /// Returns the table with an expression's values in place of the column of this name, or else at its end. It
    /// shares the other columns.
    pub fn with_column(&self, name: &str, expression: &Expr) -> Result<Self> {
        observe!(self.device, "evaluate");
        let (field, column) = self.device.compute.evaluate((&self.table).into(), expression)?;
        Ok(Self::new(&self.device, self.table.with_field(field.with_name(name), column)?))
    }

    /// Copies the rows for which a condition is true, as [`Device::filter`] does.
    pub fn filter(&self, condition: &Expr) -> Result<Self> {
        observe!(self.device, "filter");
        let compute = &self.device.compute;
        let mask = compute.mask((&self.table).into(), condition)?;
        Ok(Self::new(&self.device, compute.filter(&self.table, &mask)?))
    }

    /// Returns the answer of each reduction. Up to 32 of them take one pass over the rows.
    ///
    /// The same call on the same batches gives the same bits each time.
    pub fn reduce(&self, reductions: &[Reduction]) -> Result<Vec<Scalar>> {
        observe!(self.device, "reduce");
        self.device.compute.reduce(&self.table, None, reductions)
    }

    /// Works like [`Query::reduce`] on the rows for which a condition is true, without copying them.
    pub fn reduce_where(&self, condition: &Expr, reductions: &[Reduction]) -> Result<Vec<Scalar>> {
        observe!(self.device, "reduce");
        self.device.compute.reduce(&self.table, Some(condition), reductions)
    }

    /// Copies the `k` rows with the greatest values, from the greatest on. NaN is greater than any other float, nulls
    /// come last, and rows that tie keep their order. Scratch space grows with √(k × rows).
    pub fn top_k(&self, k: usize, by: &Expr) -> Result<DeviceBatch> {
        self.first_rows(k, by, true)
    }

    /// Works like [`Query::top_k`] for the least values. Nulls still come last.
    pub fn bottom_k(&self, k: usize, by: &Expr) -> Result<DeviceBatch> {
        self.first_rows(k, by, false)
    }

    /// Copies columns into a new row-major tensor. It blocks only where it has values or nulls to check, or lists to
    /// measure. [`TensorSpec`] lists the errors.
    pub fn tensor(&self, spec: &TensorSpec) -> Result<DeviceTensor> {
        observe!(self.device, "tensor");
        self.device.compute.tensor(&self.table, spec)
    }

    fn first_rows(&self, k: usize, by: &Expr, are_greatest: bool) -> Result<DeviceBatch> {
        observe!(self.device, "top_k");
        let compute = &self.device.compute;
        compute.take(&self.table, &compute.top_rows(&self.table, k, by, are_greatest)?)
    }
}

impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Query").field("table", &self.table).finish_non_exhaustive()
    }
}
