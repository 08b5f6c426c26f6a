"""Loading files and readers onto a device, whole or in batches."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import IO, Any, Literal, Protocol, TypeAlias

from . import _native
from ._arguments import NumberType, check_count, number_type
from ._batches import Batches
from ._dataset import Dataset, FileOptions
from ._device import Device, native_device
from ._errors import InputError, WrongTypeError
from ._expr import Expr
from ._progress import Progress, Reporter, wants_progress
from ._table import Table


class _Reader(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class _Lazy(Protocol):
    def collect_batches(self) -> Any: ...


class _Scannable(Protocol):
    def to_batches(self) -> Any: ...


_File: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]"
Source: TypeAlias = "_File | Iterable[_File] | _Reader | Iterable[_Reader] | _Lazy | _Scannable"
Casts: TypeAlias = "Mapping[NumberType, NumberType] | None"
Decoder: TypeAlias = Literal["auto", "host", "device"]


def load(
    source: Source,
    *,
    columns: Iterable[str] | None = None,
    rows: slice | range | None = None,
    filter: Expr | None = None,
    dataset: str | None = None,
    block: Sequence[slice | range] | None = None,
    partitions: bool = True,
    int96_nanoseconds: bool = False,
    allow_unterminated: bool = False,
    cast_types: Casts = None,
    lossy: bool = False,
    decoder: Decoder = "auto",
    progress: Progress = False,
    device: Device | None = None,
) -> Table:
    """Read a dataset into contiguous columns on a device. It blocks.

    A dataset that cannot fit raises `OutOfMemoryError`, before it is read if its size is known.

    Args:
        source: A file of Arrow IPC, Parquet, NumPy or HDF5, a folder of them, a glob, a file's
            bytes, an open file, or a list of any of those. An open file is read into memory whole.
            Or else batches: anything with `__arrow_c_stream__`, a pyarrow Dataset or Scanner, a
            LazyFrame, or an iterable of batches or frames.
        columns: The columns to load, in this order. A pandas index still labels the rows, and stays
            the index if it is among them.
        rows: The rows to load, counted through all files. Rows past the end are left out.
        filter: A condition that the rows must pass. It may name columns that are not loaded.
            Partitions and row groups that it rules out are not read, and only the rows that pass
            need to fit. `rows`, errors and pandas' labels count the rows before it.
        dataset: The dataset or the group of an HDF5 file that has several, or an `.npz`'s array.
        block: A range on each of an HDF5 dataset's first dimensions.
        partitions: Whether `key=value` folders become columns.
        int96_nanoseconds: Whether Spark's and Hive's INT96 times are read in nanoseconds, which
            hold only the years 1678 to 2261, and not in microseconds.
        allow_unterminated: Whether an IPC stream may lack its end marker, as a truncated one does.
        cast_types: Number types to change at any depth, as in `{"float64": "float32"}`.
        lossy: As for `Column.cast`.
        decoder: Who decodes Parquet's pages. By default a GPU does, unless the host is faster. The
            table is the same either way, and `Device.statistics` tells who did.
        progress: `True` shows a bar, which is tqdm's if that is installed. A callable gets the
            rows read so far and their total, or None if that is unknown, on the thread that waits
            for the load. Both count rows before the filter. Its exception ends the load.
        device: By default, `default_device()`.
    """
    target, casts = native_device(device), cast_pairs(cast_types)
    on_device, reports = decodes_on_device(decoder), wants_progress(progress)
    options = FileOptions(
        dataset, block_bounds(block), partitions, int96_nanoseconds, allow_unterminated
    )
    opened = open_source(source, columns, rows, options, filter, is_whole=True)
    reporter = Reporter(progress, opened.rows_in_memory)
    with opened.reraising_interrupts(), closing(reporter):
        choices = (casts, opened.labels.index_fields, lossy, on_device, opened.labels.is_numbered)
        native, cast_names, rows_read = opened.native.load(
            target, choices, reporter if reports else None
        )
    opened.labels.cast_names = set(cast_names)
    opened.labels.note_end(rows_read)
    table = Table._wrap(opened.labels.label(native, 0))
    opened.labels.warn_of_lost_range()
    return table


def load_batches(
    source: Source,
    *,
    columns: Iterable[str] | None = None,
    rows: slice | range | None = None,
    filter: Expr | None = None,
    dataset: str | None = None,
    block: Sequence[slice | range] | None = None,
    partitions: bool = True,
    int96_nanoseconds: bool = False,
    allow_unterminated: bool = False,
    cast_types: Casts = None,
    lossy: bool = False,
    decoder: Decoder = "auto",
    batch_bytes: int | None = None,
    prefetch: int = 2,
    progress: Progress = False,
    device: Device | None = None,
) -> Batches:
    """Start `load` in batches, for a dataset of any size. It blocks to read the headers.

    Files, frames and tables load ahead while you work on each batch. A reader runs on the thread
    that asks for a batch, and only then.

    Args:
        batch_bytes: About how large a batch is. By default, the prefetched batches and six more
            fit what the device's budget has left, and each has at most 64 MiB. A reader's small
            batches are joined only if you give this.
        prefetch: How many batches are on the device or on their way before they are asked for.
    """
    target, casts = native_device(device), cast_pairs(cast_types)
    on_device, reports = decodes_on_device(decoder), wants_progress(progress)
    batch_bytes, prefetch = (
        check_count("batch_bytes", batch_bytes),
        check_count("prefetch", prefetch),
    )
    options = FileOptions(
        dataset, block_bounds(block), partitions, int96_nanoseconds, allow_unterminated
    )
    opened = open_source(source, columns, rows, options, filter)
    choices = (casts, opened.labels.index_fields, lossy, on_device, opened.labels.is_numbered)
    native, cast_names = opened.native.load_batches(target, choices, batch_bytes, prefetch, reports)
    opened.labels.cast_names = set(cast_names)
    opened.labels.warn_of_lost_range()
    reporter = Reporter(progress, opened.rows_in_memory) if reports else None
    return Batches._wrap(native, opened, reporter)


def cast_pairs(types: Casts) -> list[tuple[object, object]]:
    if not isinstance(types, Mapping | None):
        raise WrongTypeError(f"cast_types maps number types to new ones, and is {types!r}")
    return [(number_type(old), number_type(new)) for old, new in (types or {}).items()]


def decodes_on_device(decoder: Decoder) -> bool | None:
    if decoder not in ("auto", "host", "device"):
        raise InputError(f'decoder is "auto", "host" or "device", and not {decoder!r}')
    return None if decoder == "auto" else decoder == "device"


def bounds_of(span: slice | range) -> tuple[int, int]:
    if not isinstance(span, slice | range):
        raise WrongTypeError(f"expected a slice or a range, and not {span!r}")
    start, stop = span.start or 0, sys.maxsize if span.stop is None else span.stop
    if span.step not in (None, 1) or start < 0 or stop < 0:
        raise InputError(f"{span} must count from the start, and have no step")
    return start, max(start, stop)


def block_bounds(block: Sequence[slice | range] | None) -> list[tuple[int, int]] | None:
    return None if block is None else list(map(bounds_of, block))


def names_of(columns: Iterable[str] | None) -> list[str] | None:
    return [columns] if isinstance(columns, str) else None if columns is None else list(columns)


def native_filter(condition: Expr | None) -> _native.Expr | None:
    if not isinstance(condition, Expr | None):
        raise WrongTypeError(f'filter is an expression such as col("x") > 1, and not {condition!r}')
    return None if condition is None else condition._native


def open_source(
    source: Any,
    columns: Iterable[str] | None,
    rows: slice | range | None,
    options: FileOptions,
    condition: Expr | None,
    *,
    is_whole: bool = False,
    is_reordered: bool = False,
) -> Dataset:
    native = native_filter(condition)
    if isinstance(source, Batches) and source._export_loses_labels():
        raise InputError("a load would lose the labels of these batches; use `upload`")
    bounds = bounds_of(slice(None) if rows is None else rows)
    return Dataset(
        source,
        names_of(columns),
        bounds,
        options,
        native,
        is_reordered=is_reordered,
        is_whole=is_whole,
    )
