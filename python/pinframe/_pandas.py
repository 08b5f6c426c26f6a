"""pandas' metadata in an Arrow schema, and how it follows each call."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

from ._native import Dataset, Resident, Stream

Described = TypeVar("Described", Resident, Stream)

KEY = "pandas"
UNTYPED = {"pandas_type": "object", "numpy_type": "object", "metadata": None}


def read(text: str | bytes | None) -> dict[str, Any] | None:
    """Metadata that pandas did not write is left alone."""
    try:
        metadata = json.loads(text or "")
    except ValueError:
        return None
    is_sound = (
        isinstance(metadata, dict)
        and _is_list_of(_is_level, metadata.get("index_columns"))
        and _is_list_of(_is_entry, metadata.get("columns"))
        and _is_list_of(lambda it: isinstance(it, dict), metadata.get("column_indexes", []))
    )
    return metadata if is_sound else None


def _is_list_of(is_item: Callable[[Any], bool], items: Any) -> bool:
    return isinstance(items, list) and all(map(is_item, items))


def _is_level(level: Any) -> bool:
    """A column's name, or a range."""
    try:
        return isinstance(level, str) or len(range_of(level)) >= 0
    except (KeyError, OverflowError, TypeError, ValueError):
        return False


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(field_of(entry), Hashable)


def _edited(resident: Described, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> Described:
    metadata = read(resident.metadata(KEY))
    if metadata is None:
        return resident
    return resident.with_metadata(KEY, json.dumps(metadata | edit(metadata)))


def field_of(entry: dict[str, Any]) -> Any:
    return entry.get("field_name", entry.get("name"))


def index_columns(source: Resident | Dataset) -> set[str]:
    metadata = read(source.metadata(KEY))
    return {it for it in metadata["index_columns"] if isinstance(it, str)} if metadata else set()


def range_of(level: dict[str, Any]) -> range:
    return range(level["start"], level["stop"], level["step"])


def range_index(dataset: Dataset) -> range | None:
    levels = (read(dataset.metadata(KEY)) or {}).get("index_columns", [])
    return next((range_of(level) for level in levels if isinstance(level, dict)), None)


def _with_range(resident: Described, choose: Callable[[range], range | None]) -> Described:
    """A RangeIndex has no column, and is only in the metadata."""

    def follow(level: Any) -> list[Any]:
        if not isinstance(level, dict):
            return [level]
        kept = choose(range_of(level))
        if kept is None:
            return []
        return [level | {"start": kept.start, "stop": kept.stop, "step": kept.step}]

    def edit(metadata: dict[str, Any]) -> dict[str, Any]:
        return {"index_columns": [new for old in metadata["index_columns"] for new in follow(old)]}

    return _edited(resident, edit)


def without_range(resident: Resident) -> Resident:
    return with_labels(resident, None)


def sliced(resident: Resident, offset: int, rows_before: int) -> Resident:
    """A RangeIndex follows a slice, unless it was that of other rows to begin with."""
    rows = slice(offset, offset + resident.num_rows())
    return _with_range(
        resident, lambda labels: labels[rows] if len(labels) == rows_before else None
    )


def with_labels(resident: Described, labels: range | None) -> Described:
    """Another RangeIndex, or none, in place of one that it has."""
    return _with_range(resident, lambda _: labels)


def pruned(resident: Resident) -> Resident:
    """Forget the columns that are gone, so that a new one of the same name inherits nothing."""
    names = set(resident.names())

    def edit(metadata: dict[str, Any]) -> dict[str, Any]:
        levels = metadata["index_columns"]
        return {
            "columns": [it for it in metadata["columns"] if field_of(it) in names],
            "index_columns": [it for it in levels if isinstance(it, dict) or it in names],
        }

    return _edited(resident, edit)


def without_index(resident: Resident) -> Resident:
    """An index's columns become ordinary ones. A RangeIndex stays."""
    chosen = index_columns(resident).intersection(resident.names())

    def edit(metadata: dict[str, Any]) -> dict[str, Any]:
        return {"index_columns": [it for it in metadata["index_columns"] if isinstance(it, dict)]}

    resident = _edited(resident, edit)
    return renamed(resident, {name: name for name in chosen}) if chosen else resident


def retyped(resident: Described, names: Collection[str] | None = None) -> Described:
    """Forget the dtypes of these columns, or of all, which pyarrow would cast them back to."""

    def forget(entry: dict[str, Any]) -> dict[str, Any]:
        if names is not None and field_of(entry) not in names:
            return entry
        return entry | UNTYPED

    return _edited(resident, lambda metadata: {"columns": list(map(forget, metadata["columns"]))})


def renamed(resident: Resident, names: dict[str, str]) -> Resident:
    def rename(entry: dict[str, Any]) -> dict[str, Any]:
        new = names.get(field_of(entry))
        return entry if new is None else entry | {"name": new, "field_name": new}

    def edit(metadata: dict[str, Any]) -> dict[str, Any]:
        index = [
            names.get(it, it) if isinstance(it, str) else it for it in metadata["index_columns"]
        ]
        return {"columns": list(map(rename, metadata["columns"])), "index_columns": index}

    return relabelled(_edited(resident, edit))


def relabelled(resident: Resident) -> Resident:
    """Labels that were numbers or tuples become text, since a new one is."""

    def edit(metadata: dict[str, Any]) -> dict[str, Any]:
        levels = metadata.get("column_indexes", [])
        is_text = len(levels) == 1 and levels[0].get("pandas_type") == "unicode"
        return {} if is_text else {"column_indexes": []}

    return _edited(resident, edit)
