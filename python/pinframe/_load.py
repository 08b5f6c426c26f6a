"""Files and readers onto a device, whole or in batches."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from . import _native, _pandas
from ._arguments import NumberType, count, number_type, warn
from ._categories import stream_of
from ._device import Device, resolve
from ._errors import InputError, WrongTypeError
from ._resident import refuse_keywords
from ._sources import refuse_polars_objects
from ._table import Table


class _Reader(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


_Path: TypeAlias = "str | os.PathLike[str]"
_Source: TypeAlias = "_Path | Iterable[_Path] | _Reader"
_Casts: TypeAlias = "Mapping[NumberType, NumberType] | None"


class _Labels(NamedTuple):
    """Those of a load's rows, if its source has a RangeIndex of pandas."""

    by_row: range
    # The range of a reader that is read whole, whose length is known only in the end.
    unconfirmed: range | None

    def of_rest(self, first_row: int, num_rows: int) -> range:
        """For the rows from this one to the last."""
        if self.unconfirmed is not None and len(self.unconfirmed) == first_row + num_rows:
            return self.unconfirmed[first_row:]
        return self.by_row[first_row:]


def load(
    source: _Source,
    *,
    columns: Iterable[str] | None = None,
    rows: slice | range | None = None,
    dataset: str | None = None,
    block: Sequence[slice | range] | None = None,
    cast_types: _Casts = None,
    lossy: bool = False,
    device: Device | None = None,
) -> Table:
    """Read a dataset into contiguous columns on a device. It blocks.

    One that cannot fit raises `OutOfMemoryError`, before it is read where its size is known.

    Args:
        source: One or several files of Arrow IPC, Parquet, NumPy or HDF5, or anything with
            `__arrow_c_stream__`, such as pyarrow's reader of CSV.
        columns: Only these, in this order. One that is a pandas index stays the index.
        rows: Only these, counted through all files, as far as there are any.
        dataset: The dataset or the group of an HDF5 file that has several.
        block: A range on each of an HDF5 dataset's first dimensions.
        cast_types: Number types to change on the way, as in `{"float64": "float32"}`.
        lossy: As for `Column.cast`.
        device: By default, `default_device()`.
    """
    target, casts = resolve(device), _casts(cast_types)
    opened, labels = _open(source, columns, rows, dataset, block)
    native, cast_names = opened.load(target, _beside_index(casts, opened), lossy)
    return _labelled(_pandas.retyped(native, cast_names), labels.of_rest(0, native.num_rows()))


def load_batches(
    source: _Source,
    *,
    columns: Iterable[str] | None = None,
    rows: slice | range | None = None,
    dataset: str | None = None,
    block: Sequence[slice | range] | None = None,
    cast_types: _Casts = None,
    lossy: bool = False,
    batch_bytes: int | None = None,
    prefetch: int = 2,
    device: Device | None = None,
) -> Batches:
    """Start `load` in batches, for a dataset of any size. It blocks to read the headers.

    Args:
        batch_bytes: About how large a batch is. By default, the prefetched batches and six more
            fit what the device's budget has left, and each has at most 64 MiB.
        prefetch: How many batches are on the device or on their way before they are asked for.
    """
    target, casts = resolve(device), _casts(cast_types)
    batch_bytes, prefetch = count("batch_bytes", batch_bytes), count("prefetch", prefetch)
    opened, labels = _open(source, columns, rows, dataset, block)
    native, cast_names = opened.load_batches(
        target, _beside_index(casts, opened), lossy, batch_bytes, prefetch
    )
    batches = Batches.__new__(Batches)
    batches._handle = _pandas.retyped(native, cast_names)
    batches._labels, batches._num_rows = labels, opened.num_rows
    return batches


