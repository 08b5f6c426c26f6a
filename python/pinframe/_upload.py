"""Uploading data that is in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, overload

from . import _native
from ._arguments import check_names, error_context
from ._column import Column
from ._device import Device, native_device
from ._errors import WrongTypeError
from ._pandas import LabelledTable
from ._sources import check_device, device_of, import_column, import_data
from ._sparse import SparseMatrix, import_sparse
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
        merge: Whether chunks are merged, so that each column is in one piece. Where their type
            cannot hold them all, as with over 2 GiB of plain strings, they stay apart. So do
            those of a reader, if the budget has no room to join them.
        copy: `False` shares a tensor that is on the device already, which you must then not write.
    """
    target = _device_for([data], device)
    if isinstance(data, SparseMatrix):
        check_device(target, data)
        return data
    if hasattr(type(data), "tocsr"):
        return import_sparse(target, data, copy=copy)
    if isinstance(data, Mapping):
        raise WrongTypeError("a mapping of columns goes to `from_columns`")
    imported, is_column = import_data(target, data, merge=merge, copy=copy)
    return Column._wrap(imported) if is_column else Table._wrap(imported)


def from_columns(
    columns: Mapping[str, Any], *, device: Device | None = None, copy: bool = True
) -> Table:
    """Make a table of tensors, columns, arrays and lists. Further dimensions are fixed-size lists.

    It shares each `Column`, copies the rest, and blocks until that is done. The rows get the labels
    of the first column that has any. A pandas Series must have just those labels.

    Args:
        columns: The values of each column, by its name.
        device: By default that of the first `Column` or `Tensor`, else `default_device()`.
        copy: `False` shares the tensors that are on the device already, which you must then not
            write. Their current stream may still be computing them.
    """
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise WrongTypeError("from_columns takes a mapping whose keys are strings")
    check_names(columns)
    target = _device_for(list(columns.values()), device)
    imported = {}
    for name, values in columns.items():
        with error_context(f"the column {name!r}"):
            imported[name] = import_column(target, values, copy=copy)
    return Table._wrap(LabelledTable.from_columns(target, imported))


def _device_for(sources: list[Any], device: Device | None) -> _native.Device:
    own = next(filter(None, map(device_of, sources)), None) if device is None else None
    return own or native_device(device)
