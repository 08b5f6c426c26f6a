"""Building DataFrames and Series that use a download's memory and can be assigned to."""

from __future__ import annotations

import copy
import json
from typing import Any

import pandas as pd
import pyarrow as pa

from .. import _native
from .._arguments import CONVERSION_ERRORS, warn
from .._downloads import download_merged
from .._errors import InputError
from . import device_outbound
from .dtypes import to_arrays
from .metadata import METADATA_KEY, NO_DTYPE, FrameInfo, parse_name
from .table import LabelledTable
from .writable import DownloadMemory


def download(table: LabelledTable, *, as_column: bool, pinned: bool) -> Any:
    try:
        index = table.labels.to_index(pinned=pinned) if table.labels else None
    except InputError as error:
        warn(f"{error}; the rows get a new index", UserWarning)
        # Levels that are columns on the device become ordinary ones, so that no value is lost.
        index, table = None, table.select(range(len(table.columns)))
    if not as_column:
        table = table.project(table.data_positions())
    arrays = _download_arrays(table, pinned=pinned)
    # The real index is set last, since pandas would compare it once for each column.
    rows = pd.RangeIndex(table.handle.num_rows())
    if as_column:
        result = pd.Series(arrays[0], rows, arrays[0].dtype, copy=False)
        label = table.columns[0].label
        if table.info and label is not None:
            result.name = _original_labels(table.info)[label]
        else:
            result.name = table.handle.names()[0] or None
    else:
        # pandas would infer a dtype for an array of objects, and does not for a Series.
        series = (
            pd.Series(it, rows, object, copy=False) if it.dtype == object else it for it in arrays
        )
        result = pd.DataFrame(dict(enumerate(series)), rows, copy=False)
        result.columns = _column_labels(table)
    if index is not None:
        result.index = index
    if table.info:
        result.attrs = copy.deepcopy(table.info.attrs)
    return result


def _download_arrays(table: LabelledTable, *, pinned: bool) -> list[Any]:
    handle, entries = table.handle, [column.entry for column in table.columns]
    if entries and handle.num_rows() >= _native.MIN_CONVERTED_ROWS:
        arrays = device_outbound.download_arrays(handle, entries, pinned=pinned)
        if arrays is not None:
            return arrays
    arrow = download_merged(handle, pinned=pinned)
    return list(map(DownloadMemory(arrow).writable, to_arrays(arrow, entries)))


def _column_labels(table: LabelledTable) -> Any:
    """Return the frame's own labels. A new name joins them as it does in pandas' `assign`."""
    names = table.handle.names()
    if table.info is None:
        return pd.Index(names, dtype=str)
    own = _original_labels(table.info)
    positions = [column.label for column in table.columns]
    if None not in positions:
        return own.copy() if positions == list(range(len(own))) else own.take(positions)
    is_multi = isinstance(own, pd.MultiIndex) and len(own) > 0
    new = [(name, *[""] * (own.nlevels - 1)) if is_multi else name for name in names]
    labels = [label if at is None else own[at] for at, label in zip(positions, new, strict=True)]
    if is_multi:
        return pd.MultiIndex.from_tuples(labels, names=own.names)
    return pd.Index(labels, name=own.name, tupleize_cols=False)


def _original_labels(info: FrameInfo) -> Any:
    if info.column_labels is None:
        info.column_labels = _parse_labels(info)
    return info.column_labels


def _parse_labels(info: FrameInfo) -> Any:
    """Restore the column labels from their text, by having pyarrow convert an empty table."""
    levels = info.metadata.get("column_indexes", [])
    kinds = [level.get("pandas_type") for level in levels]
    # pyarrow would read the text "False" as True, and refuses categories, and tuples as names.
    as_text = NO_DTYPE | {"pandas_type": "unicode"}
    readable = [
        level | {"name": None} | (as_text if kind in ("bool", "categorical") else {})
        for level, kind in zip(levels, kinds, strict=True)
    ]
    columns = [
        {"name": info.entries[field].get("name"), "field_name": field} | NO_DTYPE
        for field in info.label_positions
    ]
    text = json.dumps({"index_columns": [], "column_indexes": readable, "columns": columns})
    names = list(map(str, info.label_positions))
    schema = pa.schema(dict.fromkeys(names, pa.null()), {METADATA_KEY: text})
    try:
        labels = schema.empty_table().to_pandas().columns
    except (AssertionError, AttributeError, SyntaxError, *CONVERSION_ERRORS) as error:
        warn(f"pandas cannot restore the labels of the columns: {error!r}", UserWarning)
        return pd.Index(names)
    if "bool" in kinds:
        arrays = [labels.get_level_values(level) for level in range(len(kinds))]
        arrays = [it == "True" if kinds[level] == "bool" else it for level, it in enumerate(arrays)]
        labels = pd.MultiIndex.from_arrays(arrays) if len(kinds) > 1 else pd.Index(arrays[0])
    return labels.set_names([parse_name(it.get("name")) for it in levels]) if levels else labels
