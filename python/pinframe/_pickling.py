"""The form in which tables and columns are pickled.

A pickle is stored data, which later releases must open. It is a call of `restore` in this module,
with a version and a dictionary, so those names must stay. A change to the dictionary needs a new
version, and `restore` must go on reading the old ones. Version 1 has these keys:

    is_column  Whether it is a `Column`.
    ipc        An Arrow IPC stream with a batch for each chunk. Labels may follow the columns.
    pandas     The labels and dtypes, as `_pandas.stored` describes them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import _native, _pandas
from ._device import native_device
from ._errors import InputError

if TYPE_CHECKING:
    from ._columnar import Columnar

VERSION = 1


def reduce(data: Columnar) -> tuple[Any, ...]:
    handle, description = _pandas.to_stored(data._labelled)
    state = {"is_column": data._IS_COLUMN, "ipc": _native.to_ipc(handle), "pandas": description}
    return restore, (VERSION, state)


def restore(version: int, state: dict[str, Any]) -> Columnar:
    # These modules import this one.
    from ._column import Column
    from ._table import Table

    if version != VERSION:
        raise InputError(
            f"the pickle has version {version!r} of pinframe's form, and pinframe "
            f"{_native.VERSION} reads only version {VERSION}; upgrade pinframe"
        )
    handle = _native.from_ipc(native_device(None), state["ipc"])
    labelled = _pandas.from_stored(handle, state["pandas"])
    return Column._wrap(labelled) if state["is_column"] else Table._wrap(labelled)
