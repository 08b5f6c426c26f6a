//! What all kinds of tensors share in a job: the checks of their values, and their final form.

use smallvec::smallvec;

use super::plan::TensorPlan;
use super::{DeviceTensor, TensorType};
use crate::column::DeviceBuffer;
use crate::compute::cast::always_fits;
use crate::compute::kernels::{FaultWord, Type};
use crate::compute::{Exactness, Job, MatrixOrder};
use crate::error::{Error, Result};

impl Job<'_> {
    /// Returns a check that numbers of this type keep their values, unless they must or need not.
    pub(super) fn check_values_kept(
        &mut self,
        plan: &TensorPlan<'_>,
        from: Type,
        name: &str,
    ) -> Result<FaultWord> {
        let to = plan.tensor_type;
        if plan.exactness == Exactness::Lossy || always_fits(from, to.numbers()) {
            return Ok(FaultWord::default());
        }
        let column = name.to_owned();
        self.check(move |row| match to {
            TensorType::BFloat16 => Error::LossyBFloat16 { column, row },
            _ => Error::LossyCast { column, row, to: to.storage().clone() },
        })
    }

    /// Returns a check for nulls, if there may be any and nothing is to stand for them.
    pub(super) fn check_no_nulls(
        &mut self,
        plan: &TensorPlan<'_>,
        may_have_nulls: bool,
        name: &str,
    ) -> Result<FaultWord> {
        if plan.if_null.is_some() || !may_have_nulls {
            return Ok(FaultWord::default());
        }
        let column = name.to_owned();
        self.check(|row| Error::UnexpectedNull { column, row })
    }

    /// Makes a tensor of a buffer that the job has allocated for its values.
    pub(super) fn finish_tensor(
        &self,
        values: DeviceBuffer,
        tensor_type: TensorType,
        shape: Vec<usize>,
        order: MatrixOrder,
    ) -> DeviceTensor {
        let len = values.len() / tensor_type.width();
        let contents = (smallvec![values], vec![]);
        // SAFETY: the buffer has `len` numbers, which are valid whatever their bytes.
        let values = unsafe { self.column(tensor_type.storage(), len, None, contents, true) };
        DeviceTensor::shared(values, tensor_type, shape, order).into_writable()
    }
}

/// Makes a check count rows from a chunk's first.
pub(super) fn from_row(fault: FaultWord, first_row: usize) -> FaultWord {
    FaultWord { first_row: first_row as u64, ..fault }
}
