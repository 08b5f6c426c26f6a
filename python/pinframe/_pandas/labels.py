"""The labels of a table's rows, which are pandas' index."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from .. import _native
from .._arguments import CONVERSION_ERRORS, require
from .._downloads import download_merged
from .._errors import InputError
from .metadata import Entry

BY_POSITION = "to match rows by position, pass its `to_numpy()` or `to_arrow()`"


@dataclass(frozen=True, eq=False)
class RowLabels:
    """Labels are on the host, on the device, or on the host with positions on the device."""

    # The name of each level.
    names: tuple[Hashable, ...]
    # A Python range, or the index of a Series. Such an index need not have an Arrow type.
    on_host: Any = None
    # A column for each level. If `on_host` is set too, this holds each row's position in that.
    on_device: _native.Resident | None = None
    # The entry of each column of `on_device`.
    entries: tuple[Entry | None, ...] = (None,)
    # An object that the labels from one upload or load have in common.
    origin: object = None
    freq: Any = None

    @property
    def as_range(self) -> range | None:
        return self.on_host if self.on_device is None and isinstance(self.on_host, range) else None

    def slice(self, offset: int, length: int) -> RowLabels:
        if self.on_device is None:
            return replace(self, on_host=self.on_host[offset : offset + length])
        return replace(self, on_device=self.on_device.slice(offset, length))

    def with_name(self, level: int, name: str) -> RowLabels:
        return replace(self, names=_with_item(self.names, level, name))

    def with_level(self, level: int, column: _native.Resident, entry: Entry | None) -> RowLabels:
        if self.on_device is not None and self.on_host is None:
            levels = tuple(self.on_device.project([at]) for at in range(len(self.names)))
            column = _native.side_by_side(column.device, _with_item(levels, level, column))
        entries = _with_item(self.entries, level, entry)
        return replace(self, on_host=None, on_device=column, entries=entries)

    def to_index(self, *, pinned: bool = True) -> Any:
        """Return the labels as a pandas index. It downloads those that are on the device."""
        pandas, host = require("pandas"), self.on_host
        if self.on_device is None:
            is_range = isinstance(host, range)
            return pandas.RangeIndex(host, name=self.names[0]) if is_range else host.copy()
        pyarrow = require("pyarrow")
        from .dtypes import to_arrays

        table = download_merged(self.on_device, pinned=pinned)
        if host is not None:
            table = pyarrow.table([table[0].cast("int64")], ["positions"])
        levels = to_arrays(table, self.entries)
        if isinstance(host, range):
            levels = [levels[0] * host.step + host.start]
        elif host is not None:
            if not table[0].null_count:
                return host.take(levels[0])
            # A null position gives a missing label, which only an index of objects always holds.
            positions = levels[0].to_numpy("int64", na_value=-1)
            return host.to_flat_index().astype(object).take(positions, fill_value=float("nan"))
        try:
            if len(levels) > 1:
                return pandas.MultiIndex.from_arrays(levels, names=self.names)
            index = pandas.Index(levels[0], levels[0].dtype, False, self.names[0], False)
        except CONVERSION_ERRORS as error:
            message = f"pandas makes no index of the levels {self.names}: {error}"
            raise InputError(message) from error
        if self.freq is not None:
            index.freq = self.freq
        return index

    def is_aligned_with(self, other: RowLabels) -> bool:
        """Whether the rows are known to match by position, without comparing any label.

        Rows of one origin do, since only the user's own slices and takes can have moved them.
        """
        are_equal_ranges = self.as_range is not None and self.as_range == other.as_range
        return are_equal_ranges or self.origin is other.origin

    def equals(self, other: RowLabels) -> bool:
        return self.is_aligned_with(other) or bool(self.to_index().equals(other.to_index()))

    def positions_in(self, other: RowLabels) -> Any:
        """Return each label's position in `other` as a NumPy array, or None if they match already.

        A missing label is refused. pandas would give NaN for it, which is nearly always a mistake.
        """
        if self.is_aligned_with(other):
            return None
        wanted, given = self.to_index(), other.to_index()
        if given.equals(wanted):
            return None
        if not given.is_unique:
            raise InputError(f"its index has a label twice and is not the table's; {BY_POSITION}")
        invalid_index = require("pandas").errors.InvalidIndexError
        try:
            positions = given.get_indexer(wanted)
        except (invalid_index, AssertionError, *CONVERSION_ERRORS) as error:
            raise InputError(f"its index cannot be aligned ({error}); {BY_POSITION}") from error
        if (is_missing := positions < 0).any():
            label = wanted[is_missing].tolist()[0]
            raise InputError(f"its index lacks the table's label {label!r}; {BY_POSITION}")
        return positions


def _with_item(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])
