"""Having the device make a large table's arrays, so that a frame is the download's own memory.

`dtypes.to_arrays` converts the columns without their rows, and so decides each dtype as it does on
the host. It also converts the columns that no kernel can.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from .. import _native
from .._arguments import extension_name
from .._downloads import arrow_schema, download_merged
from .._errors import OutOfMemoryError
from .dtypes import has_implied_dtype, to_arrays
from .metadata import Entry, category_parameters
from .sent import MASKED_ARRAYS
from .writable import DownloadMemory


class _Plan(NamedTuple):
    """The forms of a column that are downloaded, as `Resident.for_pandas` names them."""

    forms: list[str]
    # This makes the array of the download's memory and a pyarrow column for each form.
    build: Callable[..., Any] | None = None
    # This is a new array of objects, which is filled with `None` during the download.
    unfilled: Any = None


_ON_HOST = _Plan(["arrow"])
_SIMPLE_TYPES = {pa.null(), pa.bool_(), pa.float32(), pa.float64(), pa.string(), pa.large_string()}


def download_arrays(
    handle: _native.Resident, entries: Sequence[Entry | None], *, pinned: bool
) -> list[Any] | None:
    """Return a writable array for each column, or None if the host is to convert the table."""
    # If memory is short, only the host's way waits for it.
    handle = handle.without_waiting()
    if handle.num_chunks() > 1:
        if (joined := handle.for_pandas([(at, "arrow") for at in range(len(entries))])) is None:
            return None
        handle = joined
    try:
        plans = _plans(handle, entries)
        forms = [(position, form) for position, it in enumerate(plans) for form in it.forms]
        if (converted := handle.for_pandas(forms)) is None:
            return None
        unfilled = [it.unfilled for it in plans if it.unfilled is not None]
        filling = _native.fill_with_none(handle.device, unfilled)
        try:
            table = download_merged(converted, pinned=pinned)
        finally:
            filling.wait()
    except OutOfMemoryError:
        # The host's own arrays lie outside the budgets.
        return None

    memory, columns = DownloadMemory(table), table.columns
    arrays, on_host, first = [], {}, 0
    for position, (names, build, _) in enumerate(plans):
        arrays.append(build and build(memory, *columns[first : first + len(names)]))
        if build is None:
            on_host[position] = first
        first += len(names)
    if on_host:
        rest = to_arrays(table.select(list(on_host.values())), [entries[at] for at in on_host])
        for position, array in zip(on_host, rest, strict=True):
            arrays[position] = memory.writable(array)
    return arrays


def _plans(handle: _native.Resident, entries: Sequence[Entry | None]) -> list[_Plan]:
    fields = list(arrow_schema(handle))
    simple = [at for at, field in enumerate(fields) if _is_simple(field, entries[at])]
    empties = {at: pa.nulls(0, fields[at].type) for at in simple}
    if coded := [at for at in simple if pa.types.is_dictionary(fields[at].type)]:
        dictionaries = download_merged(handle.project(coded).slice(0, 0), pinned=False)
        empties.update(zip(coded, dictionaries.columns, strict=True))

    # This dtype stands for pandas' options, which decide what text becomes.
    text = pd.api.types.pandas_dtype("str")
    likes = {
        at: _implied_array(fields[at].type, text)
        for at in simple
        if at not in coded and has_implied_dtype(fields[at].type, entries[at] or {})
    }
    if others := [at for at in simple if at not in likes]:
        schema = pa.schema([fields[at] for at in others])
        empty = pa.table([empties[at] for at in others], schema=schema)
        likes.update(zip(others, to_arrays(empty, [entries[at] for at in others]), strict=True))

    plans, may_have_nulls = [_ON_HOST] * len(fields), handle.may_have_nulls()
    for at, like in likes.items():
        plans[at] = _plan(handle.num_rows(), empties[at], like, may_have_nulls[at])
    return plans


@functools.cache
def _implied_array(kind: Any, _text_dtype: object) -> Any:
    """Convert a type without rows. It is cached, since pyarrow is slow even for that."""
    return to_arrays(pa.table([pa.nulls(0, kind)], [""]), [None])[0]


def _is_simple(field: Any, entry: Entry | None) -> bool:
    """Whether a column's dtype follows from its type and its entry, and a kernel may make it."""
    kind = field.type
    if extension_name(field):
        return False
    if pa.types.is_dictionary(kind):
        return not (kind.value_type.num_fields or category_parameters(entry))
    is_time = pa.types.is_timestamp(kind) or pa.types.is_duration(kind)
    return is_time or pa.types.is_integer(kind) or kind in _SIMPLE_TYPES


