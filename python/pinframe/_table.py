"""Named columns on a device."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Literal, overload

from . import _downloads, _pandas
from ._arguments import NumberType, check_names, error_context, number_type
from ._column import Column
from ._columnar import Columnar, refuse_keywords
from ._errors import InputError, NoSuchColumnError, WrongTypeError
from ._expr import ROW_COUNT, Expr, Reduction, named_or_given
from ._schema import Schema
from ._sources import aligned_column
from ._tensor import Tensor
from ._tensor_spec import Coefficients, TensorSpec
from ._values import FillValue, fill_value_for

SHOWN_COLUMNS = 20


class Table(Columnar):
    """Equally long columns of any Arrow types on a device.

    `table["x"]` is a column, `table[["x", "y"]]` a table of those, and `table[10:20]` a slice.

    pandas' labels follow the rows, and only `to_pandas` shows them. An index also arrives as a
    column, unless it is unnamed integers.
    """

    __slots__ = ("_known_positions",)
    _IS_COLUMN = False

    @property
    def column_names(self) -> list[str]:
        """The names of its columns, in order."""
        return self._handle.names()

    @property
    def schema(self) -> Schema:
        """The names and types of its columns. Reading it downloads nothing."""
        return Schema._of(self._exported())

    @property
    def num_rows(self) -> int:
        """The number of rows, which `len` also gives."""
        return len(self)

    @property
    def shape(self) -> tuple[int, int]:
        """Its numbers of rows and columns."""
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

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._positions_by_name()

    @overload
    def __getitem__(self, key: str) -> Column: ...
    @overload
    def __getitem__(self, key: list[str] | slice) -> Table: ...
    def __getitem__(self, key: str | list[str] | slice) -> Column | Table:
        if isinstance(key, str):
            return Column._wrap(self._labelled.select(self._positions([key])))
        if isinstance(key, list):
            return self.select(key)
        if isinstance(key, slice):
            return self._sliced(key)
        given = "a Column; use `filter` or `take`" if isinstance(key, Column) else repr(key)
        raise WrongTypeError(f"a table takes a name, a list of names or a slice, and not {given}")

    def select(self, names: Iterable[str]) -> Table:
        """Return just these columns, with the rows' labels. It copies nothing.

        A level of a pandas index that is named here becomes an ordinary column.
        """
        return self._wrap(self._labelled.select(self._positions(names)))

    def drop(self, names: Iterable[str]) -> Table:
        """Return all columns but these. It copies nothing."""
        dropped = set(self._positions(names))
        kept = [position for position in range(self.shape[1]) if position not in dropped]
        return self._wrap(self._labelled.project(kept))

    def rename(self, names: Mapping[str, str]) -> Table:
        """Return a table with new names for old ones. It copies nothing."""
        check_names(names.values())
        by_position = dict(zip(self._positions(names), names.values(), strict=True))
        renamed = self._labelled.rename(by_position)
        if len(set(renamed.handle.names())) < len(self._positions_by_name()):
            raise InputError(f"after {dict(names)}, two columns would have one name")
        return self._wrap(renamed)

    def with_column(self, name: str, values: Any, *, copy: bool = True) -> Table:
        """Add or replace a column, as pandas' `assign` does. The new table shares the others.

        `values` is an expression, or else it and `copy` are taken as by `from_columns`. A pandas
        Series is aligned with the rows' labels, and refused if it lacks any of them.
        """
        check_names([name])
        with error_context(f"the column {name!r}"):
            if isinstance(values, Expr):
                computed = values._native.evaluate(self._rows_for(values._native))
                column = _pandas.LabelledTable.plain(computed)
            else:
                column = aligned_column(self._labelled, values, copy=copy)
        old = self._positions([name])[0] if name in self else None
        return self._wrap(self._labelled.with_column(name, column, old))

    def reduce(self, *reductions: Reduction, where: Expr | None = None) -> tuple[Any, ...]:
        """Return the plain value of each reduction, such as `col("x").sum()`. It blocks.

        Up to 32 of them take one pass over the rows. `where` chooses rows without copying them.
        """
        if not all(isinstance(it, Reduction) for it in reductions):
            raise WrongTypeError('reduce takes reductions, such as col("x").sum()')
        return tuple(self._reduce(reductions, where))

    def count(self, where: Expr) -> int:
        """Return the number of rows for which a condition is true. It blocks."""
        return int(self._reduce([ROW_COUNT], where)[0])

    def top_k(self, k: int, *, by: str | Expr) -> Table:
        """Copy the `k` rows with the greatest values, from the greatest on. It blocks.

        NaN is greater than any other float, nulls come last, and rows that tie keep their order.
        """
        return self._top(k, named_or_given(by), are_greatest=True)

    def bottom_k(self, k: int, *, by: str | Expr) -> Table:
        """Work like `top_k` for the least values. Nulls still come last."""
        return self._top(k, named_or_given(by), are_greatest=False)

    def _groups(self, given: Any) -> list[tuple[Any, list[int]]]:
        """Pair a mapping's values with their columns, or one value with all but a pandas index."""
        if not isinstance(given, Mapping):
            return [(given, self._labelled.data_positions())]
        return [(value, self._positions([name])) for name, value in given.items()]

    def cast(self, dtype: NumberType | Mapping[str, NumberType], *, lossy: bool = False) -> Table:
        """Apply `Column.cast` to each column but a pandas index, or to those a mapping names."""
        native, groups = self._handle, self._groups(dtype)
        cast = [(it, native.project(it).cast(number_type(target), lossy)) for target, it in groups]
        return self._wrap(self._labelled.with_values(cast))

    def fill_null(self, value: FillValue | Mapping[str, FillValue]) -> Table:
        """Apply `Column.fill_null` to each column with nulls but a pandas index, or to those named.

        A pandas Series, such as `frame.mean()`, names columns as a mapping does.
        """
        native, filled = self._handle, []
        from_series = _pandas.fill_values(value)
        types = list(zip(native.types(), native.extensions(), strict=True))
        for fill, group in self._groups(value if from_series is None else from_series):
            # A value for one column must suit it even if that has no nulls. The exception is a
            # float or a Series' value, which may be the mean of a column of integers.
            if len(group) > 1 or from_series is not None or isinstance(fill, float):
                group = list(itertools.compress(group, native.project(group).null_counts()))
            # Columns of one type are filled in one call.
            group.sort(key=types.__getitem__)
            for _, same_type in itertools.groupby(group, types.__getitem__):
                positions = list(same_type)
                typed = fill_value_for(Column._wrap(self._labelled.project(positions[:1])), fill)
                columns = self._labelled.project(positions).handle_without_periods()
                filled.append((positions, columns.fill_null(typed)))
        return self._wrap(self._labelled.with_values(filled))

    def matrix(
        self,
        dtype: NumberType | None = None,
        *,
        order: Literal["C", "F"] = "C",
        fill: FillValue = None,
        lossy: bool = False,
        scale: Coefficients = None,
        shift: Coefficients = None,
    ) -> Tensor:
        """Copy its columns into one matrix, without a pandas index.

        It takes what `Column.tensor` does, and lists that are equally long give several columns.
        It blocks only where it has lists to measure, or values or nulls to check.

        Args:
            dtype: The matrix's type, which may be bfloat16. Without it, one column's type must hold
                any value of all the others'.
            order: `"C"` for row-major, `"F"` for column-major.
            fill: The value that replaces a null. For a matrix of floats the default is NaN.
            lossy: As for `Column.cast`. Float64 to float32 mostly needs it.
            scale: A factor, or one for each column of the matrix or of the table. The matrix has
                `value * scale + shift`, rounded to a float type.
            shift: A term to add, or one for each column.
        """
        if order not in ("C", "F"):
            raise InputError(f"the order is 'C' or 'F', and not {order!r}")
        columns = self._handle.project(self._labelled.data_positions())
        options = {"dtype": dtype, "fill": fill, "lossy": lossy, "scale": scale, "shift": shift}
        spec = TensorSpec.matrix(columns.names(), **options)
        return Tensor._wrap(spec._handle.of_table(columns, order == "C"))

    def tensor(self, spec: TensorSpec) -> Tensor:
        """Make the new tensor that a spec describes. It blocks as the method of that name does."""
        if not isinstance(spec, TensorSpec):
            raise WrongTypeError(f"expected a TensorSpec, and not a {type(spec).__name__}")
        return Tensor._wrap(spec._handle.evaluate(self._handle))

    def to_arrow(self, *, pinned: bool = True) -> Any:
        """Download it as a `pyarrow.Table`, which is the download's own memory. It blocks.

        Args:
            pinned: Whether to use pinned memory, which is fastest, and returns to the pool when you
                drop the result. Say `False` for a result that you keep for long.
        """
        return _downloads.arrow_table(self._download(pinned=pinned))

    def to_polars(self, *, pinned: bool = True) -> Any:
        """Download it as a `polars.DataFrame`. It blocks. Polars copies only types it lacks."""
        return _downloads.polars_frame(self._labelled.handle_without_periods(), pinned=pinned)

    def to_pandas(self, *, pinned: bool = True) -> Any:
        """Download it as a `pandas.DataFrame`, with its rows' labels and its original dtypes.

        It blocks. Numbers without nulls are not copied again, nor are those with nulls in a table
        of many rows. Integers with nulls get a nullable dtype.
        """
        return _pandas.to_pandas(self._labelled, as_column=False, pinned=pinned)

    def __arrow_c_device_stream__(
        self, requested_schema: object = None, **keywords: object
    ) -> object:
        """Export the device's own memory, chunk by chunk."""
        refuse_keywords(keywords)
        return self._exported(requested_schema).device_stream(None)
