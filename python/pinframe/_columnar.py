"""What tables and columns have in common."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from . import _native, _pickling
from ._arguments import error_context
from ._device import Device, native_device
from ._errors import InputError, OutOfBoundsError, WrongTypeError
from ._expr import Expr, Reduction
from ._pandas import LabelledTable
from ._scalars import plain_value
from ._sources import aligned_column, import_column
from ._tensor import OnDevice

if TYPE_CHECKING:
    from typing_extensions import Self

# The most rows and columns that are shown. A notebook scrolls sideways, and a terminal does not.
TEXT_LIMITS = (10, 8)
HTML_LIMITS = (10, 40)


def refuse_keywords(keywords: dict[str, object]) -> None:
    """Refuse the keywords that a later version of Arrow's interface adds, unless they are None."""
    if used := [name for name, value in keywords.items() if value is not None]:
        raise NotImplementedError(f"unsupported keywords: {', '.join(used)}")


def _without_extension(column: LabelledTable) -> _native.Resident:
    """Refuse an extension type, which the device would mistake for its storage type."""
    if name := column.handle.extensions()[0][0]:
        raise WrongTypeError(f"expected plain values, and not the extension type {name}")
    return column.handle


def import_indices(device: _native.Device, indices: Any) -> _native.Resident:
    """Import the positions of the rows that a `take` copies."""
    with error_context("the indices"):
        return _without_extension(import_column(device, indices))


def offset_and_length(rows: slice, count: int) -> tuple[int, int]:
    """Return the part of this many rows that `[start:stop]` means."""
    start, stop, step = rows.indices(count)
    if step != 1:
        raise WrongTypeError("a slice takes no step; use `take`")
    return start, max(stop - start, 0)


