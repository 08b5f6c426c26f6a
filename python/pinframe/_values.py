"""Converting Python's values to Arrow's, exactly or not at all."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
import numbers
from collections.abc import Iterator
from typing import Any, TypeAlias

from ._arguments import CONVERSION_ERRORS, TENSOR_EXTENSION, ArrowType, extension_name, require
from ._errors import InputError, WrongTypeError
from ._inference import changed_in_array, changed_values, dtype_kind

# A fill value is a bool, int, float, str or bytes, a scalar of NumPy or pyarrow, or anything that
# pyarrow makes a scalar of.
FillValue: TypeAlias = Any

# These classes have no single Arrow type, so their values take the column's.
_UNTYPED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, list, tuple, dict)


def arrow_array(values: Any) -> Any:
    """Return an array of the type that pyarrow infers. For much text it is a chunked array."""
    try:
        converted = require("pyarrow").array(values)
    except CONVERSION_ERRORS as error:
        raise WrongTypeError(f"Arrow has no type for the values: {error}") from error
    refuse_changed(changed_in_array(converted, values), converted.type)
    return converted


def refuse_changed(changed: Iterator[Any], arrow_type: Any) -> None:
    try:
        found = list(itertools.islice(changed, 1))
    except CONVERSION_ERRORS as error:
        raise WrongTypeError(f"Arrow has no type for the values: {error}") from error
    if found:
        raise InputError(
            f"as {arrow_type}, the value {found[0]!r:.100} could change; "
            "give the values one type, or pass a pyarrow array of the type that you mean"
        )


def fill_value(given: FillValue) -> object:
    """Return the value as the native module takes it: plain, or as an Arrow array of one row."""
    if given is None or isinstance(given, bool | int | float | str | bytes):
        return given
    if dtype_kind(given) in ("b", "i", "u", "f") and given.ndim == 0:
        # Unlike `item`, this gives None for a masked value.
        return given.tolist()
    if dtype_kind(given) in ("M", "m") and given.ndim == 0:
        return arrow_array(given.reshape(1))
    if isinstance(given, numbers.Integral):
        return int(given)
    pyarrow = require("pyarrow")
    if not isinstance(given, pyarrow.Scalar):
        return arrow_array([given])
    try:
        return pyarrow.repeat(given, 1)
    except NotImplementedError as error:
        raise WrongTypeError(
            f"pyarrow {pyarrow.__version__} makes no array of a scalar of {given.type}"
        ) from error


def fill_value_for(column: ArrowType, given: FillValue) -> object:
    """Return `fill_value`, but give a time, a decimal, a list or a dict the column's own type."""
    is_untyped = isinstance(given, _UNTYPED) or bool(getattr(given, "ndim", None))
    value = None if is_untyped else fill_value(given)
    if not is_untyped and not hasattr(value, "type"):
        return value
    pyarrow = require("pyarrow")
    field = pyarrow.field(column)
    extension, arrow_type = extension_name(field), _value_type(field.type)
    described = f"{extension or field.type}" + (f" in column {field.name!r}" if field.name else "")
    if pyarrow.types.is_null(arrow_type):
        return fill_value(given)
    if not is_untyped:
        own = getattr(value, "type", None)
        # The device sees only what an extension type is stored as.
        if own != field.type and (extension or isinstance(own, pyarrow.BaseExtensionType)):
            raise InputError(f"a value of {own} cannot fill {described}")
        return value
    if extension not in (None, TENSOR_EXTENSION):
        raise InputError(
            f"{given!r:.100} is no value of {described}; fill it with a pyarrow scalar"
        )
    try:
        pyarrow.array([], arrow_type)
    except NotImplementedError as error:
        raise InputError(
            f"pyarrow makes no {described} of Python's values; fill it with a pyarrow scalar"
        ) from error
    with contextlib.suppress(pyarrow.ArrowException, *CONVERSION_ERRORS):
        row = [_flat_tensor(given, field.type)]
        # The check comes first, since pyarrow aborts the process on some wrong values.
        if not any(True for _ in changed_values(row, arrow_type)):
            converted = pyarrow.array(row, arrow_type)
            # Under a null struct, pyarrow can leave an index that its dictionary lacks.
            converted.validate(full=True)
            return converted
    raise InputError(f"{given!r:.100} does not fit {described} exactly")


def _value_type(arrow_type: Any) -> Any:
    """Return the Arrow type of the values that an extension, a dictionary or runs hold."""
    pyarrow = require("pyarrow")
    if isinstance(arrow_type, pyarrow.BaseExtensionType):
        return _value_type(arrow_type.storage_type)
    types = pyarrow.types
    is_encoded = types.is_dictionary(arrow_type) or types.is_run_end_encoded(arrow_type)
    return _value_type(arrow_type.value_type) if is_encoded else arrow_type


def _flat_tensor(given: FillValue, arrow_type: Any) -> FillValue:
    """Flatten an array that has a tensor column's shape. Any other value is returned as it is."""
    is_tensor = isinstance(arrow_type, require("pyarrow").FixedShapeTensorType)
    if not is_tensor or dtype_kind(given) is None:
        return given
    order = list(arrow_type.permutation or ())
    has_shape = list(given.shape) == list(arrow_type.shape) and order == sorted(order)
    return given.reshape(-1) if has_shape and given.ndim > 1 else given
