"""Objects with an Arrow stream, opened for an upload or a load."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _native, _pandas
from ._arguments import check_names, is_instance, needed
from ._errors import Error, InputError, SourceError, WrongTypeError
from ._from_pandas import frame_to_arrow, series_to_arrow

# The source may give its rows on another try.
PASSING_FAILURES = (BlockingIOError, ConnectionError, InterruptedError, TimeoutError)


class Reader:
    """A frame's batches are all taken at once. Others are pulled by the thread that needs them."""

    def __init__(self, data: Any, *, is_column: bool = False) -> None:
        header = None
        if is_instance(data, "pandas", "DataFrame"):
            data, header = frame_to_arrow(data)
        elif is_instance(data, "pandas", "Series"):
            (data, header), is_column = series_to_arrow(data), False
        check_exportable(data)
        is_in_memory = is_instance(data, "polars", "DataFrame", "Series") or is_instance(
            data, "pyarrow", "Table", "RecordBatch", "ChunkedArray"
        )
        self._raised: list[BaseException] = []
        if is_instance(data, "pyarrow", "RecordBatchReader"):
            data = needed("pyarrow").RecordBatchReader.from_batches(
                data.schema, _watched(data, self._raised)
            )
        elif is_instance(data, "pyarrow", "Table") and not data.num_rows:
            data = _with_a_batch(data)
        self.source = _native.Source(data.__arrow_c_stream__(), is_column, is_in_memory)
        self.header = header or _pandas.header_of(self.source.metadata(_pandas.KEY))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Gives back what the reader raised meanwhile, since Arrow passes only text."""
        try:
            yield
        except Error as error:
            if self._raised:
                raise _reported(self._raised[0]) from self._raised.pop()
            if str(error).rstrip().endswith("\nKeyboardInterrupt"):
                # A reader that pinframe could not watch has printed this traceback.
                raise KeyboardInterrupt from None
            raise
        # A failure comes after the rows before it, but Ctrl-C does not wait for its turn.
        if self._raised and not isinstance(self._raised[0], Exception):
            raise self._raised.pop()


def _watched(reader: Any, raised: list[BaseException]) -> Iterator[Any]:
    while True:
        try:
            batch = reader.read_next_batch()
        except StopIteration:
            return
        except BaseException as error:
            raised.append(error)
            raise
        yield batch
        del batch


def _reported(error: BaseException) -> BaseException:
    if isinstance(error, Error) or not isinstance(error, Exception):
        return error
    if isinstance(error, PASSING_FAILURES):
        return SourceError(f"the reader failed: {error!r}")
    return InputError(f"the reader failed: {error!r}")


def _with_a_batch(table: Any) -> Any:
    """pyarrow's stream of no rows has no batch to hold the dictionaries."""
    pyarrow = needed("pyarrow")
    empty = [it.chunk(0) if it.num_chunks else pyarrow.nulls(0, it.type) for it in table.columns]
    batches = [pyarrow.record_batch(empty, schema=table.schema)] if empty else []
    return pyarrow.RecordBatchReader.from_batches(table.schema, batches)


def check_exportable(data: Any) -> None:
    """Refuse what a library would change as it exports it."""
    if is_instance(data, "polars", "DataFrame", "Series"):
        polars = sys.modules["polars"]
        schema = data.schema if isinstance(data, polars.DataFrame) else {data.name: data.dtype}
        check_names(schema)
        if names := [name for name, dtype in schema.items() if dtype == polars.Object]:
            raise WrongTypeError(f"the column {names[0]!r} holds Python objects")
    elif is_instance(data, "pyarrow", "Table", "RecordBatch", "RecordBatchReader"):
        check_names(data.schema.names)
        for kind in data.schema.types:
            _check_nested_names(kind)
    elif is_instance(data, "pyarrow", "Array", "ChunkedArray"):
        _check_nested_names(data.type)


def _check_nested_names(kind: Any) -> None:
    for position in range(kind.num_fields):
        field = kind.field(position)
        check_names([field.name])
        _check_nested_names(field.type)
