"""Finding the values that pyarrow would change, without a word, as it converts them."""

from __future__ import annotations

import datetime
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from ._arguments import needed

# Arrow's types that hold every value of a class that pyarrow accepts.
_SAFE_CLASSES = {
    "bool": bool,
    "int64": int,
    "double": float,
    "string": str,
    "binary": bytes,
    "date32[day]": datetime.date,
}
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.timezone.utc)


def dtype_kind(given: Any) -> str | None:
    return getattr(getattr(given, "dtype", None), "kind", None)


def changed_in(stored: Any, given: Any) -> Iterator[Any]:
    """The values of a list or a NumPy array that differ in pyarrow's array of it."""
    if (kind := dtype_kind(given)) in (None, "O"):
        yield from misfits(given.tolist() if kind else given, stored.type)
    elif kind in ("M", "m", "S", "U"):
        # pyarrow reads a unit of 10 ms as 1 ms, and ends text at its first zero.
        numpy = needed("numpy")
        values = numpy.asarray(given)
        yield from values[(numpy.asarray(stored) != values) & numpy.asarray(stored.is_valid())]


def misfits(values: Iterable[Any], kind: Any) -> Iterator[Any]:
    """The values, at any depth, that an array of this Arrow type would not hold as they are."""
    pyarrow = needed("pyarrow")
    rest = [value for value in values if value is not None]
    classes = set(map(type, rest))
    if classes <= {_SAFE_CLASSES.get(str(kind))}:
        return
    if any(issubclass(it, pyarrow.Scalar) for it in classes):
        yield from (it for it in rest if not isinstance(it, pyarrow.Scalar) or it.type != kind)
    elif pyarrow.types.is_struct(kind):
        yield from _in_structs(rest, kind)
    elif hasattr(kind, "value_field") and not pyarrow.types.is_map(kind):
        yield from (row for row in rest if isinstance(row, str | bytes | dict))
        rows = (row for row in rest if not _has_type(row, kind.value_type))
        yield from misfits(itertools.chain.from_iterable(rows), kind.value_type)
    else:
        yield from _in_leaves(rest, kind)


def _in_structs(rows: list[Any], kind: Any) -> Iterator[Any]:
    names = {field.name for field in kind}
    yield from (row for row in rows if not (isinstance(row, dict) and row.keys() <= names))
    dicts = [row for row in rows if isinstance(row, dict)]
    for field in kind:
        yield from misfits((row.get(field.name) for row in dicts), field.type)


def _in_leaves(values: list[Any], kind: Any) -> Iterator[Any]:
    pyarrow, plain = needed("pyarrow"), []
    for value in values:
        if not hasattr(value, "dtype"):
            plain.append(value)
        elif dtype_kind(value) not in ("M", "m") and not hasattr(value, "mask"):
            plain.append(value.tolist())
        elif not _has_type(value, kind):
            yield value
    stored = pyarrow.array(plain, kind)
    if pyarrow.types.is_timestamp(kind):
        # Python cannot show every instant, nor compare those of the hour that a zone repeats.
        unit, is_zoned = _NANOSECONDS[kind.unit], kind.tz is not None
        pairs = zip(stored.cast("int64").to_pylist(), plain, strict=True)
        yield from (it for count, it in pairs if count * unit != _instant(it, is_zoned=is_zoned))
    else:
        pairs = zip(stored.to_pylist(), plain, strict=True)
        yield from (it for back, it in pairs if not _is_same(back, it))


def _has_type(given: Any, kind: Any) -> bool:
    """Whether it is NumPy's, and means by its bytes what the Arrow type does."""
    if dtype_kind(given) not in ("b", "i", "u", "f", "M", "m") or hasattr(given, "mask"):
        return False
    if dtype_kind(given) in ("M", "m") and needed("numpy").datetime_data(given.dtype)[1] != 1:
        return False
    return bool(needed("pyarrow").from_numpy_dtype(given.dtype) == kind)


def _instant(given: Any, *, is_zoned: bool) -> int | None:
    """Nanoseconds since 1970, if it is that kind of time."""
    if not isinstance(given, datetime.datetime) or _is_zoned(given) != is_zoned:
        return None
    since = given - (_UTC_EPOCH if is_zoned else _EPOCH)
    microseconds = (since.days * 86_400 + since.seconds) * 10**6 + since.microseconds
    return microseconds * 1000 + getattr(since, "nanoseconds", 0)


def _is_same(stored: Any, given: Any) -> bool:
    if isinstance(given, float) and math.isnan(given):
        return isinstance(stored, float)
    # A time of day can equal one without its zone.
    return bool(stored == given) and _is_zoned(stored) == _is_zoned(given)


def _is_zoned(value: Any) -> bool:
    return getattr(value, "tzinfo", None) is not None
