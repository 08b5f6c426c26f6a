"""Columns on a device together with what pandas knows of them, which follows each call."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from . import _categories, _native, _pandas
from ._errors import WrongTypeError
from ._labels import Labels
from ._pandas import KEY, Header, Note

_Move = Callable[[_native.Resident], _native.Resident]


@dataclass(frozen=True, slots=True)
class Labelled:
    """pandas' metadata is read once on arrival and written on the way out, so `handle` has none."""

    handle: _native.Resident
    # There is one for each column.
    notes: tuple[Note, ...]
    header: Header | None = None
    labels: Labels | None = None

    @classmethod
    def plain(cls, handle: _native.Resident) -> Labelled:
        return cls(handle, (Note(),) * handle.num_columns())

    def project(self, positions: Sequence[int]) -> Labelled:
        notes = tuple(self.notes[position] for position in positions)
        return Labelled(self.handle.project(positions), notes, self.header, self.labels)

    def select(self, positions: Sequence[int]) -> Labelled:
        """A chosen level of the index is an ordinary column from here on, and still a label."""
        chosen = self.project(positions)
        pairs = zip(chosen.notes, chosen.handle.names(), strict=True)
        notes = tuple(note if note.level is None else note.named(name) for note, name in pairs)
        return replace(chosen, notes=notes)

    def renamed(self, names: dict[int, str]) -> Labelled:
        all_names, notes, labels = self.handle.names(), list(self.notes), self.labels
        for position, name in names.items():
            level = notes[position].level
            all_names[position] = name
            notes[position] = notes[position].named(name)._replace(level=level)
            if labels and level is not None:
                labels = labels.renamed(level, name)
        return Labelled(self.handle.with_names(all_names), tuple(notes), self.header, labels)

    def beside(self, others: Sequence[Labelled]) -> Labelled:
        """With the columns of the others, whose labels are left out."""
        handles = [self.handle, *(other.handle for other in others)]
        notes = self.notes + tuple(note for other in others for note in other.notes)
        return replace(self, handle=_native.side_by_side(self.handle.device, handles), notes=notes)

    def replaced(self, groups: Sequence[tuple[Sequence[int], _native.Resident]]) -> Labelled:
        """With new values for some columns. A level of the index changes with its column."""
        handle, notes, labels = self.handle.replace(groups), list(self.notes), self.labels
        for positions, new in groups:
            types = zip(self.handle.project(positions).types(), new.types(), strict=True)
            for position, (old_type, new_type) in zip(positions, types, strict=True):
                note = notes[position]
                notes[position] = note = note if old_type == new_type else note.retyped()
                if labels and note.level is not None:
                    labels = labels.with_level(note.level, handle.project([position]), note.entry)
        return Labelled(handle, tuple(notes), self.header, labels)

    def slice(self, offset: int, length: int) -> Labelled:
        labels = self.labels and self.labels.slice(offset, length)
        return Labelled(self.handle.slice(offset, length), self.notes, self.header, labels)

    def chosen(self, choose: _Move, positions: Callable[[], _native.Resident]) -> Labelled:
        """Other rows. A range has no column for `choose` to move, so it needs their `positions`."""
        moved = self.moved(choose)
        if (labels := moved.labels) is None:
            return moved
        stored = labels.stored or positions()
        return replace(moved, labels=replace(labels, stored=stored, freq=None))

    def moved(self, move: _Move) -> Labelled:
        """The columns and the stored labels after one call on all of them."""
        labels, width = self.labels, len(self.notes)
        if labels is None or labels.stored is None:
            return replace(self, handle=move(self.handle))
        # A level that is also a column moves once.
        places = self._shown_levels() if labels.numbers is None else {}
        hidden = [level for level in range(len(labels.names)) if level not in places]
        places |= {level: width + rank for rank, level in enumerate(hidden)}
        whole = move(self.with_labels(hidden) if hidden else self.handle)
        stored = whole.project([places[level] for level in range(len(labels.names))])
        labels = replace(labels, stored=stored)
        return Labelled(whole.project(range(width)), self.notes, self.header, labels)

    def with_labels(self, levels: Sequence[int] | None = None) -> _native.Resident:
        """The columns, and after them these stored levels or all."""
        if self.labels is None or (stored := self.labels.stored) is None:
            return self.handle
        stored = stored if levels is None else stored.project(levels)
        return _native.side_by_side(self.handle.device, [self.handle, stored])

    @property
    def hides_labels(self) -> bool:
        """Whether it has labels that Arrow's interfaces cannot carry."""
        labels = self.labels
        if labels is None or labels.as_range is not None:
            return False
        return len(self._shown_levels()) < len(labels.names)

    def without_periods(self) -> _native.Resident:
        """The columns, for a call that would take categories of periods for their ordinals."""
        for position, note in enumerate(self.notes):
            if _categories.are_periods(note.entry):
                name = self.handle.names()[position]
                raise WrongTypeError(
                    f"the column {name!r} has categories of periods, which only pandas can read"
                )
        return self.handle

    def _shown_levels(self) -> dict[int, int]:
        return {note.level: at for at, note in enumerate(self.notes) if note.level is not None}

    def described(self) -> _native.Resident:
        """The columns with pandas' metadata, as far as that can tell of them."""
        entries = [note.entry for note in self.notes if note.entry]
        if not (self.header or self.labels or entries):
            return self.handle
        names, shown = self.handle.names(), self._shown_levels()
        index: list[Any] = [names[shown[level]] for level in sorted(shown)]
        labels = self.labels
        if not shown and labels and (numbers := labels.as_range) is not None:
            name = labels.names[0]
            index = [_pandas.range_level(numbers, name if isinstance(name, str) else None)]
        # A column that is there twice has one entry.
        columns = list({_pandas.field_of(entry): entry for entry in entries}.values())
        metadata = self.header.metadata if self.header else {}
        metadata = metadata | {"index_columns": index, "columns": columns}
        has_new_label = any(note.label is None and note.level is None for note in self.notes)
        if not self.header or (has_new_label and not self.header.has_text_labels):
            metadata["column_indexes"] = []
        return self.handle.with_metadata(KEY, json.dumps(metadata))


