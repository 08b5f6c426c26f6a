"""Arrays on a download's memory whose cells can be assigned, though pyarrow's are read-only."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .._tensor import writable_view


class DownloadMemory:
    """The buffers of a downloaded pyarrow table, which nothing else will read."""

    def __init__(self, table: Any) -> None:
        self._shared = _shared_ranges(table)

    def writable(self, values: Any) -> Any:
        """Return an array of NumPy or pandas, which is copied unless it alone has its memory."""
        if not isinstance(values.dtype, np.dtype):
            has_views = isinstance(values.dtype, pd.CategoricalDtype | pd.DatetimeTZDtype)
            return values.copy() if has_views else values
        interface = values.__array_interface__
        address = interface["data"][0]
        if values.dtype.hasobject or any(start <= address < end for start, end in self._shared):
            return values.copy()
        return writable_view(values, interface)

    def view(self, column: Any, dtype: Any) -> Any:
        """Return the values of a column of one chunk as a NumPy array, whatever its nulls."""
        (chunk,), dtype = column.chunks, np.dtype(dtype)
        start = chunk.offset * dtype.itemsize
        return self.writable(np.frombuffer(chunk.buffers()[1], dtype, len(chunk), start))


def _shared_ranges(table: Any) -> list[tuple[int, int]]:
    """Return the address ranges in which buffers overlap, as when a table has a column twice."""
    buffers = (it for column in table.columns for chunk in column.chunks for it in chunk.buffers())
    ranges = sorted((it.address, it.address + it.size) for it in buffers if it and it.size)
    shared, group_start, group_end = [], 0, 0
    for start, end in ranges:
        if start < group_end:
            shared.append((group_start, max(end, group_end)))
        else:
            group_start = start
        group_end = max(group_end, end)
    return shared
