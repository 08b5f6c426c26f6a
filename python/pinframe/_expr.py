"""Expressions, which name a table's columns and are computed on its device."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

from . import _native
from ._arguments import NumberType, number_type
from ._errors import WrongTypeError
from ._operators import Operators
from ._scalars import literal


class Reduction:
    """One value that sums up an expression's rows, such as `col("x").sum()`. See `Table.reduce`."""

    __slots__ = ("_native",)

    def __init__(self, name: str, values: _native.Expr, ddof: int) -> None:
        self._native = (name, values, ddof)

    def __repr__(self) -> str:
        return f"<pinframe.Reduction {self._native[0]} of {self._native[1]}>"


class Expr(Operators[Reduction]):
    """A value for each row of a table, spelled as in Polars. It starts from `col`, `lit` or `when`.

    Building one calls no device. Its names and types are checked when a table is given it. As in
    Polars, a string is a literal, but names a column in `is_between`, `clip` and `when`.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Expr) -> None:
        if not isinstance(native, _native.Expr):
            raise TypeError("an Expr comes from col, lit or when")
        self._native = native

    def _combined(self, build: Callable[..., _native.Expr], *others: Any) -> Any:
        return Expr(build(self._native, *map(_operand, others)))

    def _reduced(self, name: builtins.str, ddof: int = 0) -> Reduction:
        return Reduction(name, self._native, ddof)

    def _bound(self, given: Any) -> Any:
        return col(given) if isinstance(given, str) else given

    def fill_null(self, value: Any) -> Expr:
        """Return the other value where it is null, in a type that holds both."""
        return self._binary("fill_null", value)

    def cast(self, dtype: NumberType) -> Expr:
        """Convert between Booleans, numbers, decimals and times. Those last two need Arrow types.

        A float becomes an integer by truncating, and a decimal rounds to the nearest even digit. A
        value outside the new type's range raises `OutOfRangeError`.
        """
        native = number_type(dtype)
        return Expr(self._native.cast("bool" if native == "boolean" else native))

    def __repr__(self) -> builtins.str:
        return f"<pinframe.Expr {self._native}>"


class When:
    """A choice whose last condition has no value yet. See `when`."""

    def __init__(self, earlier: _Branches, condition: Any) -> None:
        self._earlier, self._condition = earlier, named_or_given(condition)

    def then(self, value: Any) -> Then:
        """Give the value for the last condition."""
        return Then((*self._earlier, (self._condition, named_or_given(value))))


class Then(Expr):
    """A choice that can get more conditions. It is null where none is true. See `when`."""

    __slots__ = ("_branches",)

    def __init__(self, branches: _Branches) -> None:
        self._branches = branches
        super().__init__(self.otherwise(None)._native)

    def when(self, condition: Any) -> When:
        """Add a condition for the rows that are left."""
        return When(self._branches, condition)

    def otherwise(self, value: Any) -> Expr:
        """Give the value for the rows that are left."""
        rest = named_or_given(value)
        for condition, chosen in reversed(self._branches):
            rest = condition.choose(chosen, rest)
        return Expr(rest)


_Branches = tuple[tuple[_native.Expr, _native.Expr], ...]


def col(name: str) -> Expr:
    """Return the column of this name, in whichever table is given the expression."""
    if not isinstance(name, str):
        raise WrongTypeError(f"col takes one name, and not {name!r}")
    return Expr(_native.Expr.column(name))


def lit(value: Any) -> Expr:
    """Return the same value for every row. A number takes the type of what it is combined with."""
    return Expr(literal(value))


def when(condition: Any) -> When:
    """Start a choice: `when(a).then(x).when(b).then(y).otherwise(z)`.

    Each row gets the value of the first condition that is true for it.
    """
    return When((), condition)


def _operand(given: Any) -> _native.Expr:
    return given._native if isinstance(given, Expr) else literal(given)


def named_or_given(given: Any) -> _native.Expr:
    """Return the column that a string names, and any other operand as it is."""
    return _native.Expr.column(given) if isinstance(given, str) else _operand(given)


ROW_COUNT = Reduction("count", _native.Expr.literal(True), 0)
