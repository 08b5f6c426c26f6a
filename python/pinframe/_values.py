"""Python's values as Arrow's, exactly or not at all."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import numbers
import re
from typing import Any, TypeAlias

from ._arguments import ArrowType, needed
from ._errors import InputError, WrongTypeError

# A bool, int, float, str or bytes, a scalar of NumPy or pyarrow, or what pyarrow makes one of.
FillValue: TypeAlias = Any

_UNITLESS = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_TIMES = re.compile(r"(date|time|timestamp|duration)\d*\[")


def arrow_array(values: Any) -> Any:
    """An array, or for much text a chunked one, of the type that pyarrow infers."""
    pyarrow = needed("pyarrow")
    try:
        converted = pyarrow.array(values)
        has_times = _is_untyped(values) and _TIMES.search(str(converted.type))
        is_exact = not has_times or _keeps_times(converted.to_pylist(), values)
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
        raise WrongTypeError(f"Arrow has no type for the values: {error}") from error
    if not is_exact:
        raise InputError(
            f"as {converted.type}, a time would change, or lose its nanoseconds or its zone; "
            "pass a pyarrow array of the type that you mean"
        )
    return converted


def _keeps_times(stored: Any, given: Any) -> bool:
    """pyarrow gives all times the kind of the first, and pandas' times Python's microseconds."""
    if stored is None or not _is_untyped(given):
        return True
    if isinstance(stored, list):
        return all(map(_keeps_times, stored, given))
    if isinstance(stored, dict):
        return all(_keeps_times(stored.get(name), value) for name, value in given.items())
    return not isinstance(stored, _UNITLESS) or _is_same(stored, given)


def _is_untyped(given: Any) -> bool:
    """Whether it is neither pyarrow's, nor has a dtype other than NumPy's for objects."""
    return _kind_of(given) in (None, "O") and not hasattr(given, "as_py")


def _kind_of(given: Any) -> str | None:
    return getattr(getattr(given, "dtype", None), "kind", None)


def fill_value(given: FillValue) -> object:
    """A plain value, or an Arrow array of one row."""
    if given is None or isinstance(given, bool | int | float | str | bytes):
        return given
    if _kind_of(given) in ("b", "i", "u", "f") and given.ndim == 0:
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
    with contextlib.suppress(
        pyarrow.ArrowException, KeyError, TypeError, ValueError, OverflowError
    ):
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
    is_zoned, was_zoned = (getattr(it, "tzinfo", None) is not None for it in (stored, given))
    if is_zoned and was_zoned:
        # In the hour that a zone repeats, its times equal none of another zone.
        return bool(stored - given == datetime.timedelta(0))
    return is_zoned == was_zoned and bool(stored == given)
