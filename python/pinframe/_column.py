"""One column on a device."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable
from typing import Any

from . import _downloads, _native, _pandas
from ._arguments import TENSOR_EXTENSION, NumberType, format_size, number_type
from ._columnar import Columnar
from ._errors import TensorError, WrongTypeError
from ._expr import Expr, Reduction
from ._operators import Operators
from ._scalars import is_single_value, literal
from ._sources import aligned_column
from ._tensor import Tensor, dlpack_device
from ._values import FillValue, fill_value, fill_value_for

_interface_lock = threading.RLock()


class _NoArrayError(TensorError, WrongTypeError):
    """`__array__` must raise a `TypeError`. `__dlpack__` must not, since its caller would retry."""


class Column(Operators[Any], Columnar):  # type: ignore[misc]
    """One column of any Arrow type on a device.

    A column of numbers or Booleans is also a tensor. `torch.from_dlpack` and similar calls get a
    copy of their own unless you say `copy=False`.

    It has the operators and methods of an `Expr`, but each blocks and gives a new column or a plain
    value at once. The other operand is a value, or anything that `upload` makes a column of.
    """

    __slots__ = ("_interface_tensor",)
    _interface_tensor: Tensor
    _IS_COLUMN = True

    @property
    def name(self) -> str:
        """Its name, which is empty unless it comes from a table or a named series."""
        return self._handle.names()[0]

    @property
    def dtype(self) -> str:
        """NumPy's name for a number or a Boolean. Other types are described in words.

        Those words may change between releases, so compare `pyarrow.field(column).type` instead.
        """
        return self._handle.types()[0]

    @property
    def null_count(self) -> int:
        """The number of null rows. Reading it blocks if they must first be counted."""
        return self._handle.null_counts()[0]

    def __getitem__(self, rows: slice) -> Column:
        if not isinstance(rows, slice):
            raise WrongTypeError("a column takes a slice; for its values, download it")
        return self._sliced(rows)

    def _combined(self, build: Callable[..., _native.Expr], *others: Any) -> Column:
        columns, operands = {"self": self._labelled}, []
        for other in others:
            if isinstance(other, Expr):
                raise WrongTypeError("an expression names a table's columns; use `with_column`")
            if is_single_value(other):
                operands.append(literal(other))
            else:
                name = f"other{len(operands) or ''}"
                columns[name] = aligned_column(self._labelled, other)
                operands.append(_native.Expr.column(name))
        handles = [it.handle_without_periods().with_names([name]) for name, it in columns.items()]
        rows = _native.side_by_side(self._handle.device, handles)
        result = build(_native.Expr.column("self"), *operands).evaluate(rows)
        return self._wrap(self._labelled.with_same_labels(result.with_names([self.name])))

    def _reduced(self, name: str, ddof: int = 0) -> Any:
        return self._reduce([Reduction(name, _native.Expr.column(self.name), ddof)], None)[0]

    def top_k(self, k: int) -> Column:
        """Copy its `k` greatest values. See `Table.top_k`."""
        return self._top(k, _native.Expr.column(self.name), are_greatest=True)

    def bottom_k(self, k: int) -> Column:
        """Copy its `k` least values. See `Table.bottom_k`."""
        return self._top(k, _native.Expr.column(self.name), are_greatest=False)

    def is_valid(self) -> Column:
        """Return new Booleans that are false at each null, for `filter`. It keeps the chunks."""
        return self._wrap(self._labelled.with_same_labels(self._handle.is_valid()))

    def cast(self, dtype: NumberType, *, lossy: bool = False) -> Column:
        """Copy integers or floats into another such type. It blocks to check that no value changes.

        With `lossy`, integers wrap, floats round, and a float becomes an integer by truncating and
        saturating, with NaN as zero. A column that has the type already is shared.
        """
        cast = self._handle.cast(number_type(dtype), lossy)
        return self._wrap(self._labelled.with_values([([0], cast)]))

    def fill_null(self, value: FillValue) -> Column:
        """Copy it with a value in place of nulls. A column without nulls is shared. It blocks."""
        filled = self._labelled.handle_without_periods().fill_null(fill_value_for(self, value))
        return self._wrap(self._labelled.with_values([([0], filled)]))

    def tensor(self, *, fill: FillValue = None, copy: bool = True) -> Tensor:
        """Copy its numbers into a tensor, with a dimension more for each level of fixed-size lists.

        It blocks only to count or replace nulls.

        Args:
            fill: The value that replaces a null. For floats the default is NaN, as in
                pandas. Other types with nulls need one.
            copy: `False` shares the column's memory, which you must then not write. That raises
                `TensorError` for nulls, Booleans or several chunks.
        """
        tensor = self._tensor(fill, may_copy=copy)
        return (
            Tensor._wrap(tensor._handle.copied()) if copy and not tensor._handle.is_own else tensor
        )

    def _tensor(self, fill: FillValue, *, may_copy: bool) -> Tensor:
        """Return a tensor that shares the column's memory where it can."""
        tensor = self._handle.tensor(fill_value(fill), may_copy)
        extension, parameters = self._handle.extensions()[0]
        if extension == TENSOR_EXTENSION:
            described = json.loads(parameters or "{}")
            permutation = described.get("permutation") or []
            if permutation != sorted(permutation):
                raise TensorError("a tensor whose dimensions are permuted has no dense form")
            tensor = tensor.reshape([len(self), *described.get("shape", tensor.shape()[1:])])
        return Tensor._wrap(tensor)

    def to_arrow(self, *, pinned: bool = True) -> Any:
        """Download it as a `pyarrow.ChunkedArray`. See `Table.to_arrow`."""
        return _downloads.arrow_column(self._download(pinned=pinned))

    def to_polars(self, *, pinned: bool = True) -> Any:
        """Download it as a `polars.Series`. See `Table.to_polars`."""
        return _downloads.polars_series(self._labelled.handle_without_periods(), pinned=pinned)

    def to_pandas(self, *, pinned: bool = True) -> Any:
        """Download it as a `pandas.Series`, with its rows' labels. See `Table.to_pandas`."""
        return _pandas.to_pandas(self._labelled, as_column=True, pinned=pinned)

    def to_numpy(self, *, fill: FillValue = None, pinned: bool = True) -> Any:
        """Download `tensor(fill=fill)`. The array is the download's own memory."""
        return self._tensor(fill, may_copy=True).to_numpy(pinned=pinned)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        try:
            tensor = self._tensor(None, may_copy=True)
        except TensorError as error:
            raise _NoArrayError(f"{error}; `to_pandas` takes any column") from None
        return tensor.__array__(dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self._handle.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Export a copy on the device, unless `copy` is False. It blocks as `tensor` does."""
        copies = copy is not False
        tensor = self._tensor(None, may_copy=copies)
        return tensor._dlpack(stream, max_version, dl_device, copies, is_new=tensor._handle.is_own)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The interface of `tensor()`. This object keeps that copy, and all readers share it."""
        if not self.device.is_gpu:
            raise AttributeError("the host device has no __cuda_array_interface__")
        # The interface names no owner, so a consumer keeps only this object alive.
        if not hasattr(self, "_interface_tensor"):
            try:
                tensor = self.tensor()
            except TensorError as error:
                raise AttributeError(str(error)) from error
            # Another thread may have handed out the address of its own copy meanwhile.
            with _interface_lock:
                self._interface_tensor = getattr(self, "_interface_tensor", tensor)
        return self._interface_tensor.__cuda_array_interface__

    def __repr__(self) -> str:
        return (
            f"<pinframe.Column {self.name!r}: {self.dtype}, {len(self):,} rows, "
            f"{format_size(self.nbytes)} on {self.device.info.selector}>"
        )
