"""What tables and columns have in common."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from . import _native
from ._arguments import about
from ._device import Device, resolve
from ._errors import OutOfBoundsError, WrongTypeError
from ._labelled import Labelled
from ._sources import aligned_column, column_on
from ._tensor import OnDevice

if TYPE_CHECKING:
    from typing_extensions import Self


def refuse_keywords(keywords: dict[str, object]) -> None:
    """Arrow's interface lets a later version add keywords, which `None` leaves unused."""
    if used := [name for name, value in keywords.items() if value is not None]:
        raise NotImplementedError(f"unsupported keywords: {', '.join(used)}")


def _plain(column: Labelled) -> _native.Resident:
    """The device would take an extension type for what it is stored as."""
    if name := column.handle.extensions()[0][0]:
        raise WrongTypeError(f"expected plain values, and not the extension type {name}")
    return column.handle


class Resident(OnDevice):
    """Rows on a device. They never change: each call gives new ones, and shares what it can."""

    __slots__ = ("__weakref__", "_rows")
    _rows: Labelled
    _IS_COLUMN: ClassVar[bool]

    def __init__(self) -> None:
        raise TypeError(f"a {type(self).__name__} comes from upload, from_columns or load")

    @classmethod
    def _of(cls, rows: Labelled) -> Self:
        resident = cls.__new__(cls)
        resident._rows = rows
        return resident

    @property
    def _handle(self) -> _native.Resident:
        return self._rows.handle

    @property
    def device(self) -> Device:
        """Where it is."""
        return Device._of(self._handle.device)

    @property
    def nbytes(self) -> int:
        """The size of its rows' buffers. One that several columns or chunks share counts once."""
        return self._handle.nbytes()

    @property
    def retained_bytes(self) -> int:
        """The device memory that it keeps alive, with that of its labels.

        A slice keeps all that it was cut from, and small columns share allocations with their
        neighbours. `contiguous` gives a copy that keeps only about its own size.
        """
        return self._rows.with_labels().retained_bytes()

    @property
    def num_chunks(self) -> int:
        """How many pieces a column has: one, unless they were not merged."""
        return self._handle.num_chunks()

    def __len__(self) -> int:
        return self._handle.num_rows()

    def slice(self, offset: int, length: int | None = None) -> Self:
        """Some rows, by default up to the end. It copies nothing, and keeps all memory alive.

        Rows past the end are an error, whereas `[start:stop]` leaves them out.
        """
        offset, rows = operator.index(offset), len(self)
        length = rows - offset if length is None else operator.index(length)
        if not 0 <= offset <= offset + length <= rows:
            raise OutOfBoundsError(f"the slice at row {offset} does not lie within {rows} rows")
        return self._of(self._rows.slice(offset, length))

    def _sliced(self, rows: Any) -> Self:
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise WrongTypeError("a slice takes no step; use `take`")
        return self.slice(start, max(stop - start, 0))

    def take(self, indices: Any) -> Self:
        """Copy the rows that integers name, from any source of a column. A null gives a null row.

        They are positions, and none may be negative. It blocks until they are checked.
        """
        with about("the indices"):
            positions = _plain(column_on(self._handle.device, indices))
        return self._of(self._rows.chosen(lambda rows: rows.take(positions), lambda: positions))

    def filter(self, mask: Any) -> Self:
        """Copy the rows where Booleans are true, from any source of a column.

        A pandas Series is aligned with the rows' labels. It blocks until the rows are counted. A
        chunk that keeps every row is shared.
        """
        with about("the mask"):
            kept = _plain(aligned_column(self._rows, mask, if_empty="bool"))
        return self._of(self._rows.chosen(lambda rows: rows.filter(kept), kept.positions_of_true))

    def contiguous(self) -> Self:
        """Copy chunks into one, and rows into memory of their own. It may block.

        What is in one piece and keeps little else alive is shared; `copy_to` always copies.
        """
        return self._of(self._rows.moved(_native.Resident.contiguous))

    def for_cudf(self) -> Self:
        """The same values in the types that cuDF imports. It copies what differs, and blocks."""
        return self._of(replace(self._rows, handle=self._rows.without_periods().for_cudf()))

    def copy_to(self, device: Device) -> Self:
        """Copy it to a device, which may be its own. It blocks."""
        target = resolve(device)
        return self._of(self._rows.moved(lambda rows: rows.copy_to(target)))

    def _exported(self, requested_schema: object = None) -> _native.Resident:
        """What Arrow's interfaces pass. A lone column has no place for pandas' metadata."""
        self._handle.check_request(requested_schema, self._IS_COLUMN)
        return self._handle if self._IS_COLUMN else self._rows.described()

    def _download(self, *, pinned: bool) -> _native.Host:
        return self._exported().download(self._IS_COLUMN, False, pinned)

    def __arrow_c_schema__(self) -> object:
        return self._exported().schema(self._IS_COLUMN)

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        """A download, in one piece."""
        host = self._exported(requested_schema).download(self._IS_COLUMN, True, True)
        return host.arrays(is_for_polars=False)[0]

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Downloads in pieces, each as it is asked for."""
        return self._exported(requested_schema).host_stream(self._IS_COLUMN, None)

    def __arrow_c_device_array__(
        self, requested_schema: object = None, **keywords: object
    ) -> tuple[object, object]:
        """The device's own memory. Only chunks are copied, into one."""
        refuse_keywords(keywords)
        return self._exported(requested_schema).device_array(self._IS_COLUMN)
