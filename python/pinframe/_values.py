"""Python's values as Arrow's, exactly or not at all."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

from ._arguments import ArrowType, needed
from ._errors import InputError, WrongTypeError

# A bool, int, float, str or bytes, a scalar of NumPy or pyarrow, or what pyarrow makes one of.
FillValue: TypeAlias = Any

_UNITLESS = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


def arrow_array(values: Any) -> Any:
    """An array, or for much text a chunked one, of the type that pyarrow infers."""
    pyarrow = needed("pyarrow")
    try:
        converted = pyarrow.array(values)
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
        raise WrongTypeError(f"Arrow has no type for the values: {error}") from error
    # pyarrow gives pandas' times the microseconds of Python's.
    if "[us" in str(converted.type) and _has_nanoseconds(values):
        raise InputError("a time's nanoseconds would be lost; give pyarrow the type, and pass that")
    return converted


def _has_nanoseconds(given: Any) -> bool:
    if isinstance(given, Mapping):
        given = list(given.items())
    if isinstance(given, list | tuple) or _kind_of(given) == "O":
        return any(map(_has_nanoseconds, given))
    return any(getattr(given, name, 0) for name in ("nanosecond", "nanoseconds"))


def _kind_of(given: Any) -> str | None:
    return getattr(getattr(given, "dtype", None), "kind", None)


def fill_value(given: FillValue) -> object:
    """A plain value, or an Arrow array of one row."""
    if given is None or isinstance(given, bool | int | float | str | bytes):
        return given
    if _kind_of(given) in ("b", "i", "u", "f"):
        return given.item()
    # NumPy's durations pass for integers.
    if isinstance(given, numbers.Integral) and _kind_of(given) != "m":
        return int(given)
    pyarrow = needed("pyarrow")
    return pyarrow.repeat(given, 1) if isinstance(given, pyarrow.Scalar) else arrow_array([given])


def fill_value_for(column: ArrowType, given: FillValue) -> object:
    """The same, with a time or a decimal in the column's own unit or scale."""
    if not isinstance(given, _UNITLESS):
        return fill_value(given)
    pyarrow = needed("pyarrow")
    field = pyarrow.field(column)
    with contextlib.suppress(pyarrow.ArrowException, TypeError, ValueError, OverflowError):
        scalar = pyarrow.scalar(given, _decoded(field.type))
        if _is_same(scalar.as_py(), given):
            return fill_value(scalar)
    place = f" in column {field.name!r}" if field.name else ""
    raise InputError(f"{given!r} does not fit {field.type}{place} exactly")


def _decoded(kind: Any) -> Any:
    pyarrow = needed("pyarrow")
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _decoded(kind.storage_type)
    is_encoded = pyarrow.types.is_dictionary(kind) or pyarrow.types.is_run_end_encoded(kind)
    return _decoded(kind.value_type) if is_encoded else kind


def _is_same(stored: Any, given: Any) -> bool:
    # In the hour that a zone repeats, its times equal none of another zone.
    if isinstance(stored, datetime.datetime) and isinstance(given, datetime.datetime):
        return stored - given == datetime.timedelta(0)
    return bool(stored == given)
