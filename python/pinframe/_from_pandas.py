"""pandas' frames and series as Arrow tables, with each value as it was."""

from __future__ import annotations

import copy
from typing import Any

from . import _categories, _pandas
from ._arguments import REFUSALS, about, needed
from ._errors import InputError, WrongTypeError
from ._pandas import Header, Metadata, Original
from ._values import check_objects


def frame_to_arrow(frame: Any) -> tuple[Any, Header]:
    """A pyarrow table of the columns and then the index's levels, unless the index is a range."""
    pandas, pyarrow, index = needed("pandas"), needed("pyarrow"), frame.index
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()].tolist()[0]
        raise InputError(f"two columns have the label {twice!r}")
    table, metadata = _converted(frame)
    if len(set(fields := table.column_names)) < len(fields):
        twice = next(name for name in fields if fields.count(name) > 1)
        raise InputError(f"the labels of two columns are both {twice!r} as text")

    names = tuple(None if _is_missing(name) else name for name in index.names)
    texts = [None if name is None else _pandas.text_of(name) for name in names]
    if isinstance(index, pandas.RangeIndex):
        numbers = range(index.start, index.stop, index.step)
        metadata["index_columns"] = [_pandas.range_level(numbers, texts[0])]
    else:
        for level, text in enumerate(texts):
            fields.append(_pandas.level_field(text, level, fields))
        metadata["index_columns"] = fields[table.num_columns :]
        with about("the index, which `reset_index(drop=True)` leaves out"):
            levels, described = _converted(_frame_of_levels(index, metadata["index_columns"]))
        entries = zip(described["columns"], texts, strict=True)
        metadata["columns"] += [entry | {"name": text} for entry, text in entries]
        table = pyarrow.table(table.columns + levels.columns, fields)

    freq = index.freq if isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex) else None
    original = Original(frame.columns.copy(), names, freq, copy.deepcopy(frame.attrs))
    return table, Header(metadata, original)


def frame_of(series: Any) -> Any:
    """Only a frame's export says which of pandas' dtypes a column has."""
    return series.to_frame("" if series.name is None else _pandas.text_of(series.name))


def snapshot(frame: Any) -> Any:
    """The frame's present values, whatever its owner assigns while the result lives."""
    pandas = needed("pandas")
    copies_on_write = int(pandas.__version__.partition(".")[0]) >= 3
    return frame.copy(deep=not (copies_on_write or pandas.options.mode.copy_on_write is True))


def _is_missing(label: object) -> bool:
    pandas = needed("pandas")
    return bool(pandas.api.types.is_scalar(label) and pandas.isna(label))


def _frame_of_levels(index: Any, names: list[str]) -> Any:
    pandas = needed("pandas")
    # pandas takes an integer for a level's name before it takes it for a position.
    levels = map(index.set_names([None] * index.nlevels).get_level_values, range(index.nlevels))
    columns = [pandas.Series(level, dtype=level.dtype, copy=False) for level in levels]
    return pandas.DataFrame(dict(zip(names, columns, strict=True)), copy=False)


def _converted(frame: Any) -> tuple[Any, Metadata]:
    """The columns alone, and their metadata."""
    numpy, pandas, pyarrow = needed("numpy"), needed("pandas"), needed("pyarrow")
    dtypes, plain = list(frame.dtypes), frame.copy(deep=False)
    plain.index = pandas.RangeIndex(len(frame))
    if plain.columns.nlevels == 1 and "mixed" in plain.columns.inferred_type:
        # pyarrow would warn that they are lost, and the header keeps them.
        plain.columns = pandas.Index(map(_pandas.text_of, plain.columns), tupleize_cols=False)
    for position, dtype in enumerate(dtypes):
        if _categories.needs_help(dtype):
            plain.isetitem(position, _categories.numbered(plain.iloc[:, position].array))
        elif isinstance(dtype, numpy.dtype) and not dtype.isnative:
            plain.isetitem(position, plain.iloc[:, position].astype(dtype.newbyteorder("=")))
    try:
        table = pyarrow.Table.from_pandas(plain)
    except REFUSALS as error:
        raise _refusal(plain, error) from error

    metadata = table.schema.pandas_metadata
    for position, dtype in enumerate(dtypes):
        if _categories.needs_help(dtype):
            column = _categories.restored(table[position], dtype, metadata["columns"][position])
            table = table.set_column(position, table.field(position).name, column)
        elif isinstance(dtype, pandas.CategoricalDtype):
            field = table.field(position)
            check_objects(dtype.categories, field.type.value_type, field.name)
        elif pandas.api.types.is_object_dtype(dtype):
            field = table.field(position)
            check_objects(plain.iloc[:, position], field.type, field.name)
    return table, metadata


def _refusal(frame: Any, error: Exception) -> Exception:
    """pyarrow does not always say which column it refuses."""
    for label, series in frame.items():
        try:
            needed("pyarrow").array(series)
        except REFUSALS as cause:
            return WrongTypeError(f"Arrow has no type for the column {label!r}: {cause}")
    return InputError(f"pyarrow cannot convert the frame: {error}")
