"""Putting tables, or columns, one below another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from . import _native, _pandas
from ._column import Column
from ._columnar import Columnar
from ._errors import InputError, WrongTypeError
from ._pandas import LabelledTable
from ._table import Table

_Item = TypeVar("_Item", Table, Column)


def concat(items: Iterable[_Item], *, ignore_index: bool = False, merge: bool = True) -> _Item:
    """Put the rows of several tables, or of several columns, one below another. It blocks.

    Tables must have the same columns with the same types, in any order. The result has the first
    one's order and metadata. Columns keep their name if they all have the same one.

    pandas' labels and dtypes follow as in `pandas.concat`, but categories that differ are united,
    as by `union_categoricals`. Where pandas would convert a column, this raises `InputError`.

    Args:
        items: Tables of one device, or columns of one device.
        ignore_index: Whether to number the rows anew, and drop the columns of a pandas index.
        merge: Whether the rows are copied into one chunk, where their types can hold them all.
            `False` shares the items' memory, and keeps their chunks.
    """
    if isinstance(items, Columnar | Mapping) or not isinstance(items, Iterable):
        raise WrongTypeError(f"concat takes a list, and not a {type(items).__name__}")
    given = list(items)
    _check_items(given)
    first, parts = given[0], [item._labelled for item in given]
    if ignore_index:
        parts = [part.project(part.data_positions()) for part in parts]
    if first._IS_COLUMN:
        if len({part.handle.names()[0] for part in parts}) > 1:
            parts = [part.rename({0: ""}) for part in parts]
    else:
        names = parts[0].handle.names()
        parts = [_in_order(part, names, index) for index, part in enumerate(parts)]
    importer = _native.Importer(first._handle.device, merge, False)
    joined = _pandas.concatenated(parts, ignore_index=ignore_index)
    return first._wrap(joined.apply(lambda rows: importer.stacked(rows, [])))


def _check_items(items: list[_Item]) -> None:
    if not items:
        raise InputError("concat needs at least one table or column")
    for index, item in enumerate(items):
        kind = type(item).__name__
        if not isinstance(item, Columnar):
            raise WrongTypeError(f"item {index} is a {kind}; concat takes what `upload` returns")
        if item._IS_COLUMN != items[0]._IS_COLUMN:
            raise WrongTypeError(
                f"item 0 is a {type(items[0]).__name__}, and item {index} a {kind}"
            )
        if item.device != items[0].device:
            raise InputError(f"item {index} belongs to another Device than item 0; use `copy_to`")


def _in_order(part: LabelledTable, names: list[str], index: int) -> LabelledTable:
    """Give a table's columns the order of the first table's names."""
    own = part.handle.names()
    if own == names:
        return part
    for these, those, has, lacks in ((names, set(own), 0, index), (own, set(names), index, 0)):
        if missing := [name for name in these if name not in those]:
            raise InputError(f"item {has} has the column {missing[0]!r}, and item {lacks} lacks it")
    positions = {name: position for position, name in enumerate(own)}
    if not len(positions) == len(own) == len(names):
        raise InputError(f"items 0 and {index} repeat a name, and their columns differ in order")
    return part.project([positions[name] for name in names])
