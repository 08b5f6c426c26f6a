"""The operators and methods that expressions and columns have in common."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypeVar

from . import _native
from ._errors import InputError, WrongTypeError
from ._scalars import is_single_value, native_value

if TYPE_CHECKING:
    from typing_extensions import Self

Answer = TypeVar("Answer")

_PATTERN_SIGNS = frozenset(r"\.^$*+?()[]{}|")
# The comparisons with the lower and the upper bound.
_BOUNDS = {"both": (">=", "<="), "left": (">=", "<"), "right": (">", "<="), "none": (">", "<")}


class Operators(Generic[Answer]):
    """A null operand gives a null, unless a method says otherwise. Reductions leave nulls out."""

    __slots__ = ()
    # With this, NumPy's numbers and arrays leave an operator to the other operand.
    __array_priority__ = 1000

    def _combined(self, build: Callable[..., _native.Expr], *others: Any) -> Self:
        """Apply `build` to the native expressions for itself and for the other operands."""
        raise NotImplementedError

    def _reduced(self, name: builtins.str, ddof: int = 0) -> Answer:
        raise NotImplementedError

    def _bound(self, given: Any) -> Any:
        """Return the operand that a bound stands for."""
        return given

    def _unary(self, name: builtins.str) -> Self:
        return self._combined(lambda own: own.unary(name))

    def _binary(self, name: builtins.str, other: Any) -> Self:
        return self._combined(lambda own, right: own.binary(name, right), other)

    def _reflected(self, name: builtins.str, other: Any) -> Self:
        return self._combined(lambda own, left: left.binary(name, own), other)

    def __bool__(self) -> NoReturn:
        raise WrongTypeError(
            f"a value of {type(self).__name__} is neither true nor false; use &, | and ~ with "
            "brackets around each comparison, or `any`, `all` or `is_between`"
        )

    def __add__(self, other: Any) -> Self:
        return self._binary("+", other)

    def __radd__(self, other: Any) -> Self:
        return self._reflected("+", other)

    def __sub__(self, other: Any) -> Self:
        return self._binary("-", other)

    def __rsub__(self, other: Any) -> Self:
        return self._reflected("-", other)

    def __mul__(self, other: Any) -> Self:
        return self._binary("*", other)

    def __rmul__(self, other: Any) -> Self:
        return self._reflected("*", other)

    def __truediv__(self, other: Any) -> Self:
        return self._binary("/", other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._reflected("/", other)

    def __floordiv__(self, other: Any) -> Self:
        return self._binary("//", other)

    def __rfloordiv__(self, other: Any) -> Self:
        return self._reflected("//", other)

    def __mod__(self, other: Any) -> Self:
        return self._binary("%", other)

    def __rmod__(self, other: Any) -> Self:
        return self._reflected("%", other)

    def __pow__(self, other: Any) -> Self:
        return self._binary("**", other)

    def __rpow__(self, other: Any) -> Self:
        return self._reflected("**", other)

    def __and__(self, other: Any) -> Self:
        return self._binary("&", other)

    def __rand__(self, other: Any) -> Self:
        return self._reflected("&", other)

    def __or__(self, other: Any) -> Self:
        return self._binary("|", other)

    def __ror__(self, other: Any) -> Self:
        return self._reflected("|", other)

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self._binary("==", other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return self._binary("!=", other)

    def __lt__(self, other: Any) -> Self:
        return self._binary("<", other)

    def __le__(self, other: Any) -> Self:
        return self._binary("<=", other)

    def __gt__(self, other: Any) -> Self:
        return self._binary(">", other)

    def __ge__(self, other: Any) -> Self:
        return self._binary(">=", other)

    __hash__ = object.__hash__

    def __invert__(self) -> Self:
        return self._unary("not")

    def __neg__(self) -> Self:
        return self._unary("negate")

    def __abs__(self) -> Self:
        return self.abs()

    def is_null(self) -> Self:
        """Return whether it is null, which is never null itself. It takes any type."""
        return self._unary("is_null")

    def is_not_null(self) -> Self:
        """Return the opposite of `is_null`."""
        return self._combined(lambda own: own.unary("is_null").unary("not"))

    def is_nan(self) -> Self:
        """Return whether it is NaN."""
        return self._unary("is_nan")

    def is_in(self, values: Iterable[Any]) -> Self:
        """Return whether it is exactly one of the values. A None among those matches nothing."""
        if is_single_value(values):
            raise WrongTypeError(f"is_in takes a list of values, and not {values!r:.100}")
        natives = [native_value(value) for value in values]
        return self._combined(lambda own: own.is_in(natives))

    def is_between(
        self, lower: Any, upper: Any, closed: Literal["both", "left", "right", "none"] = "both"
    ) -> Self:
        """Return whether it lies between the bounds. `closed` says which of those count."""
        if closed not in _BOUNDS:
            raise InputError(f"closed is one of {', '.join(_BOUNDS)}, and not {closed!r}")
        above, below = _BOUNDS[closed]
        return self._combined(
            lambda own, low, high: own.binary(above, low).binary("&", own.binary(below, high)),
            self._bound(lower),
            self._bound(upper),
        )

    def clip(self, lower_bound: Any = None, upper_bound: Any = None) -> Self:
        """Move it between the bounds, and keep its type. A null bound does not limit it."""
        return self._combined(_native.Expr.clip, self._bound(lower_bound), self._bound(upper_bound))

    def abs(self) -> Self:
        """Return its absolute value."""
        return self._unary("abs")

    def sqrt(self) -> Self:
        """Return its square root, as a float."""
        return self._unary("sqrt")

    def log(self, base: Any = math.e) -> Self:
        """Return its logarithm, as a float."""
        return self._binary("log", base)

    def exp(self) -> Self:
        """Return e to its power, as a float."""
        return self._unary("exp")

    def starts_with(self, prefix: Any) -> Self:
        """Return whether its text or bytes start with the other's."""
        return self._binary("starts_with", prefix)

    def ends_with(self, suffix: Any) -> Self:
        """Return whether its text or bytes end with the other's."""
        return self._binary("ends_with", suffix)

    def contains(self, pattern: Any, *, literal: bool = False) -> Self:
        """Return whether its text or bytes contain the other's.

        Polars would read `pattern` as a regular expression, which pinframe has none of. So one with
        signs such as `.` or `|` is refused, unless you say `literal=True`.
        """
        if isinstance(pattern, str) and not literal and _PATTERN_SIGNS.intersection(pattern):
            raise InputError(f"{pattern!r} looks like a regular expression; say literal=True")
        return self._binary("contains", pattern)

    def count(self) -> Answer:
        """Count the values that are not null."""
        return self._reduced("count")

    def sum(self) -> Answer:
        """Add the values, or count true Booleans. Integers and decimals are added exactly."""
        return self._reduced("sum")

    def min(self) -> Answer:
        """Find the least value, or None if there is none. It is NaN only if all are."""
        return self._reduced("min")

    def max(self) -> Answer:
        """Find the greatest value, or None if there is none. It is NaN only if all are."""
        return self._reduced("max")

    def mean(self) -> Answer:
        """Find the mean, or None if there is no value."""
        return self._reduced("mean")

    def std(self, ddof: int = 1) -> Answer:
        """Find the standard deviation. Its divisor is the count less `ddof`."""
        if ddof not in range(256):
            raise InputError(f"ddof is an integer from 0 to 255, and not {ddof!r}")
        return self._reduced("std", int(ddof))

    def any(self) -> Answer:
        """Tell whether any Boolean is true."""
        return self._reduced("any")

    def all(self) -> Answer:
        """Tell whether no Boolean is false."""
        return self._reduced("all")

    @property
    def str(self) -> Self:
        """Itself, so that Polars' spelling `.str.starts_with(...)` works too."""
        return self
