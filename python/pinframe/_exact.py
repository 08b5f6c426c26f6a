"""pyarrow's conversion to pandas, mended where it would change a value, a dtype or a label."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from . import _categories
from ._arguments import needed, warn
from ._pandas import KEY, UNTYPED, field_of, range_of, read

TEXT_TYPES = {"string", "large_string", "string_view"}
INTEGERS = [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]

# Each with the Arrow types that it holds unchanged.
NULLABLE_DTYPES = {dtype: {dtype.lower()} for dtype in INTEGERS} | {
    "boolean": {"bool"},
    "Float32": {"float"},
    "Float64": {"double"},
    "string": TEXT_TYPES,
    "str": TEXT_TYPES,
}

# What pyarrow and pandas raise on metadata that they cannot follow.
REFUSALS = (
    AssertionError,
    AttributeError,
    KeyError,
    NotImplementedError,
    SyntaxError,
    TypeError,
    ValueError,
)


def exact_frame(table: Any) -> Any:
    """Where the metadata cannot be followed, it warns and gives the columns alone."""
    try:
        frame = _converted(table)
    except REFUSALS as error:
        if KEY.encode() not in (table.schema.metadata or {}):
            raise
        frame = _converted(table.replace_schema_metadata())
        frame.index = needed("pandas").RangeIndex(table.num_rows)
        message = f"pandas cannot restore the frame's index, labels and dtypes: {error!r}"
        warn(message, UserWarning)
    return frame


def _converted(table: Any) -> Any:
    """The first steps edit the metadata in place, and pyarrow gets it as they leave it."""
    entries = table.schema.metadata or {}
    metadata = read(entries.get(KEY.encode())) or {"index_columns": [], "columns": []}
    index, booleans = _stored_index(table, metadata), _boolean_levels(metadata)
    table, levels = _without_misread_index(table, metadata, index)
    table, aside = _without_misread_columns(table, metadata, index)
    table, tuples = _convertible(table, metadata), _replace_tuple_names(metadata)
    if table.num_columns:  # Otherwise new metadata would cost it its rows.
        table = table.replace_schema_metadata(entries | {KEY.encode(): json.dumps(metadata)})
    # Integers with nulls inside lists and structs would be rounded to floats.
    frame = table.to_pandas(split_blocks=True, integer_object_nulls=True)
    for position, values in aside.items():
        frame.isetitem(position, values)
    for position, field in enumerate(it for it in table.schema if it.name not in index):
        if zone := _categories.zone_of(field.type):
            frame.isetitem(position, _categories.zoned(frame.iloc[:, position].array, zone))
    rows = _exact_index(frame.index, table, metadata, levels)
    axes = rows, _with_booleans(frame.columns, booleans)
    frame.index, frame.columns = (
        axis.set_names([tuples.get(name, name) for name in axis.names]) for axis in axes
    )
    return frame


def _stored_index(table: Any, metadata: dict[str, Any]) -> list[str]:
    """The columns that pyarrow makes the index of. It passes over a name that occurs twice."""
    counts = Counter(table.column_names)
    return [it for it in metadata["index_columns"] if isinstance(it, str) and counts[it] == 1]


def _without_misread_index(
    table: Any, metadata: dict[str, Any], index: list[str]
) -> tuple[Any, dict[str, Any]]:
    """Nulls stand in for some levels of the index, whose values are given by their names."""
    aside = {}
    for entry in metadata["columns"]:
        if (name := field_of(entry)) in index and _is_misread(entry):
            aside[name] = _values_of(table[name], entry)
            nulls = needed("pyarrow").nulls(table.num_rows)
            table = table.set_column(table.schema.get_field_index(name), name, nulls)
            entry |= UNTYPED
    return table, aside


def _is_misread(entry: dict[str, Any]) -> bool:
    """pyarrow gives an Arrow-backed index to NumPy, and casts such a column to the dtype that its
    entry names, which may be stale or beyond pandas' parser."""
    return _is_backed(entry) or _categories.has_note(entry)


def _values_of(column: Any, entry: dict[str, Any]) -> Any:
    if _is_backed(entry):
        return _backed_values(column, entry)
    noted = _categories.as_noted(column, entry)
    return _plain_values(column) if noted is None else noted


def _plain_values(column: Any) -> Any:
    return _converted(needed("pyarrow").table({"": column}))[""].array


def _backed_values(column: Any, entry: dict[str, Any]) -> Any:
    """The entry may be stale, so it only gives back a unit of time that Parquet lacks."""
    pandas, types = needed("pandas"), needed("pyarrow").types
    wanted = _backing_type(entry) if types.is_temporal(column.type) else None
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


def _without_misread_columns(
    table: Any, metadata: dict[str, Any], index: list[str]
) -> tuple[Any, dict[int, Any]]:
    """Nulls stand in for some columns, whose values are given by their place in the frame.

    Among them are those that share a name but not a type, which pyarrow would give one dtype.
    """
    pyarrow = needed("pyarrow")
    entries = {field_of(it): dict(it) for it in metadata["columns"] if _is_misread(it)}
    types = Counter(name for name, _ in {(field.name, field.type) for field in table.schema})
    misread = entries.keys() | {name for name, count in types.items() if count > 1}
    if not (misread and table.num_columns):
        return table, {}
    for entry in metadata["columns"]:
        if field_of(entry) in misread:
            # As objects, the nulls would take time and memory for each row.
            entry |= UNTYPED | {"numpy_type": "null[pyarrow]"}
    aside = {}
    columns, fields = table.columns, list(table.schema)
    places = (it for it in enumerate(table.column_names) if it[1] not in index)
    for position, (place, name) in enumerate(places):
        if name in entries:
            aside[position] = _values_of(table[place], entries[name])
        elif name in misread:
            aside[position] = _plain_values(table[place])
        if name in misread:
            columns[place], fields[place] = pyarrow.nulls(table.num_rows), (name, pyarrow.null())
    return pyarrow.table(columns, schema=pyarrow.schema(fields)), aside


