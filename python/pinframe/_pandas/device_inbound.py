"""Sending a large frame's arrays as they lie, so that the device makes Arrow columns of them.

pyarrow would take a pass over each column to find its nulls, and another to gather it from a
matrix. Here it converts only a frame without rows, which gives the types and the metadata, and the
columns that no kernel can. It does so while the arrays travel.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import pandas as pd
import pyarrow as pa

from .. import _native
from .._errors import OutOfMemoryError
from .._readers import Reader
from . import inbound
from .metadata import Entry
from .sent import SentArrays, SentColumn
from .table import LabelledTable, attach


class _HostConvertsError(Exception):
    """The device has no room for a conversion, or runs no kernel in time."""


def upload(
    device: _native.Device, importer: _native.Importer, data: Any, *, as_column: bool
) -> LabelledTable | None:
    """Upload pandas' data, or return None if the host is to convert it."""
    parts: list[_native.Resident] = []

    def upload_columns(frame: Any) -> tuple[Any, dict[str, Any]]:
        # If memory is short, only the host's way waits for it.
        part, like, metadata = _upload_columns(device, importer.without_waiting(), frame)
        parts.append(part)
        return like, metadata

    convert = inbound.convert_column if as_column else inbound.convert_frame
    try:
        _, info = convert(data, upload_columns)
        return attach(_native.side_by_side(device, parts), info)
    except (_HostConvertsError, OutOfMemoryError):
        return None
    finally:
        # An exception keeps its frames' variables, which must not keep the device's memory.
        parts.clear()


def _upload_columns(
    device: _native.Device, importer: _native.Importer, frame: Any
) -> tuple[_native.Resident, Any, dict[str, Any]]:
    """Upload a frame without its index. Also return a table like it without rows, and metadata."""
    series = [it for _, it in frame.items()]
    sent = SentArrays(series)
    if sent.kernel_columns:
        rows = len(frame)
        if not device.can_convert(rows * sent.kernel_columns, rows * sent.device_bytes_per_row):
            raise _HostConvertsError

    parts: list[_native.Resident] = []
    with ExitStack() as cleanup:
        cleanup.callback(parts.clear)
        if travelling := importer.start(_source(sent.arrays)) if sent.arrays else None:
            cleanup.callback(travelling.discard)

        like, metadata = inbound.convert_columns(frame.iloc[:0])
        others = {at: it for at, it in enumerate(series) if at not in sent.columns}
        converted = _convert_on_host(device, frame, others, metadata["columns"])
        columns = dict(sent.columns)
        for rank, (position, array) in enumerate(converted.items(), len(sent.arrays)):
            columns[position] = SentColumn(True, rank)
            if array.type != (field := like.field(position)).type:
                like = like.set_column(position, field.name, array.slice(0, 0))

        # A small transfer would slow a large one down, so these come after the wait.
        if travelling:
            parts.append(travelling.wait())
        if converted:
            parts.append(importer.host_stream(_source(list(converted.values()))))
        on_device = importer.host_stream(Reader(like.replace_schema_metadata()).source)
        in_order = [columns[position] for position in range(len(series))]
        if (table := _native.side_by_side(device, parts).of_pandas(in_order, on_device)) is None:
            raise _HostConvertsError
        return table, like, metadata


def _source(arrays: list[Any]) -> _native.Source:
    return Reader(pa.table(arrays, list(map(str, range(len(arrays)))))).source


def _convert_on_host(
    device: _native.Device, frame: Any, series: dict[int, Any], entries: list[Entry]
) -> dict[int, Any]:
    """Convert some of a frame's columns, by their positions, and give their entries their types."""
    converted = {at: pa.nulls(len(it)) for at, it in series.items() if _is_all_none(device, it)}
    if rest := [position for position in series if position not in converted]:
        # This copies no column, and has no attrs for pyarrow to warn of again.
        part = pd.DataFrame({at: series[at].reset_index(drop=True) for at in rest}, copy=False)
        part.columns = frame.columns.take(rest)
        table, described = inbound.convert_columns(part)
        for position, array, entry in zip(rest, table, described["columns"], strict=True):
            converted[position] = array
            entries[position] = entry | {it: entries[position][it] for it in ("name", "field_name")}
    return converted


def _is_all_none(device: _native.Device, series: Any) -> bool:
    if series.dtype != object or not (objects := series.to_numpy()).flags.c_contiguous:
        return False
    return objects[0] is None and _native.is_all_none(device, objects)
