"""The ways onto a device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, overload

from . import _native
from ._arguments import about, check_names
from ._column import Column
from ._device import Device, resolve
from ._errors import InputError, WrongTypeError
from ._labelled import Labelled
from ._labels import BY_POSITION, Labels
from ._sources import are_aligned, bring, check_device, column_on, device_of
from ._sparse import SparseMatrix, bring_sparse
from ._table import Table


class _Frame(Protocol):
    @property
    def columns(self) -> Any: ...


@overload
def upload(
    data: _Frame, *, device: Device | None = None, merge: bool = True, copy: bool = True
) -> Table: ...
@overload
def upload(
    data: object, *, device: Device | None = None, merge: bool = True, copy: bool = True
) -> Any: ...
def upload(
    data: object, *, device: Device | None = None, merge: bool = True, copy: bool = True
) -> Table | Column | SparseMatrix:
    """Copy data to a device, and block until it is there.

    Later writes to the source do not show in the result. Arrow data that is on the GPU already
    must not be written, so it is shared and kept alive, unless its chunks are merged.

    Args:
        data: Anything with an Arrow capsule, a tensor, a list, or a sparse matrix. A frame, a
            table or a reader gives a `Table`, and a series or an array a `Column`.
        device: By default that of pinframe's own objects, and else `default_device()`.
        merge: Whether chunks land in one piece, so that a column is one tensor. Where their type
            cannot hold them all, as with over 2 GiB of plain strings, they stay apart. So do
            those of a reader, if the budget has no room to join them.
        copy: `False` shares a tensor that is on the device already, which you must then not write.
    """
    target = _device_for([data], device)
    if isinstance(data, SparseMatrix):
        check_device(target, data)
        return data
    if hasattr(type(data), "tocsr"):
        return bring_sparse(target, data, copy=copy)
    if isinstance(data, Mapping):
        raise WrongTypeError("a mapping of columns goes to `from_columns`")
    rows, is_column = bring(target, data, merge=merge, copy=copy)
    return Column._of(rows) if is_column else Table._of(rows)


def from_columns(
    columns: Mapping[str, Any], *, device: Device | None = None, copy: bool = True
) -> Table:
    """A table of tensors, columns, arrays and lists. Each further dimension is a fixed-size list.

    It shares each `Column`, copies the rest, and blocks until that is done. The rows get the labels
    of the first column that has any. A pandas Series must have just those labels.

    Args:
        columns: By name.
        device: By default that of the first `Column` or `Tensor`, else `default_device()`.
        copy: `False` shares the tensors that are on the device already, which you must then not
            write. Their current stream may still be computing them.
    """
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise WrongTypeError("from_columns takes a mapping whose keys are strings")
    check_names(columns)
    target = _device_for(list(columns.values()), device)
    brought: list[Labelled] = []
    labels: Labels | None = None
    for name, values in columns.items():
        with about(f"the column {name!r}"):
            column = column_on(target, values, copy=copy)
            labels = labels or column.labels
            if labels and column.labels and not _are_same(labels, column.labels):
                raise InputError(f"its index is not that of the columns before it; {BY_POSITION}")
        brought.append(column.renamed({0: name}))
    native = _native.side_by_side(target, [column.handle for column in brought])
    notes = tuple(column.notes[0] for column in brought)
    return Table._of(Labelled(native.without_metadata(), notes, labels=labels))


def _are_same(first: Labels, second: Labels) -> bool:
    return are_aligned(first, second) or bool(first.to_index().equals(second.to_index()))


def _device_for(sources: list[Any], device: Device | None) -> _native.Device:
    own = next(filter(None, map(device_of, sources)), None) if device is None else None
    return own or resolve(device)
