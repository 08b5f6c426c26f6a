"""Arrow's columns as pandas' arrays, with the same values and the dtypes that they came with."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from . import _categories
from ._arguments import REFUSALS, TENSOR, extension_of, needed, warn
from ._errors import Error, InputError, WrongTypeError
from ._pandas import Entry

INTEGERS = [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]

# Each with the Arrow types that it holds unchanged.
NULLABLE_DTYPES = {dtype: {dtype.lower()} for dtype in INTEGERS} | {
    "boolean": {"bool"},
    "Float32": {"float"},
    "Float64": {"double"},
    "string": {"string", "large_string"},
}

# A column's Arrow type tells these dtypes, and its entry may be that of a column that it replaced.
IMPLIED_DTYPES = re.compile(
    r"(u?int|float)\d+|bool|object|str|(datetime64|timedelta64|period|interval)\b.*"
)

# pyarrow gives the values of these extension types. Of others it gives the storage.
READABLE_EXTENSIONS = {TENSOR, "arrow.json", "arrow.uuid"}
WIDE_INTEGERS = {"pinframe.int128": True, "pinframe.uint128": False}


def to_arrays(table: Any, entries: Sequence[Entry | None]) -> list[Any]:
    """An array of NumPy or pandas for each column of a pyarrow table. It may share the memory."""
    fields, columns = list(table.schema), table.columns
    arrays = [
        _special(field, column, entry or {})
        for field, column, entry in zip(fields, columns, entries, strict=True)
    ]
    plain = [position for position, array in enumerate(arrays) if array is None]
    try:
        # Together they are converted on several threads.
        together = table.select(plain).rename_columns(list(map(str, plain)))
        frame = together.to_pandas(split_blocks=True, ignore_metadata=True)
    except REFUSALS:
        converted = [_alone(fields[position], columns[position]) for position in plain]
    else:
        converted = [_array_of(series) for _, series in frame.items()]
    for position, array in zip(plain, converted, strict=True):
        arrays[position] = array
    return arrays


@contextmanager
def _converting(field: Any) -> Iterator[None]:
    """This goes around a call of pyarrow or pandas, which may have no form for a value."""
    try:
        yield
    except REFUSALS as error:
        raise InputError(f"pandas cannot hold the column {field.name!r}: {error}") from error


def _array_of(series: Any) -> Any:
    return series.to_numpy() if isinstance(series.dtype, needed("numpy").dtype) else series.array


def _alone(field: Any, column: Any) -> Any:
    table = needed("pyarrow").table([column], [""])
    with _converting(field):
        # Integers with nulls inside lists and structs would be rounded to floats.
        series = table.to_pandas(integer_object_nulls=True)[""]
    return _array_of(series)


def _special(field: Any, column: Any, entry: Entry) -> Any:
    """The column's array, or None if pyarrow's plain conversion is right."""
    pyarrow, kind, dtype = needed("pyarrow"), column.type, str(entry.get("numpy_type", "object"))
    if dtype.endswith("[pyarrow]") and not extension_of(field, only_unknown=True):
        return _backed(column, dtype)
    if pyarrow.types.is_integer(kind) and column.null_count and IMPLIED_DTYPES.fullmatch(dtype):
        dtype = str(kind).replace("u", "U").replace("i", "I")
    if (own := _dtype_named(dtype, field)) is not None:
        with _converting(field):
            return own.__from_arrow__(column)
    if extension_of(field):
        return _extension_values(field, column)
    _refuse_nested_extensions(field, kind)
    if pyarrow.types.is_dictionary(kind):
        return _categorical(field, column, entry)
    if kind.num_fields:
        return _alone(field, _without_views(column))
    if pyarrow.types.is_integer(kind) and column.null_count:
        return _special(field, column, {})
    if pyarrow.types.is_timestamp(kind) and kind.tz in (None, "UTC"):
        # Parquet keeps only that times are instants, and pandas' entry has their zone.
        details = entry.get("metadata") if entry.get("pandas_type") == "datetimetz" else None
        if isinstance(details, dict) and (zone := details.get("timezone")) and zone != kind.tz:
            return _alone(field, column.cast(pyarrow.timestamp(kind.unit, str(zone))))
    return None


def _dtype_named(name: str, field: Any) -> Any:
    """The extension dtype that an entry names, if it can hold the column."""
    if IMPLIED_DTYPES.fullmatch(name) or name.endswith("[pyarrow]"):
        return None
    if name in NULLABLE_DTYPES and (
        str(field.type) not in NULLABLE_DTYPES[name] or extension_of(field)
    ):
        return None
    try:
        dtype = needed("pandas").api.types.pandas_dtype(name)
    except TypeError:
        warn(f"pandas does not know the dtype {name!r} of the column {field.name!r}", UserWarning)
        return None
    return dtype if hasattr(dtype, "__from_arrow__") else None


def _extension_values(field: Any, column: Any) -> Any:
    pyarrow, name = needed("pyarrow"), extension_of(field)
    if name in WIDE_INTEGERS:
        signed, rows = WIDE_INTEGERS[name], column.to_pylist()
        numbers = [row and int.from_bytes(row, "little", signed=signed) for row in rows]
        return needed("numpy").array(numbers, object)
    if name == "arrow.bool8":
        return _alone(field, column.cast(pyarrow.int8()).cast(pyarrow.bool_()))
    if name not in READABLE_EXTENSIONS and not _has_dtype(column.type):
        raise _no_dtype(field, name)
    return _alone(field, column)


def _has_dtype(kind: Any) -> bool:
    with suppress(NotImplementedError):
        return hasattr(kind.to_pandas_dtype(), "__from_arrow__") and hasattr(kind, "storage_type")
    return False


def _refuse_nested_extensions(column: Any, kind: Any) -> None:
    for field in map(kind.field, range(kind.num_fields)):
        if (name := extension_of(field)) and name not in READABLE_EXTENSIONS:
            raise _no_dtype(column, name)
        _refuse_nested_extensions(column, field.type)


def _no_dtype(field: Any, extension: str | None) -> Error:
    return WrongTypeError(
        f"pandas has no dtype for the extension type {extension} in the column {field.name!r}; "
        "`to_arrow().to_pandas()` gives what it is stored as"
    )


def _categorical(field: Any, column: Any, entry: Entry) -> Any:
    if (noted := _categories.as_noted(column, entry)) is not None:
        return noted
    if column.type.value_type.num_fields:
        # pandas has no categories of structs or lists.
        _refuse_nested_extensions(field, column.type.value_type)
        values = _plain_type(column.type.value_type)
        chunks = [chunk.dictionary.cast(values).take(chunk.indices) for chunk in column.chunks]
        return _alone(field, needed("pyarrow").chunked_array(chunks, values))
    zone = getattr(column.type.value_type, "tz", None)
    return _categories.zoned(_alone(field, column), zone) if zone else None


def _backed(column: Any, dtype: str) -> Any:
    """The entry may be stale, so it only gives back a unit of time that Parquet lacks."""
    pandas, types = needed("pandas"), needed("pyarrow").types
    wanted = None
    if types.is_temporal(column.type):
        with suppress(NotImplementedError, TypeError, ValueError):
            wanted = getattr(pandas.api.types.pandas_dtype(dtype), "pyarrow_dtype", None)
    kinds = (types.is_date, types.is_time, types.is_timestamp)
    if wanted is not None and any(it(column.type) and it(wanted) for it in kinds):
        if types.is_timestamp(wanted):
            # A zone is read as UTC where its unit was lost.
            was_lost = column.type.tz == "UTC" and column.type.unit != wanted.unit
            zone = (was_lost and wanted.tz) or column.type.tz
            wanted = needed("pyarrow").timestamp(wanted.unit, zone)
        with suppress(ValueError):
            column = column.cast(wanted)
    return pandas.arrays.ArrowExtensionArray(column)


def _without_views(column: Any) -> Any:
    plain = _plain_type(column.type)
    return column if plain == column.type else column.cast(plain)


def _plain_type(kind: Any) -> Any:
    """pyarrow converts no views inside lists, which is what Polars has."""
    pyarrow = needed("pyarrow")
    children = (kind.field(position) for position in range(kind.num_fields))
    fields = [field.with_type(_plain_type(field.type)) for field in children]
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(fields)
    if pyarrow.types.is_large_list(kind):
        return pyarrow.large_list(*fields)
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(*fields)
    if pyarrow.types.is_fixed_size_list(kind):
        return pyarrow.list_(*fields, kind.list_size)
    if pyarrow.types.is_dictionary(kind):
        return pyarrow.dictionary(kind.index_type, _plain_type(kind.value_type), kind.ordered)
    if pyarrow.types.is_string_view(kind):
        return pyarrow.large_string()
    return pyarrow.large_binary() if pyarrow.types.is_binary_view(kind) else kind