class Batches:
    """An iterator of tables, from `load_batches`. The next ones load while you work on each.

    Each step blocks until its table has landed. It is read once: a second pass, or a second query
    of DuckDB, finds no rows.
    """

    __slots__ = ("_handle", "_labels", "_num_rows")
    _handle: _native.Stream
    _labels: _Labels
    _num_rows: int | None

    def __init__(self) -> None:
        raise TypeError("Batches come from load_batches")

    @property
    def num_rows(self) -> int | None:
        """Those of all batches, where the headers tell."""
        return self._num_rows

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Table:
        placed = self._handle.next()
        if placed is None:
            raise StopIteration
        native, first_row = placed
        return _labelled(native, self._labels.by_row[first_row:])

    def _collect(self, importer: _native.Importer) -> _native.Resident:
        first_row, native = self._handle.taken_rows(), importer.own_stream(self._handle)
        return _labelled(native, self._labels.of_rest(first_row, native.num_rows()))._handle

    def _remaining(self) -> _native.Stream:
        """With pandas' labels for the rows that are left, if it is known how many those are."""
        first_row = self._handle.taken_rows()
        if self._labels.unconfirmed is not None:
            # A consumer takes a range only if it has that many rows.
            return _pandas.with_labels(self._handle, self._labels.unconfirmed[first_row:])
        labels = self._labels.by_row[first_row : self._num_rows]
        return _pandas.with_labels(self._handle, None if labels.stop == sys.maxsize else labels)

    def close(self) -> None:
        """Stop reading, and release the batches that were not handed out. It blocks."""
        self._handle.close()

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __arrow_c_schema__(self) -> object:
        return self._remaining().schema()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The remaining batches, each downloaded as it is asked for."""
        self._handle.check_request(requested_schema)
        return self._remaining().host_stream()

    def __arrow_c_device_stream__(
        self, requested_schema: object = None, **keywords: object
    ) -> object:
        """The remaining batches, in the device's own memory."""
        refuse_keywords(keywords)
        self._handle.check_request(requested_schema)
        return self._remaining().device_stream()

    def __repr__(self) -> str:
        rows = "an unknown number of" if self.num_rows is None else f"{self.num_rows:,}"
        return f"<pinframe.Batches of {rows} rows>"


def _labelled(native: _native.Resident, labels: range) -> Table:
    return Table._of(_pandas.with_labels(native, labels[: native.num_rows()]))


def _casts(types: _Casts) -> list[tuple[object, object]]:
    if not isinstance(types, Mapping | None):
        raise WrongTypeError(f"cast_types maps number types to new ones, and is {types!r}")
    return [(number_type(old), number_type(new)) for old, new in (types or {}).items()]


def _beside_index(
    casts: list[tuple[object, object]], opened: _native.Dataset
) -> tuple[list[tuple[object, object]], list[str]]:
    return casts, list(_pandas.index_columns(opened))


def _bounds(span: slice | range) -> tuple[int, int]:
    if not isinstance(span, slice | range):
        raise WrongTypeError(f"expected a slice or a range, and not {span!r}")
    start, stop = span.start or 0, sys.maxsize if span.stop is None else span.stop
    if span.step not in (None, 1) or start < 0 or stop < 0:
        raise InputError(f"{span} must count from the start, and have no step")
    return start, max(start, stop)


def _open(
    source: Any,
    columns: Iterable[str] | None,
    rows: slice | range | None,
    dataset: str | None,
    block: Sequence[slice | range] | None,
) -> tuple[_native.Dataset, _Labels]:
    names = [columns] if isinstance(columns, str) else None if columns is None else list(columns)
    bounds = _bounds(slice(None) if rows is None else rows)
    is_whole = bounds == (0, sys.maxsize)
    ranges = None if block is None else list(map(_bounds, block))
    if hasattr(type(source), "__arrow_c_stream__"):
        refuse_polars_objects(source)
        given, paths = stream_of(source), []
    else:
        is_one = isinstance(source, str | bytes | os.PathLike)
        given = paths = list(map(os.fsdecode, [source] if is_one else source))
    opened = _native.open_dataset(given, names, bounds, dataset, ranges)
    for warning in opened.warnings:
        warn(warning, UserWarning)

    def count_all_rows(own: range) -> int | None:
        if not paths:
            return len(source) if isinstance(source, Sized) else None
        if is_whole:
            return opened.num_rows
        if own == range(len(own)):
            return None  # Numbering the rows gives these very labels.
        if len(paths) > 1 or not Path(paths[0]).is_file():
            return None  # A pipe opens only once.
        return _native.open_dataset(paths, names, (0, sys.maxsize), dataset, ranges).num_rows

    # A table that was sliced, or a file that was written in parts, has the range of other rows.
    own = _pandas.range_index(opened)
    all_rows = None if own is None else count_all_rows(own)
    labels = own if own is not None and len(own) == all_rows else range(sys.maxsize)
    return opened, _Labels(labels[slice(*bounds)], own if is_whole and all_rows is None else None)
