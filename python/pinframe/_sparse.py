"""CSR and CSC matrices on a device."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterable
from typing import Any, Literal

from . import _native
from ._arguments import check_count, require
from ._column import Column
from ._columnar import import_indices, offset_and_length
from ._device import Device
from ._errors import InputError, OutOfBoundsError, TensorError, WrongTypeError
from ._pandas import LabelledTable
from ._sources import check_device, import_sparse_parts


class SparseMatrix:
    """A CSR or CSC matrix on a device, from `upload` of SciPy's or CuPy's.

    `matrix[10:20]` copies some rows. That, `take`, `vstack` and `to_column` need CSR. A table takes
    a matrix as a column, and `from_column` makes one of that again.
    """

    __slots__ = ("_handle", "_kind")
    _handle: _native.Sparse
    # SciPy has sparse arrays and matrices, and `*` is the matrix product only for the latter.
    _kind: Literal["array", "matrix"]

    def __init__(self) -> None:
        raise TypeError("a SparseMatrix comes from upload or SparseMatrix.from_column")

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
        offset, lists = operator.index(offset), len(self.indptr) - 1
        length = lists - offset if length is None else operator.index(length)
        if not 0 <= offset <= offset + length <= lists:
            raise OutOfBoundsError("the slice does not lie within the matrix")
        return self._wrap(self._handle.slice(offset, length), self._kind)

    def __getitem__(self, rows: builtins.slice) -> SparseMatrix:
        if not isinstance(rows, slice):
            raise WrongTypeError(f"a matrix takes a slice of rows, and not {rows!r}; use `take`")
        self._handle.check_has_rows()
        return self.slice(*offset_and_length(rows, self.shape[0]))

    def take(self, indices: Any) -> SparseMatrix:
        """Copy the rows at these positions, which may be anything that `upload` makes a column of.

        No position may be null or negative. It blocks until the rows are measured.
        """
        positions = import_indices(self._handle.device, indices)
        return self._wrap(self._handle.take(positions), self._kind)

    @classmethod
    def vstack(cls, matrices: Iterable[SparseMatrix]) -> SparseMatrix:
        """Copy matrices of one width and one type of values below each other. It blocks."""
        listed = list(matrices) if isinstance(matrices, Iterable) else [None]
        checked = [matrix for matrix in listed if isinstance(matrix, SparseMatrix)]
        if len(checked) < len(listed):
            raise WrongTypeError("vstack takes a list of matrices that come from `upload`")
        if not checked:
            raise InputError("there is no matrix to stack")
        first, *rest = checked
        for matrix in rest:
            check_device(first._handle.device, matrix)
        return cls._wrap(first._handle.above([matrix._handle for matrix in rest]), first._kind)

    def to_column(self) -> Column:
        """Return its rows as lists of `index` and `value`, with its width. It copies nothing."""
        return Column._wrap(LabelledTable.plain(self._handle.to_column()))

    @classmethod
    def from_column(cls, column: Column, *, width: int | None = None) -> SparseMatrix:
        """Make a CSR matrix of lists of `index` and `value`. It blocks until they are checked.

        It shares the column's memory, unless that is a slice or has several chunks. A null raises
        `InputError`, as an index outside the width does. `fill_null([])` empties the null rows.

        Args:
            width: The number of the matrix's columns. By default it is the one that `to_column`
                recorded in the column's metadata.
        """
        if not isinstance(column, Column):
            raise WrongTypeError(f"expected a Column, and not a {type(column).__name__}")
        width = check_count("width", width)
        return cls._wrap(_native.Sparse.from_column(column._handle, width), "array")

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
    native = import_sparse_parts(device, matrix, ("csr", "csc"), copy=copy)
    # SciPy and CuPy each have a base class of this name.
    is_matrix = any(base.__name__ == "spmatrix" for base in type(matrix).__mro__)
    return SparseMatrix._wrap(native, "matrix" if is_matrix else "array")
