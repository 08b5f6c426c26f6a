"""Files and readers onto a device, whole or in batches."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from ._arguments import NumberType, count, number_type
from ._batches import Batches
from ._dataset import Dataset
from ._device import Device, resolve
from ._errors import InputError, WrongTypeError
from ._table import Table


class _Reader(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


_Path: TypeAlias = "str | os.PathLike[str]"
_Source: TypeAlias = "_Path | Iterable[_Path] | _Reader"
_Casts: TypeAlias = "Mapping[NumberType, NumberType] | None"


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
        columns: Only these, in this order. A pandas index still labels the rows, and one that is
            chosen stays the index.
        rows: Only these, counted through all files, as far as there are any.
        dataset: The dataset or the group of an HDF5 file that has several.
        block: A range on each of an HDF5 dataset's first dimensions.
        cast_types: Number types to change on the way, as in `{"float64": "float32"}`.
        lossy: As for `Column.cast`.
        device: By default, `default_device()`.
    """
    target, casts = resolve(device), _casts(cast_types)
    opened = _open(source, columns, rows, dataset, block)
    with opened.reading():
        native, cast_names = opened.native.load(target, (casts, opened.index_columns), lossy)
    opened.cast_names = set(cast_names)
    table = Table._of(opened.rest(native, 0))
    opened.warn_of_lost_range(native.num_rows())
    return table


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

    Files, frames and tables load ahead while you work on each batch. A reader runs on the thread
    that asks for a batch, and only then.

    Args:
        batch_bytes: About how large a batch is. By default, the prefetched batches and six more
            fit what the device's budget has left, and each has at most 64 MiB. A reader's small
            batches are joined only if you give this.
        prefetch: How many batches are on the device or on their way before they are asked for.
    """
    target, casts = resolve(device), _casts(cast_types)
    batch_bytes, prefetch = count("batch_bytes", batch_bytes), count("prefetch", prefetch)
    opened = _open(source, columns, rows, dataset, block)
    native, cast_names = opened.native.load_batches(
        target, (casts, opened.index_columns), lossy, batch_bytes, prefetch
    )
    opened.cast_names = set(cast_names)
    opened.warn_of_lost_range()
    return Batches._of(native, opened)


def _casts(types: _Casts) -> list[tuple[object, object]]:
    if not isinstance(types, Mapping | None):
        raise WrongTypeError(f"cast_types maps number types to new ones, and is {types!r}")
    return [(number_type(old), number_type(new)) for old, new in (types or {}).items()]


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
) -> Dataset:
    if isinstance(source, Batches) and source._hides_labels():
        raise InputError("a load would lose the labels of these batches; use `upload`")
    names = [columns] if isinstance(columns, str) else None if columns is None else list(columns)
    bounds = _bounds(slice(None) if rows is None else rows)
    return Dataset(
        source, names, bounds, (dataset, None if block is None else list(map(_bounds, block)))
    )
