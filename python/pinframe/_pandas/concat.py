"""The labels and dtypes of tables that are put one below another, as `pandas.concat` has them."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import _native
from .._arguments import CONVERSION_ERRORS
from .._errors import InputError
from .labels import RowLabels
from .metadata import Entry, FrameInfo, category_parameters, is_implied_dtype
from .table import LabelledTable, range_column

_NO_LABELS = "`ignore_index=True` drops the labels"
# Each of these dtypes holds the values of its NumPy counterpart too.
_HOLDS_NUMPY = re.compile(r"(U?Int|Float)\d+|boolean|(u?int\d+|float|double|bool)\[pyarrow]")


def concatenated(parts: Sequence[LabelledTable], *, ignore_index: bool) -> LabelledTable:
    """Stack tables that have the same names in the same order. Their chunks stay apart."""
    handle = _stacked([part.handle for part in parts])
    # A column's label is a position in its own frame's labels, so both come from one part.
    base = next((part for part in parts if part.info), parts[0])
    columns = []
    for position, name in enumerate(handle.names()):
        infos = [part.columns[position] for part in parts]
        if len({info.level for info in infos}) > 1:
            raise InputError(f"the column {name!r} is not the same level of each item's index")
        entry = _common_entry([info.entry for info in infos], f"the column {name!r}")
        own = base.columns[position]
        if own.entry and entry:
            entry = entry | {
                key: own.entry[key] for key in ("name", "field_name") if key in own.entry
            }
        columns.append(own._replace(entry=entry))
    labels = None
    if any(part.labels for part in parts):
        labels = _row_numbers(handle) if ignore_index else _labels(parts)
    return LabelledTable(handle, tuple(columns), _common_info(base.info, parts), labels)


def _stacked(handles: Sequence[_native.Resident]) -> _native.Resident:
    return _native.one_below_another(handles[0], handles[1:])


def _dtype_of(entry: Entry | None) -> str | None:
    """Return what an entry adds to the dtype that its column's Arrow type implies, if anything."""
    if parameters := category_parameters(entry):
        return f"category{sorted(parameters.items())}"
    name = str((entry or {}).get("numpy_type", "object"))
    return None if is_implied_dtype(name) else name


def _zone_of(entry: Entry | None) -> str | None:
    details = entry and entry.get("metadata")
    return details.get("timezone") if isinstance(details, dict) else None


def _common_entry(entries: Sequence[Entry | None], subject: str) -> Entry | None:
    """Return the entry for columns of one Arrow type, unless pandas would convert any of them."""
    # Parquet has only instants, so columns of one type can still differ in their zones.
    if len(zones := {str(zone) for zone in map(_zone_of, entries) if zone}) > 1:
        raise InputError(f"{subject} has the time zones {' and '.join(sorted(zones))}")
    by_dtype = {_dtype_of(entry): entry for entry in reversed(entries)}
    if len(by_dtype) == 1:
        return next(filter(None, entries), None)
    special = sorted(filter(None, by_dtype))
    if len(special) == 1 and _HOLDS_NUMPY.fullmatch(special[0]):
        return by_dtype[special[0]]
    names = " and ".join(special if len(special) > 1 else [*special, "its default"])
    raise InputError(
        f"{subject} has differing pandas dtypes, {names}; convert one before its upload"
    )


def _common_info(info: FrameInfo | None, parts: Sequence[LabelledTable]) -> FrameInfo | None:
    """pandas keeps `attrs` only if all frames have the same ones."""
    if info is None or not info.attrs:
        return info
    try:
        if all(it.info and (it.info is info or it.info.attrs == info.attrs) for it in parts):
            return info
    except ValueError:
        # Arrays among the attrs give no single answer.
        pass
    info = copy.copy(info)
    info.attrs = {}
    info.metadata = {key: it for key, it in info.metadata.items() if key != "attributes"}
    return info


def _row_numbers(handle: _native.Resident) -> RowLabels:
    return RowLabels((None,), range(handle.num_rows()), origin=object())


def _labels(parts: Sequence[LabelledTable]) -> RowLabels:
    # Rows without labels are numbered, as `to_pandas` would number them.
    each = [part.labels or _row_numbers(part.handle) for part in parts]
    first = each[0]
    if len({len(it.names) for it in each}) > 1:
        raise InputError(f"the items' indexes differ in their numbers of levels; {_NO_LABELS}")
    levels = zip(*(it.names for it in each), strict=True)
    names = tuple(level[0] if len(set(level)) == 1 else None for level in levels)
    origin = first.origin if all(it.origin is first.origin for it in each) else object()
    labels = RowLabels(names, origin=origin)

    if (numbers := _joined_range([it.as_range for it in each])) is not None:
        return replace(labels, on_host=numbers)
    if all(isinstance(it.on_host, range | None) for it in each):
        stored = [_on_device(it, parts[0].handle.device) for it in each]
        try:
            by_level = zip(*(it.entries for it in each), strict=True)
            entries = tuple(_common_entry(level, "the index") for level in by_level)
            labels = replace(labels, on_device=_stacked(stored), entries=entries)
        except InputError as error:
            raise InputError(f"the items' indexes differ: {error}; {_NO_LABELS}") from None
        return replace(labels, freq=_common_freq(each))

    # A Series' index stays on the host, where pandas itself can join it.
    indexes = [it.to_index(pinned=False) for it in each]
    try:
        return replace(labels, on_host=indexes[0].append(indexes[1:]))
    except CONVERSION_ERRORS as error:
        raise InputError(f"pandas cannot join the indexes: {error}; {_NO_LABELS}") from error


def _joined_range(ranges: Sequence[range | None]) -> range | None:
    """Return one range for all these, if each goes on where the last has ended."""
    if None in ranges:
        return None
    filled = [it for it in ranges if it]
    if len(filled) <= 1:
        return filled[0] if filled else ranges[0]
    start = filled[0].start
    step = (filled[0][1] if len(filled[0]) > 1 else filled[1].start) - start
    end = start
    for numbers in filled:
        if step == 0 or numbers != range(end, end + step * len(numbers), step):
            return None
        end += step * len(numbers)
    return range(start, end, step)


def _on_device(labels: RowLabels, device: _native.Device) -> _native.Resident:
    """Return a column for each level, of labels that are a range or on the device."""
    if labels.on_host is None and labels.on_device is not None:
        return labels.on_device
    return range_column(device, labels.on_host, labels.on_device)


def _common_freq(each: Sequence[RowLabels]) -> Any:
    """Return the frequency of times that go on from each item to the next without a gap."""
    filled = [(it, it.on_device.num_rows()) for it in each if it.on_device is not None]
    filled = [(it, rows) for it, rows in filled if rows]
    freq = filled[0][0].freq if filled else each[0].freq
    if freq is None or any(it.freq != freq for it, _ in filled):
        return None
    for (before, rows), (after, _) in itertools.pairwise(filled):
        last, following = before.slice(rows - 1, 1), after.slice(0, 1)
        if last.to_index(pinned=False)[0] + freq != following.to_index(pinned=False)[0]:
            return None
    return freq
