"""Viewing a frame's memory as Arrow arrays, with no copy and no pass over the rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

MASKED_ARRAYS = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
# A matrix is sent whole if the frame has at least one in this many of its columns. With fewer, the
# host gathers them sooner than the link carries the rest.
MATRIX_SHARE_DIVISOR = 4


class SentColumn(NamedTuple):
    """Where a column is among the arrays that are sent."""

    is_arrow: bool
    position: int
    # The column's place in each row, if that array is a matrix.
    item: int | None = None
    mask: int | None = None


class _Matrix(NamedTuple):
    """Whole rows of a row-major array."""

    address: int
    row_bytes: int
    dtype: Any


class _Values(NamedTuple):
    """A column that NumPy holds."""

    numbers: Any
    mask: Any = None
    # Whether a kernel must look at it, even where it is contiguous.
    needs_kernel: bool = True


class SentArrays:
    """The arrays to send for those of a frame's columns that can go as they lie."""

    def __init__(self, series: list[Any]) -> None:
        self.arrays: list[Any] = []
        # The columns that the arrays hold, by their positions in the frame.
        self.columns: dict[int, SentColumn] = {}
        self.kernel_columns = 0
        # This leaves out the columns that are Arrow already.
        self.device_bytes_per_row = 0

        matrices: dict[_Matrix, dict[int, _Values]] = {}
        for position, column in enumerate(series):
            values = _values_of(column)
            if values is None:
                if isinstance(column.array, pd.arrays.ArrowExtensionArray):
                    self.columns[position] = SentColumn(True, self._add(pa.array(column)))
            elif values.numbers.flags.c_contiguous:
                self._add_column(position, values, self._add(pa.array(values.numbers)))
            elif matrix := _matrix_around(values.numbers):
                matrices.setdefault(matrix, {})[position] = values
        for matrix, columns in matrices.items():
            if MATRIX_SHARE_DIVISOR * len(columns) * matrix.dtype.itemsize >= matrix.row_bytes:
                self._add_matrix(matrix, columns)

    def _add(self, array: Any) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _add_matrix(self, matrix: _Matrix, columns: dict[int, _Values]) -> None:
        rows = self._add(_rows_of(matrix, next(iter(columns.values())).numbers))
        self.device_bytes_per_row += matrix.row_bytes
        for position, values in columns.items():
            item = (_address(values.numbers) - matrix.address) // matrix.dtype.itemsize
            self._add_column(position, values, rows, item)

    def _add_column(
        self, position: int, values: _Values, array: int, item: int | None = None
    ) -> None:
        mask = None if values.mask is None else self._add(pa.array(values.mask.view("u1")))
        needs_kernel = values.needs_kernel or item is not None
        self.columns[position] = SentColumn(not needs_kernel, array, item, mask)
        self.kernel_columns += needs_kernel
        # One byte more is room for its bitmaps.
        self.device_bytes_per_row += values.numbers.itemsize + (mask is not None) + needs_kernel


def _values_of(series: Any) -> _Values | None:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return _numbers(series.to_numpy())
    if isinstance(dtype, pd.DatetimeTZDtype):
        return _Values(series.array.view("i8"))
    array = series.array
    if type(array) is pd.Categorical:
        return _Values(array.codes)
    # pandas has no public way to these two arrays that does not copy them.
    if type(array) in MASKED_ARRAYS and array._mask.flags.c_contiguous:
        return (values := _numbers(array._data)) and _Values(values.numbers, array._mask)
    return None


def _numbers(array: Any) -> _Values | None:
    """View an array as plain numbers, in which pyarrow looks for no nulls."""
    dtype = array.dtype
    if not (dtype.isnative and array.flags.aligned):
        return None
    if dtype.kind in "iu":
        return _Values(array, needs_kernel=False)
    if dtype.kind == "f" and dtype.itemsize in (4, 8):
        return _Values(array)
    return _Values(array.view(f"i{dtype.itemsize}")) if dtype.kind in "bmM" else None


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _matrix_around(column: Any) -> _Matrix | None:
    """Return the rows that a strided column runs through, if its owner has all their bytes."""
    owner, (row_bytes,) = column, column.strides
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if row_bytes <= 0 or row_bytes % column.itemsize or not owner.flags.forc:
        return None
    first = _address(column) - _address(owner)
    start = first - first % row_bytes
    if first % column.itemsize or start + len(column) * row_bytes > owner.nbytes:
        return None
    return _Matrix(_address(owner) + start, row_bytes, column.dtype)


def _rows_of(matrix: _Matrix, column: Any) -> Any:
    """View a matrix as fixed-size lists. One of its columns keeps it alive."""
    row_len = matrix.row_bytes // column.itemsize
    memory = pa.foreign_buffer(matrix.address, len(column) * matrix.row_bytes, column)
    item_type = pa.from_numpy_dtype(matrix.dtype)
    items = pa.Array.from_buffers(item_type, len(column) * row_len, [None, memory])
    return pa.FixedSizeListArray.from_arrays(items, row_len)
