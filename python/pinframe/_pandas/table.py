"""Columns on a device together with what pandas knows of them, kept in step by each call."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import _native
from .._errors import InputError, WrongTypeError
from .labels import BY_POSITION, RowLabels
from .metadata import (
    METADATA_KEY,
    NO_DTYPE,
    ColumnInfo,
    FrameInfo,
    Level,
    RangeLevel,
    category_parameters,
    field_name,
    level_entry,
)

_Operation = Callable[[_native.Resident], _native.Resident]


class LabelledTable(NamedTuple):
    """The handle's schema has no pandas metadata. `attach` reads it, and `exported` writes it."""

    handle: _native.Resident
    columns: tuple[ColumnInfo, ...]
    info: FrameInfo | None = None
    labels: RowLabels | None = None

    @classmethod
    def plain(cls, handle: _native.Resident) -> LabelledTable:
        """Wrap columns that pandas knows nothing of."""
        return cls(handle, (ColumnInfo(),) * handle.num_columns())

    @classmethod
    def from_columns(
        cls, device: _native.Device, columns: Mapping[str, LabelledTable]
    ) -> LabelledTable:
        """Join single columns. All that have labels must have the same ones."""
        labels = None
        for name, column in columns.items():
            labels = labels or column.labels
            if labels and column.labels and not labels.equals(column.labels):
                problem = "its index is not that of the columns before it"
                raise InputError(f"the column {name!r}: {problem}; {BY_POSITION}")
        handles = [column.handle.with_names([name]) for name, column in columns.items()]
        infos = tuple(column.columns[0].as_ordinary(name) for name, column in columns.items())
        return cls(_native.side_by_side(device, handles).without_metadata(), infos, None, labels)

    def data_positions(self) -> list[int]:
        """Return the positions of the columns that are not levels of the index."""
        return [position for position, column in enumerate(self.columns) if column.level is None]

    def _level_positions(self) -> dict[int, int]:
        """Return the position of each level of the index that is also a column."""
        return {it.level: at for at, it in enumerate(self.columns) if it.level is not None}

    def with_handle(self, handle: _native.Resident) -> LabelledTable:
        """Describe the same rows and columns in other memory."""
        return LabelledTable(handle, self.columns, self.info, self.labels)

    def with_same_labels(self, handle: _native.Resident) -> LabelledTable:
        """Wrap other columns for the same rows, which keep their labels."""
        return self.plain(handle)._replace(labels=self.labels)

    def project(self, positions: Sequence[int]) -> LabelledTable:
        columns = tuple(self.columns[position] for position in positions)
        return LabelledTable(self.handle.project(positions), columns, self.info, self.labels)

    def select(self, positions: Sequence[int]) -> LabelledTable:
        """Project, and make each chosen level an ordinary column. It still labels the rows."""
        handle = self.handle.project(positions)
        pairs = zip((self.columns[at] for at in positions), handle.names(), strict=True)
        columns = tuple(it if it.level is None else it.as_ordinary(name) for it, name in pairs)
        return LabelledTable(handle, columns, self.info, self.labels)

    def rename(self, new_names: Mapping[int, str]) -> LabelledTable:
        names, columns, labels = self.handle.names(), list(self.columns), self.labels
        for position, name in new_names.items():
            level = columns[position].level
            names[position] = name
            columns[position] = columns[position].as_ordinary(name)._replace(level=level)
            if labels and level is not None:
                labels = labels.with_name(level, name)
        return LabelledTable(self.handle.with_names(names), tuple(columns), self.info, labels)

    def with_column(self, name: str, column: LabelledTable, old: int | None) -> LabelledTable:
        """Add a column, or put it in place of the one at `old`. Its own labels are dropped."""
        width, added = len(self.columns), column.columns[0].as_ordinary(name)
        order = [position for position in range(width) if position != old]
        if old is not None and self.columns[old].level is None:
            order.insert(old, width)
            added = added._replace(label=self.columns[old].label)
        else:
            # A level of that name loses its column, and stays in the labels.
            order.append(width)
        handles = [self.handle, column.handle.with_names([name])]
        handle = _native.side_by_side(self.handle.device, handles)
        return LabelledTable(handle, (*self.columns, added), self.info, self.labels).project(order)

    def with_values(
        self, groups: Sequence[tuple[Sequence[int], _native.Resident]]
    ) -> LabelledTable:
        """Replace the columns at each group's positions. A level changes with its column."""
        handle, columns, labels = self.handle.replace(groups), list(self.columns), self.labels
        for positions, new in groups:
            old_types = self.handle.project(positions).types()
            for position, old_type, new_type in zip(positions, old_types, new.types(), strict=True):
                if old_type != new_type:
                    columns[position] = columns[position].without_dtype()
                column = columns[position]
                if labels and column.level is not None:
                    labels = labels.with_level(
                        column.level, handle.project([position]), column.entry
                    )
        return LabelledTable(handle, tuple(columns), self.info, labels)

    def slice(self, offset: int, length: int) -> LabelledTable:
        labels = self.labels and self.labels.slice(offset, length)
        return LabelledTable(self.handle.slice(offset, length), self.columns, self.info, labels)

    def apply(self, operation: _Operation) -> LabelledTable:
        """Run one native call on the columns and on the labels that are on the device."""
        labels, width = self.labels, len(self.columns)
        if labels is None or labels.on_device is None:
            return self.with_handle(operation(self.handle))
        handle, positions = self.handle_with_each_level()
        result = operation(handle)
        labels = replace(labels, on_device=result.project(positions))
        return LabelledTable(result.project(range(width)), self.columns, self.info, labels)

    def handle_with_each_level(self) -> tuple[_native.Resident, list[int]]:
        """Return the columns with the labels on the device, and the position of each level.

        A level that is also a column is there only once.
        """
        labels, width = self.labels, len(self.columns)
        if labels is None or labels.on_device is None:
            return self.handle, []
        levels = range(labels.on_device.num_columns())
        positions = self._level_positions() if labels.on_host is None else {}
        hidden = [level for level in levels if level not in positions]
        positions |= {level: width + rank for rank, level in enumerate(hidden)}
        handle = self.handle_with_labels(hidden) if hidden else self.handle
        return handle, [positions[level] for level in levels]

    def gather(
        self, operation: _Operation, positions: Callable[[], _native.Resident]
    ) -> LabelledTable:
        """Apply a take or a filter. Labels on the host need the `positions` of the chosen rows."""
        result = self.apply(operation)
        if (labels := result.labels) is None:
            return result
        labels = replace(labels, on_device=labels.on_device or positions(), freq=None)
        return result._replace(labels=labels)

    def positions_in(self, column: LabelledTable) -> Any:
        """Return the positions that align a column with these rows, or None if it needs none."""
        return self.labels.positions_in(column.labels) if self.labels and column.labels else None

    def handle_with_labels(self, levels: Sequence[int] | None = None) -> _native.Resident:
        """Return the columns followed by the labels on the device, or by some levels of those."""
        if self.labels is None or (labels := self.labels.on_device) is None:
            return self.handle
        labels = labels if levels is None else labels.project(levels)
        return _native.side_by_side(self.handle.device, [self.handle, labels])

    def handle_without_periods(self) -> _native.Resident:
        """Return the columns, for a call that would mistake categories of periods for integers."""
        for position, column in enumerate(self.columns):
            if column.entry and "freq" in category_parameters(column.entry):
                name = self.handle.names()[position]
                raise WrongTypeError(
                    f"the column {name!r} has categories of periods, which only pandas can read"
                )
        return self.handle

    @property
    def export_loses_labels(self) -> bool:
        """Whether some labels are neither a column nor a range, so that Arrow cannot carry them."""
        if self.labels is None or self.labels.as_range is not None:
            return False
        return len(self._level_positions()) < len(self.labels.names)

    def exported(self) -> _native.Resident:
        """Return the columns with pandas' metadata in their schema."""
        # A column that is there twice has one entry.
        entries = {field_name(it.entry): it.entry for it in self.columns if it.entry}
        if not (self.info or self.labels or entries):
            return self.handle
        names = self.handle.names()
        index: list[Any] = [names[at] for _, at in sorted(self._level_positions().items())]
        if not index and self.labels and (numbers := self.labels.as_range) is not None:
            name = self.labels.names[0]
            index = [RangeLevel(name if isinstance(name, str) else None, numbers).to_json()]
        metadata = self.info.metadata if self.info else {"column_indexes": []}
        metadata = metadata | {"index_columns": index, "columns": list(entries.values())}
        # pyarrow would fail to read a new column's name as a number or a tuple.
        kinds = [level.get("pandas_type") for level in metadata.get("column_indexes", [])]
        if kinds not in ([], ["unicode"]) and any(
            column.label is None and column.level is None for column in self.columns
        ):
            metadata["column_indexes"] = []
        return self.handle.with_metadata(METADATA_KEY, json.dumps(metadata))


