"""Finding the values that pyarrow would silently change as it converts them.

The rule is that each value, at any depth, must read back from its Arrow type as equal.
"""

from __future__ import annotations

import datetime
import decimal
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, ValuesView
from typing import Any

from ._arguments import require

# Each of these Arrow types holds every value of its Python class that pyarrow accepts.
_SAFE_CLASSES = {
    "bool": bool,
    "int64": int,
    "double": float,
    "string": str,
    "binary": bytes,
    "date32[day]": datetime.date,
    "decimal128": decimal.Decimal,
}
_SEQUENCES = (list, tuple, set, range, ValuesView)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.timezone.utc)


def dtype_kind(given: Any) -> str | None:
    return getattr(getattr(given, "dtype", None), "kind", None)


def changed_in_array(stored: Any, given: Any) -> Iterator[Any]:
    """Yield the values of a list or a NumPy array that differ in `stored`, its pyarrow array."""
    if (kind := dtype_kind(given)) in (None, "O"):
        yield from changed_values(given.tolist() if kind else given, stored.type)
    elif kind in ("M", "m", "S", "U"):
        # pyarrow reads a unit of 10 ms as 1 ms, and ends text at its first zero.
        numpy = require("numpy")
        values = numpy.asarray(given)
        yield from values[(numpy.asarray(stored) != values) & numpy.asarray(stored.is_valid())]


def changed_values(values: Iterable[Any], arrow_type: Any) -> Iterator[Any]:
    """Yield the values, at any depth, that an array of this Arrow type would change."""
    pyarrow, safe = require("pyarrow"), _SAFE_CLASSES.get(str(arrow_type).partition("(")[0])
    rest = [value for value in values if value is not None and type(value) is not safe]
    if not rest:
        return
    if any(issubclass(it, pyarrow.Scalar) for it in set(map(type, rest))):
        yield from (
            it for it in rest if not isinstance(it, pyarrow.Scalar) or it.type != arrow_type
        )
    elif pyarrow.types.is_struct(arrow_type):
        yield from _in_structs(rest, arrow_type)
    elif pyarrow.types.is_map(arrow_type):
        yield from _in_maps(rest, arrow_type)
    elif hasattr(arrow_type, "value_field"):
        yield from _in_lists(rest, arrow_type)
    else:
        yield from _in_leaves(rest, arrow_type)


def _in_field(values: list[Any], field: Any) -> Iterator[Any]:
    if not field.nullable:
        yield from filter(_is_null, values)
    yield from changed_values(values, field.type)


def _is_null(value: Any) -> bool:
    if isinstance(value, require("pyarrow").Scalar):
        return not value.is_valid
    if dtype_kind(value) in ("M", "m") and value.ndim == 0:
        return bool(require("numpy").isnat(value))
    return value is None


def _in_structs(rows: list[Any], arrow_type: Any) -> Iterator[Any]:
    names = {field.name for field in arrow_type}
    yield from (row for row in rows if not (isinstance(row, dict) and row.keys() <= names))
    dicts = [row for row in rows if isinstance(row, dict)]
    for field in arrow_type:
        name = field.name
        yield from _in_field([row.get(name) for row in dicts], field)


def _in_maps(rows: list[Any], arrow_type: Any) -> Iterator[Any]:
    for row in rows:
        pairs = list(row.items()) if isinstance(row, dict) else row
        if not _are_tuples(pairs):
            # pyarrow would abort at None, and drop what a dict holds beside "key" and "value".
            yield row
            continue
        keys = [key for key, _ in pairs]
        yield from _in_field(keys, arrow_type.key_field)
        yield from _in_field([item for _, item in pairs], arrow_type.item_field)
        if arrow_type.keys_sorted and keys != sorted(keys):
            yield row


def _are_tuples(row: Any) -> bool:
    return isinstance(row, _SEQUENCES) and all(isinstance(entry, tuple) for entry in row)


def _in_lists(rows: list[Any], arrow_type: Any) -> Iterator[Any]:
    numpy, values = sys.modules.get("numpy"), []
    is_native = _native_dtype_test(arrow_type.value_type)
    refuses_nat = not arrow_type.value_field.nullable
    for row in rows:
        if numpy and isinstance(row, numpy.ndarray) and row.ndim == 1:
            may_change = hasattr(row, "mask") or (refuses_nat and row.dtype.kind in "Mm")
            if may_change or not is_native(row.dtype):
                values.extend(row)
        elif isinstance(row, _SEQUENCES):
            values.extend(row)
        else:
            # pyarrow would split up text, flatten a matrix, and read a Series by its labels.
            yield row
    yield from _in_field(values, arrow_type.value_field)


def _in_leaves(values: list[Any], arrow_type: Any) -> Iterator[Any]:
    pyarrow, is_native, plain = require("pyarrow"), _native_dtype_test(arrow_type), []
    for value in values:
        if (dtype := getattr(value, "dtype", None)) is None:
            plain.append(value)
        elif hasattr(value, "mask") or dtype_kind(value) is None or value.ndim:
            yield value
        elif not is_native(dtype):
            if dtype.kind in "Mm":
                yield value
            else:
                plain.append(value.tolist())
    # With `from_pandas`, NA and NaT read back as None, and do not fail the whole conversion.
    stored = pyarrow.array(plain, arrow_type, from_pandas=True)
    if pyarrow.types.is_timestamp(arrow_type):
        # Python cannot show every instant, nor compare those of the hour that a zone repeats.
        unit, is_zoned = _NANOSECONDS[arrow_type.unit], arrow_type.tz is not None
        pairs = zip(stored.cast("int64").to_pylist(), plain, strict=True)
        yield from (
            it for at, it in pairs if at is None or at * unit != _instant(it, is_zoned=is_zoned)
        )
    else:
        is_float = pyarrow.types.is_floating(arrow_type)
        pairs = zip(stored.to_pylist(), plain, strict=True)
        yield from (it for back, it in pairs if not _is_same(back, it, is_float=is_float))


def _native_dtype_test(arrow_type: Any) -> Callable[[Any], bool]:
    """Return a test of whether a NumPy dtype's values mean the same in this Arrow type."""

    @functools.cache
    def is_native(dtype: Any) -> bool:
        if dtype.kind in "Mm" and require("numpy").datetime_data(dtype)[1] != 1:
            return False
        return dtype.kind in "biufMmU" and require("pyarrow").from_numpy_dtype(dtype) == arrow_type

    return is_native


def _instant(given: Any, *, is_zoned: bool) -> int | None:
    """Return a datetime's nanoseconds since 1970, or None if it does not match `is_zoned`."""
    if not isinstance(given, datetime.datetime) or _is_zoned(given) != is_zoned:
        return None
    since = given - (_UTC_EPOCH if is_zoned else _EPOCH)
    microseconds = (since.days * 86_400 + since.seconds) * 10**6 + since.microseconds
    return microseconds * 1000 + getattr(since, "nanoseconds", 0)


def _is_same(stored: Any, given: Any, *, is_float: bool) -> bool:
    if stored is None:
        return is_float and isinstance(given, float)
    # True equals 1, and a time of day can equal one without its zone.
    is_alike = isinstance(stored, bool) == isinstance(given, bool)
    return is_alike and _is_zoned(stored) == _is_zoned(given) and bool(stored == given)


def _is_zoned(value: Any) -> bool:
    return getattr(value, "tzinfo", None) is not None
