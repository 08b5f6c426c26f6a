"""Descriptions of tensors that are to be made from a table's columns."""

from __future__ import annotations

import copy
import functools
import numbers
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

from . import _native
from ._arguments import NumberType, check_count, check_names, number_type
from ._errors import InputError, WrongTypeError
from ._values import FillValue, fill_value

# Coefficients are a number, nested sequences of numbers, or an array of NumPy, PyTorch or JAX.
Coefficients: TypeAlias = Any


def _plain(given: Any) -> Any:
    """Return an array or a series of any library as Python's own values."""
    if hasattr(given, "to_arrow") and not hasattr(given, "to_list"):
        given = given.to_arrow()
    for method in ("to_pylist", "tolist", "to_list"):
        if hasattr(given, method):
            return getattr(given, method)()
    return given


def _shaped(option: str, given: Coefficients) -> tuple[list[float], list[int]] | None:
    """Return coefficients in row-major order, and their shape."""
    if given is None:
        return None
    values, shape = [_plain(given)], []
    while values and all(isinstance(it, list | tuple | range) for it in values):
        shape.append(len(values[0]))
        if any(len(it) != shape[-1] for it in values):
            raise InputError(f"the lists in `{option}` must be equally long")
        values = [_plain(item) for it in values for item in it]
    if not all(isinstance(it, numbers.Real) for it in values):
        raise WrongTypeError(f"`{option}` takes a number or an array of them")
    try:
        return [float(it) for it in values], shape
    except OverflowError as error:
        raise InputError(f"`{option}` must be finite: {error}") from error


def _type_or_none(dtype: NumberType | None) -> object:
    return None if dtype is None else number_type(dtype)


