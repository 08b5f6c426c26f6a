"""Matching a function's result to the schema that Spark was promised.

Spark reads columns and fields by position, and converts nothing.
"""

from __future__ import annotations

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._arguments import extension_name, require
from ._errors import InputError, WrongTypeError

# A value is only converted between two types of one kind. Each name is that of a `pyarrow.types`
# predicate. Floats and decimals share no kind, since 0.1 would survive the round trip.
_TEXT = ("string", "large_string", "string_view")
_BYTES = ("binary", "large_binary", "binary_view", "fixed_size_binary")
_LISTS = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")
_KINDS = (
    _TEXT,
    _BYTES,
    ("integer", "floating"),
    ("integer", "decimal"),
    ("date",),
    ("time",),
    ("timestamp",),
    ("duration",),
)


@dataclass(frozen=True)
class ResultSchema:
    """The Arrow schema that every batch of a task must have, since they form one stream."""

    arrow: Any
    case_sensitive: bool

    @classmethod
    def of(cls, struct: Any, setting: Callable[[str, str | None], str | None]) -> ResultSchema:
        def is_on(name: str) -> bool:
            return (setting(name, None) or "").strip().lower() == "true"

        to_arrow_schema = require("pyspark.sql.pandas.types").to_arrow_schema
        options = {
            "timezone": "UTC",
            "prefers_large_types": is_on("spark.sql.execution.arrow.useLargeVarTypes"),
        }
        # Older PySpark lacks these options. Its JVM reads either width of string all the same.
        known = inspect.signature(to_arrow_schema).parameters
        arrow = to_arrow_schema(struct, **{it: options[it] for it in options if it in known})
        return cls(arrow, is_on("spark.sql.caseSensitive"))

    def conform(self, batch: Any) -> Any:
        """Convert a batch to this schema. A column that has its type already is shared."""
        columns, order = [], self._positions(batch.schema.names, self.arrow.names, "")
        for position, wanted in zip(order, self.arrow, strict=True):
            if unsupported := _unsupported_part(batch.schema.field(position)):
                raise _wrong_type(wanted.name, unsupported, wanted.type)
            columns.append(self._convert_field(batch.column(position), wanted, wanted.name))
        return require("pyarrow").RecordBatch.from_arrays(columns, schema=self.arrow)

    def _positions(self, given: list[str], wanted: list[str], prefix: str) -> list[int]:
        """Find each wanted name among the given ones. Repeated names must be in order."""
        if given == wanted:
            return list(range(len(given)))
        fold = str if self.case_sensitive else str.lower
        places = defaultdict(list)
        for position, name in enumerate(given):
            places[fold(name)].append(position)

        def refuse(problem: str) -> InputError:
            return InputError(f"the function's result {problem}: it has {given} for {wanted}")

        order, unused = [], set(range(len(given)))
        for name in wanted:
            alike = places[fold(name)]
            found = [it for it in alike if given[it] == name] or alike
            if not found:
                raise refuse(f"lacks the schema's column {prefix + name!r}")
            if len(found) > 1 or found[0] not in unused:
                raise refuse(f"has no single match for the schema's column {prefix + name!r}")
            order.append(found[0])
            unused.remove(found[0])
        if unused:
            raise refuse(f"has a column {prefix + given[min(unused)]!r} that the schema lacks")
        return order

    def _convert_field(self, array: Any, wanted: Any, path: str, parent_nulls: int = 0) -> Any:
        try:
            array = self._convert(array, wanted.type, path)
        except require("pyarrow").ArrowNotImplementedError as error:
            raise _wrong_type(path, array.type, wanted.type) from error
        # A field is null wherever its struct is, which Spark allows.
        if not wanted.nullable and array.null_count > parent_nulls:
            raise InputError(f"the result's column {path!r} has nulls, which the schema forbids")
        return array

    def _convert(self, array: Any, wanted: Any, path: str) -> Any:
        pa, given = require("pyarrow"), array.type
        if given == wanted:
            return array
        if _is(given, "null"):
            return pa.nulls(len(array), wanted)
        if _is(given, "dictionary"):
            return self._convert(_decode(array), wanted, path)
        if _is(given, "struct") and _is(wanted, "struct"):
            return self._convert_struct(array, wanted, path)
        if _is(given, "map") and _is(wanted, "map"):
            return self._convert_map(array, wanted, path)
        if _is_row_major_tensor(given) and _is(wanted, "list"):
            return self._convert(_tensor_lists(array), wanted, path)
        if _is(given, *_LISTS) and _is(wanted, "list"):
            items = self._convert_field(array.flatten(), wanted.value_field, f"{path}.element")
            return _with_items(array, items, wanted)
        return _convert_values(array, wanted, path)

    def _convert_struct(self, array: Any, wanted: Any, path: str) -> Any:
        pa = require("pyarrow")
        order = self._positions(
            [it.name for it in array.type], [it.name for it in wanted], f"{path}."
        )
        # Flattening hides the values under a null struct, which need not be convertible.
        given = array.flatten()
        fields = [
            self._convert_field(given[position], field, f"{path}.{field.name}", array.null_count)
            for position, field in zip(order, wanted, strict=True)
        ]
        return pa.Array.from_buffers(wanted, len(array), [_validity(array)], children=fields)

    def _convert_map(self, array: Any, wanted: Any, path: str) -> Any:
        pa, given = require("pyarrow"), array.type
        # pyarrow flattens no map, but a map has the layout of a list of its entries.
        lists = pa.Array.from_buffers(
            pa.list_(given.field(0)),
            len(array),
            array.buffers()[:2],
            offset=array.offset,
            children=[array.values],
        )
        keys, values = lists.flatten().flatten()
        keys = self._convert_field(keys, wanted.key_field, f"{path}.key")
        values = self._convert_field(values, wanted.item_field, f"{path}.value")
        entries = pa.StructArray.from_arrays([keys, values], fields=list(wanted.field(0).type))
        return _with_items(lists, entries, wanted)


