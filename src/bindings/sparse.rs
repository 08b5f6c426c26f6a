//! The rows of a sparse matrix, as Python takes them and keeps them in a table.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_schema::{Field, Schema};

use super::joined;
use crate::column::check_no_extension;
use crate::device::observe;
use crate::{
    Device, DeviceBatch, DeviceColumn, DeviceSparseMatrix, DeviceTable, Error, Result, SparseFormat,
};

/// The key of a field's metadata that holds the number of its matrix's columns.
const WIDTH_KEY: &str = "pinframe:sparse_width";

/// Refuses a CSC matrix, whose rows lie in all its lists.
pub fn check_has_rows(matrix: &DeviceSparseMatrix) -> Result<()> {
    match matrix.format() {
        SparseFormat::Csr => Ok(()),
        SparseFormat::Csc => Err(Error::invalid_argument(
            "this works on rows, which a CSC matrix does not keep together; upload it as CSR",
        )),
    }
}

/// Copies the rows of a CSR matrix at these positions. It blocks until they are checked and measured.
pub fn take_sparse(
    device: &Device,
    matrix: &DeviceSparseMatrix,
    positions: &DeviceColumn,
) -> Result<DeviceSparseMatrix> {
    observe!(device, "take");
    check_has_rows(matrix)?;
    device.compute.take_sparse(matrix, positions)
}

/// Returns the rows of a CSR matrix as one column, whose field records the matrix's width. It copies nothing.
pub fn sparse_to_table(matrix: &DeviceSparseMatrix) -> Result<DeviceTable> {
    check_has_rows(matrix)?;
    let metadata = HashMap::from([(WIDTH_KEY.to_owned(), matrix.shape().1.to_string())]);
    let field = Field::new("", matrix.lists().data_type().clone(), true).with_metadata(metadata);
    DeviceBatch::try_new(Arc::new(Schema::new([Arc::new(field)])), vec![matrix.lists().clone()])
        .map(Into::into)
}

/// Makes a CSR matrix of a table's only column, by default with the width that its field records. It copies a slice or
/// several batches, and blocks until the indices are checked.
pub fn sparse_from_table(
    device: &Device,
    table: &DeviceTable,
    width: Option<usize>,
) -> Result<DeviceSparseMatrix> {
    Error::check_len("", 1, table.schema().fields().len())?;
    let field = table.schema().field(0);
    check_no_extension(field.name(), field.data_type(), table.extension_at(0))?;
    let recorded = || field.metadata().get(WIDTH_KEY)?.parse::<i64>().ok()?.try_into().ok();
    let width = width.or_else(recorded).ok_or_else(|| {
        Error::invalid_argument("the column does not record how wide its matrix is; give `width`")
    })?;
    let batch = match table.batches() {
        [only] => only.clone(),
        _ => joined(device, table)?,
    };
    device.sparse_from_lists(SparseFormat::Csr, width, &batch.columns()[0])
}
