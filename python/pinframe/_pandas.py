"""What pandas knows of a frame beyond its Arrow columns, and the metadata that carries it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ._arguments import REFUSALS, needed, warn

KEY = "pandas"
UNTYPED = {"pandas_type": "object", "numpy_type": "object", "metadata": None}

# The metadata as a whole, or one column's entry in it.
Metadata: TypeAlias = dict[str, Any]
Entry: TypeAlias = dict[str, Any]


class Note(NamedTuple):
    """What pandas knows of one column."""

    entry: Entry | None = None
    # The position of its label among the frame's. Without one, its name is its label.
    label: int | None = None
    # The level of the index that it shows, if it is no ordinary column.
    level: int | None = None

    def named(self, name: str) -> Note:
        """An ordinary column of the same dtype."""
        return Note(self.entry and self.entry | {"name": name, "field_name": name})

    def retyped(self) -> Note:
        return self._replace(entry=self.entry and self.entry | UNTYPED)


class Original(NamedTuple):
    """What a frame itself tells better than its metadata, in which labels are text."""

    labels: Any
    index_names: tuple[Hashable, ...]
    freq: Any
    attrs: dict[Hashable, Any]


@dataclass(frozen=True, eq=False)
class Header:
    """What all tables that come of one frame have in common."""

    metadata: Metadata
    original: Original | None = None

    @property
    def attrs(self) -> dict[Hashable, Any]:
        attrs = self.original.attrs if self.original else self.metadata.get("attributes")
        return attrs if isinstance(attrs, dict) else {}

    @property
    def column_entries(self) -> list[Entry]:
        """Those of the frame's columns, in the order of its labels."""
        index = set(stored_levels(self.metadata))
        return [entry for entry in self.metadata["columns"] if field_of(entry) not in index]

    @property
    def has_text_labels(self) -> bool:
        levels = self.metadata.get("column_indexes", [])
        return len(levels) < 2 and all(it.get("pandas_type") == "unicode" for it in levels)

    @cached_property
    def labels(self) -> Any:
        """The frame's labels of its columns, as a pandas index."""
        if self.original:
            return self.original.labels
        return _parsed_labels(self.column_entries, self.metadata.get("column_indexes", []))


def _parsed_labels(entries: list[Entry], levels: list[dict[str, Any]]) -> Any:
    """pyarrow reads the labels of a table without rows."""
    pandas, pyarrow = needed("pandas"), needed("pyarrow")
    names = [str(field_of(entry)) for entry in entries]
    # pyarrow would take the text "False" for True, and refuses categories and tuples as names.
    text = {"pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    kinds = [level.get("pandas_type") for level in levels]
    readable = [
        level | {"name": None} | (text if kind in ("bool", "categorical") else {})
        for level, kind in zip(levels, kinds, strict=True)
    ]
    columns = [{"name": it.get("name"), "field_name": field_of(it)} | UNTYPED for it in entries]
    metadata = {"index_columns": [], "column_indexes": readable, "columns": columns}
    schema = pyarrow.schema(dict.fromkeys(names, pyarrow.null()), {KEY: json.dumps(metadata)})
    try:
        labels = schema.empty_table().to_pandas().columns
    except (AssertionError, AttributeError, SyntaxError, *REFUSALS) as error:
        warn(f"pandas cannot restore the labels of the columns: {error!r}", UserWarning)
        return pandas.Index(names)
    if "bool" in kinds:
        arrays = [labels.get_level_values(at) for at in range(len(kinds))]
        arrays = [it == "True" if kinds[at] == "bool" else it for at, it in enumerate(arrays)]
        labels = pandas.MultiIndex.from_arrays(arrays) if kinds[1:] else pandas.Index(arrays[0])
    return labels.set_names([hashable(it.get("name")) for it in levels]) if levels else labels


def header_of(text: str | None) -> Header | None:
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
        and len({field_of(it) for it in metadata["columns"]}) == len(metadata["columns"])
    )
    return Header(metadata) if is_sound else None


def _is_list_of(is_item: Callable[[Any], bool], items: Any) -> bool:
    return isinstance(items, list) and all(map(is_item, items))


def _is_level(level: Any) -> bool:
    """A level is a column's name, or a range of int64."""
    if isinstance(level, str):
        return True
    try:
        numbers = range_of(level)
        return len(numbers) >= 0 and max(map(abs, (numbers.start, numbers.stop))) < 1 << 63
    except (KeyError, OverflowError, TypeError, ValueError):
        return False


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(field_of(entry), Hashable)


def field_of(entry: Entry) -> Any:
    return entry.get("field_name", entry.get("name"))


def range_of(level: dict[str, Any]) -> range:
    return range(level["start"], level["stop"], level["step"])


def range_level(numbers: range, name: object) -> dict[str, Any]:
    bounds = {"start": numbers.start, "stop": numbers.stop, "step": numbers.step}
    return {"kind": "range", "name": name} | bounds


def stored_levels(metadata: Metadata) -> list[str]:
    """The columns that hold levels of the index."""
    return [level for level in metadata["index_columns"] if isinstance(level, str)]


def level_name(entry: Entry) -> Hashable:
    """Older writers give an unnamed level the name of its column."""
    name = hashable(entry.get("name"))
    is_made_up = name == field_of(entry) and re.fullmatch(r"__index_level_\d+__", str(name))
    return None if is_made_up else name


def level_field(name: str | None, level: int, taken: list[str]) -> str:
    """The name of the column that holds a level of the index, as pyarrow chooses it."""
    while name is None or name in taken:
        name, level = f"__index_level_{level}__", level + 1
    return name


def hashable(name: Any) -> Hashable:
    """JSON makes lists of tuples."""
    if isinstance(name, list):
        return tuple(map(hashable, name))
    return name if isinstance(name, Hashable) else str(name)


def text_of(label: object) -> str:
    """A label as pyarrow names its column."""
    match label:
        case bytes():
            return label.decode(errors="replace")
        case tuple():
            return str(tuple(map(text_of, label)))
    return str(label)
