"""Giving the rows of a load the labels that they have in its source."""

from __future__ import annotations

import sys
from collections.abc import Collection
from dataclasses import dataclass, replace

from .. import _native
from .._arguments import warn
from .._errors import NoSuchColumnError
from .labels import RowLabels
from .metadata import METADATA_KEY, FrameInfo, RangeLevel, label_text
from .table import LabelledTable, attach

_ALL_ROWS = (0, sys.maxsize)


def _unfit_range(name: str) -> NoSuchColumnError:
    return NoSuchColumnError(
        f"{name!r} is a RangeIndex of pandas, which is not known to fit these rows"
    )


@dataclass
class SourceLabels:
    """The labels of a load's source. A `first_row` counts from the first row that was chosen.

    pandas stores a RangeIndex as its bounds, which stay the same when a table is sliced or a file
    is written in parts. So a range labels the rows only if it is known to be as long as the source.
    """

    info: FrameInfo | None
    # The names of the chosen columns, and the bounds of the chosen rows.
    columns: list[str] | None
    rows: tuple[int, int]
    # The length of the whole source, if it is known.
    source_rows: int | None
    # The source, if it is one of pinframe's own tables. Arrow does not carry all of its labels.
    source_table: LabelledTable | None = None
    # The names of the columns whose type the load changes.
    cast_names: Collection[str] = ()
    is_filtered: bool = False
    # The named ranges that the filter reads.
    filtered_ranges: Collection[str] = ()

    @property
    def is_numbered(self) -> bool:
        """Whether the labels need each row's position among the chosen ones, as a last column."""
        own = self.source_table.labels if self.source_table else self._ranges()
        return self.is_filtered and bool(own)

    @property
    def index_fields(self) -> list[str]:
        return self.info.index_fields if self.info else []

    def _ranges(self) -> list[RangeLevel]:
        levels = self.info.levels if self.info else []
        return [level for level in levels if isinstance(level, RangeLevel)]

    def _range_columns(self) -> dict[str, range]:
        """Return the columns that `attach` makes of named ranges."""
        named = {label_text(it.name): it.numbers for it in self._ranges() if it.name is not None}
        stored = self.info.entries if self.info else {}
        return {name: numbers for name, numbers in named.items() if name not in stored}

    def fields_to_read(self, available: list[str]) -> list[str] | None:
        """Return the chosen columns that the source stores, followed by the levels of its index."""
        if self.columns is None:
            return None
        levels = set(available).intersection(self.index_fields).difference(self.columns)
        ranges = self._range_columns()
        return [name for name in self.columns if name not in ranges] + sorted(levels)

    def with_ranges(
        self, condition: _native.Expr, available: list[str], is_whole: bool
    ) -> _native.Expr:
        """Return a filter that computes the named ranges that it reads from its rows' positions."""
        ranges = self._range_columns()
        self.filtered_ranges = set(ranges).intersection(condition.names()).difference(available)
        # Only a whole load learns a reader's length before it hands out any row.
        if not (self.source_rows is None and is_whole and self.rows == _ALL_ROWS):
            self._check_ranges_fit()
        for name in self.filtered_ranges:
            numbers = ranges[name][self.rows[0] :] or range(0)
            step = numbers.step if len(numbers) > 1 else 0
            condition = condition.with_range(name, numbers.start, step)
        return condition

    def _check_ranges_fit(self) -> None:
        for name in self.filtered_ranges:
            if len(self._range_columns()[name]) != self.source_rows:
                raise _unfit_range(name)

    def note_end(self, rows_read: int | None) -> None:
        """Learn a reader's length, once the load has ended after reading this many rows."""
        if self.source_rows is None and self.rows == _ALL_ROWS:
            self.source_rows = rows_read
        self._check_ranges_fit()

    def warn_of_lost_range(self) -> None:
        for name, numbers in self._range_columns().items():
            if not self.source_table and len(numbers) != self.source_rows:
                warn(
                    f"the index {name!r} is left out: pandas stored it as a range, "
                    "which is not known to fit these rows",
                    UserWarning,
                )

    def _cut(self, level: RangeLevel, first_row: int, rows: int, length: int | None) -> RangeLevel:
        """Return some rows of a range, or their positions in the source if it does not fit that."""
        if len(level.numbers) != length:
            level = RangeLevel(None, range(sys.maxsize))
        return RangeLevel(level.name, level.numbers[self.rows[0] + first_row :][: max(rows, 0)])

    def label(self, native: _native.Resident, first_row: int) -> LabelledTable:
        """Label loaded rows, and leave just the chosen columns."""
        rows, kept = native.num_rows(), None
        if self.is_numbered:
            width = native.num_columns() - 1
            native, kept = native.project(range(width)), native.project([width])
            first_row, rows = 0, sys.maxsize
        if self.source_table:
            table = self._label_from_table(self.source_table, native, first_row, kept)
        elif self.info:
            length = self.source_rows
            levels = [
                level if isinstance(level, str) else self._cut(level, first_row, rows, length)
                for level in self.info.levels
            ]
            table = attach(native, self.info, levels=levels, keep=self.columns or (), kept=kept)
            if self.is_filtered and table.labels:
                # Filtered times are no longer evenly spaced.
                table = table._replace(labels=replace(table.labels, freq=None))
        else:
            return LabelledTable.plain(native)

        names = table.handle.names()
        pairs = zip(table.columns, names, strict=True)
        columns = tuple(it.without_dtype() if name in self.cast_names else it for it, name in pairs)
        table = table._replace(columns=columns)
        if self.columns is None:
            return table
        positions = {name: position for position, name in enumerate(names)}
        if missing := [name for name in self.columns if name not in positions]:
            raise _unfit_range(missing[0])
        return table.project([positions[name] for name in self.columns])

    def _label_from_table(
        self,
        source: LabelledTable,
        native: _native.Resident,
        first_row: int,
        kept: _native.Resident | None,
    ) -> LabelledTable:
        start = min(self.rows[0] + first_row, source.handle.num_rows())
        rows = source.handle.num_rows() - start if kept else native.num_rows()
        labels = source.labels and source.labels.slice(start, rows)
        if labels and labels.on_device and labels.on_device.device != native.device:
            labels = replace(labels, on_device=labels.on_device.copy_to(native.device))
        if labels and kept:
            taken = labels.on_device.take(kept) if labels.on_device else kept
            labels = replace(labels, on_device=taken, freq=None)
        by_name = dict(zip(source.handle.names(), source.columns, strict=True))
        columns = tuple(by_name[name] for name in native.names())
        handle = native.with_metadata(METADATA_KEY, None) if self.info else native
        return LabelledTable(handle, columns, source.info, labels)

    def stream_schema(
        self, empty: _native.Resident, first_row: int, chosen_rows: int | None
    ) -> _native.Resident:
        """Return an empty table whose metadata describes all remaining rows, for a stream."""
        table, ranges = self.label(empty, first_row), self._ranges()
        if not ranges or table.labels is None or table.labels.on_device:
            return table.exported()
        (start, stop), length = self.rows, self.source_rows
        if length is None and self.rows == _ALL_ROWS:
            # This guess is safe, since a consumer uses the range only if it gets that many rows.
            length = len(ranges[0].numbers)
        if length is not None:
            chosen_rows = min(stop, length) - start
        elif chosen_rows is None and stop != sys.maxsize:
            chosen_rows = stop - start
        if chosen_rows is None:
            return table._replace(labels=None).exported()
        level = self._cut(ranges[0], first_row, chosen_rows - first_row, length)
        return table._replace(labels=RowLabels((level.name,), level.numbers)).exported()
