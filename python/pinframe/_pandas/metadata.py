"""The JSON that pandas stores in an Arrow schema, and what pinframe keeps of it.

pandas' developer guide describes the format, under "Storing pandas DataFrame objects in Apache
Parquet format".
"""

from __future__ import annotations

import json
import re
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

METADATA_KEY = "pandas"

# An entry is one item of the metadata's "columns". It has a column's label and dtype.
Entry: TypeAlias = dict[str, Any]
NO_DTYPE: Entry = {"pandas_type": "object", "numpy_type": "object", "metadata": None}

_IMPLIED_DTYPES = re.compile(
    r"(u?int|float)\d+|bool|object|str|(datetime64|timedelta64|period|interval)\b.*"
)


class RangeLevel(NamedTuple):
    """A level of the index that pandas stores as its bounds alone, with no column."""

    name: Hashable
    numbers: range

    def to_json(self) -> dict[str, Any]:
        bounds = {key: getattr(self.numbers, key) for key in ("start", "stop", "step")}
        return {"kind": "range", "name": self.name} | bounds


# Any other level is known by the name of the Arrow field that holds it.
Level: TypeAlias = RangeLevel | str


class ColumnInfo(NamedTuple):
    """What pandas knows of one column."""

    entry: Entry | None = None
    # The position of its label among the frame's column labels. Otherwise its name is its label.
    label: int | None = None
    # The level of the index that the column holds, unless it is an ordinary column.
    level: int | None = None

    def as_ordinary(self, name: str) -> ColumnInfo:
        """Describe an ordinary column that has this name and the same dtype."""
        return ColumnInfo(self.entry and self.entry | {"name": name, "field_name": name})

    def without_dtype(self) -> ColumnInfo:
        return self._replace(entry=self.entry and self.entry | NO_DTYPE)


class FrameInfo:
    """What pandas knows of a whole frame. All tables that derive from the frame share it."""

    # The metadata has labels and names only as text, and no frequency. So `to_arrow` sets these
    # from the frame itself. For other sources, `to_pandas` parses the column labels on first use.
    column_labels: Any = None
    level_names: tuple[Hashable, ...] | None = None
    freq: Any = None
    # The index of a Series that becomes a `Column`. It stays on the host.
    host_index: Any = None

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.metadata = metadata
        self.attrs = attrs if isinstance(attrs := metadata.get("attributes"), dict) else {}
        self.levels = [_parse_level(level) for level in metadata["index_columns"]]
        self.index_fields = [level for level in self.levels if isinstance(level, str)]
        self.entries = {field_name(entry): entry for entry in metadata["columns"]}
        data_fields = [name for name in self.entries if name not in self.index_fields]
        self.label_positions = {name: position for position, name in enumerate(data_fields)}

    @classmethod
    def parse(cls, text: str | None) -> FrameInfo | None:
        """Return None for metadata that pandas cannot have written, which is then left alone."""
        if not text:
            return None
        try:
            metadata = json.loads(text)
            info = cls(metadata)
            ranges = [level.numbers for level in info.levels if isinstance(level, RangeLevel)]
            label_levels = metadata.get("column_indexes", [])
            lists = (metadata["index_columns"], metadata["columns"], label_levels)
            is_valid = (
                all(isinstance(items, list) for items in lists)
                and all(isinstance(level, dict) for level in label_levels)
                and all(max(len(it), abs(it.start), abs(it.stop)) < 1 << 63 for it in ranges)
                and len(info.entries) == len(metadata["columns"])
            )
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            return None
        return info if is_valid else None

    def name_of(self, level: Level) -> Hashable:
        if isinstance(level, RangeLevel):
            return level.name
        name = parse_name(self.entries[level].get("name")) if level in self.entries else level
        # Older writers give an unnamed level the name of its field.
        return None if name == level and re.fullmatch(r"__index_level_\d+__", level) else name


def _parse_level(level: Any) -> Level:
    if isinstance(level, str):
        return level
    numbers = range(level["start"], level["stop"], level["step"])
    return RangeLevel(parse_name(level.get("name")), numbers)


def parse_name(name: Any) -> Hashable:
    """Restore a name from JSON, which stores a tuple as a list."""
    if isinstance(name, list):
        return tuple(map(parse_name, name))
    return name if isinstance(name, Hashable) else str(name)


def is_implied_dtype(name: str) -> bool:
    """Whether the dtype that an entry names follows from the Arrow type alone."""
    return bool(_IMPLIED_DTYPES.fullmatch(name)) and not name.endswith("[pyarrow]")


def field_name(entry: Entry) -> Any:
    return entry.get("field_name", entry.get("name"))


def label_text(label: object) -> str:
    """Return the name that pyarrow gives to the column with this label."""
    match label:
        case bytes():
            return label.decode(errors="replace")
        case tuple():
            return str(tuple(map(label_text, label)))
    return str(label)


def level_entry(name: Hashable, level: int, taken: list[str]) -> Entry:
    """Name the field for a level of the index as pyarrow does, avoiding names that are taken."""
    field = text = None if name is None else label_text(name)
    while field is None or field in taken:
        field = f"__index_level_{level}__"
        level += 1
    return {"name": text, "field_name": field}


def category_parameters(entry: Entry | None) -> dict[str, str]:
    """Return what `categories.encode` added to an entry, if anything."""
    details = entry and entry.get("metadata")
    return (details.get("categories") or {}) if isinstance(details, dict) else {}
