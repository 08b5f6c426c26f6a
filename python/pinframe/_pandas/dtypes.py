"""Converting pyarrow's columns to pandas' arrays, with their values and their original dtypes.

An entry may be stale, since pyarrow keeps it when a column is replaced. So a column is never cast
to the dtype that its entry names. It only gets that dtype if that holds its Arrow type unchanged.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .._arguments import CONVERSION_ERRORS, TENSOR_EXTENSION, extension_name, warn
from .._errors import Error, InputError, WrongTypeError
from . import categories
from .metadata import Entry, is_implied_dtype

# pandas' nullable dtype for each of Arrow's integer types.
_NULLABLE_INTEGERS = {
    f"{kind}{bits}".lower(): f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)
}
# The Arrow types that each nullable dtype holds unchanged.
_NULLABLE_DTYPES = {dtype: {name} for name, dtype in _NULLABLE_INTEGERS.items()} | {
    "boolean": {"bool"},
    "Float32": {"float"},
    "Float64": {"double"},
    "string": {"string", "large_string"},
}
# pyarrow converts these extension types to their values. It converts others to their storage.
_CONVERTIBLE_EXTENSIONS = {TENSOR_EXTENSION, "arrow.json", "arrow.uuid"}

# pandas registers its periods and intervals with pyarrow only when it first converts one.
pa.array(pd.array([], "period[D]"))


def to_arrays(table: Any, entries: Sequence[Entry | None]) -> list[Any]:
    """Return an array of NumPy or pandas for each column. It may share the table's memory."""
    fields, columns = list(table.schema), table.columns
    arrays = [
        _convert_special(field, column, entry or {})
        for field, column, entry in zip(fields, columns, entries, strict=True)
    ]
    plain = [position for position, array in enumerate(arrays) if array is None]
    try:
        # pyarrow converts the columns of one table on several threads.
        together = table.select(plain).rename_columns(list(map(str, plain)))
        frame = together.to_pandas(split_blocks=True, ignore_metadata=True)
    except CONVERSION_ERRORS:
        converted = [_convert_alone(fields[position], columns[position]) for position in plain]
    else:
        converted = [_array_of(series) for _, series in frame.items()]
    for position, array in zip(plain, converted, strict=True):
        arrays[position] = array
    return arrays


def has_implied_dtype(arrow_type: Any, entry: Entry) -> bool:
    """Whether a column's dtype depends neither on its entry nor on a time zone."""
    is_implied = is_implied_dtype(str(entry.get("numpy_type", "object")))
    is_zoned = getattr(arrow_type, "tz", None) or entry.get("pandas_type") == "datetimetz"
    return is_implied and not is_zoned


def _convert_special(field: Any, column: Any, entry: Entry) -> Any:
    """Return the column's array, or None if pyarrow's default conversion is right."""
    arrow_type, dtype_name = column.type, str(entry.get("numpy_type", "object"))
    if dtype_name.endswith("[pyarrow]") and not extension_name(field, only_unknown=True):
        return pd.arrays.ArrowExtensionArray(_restore_time_unit(column, dtype_name))
    if (dtype := _extension_dtype(dtype_name, field)) is not None:
        with _naming_column(field):
            return dtype.__from_arrow__(column)
    if extension := extension_name(field):
        return _convert_extension(field, column, extension)
    if pa.types.is_dictionary(arrow_type):
        return _convert_dictionary(field, column, entry)
    if arrow_type.num_fields:
        _check_nested_extensions(field, arrow_type)
        plain = _without_views(arrow_type)
        return _convert_alone(field, column if plain == arrow_type else column.cast(plain))
    if pa.types.is_integer(arrow_type) and column.null_count:
        # pyarrow would round them to floats.
        return pd.api.types.pandas_dtype(_NULLABLE_INTEGERS[str(arrow_type)]).__from_arrow__(column)
    if pa.types.is_timestamp(arrow_type) and arrow_type.tz in (None, "UTC"):
        # Parquet records only that times are instants. The entry has their zone.
        details = entry.get("metadata") if entry.get("pandas_type") == "datetimetz" else None
        zone = details.get("timezone") if isinstance(details, dict) else None
        if zone and zone != arrow_type.tz:
            return _convert_alone(field, column.cast(pa.timestamp(arrow_type.unit, str(zone))))
    return None


def _convert_alone(field: Any, column: Any) -> Any:
    table = pa.table([column], [""])
    with _naming_column(field):
        # Without this option, integers with nulls in lists and structs are rounded to floats.
        series = table.to_pandas(integer_object_nulls=True)[""]
    return _array_of(series)


def _array_of(series: Any) -> Any:
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