def arrived(
    handle: _native.Resident,
    header: Header | None = None,
    *,
    levels: list[Any] | None = None,
    shown: Collection[str] = (),
) -> Labelled:
    """Take pandas' metadata out of a new table's schema, and its index out of the columns.

    Args:
        header: By default, that of the schema.
        levels: In place of the header's levels of the index.
        shown: Levels of unnamed integers that stay columns all the same.
    """
    header = header or _pandas.header_of(handle.metadata(KEY))
    if header is None:
        return Labelled.plain(handle)
    handle, rows = handle.with_metadata(KEY, None), handle.num_rows()
    entries = {_pandas.field_of(entry): entry for entry in header.metadata["columns"]}
    places = {_pandas.field_of(entry): at for at, entry in enumerate(header.column_entries)}
    names = handle.names()
    notes = [Note(entries.get(name), places.get(name)) for name in names]

    # A table that was sliced or narrowed in Arrow still has the metadata of the whole frame.
    counts = Counter(names)
    levels = [
        level
        for level in (header.metadata["index_columns"] if levels is None else levels)
        if (counts[level] == 1 if isinstance(level, str) else len(_pandas.range_of(level)) == rows)
    ]
    if not levels:
        return Labelled(handle, tuple(notes), header)
    ranges = [level for level in levels if not isinstance(level, str)]
    numbers = _pandas.range_of(ranges[0]) if levels == ranges[:1] else None
    if numbers is not None and ranges[0].get("name") is None:
        return Labelled(handle, tuple(notes), header, _labels_of(header, [None], numbers))

    positions, level_names = [], []
    for rank, level in enumerate(levels):
        if isinstance(level, str):
            position = names.index(level)
            entry = entries.get(level) or {"name": level, "field_name": level} | _pandas.UNTYPED
            level_names.append(_pandas.level_name(entry))
        else:
            position = len(names)
            level_names.append(_pandas.hashable(level.get("name")))
            text = None if level_names[-1] is None else _pandas.text_of(level_names[-1])
            names.append(_pandas.level_field(text, rank, names))
            entry = {"name": text, "field_name": names[-1]} | _pandas.UNTYPED
            handle = _with_range(handle, names[-1], _pandas.range_of(level))
            notes.append(Note())
        notes[position] = Note(entry, level=rank)
        positions.append(position)

    labels, stored = _labels_of(header, level_names, numbers), handle.project(positions)
    if numbers is None:
        labels = replace(labels, stored=stored, entries=tuple(notes[it].entry for it in positions))
    row_numbers = {
        position
        for position, name, kind in zip(positions, level_names, stored.types(), strict=True)
        if name is None and kind.startswith(("int", "uint")) and names[position] not in shown
    }
    table = Labelled(handle, tuple(notes), header, labels)
    return table.project([at for at in range(len(names)) if at not in row_numbers])


def _labels_of(header: Header, names: list[Any], numbers: range | None) -> Labels:
    if (original := header.original) is None:
        return Labels(tuple(names), numbers, origin=header)
    return Labels(original.index_names, numbers, origin=header, freq=original.freq)


def _with_range(handle: _native.Resident, name: str, numbers: range) -> _native.Resident:
    """With one more column, which has these numbers."""
    start, step = numbers.start, numbers.step if numbers[1:] else 0
    column = _native.Importer(handle.device, True, False).range(start, step, len(numbers))
    return _native.side_by_side(handle.device, [handle, column.with_names([name])])
