"""Named columns on a device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, overload

from . import _pandas
from ._arguments import NumberType, needed, number_type, size_in_words
from ._column import Column
from ._errors import InputError, NoSuchColumnError, WrongTypeError
from ._resident import Resident, refuse_keywords
from ._sources import column_on
from ._tensor import Tensor
from ._values import FillValue, fill_value, fill_value_for

SHOWN_COLUMNS = 20


class Table(Resident):
    """Equally long columns of any Arrow types on a device.

    `table["x"]` is a column, `table[["x", "y"]]` a table of those, and `table[10:20]` a slice.
    A pandas index other than a RangeIndex is one more column, as in pyarrow.
    """

    __slots__ = ("_known_positions",)
    _IS_COLUMN = False

    @property
    def column_names(self) -> list[str]:
        """In their order."""
        return self._handle.names()

    @property
    def num_rows(self) -> int:
        """The same as its `len`."""
        return len(self)

    @property
    def shape(self) -> tuple[int, int]:
        """How many rows and columns it has."""
        return len(self), len(self.column_names)

    def _positions(self, names: Iterable[str]) -> list[int]:
        if not hasattr(self, "_known_positions"):
            known: dict[str, list[int]] = {}
            for position, name in enumerate(self.column_names):
                known.setdefault(name, []).append(position)
            self._known_positions = known
        positions = []
        for name in [names] if isinstance(names, str) else names:
            match self._known_positions.get(name, []):
                case [position]:
                    positions.append(position)
                case []:
                    shown = ", ".join(map(repr, self.column_names[:SHOWN_COLUMNS]))
                    raise NoSuchColumnError(f"no column is called {name!r}; the first are {shown}")
                case several:
                    raise InputError(f"{len(several)} columns are called {name!r}")
        return positions

    def _data_positions(self) -> list[int]:
        index = _pandas.index_columns(self._handle)
        return [position for position, name in enumerate(self.column_names) if name not in index]

    def __contains__(self, name: object) -> bool:
        return name in self.column_names

    @overload
    def __getitem__(self, key: str) -> Column: ...
    @overload
    def __getitem__(self, key: list[str] | slice) -> Table: ...
    def __getitem__(self, key: str | list[str] | slice) -> Column | Table:
        if isinstance(key, str):
            return Column._of(self.select([key])._handle)
        if isinstance(key, list):
            return self.select(key)
        if isinstance(key, slice):
            return self._sliced(key)
        raise WrongTypeError(f"a table takes a name, a list of names or a slice, and not {key!r}")

    def select(self, names: Iterable[str]) -> Table:
        """Just these columns, none of them as a pandas index. It copies nothing."""
        return self._of(_pandas.without_index(self._handle.project(self._positions(names))))

    def drop(self, names: Iterable[str]) -> Table:
        """All columns but these. It copies nothing."""
        dropped = set(self._positions(names))
        kept = [position for position in range(self.shape[1]) if position not in dropped]
        return self._of(self._handle.project(kept))

    def rename(self, names: Mapping[str, str]) -> Table:
        """With new names for old ones. It copies nothing."""
        renamed = self.column_names
        for position, new in zip(self._positions(names), names.values(), strict=True):
            renamed[position] = new
        if len(set(renamed)) < len(set(self.column_names)):
            raise InputError(f"after {dict(names)}, two columns would have one name")
        return self._of(
            _pandas.renamed(_pandas.pruned(self._handle).with_names(renamed), dict(names))
        )

    def with_column(self, name: str, values: Any) -> Table:
        """With a column added or replaced. `values` is taken as by `from_columns`."""
        native = _pandas.pruned(self._handle).with_column(
            name, column_on(self._handle.device, values)
        )
        native = _pandas.retyped(native, [name])
        return self._of(native if name in self else _pandas.relabelled(native))

    def _groups(self, given: Any) -> list[tuple[Any, list[int]]]:
        """A mapping's values with the column of each, or one value with all but a pandas index."""
        if not isinstance(given, Mapping):
            return [(given, self._data_positions())]
        return [(value, self._positions([name])) for name, value in given.items()]

    def cast(self, dtype: NumberType | Mapping[str, NumberType], *, lossy: bool = False) -> Table:
        """`Column.cast` of each column but a pandas index, or of those that a mapping names."""
        native, names, groups = self._handle, self.column_names, self._groups(dtype)
        cast = [(it, native.project(it).cast(number_type(target), lossy)) for target, it in groups]
        changed = {names[position] for _, group in groups for position in group}
        return self._of(_pandas.retyped(native.replace(cast), changed))

    def fill_null(self, value: FillValue | Mapping[str, FillValue]) -> Table:
        """`Column.fill_null` of each column with nulls but a pandas index, or of those named."""
        native, filled = self._handle, []
        types = list(zip(native.types(), native.extensions(), strict=True))
        for fill, group in self._groups(value):
            # A lone column's value must suit it, whether or not there are nulls today.
            chosen = group if len(group) == 1 else native.that_have_nulls(group)
            for _, alike in itertools.groupby(
                sorted(chosen, key=types.__getitem__), types.__getitem__
            ):
                positions = list(alike)
                own_fill = fill_value_for(Column._of(native.project(positions[:1])), fill)
                filled.append((positions, native.project(positions).fill_null(own_fill)))
        return self._of(native.replace(filled))

    def matrix(
        self,
        dtype: NumberType,
        *,
        order: Literal["C", "F"] = "C",
        fill: FillValue = None,
        lossy: bool = False,
    ) -> Tensor:
        """Copy integers, floats and Booleans into one matrix, without a pandas index.

        It blocks only where it has values or nulls to check.

        Args:
            dtype: The matrix's type.
            order: `"C"` for row-major, `"F"` for column-major.
            fill: What stands for a null. For a matrix of floats the default is NaN.
            lossy: As for `Column.cast`. Float64 to float32 mostly needs it.
        """
        if order not in ("C", "F"):
            raise InputError(f"the order is 'C' or 'F', and not {order!r}")
        columns = self._handle.project(self._data_positions())
        return Tensor._of(columns.matrix(number_type(dtype), order == "C", fill_value(fill), lossy))

    def to_arrow(self, *, pinned: bool = True) -> Any:
        """Download it as a `pyarrow.Table`, which is the download's own memory. It blocks.

        Args:
            pinned: The fastest kind of memory, which returns to the pool when you drop the result.
                Say `False` for one that you keep for long.
        """
        return needed("pyarrow").table(self._host_stream(pinned=pinned))

    def to_polars(self, *, pinned: bool = True) -> Any:
        """The same as a `polars.DataFrame`. Polars copies only the types that it lacks."""
        return self._to_polars("DataFrame", pinned=pinned)

    def to_pandas(self, *, pinned: bool = True) -> Any:
        """The same as a `pandas.DataFrame`, with the index and dtypes that it was uploaded with.

        Numbers without nulls are not copied again. Integers with nulls get a nullable dtype.
        """
        return self._to_frame(pinned=pinned)

    def __arrow_c_device_stream__(
        self, requested_schema: object = None, **keywords: object
    ) -> object:
        """The device's own memory, chunk by chunk."""
        refuse_keywords(keywords)
        self._handle.check_request(requested_schema, False)
        return self._handle.device_stream()

    def __repr__(self) -> str:
        rows, width = self.shape
        lines = [
            f"pinframe.Table: {rows:,} rows, {width:,} columns, "
            f"{size_in_words(self.nbytes)} on {self.device.info.selector}"
        ]
        columns = zip(self.column_names[:SHOWN_COLUMNS], self._handle.types(), strict=False)
        lines += [f"  {name if name.isprintable() else repr(name)}: {it}" for name, it in columns]
        if width > SHOWN_COLUMNS:
            lines.append(f"  and {width - SHOWN_COLUMNS:,} more")
        return "\n".join(lines)
