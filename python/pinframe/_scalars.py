"""Single values: Python's as literals, and the answers of reductions as Python's."""

from __future__ import annotations

import datetime
import decimal
import re
import zoneinfo
from typing import Any

from . import _native
from ._arguments import is_instance, require
from ._errors import InputError, OutOfRangeError, WrongTypeError
from ._inference import dtype_kind
from ._values import fill_value

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
_MICROSECOND = datetime.timedelta(microseconds=1)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_PLAIN = (type(None), bool, int, float, str, bytes)
_CONVERTED = (decimal.Decimal, datetime.date, datetime.time, datetime.timedelta)
_MAX_DIGITS = 38


def is_single_value(given: Any) -> bool:
    is_numpy_scalar = dtype_kind(given) is not None and getattr(given, "ndim", None) == 0
    return (
        isinstance(given, _PLAIN + _CONVERTED)
        or is_numpy_scalar
        or is_instance(given, "pyarrow", "Scalar")
    )


def literal(given: Any) -> _native.Expr:
    return _native.Expr.literal(native_value(given))


def native_value(given: Any) -> object:
    """Return a value as the native module takes it: plain, as a kind and a number, or as Arrow."""
    if isinstance(given, _PLAIN):
        return given
    if not is_single_value(given):
        raise WrongTypeError(f"expected an expression or one value, and not {given!r:.100}")
    # These are NaT, or the times of pandas that Python's own cannot hold.
    if isinstance(given, datetime.datetime) and given != given:
        return None
    if getattr(given, "nanosecond", 0) or getattr(given, "nanoseconds", 0):
        pyarrow = require("pyarrow")
        is_time = isinstance(given, datetime.datetime)
        kind = (
            pyarrow.timestamp("ns", given.tzinfo and "UTC") if is_time else pyarrow.duration("ns")
        )
        return pyarrow.array([given], kind)
    match given:
        case decimal.Decimal():
            return _decimal(given)
        case datetime.datetime() if given.utcoffset() is None:
            return _ticks("timestamp", given.replace(tzinfo=_EPOCH.tzinfo) - _EPOCH)
        case datetime.datetime():
            return _ticks("instant", given - _EPOCH)
        case datetime.date():
            return "date", (given - _EPOCH.date()).days, 0
        case datetime.time():
            return _ticks("time", datetime.datetime.combine(_EPOCH, given, _EPOCH.tzinfo) - _EPOCH)
        case datetime.timedelta():
            return _ticks("duration", given)
    return fill_value(given)


def _ticks(kind: str, length: datetime.timedelta) -> tuple[str, int, int]:
    if abs(ticks := length // _MICROSECOND) >= 2**63:
        raise InputError(f"{length} has more microseconds than 64 bits hold")
    return kind, ticks, 0


def _decimal(given: decimal.Decimal) -> tuple[str, int, int]:
    sign, digits, exponent = given.as_tuple()
    if isinstance(exponent, str) or max(len(digits) + max(exponent, 0), -exponent) > _MAX_DIGITS:
        raise InputError(f"{given} is not a decimal of up to {_MAX_DIGITS} digits")
    return "decimal", int(decimal.Decimal((sign, digits, max(exponent, 0)))), max(-exponent, 0)


def plain_value(answer: object) -> Any:
    """Convert the answer of a reduction. As in Polars, times lose what is below a microsecond."""
    if not isinstance(answer, tuple):
        return answer
    kind, number, *details = answer
    if kind == "decimal":
        return decimal.Decimal(f"{number}e-{details[0]}")
    try:
        if kind == "date":
            return _EPOCH.date() + datetime.timedelta(days=number)
        length = number * _NANOSECONDS[details[0]] // 1000 * _MICROSECOND
        if kind != "timestamp":
            return length if kind == "duration" else (_EPOCH + length).time()
        time = _EPOCH + length
        return time.astimezone(_zone(details[1])) if details[1] else time.replace(tzinfo=None)
    except OverflowError as error:
        raise OutOfRangeError(f"Python has no {kind} for {number}; cast it to int64") from error


def _zone(name: str) -> datetime.tzinfo:
    if offset := re.fullmatch(r"([+-])(\d\d):?(\d\d)?", name):
        minutes = int(offset[2]) * 60 + int(offset[3] or 0)
        return datetime.timezone(datetime.timedelta(minutes=int(offset[1] + "1") * minutes))
    return datetime.timezone.utc if name == "UTC" else zoneinfo.ZoneInfo(name)
