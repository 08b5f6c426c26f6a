"""pandas' categories that Arrow's dictionaries do not carry by themselves.

The values of a dictionary lose their extension type in arrow-rs. So what makes them periods or
intervals travels in the column's entry of pandas' metadata.
"""

from __future__ import annotations

from typing import Any

from ._arguments import needed
from ._pandas import Entry

NOTE = "categories"
SIDES = ["left", "right"]


def needs_help(dtype: Any) -> bool:
    """Older releases of pyarrow also refuse periods, and drop a zone."""
    pandas = needed("pandas")
    kinds = pandas.PeriodDtype | pandas.IntervalDtype | pandas.DatetimeTZDtype
    return isinstance(dtype, pandas.CategoricalDtype) and isinstance(dtype.categories.dtype, kinds)


def numbered(values: Any) -> Any:
    """pyarrow converts such categories as numbers, which `restored` then replaces."""
    return values.rename_categories(range(len(values.categories)))


def restored(column: Any, dtype: Any, entry: Entry) -> Any:
    """The numbered column with its own categories. The entry gets what Arrow does not say."""
    values, note = _stored(dtype.categories)
    entry["metadata"] |= {NOTE: note} if note else {}
    keys = column.chunk(0).indices
    return needed("pyarrow").DictionaryArray.from_arrays(keys, values, ordered=bool(dtype.ordered))


def _stored(categories: Any) -> tuple[Any, dict[str, str]]:
    """Their Arrow array, and what that does not say."""
    pandas, pyarrow = needed("pandas"), needed("pyarrow")
    if isinstance(categories, pandas.PeriodIndex):
        return pyarrow.array(categories.asi8), {"freq": categories.freqstr}
    if isinstance(categories, pandas.IntervalIndex):
        sides = [_stored(side)[0] for side in (categories.left, categories.right)]
        return pyarrow.StructArray.from_arrays(sides, SIDES), {"closed": categories.closed}
    return pyarrow.array(pandas.Series(categories)), {}


def are_periods(entry: Entry | None) -> bool:
    details = entry and entry.get("metadata")
    return isinstance(details, dict) and "freq" in (details.get(NOTE) or ())


def as_noted(column: Any, entry: Entry) -> Any:
    """A dictionary as a Categorical of periods or intervals, or None if it is of another kind."""
    numpy, pandas, pyarrow = needed("numpy"), needed("pandas"), needed("pyarrow")
    if not (isinstance(entry.get("metadata"), dict) and NOTE in entry["metadata"]):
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


def zoned(values: Any, zone: str) -> Any:
    """pyarrow gives such categories in UTC, and without a zone."""
    if (categories := values.categories).tz is None:
        categories = categories.tz_localize("UTC")
    return values.rename_categories(categories.tz_convert(zone))
