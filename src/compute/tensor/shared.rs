//! A column's own memory as a tensor.

use super::lists::items_of;
use super::plan::TensorPlan;
use super::row_type::ValueKind;
use super::{DeviceTensor, TensorSpec};
use crate::column::{DeviceTable, Tabular};
use crate::compute::kernels::Type;
use crate::compute::{Compute, MatrixOrder};
use crate::error::Result;

impl Compute {
    /// Returns what [`TensorSpec::column`] gives for a table's one column, in that column's memory, or
    /// else the reason why it takes a copy. It blocks only to count nulls that the host does not know of.
    pub(crate) fn shared_tensor(
        &self,
        table: &DeviceTable,
    ) -> Result<Result<DeviceTensor, &'static str>> {
        table.check_no_extensions()?;
        let spec = TensorSpec::column("");
        let plan = TensorPlan::new(&spec, table.schema().fields())?;
        let ([chunk], [source]) = (&table.all_columns().collect::<Vec<_>>()[..], &plan.sources[..])
        else {
            return Ok(Err("a column of several chunks needs a copy; use `contiguous`"));
        };
        let Some(mut shape) = plan.known_row_shape() else {
            return Ok(Err("a tensor of lists is a copy, unless their type has a fixed size"));
        };
        match source.values {
            ValueKind::Numbers(Type::Bit) => {
                return Ok(Err("Booleans are bits, so a tensor of them is a copy"));
            }
            ValueKind::Nulls => return Ok(Err("a tensor of the Null type is a copy")),
            _ => {}
        }
        let mut values = (*chunk).clone();
        for level in 0..=source.levels.len() {
            if level > 0 {
                values = items_of(&values);
            }
            if self.null_count(&values)? > 0 {
                return Ok(Err("a tensor has no nulls, and replacing this column's takes a copy"));
            }
        }
        shape.insert(0, chunk.len());
        Ok(Ok(DeviceTensor::shared(values, plan.tensor_type, shape, MatrixOrder::RowMajor)))
    }
}
