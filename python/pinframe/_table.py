"""Named columns on a device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, overload

from . import _downloads, _frames, _pandas
from ._arguments import (
    NumberType,
    about,
    check_names,
    is_instance,
    needed,
    number_type,
    size_in_words,
)
from ._column import Column
from ._errors import InputError, NoSuchColumnError, WrongTypeError
from ._resident import Resident, refuse_keywords
from ._sources import aligned_column
from ._tensor import Tensor
from ._values import FillValue, fill_value, fill_value_for

SHOWN_COLUMNS = 20


class Table(Resident):
    """Equally long columns of any Arrow types on a device.

    `table["x"]` is a column, `table[["x", "y"]]` a table of those, and `table[10:20]` a slice.

    pandas' labels follow the rows, and only `to_pandas` shows them. An index also arrives as a
    column, unless it is unnamed integers.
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
        return len(self), self._handle.num_columns()

    def _positions_by_name(self) -> dict[str, list[int]]:
        if not hasattr(self, "_known_positions"):
            known: dict[str, list[int]] = {}
            for position, name in enumerate(self.column_names):
                known.setdefault(name, []).append(position)
            self._known_positions = known
        return self._known_positions

    def _positions(self, names: Iterable[str]) -> list[int]:
        positions = []
        for name in [names] if isinstance(names, str) else names:
            match self._positions_by_name().get(name, []):
                case [position]:
                    positions.append(position)
                case []:
                    shown = ", ".join(map(repr, self.column_names[:SHOWN_COLUMNS]))
                    raise NoSuchColumnError(f"no column is called {name!r}; the first are {shown}")
                case several:
                    raise InputError(f"{len(several)} columns are called {name!r}")
        return positions

    def _data_positions(self) -> list[int]:
        return [position for position, note in enumerate(self._rows.notes) if note.level is None]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._positions_by_name()

    @overload
    def __getitem__(self, key: str) -> Column: ...
    @overload
    def __getitem__(self, key: list[str] | slice) -> Table: ...
    def __getitem__(self, key: str | list[str] | slice) -> Column | Table:
        if isinstance(key, str):
            return Column._of(self._rows.select(self._positions([key])))
        if isinstance(key, list):
            return self.select(key)
        if isinstance(key, slice):
            return self._sliced(key)
        raise WrongTypeError(f"a table takes a name, a list of names or a slice, and not {key!r}")

    def select(self, names: Iterable[str]) -> Table:
        """Just these columns, each as an ordinary one, with the labels. It copies nothing."""
        return self._of(self._rows.select(self._positions(names)))

    def drop(self, names: Iterable[str]) -> Table:
        """All columns but these. It copies nothing."""
        dropped = set(self._positions(names))
        kept = [position for position in range(self.shape[1]) if position not in dropped]
        return self._of(self._rows.project(kept))

    def rename(self, names: Mapping[str, str]) -> Table:
        """With new names for old ones. It copies nothing."""
        check_names(names.values())
        renamed = self._rows.renamed(dict(zip(self._positions(names), names.values(), strict=True)))
        if len(set(renamed.handle.names())) < len(self._positions_by_name()):
            raise InputError(f"after {dict(names)}, two columns would have one name")
        return self._of(renamed)

    def with_column(self, name: str, values: Any, *, copy: bool = True) -> Table:
        """With a column added or replaced, as by pandas' `assign`. It shares the other columns.

        `values` and `copy` are taken as by `from_columns`. A pandas Series is aligned with the
        rows' labels, and refused if it lacks any of them.
        """
        check_names([name])
        with about(f"the column {name!r}"):
            column = aligned_column(self._rows, values, copy=copy).renamed({0: name})
        new = self.shape[1]
        order, old = list(range(new)), self._positions([name])[0] if name in self else None
        if old is not None and (note := self._rows.notes[old]).level is None:
            order[old] = new
            column = replace(column, notes=(column.notes[0]._replace(label=note.label),))
        else:
            # An index of that name stays in the labels.
            order = [*(position for position in order if position != old), new]
        return self._of(self._rows.beside([column]).project(order))

    def _groups(self, given: Any) -> list[tuple[Any, list[int]]]:
        """A mapping's values with the column of each, or one value with all but a pandas index."""
        if not isinstance(given, Mapping):
            return [(given, self._data_positions())]
        return [(value, self._positions([name])) for name, value in given.items()]

    def cast(self, dtype: NumberType | Mapping[str, NumberType], *, lossy: bool = False) -> Table:
        """`Column.cast` of each column but a pandas index, or of those that a mapping names."""
        native, groups = self._handle, self._groups(dtype)
        cast = [(it, native.project(it).cast(number_type(target), lossy)) for target, it in groups]
        return self._of(self._rows.replaced(cast))

    def fill_null(self, value: FillValue | Mapping[str, FillValue]) -> Table:
        """`Column.fill_null` of each column with nulls but a pandas index, or of those named.

        A pandas Series, such as `frame.mean()`, names columns as a mapping does.
        """
        native, filled = self._handle, []
        if is_series := is_instance(value, "pandas", "Series"):
            is_given = ~needed("pandas").isna(value)
            value = {_pandas.text_of(label): fill for label, fill in value[is_given].items()}
        types = list(zip(native.types(), native.extensions(), strict=True))
        for fill, group in self._groups(value):
            # A lone column's value must suit it even without nulls, unless it may be a mean.
            if len(group) > 1 or is_series or isinstance(fill, float):
                group = list(itertools.compress(group, native.project(group).null_counts()))
            for _, alike in itertools.groupby(
                sorted(group, key=types.__getitem__), types.__getitem__
            ):
                positions = list(alike)
                own_fill = fill_value_for(Column._of(self._rows.project(positions[:1])), fill)
                filled.append(
                    (positions, self._rows.project(positions).without_periods().fill_null(own_fill))
                )
        return self._of(self._rows.replaced(filled))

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
        return _downloads.arrow_table(self._download(pinned=pinned))

    def to_polars(self, *, pinned: bool = True) -> Any:
        """The same as a `polars.DataFrame`. Polars copies only the types that it lacks."""
        return _downloads.polars_frame(self._rows.without_periods(), pinned=pinned)

    def to_pandas(self, *, pinned: bool = True) -> Any:
        """The same as a `pandas.DataFrame`, with its rows' labels and the dtypes that it came with.

        Numbers without nulls are not copied again. Integers with nulls get a nullable dtype.
        """
        return _frames.to_frame(self._rows, pinned=pinned)

    def __arrow_c_device_stream__(
        self, requested_schema: object = None, **keywords: object
    ) -> object:
        """The device's own memory, chunk by chunk."""
        refuse_keywords(keywords)
        return self._exported(requested_schema).device_stream(None)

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
