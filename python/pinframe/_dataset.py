"""A load's source once it is open."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from . import _native, _pandas
from ._arguments import is_instance, warn
from ._inputs import Files, stream_or_files
from ._pandas import FrameInfo, SourceLabels
from ._readers import Reader
from ._table import Table

Bounds = tuple[int, int]


class FileOptions(NamedTuple):
    """The arguments of a load that concern only files."""

    dataset: str | None
    block: list[Bounds] | None
    partitions: bool
    int96_nanoseconds: bool
    allow_unterminated: bool


class Dataset:
    """The chosen columns and rows of a source. `native` loads them, and `labels` labels them."""

    def __init__(
        self,
        source: Any,
        columns: list[str] | None,
        rows: Bounds,
        options: FileOptions,
        condition: _native.Expr | None,
        *,
        is_whole: bool = False,
        is_reordered: bool = False,
    ) -> None:
        self._reader: Reader | None = None
        self._snapshot = None
        # The number of chosen rows of a frame or a table, which its stream does not tell.
        self.rows_in_memory: int | None = None
        source = stream_or_files(
            source, columns and columns + (condition.names() if condition else [])
        )
        if isinstance(source, Files):
            self.native = _native.open_dataset(
                source, columns, rows, options, condition, is_reordered
            )
            info = FrameInfo.parse(self.native.metadata(_pandas.METADATA_KEY))
            if info and is_reordered:
                # A range numbers rows only in their first order. One with a name is a column here.
                info.levels = list(info.index_fields)
            self.labels = SourceLabels(info, columns, rows, self.native.all_rows)
        else:
            if is_frame := _pandas.is_frame(source):
                # Arrow shares the frame's numbers, and later batches are read after the call.
                source = self._snapshot = _pandas.snapshot(source)
            table = source._labelled if isinstance(source, Table) else None
            has_length = is_frame or table or is_instance(source, "pyarrow", "Table", "RecordBatch")
            length = len(source) if has_length else None
            if length is not None:
                self.rows_in_memory = len(range(length)[slice(*rows)])
            self._reader = reader = Reader(source)
            self.labels = SourceLabels(reader.info, columns, rows, length, table)
            fields = self.labels.fields_to_read(reader.source.names())
            if condition:
                condition = self.labels.with_ranges(condition, reader.source.names(), is_whole)
            self.native = _native.open_dataset(
                reader.source, fields, rows, options, condition, False
            )
        self.labels.is_filtered = condition is not None
        self.num_rows = self.native.num_rows
        for warning in self.native.warnings:
            warn(warning, UserWarning)

    @property
    def is_stream(self) -> bool:
        return self._reader is not None

    def reraising_interrupts(self) -> AbstractContextManager[None]:
        return self._reader.reraising_interrupts() if self._reader else nullcontext()

    def release(self) -> None:
        """Drop the snapshot of a frame, once no batch is left to read."""
        self._snapshot = None
