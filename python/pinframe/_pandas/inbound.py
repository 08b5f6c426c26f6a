"""Converting pandas' frames and series to pyarrow tables, with every value unchanged."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from .._arguments import CONVERSION_ERRORS, error_context
from .._errors import InputError, WrongTypeError
from .._inference import changed_values
from .._values import refuse_changed
from . import categories
from .metadata import METADATA_KEY, FrameInfo, RangeLevel, label_text, level_entry

# A function that takes the place of `convert_columns`.
_Converter: TypeAlias = Callable[[Any], tuple[Any, dict[str, Any]]]


def convert_frame(frame: Any, convert: _Converter | None = None) -> tuple[Any, FrameInfo]:
    """Convert the columns, followed by the levels of the index unless that is a range."""
    convert = convert or convert_columns
    if isinstance(frame, pd.Series):
        # pyarrow records pandas' dtypes only for a frame.
        frame = frame.to_frame("" if frame.name is None else label_text(frame.name))
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()].tolist()[0]
        raise InputError(f"two columns have the label {twice!r}")
    table, metadata = convert(frame)
    if len(set(fields := table.column_names)) < len(fields):
        twice = next(name for name in fields if fields.count(name) > 1)
        raise InputError(f"the labels of two columns are both {twice!r} as text")

    index = frame.index
    if isinstance(index, pd.RangeIndex):
        name = None if index.name is None else label_text(index.name)
        numbers = range(index.start, index.stop, index.step)
        metadata["index_columns"] = [RangeLevel(name, numbers).to_json()]
    else:
        table = _append_levels(table, metadata, index, convert)

    info = FrameInfo(metadata)
    info.column_labels = frame.columns.copy()
    info.level_names = tuple(index.names)
    info.attrs = copy.deepcopy(frame.attrs)
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        info.freq = index.freq
    return table, info


def convert_column(values: Any, convert: _Converter | None = None) -> tuple[Any, FrameInfo]:
    """Convert a Series, an Index or an array to a table of one column."""
    if isinstance(values, pd.MultiIndex):
        raise WrongTypeError("a MultiIndex is several columns; pass its `to_frame(index=False)`")
    series = pd.Series(values, dtype=values.dtype, copy=False).copy(deep=False)
    series.index = pd.RangeIndex(len(series))
    table, info = convert_frame(series, convert)
    info.column_labels = pd.Index([series.name], object, tupleize_cols=False)
    info.levels = []
    info.host_index = values.index.copy() if isinstance(values, pd.Series) else None
    return table, info


def convert_batch(frame: Any) -> tuple[Any, FrameInfo]:
    """Convert one frame of a stream to a table whose schema has the metadata."""
    # The generator may write to its frame again.
    frame = frame.copy()
    if isinstance(frame.index, pd.RangeIndex):
        # A range in the stream's schema would describe only the first frame's rows.
        frame.index = pd.Index(frame.index.to_numpy(), name=frame.index.name)
    table, info = convert_frame(frame)
    text = json.dumps(info.metadata, default=str)
    return table.replace_schema_metadata({METADATA_KEY: text}), info


def _append_levels(table: Any, metadata: dict[str, Any], index: Any, convert: _Converter) -> Any:
    """Add a column for each level of the index, and describe those in the metadata."""
    fields = table.column_names
    columns, names = {}, []
    # `get_level_values` would take an integer for a level's name before its position.
    unnamed = index.set_names([None] * index.nlevels)
    for level, name in enumerate(index.names):
        names.append(level_entry(name, level, fields))
        fields.append(names[-1]["field_name"])
        values = unnamed.get_level_values(level)
        columns[fields[-1]] = pd.Series(values, dtype=values.dtype, copy=False)
    with error_context("the index, which `reset_index(drop=True)` leaves out"):
        levels, described = convert(pd.DataFrame(columns, copy=False))
    metadata["index_columns"] = list(columns)
    metadata["columns"] += [it | name for it, name in zip(described["columns"], names, strict=True)]
    return pa.table(table.columns + levels.columns, fields)


def convert_columns(frame: Any) -> tuple[Any, dict[str, Any]]:
    """Convert a frame without its index. Return the table and its metadata."""
    dtypes = list(frame.dtypes)
    plain = frame.copy(deep=False)
    plain.index = pd.RangeIndex(len(frame))
    if plain.columns.nlevels == 1 and "mixed" in plain.columns.inferred_type:
        # pyarrow would warn that such labels are lost, though `FrameInfo` keeps them.
        plain.columns = pd.Index(map(label_text, plain.columns), tupleize_cols=False)
    for position, dtype in enumerate(dtypes):
        if categories.need_encoding(dtype):
            # pyarrow converts numbers in place of the categories, which are put back below.
            values = plain.iloc[:, position].array
            plain.isetitem(position, values.rename_categories(range(len(dtype.categories))))
        elif isinstance(dtype, np.dtype) and not dtype.isnative:
            plain.isetitem(position, plain.iloc[:, position].astype(dtype.newbyteorder("=")))
    try:
        table = pa.Table.from_pandas(plain)
    except CONVERSION_ERRORS as error:
        raise _conversion_error(plain, error) from error

    metadata = table.schema.pandas_metadata
    for position, dtype in enumerate(dtypes):
        if categories.need_encoding(dtype):
            column = categories.encode(table[position], dtype, metadata["columns"][position])
            table = table.set_column(position, table.field(position).name, column)
        elif isinstance(dtype, pd.CategoricalDtype):
            field = table.field(position)
            _check_objects(dtype.categories, field.type.value_type, field.name)
        elif pd.api.types.is_object_dtype(dtype):
            field = table.field(position)
            _check_objects(plain.iloc[:, position], field.type, field.name)
    return table, metadata


def _check_objects(values: Any, arrow_type: Any, name: str) -> None:
    """Refuse objects that the inferred type would change. Missing values may become nulls."""
    if values.dtype != object or pd.api.types.infer_dtype(values) == "string":
        return
    changed = changed_values(values.dropna().tolist(), arrow_type)
    with error_context(f"the column {name!r}"):
        refuse_changed((value for value in changed if pd.isna(value) is not True), arrow_type)


def _conversion_error(frame: Any, error: Exception) -> Exception:
    """Find the column that pyarrow refuses, since its own error does not always name it."""
    for label, series in frame.items():
        try:
            pa.array(series)
        except CONVERSION_ERRORS as cause:
            return WrongTypeError(f"Arrow has no type for the column {label!r}: {cause}")
    return InputError(f"pyarrow cannot convert the frame: {error}")
