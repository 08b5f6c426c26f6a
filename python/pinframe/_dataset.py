"""A load's source once it is open, and the labels that its rows have if pandas wrote it."""

from __future__ import annotations

import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from . import _native, _pandas
from ._arguments import is_instance, warn
from ._errors import NoSuchColumnError
from ._from_pandas import snapshot
from ._inputs import Files, stream_or_files
from ._labelled import Labelled, arrived
from ._labels import Labels
from ._pandas import KEY, Header
from ._readers import Reader
from ._table import Table

Bounds = tuple[int, int]
ALL_ROWS = (0, sys.maxsize)


class FileOptions(NamedTuple):
    """The arguments of a load that concern only files."""

    dataset: str | None
    block: list[Bounds] | None
    partitions: bool
    int96_nanoseconds: bool
    allow_unterminated: bool


class Dataset:
    """Chosen columns and rows of a source. `native` is loaded once, and the methods finish that."""

    def __init__(
        self,
        source: Any,
        columns: list[str] | None,
        rows: Bounds,
        options: FileOptions,
    ) -> None:
        self._columns, self._rows, self._options = columns, rows, options
        self._reader: Reader | None = None
        self._header: Header | None = None
        # The whole source has this many rows, if that is known.
        self._all_rows: int | None = None
        self._snapshot = None
        # The source, if it is a table of pinframe's own. Arrow does not carry all of its labels.
        self._own: Labelled | None = None
        self.cast_names: Collection[str] = ()
        source = stream_or_files(source, columns)
        self.is_stream = not isinstance(source, Files)
        self.native = self._open_stream(source) if self.is_stream else self._open_files(source)
        self.num_rows = self.native.num_rows
        for warning in self.native.warnings:
            warn(warning, UserWarning)

    def _open_stream(self, source: Any) -> _native.Dataset:
        if is_pandas := is_instance(source, "pandas", "DataFrame", "Series"):
            # Arrow shares the frame's numbers, and later batches are read after the call.
            source = self._snapshot = snapshot(source)
        if isinstance(source, Table):
            self._own = source._rows
        if is_pandas or self._own or is_instance(source, "pyarrow", "Table", "RecordBatch"):
            self._all_rows = len(source)
        self._reader = reader = Reader(source)
        self._header = reader.header
        # The index's levels are read beside any columns. A range is made later.
        if (names := self._columns) is not None:
            levels = set(reader.source.names()).intersection(self.index_columns).difference(names)
            names = [it for it in names if it != self._range_column] + sorted(levels)
        return _native.open_dataset(reader.source, names, self._rows, self._options)

    def _open_files(self, files: Files) -> _native.Dataset:
        opened = _native.open_dataset(files, self._columns, self._rows, self._options)
        self._header, self._all_rows = _pandas.header_of(opened.metadata(KEY)), opened.all_rows
        return opened

    @property
    def index_columns(self) -> list[str]:
        return _pandas.stored_levels(self._header.metadata) if self._header else []

    @property
    def _range(self) -> dict[str, Any] | None:
        return _range_in(self._header)

    @property
    def _range_column(self) -> str | None:
        return _column_of_range(self._header)

    def _length(self, end: int | None) -> int | None:
        """That of the whole source. A reader tells it only by where its rows `end`."""
        return end if end is not None and self._rows == ALL_ROWS else self._all_rows

    def warn_of_lost_range(self, loaded_rows: int | None = None) -> None:
        if self._range is None or self._range_column is None or self._own:
            return
        if len(_pandas.range_of(self._range)) != self._length(loaded_rows):
            warn(
                f"the index {self._range_column!r} is left out: pandas stored it as a range, "
                "which is not known to fit these rows",
                UserWarning,
            )

    def reading(self) -> AbstractContextManager[None]:
        return self._reader.reading() if self._reader else nullcontext()

    def release(self) -> None:
        """Let go of the source."""
        self._snapshot = None

    def batch(self, native: _native.Resident, first_row: int) -> Labelled:
        """Some of the chosen rows."""
        return self._finished(native, first_row, self._all_rows)

    def rest(self, native: _native.Resident, first_row: int) -> Labelled:
        """The chosen rows from this one to the last."""
        return self._finished(native, first_row, self._length(first_row + native.num_rows()))

    def template(self, empty: _native.Resident, first_row: int) -> Labelled:
        """A table without rows that has the range of all that remain, if that can be told."""
        table, all_rows = self.batch(empty, first_row), self._all_rows
        if not self._range or not table.labels or table.labels.stored:
            return table
        if all_rows is None and self._rows == ALL_ROWS:
            # A consumer takes the range only if it gets that many rows.
            all_rows = len(_pandas.range_of(self._range))
        start, stop = self._rows
        end = self.num_rows if all_rows is None else max(min(stop, all_rows) - start, 0)
        if end is None and stop == sys.maxsize:
            return replace(table, labels=None)
        level = self._range_of(
            first_row, (stop - start if end is None else end) - first_row, all_rows
        )
        labels = level and Labels((_pandas.hashable(level["name"]),), _pandas.range_of(level))
        return replace(table, labels=labels or None)

    def _range_of(self, first_row: int, rows: int, all_rows: int | None) -> dict[str, Any] | None:
        """The level of the index for these of the chosen rows, if the source has a range."""
        if (level := self._range) is None:
            return None
        numbers, name = _pandas.range_of(level), level.get("name")
        if len(numbers) != all_rows:
            # A table that was sliced, or a file that was written in parts, has other rows' range.
            numbers, name = range(sys.maxsize), None
        return _pandas.range_level(numbers[self._rows[0] + first_row :][: max(rows, 0)], name)

    def _with_labels(
        self, native: _native.Resident, first_row: int, all_rows: int | None
    ) -> Labelled | None:
        start, rows = self._rows[0] + first_row, native.num_rows()
        if (own := self._own) is not None:
            notes = dict(zip(own.handle.names(), own.notes, strict=True))
            labels = own.labels and own.labels.slice(min(start, own.handle.num_rows()), rows)
            if labels and labels.stored and labels.stored.device != native.device:
                labels = replace(labels, stored=labels.stored.copy_to(native.device))
            native = native.with_metadata(KEY, None) if self._header else native
            return Labelled(native, tuple(notes[it] for it in native.names()), own.header, labels)
        if self._header is None:
            return None
        made = self._range_of(first_row, rows, all_rows)
        levels = [
            it if isinstance(it, str) else made for it in self._header.metadata["index_columns"]
        ]
        return arrived(native, self._header, levels=levels, shown=self._columns or ())

    def _finished(self, native: _native.Resident, first_row: int, all_rows: int | None) -> Labelled:
        if (table := self._with_labels(native, first_row, all_rows)) is None:
            return Labelled.plain(native)
        names = table.handle.names()
        pairs = zip(table.notes, names, strict=True)
        notes = tuple(note.retyped() if name in self.cast_names else note for note, name in pairs)
        table = replace(table, notes=notes)
        if self._columns is None:
            return table
        positions = {name: position for position, name in enumerate(names)}
        if missing := [name for name in self._columns if name not in positions]:
            raise NoSuchColumnError(
                f"{missing[0]!r} is a RangeIndex of pandas, which is not known to fit these rows"
            )
        return table.project([positions[name] for name in self._columns])


def _range_in(header: Header | None) -> dict[str, Any] | None:
    levels = header.metadata["index_columns"] if header else []
    return next((level for level in levels if not isinstance(level, str)), None)


def _column_of_range(header: Header | None) -> str | None:
    """The name of a range that arrives as a column."""
    if not header or not (level := _range_in(header)) or level.get("name") is None:
        return None
    name = _pandas.text_of(_pandas.hashable(level["name"]))
    return None if name in map(_pandas.field_of, header.metadata["columns"]) else name
