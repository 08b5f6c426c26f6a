"""pandas' categories that Arrow's dictionaries do not carry by themselves.

The values of a dictionary lose their extension type in arrow-rs. So what makes them periods or
intervals travels in the column's entry of pandas' metadata.
"""

from __future__ import annotations

import json
import sys
from typing import Any

from ._arguments import needed
from ._pandas import KEY, field_of

NOTE = "categories"


def stream_of(data: Any) -> object:
    """The capsule of an object's Arrow stream, with all that a frame's categories need."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(data, pandas.DataFrame) and _would_lose_categories(data)):
        return data.__arrow_c_stream__()
    pyarrow = needed("pyarrow")
    table = pyarrow.Table.from_pandas(data)
    metadata = table.schema.pandas_metadata
    for entry in metadata["columns"]:
        values = getattr(table.schema.field(field_of(entry)).type, "value_type", None)
        note = {key: getattr(values, key) for key in ("freq", "closed") if hasattr(values, key)}
        if note and entry["pandas_type"] == "categorical":
            entry["metadata"][NOTE] = note
    table = table.replace_schema_metadata(
        table.schema.metadata | {KEY.encode(): json.dumps(metadata)}
    )
    # A stream of a table without rows would have no batch to hold the dictionaries.
    batches = table.to_batches() or [
        pyarrow.record_batch([it.combine_chunks() for it in table.columns], schema=table.schema)
    ]
    return pyarrow.RecordBatchReader.from_batches(table.schema, batches).__arrow_c_stream__()


def _would_lose_categories(frame: Any) -> bool:
    pandas = needed("pandas")
    levels = getattr(frame.index, "levels", [frame.index])
    return any(
        frame.empty or isinstance(dtype.categories, pandas.PeriodIndex | pandas.IntervalIndex)
        for dtype in [*frame.dtypes, *(level.dtype for level in levels)]
        if isinstance(dtype, pandas.CategoricalDtype)
    )


def has_note(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("metadata"), dict) and NOTE in entry["metadata"]


def as_noted(column: Any, entry: dict[str, Any]) -> Any:
    """A Categorical of periods or intervals, or None if the column was replaced by another kind."""
    numpy, pandas, pyarrow = needed("numpy"), needed("pandas"), needed("pyarrow")
    if not pyarrow.types.is_dictionary(column.type):
        return None
    dictionaries = [chunk.dictionary for chunk in column.chunks]
    values = pyarrow.chunked_array(dictionaries, column.type.value_type)
    if (values := _values(values, entry["metadata"][NOTE])) is None:
        return None
    # Merged chunks may hold a value twice.
    places, categories = values.factorize()
    codes, start = [places[:0]], 0
    for chunk in column.chunks:
        own = numpy.append(places[start : start + len(chunk.dictionary)], -1)
        codes.append(own[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
        start += len(chunk.dictionary)
    return pandas.Categorical.from_codes(numpy.concatenate(codes), categories, column.type.ordered)


def _values(stored: Any, note: dict[str, str]) -> Any:
    pandas = needed("pandas")
    if "freq" in note and stored.type == "int64":
        return pandas.PeriodIndex(pandas.PeriodDtype(note["freq"]).__from_arrow__(stored))
    sides = [stored.type.field(at).name for at in range(stored.type.num_fields)]
    if "closed" in note and sides == ["left", "right"]:
        left, right = (side.to_pandas() for side in stored.flatten())
        return pandas.IntervalIndex.from_arrays(left, right, note["closed"])
    return None


def are_nested(kind: Any) -> bool:
    """pandas has no categories of structs or lists."""
    return bool(needed("pyarrow").types.is_dictionary(kind) and kind.value_type.num_fields)


def decoded(column: Any) -> Any:
    chunks = [chunk.dictionary_decode() for chunk in column.chunks]
    return needed("pyarrow").chunked_array(chunks, column.type.value_type)


def zone_of(kind: Any) -> str | None:
    is_dictionary = needed("pyarrow").types.is_dictionary(kind)
    return getattr(kind.value_type, "tz", None) if is_dictionary else None


def zoned(values: Any, zone: str) -> Any:
    """pyarrow gives such categories in UTC, and without a zone."""
    if (categories := values.categories).tz is None:
        categories = categories.tz_localize("UTC")
    return values.rename_categories(categories.tz_convert(zone))
