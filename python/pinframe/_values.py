"""Python's values as Arrow's, exactly or not at all."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
import numbers
from collections.abc import Iterator
from typing import Any, TypeAlias

from ._arguments import REFUSALS, TENSOR, ArrowType, about, extension_of, needed
from ._errors import InputError, WrongTypeError
from ._inference import changed_in, dtype_kind, misfits

# A bool, int, float, str or bytes, a scalar of NumPy or pyarrow, or what pyarrow makes one of.
FillValue: TypeAlias = Any

# These have no one Arrow type, so they take the column's.
_UNTYPED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, list, tuple, dict)


def arrow_array(values: Any) -> Any:
    """An array, or for much text a chunked one, of the type that pyarrow infers."""
    try:
        converted = needed("pyarrow").array(values)
    except REFUSALS as error:
        raise WrongTypeError(f"Arrow has no type for the values: {error}") from error
    _refuse_any(changed_in(converted, values), converted.type)
    return converted


def check_objects(values: Any, kind: Any, name: str) -> None:
    """The same check for a series or an index of pandas, whose missing values arrive as null."""
    pandas = needed("pandas")
    if values.dtype != object or pandas.api.types.infer_dtype(values) == "string":
        return
    changed = misfits(values.dropna().tolist(), kind)
    with about(f"the column {name!r}"):
        _refuse_any((it for it in changed if pandas.isna(it) is not True), kind)


def _refuse_any(changed: Iterator[Any], kind: Any) -> None:
    try:
        found = list(itertools.islice(changed, 1))
    except REFUSALS as error:
        raise WrongTypeError(f"Arrow has no type for the values: {error}") from error
    if found:
        raise InputError(
            f"as {kind}, the value {found[0]!r:.100} could change; "
            "give the values one type, or pass a pyarrow array of the type that you mean"
        )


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
    is_untyped = isinstance(given, _UNTYPED) or bool(getattr(given, "ndim", None))
    value = None if is_untyped else fill_value(given)
    if not is_untyped and not hasattr(value, "type"):
        return value
    pyarrow = needed("pyarrow")
    field = pyarrow.field(column)
    extension, kind = extension_of(field), _decoded(field.type)
    described = f"{extension or field.type}" + (f" in column {field.name!r}" if field.name else "")
    if pyarrow.types.is_null(kind):
        return fill_value(given)
    if not is_untyped:
        own = getattr(value, "type", None)
        # The device sees only what an extension type is stored as.
        if own != field.type and (extension or isinstance(own, pyarrow.BaseExtensionType)):
            raise InputError(f"a value of {own} cannot fill {described}")
        return value
    if extension not in (None, TENSOR):
        raise InputError(
            f"{given!r:.100} is no value of {described}; fill it with a pyarrow scalar"
        )
    try:
        pyarrow.array([], kind)
    except NotImplementedError as error:
        raise InputError(
            f"pyarrow makes no {described} of Python's values; fill it with a pyarrow scalar"
        ) from error
    with contextlib.suppress(pyarrow.ArrowException, *REFUSALS):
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