class Columnar(OnDevice):
    """The base of `Table` and `Column`. Neither ever changes, so results share what they can."""

    __slots__ = ("__weakref__", "_labelled")
    _labelled: LabelledTable
    _IS_COLUMN: ClassVar[bool]

    def __init__(self) -> None:
        raise TypeError(f"a {type(self).__name__} comes from upload, from_columns or load")

    @classmethod
    def _wrap(cls, labelled: LabelledTable) -> Self:
        wrapper = cls.__new__(cls)
        wrapper._labelled = labelled
        return wrapper

    @property
    def _handle(self) -> _native.Resident:
        return self._labelled.handle

    @property
    def device(self) -> Device:
        """The device that holds it."""
        return Device._wrap(self._handle.device)

    @property
    def nbytes(self) -> int:
        """The size of its rows' buffers. A buffer that columns or chunks share counts once."""
        return self._handle.nbytes()

    @property
    def retained_bytes(self) -> int:
        """The bytes of device memory that it keeps alive, including those of its labels.

        A slice keeps all that it was cut from, and small columns share allocations with their
        neighbours. `contiguous` gives a copy that keeps only about its own size.
        """
        return self._labelled.handle_with_labels().retained_bytes()

    @property
    def num_chunks(self) -> int:
        """The number of chunks in each column, which is one unless they were not merged."""
        return self._handle.num_chunks()

    def __len__(self) -> int:
        return self._handle.num_rows()

    def slice(self, offset: int, length: int | None = None) -> Self:
        """Return some rows, by default up to the end. It copies nothing and keeps all memory alive.

        Rows past the end are an error, whereas `[start:stop]` leaves them out.
        """
        offset, rows = operator.index(offset), len(self)
        length = rows - offset if length is None else operator.index(length)
        if not 0 <= offset <= offset + length <= rows:
            raise OutOfBoundsError(f"the slice at row {offset} does not lie within {rows} rows")
        return self._wrap(self._labelled.slice(offset, length))

    def head(self, n: int = 5) -> Self:
        """Return the first `n` rows, or all but the last `-n`. Like `slice`, it copies nothing."""
        return self._sliced(slice(operator.index(n)))

    def tail(self, n: int = 5) -> Self:
        """Return the last `n` rows, or all but the first `-n`. Like `slice`, it copies nothing."""
        return self._sliced(slice(-operator.index(n) if n else len(self), None))

    def _sliced(self, rows: Any) -> Self:
        return self.slice(*offset_and_length(rows, len(self)))

    def take(self, indices: Any) -> Self:
        """Copy the rows at these positions, which may be anything that `upload` makes a column of.

        A null gives a null row, and no position may be negative. It blocks until they are checked.
        """
        positions = import_indices(self._handle.device, indices)
        return self._wrap(
            self._labelled.gather(lambda rows: rows.take(positions), lambda: positions)
        )

    def filter(self, mask: Any) -> Self:
        """Copy the rows where the mask is true. It may be anything that `upload` makes a column of.

        It may also be an expression. A pandas Series is aligned with the rows' labels. It blocks
        until the rows are counted. A chunk that keeps every row is shared.
        """
        if isinstance(mask, Expr):
            kept = mask._native.mask(self._rows_for(mask._native))
        else:
            with error_context("the mask"):
                kept = _without_extension(aligned_column(self._labelled, mask, if_empty="bool"))
        return self._wrap(
            self._labelled.gather(lambda rows: rows.filter(kept), kept.positions_of_true)
        )

    def _rows_for(self, *expressions: _native.Expr) -> _native.Resident:
        """Return the columns for some expressions, which would mistake periods for integers."""
        if self._labelled.info:
            read = {name for expression in expressions for name in expression.names()}
            positions = [at for at, name in enumerate(self._handle.names()) if name in read]
            self._labelled.project(positions).handle_without_periods()
        return self._handle

    def _top(self, k: int, by: _native.Expr, *, are_greatest: bool) -> Self:
        if operator.index(k) < 0:
            raise InputError(f"k is a number of rows, and not {k}")
        positions = by.top_rows(self._rows_for(by), min(k, len(self)), are_greatest)
        return self._wrap(
            self._labelled.gather(lambda rows: rows.take(positions), lambda: positions)
        )

    def _reduce(self, reductions: Sequence[Reduction], where: Expr | None) -> list[Any]:
        if not isinstance(where, Expr | None):
            raise WrongTypeError(f"where is an expression, and not a {type(where).__name__}")
        condition = None if where is None else where._native
        natives = [it._native for it in reductions]
        rows = self._rows_for(*(it[1] for it in natives), *([condition] if condition else []))
        return [plain_value(it) for it in _native.Expr.reduce(rows, natives, condition)]

    def contiguous(self) -> Self:
        """Copy chunks into one, and rows into memory of their own. It may block.

        Data that is in one piece and keeps little else alive is shared; `copy_to` always copies.
        """
        return self._wrap(self._labelled.apply(_native.Resident.contiguous))

    def for_cudf(self) -> Self:
        """Convert it to the types that cuDF imports. It copies what changes, and blocks."""
        converted = self._labelled.handle_without_periods().for_cudf()
        return self._wrap(self._labelled.with_handle(converted))

    def copy_to(self, device: Device) -> Self:
        """Copy it to a device, which may be its own. It blocks."""
        target = native_device(device)
        return self._wrap(self._labelled.apply(lambda rows: rows.copy_to(target)))

    def __copy__(self) -> Self:
        """Return another handle to the same memory."""
        return self._wrap(self._labelled)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copy it to new memory on its device. It blocks."""
        return self.copy_to(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        """Download it as Arrow IPC. Unpickling uploads that to `default_device()`. Both block."""
        return _pickling.reduce(self)

    def __repr__(self) -> str:
        """Show the first and last rows, for which it downloads only those."""
        return self._handle.preview(f"pinframe.{type(self).__name__}", TEXT_LIMITS, False)

    def _repr_html_(self) -> str:
        return self._handle.preview(f"pinframe.{type(self).__name__}", HTML_LIMITS, True)

    def _exported(self, requested_schema: object = None) -> _native.Resident:
        """Return what Arrow's interfaces pass. A lone column has no place for pandas' metadata."""
        self._handle.check_request(requested_schema, self._IS_COLUMN)
        return self._handle if self._IS_COLUMN else self._labelled.exported()

    def _download(self, *, pinned: bool) -> _native.Host:
        return self._exported().download(self._IS_COLUMN, False, pinned)

    def __arrow_c_schema__(self) -> object:
        return self._exported().schema(self._IS_COLUMN)

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        """Download it in one piece."""
        host = self._exported(requested_schema).download(self._IS_COLUMN, True, True)
        return host.arrays(is_for_polars=False)[0]

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Download it in pieces, each as it is asked for."""
        return self._exported(requested_schema).host_stream(self._IS_COLUMN, None)

    def __arrow_c_device_array__(
        self, requested_schema: object = None, **keywords: object
    ) -> tuple[object, object]:
        """Export the device's own memory. It copies only to merge several chunks."""
        refuse_keywords(keywords)
        return self._exported(requested_schema).device_array(self._IS_COLUMN)
