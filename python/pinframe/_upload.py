"""The ways onto a device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, overload

from . import _native
from ._column import Column
from ._device import Device, resolve
from ._errors import WrongTypeError
from ._sources import bring, check_device, column_on, device_of
from ._sparse import SparseMatrix, bring_sparse
from ._table import Table


class _Frame(Protocol):
    @property
    def columns(self) -> Any: ...


@overload
def upload(data: _Frame, *, device: Device | None = None, merge: bool = True) -> Table: ...
@overload
def upload(data: object, *, device: Device | None = None, merge: bool = True) -> Any: ...
def upload(
    data: object, *, device: Device | None = None, merge: bool = True
) -> Table | Column | SparseMatrix:
    """Copy data to a device, and block until it is there.

    What is on the GPU already is shared and kept alive, unless its chunks are merged. So do not
    write to it afterwards.

    Args:
        data: Anything with an Arrow capsule, a tensor, a list, or a sparse matrix. A frame, a
            table or a reader gives a `Table`, and a series or an array a `Column`.
        device: By default that of pinframe's own objects, and else `default_device()`.
        merge: Whether chunks land in one piece, so that a column is one tensor. Where their type
            cannot hold them all, as with over 2 GiB of plain strings, they stay apart.
    """
    target = _device_for([data], device)
    if isinstance(data, SparseMatrix):
        check_device(target, data)
        return data
    if hasattr(type(data), "tocsr"):
        return bring_sparse(target, data)
    if isinstance(data, Mapping):
        raise WrongTypeError("a mapping of columns goes to `from_columns`")
    native, is_column = bring(target, data, merge=merge)
    return Column._of(native) if is_column else Table._of(native)


def from_columns(columns: Mapping[str, Any], *, device: Device | None = None) -> Table:
    """A table of tensors, columns, arrays and lists. Each further dimension is a fixed-size list.

    What is on the GPU is shared and kept alive, so do not write to it afterwards. Its current
    stream may still be computing it. The rest is uploaded, which blocks.

    Args:
        columns: By name.
        device: By default that of the first `Column` or `Tensor`, else `default_device()`.
    """
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise WrongTypeError("from_columns takes a mapping whose keys are strings")
    target = _device_for(list(columns.values()), device)
    brought = [(name, column_on(target, values)) for name, values in columns.items()]
    return Table._of(_native.join(target, brought))


def _device_for(sources: list[Any], device: Device | None) -> _native.Device:
    own = next(filter(None, map(device_of, sources)), None) if device is None else None
    return own or resolve(device)
