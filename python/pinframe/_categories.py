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
SIDES = ["left", "right"]


def stream_of(data: Any) -> object:
    """The capsule of an object's Arrow stream, with all that a frame's categories need."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(data, pandas.DataFrame)):
        return data.__arrow_c_stream__()
    data = _with_text_names(data)
    dtypes = [*data.dtypes, *(level.dtype for level in _levels(data.index))]
    # pandas' stream of no rows has no batch to hold the dictionaries.
    is_lost = data.empty and any(isinstance(it, pandas.CategoricalDtype) for it in dtypes)
    if not (is_lost or any(map(_needs_help, dtypes))):
        return data.__arrow_c_stream__()
    pyarrow, table = needed("pyarrow"), _table_of(data, dtypes)
    if not (batches := table.to_batches()):
        empty = [
            it.chunk(0) if it.num_chunks else pyarrow.nulls(0, it.type) for it in table.columns
        ]
        batches = [pyarrow.record_batch(empty, schema=table.schema)]
    return pyarrow.RecordBatchReader.from_batches(table.schema, batches).__arrow_c_stream__()


def _with_text_names(frame: Any) -> Any:
    """pyarrow makes text of a stored index's names too, but only after it has taken numbers for
    positions, and has looked for columns of the same name."""
    index = frame.index
    is_stored = not isinstance(index, needed("pandas").RangeIndex)
    if is_stored and not all(isinstance(name, str | None) for name in index.names):
        frame = frame.copy(deep=False)
        frame.index = index.set_names(
            [None if _is_missing(it) else _text_of(it) for it in index.names]
        )
    return frame


def _is_missing(label: object) -> bool:
    pandas = needed("pandas")
    return bool(pandas.api.types.is_scalar(label) and pandas.isna(label))


def _text_of(label: object) -> str:
    match label:
        case bytes():
            return label.decode()
        case tuple():
            return str(tuple(_text_of(part) for part in label))
    return str(label)


def _levels(index: Any) -> list[Any]:
    return list(index.levels) if isinstance(index, needed("pandas").MultiIndex) else [index]


def _needs_help(dtype: Any) -> bool:
    """Older releases of pyarrow also refuse periods, and drop a zone."""
    pandas = needed("pandas")
    kinds = pandas.PeriodDtype | pandas.IntervalDtype | pandas.DatetimeTZDtype
    return isinstance(dtype, pandas.CategoricalDtype) and isinstance(dtype.categories.dtype, kinds)


def _table_of(frame: Any, dtypes: list[Any]) -> Any:
    """pyarrow converts the frame with numbers for such categories, which are put in afterwards."""
    pyarrow = needed("pyarrow")
    table = pyarrow.Table.from_pandas(_numbered(frame))
    metadata = table.schema.pandas_metadata
    entries = {field_of(entry): entry for entry in metadata["columns"]}
    names = table.column_names[: frame.shape[1]] + metadata["index_columns"]
    for name, dtype in zip(names, dtypes, strict=True):
        if _needs_help(dtype):
            values, note = _stored(dtype.categories)
            keys = table[name].chunk(0).indices
            column = pyarrow.DictionaryArray.from_arrays(keys, values, ordered=bool(dtype.ordered))
            table = table.set_column(table.schema.get_field_index(name), name, column)
            entries[name]["metadata"] |= {NOTE: note} if note else {}
    return table.replace_schema_metadata({KEY: json.dumps(metadata)})


def _numbered(frame: Any) -> Any:
    def numbered(values: Any) -> Any:
        if not _needs_help(values.dtype):
            return values
        return values.rename_categories(range(len(values.categories)))

    frame, levels = frame.copy(deep=False), list(map(numbered, _levels(frame.index)))
    if isinstance(index := frame.index, needed("pandas").MultiIndex):
        frame.index = index.set_levels(levels)
    else:
        frame.index = levels[0]
    for position, dtype in enumerate(frame.dtypes):
        if _needs_help(dtype):
            frame.isetitem(position, numbered(frame.iloc[:, position].array))
    return frame


def _stored(categories: Any) -> tuple[Any, dict[str, str]]:
    """Their Arrow array, and what that does not say."""
    pandas, pyarrow = needed("pandas"), needed("pyarrow")
    if isinstance(categories, pandas.PeriodIndex):
        return pyarrow.array(categories.asi8), {"freq": categories.freqstr}
    if isinstance(categories, pandas.IntervalIndex):
        sides = [_stored(side)[0] for side in (categories.left, categories.right)]
        return pyarrow.StructArray.from_arrays(sides, SIDES), {"closed": categories.closed}
    return pyarrow.array(pandas.Series(categories)), {}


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
    if "closed" in note and sides == SIDES:
        left, right = (side.to_pandas() for side in stored.flatten())
        return pandas.IntervalIndex.from_arrays(left, right, note["closed"])
    return None


def are_nested(kind: Any) -> bool:
    """pandas has no categories of structs or lists."""
    return bool(needed("pyarrow").types.is_dictionary(kind) and kind.value_type.num_fields)


def decoded(column: Any, kind: Any) -> Any:
    chunks = [chunk.dictionary.cast(kind).take(chunk.indices) for chunk in column.chunks]
    return needed("pyarrow").chunked_array(chunks, kind)


def zone_of(kind: Any) -> str | None:
    is_dictionary = needed("pyarrow").types.is_dictionary(kind)
    return getattr(kind.value_type, "tz", None) if is_dictionary else None


def zoned(values: Any, zone: str) -> Any:
    """pyarrow gives such categories in UTC, and without a zone."""
    if (categories := values.categories).tz is None:
        categories = categories.tz_localize("UTC")
    return values.rename_categories(categories.tz_convert(zone))
