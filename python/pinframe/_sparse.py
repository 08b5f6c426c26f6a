"""CSR and CSC matrices on a device."""

from __future__ import annotations

from typing import Any, Literal

from . import _native
from ._arguments import require
from ._column import Column
from ._device import Device
from ._errors import InputError, OutOfBoundsError, TensorError
from ._pandas import LabelledTable
from ._sources import import_data


class SparseMatrix:
    """A CSR or CSC matrix on a device, from `upload` of SciPy's or CuPy's."""

    __slots__ = ("_handle", "_kind")
    _handle: _native.Sparse
    # SciPy has sparse arrays and matrices, and `*` is the matrix product only for the latter.
    _kind: Literal["array", "matrix"]

    def __init__(self) -> None:
        raise TypeError("a SparseMatrix comes from upload")

    @classmethod
    def _wrap(cls, native: _native.Sparse, kind: Literal["array", "matrix"]) -> SparseMatrix:
        matrix = cls.__new__(cls)
        matrix._handle, matrix._kind = native, kind
        return matrix

    @property
    def format(self) -> Literal["csr", "csc"]:
        """Whether rows or columns are compressed."""
        return "csr" if self._handle.is_csr() else "csc"

    @property
    def shape(self) -> tuple[int, int]:
        """Its numbers of rows and columns."""
        return self._handle.shape()

    @property
    def nnz(self) -> int:
        """The number of stored values."""
        return len(self.data)

    @property
    def device(self) -> Device:
        """The device that holds it."""
        return Device._wrap(self._handle.device)

    @property
    def indptr(self) -> Column:
        """The offset of each row's first value, or for CSC each column's."""
        return Column._wrap(LabelledTable.plain(self._handle.parts()[0]))

    @property
    def indices(self) -> Column:
        """The column of each value, or for CSC the row."""
        return Column._wrap(LabelledTable.plain(self._handle.parts()[1]))

    @property
    def data(self) -> Column:
        """The stored values."""
        return Column._wrap(LabelledTable.plain(self._handle.parts()[2]))

    def slice(self, offset: int, length: int | None = None) -> SparseMatrix:
        """Copy some rows, or for CSC some columns, by default up to the end. It blocks."""
        length = len(self.indptr) - 1 - offset if length is None else length
        if offset < 0 or length < 0:
            raise OutOfBoundsError("the slice does not lie within the matrix")
        return self._wrap(self._handle.slice(offset, length), self._kind)

    def to_scipy(self, *, pinned: bool = True) -> Any:
        """Download it as a sparse array, or as a sparse matrix if it came from one. It blocks."""
        kind = getattr(require("scipy.sparse"), f"{self.format}_{self._kind}")
        parts = [part.to_numpy(pinned=pinned) for part in (self.data, self.indices, self.indptr)]
        return kind(tuple(parts), shape=self.shape, copy=False)

    def to_cupy(self) -> Any:
        """Copy it on the device into a `csr_matrix` or `csc_matrix` of CuPy."""
        if not self.device.is_gpu:
            raise TensorError("CuPy cannot read the host device")
        cupy = require("cupy")
        kind = getattr(require("cupyx.scipy.sparse"), f"{self.format}_matrix")
        with cupy.cuda.Device(self.device.info.ordinal):
            parts = [cupy.from_dlpack(part) for part in (self.data, self.indices, self.indptr)]
            return kind(tuple(parts), shape=self.shape, copy=False)

    def __repr__(self) -> str:
        return (
            f"<pinframe.SparseMatrix {self.format} {self.shape}, {self.nnz:,} {self.data.dtype} "
            f"values on {self.device.info.selector}>"
        )


def import_sparse(device: _native.Device, matrix: Any, *, copy: bool) -> SparseMatrix:
    if len(matrix.shape) != 2:
        raise InputError(f"a sparse matrix has two dimensions, and not {len(matrix.shape)}")
    if matrix.format not in ("csr", "csc"):
        matrix = matrix.tocsr()
    arrays = (matrix.indptr, matrix.indices[: matrix.nnz], matrix.data[: matrix.nnz])
    parts = [import_data(device, array, merge=True, copy=copy)[0].handle for array in arrays]
    native = _native.Sparse(device, matrix.format == "csr", matrix.shape, parts)
    # SciPy and CuPy each have a base class of this name.
    is_matrix = any(base.__name__ == "spmatrix" for base in type(matrix).__mro__)
    return SparseMatrix._wrap(native, "matrix" if is_matrix else "array")