def _is_backed(entry: dict[str, Any]) -> bool:
    return str(entry.get("numpy_type")).endswith("[pyarrow]")


def _backing_type(entry: dict[str, Any]) -> Any:
    """The Arrow type that an entry names, or None if pandas cannot parse it."""
    try:
        dtype = needed("pandas").api.types.pandas_dtype(entry["numpy_type"])
    except (NotImplementedError, TypeError, ValueError):
        return None
    return getattr(dtype, "pyarrow_dtype", None)


def _replace_tuple_names(metadata: dict[str, Any]) -> dict[str, Hashable]:
    """JSON makes lists of them, which pandas refuses. So text stands in for each tuple."""

    def hashable(name: Any) -> Any:
        return tuple(map(hashable, name)) if isinstance(name, list) else name

    tuples = {}
    for level in metadata["index_columns"] + metadata.get("column_indexes", []):
        if isinstance(level, dict) and isinstance(name := level.get("name"), list):
            level["name"] = f"\0{name}"
            tuples[level["name"]] = hashable(name)
    return tuples


def _convertible(table: Any, metadata: dict[str, Any]) -> Any:
    """The table as pyarrow converts it exactly. It would round integers with nulls to floats."""
    for position, field in enumerate(table.schema):
        if field.type.num_fields and (plain := _without_views(field.type)) != field.type:
            table = table.set_column(position, field.with_type(plain), table[position].cast(plain))
        elif _categories.are_nested(field.type):
            values = _categories.decoded(table[position], _without_views(field.type.value_type))
            table = table.set_column(position, field.name, values)
    is_integer = needed("pyarrow").types.is_integer
    known = {field_of(entry): entry for entry in metadata["columns"]}
    for field, column in zip(table.schema, table.columns, strict=True):
        held = NULLABLE_DTYPES.get(str(known.get(field.name, {}).get("numpy_type")))
        if held and str(field.type) not in held:
            known[field.name] |= UNTYPED  # The column was replaced.
        if is_integer(field.type) and column.null_count:
            entry = known.setdefault(field.name, {"name": field.name, "field_name": field.name})
            if not _is_backed(entry):
                dtype = str(field.type).replace("u", "U").replace("i", "I")
                entry |= {"pandas_type": str(field.type), "numpy_type": dtype, "metadata": None}
    metadata["columns"] = list(known.values())
    for level in metadata.get("column_indexes", []):
        if level.get("pandas_type") in ("bool", "categorical"):
            level |= {"pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    return table


def _boolean_levels(metadata: dict[str, Any]) -> list[int]:
    """The levels of the labels in which pyarrow would take the text "False" for True."""
    levels = metadata.get("column_indexes", [])
    return [at for at, level in enumerate(levels) if level.get("pandas_type") == "bool"]


def _with_booleans(labels: Any, positions: list[int]) -> Any:
    def parsed(level: Any) -> Any:
        return level.map(lambda it: {"True": True, "False": False}.get(it, it))

    return _with_levels(labels, {at: parsed(_level(labels, at)) for at in positions})


def _level(axis: Any, position: int) -> Any:
    """pandas takes an integer for a level's name before it takes it for a position."""
    return axis.set_names([None] * axis.nlevels).get_level_values(position)


def _with_levels(axis: Any, values: dict[int, Any]) -> Any:
    pandas = needed("pandas")
    if not values:
        return axis
    levels = [values[at] if at in values else _level(axis, at) for at in range(axis.nlevels)]
    result = pandas.MultiIndex.from_arrays(levels) if len(levels) > 1 else pandas.Index(levels[0])
    return result.set_names(axis.names)


def _without_views(kind: Any) -> Any:
    """pyarrow converts no views inside lists, which is what Polars has."""
    pyarrow = needed("pyarrow")
    children = (kind.field(position) for position in range(kind.num_fields))
    fields = [field.with_type(_without_views(field.type)) for field in children]
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(fields)
    if pyarrow.types.is_large_list(kind):
        return pyarrow.large_list(*fields)
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(*fields)
    if pyarrow.types.is_fixed_size_list(kind):
        return pyarrow.list_(*fields, kind.list_size)
    if pyarrow.types.is_dictionary(kind):
        return pyarrow.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if pyarrow.types.is_string_view(kind):
        return pyarrow.large_string()
    return pyarrow.large_binary() if pyarrow.types.is_binary_view(kind) else kind


def _exact_index(index: Any, table: Any, metadata: dict[str, Any], aside: dict[str, Any]) -> Any:
    """pyarrow gives an index no nullable dtype, and its categories no zone."""
    names, exact = _stored_index(table, metadata), dict(aside)
    for entry in metadata["columns"]:
        # pyarrow does restore "str", which pandas 2 would take for NumPy's.
        dtype = entry.get("numpy_type")
        if (name := field_of(entry)) in names and dtype in NULLABLE_DTYPES and dtype != "str":
            dtype = needed("pandas").api.types.pandas_dtype(dtype)
            exact[name] = dtype.__from_arrow__(table[name])
    # pyarrow passes over a range of other rows.
    levels = [
        level
        for level in metadata["index_columns"]
        if (len(range_of(level)) == table.num_rows if isinstance(level, dict) else level in names)
    ]
    for name in names:
        if zone := _categories.zone_of(table.schema.field(name).type):
            exact[name] = _categories.zoned(_level(index, levels.index(name)).array, zone)
    return _with_levels(index, {levels.index(name): it for name, it in exact.items()})
