"""Objects with an Arrow stream, opened for an upload or a load."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _native, _pandas
from ._arguments import check_names, is_instance, require
from ._errors import InputError, WrongTypeError

# These libraries' batches may be released without the GIL.
THREAD_SAFE = {"_duckdb", "duckdb", "pinframe", "polars", "pyarrow"}

# Arrow's interface passes a Python reader's exception only as the text of its traceback.
INTERRUPT = re.compile(r"^(KeyboardInterrupt|SystemExit)(?:: (.*))?\s*\Z", re.MULTILINE)


class Reader:
    """An open Arrow stream.

    The batches of a table in memory are all taken at once. Other batches are pulled by the thread
    that needs them.
    """

    def __init__(self, data: Any, *, is_column: bool = False) -> None:
        info = None
        if _pandas.is_frame(data) or (is_column and _pandas.is_column(data)):
            data, info = _pandas.to_arrow(data, as_column=is_column)
            # pandas' columns are converted to tables too.
            is_column = False
        check_exportable(data)
        is_in_memory = is_instance(data, "polars", "DataFrame", "Series") or is_instance(
            data, "pyarrow", "Table", "RecordBatch", "ChunkedArray"
        )
        if is_instance(data, "pyarrow", "Table") and not data.num_rows:
            data = _with_a_batch(data)
        is_thread_safe = type(data).__module__.partition(".")[0] in THREAD_SAFE
        stream = data.__arrow_c_stream__()
        self.source = _native.Source(stream, is_column, is_in_memory, is_thread_safe)
        self.info = info or _pandas.FrameInfo.parse(self.source.metadata(_pandas.METADATA_KEY))

    @contextmanager
    def reraising_interrupts(self) -> Iterator[None]:
        """Raise `KeyboardInterrupt` or `SystemExit` again, if one ends the reader in this block."""
        try:
            yield
        except InputError:
            self._raise_interrupt()
            raise
        # An ordinary failure is reported after the rows before it. An interrupt comes at once.
        self._raise_interrupt()

    def _raise_interrupt(self) -> None:
        if found := INTERRUPT.search(self.source.failure() or ""):
            kind, code = found.groups()
            if kind == "KeyboardInterrupt":
                raise KeyboardInterrupt from None
            raise SystemExit(int(code) if code and code.isdecimal() else code) from None


def _with_a_batch(table: Any) -> Any:
    """Stream an empty table as one batch. pyarrow would send none, and lose the dictionaries."""
    pyarrow = require("pyarrow")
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
        for arrow_type in data.schema.types:
            _check_nested_names(arrow_type)
    elif is_instance(data, "pyarrow", "Array", "ChunkedArray"):
        _check_nested_names(data.type)


def _check_nested_names(arrow_type: Any) -> None:
    for position in range(arrow_type.num_fields):
        field = arrow_type.field(position)
        check_names([field.name])
        _check_nested_names(field.type)