def attach(
    handle: _native.Resident,
    info: FrameInfo | None = None,
    *,
    levels: list[Level] | None = None,
    keep: Collection[str] = (),
    kept: _native.Resident | None = None,
) -> LabelledTable:
    """Move pandas' metadata out of a new table's schema, and turn its index into row labels.

    Args:
        info: By default it is parsed from the schema.
        levels: The levels of the index for these rows. By default those of `info`.
        keep: The names of columns that stay, even if they only hold row numbers.
        kept: If the rows were filtered, their positions in the levels that are ranges.
    """
    info = info or FrameInfo.parse(handle.metadata(METADATA_KEY))
    if info is None:
        return LabelledTable.plain(handle)
    handle = handle.with_metadata(METADATA_KEY, None)
    names, rows = handle.names(), handle.num_rows()
    columns = [ColumnInfo(info.entries.get(name), info.label_positions.get(name)) for name in names]
    if (index := info.host_index) is not None:
        labels = RowLabels(tuple(index.names), index, origin=info)
        return LabelledTable(handle, tuple(columns), info, labels)

    # A table that was sliced or narrowed in pyarrow still has the metadata of the whole frame.
    levels = [
        level
        for level in (info.levels if levels is None else levels)
        if (
            names.count(level) == 1
            if isinstance(level, str)
            else kept or len(level.numbers) == rows
        )
    ]
    if not levels:
        return LabelledTable(handle, tuple(columns), info)
    level_names = tuple(map(info.name_of, levels))
    numbers = levels[0].numbers if len(levels) == 1 and not isinstance(levels[0], str) else None
    labels = RowLabels(info.level_names or level_names, numbers, origin=info, freq=info.freq)
    if kept and numbers is not None:
        labels = replace(labels, on_device=kept)
    if numbers is not None and level_names[0] is None:
        return LabelledTable(handle, tuple(columns), info, labels)

    # Every level gets a column, so that other libraries see it.
    positions = []
    for rank, level in enumerate(levels):
        if isinstance(level, str):
            entry = info.entries.get(level) or {"name": level, "field_name": level} | NO_DTYPE
        else:
            entry = level_entry(level.name, rank, names) | NO_DTYPE
            handle = _append_range(handle, entry["field_name"], level.numbers, kept)
            names.append(entry["field_name"])
            columns.append(ColumnInfo())
        positions.append(names.index(field_name(entry)))
        columns[positions[-1]] = ColumnInfo(entry, level=rank)
    stored = handle.project(positions)
    if numbers is None:
        entries = tuple(columns[position].entry for position in positions)
        labels = replace(labels, on_device=stored, entries=entries)

    # Unnamed integers only number the rows, so they stay labels and are no column.
    row_numbers = {
        position
        for position, name, dtype in zip(positions, level_names, stored.types(), strict=True)
        if name is None and dtype.startswith(("int", "uint")) and names[position] not in keep
    }
    table = LabelledTable(handle, tuple(columns), info, labels)
    return table.project([at for at in range(len(names)) if at not in row_numbers])


def _append_range(
    handle: _native.Resident, name: str, numbers: range, kept: _native.Resident | None
) -> _native.Resident:
    column = range_column(handle.device, numbers, kept)
    return _native.side_by_side(handle.device, [handle, column.with_names([name])])


def range_column(
    device: _native.Device, numbers: range, kept: _native.Resident | None
) -> _native.Resident:
    """Return a column of a range's numbers, or only of those at the `kept` positions."""
    # The step of a range with one number need not fit int64.
    step = numbers.step if len(numbers) > 1 else 0
    if not kept:
        return _native.Importer(device, True, False).range(numbers.start, step, len(numbers))
    # A take leaves positions of whichever integer type it was given.
    positions = kept.with_names([""]).cast("int64", False)
    scaled = _native.Expr.column("").binary("*", _native.Expr.literal(step))
    return scaled.binary("+", _native.Expr.literal(numbers.start)).evaluate(positions)
