"""One column on a device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from . import _downloads, _native, _pandas
from ._arguments import NumberType, number_type
from ._columnar import Columnar
from ._errors import TensorError, WrongTypeError
from ._expr import Expr, Reduction
from ._operators import Operators
from ._scalars import is_single_value, literal
from ._sources import aligned_column
from ._tensor import Tensor
from ._tensor_spec import Coefficients, TensorSpec
from ._values import FillValue, fill_value_for

_interface_lock = threading.RLock()
_AS_IT_IS = TensorSpec.column("")


class _NoArrayError(TensorError, WrongTypeError):
    """`__array__` must raise a `TypeError`. `__dlpack__` must not, since its caller would retry."""


class Column(Operators[Any], Columnar):  # type: ignore[misc]
    """One column of any Arrow type on a device.

    A column of numbers, of Booleans or of equally long lists of them is also a tensor.
    `torch.from_dlpack` and similar calls get a copy of their own unless you say `copy=False`.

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

    def tensor(
        self,
        dtype: NumberType | None = None,
        *,
        fill: FillValue = None,
        lossy: bool = False,
        scale: Coefficients = None,
        shift: Coefficients = None,
        copy: bool = True,
    ) -> Tensor:
        """Copy its numbers into a tensor, with a dimension more for each level of lists.

        Those must be equally long. It blocks only to measure them, or to check values or nulls.

        Args:
            dtype: The tensor's type, which may be bfloat16. Dates, times and durations need one to
                give their integers, and decimals to give floats.
            fill: The value that replaces a null, or each item of a null list. For floats the
                default is NaN, as in pandas. Other types with nulls need one.
            lossy: As for `cast`.
            scale: A factor, or an array of them that is broadcast against one row. The tensor has
                `value * scale + shift`, rounded to a float type.
            shift: A term to add, or an array of them.
            copy: `False` shares the column's memory, which you must then not write. That raises
                `TensorError` for nulls, Booleans, several chunks, lists whose type has no fixed
                size, or a `dtype`, `scale` or `shift`.
        """
        spec = TensorSpec.column("", dtype=dtype, fill=fill, lossy=lossy, scale=scale, shift=shift)
        may_share = dtype is None and scale is None and shift is None
        tensor = spec._handle.of_column(self._handle, may_share, copy)
        return Tensor._wrap(tensor.copied() if copy and not tensor.is_own else tensor)

    def _tensor(self, *, may_copy: bool) -> Tensor:
        """Return a tensor that shares the column's memory where it can."""
        return Tensor._wrap(_AS_IT_IS._handle.of_column(self._handle, True, may_copy))

    def _tensor_by(self, spec: TensorSpec) -> Tensor:
        return Tensor._wrap(spec._handle.evaluate(self._handle))

    def pad(
        self,
        length: int | None = None,
        *,
        value: FillValue = 0,
        dtype: NumberType | None = None,
        fill: FillValue = None,
        lossy: bool = False,
        scale: Coefficients = None,
        shift: Coefficients = None,
    ) -> Tensor:
        """Copy its lists into a tensor, each cut or padded with `value` at its end.

        With no length, they are as long as the longest. A null list counts as an empty one. The
        other options are those of `tensor`, and it blocks as that does.
        """
        options = {"dtype": dtype, "fill": fill, "lossy": lossy, "scale": scale, "shift": shift}
        return self._tensor_by(TensorSpec.pad(self.name, length, value=value, **options))

    def lengths(self, *, dtype: NumberType | None = None) -> Tensor:
        """Return a new tensor of its lists' lengths, by default int64. A null list's is 0."""
        return self._tensor_by(TensorSpec.lengths(self.name, dtype=dtype))

    def items(
        self,
        *,
        dtype: NumberType | None = None,
        fill: FillValue = None,
        lossy: bool = False,
        scale: Coefficients = None,
        shift: Coefficients = None,
    ) -> Tensor:
        """Copy the items of all its lists into one tensor, with `tensor`'s options. It blocks."""
        options = {"dtype": dtype, "fill": fill, "lossy": lossy, "scale": scale, "shift": shift}
        return self._tensor_by(TensorSpec.items(self.name, **options))

    def offsets(self, *, include_end: bool = False, dtype: NumberType | None = None) -> Tensor:
        """Return a new tensor of where each list starts in `items()`, by default int64.

        It starts at 0, and has one offset for each row, as PyTorch's `EmbeddingBag` takes them.
        `include_end` adds the number of all items, for a bag with `include_last_offset`.
        """
        return self._tensor_by(TensorSpec.offsets(self.name, include_end=include_end, dtype=dtype))

    def codes(
        self,
        categories: Iterable[str] | Iterable[bytes] | Iterable[int] | None = None,
        *,
        unknown: int | None = None,
        dtype: NumberType | None = None,
        fill: FillValue = None,
    ) -> Tensor:
        """Return a new tensor of each row's position among categories. It blocks to check them.

        Args:
            categories: Distinct texts or integers, in which the rows are looked up. Without them,
                the column must be a dictionary or an Enum, and its own categories count.
            unknown: The code for a value that is not in `categories`, which is otherwise an error.
            dtype: The tensor's type, by default int64.
            fill: The code for a null.
        """
        spec = TensorSpec.codes(self.name, categories, unknown=unknown, dtype=dtype, fill=fill)
        return self._tensor_by(spec)

    def to_arrow(self, *, pinned: bool = True) -> Any:
        """Download it as a `pyarrow.ChunkedArray`. See `Table.to_arrow`."""
        return _downloads.arrow_column(self._download(pinned=pinned))

    def to_polars(self, *, pinned: bool = True) -> Any:
        """Download it as a `polars.Series`. See `Table.to_polars`."""
        return _downloads.polars_series(self._labelled.handle_without_periods(), pinned=pinned)

    def to_pandas(self, *, pinned: bool = True) -> Any:
        """Download it as a `pandas.Series`, with its rows' labels. See `Table.to_pandas`."""
        return _pandas.to_pandas(self._labelled, as_column=True, pinned=pinned)

    def to_numpy(
        self,
        dtype: NumberType | None = None,
        *,
        fill: FillValue = None,
        lossy: bool = False,
        pinned: bool = True,
    ) -> Any:
        """Download what `tensor` gives. The array is the download's own memory."""
        spec = TensorSpec.column("", dtype=dtype, fill=fill, lossy=lossy)
        tensor = spec._handle.of_column(self._handle, dtype is None, True)
        return Tensor._wrap(tensor).to_numpy(pinned=pinned)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        try:
            tensor = self._tensor(may_copy=True)
        except TensorError as error:
            raise _NoArrayError(f"{error}; `to_pandas` takes any column") from None
        return tensor.__array__(dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._handle.device.dlpack_device()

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
        tensor = self._tensor(may_copy=copies)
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
