"""Handing downloads to pyarrow and Polars.

A consumer keeps all of an exported struct alive for any one of its columns. So the columns of a
large download are exported one by one.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

from . import _native
from ._arguments import require
from ._errors import InputError, OutOfMemoryError


class _Stream:
    def __init__(self, host: _native.Host) -> None:
        self._host = host

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._host.stream()


class _Array:
    def __init__(self, capsules: tuple[object, object]) -> None:
        self._capsules = capsules

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        return self._capsules


class _Schema:
    def __init__(self, native: _native.Resident) -> None:
        self._native = native

    def __arrow_c_schema__(self) -> object:
        return self._native.schema(False)


def arrow_schema(native: _native.Resident) -> Any:
    return require("pyarrow").schema(_Schema(native))


def arrow_column(host: _native.Host) -> Any:
    return require("pyarrow").chunked_array(_Stream(host))


def arrow_table(host: _native.Host) -> Any:
    pyarrow = require("pyarrow")
    reader = pyarrow.RecordBatchReader.from_stream(_Stream(host))
    if not (columns := host.columns()):
        return reader.read_all()
    return pyarrow.Table.from_arrays(list(map(arrow_column, columns)), schema=reader.schema)


def download_merged(native: _native.Resident, *, pinned: bool) -> Any:
    """Download a pyarrow table. The device merges its chunks if it can, which is fastest."""
    try:
        host = native.download(False, True, pinned)
    except (InputError, OutOfMemoryError):
        if native.num_chunks() == 1:
            raise
        host = native.download(False, False, pinned)
    return arrow_table(host)


def _polars(constructor: str, host: _native.Host) -> Any:
    polars = require("polars")
    chunks = [getattr(polars, constructor)(_Array(it)) for it in host.arrays(is_for_polars=True)]
    return chunks[0] if len(chunks) == 1 else polars.concat(chunks, rechunk=False)


def _download_for_polars(
    native: _native.Resident, *, is_column: bool, pinned: bool
) -> _native.Host:
    """Download with the views that the device makes. Where it makes none, Polars does."""
    if (with_views := native.without_waiting().for_polars()) is not None:
        # Polars' own views lie outside the host budget, so they may still fit.
        with suppress(OutOfMemoryError):
            return with_views.download(is_column, False, pinned)
    return native.download(is_column, False, pinned)


def polars_series(native: _native.Resident, *, pinned: bool) -> Any:
    return _polars("Series", _download_for_polars(native, is_column=True, pinned=pinned))


def polars_frame(native: _native.Resident, *, pinned: bool) -> Any:
    if twice := [name for name, count in Counter(native.names()).items() if count > 1]:
        raise InputError(f"Polars has no frame with two columns called {twice[0]!r}")
    host = _download_for_polars(native, is_column=False, pinned=pinned)
    columns = {series.name: series for series in (_polars("Series", it) for it in host.columns())}
    return require("polars").DataFrame(columns) if columns else _polars("DataFrame", host)
