//! What the cases `expression` and `reduce` ask of `Tall`, and the answers of plain Rust.

use std::iter::zip;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_buffer::BooleanBuffer;
use arrow_schema::Schema;
use rayon::prelude::*;

use crate::Failure;
use pinframe::{Expr, Reduction, Result, Scalar, col};

/// The share of the values' magnitudes by which sums of floats in two orders may differ.
const SUM_TOLERANCE: f64 = 1e-12;

/// Returns the first four Float64 columns, under the names that [`expression`] uses.
pub(crate) fn operands(source: &RecordBatch) -> Result<RecordBatch> {
    let is_float = |column: &&ArrayRef| column.data_type().is_floating();
    let floats = source.columns().iter().filter(is_float).cloned();
    Ok(RecordBatch::try_from_iter(zip(["a", "b", "c", "d"], floats))?)
}

pub(crate) fn expression() -> Expr {
    (col("a") * col("b") + col("c")).gt(col("d"))
}

pub(crate) fn evaluated(source: &RecordBatch) -> Result<ArrayRef> {
    let operands = operands(source)?;
    let [a, b, c, d] =
        [0, 1, 2, 3].map(|index| operands.column(index).as_primitive::<Float64Type>().values());
    let values = BooleanBuffer::collect_bool(a.len(), |row| a[row] * b[row] + c[row] > d[row]);
    Ok(Arc::new(BooleanArray::from(values)))
}

pub(crate) fn reductions(schema: &Schema) -> Vec<Reduction> {
    let columns = schema.fields().iter().map(|field| col(field.name()));
    columns.flat_map(|column| [column.clone().sum(), column.clone().min(), column.max()]).collect()
}

/// Checks the answers to [`reductions`].
pub(crate) fn verify_answers<'a>(
    source: &RecordBatch,
    mut answers: impl Iterator<Item = &'a Scalar>,
) -> Result<(), Failure> {
    for (field, column) in zip(source.schema_ref().fields(), source.columns()) {
        let found: Vec<Scalar> = answers.by_ref().take(3).cloned().collect();
        let is_right = match column.as_primitive_opt::<Int64Type>() {
            Some(integers) => found == integer_totals(integers.values()),
            None => are_float_totals(&found, column.as_primitive::<Float64Type>().values()),
        };
        if !is_right {
            return Err(Failure::WrongResult(field.name().clone()));
        }
    }
    Ok(())
}

fn integer_totals(values: &[i64]) -> [Scalar; 3] {
    let values = || values.par_iter().map(|&value| i128::from(value));
    [values().sum::<i128>().into(), values().min().into(), values().max().into()]
}

fn are_float_totals(found: &[Scalar], values: &[f64]) -> bool {
    let &[Scalar::Float(sum), Scalar::Float(min), Scalar::Float(max)] = found else { return false };
    let values = || values.par_iter().copied();
    (sum - values().sum::<f64>()).abs() <= SUM_TOLERANCE * values().map(f64::abs).sum::<f64>()
        && values().reduce_with(f64::min) == Some(min)
        && values().reduce_with(f64::max) == Some(max)
}
