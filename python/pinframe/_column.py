"""One column on a device."""

from __future__ import annotations

import json
import threading
from dataclasses import replace
from typing import Any

from . import _downloads, _frames
from ._arguments import TENSOR, NumberType, number_type, size_in_words
from ._errors import TensorError, WrongTypeError
from ._labelled import Labelled
from ._resident import Resident
from ._tensor import Tensor, place_of
from ._values import FillValue, fill_value, fill_value_for

_interfacing = threading.RLock()


class _NoArrayError(TensorError, WrongTypeError):
    """NumPy and pandas expect a `TypeError` of what is no array. DLPack would retry at one."""


class Column(Resident):
    """One column of any Arrow type on a device.

    One of numbers or Booleans is also a tensor: pass it to `torch.from_dlpack` and its kind, which
    get a copy of their own unless you say `copy=False`.
    """

    __slots__ = ("_interfaced",)
    _interfaced: Tensor
    _IS_COLUMN = True

    @property
    def name(self) -> str:
        """Empty, unless it comes from a table or a named series."""
        return self._handle.names()[0]

    @property
    def dtype(self) -> str:
        """NumPy's name for a number or a Boolean. Other types are described in words.

        Those words may change between releases, so compare `pyarrow.field(column).type` instead.
        """
        return self._handle.types()[0]

    @property
    def null_count(self) -> int:
        """How many rows are null. It blocks where they must first be counted."""
        return self._handle.null_counts()[0]

    def __getitem__(self, rows: slice) -> Column:
        if not isinstance(rows, slice):
            raise WrongTypeError("a column takes a slice; for its values, download it")
        return self._sliced(rows)

    def is_valid(self) -> Column:
        """New Booleans that are false at each null, for `filter`. It keeps the chunks."""
        return self._of(replace(Labelled.plain(self._handle.is_valid()), labels=self._rows.labels))

    def cast(self, dtype: NumberType, *, lossy: bool = False) -> Column:
        """Copy integers or floats into another such type. It blocks to check that no value changes.

        With `lossy`, integers wrap, floats round, and a float becomes an integer by truncating and
        saturating, with NaN as zero. A column that has the type already is shared.
        """
        return self._of(self._rows.replaced([([0], self._handle.cast(number_type(dtype), lossy))]))

    def fill_null(self, value: FillValue) -> Column:
        """A copy with a value in place of nulls, or the same memory if it has none. It blocks."""
        filled = self._rows.without_periods().fill_null(fill_value_for(self, value))
        return self._of(self._rows.replaced([([0], filled)]))

    def tensor(self, *, fill: FillValue = None, copy: bool = True) -> Tensor:
        """Copy its numbers into a tensor, with a dimension more for each level of fixed-size lists.

        It blocks only to count or replace nulls.

        Args:
            fill: What stands for a null. For floats the default is NaN, which is what pandas had
                there. Other types with nulls need one.
            copy: `False` shares the column's memory, which you must then not write. That raises
                `TensorError` for nulls, Booleans or several chunks.
        """
        tensor = self._tensor(fill, may_copy=copy)
        return Tensor._of(tensor._handle.copied()) if copy and not tensor._handle.is_own else tensor

    def _tensor(self, fill: FillValue, *, may_copy: bool) -> Tensor:
        """It shares the column's memory where it can."""
        tensor = self._handle.tensor(fill_value(fill), may_copy)
        extension, parameters = self._handle.extensions()[0]
        if extension == TENSOR:
            described = json.loads(parameters or "{}")
            permutation = described.get("permutation") or []
            if permutation != sorted(permutation):
                raise TensorError("a tensor whose dimensions are permuted has no dense form")
            tensor = tensor.reshape([len(self), *described.get("shape", tensor.shape()[1:])])
        return Tensor._of(tensor)

    def to_arrow(self, *, pinned: bool = True) -> Any:
        """Download it as a `pyarrow.ChunkedArray`. See `Table.to_arrow`."""
        return _downloads.arrow_column(self._download(pinned=pinned))

    def to_polars(self, *, pinned: bool = True) -> Any:
        """Download it as a `polars.Series`. See `Table.to_polars`."""
        return _downloads.polars_series(self._rows.without_periods().download(True, False, pinned))

    def to_pandas(self, *, pinned: bool = True) -> Any:
        """Download it as a `pandas.Series`, with its rows' labels. See `Table.to_pandas`."""
        return _frames.to_series(self._rows, pinned=pinned)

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
        return place_of(self._handle.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A copy on the device, unless `copy` is False. It blocks as `tensor` does."""
        tensor = self._tensor(None, may_copy=(copies := copy is not False))
        return tensor._dlpack(stream, max_version, dl_device, copies, is_new=tensor._handle.is_own)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """That of `tensor()`. This object keeps the copy, and gives the same one to each reader."""
        if not self.device.is_gpu:
            raise AttributeError("the host device has no __cuda_array_interface__")
        # The interface names no owner, so a consumer keeps only this object alive.
        if not hasattr(self, "_interfaced"):
            try:
                tensor = self.tensor()
            except TensorError as error:
                raise AttributeError(str(error)) from error
            # Another thread may have handed out the address of its own copy meanwhile.
            with _interfacing:
                self._interfaced = getattr(self, "_interfaced", tensor)
        return self._interfaced.__cuda_array_interface__

    def __repr__(self) -> str:
        return (
            f"<pinframe.Column {self.name!r}: {self.dtype}, {len(self):,} rows, "
            f"{size_in_words(self.nbytes)} on {self.device.info.selector}>"
        )
