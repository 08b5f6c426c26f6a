"""What a pickle stores of pandas' labels and dtypes. `_pickling` describes the whole form.

It is made of built-in values, so that neither pandas nor pyarrow is needed to open it. Only what
no such value can express, such as a Series' index or a frequency, is stored as pandas' own object.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .. import _native
from .._arguments import is_instance, require
from .labels import RowLabels
from .metadata import ColumnInfo, FrameInfo
from .table import LabelledTable


def to_stored(table: LabelledTable) -> tuple[_native.Resident, dict[str, Any]]:
    """Return the columns followed by the labels on the device, and a description of them."""
    labels = table.labels and _with_own_rows(table.labels)
    handle, positions = table._replace(labels=labels).handle_with_each_level()
    description: dict[str, Any] = {"columns": [tuple(column) for column in table.columns]}
    if info := table.info:
        description["frame"] = {
            "metadata": info.metadata,
            "attrs": info.attrs,
            "column_labels": None if _has_plain_labels(info) else info.column_labels,
        }
    if labels:
        description["labels"] = {
            "names": labels.names,
            "on_host": labels.on_host,
            "on_device": positions,
            "entries": labels.entries,
            "freq": labels.freq,
        }
    return handle, description


def from_stored(handle: _native.Resident, description: dict[str, Any]) -> LabelledTable:
    columns = tuple(ColumnInfo(*column) for column in description["columns"])
    info = labels = None
    if frame := description.get("frame"):
        info = FrameInfo(frame["metadata"])
        info.attrs, info.column_labels = frame["attrs"], frame["column_labels"]
    if stored := description.get("labels"):
        on_device = handle.project(stored["on_device"]) if stored["on_device"] else None
        labels = RowLabels(
            stored["names"],
            stored["on_host"],
            on_device,
            stored["entries"],
            object(),
            stored["freq"],
        )
    return LabelledTable(handle.project(range(len(columns))), columns, info, labels)


def _with_own_rows(labels: RowLabels) -> RowLabels:
    """Leave out the labels of other rows, which an index on the host may still have."""
    if isinstance(labels.on_host, range | None):
        return labels
    index = labels.to_index(pinned=False)
    if is_instance(index, "pandas", "RangeIndex"):
        index = range(index.start, index.stop, index.step)
    elif is_instance(index, "pandas", "MultiIndex"):
        index = index.remove_unused_levels()
    return replace(labels, on_host=index, on_device=None)


def _has_plain_labels(info: FrameInfo) -> bool:
    """Whether the column labels are just the names in the metadata, from which they are parsed."""
    if (labels := info.column_labels) is None:
        return True
    return bool(labels.identical(require("pandas").Index(list(info.label_positions), dtype=str)))