def _convert_values(array: Any, wanted: Any, path: str) -> Any:
    """Convert values if both types are of one kind and converting back gives the same values."""
    pa, given = require("pyarrow"), array.type
    if not any(_is(given, *kind) and _is(wanted, *kind) for kind in _KINDS):
        raise _wrong_type(path, given, wanted)
    if _is(given, "timestamp"):
        if (given.tz is None) != (wanted.tz is None):
            raise _wrong_type(path, given, wanted)
        if given.unit == wanted.unit:
            # The zone only says how an instant is shown.
            return array.view(wanted)

    changed = f"the result's column {path!r} has {given}, with a value that {wanted} cannot hold"
    try:
        if _is(wanted, *_TEXT, *_BYTES):
            # A slice keeps its parent's offsets, which may be too large for the new width.
            return pa.concat_arrays([array]).cast(wanted)
        if _is(given, "float16"):
            # pyarrow compares no float16.
            array = array.cast(pa.float32())
        converted = _cast(array, wanted, safe=True)
        if _are_equal(array, _cast(converted, array.type, safe=False)):
            return converted
    except (pa.ArrowInvalid, pa.ArrowCapacityError) as error:
        raise InputError(f"{changed}: {error}") from error
    raise InputError(changed)


def _cast(array: Any, wanted: Any, *, safe: bool) -> Any:
    if _is(array.type, "integer") and _is(wanted, "decimal"):
        # pyarrow would ask for a precision that holds every integer of the type.
        array = array.cast(require("pyarrow").decimal128(20, 0))
    return array.cast(wanted, safe=safe)


def _are_equal(original: Any, restored: Any) -> bool:
    compute = require("pyarrow.compute")
    differs = compute.not_equal(original, restored)
    if _is(original.type, "floating"):
        differs = compute.and_not(differs, compute.is_nan(original))
    return not compute.any(differs).as_py()


def _wrong_type(path: str, given: Any, wanted: Any) -> WrongTypeError:
    return WrongTypeError(f"the result's column {path!r} has {given}, but the schema says {wanted}")


def _is(arrow_type: Any, *names: str) -> bool:
    types = require("pyarrow").types
    return any(getattr(types, f"is_{name}")(arrow_type) for name in names)


def _unsupported_part(field: Any) -> str | None:
    """Return the name of a type, at any depth, that must not reach the conversion."""
    # pyarrow gives an extension that it does not know as its storage.
    if extension := extension_name(field, only_unknown=True):
        return f"extension<{extension}>"
    storage = getattr(field.type, "storage_type", field.type)
    # Spark has no unions, and pyarrow aborts when it flattens a struct of one.
    if _is(storage, "union"):
        return str(field.type)
    parts = (_unsupported_part(storage.field(it)) for it in range(storage.num_fields))
    return next(filter(None, parts), None)


def _decode(array: Any) -> Any:
    pa, values = require("pyarrow"), array.dictionary
    # pyarrow cannot take rows of a view type, and repeated values may outgrow 32-bit offsets.
    if _is(values.type, *_TEXT):
        values = values.cast(pa.large_string())
    elif _is(values.type, *_BYTES):
        values = values.cast(pa.large_binary())
    return values.take(array.indices)


def _validity(array: Any) -> Any:
    """Return an array's validity bitmap, shifted to start at its first row."""
    return array.is_valid().buffers()[1] if array.null_count else None


def _with_items(lists: Any, items: Any, wanted: Any) -> Any:
    """Build lists or maps of the same lengths as `lists`, whose flattened items are `items`."""
    pa, compute = require("pyarrow"), require("pyarrow.compute")
    lengths = compute.list_value_length(lists).fill_null(0).cast(pa.int32())
    offsets = compute.cumulative_sum_checked(pa.concat_arrays([pa.array([0], pa.int32()), lengths]))
    buffers = [_validity(lists), offsets.buffers()[1]]
    return pa.Array.from_buffers(wanted, len(lists), buffers, children=[items])


def _is_row_major_tensor(arrow_type: Any) -> bool:
    if not isinstance(arrow_type, require("pyarrow").FixedShapeTensorType):
        return False
    order = arrow_type.permutation or []
    return order == sorted(order)


def _tensor_lists(tensors: Any) -> Any:
    """View tensors as fixed-size lists, with one level for each dimension."""
    pa, storage, shape = require("pyarrow"), tensors.storage, tensors.type.shape
    items = storage.values
    for depth in range(len(shape) - 1, 0, -1):
        length = (storage.offset + len(storage)) * math.prod(shape[:depth])
        level = pa.list_(items.type, shape[depth])
        items = pa.Array.from_buffers(level, length, [None], children=[items])
    outer = pa.list_(items.type, math.prod(shape[:1]))
    return pa.Array.from_buffers(
        outer, len(storage), storage.buffers()[:1], offset=storage.offset, children=[items]
    )
