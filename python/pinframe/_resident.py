"""What tables and columns have in common."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, ClassVar

from . import _frames, _native, _pandas
from ._arguments import needed
from ._device import Device, resolve
from ._errors import InputError, OutOfBoundsError, OutOfMemoryError, WrongTypeError
from ._sources import column_on

if TYPE_CHECKING:
    from typing_extensions import Self


class _HostStream:
    def __init__(self, host: _native.Host) -> None:
        self._host = host

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._host.stream()


class _HostArray:
    def __init__(self, capsules: tuple[object, object]) -> None:
        self._capsules = capsules

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        return self._capsules


def refuse_keywords(keywords: dict[str, object]) -> None:
    """Arrow's interface lets a later version add keywords, which `None` leaves unused."""
    if used := [name for name, value in keywords.items() if value is not None]:
        raise NotImplementedError(f"unsupported keywords: {', '.join(used)}")


class Resident:
    """Rows on a device. They never change: each call gives new ones, and shares what it can."""

    __slots__ = ("__weakref__", "_handle")
    _handle: _native.Resident
    _IS_COLUMN: ClassVar[bool]
    __iter__ = None

    def __init__(self) -> None:
        raise TypeError(f"a {type(self).__name__} comes from upload, from_columns or load")

    @classmethod
    def _of(cls, native: _native.Resident) -> Self:
        resident = cls.__new__(cls)
        resident._handle = native
        return resident

    @property
    def device(self) -> Device:
        """Where it is."""
        return Device._of(self._handle.device)

    @property
    def nbytes(self) -> int:
        """The size of its buffers. A slice counts all that it keeps alive."""
        return self._handle.nbytes()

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
        native = self._handle.slice(offset, length)
        return self._of(_pandas.sliced(native, offset, rows))

    def _sliced(self, rows: Any) -> Self:
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise WrongTypeError("a slice takes no step; use `take`")
        return self.slice(start, max(stop - start, 0))

    def take(self, indices: Any) -> Self:
        """Copy the rows that integers name, from any source of a column. A null gives a null row.

        It blocks until the indices are checked.
        """
        native = self._handle.take(column_on(self._handle.device, indices))
        return self._of(_pandas.without_range(native))

    def filter(self, mask: Any) -> Self:
        """Copy the rows where Booleans are true, from any source of a column.

        It blocks until they are counted. A chunk that keeps every row is shared.
        """
        native = self._handle.filter(column_on(self._handle.device, mask, if_empty="bool"))
        return self._of(_pandas.without_range(native))

    def contiguous(self) -> Self:
        """Copy chunks into one, or a slice into memory of its own. It may block.

        A column that is whole and in one piece is shared; `copy_to` always copies.
        """
        return self._of(self._handle.contiguous())

    def for_cudf(self) -> Self:
        """The same values in the types that cuDF imports. It copies what differs, and blocks."""
        return self._of(self._handle.for_cudf())

    def copy_to(self, device: Device) -> Self:
        """Copy it to a device, which may be its own. It blocks."""
        return self._of(self._handle.copy_to(resolve(device)))

    def _download(self, *, pinned: bool = True, merge: bool = False) -> _native.Host:
        return self._handle.download(self._IS_COLUMN, merge, pinned)

    def _host_stream(self, *, pinned: bool) -> _HostStream:
        return _HostStream(self._download(pinned=pinned))

    def _to_polars(self, constructor: str, *, pinned: bool) -> Any:
        polars = needed("polars")
        arrays = self._download(pinned=pinned).arrays(is_for_polars=True)
        chunks = [getattr(polars, constructor)(_HostArray(capsules)) for capsules in arrays]
        return chunks[0] if len(chunks) == 1 else polars.concat(chunks, rechunk=False)

    def _to_frame(self, *, pinned: bool) -> Any:
        needed("pandas")
        pyarrow, native = needed("pyarrow"), self._handle
        try:
            # pandas needs each column in one piece, which the device makes faster.
            host = native.download(False, True, pinned)
        except (InputError, OutOfMemoryError):
            if self.num_chunks == 1:
                raise
            host = native.download(False, False, pinned)
        return _frames.to_frame(pyarrow.table(_HostStream(host)))

    def __arrow_c_schema__(self) -> object:
        return self._handle.schema(self._IS_COLUMN)

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        """A download, in one piece."""
        self._handle.check_request(requested_schema, self._IS_COLUMN)
        return self._download(merge=True).arrays(is_for_polars=False)[0]

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """A download."""
        self._handle.check_request(requested_schema, self._IS_COLUMN)
        return self._download().stream()

    def __arrow_c_device_array__(
        self, requested_schema: object = None, **keywords: object
    ) -> tuple[object, object]:
        """The device's own memory. Only chunks are copied, into one."""
        refuse_keywords(keywords)
        self._handle.check_request(requested_schema, self._IS_COLUMN)
        return self._handle.device_array(self._IS_COLUMN)