class TensorSpec:
    """Says how to make one tensor from a table's columns, for `Table.tensor` or a `DataLoader`.

    It never changes, and holds no rows. The methods of `Column` and `Table` that have the same
    names say what each makes, and what the options mean.
    """

    __slots__ = ("_call", "_handle")
    # The static method that made it, with its arguments.
    _call: tuple[str, object, dict[str, Any]]
    _handle: _native.TensorSpec

    def __init__(self) -> None:
        raise TypeError("a TensorSpec comes from its static methods, such as TensorSpec.column")

    @classmethod
    def _make(
        cls, native: _native.TensorSpec, method: str, subject: object, **options: Any
    ) -> TensorSpec:
        spec = cls.__new__(cls)
        lossy = options.get("lossy")
        handle = native.with_options(
            _type_or_none(options.get("dtype")),
            fill_value(options.get("fill")),
            None if lossy is None else bool(lossy),
            _shaped("scale", options.get("scale")),
            _shaped("shift", options.get("shift")),
        )
        given = {name: copy.copy(it) for name, it in options.items() if it is not None}
        object.__setattr__(spec, "_handle", handle)
        object.__setattr__(spec, "_call", (method, subject, given))
        return spec

    @staticmethod
    def column(
        name: str,
        *,
        dtype: NumberType | None = None,
        fill: FillValue = None,
        lossy: bool | None = None,
        scale: Coefficients = None,
        shift: Coefficients = None,
    ) -> TensorSpec:
        """Describe `Column.tensor`. A loader's `dtype`, `fill` and `lossy` stand in for None."""
        check_names([name])
        options = {"dtype": dtype, "fill": fill, "lossy": lossy, "scale": scale, "shift": shift}
        return TensorSpec._make(_native.TensorSpec.column(name), "column", name, **options)

    @staticmethod
    def matrix(
        names: Sequence[str],
        *,
        dtype: NumberType | None = None,
        fill: FillValue = None,
        lossy: bool | None = None,
        scale: Coefficients = None,
        shift: Coefficients = None,
    ) -> TensorSpec:
        """Describe `Table.matrix`. A loader's `dtype`, `fill` and `lossy` stand in for None."""
        if isinstance(names, set | frozenset):
            raise WrongTypeError("a set's order differs between processes, so give a list of names")
        names = [names] if isinstance(names, str) else list(names)
        check_names(names)
        options = {"dtype": dtype, "fill": fill, "lossy": lossy, "scale": scale, "shift": shift}
        return TensorSpec._make(_native.TensorSpec.matrix(names), "matrix", names, **options)

    @staticmethod
    def pad(
        name: str,
        length: int | None = None,
        *,
        value: FillValue = 0,
        dtype: NumberType | None = None,
        fill: FillValue = None,
        lossy: bool | None = None,
        scale: Coefficients = None,
        shift: Coefficients = None,
    ) -> TensorSpec:
        """Describe `Column.pad`."""
        check_names([name])
        native = _native.TensorSpec.padded(name, check_count("length", length), fill_value(value))
        options = {"dtype": dtype, "fill": fill, "lossy": lossy, "scale": scale, "shift": shift}
        return TensorSpec._make(native, "pad", name, length=length, value=value, **options)

    @staticmethod
    def lengths(name: str, *, dtype: NumberType | None = None) -> TensorSpec:
        """Describe `Column.lengths`."""
        check_names([name])
        return TensorSpec._make(_native.TensorSpec.lengths(name), "lengths", name, dtype=dtype)

    @staticmethod
    def items(
        name: str,
        *,
        dtype: NumberType | None = None,
        fill: FillValue = None,
        lossy: bool | None = None,
        scale: Coefficients = None,
        shift: Coefficients = None,
    ) -> TensorSpec:
        """Describe `Column.items`."""
        check_names([name])
        options = {"dtype": dtype, "fill": fill, "lossy": lossy, "scale": scale, "shift": shift}
        return TensorSpec._make(_native.TensorSpec.items(name), "items", name, **options)

    @staticmethod
    def offsets(
        name: str, *, include_end: bool = False, dtype: NumberType | None = None
    ) -> TensorSpec:
        """Describe `Column.offsets`."""
        check_names([name])
        native = _native.TensorSpec.offsets(name, bool(include_end))
        return TensorSpec._make(native, "offsets", name, include_end=include_end, dtype=dtype)

    @staticmethod
    def codes(
        name: str,
        categories: Iterable[str] | Iterable[bytes] | Iterable[int] | None = None,
        *,
        unknown: int | None = None,
        dtype: NumberType | None = None,
        fill: FillValue = None,
    ) -> TensorSpec:
        """Describe `Column.codes`. The categories are hashed now, and uploaded on first use."""
        check_names([name])
        if categories is not None:
            categories = _plain(categories)
            # The order of a set's text differs between processes, and with it the codes.
            is_ordered = not isinstance(categories, str | bytes | set | frozenset)
            if not (is_ordered and isinstance(categories, Iterable)):
                raise WrongTypeError(f"the categories are a list, not {reprlib.repr(categories)}")
        listed = None if categories is None else list(categories)
        is_code = isinstance(unknown, numbers.Integral) and -(1 << 63) <= int(unknown) < 1 << 63
        if not (unknown is None or is_code):
            raise InputError(f"`unknown` must be an integer that fits int64, and is {unknown!r}")
        native = _native.TensorSpec.codes(name, listed, unknown)
        options = {"categories": listed, "unknown": unknown, "dtype": dtype, "fill": fill}
        return TensorSpec._make(native, "codes", name, **options)

    @property
    def column_names(self) -> list[str]:
        """The names of the columns that it reads."""
        return self._handle.names()

    def _to_native(
        self, dtype: NumberType | None = None, fill: FillValue = None, lossy: bool = False
    ) -> _native.TensorSpec:
        """Apply a loader's defaults, where a column or a matrix has no such options of its own."""
        return self._handle.with_defaults(_type_or_none(dtype), fill_value(fill), bool(lossy))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a TensorSpec cannot be changed")

    def __reduce__(self) -> tuple[Any, ...]:
        method, subject, options = self._call
        return functools.partial(getattr(TensorSpec, method), subject, **options), ()

    def __copy__(self) -> TensorSpec:
        return self

    def __deepcopy__(self, memo: object) -> TensorSpec:
        return self

    def __repr__(self) -> str:
        method, subject, options = self._call
        given = [f"{name}={reprlib.repr(it)}" for name, it in options.items()]
        return f"pinframe.TensorSpec.{method}({', '.join([repr(subject), *given])})"
