//! CSR and CSC matrices.

use pinframe::{DeviceSparseMatrix, SparseFormat, bindings};
use pyo3::prelude::*;

use crate::device::Device;
use crate::failure::CallResult;
use crate::gil::wait;
use crate::resident::Resident;

#[pyclass(frozen, module = "pinframe._native")]
pub(crate) struct Sparse {
    matrix: DeviceSparseMatrix,
    #[pyo3(get)]
    device: Device,
}

impl Sparse {
    fn made(
        py: Python<'_>,
        device: &Device,
        make: impl FnOnce() -> pinframe::Result<DeviceSparseMatrix> + Send,
    ) -> CallResult<Self> {
        Ok(Self { matrix: wait(py, make)?, device: device.clone() })
    }
}

#[pymethods]
impl Sparse {
    /// `parts` are the pointers, the indices and the values.
    #[new]
    fn new(
        py: Python<'_>,
        device: &Device,
        is_csr: bool,
        shape: (usize, usize),
        parts: [Py<Resident>; 3],
    ) -> CallResult<Self> {
        let format = if is_csr { SparseFormat::Csr } else { SparseFormat::Csc };
        Self::made(py, device, || {
            let [pointers, indices, values] = parts.each_ref().map(|part| part.get().column());
            device.sparse_from_parts(format, shape, &pointers?, &indices?, &values?)
        })
    }

    fn is_csr(&self) -> bool {
        self.matrix.format() == SparseFormat::Csr
    }

    fn shape(&self) -> (usize, usize) {
        self.matrix.shape()
    }

    fn parts(&self) -> CallResult<Vec<Resident>> {
        let parts = [self.matrix.pointers(), self.matrix.indices(), self.matrix.values()];
        parts.into_iter().map(|part| Resident::of_column(&self.device, part.clone())).collect()
    }

    fn slice(&self, py: Python<'_>, offset: usize, len: usize) -> CallResult<Self> {
        Self::made(py, &self.device, || self.device.slice_sparse(&self.matrix, offset, len))
    }

    fn check_has_rows(&self) -> CallResult<()> {
        Ok(bindings::check_has_rows(&self.matrix)?)
    }

    fn take(&self, py: Python<'_>, indices: &Resident) -> CallResult<Self> {
        let take = || bindings::take_sparse(&self.device, &self.matrix, &indices.column()?);
        Self::made(py, &self.device, take)
    }

    /// Copies this matrix with the others below it.
    fn above(&self, py: Python<'_>, others: Vec<Py<Self>>) -> CallResult<Self> {
        let all = [self].into_iter().chain(others.iter().map(Py::get));
        let matrices: Vec<_> = all.map(|it| it.matrix.clone()).collect();
        matrices.iter().try_for_each(bindings::check_has_rows)?;
        Self::made(py, &self.device, || self.device.stack_sparse(&matrices))
    }

    fn to_column(&self) -> CallResult<Resident> {
        Ok(Resident::new(&self.device, bindings::sparse_to_table(&self.matrix)?))
    }

    #[staticmethod]
    fn from_column(py: Python<'_>, column: &Resident, width: Option<usize>) -> CallResult<Self> {
        let Resident { device, table } = column;
        Self::made(py, device, || bindings::sparse_from_table(device, table, width))
    }
}
