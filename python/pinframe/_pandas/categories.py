"""Categories of periods, intervals and zoned times, which pyarrow's conversions do not carry.

arrow-rs drops the extension type of a dictionary's values. So periods are stored as their ordinals
and intervals as structs, and the column's entry holds their "freq" or "closed" under "categories".
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .metadata import Entry, category_parameters

_SIDES = ["left", "right"]


def need_encoding(dtype: Any) -> bool:
    # Older releases of pyarrow would drop the zone of the categories.
    special = pd.PeriodDtype | pd.IntervalDtype | pd.DatetimeTZDtype
    return isinstance(dtype, pd.CategoricalDtype) and isinstance(dtype.categories.dtype, special)


def encode(column: Any, dtype: Any, entry: Entry) -> Any:
    """Give a dictionary column the dtype's categories, and add their parameters to its entry."""
    categories = dtype.categories
    if isinstance(categories, pd.PeriodIndex):
        values = pa.array(categories.asi8)
        entry["metadata"]["categories"] = {"freq": categories.freqstr}
    elif isinstance(categories, pd.IntervalIndex):
        sides = [pa.array(pd.Series(side)) for side in (categories.left, categories.right)]
        values = pa.StructArray.from_arrays(sides, _SIDES)
        entry["metadata"]["categories"] = {"closed": categories.closed}
    else:
        values = pa.array(pd.Series(categories))
    keys = column.chunk(0).indices
    return pa.DictionaryArray.from_arrays(keys, values, ordered=bool(dtype.ordered))


def decode(column: Any, entry: Entry) -> Any:
    """Return a Categorical of periods or intervals, or None if the dictionary holds neither."""
    parameters, value_type = category_parameters(entry), column.type.value_type
    stored = pa.chunked_array([chunk.dictionary for chunk in column.chunks], value_type)
    fields = [value_type.field(position).name for position in range(value_type.num_fields)]
    if "freq" in parameters and value_type == "int64":
        values = pd.PeriodIndex(pd.PeriodDtype(parameters["freq"]).__from_arrow__(stored))
    elif "closed" in parameters and fields == _SIDES:
        left, right = (side.to_pandas() for side in stored.flatten())
        values = pd.IntervalIndex.from_arrays(left, right, parameters["closed"])
    else:
        return None
    # The dictionaries may repeat a value, and pandas' categories may not.
    new_codes, categories = values.factorize()
    codes, start = [new_codes[:0]], 0
    for chunk in column.chunks:
        lookup = np.append(new_codes[start : start + len(chunk.dictionary)], -1)
        codes.append(lookup[chunk.indices.cast("int64").fill_null(-1).to_numpy()])
        start += len(chunk.dictionary)
    return pd.Categorical.from_codes(np.concatenate(codes), categories, column.type.ordered)


def restore_zone(values: Any, zone: str) -> Any:
    """Give categories their zone back, which pyarrow converts to UTC without a zone."""
    if (categories := values.categories).tz is None:
        categories = categories.tz_localize("UTC")
    return values.rename_categories(categories.tz_convert(zone))
