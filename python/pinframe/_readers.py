"""Objects with an Arrow stream, opened for an upload or a load."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _native, _pandas
from ._arguments import check_names, is_instance, needed
from ._errors import InputError, WrongTypeError
from ._from_pandas import frame_of, frame_to_arrow

# These libraries' batches may be released without the GIL.
THREAD_SAFE = {"_duckdb", "duckdb", "pinframe", "polars", "pyarrow"}

# Of a Python reader's exception, Arrow's interface passes only the traceback as text.
INTERRUPT = re.compile(r"^(KeyboardInterrupt|SystemExit)(?:: (.*))?\s*\Z", re.MULTILINE)


class Reader:
    """A frame's batches are all taken at once. Others are pulled by the thread that needs them."""

    def __init__(self, data: Any, *, is_column: bool = False) -> None:
        header = None
        if is_instance(data, "pandas", "DataFrame"):
            data, header = frame_to_arrow(data)
        elif is_instance(data, "pandas", "Series"):
            (data, header), is_column = frame_to_arrow(frame_of(data)), False
        check_exportable(data)
        is_in_memory = is_instance(data, "polars", "DataFrame", "Series") or is_instance(
            data, "pyarrow", "Table", "RecordBatch", "ChunkedArray"
        )
        if is_instance(data, "pyarrow", "Table") and not data.num_rows:
            data = _with_a_batch(data)
        is_thread_safe = type(data).__module__.partition(".")[0] in THREAD_SAFE
        stream = data.__arrow_c_stream__()
        self.source = _native.Source(stream, is_column, is_in_memory, is_thread_safe)
        self.header = header or _pandas.header_of(self.source.metadata(_pandas.KEY))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises Ctrl-C or an exit again that has ended the reader meanwhile."""
        try:
            yield
        except InputError:
            self._raise_interrupt()
            raise
        # A failure comes after the rows before it, but Ctrl-C does not wait for its turn.
        self._raise_interrupt()

    def _raise_interrupt(self) -> None:
        if found := INTERRUPT.search(self.source.failure() or ""):
            kind, code = found.groups()
            if kind == "KeyboardInterrupt":
                raise KeyboardInterrupt from None
            raise SystemExit(int(code) if code and code.isdecimal() else code) from None


def _with_a_batch(table: Any) -> Any:
    """pyarrow's stream of no rows has no batch to hold the dictionaries."""
    pyarrow = needed("pyarrow")
    empty = [it.chunk(0) if it.num_chunks else pyarrow.nulls(0, it.type) for it in table.columns]
    batches = [pyarrow.record_batch(empty, schema=table.schema)] if empty else []
    return pyarrow.RecordBatchReader.from_batches(table.schema, batches)


def has_stream(source: object) -> bool:
    return hasattr(type(source), "__arrow_c_stream__")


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
