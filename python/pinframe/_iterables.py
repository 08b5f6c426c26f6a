"""An iterable of batches, tables or frames as one Arrow stream."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

from ._arguments import is_instance, needed
from ._errors import InputError, WrongTypeError
from ._from_pandas import frame_to_arrow
from ._pandas import KEY
from ._readers import check_exportable, has_stream


def reader_of(items: Iterator[Any]) -> Any:
    """The first item gives the schema. Each later one is read only when its turn comes."""
    tables = map(_table_of, items)
    first = next(tables)
    schema = first.schema

    def batches(tables: Iterator[Any]) -> Iterator[Any]:
        for position, table in enumerate(tables):
            yield from _with_schema(table, schema, f"batch {position}").to_batches()

    all_batches = batches(itertools.chain([first], tables))
    return needed("pyarrow").RecordBatchReader.from_batches(schema, all_batches)


def _table_of(item: Any) -> Any:
    if is_instance(item, "pandas", "DataFrame"):
        # The generator may write to the frame again. A range would describe only this one's rows.
        frame, index = item.copy(), item.index
        if is_instance(index, "pandas", "RangeIndex"):
            frame.index = needed("pandas").Index(index.to_numpy(), name=index.name)
        table, header = frame_to_arrow(frame)
        return table.replace_schema_metadata({KEY: json.dumps(header.metadata, default=str)})
    if not has_stream(item):
        raise WrongTypeError(f"a {type(item).__name__} stands among batches")
    check_exportable(item)
    return needed("pyarrow").table(item)


def _with_schema(table: Any, schema: Any, whose: str) -> Any:
    """Columns are matched by name, and converted where no value changes."""
    if table.schema.equals(schema):
        return table
    if sorted(table.column_names) != sorted(schema.names):
        raise InputError(f"{whose} has the columns {table.column_names}, and not {schema.names}")
    columns = [_converted(table[field.name], field, whose) for field in schema]
    return needed("pyarrow").Table.from_arrays(columns, schema=schema)


def _converted(column: Any, field: Any, whose: str) -> Any:
    pyarrow = needed("pyarrow")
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
        f"the column {field.name!r} is {column.type} in {whose}, "
        f"and {field.type} in the first{reason}"
    )
