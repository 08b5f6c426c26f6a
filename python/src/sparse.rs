//! CSR and CSC matrices.

use pinframe::{DeviceSparseMatrix, SparseFormat};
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
        let matrix = wait(py, || {
            let [pointers, indices, values] = parts.each_ref().map(|part| part.get().column());
            device.sparse_from_parts(format, shape, &pointers?, &indices?, &values?)
        })?;
        Ok(Self { matrix, device: device.clone() })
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
        let matrix = wait(py, || self.device.slice_sparse(&self.matrix, offset, len))?;
        Ok(Self { matrix, device: self.device.clone() })
    }
}
