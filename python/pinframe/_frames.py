"""pandas' frames and series that use a download's memory, and can be written to."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable
from typing import Any

from ._arguments import needed
from ._downloads import download_joined
from ._exact import to_arrays
from ._labelled import Labelled
from ._tensor import writable_view


def to_frame(table: Labelled, *, pinned: bool) -> Any:
    pandas = needed("pandas")
    table = table.project([at for at, note in enumerate(table.notes) if note.level is None])
    rows = pandas.RangeIndex(table.handle.num_rows())
    # Under the real index, pandas would compare it for each column.
    frame = pandas.DataFrame(dict(enumerate(_series(table, rows, pinned))), rows, copy=False)
    frame.columns = _column_labels(table)
    return _labelled(frame, table, pinned)


def to_series(column: Labelled, *, pinned: bool) -> Any:
    [series] = _series(column, needed("pandas").RangeIndex(column.handle.num_rows()), pinned)
    [note], [name] = column.notes, column.handle.names()
    if column.header and note.label is not None:
        series.name = column.header.labels[note.label]
    else:
        series.name = name or None
    return _labelled(series, column, pinned)


def _labelled(result: Any, table: Labelled, pinned: bool) -> Any:
    if table.labels:
        result.index = table.labels.to_index(pinned=pinned)
    if table.header:
        result.attrs = copy.deepcopy(table.header.attrs)
    return result


def _column_labels(table: Labelled) -> Any:
    """A new name joins the frame's own labels as it does in pandas' `assign`."""
    pandas, names = needed("pandas"), table.handle.names()
    if table.header is None:
        return pandas.Index(names, dtype=str)
    own, places = table.header.labels, [note.label for note in table.notes]
    if None not in places:
        return own.copy() if places == list(range(len(own))) else own.take(places)
    is_multi = isinstance(own, pandas.MultiIndex) and len(own) > 0
    new: list[Hashable] = [(it, *[""] * (own.nlevels - 1)) if is_multi else it for it in names]
    labels = [label if at is None else own[at] for at, label in zip(places, new, strict=True)]
    if is_multi:
        return pandas.MultiIndex.from_tuples(labels, names=own.names)
    return pandas.Index(labels, name=own.name, tupleize_cols=False)


@functools.cache
def _register_extensions() -> None:
    """pandas tells pyarrow of its periods and intervals only when it first converts one."""
    needed("pyarrow").array(needed("pandas").array([], "period[D]"))


def _series(table: Labelled, rows: Any, pinned: bool) -> list[Any]:
    pandas = needed("pandas")
    _register_extensions()
    arrow = download_joined(table.handle, pinned=pinned)
    shared = _shared_spans(arrow)

    def own(values: Any) -> Any:
        """pyarrow's views are read-only, so that assigning to a cell would fail."""
        if not isinstance(values.dtype, needed("numpy").dtype):
            has_views = isinstance(values.dtype, pandas.CategoricalDtype | pandas.DatetimeTZDtype)
            return values.copy() if has_views else values
        address = values.ctypes.data
        if values.dtype.hasobject or any(start <= address < end for start, end in shared):
            return values.copy()
        return writable_view(values, values.__array_interface__)

    arrays = map(own, to_arrays(arrow, [note.entry for note in table.notes]))
    return [pandas.Series(values, rows, values.dtype, copy=False) for values in arrays]


def _shared_spans(table: Any) -> list[tuple[int, int]]:
    """The addresses that two buffers cover, as when a table has a column twice."""
    buffers = (it for column in table.columns for chunk in column.chunks for it in chunk.buffers())
    spans = sorted((it.address, it.address + it.size) for it in buffers if it and it.size)
    shared, first, reach = [], 0, 0
    for start, end in spans:
        if start < reach:
            shared.append((first, max(end, reach)))
        else:
            first = start
        reach = max(reach, end)
    return shared