def _plan(rows: int, empty: Any, like: Any, may_have_nulls: bool) -> _Plan:
    """Plan a column, given itself and its array without rows."""
    kind, dtype = empty.type, like.dtype
    marked = ["numpy" if may_have_nulls else "arrow"]
    if type(like) in MASKED_ARRAYS and kind == pa.from_numpy_dtype(dtype.numpy_dtype):
        return _masked_plan(kind, like, may_have_nulls)
    if type(like) is pd.arrays.ArrowStringArray and kind in (pa.string(), pa.large_string()):
        form = "large text" if kind == pa.string() else "arrow"
        return _Plan([form], lambda _, text: dtype.__from_arrow__(text))
    if type(like) is pd.Categorical and pa.types.is_dictionary(kind):
        return _categorical_plan(empty, like)
    if isinstance(dtype, pd.DatetimeTZDtype) and pa.types.is_timestamp(kind):
        return _Plan(marked, lambda memory, it: pd.array(memory.view(it, "i8"), dtype, copy=False))
    if not isinstance(dtype, np.dtype):
        return _ON_HOST
    if pa.types.is_null(kind):
        objects = _unfilled_objects(rows)
        return _Plan(["arrow"], lambda *_: objects, objects)
    if dtype.kind in "iu" and may_have_nulls:
        return _Plan(["arrow", "mask"], lambda *parts: _integers(dtype, *parts))
    if dtype.kind in "iufmM":
        return _Plan(marked, lambda memory, values: memory.view(values, dtype))
    if dtype.kind == "b" and not may_have_nulls:
        return _Plan(["numpy"], lambda memory, values: memory.view(values, dtype))
    return _ON_HOST


def _masked_plan(kind: Any, like: Any, may_have_nulls: bool) -> _Plan:
    dtype = like.dtype
    forms = ["numpy" if dtype.kind == "b" else "arrow"]
    # Whether NaN is missing depends on pandas' version and options.
    if dtype.kind == "f" and dtype.__from_arrow__(pa.array([np.nan], kind)).isna()[0]:
        forms.append("mask with NaN")
    elif may_have_nulls:
        forms.append("mask")

    def build(memory: DownloadMemory, values: Any, mask: Any = None) -> Any:
        is_null = np.zeros(len(values), bool) if mask is None else memory.view(mask, bool)
        return type(like)(memory.view(values, dtype.numpy_dtype), is_null)

    return _Plan(forms, build)


def _categorical_plan(empty: Any, like: Any) -> _Plan:
    # The keys are the codes only if each value has become a category.
    if [len(chunk.dictionary) for chunk in empty.chunks] != [len(like.categories)]:
        return _ON_HOST

    def build(memory: DownloadMemory, keys: Any) -> Any:
        codes = memory.view(keys, like.codes.dtype)
        return pd.Categorical.from_codes(codes, dtype=like.dtype, validate=False)

    return _Plan([like.codes.dtype.name], build)


def _integers(dtype: Any, memory: DownloadMemory, values: Any, mask: Any) -> Any:
    """Integers get a nullable dtype only if the download shows that they have nulls."""
    numbers = memory.view(values, dtype)
    return (
        pd.arrays.IntegerArray(numbers, memory.view(mask, bool)) if values.null_count else numbers
    )


def _unfilled_objects(rows: int) -> Any:
    # `np.empty` would fill the array on one thread. An iterator allocates it and leaves it zeroed.
    # Older versions of NumPy insist on an input, so it gets a 0.
    flags: Any = [["readonly"], ["writeonly", "allocate"]]
    return np.nditer([0, None], ["refs_ok"], flags, [int, object], itershape=[rows]).operands[1]
