"""A load in batches, which can be read once."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import _native
from ._columnar import refuse_keywords
from ._dataset import Dataset
from ._errors import InputError
from ._pandas import LabelledTable
from ._progress import Reporter
from ._table import Table

_ALREADY_READ = "the batches were read already, and can be read only once; call load_batches again"

# The batches that come from a reader, and not from files.
_OPEN_READERS: weakref.WeakSet[Batches] = weakref.WeakSet()


def close_readers() -> None:
    """Close all readers. A scan that still runs at exit, as in pyarrow, can crash the process."""
    for batches in list(_OPEN_READERS):
        batches.close()


class Batches:
    """An iterator of tables, from `load_batches`. Each step blocks until its table is ready.

    It is read once. A new pass after its end raises `InputError`, and so do a second reader of its
    Arrow stream and any step after an error.
    """

    __slots__ = (
        "__weakref__",
        "_consumer",
        "_dataset",
        "_error_message",
        "_handle",
        "_has_ended",
        "_is_reading",
        "_lock",
        "_reporter",
        "_rows_read",
    )
    _handle: _native.Stream
    _dataset: Dataset
    _reporter: Reporter | None
    _lock: threading.RLock
    _is_reading: bool
    _rows_read: int
    _has_ended: bool
    # Once this is set, every further step raises an `InputError` with it.
    _error_message: str | None
    # The token of the one Arrow stream that has asked for a batch.
    _consumer: object

    def __init__(self) -> None:
        raise TypeError("Batches come from load_batches")

    @classmethod
    def _wrap(cls, native: _native.Stream, dataset: Dataset, reporter: Reporter | None) -> Batches:
        batches = cls.__new__(cls)
        batches._handle = native
        batches._dataset = dataset
        batches._reporter = reporter
        batches._lock = threading.RLock()
        batches._is_reading = batches._has_ended = False
        batches._rows_read = 0
        batches._error_message = batches._consumer = None
        if dataset.is_stream:
            _OPEN_READERS.add(batches)
        return batches

    @property
    def num_rows(self) -> int | None:
        """The number of rows in all batches, or None if the source does not tell it in advance."""
        return self._dataset.num_rows

    def __iter__(self) -> Batches:
        if self._error_message or self._has_ended:
            raise InputError(self._error_message or _ALREADY_READ)
        return self

    def __next__(self) -> Table:
        table = self._step(self._dataset.labels.label)
        if table is None:
            raise StopIteration
        return Table._wrap(table)

    def _step(self, finish: Callable[[_native.Resident, int], Any]) -> Any:
        """Return `finish` of the next batch and the number of its first row, or None at the end."""
        with self._lock:
            if self._is_reading:
                raise InputError("the batches' own reader cannot ask them for a batch")
            self._is_reading = True
            try:
                result = None if self._error_message else self._read(finish)
            except BaseException as error:
                if not self._error_message:
                    self._error_message = f"the batches have ended with {error!r}"
                raise
            finally:
                # In this order, either this thread or one in `close` releases the stream.
                self._is_reading = False
                if message := self._error_message:
                    self._release()
            if message:
                raise InputError(message)
            return result

    def _read(self, finish: Callable[[_native.Resident, int], Any]) -> Any:
        with self._dataset.reraising_interrupts():
            native = self._handle.next(self._reporter)
        if native is None:
            self._has_ended = True
            self._dataset.labels.note_end(self._handle.rows_read())
            self._release()
            return None
        first_row = self._rows_read
        self._rows_read += native.num_rows()
        return finish(native, first_row)

    def _collect(self, importer: _native.Importer) -> LabelledTable:
        """Read all remaining batches into one table."""
        with self._lock:
            iter(self)
            first_row = self._rows_read
            batches = list(iter(lambda: self._step(lambda native, _: native), None))
        first, *rest = batches or [self._handle.empty()]
        return self._dataset.labels.label(importer.stacked(first, rest), first_row)

    def close(self) -> None:
        """Stop reading, and release the batches that were not handed out. It blocks.

        A step that is under way on another thread releases them instead, and raises `InputError`.
        """
        self._error_message = self._error_message or "the batches are closed"
        if not self._is_reading:
            self._release()

    def _release(self) -> None:
        self._handle.close()
        self._dataset.release()
        if self._reporter:
            self._reporter.close()

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _export_loses_labels(self) -> bool:
        return self._dataset.labels.label(self._handle.empty(), self._rows_read).export_loses_labels

    def _empty_table(self, requested_schema: object = None) -> _native.Resident:
        """Return a table without rows, whose schema is that of the remaining batches."""
        labels = self._dataset.labels
        empty = labels.stream_schema(self._handle.empty(), self._rows_read, self.num_rows)
        empty.check_request(requested_schema, False)
        return empty

    def _new_consumer(self) -> Callable[[], _native.Resident | None]:
        """Return the function from which a new Arrow stream gets its batches.

        A library may open a stream only for its schema, so the first that asks for rows gets them.
        """
        iter(self)
        if self._consumer is not None:
            raise InputError(_ALREADY_READ)
        consumer = object()

        def next_table() -> _native.Resident | None:
            with self._lock:
                if self._consumer is None:
                    iter(self)
                    self._consumer = consumer
                if self._consumer is not consumer:
                    raise InputError(_ALREADY_READ)
                table: LabelledTable | None = self._step(self._dataset.labels.label)
            return table.handle if table else None

        return next_table

    def __arrow_c_schema__(self) -> object:
        return self._empty_table().schema(False)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Export the remaining batches, each downloaded as it is asked for."""
        return self._empty_table(requested_schema).host_stream(False, self._new_consumer())

    def __arrow_c_device_stream__(
        self, requested_schema: object = None, **keywords: object
    ) -> object:
        """Export the remaining batches in the device's own memory."""
        refuse_keywords(keywords)
        return self._empty_table(requested_schema).device_stream(self._new_consumer())

    def __repr__(self) -> str:
        rows = "an unknown number of" if self.num_rows is None else f"{self.num_rows:,}"
        return f"<pinframe.Batches of {rows} rows>"
