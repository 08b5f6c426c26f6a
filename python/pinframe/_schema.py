"""The names and types of a table's columns."""

from __future__ import annotations

from collections.abc import Iterator

from . import _native
from ._errors import InputError, NoSuchColumnError


class Schema:
    """The names and types of a table's columns, from `Table.schema`. It keeps no device memory.

    It reads like a dictionary from each name to its `Column.dtype`, except that a name may occur
    twice. Two schemas are equal if their names and types are, in order. `pyarrow.schema(schema)`
    gives Arrow's exact types, with their metadata.
    """

    __slots__ = ("_dtypes", "_handle", "_items")
    _handle: _native.Schema
    _items: list[tuple[str, str]]
    # The dtypes of all the columns that have each name.
    _dtypes: dict[str, list[str]]

    def __init__(self) -> None:
        raise TypeError("a Schema comes from Table.schema")

    @classmethod
    def _of(cls, rows: _native.Resident) -> Schema:
        schema = cls.__new__(cls)
        schema._handle = _native.Schema(rows)
        schema._items = list(zip(rows.names(), rows.types(), strict=True))
        schema._dtypes = {}
        for name, dtype in schema._items:
            schema._dtypes.setdefault(name, []).append(dtype)
        return schema

    def keys(self) -> list[str]:
        """Return the columns' names, in order."""
        return [name for name, _ in self._items]

    def values(self) -> list[str]:
        """Return the columns' dtypes, in order."""
        return [dtype for _, dtype in self._items]

    def items(self) -> list[tuple[str, str]]:
        """Return the name and the dtype of each column, in order."""
        return list(self._items)

    def __getitem__(self, name: str) -> str:
        if name not in self._dtypes:
            raise NoSuchColumnError(f"no column is called {name!r}")
        if len(dtypes := self._dtypes[name]) > 1:
            raise InputError(f"{len(dtypes)} columns are called {name!r}")
        return dtypes[0]

    def __contains__(self, name: object) -> bool:
        return name in self._dtypes

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return self._handle.matches(other._handle) if isinstance(other, Schema) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __arrow_c_schema__(self) -> object:
        return self._handle.capsule()

    def __repr__(self) -> str:
        items = ", ".join(f"{name!r}: {dtype!r}" for name, dtype in self._items)
        return f"pinframe.Schema({{{items}}})"
