"""Checks of arguments, and other helpers that several calls share."""

from __future__ import annotations

import importlib
import inspect
import numbers
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, TypeVar

from ._errors import InputError, WrongTypeError

TENSOR_EXTENSION = "arrow.fixed_shape_tensor"

# pyarrow and pandas raise these for values that they cannot convert. pyarrow raises SystemError for
# a null scalar among fixed-size lists.
CONVERSION_ERRORS = (
    ArithmeticError,
    LookupError,
    NotImplementedError,
    SystemError,
    TypeError,
    ValueError,
)

_Count = TypeVar("_Count", int, "int | None")


class ArrowType(Protocol):
    def __arrow_c_schema__(self) -> object: ...


# A number type is one of NumPy's names, such as "float32", a dtype of NumPy or PyTorch, or an
# Arrow type.
NumberType: TypeAlias = "str | type | ArrowType | Any"


def require(module: str) -> Any:
    """Import a library that only some calls need."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        error.msg = f"this call of pinframe needs {module}: {error.msg}"
        raise


def is_instance(given: object, module: str, *classes: str) -> bool:
    """Whether an object has one of a library's classes. This never imports the library."""
    if (library := sys.modules.get(module)) is not None:
        for name in classes:
            if isinstance(given, getattr(library, name)):
                return True
    return False


def extension_name(field: Any, *, only_unknown: bool = False) -> str | None:
    """Return the name of a field's extension type. pyarrow keeps an unknown one as metadata."""
    if not only_unknown and (name := getattr(field.type, "extension_name", None)):
        return str(name)
    return (field.metadata or {}).get(b"ARROW:extension:name", b"").decode() or None


def check_names(names: Iterable[str]) -> None:
    """Refuse names that are not strings, or that Arrow's C interface would cut at a NUL."""
    for name in names:
        if not isinstance(name, str):
            raise WrongTypeError(f"a column's name is a string, and not {name!r}")
        if "\0" in name:
            raise InputError(f"the name {name!r} has a NUL character, which Arrow cannot pass on")


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Put the subject, such as a column, in front of the message of an error in the input."""
    try:
        yield
    except (InputError, WrongTypeError) as error:
        error.args = (f"{subject}: {error}",)
        raise


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called this package."""
    level = 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if str(frame.f_globals.get("__package__")).partition(".")[0] != __package__:
            break
        level += 1
    warnings.warn(message, category, stacklevel=level)


def check_count(name: str, given: _Count) -> _Count:
    if given is not None and not (isinstance(given, numbers.Integral) and 0 <= given < 1 << 63):
        raise InputError(f"{name} must be a whole number that is not negative, and is {given!r}")
    return given


def number_type(given: NumberType) -> str | ArrowType:
    """Return the type as the native module takes it: NumPy's name, or an Arrow type."""
    if isinstance(given, str) or hasattr(given, "__arrow_c_schema__"):
        return given
    # Classes such as numpy.float32 have a name, and dtypes print as one: torch.float32, Float32.
    name = given.__name__ if isinstance(given, type) else str(given).rpartition(".")[2]
    return {"int": "int64", "float": "float64"}.get(name, name.lower())
