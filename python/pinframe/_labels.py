"""The labels of a table's rows: pandas' index, kept beside the table."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from . import _native
from ._arguments import REFUSALS, needed
from ._downloads import download_joined
from ._errors import InputError
from ._exact import to_arrays
from ._pandas import Entry

BY_POSITION = "to match rows by position, pass its `to_numpy()` or `to_arrow()`"


@dataclass(frozen=True)
class Labels:
    """They are a range, chosen positions in a range, or a column for each level."""

    names: tuple[Hashable, ...]
    numbers: range | None = None
    # With `numbers` this holds positions among those, and otherwise the levels.
    stored: _native.Resident | None = None
    entries: tuple[Entry | None, ...] = (None,)
    # The labels of one upload or load have the same origin.
    origin: object = None
    freq: Any = None
    # A Series' index is no column, so it stays on the host, and `numbers` are positions in it.
    on_host: Any = None

    @classmethod
    def of_series(cls, index: Any) -> Labels:
        return cls(tuple(index.names), range(len(index)), origin=object(), on_host=index.copy())

    @property
    def as_range(self) -> range | None:
        return self.numbers if self.stored is None and self.on_host is None else None

    def slice(self, offset: int, length: int) -> Labels:
        if self.stored is None and self.numbers is not None:
            return replace(self, numbers=self.numbers[offset : offset + length])
        return replace(self, stored=self.stored and self.stored.slice(offset, length))

    def renamed(self, level: int, name: str) -> Labels:
        return replace(self, names=_with(self.names, level, name))

    def with_level(self, level: int, column: _native.Resident, entry: Entry | None) -> Labels:
        if self.stored is not None and self.numbers is None:
            levels = tuple(self.stored.project([at]) for at in range(len(self.names)))
            column = _native.side_by_side(column.device, _with(levels, level, column))
        return replace(self, numbers=None, stored=column, entries=_with(self.entries, level, entry))

    def to_index(self, *, pinned: bool = True) -> Any:
        """Download them."""
        pandas, numbers = needed("pandas"), self.numbers
        if self.stored is None:
            return self._looked_up(pandas.RangeIndex(numbers, name=self.names[0]))
        table = download_joined(self.stored, pinned=pinned)
        if numbers is not None:
            table = needed("pyarrow").table([table[0].cast("int64")], ["positions"])
        levels = to_arrays(table, self.entries)
        if numbers is not None:
            levels = [levels[0] * numbers.step + numbers.start]
        try:
            if len(levels) > 1:
                return pandas.MultiIndex.from_arrays(levels, names=self.names)
            index = pandas.Index(levels[0], levels[0].dtype, False, self.names[0], False)
        except REFUSALS as error:
            raise InputError(
                f"pandas makes no index of the levels {self.names}: {error}"
            ) from error
        if self.freq is not None:
            index.freq = self.freq
        return self._looked_up(index)

    def _looked_up(self, positions: Any) -> Any:
        if self.on_host is None:
            return positions
        if isinstance(positions, needed("pandas").RangeIndex):
            return self.on_host[positions.start : positions.stop].copy()
        if not positions.hasnans:
            return self.on_host.take(positions.to_numpy("int64"))
        labels = self.on_host.to_flat_index().astype(object)
        return labels.take(positions.to_numpy("int64", na_value=-1), fill_value=float("nan"))


def _with(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def positions_in(given: Any, wanted: Any) -> Any:
    """Where each wanted label is in the given index, or None if the two are equal.

    pandas would put NaN for a missing label, which is nearly always a mistake.
    """
    if given.equals(wanted):
        return None
    if not given.is_unique:
        raise InputError(f"its index has a label twice and is not the table's; {BY_POSITION}")
    try:
        positions = given.get_indexer(wanted)
    except (needed("pandas").errors.InvalidIndexError, AssertionError, *REFUSALS) as error:
        raise InputError(f"its index cannot be aligned ({error}); {BY_POSITION}") from error
    if (is_missing := positions < 0).any():
        label = wanted[is_missing].tolist()[0]
        raise InputError(f"its index lacks the table's label {label!r}; {BY_POSITION}")
    return positions
