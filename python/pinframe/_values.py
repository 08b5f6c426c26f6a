"""Python's values as Arrow's, exactly or not at all."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
import numbers
from typing import Any, TypeAlias

from ._arguments import ArrowType, needed
from ._errors import InputError, WrongTypeError
from ._inference import changed_in, dtype_kind, misfits

# A bool, int, float, str or bytes, a scalar of NumPy or pyarrow, or what pyarrow makes one of.
FillValue: TypeAlias = Any

# These have no one Arrow type, so they take the column's.
_UNTYPED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, list, tuple, dict)
# pyarrow raises SystemError for a null scalar among fixed-size lists.
_REFUSALS = (ValueError, TypeError, NotImplementedError, ArithmeticError, LookupError, SystemError)


def arrow_array(values: Any) -> Any:
    """An array, or for much text a chunked one, of the type that pyarrow infers."""
    pyarrow = needed("pyarrow")
    try:
        converted = pyarrow.array(values)
        changed = list(itertools.islice(changed_in(converted, values), 1))
    except _REFUSALS as error:
        raise WrongTypeError(f"Arrow has no type for the values: {error}") from error
    if changed:
        raise InputError(
            f"as {converted.type}, the value {changed[0]!r:.100} could change; "
            "pass a pyarrow array of the type that you mean"
        )
    return converted


def fill_value(given: FillValue) -> object:
    """A plain value, or an Arrow array of one row."""
    if given is None or isinstance(given, bool | int | float | str | bytes):
        return given
    if dtype_kind(given) in ("b", "i", "u", "f") and given.ndim == 0:
        # Unlike `item`, this gives None for a masked value.
        return given.tolist()
    if dtype_kind(given) in ("M", "m") and given.ndim == 0:
        return arrow_array(given.reshape(1))
    if isinstance(given, numbers.Integral):
        return int(given)
    pyarrow = needed("pyarrow")
    if not isinstance(given, pyarrow.Scalar):
        return arrow_array([given])
    try:
        return pyarrow.repeat(given, 1)
    except NotImplementedError as error:
        raise WrongTypeError(
            f"pyarrow {pyarrow.__version__} makes no array of a scalar of {given.type}"
        ) from error


def fill_value_for(column: ArrowType, given: FillValue) -> object:
    """The same, with a time, a decimal, a list or a dict in the column's own type."""
    if not isinstance(given, _UNTYPED) and not getattr(given, "ndim", 0):
        return fill_value(given)
    pyarrow = needed("pyarrow")
    field = pyarrow.field(column)
    kind = _decoded(field.type)
    described = f"{field.type} in column {field.name!r}" if field.name else field.type
    try:
        pyarrow.array([], kind)
    except NotImplementedError as error:
        raise InputError(
            f"pyarrow makes no {described} of Python's values; fill it with a pyarrow scalar"
        ) from error
    with contextlib.suppress(pyarrow.ArrowException, *_REFUSALS):
        row = [_flat_tensor(given, field.type)]
        # The check comes first, since pyarrow aborts the process on some misfits.
        if not any(True for _ in misfits(row, kind)):
            converted = pyarrow.array(row, kind)
            # Under a null struct, pyarrow can leave an index that its dictionary lacks.
            converted.validate(full=True)
            return converted
    raise InputError(f"{given!r:.100} does not fit {described} exactly")


def _decoded(kind: Any) -> Any:
    """The Arrow type of the values that an extension, a dictionary or runs hold."""
    pyarrow = needed("pyarrow")
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _decoded(kind.storage_type)
    is_encoded = pyarrow.types.is_dictionary(kind) or pyarrow.types.is_run_end_encoded(kind)
    return _decoded(kind.value_type) if is_encoded else kind


def _flat_tensor(given: FillValue, kind: Any) -> FillValue:
    """An array of a tensor column's shape in the order that it is stored, or else `given`."""
    if not isinstance(kind, needed("pyarrow").FixedShapeTensorType) or dtype_kind(given) is None:
        return given
    order = list(kind.permutation or ())
    has_shape = list(given.shape) == list(kind.shape) and order == sorted(order)
    return given.reshape(-1) if has_shape and given.ndim > 1 else given
