//! Sparse matrices.

use super::{Device, observe};
use crate::column::DeviceColumn;
use crate::compute::{DeviceSparseMatrix, SparseFormat};
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;

impl Device {
    /// Builds a matrix from lists of `Struct<index, value>`, one for each row in CSR or each column
    /// in CSC. Each index is below `width`. It copies a slice, and is otherwise like
    /// [`Device::sparse_from_parts`].
    pub fn sparse_from_lists(
        &self,
        format: SparseFormat,
        width: usize,
        lists: &DeviceColumn,
    ) -> Result<DeviceSparseMatrix> {
        observe!(self, "sparse");
        self.compute.sparse_from_lists(format, width, lists)
    }

    /// Builds a matrix of `shape` rows and columns, from SciPy's `indptr`, `indices` and `data`. It
    /// blocks while the pointers and indices are checked on the device, and copies only those that
    /// need another type. 64-bit pointers, or a size that needs them, make both Int64.
    ///
    /// # Errors
    /// [`Error::WrongType`], [`Error::LengthMismatch`], and [`Error::InvalidArgument`] for nulls, an
    /// index out of range, or pointers that do not rise from zero to the number of entries.
    pub fn sparse_from_parts(
        &self,
        format: SparseFormat,
        shape: (usize, usize),
        pointers: &DeviceColumn,
        indices: &DeviceColumn,
        values: &DeviceColumn,
    ) -> Result<DeviceSparseMatrix> {
        observe!(self, "sparse");
        self.compute.sparse_from_parts(format, shape, [pointers, indices, values])
    }

    /// Copies `len` rows of a CSR matrix from `offset` on, or as many columns of a CSC one. It blocks
    /// for their size.
    ///
    /// # Errors
    /// [`Error::SliceOutOfBounds`] and [`Error::OutOfMemory`].
    pub fn slice_sparse(
        &self,
        matrix: &DeviceSparseMatrix,
        offset: usize,
        len: usize,
    ) -> Result<DeviceSparseMatrix> {
        observe!(self, "slice_sparse");
        self.compute.sparse_of(matrix, vec![matrix.lists().slice(offset, len)?])
    }

    /// Copies CSR matrices below each other, or CSC ones side by side. It blocks for their sizes.
    /// The pointers and indices are Int64 if any matrix has those, or if the result needs them.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] where formats or widths differ, and [`Error::CannotMerge`] where
    /// the values' types do.
    pub fn stack_sparse(&self, matrices: &[DeviceSparseMatrix]) -> Result<DeviceSparseMatrix> {
        observe!(self, "stack_sparse");
        self.compute.stack_sparse(matrices)
    }
}
