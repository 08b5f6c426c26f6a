"""pandas' frames that use a download's memory, and can be written to."""

from __future__ import annotations

from typing import Any

from ._arguments import needed
from ._exact import exact_frame
from ._tensor import writable_view


def to_frame(table: Any) -> Any:
    """A DataFrame of a pyarrow table whose memory nothing else refers to."""
    pandas = needed("pandas")
    shared = _shared_spans(table)
    frame = exact_frame(table)
    index = frame.index
    frame.index = rows = pandas.RangeIndex(len(index))

    def own(series: Any) -> Any:
        """pyarrow's views are read-only, so that assigning to a cell would fail."""
        if not isinstance(series.dtype, needed("numpy").dtype):
            has_views = isinstance(series.dtype, pandas.CategoricalDtype | pandas.DatetimeTZDtype)
            return series.copy() if has_views else series
        if series.dtype.hasobject:
            return series
        values = series.to_numpy()
        address = values.ctypes.data
        if any(start <= address < end for start, end in shared):
            return series.copy()
        return pandas.Series(writable_view(values, values.__array_interface__), rows, copy=False)

    columns = {position: own(series) for position, (_, series) in enumerate(frame.items())}
    result = pandas.DataFrame(columns, index=rows, copy=False)
    result.index, result.columns, result.attrs = index, frame.columns, frame.attrs
    return result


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