@contextmanager
def _naming_column(field: Any) -> Iterator[None]:
    """Turn an error of pyarrow or pandas into one that names the column."""
    try:
        yield
    except CONVERSION_ERRORS as error:
        raise InputError(f"pandas cannot hold the column {field.name!r}: {error}") from error


def _extension_dtype(name: str, field: Any) -> Any:
    """Return the extension dtype of this name if it can hold the column, and otherwise None."""
    if is_implied_dtype(name) or name.endswith("[pyarrow]"):
        return None
    held = _NULLABLE_DTYPES.get(name)
    if held and (str(field.type) not in held or extension_name(field)):
        return None
    try:
        dtype = pd.api.types.pandas_dtype(name)
    except TypeError:
        warn(f"pandas does not know the dtype {name!r} of the column {field.name!r}", UserWarning)
        return None
    return dtype if hasattr(dtype, "__from_arrow__") else None


def _convert_extension(field: Any, column: Any, extension: str) -> Any:
    if extension in ("pinframe.int128", "pinframe.uint128"):
        signed, rows = extension == "pinframe.int128", column.to_pylist()
        numbers = [row and int.from_bytes(row, "little", signed=signed) for row in rows]
        return np.array(numbers, object)
    if extension == "arrow.bool8":
        return _convert_alone(field, column.cast(pa.int8()).cast(pa.bool_()))
    if extension in _CONVERTIBLE_EXTENSIONS or _has_pandas_dtype(column.type):
        return _convert_alone(field, column)
    raise _no_dtype_error(field, extension)


def _has_pandas_dtype(arrow_type: Any) -> bool:
    with suppress(NotImplementedError):
        is_extension = isinstance(arrow_type, pa.BaseExtensionType)
        return is_extension and hasattr(arrow_type.to_pandas_dtype(), "__from_arrow__")
    return False


def _check_nested_extensions(column_field: Any, arrow_type: Any) -> None:
    for child in map(arrow_type.field, range(arrow_type.num_fields)):
        if (extension := extension_name(child)) and extension not in _CONVERTIBLE_EXTENSIONS:
            raise _no_dtype_error(column_field, extension)
        _check_nested_extensions(column_field, child.type)


def _no_dtype_error(field: Any, extension: str) -> Error:
    return WrongTypeError(
        f"pandas has no dtype for the extension type {extension} in the column {field.name!r}; "
        "`to_arrow().to_pandas()` gives what it is stored as"
    )


def _convert_dictionary(field: Any, column: Any, entry: Entry) -> Any:
    value_type = column.type.value_type
    if (decoded := categories.decode(column, entry)) is not None:
        return decoded
    if value_type.num_fields:
        raise WrongTypeError(
            f"pandas has no categories of {value_type}, which the column {field.name!r} has; "
            "use `to_arrow`, or decode the dictionary before the upload"
        )
    zone = getattr(value_type, "tz", None)
    return categories.restore_zone(_convert_alone(field, column), zone) if zone else None


def _restore_time_unit(column: Any, dtype_name: str) -> Any:
    """Give Arrow-backed times back a unit that Parquet lacks, such as seconds, if they fit it."""
    stored, wanted = column.type, None
    if pa.types.is_temporal(stored):
        with suppress(NotImplementedError, TypeError, ValueError):
            wanted = getattr(pd.api.types.pandas_dtype(dtype_name), "pyarrow_dtype", None)
    kinds = (pa.types.is_date, pa.types.is_time, pa.types.is_timestamp)
    if wanted is None or not any(is_kind(stored) and is_kind(wanted) for is_kind in kinds):
        return column
    if pa.types.is_timestamp(wanted):
        # Where the unit was lost, the zone is read as UTC.
        lost_zone = stored.tz == "UTC" and stored.unit != wanted.unit
        wanted = pa.timestamp(wanted.unit, (lost_zone and wanted.tz) or stored.tz)
    with suppress(ValueError):
        return column.cast(wanted)
    return column


def _without_views(arrow_type: Any) -> Any:
    """Replace the views in a nested type. Polars makes them, and pyarrow cannot convert them."""
    children = map(arrow_type.field, range(arrow_type.num_fields))
    fields = [child.with_type(_without_views(child.type)) for child in children]
    if pa.types.is_struct(arrow_type):
        return pa.struct(fields)
    if pa.types.is_large_list(arrow_type):
        return pa.large_list(*fields)
    if pa.types.is_list(arrow_type):
        return pa.list_(*fields)
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.list_(*fields, arrow_type.list_size)
    if pa.types.is_dictionary(arrow_type):
        values = _without_views(arrow_type.value_type)
        return pa.dictionary(arrow_type.index_type, values, arrow_type.ordered)
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(arrow_type) else arrow_type
