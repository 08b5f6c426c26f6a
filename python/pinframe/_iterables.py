"""Turning an iterable of batches, tables or frames into one Arrow stream."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from . import _pandas
from ._arguments import require
from ._errors import InputError, WrongTypeError
from ._readers import check_exportable, has_stream


def reader_of(items: Iterator[Any]) -> Any:
    """Return a pyarrow reader with the first item's schema. It reads later items on demand."""
    tables = map(_table_of, items)
    first = next(tables)
    schema = first.schema

    def batches(tables: Iterator[Any]) -> Iterator[Any]:
        for position, table in enumerate(tables):
            yield from _with_schema(table, schema, f"batch {position}").to_batches()

    all_batches = batches(itertools.chain([first], tables))
    return require("pyarrow").RecordBatchReader.from_batches(schema, all_batches)


def _table_of(item: Any) -> Any:
    if _pandas.is_frame(item) and not _pandas.is_column(item):
        return _pandas.to_arrow(item, as_batch=True)[0]
    if not has_stream(item):
        raise WrongTypeError(f"a {type(item).__name__} stands among batches")
    check_exportable(item)
    return require("pyarrow").table(item)


def _with_schema(table: Any, schema: Any, subject: str) -> Any:
    """Match a table's columns to the schema by name, and convert them if no value changes."""
    if table.schema.equals(schema):
        return table
    if sorted(table.column_names) != sorted(schema.names):
        raise InputError(f"{subject} has the columns {table.column_names}, and not {schema.names}")
    columns = [_converted(table[field.name], field, subject) for field in schema]
    return require("pyarrow").Table.from_arrays(columns, schema=schema)


def _converted(column: Any, field: Any, subject: str) -> Any:
    pyarrow = require("pyarrow")
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pyarrow.nulls(len(column), field.type)
    # pandas makes floats of the integers in a chunk with gaps.
    types = [column.type, field.type]
    are_numbers = all(pyarrow.types.is_integer(it) or it == "float64" for it in types)
    reason = ""
    if are_numbers or all(it in ("string", "large_string", "string_view") for it in types):
        try:
            return column.cast(field.type)
        except pyarrow.ArrowInvalid as error:
            reason = f": {error}"
    raise InputError(
        f"the column {field.name!r} is {column.type} in {subject}, "
        f"and {field.type} in the first{reason}"
    )
