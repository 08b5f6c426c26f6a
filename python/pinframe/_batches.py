"""A load in batches, which can be read once."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import _native
from ._dataset import Dataset
from ._errors import InputError
from ._labelled import Labelled
from ._resident import refuse_keywords
from ._table import Table

SPENT = "the batches were read already, and can be read only once; call load_batches again"

_PULLING: weakref.WeakSet[Batches] = weakref.WeakSet()


def close_readers() -> None:
    """A producer whose scan still runs can crash the process as that ends, as pyarrow's does."""
    for batches in list(_PULLING):
        batches.close()


class Batches:
    """An iterator of tables, from `load_batches`. Each step blocks until its table has landed.

    It is read once. A new pass after its end raises `InputError`, and so do a second reader of its
    Arrow stream and any step after an error.
    """

    __slots__ = (
        "__weakref__",
        "_consumer",
        "_dataset",
        "_handle",
        "_has_ended",
        "_is_reading",
        "_refusal",
        "_taken_rows",
        "_turn",
    )
    _handle: _native.Stream
    _dataset: Dataset
    _turn: threading.RLock
    _is_reading: bool
    _taken_rows: int
    _has_ended: bool
    # Why each further step fails.
    _refusal: str | None
    # The one Arrow stream that has asked for a batch.
    _consumer: object

    def __init__(self) -> None:
        raise TypeError("Batches come from load_batches")

    @classmethod
    def _of(cls, native: _native.Stream, dataset: Dataset) -> Batches:
        batches = cls.__new__(cls)
        batches._handle, batches._dataset, batches._turn = native, dataset, threading.RLock()
        batches._is_reading, batches._taken_rows, batches._has_ended = False, 0, False
        batches._refusal, batches._consumer = None, None
        if dataset.is_stream:
            _PULLING.add(batches)
        return batches

    @property
    def num_rows(self) -> int | None:
        """Those of all batches, where the headers tell."""
        return self._dataset.num_rows

    def __iter__(self) -> Batches:
        if self._refusal or self._has_ended:
            raise InputError(self._refusal or SPENT)
        return self

    def __next__(self) -> Table:
        table = self._step(self._dataset.batch)
        if table is None:
            raise StopIteration
        return Table._of(table)

    def _step(self, finish: Callable[[_native.Resident, int], Any]) -> Any:
        """What `finish` makes of the next batch and the number of its first row, or None."""
        with self._turn:
            if self._is_reading:
                raise InputError("the batches' own reader cannot ask them for a batch")
            self._is_reading = True
            try:
                result = None if self._refusal else self._read(finish)
            except BaseException as error:
                self._refusal = self._refusal or f"the batches have ended with {error!r}"
                raise
            finally:
                # In this order, either this thread or one in `close` releases the stream.
                self._is_reading = False
                if refusal := self._refusal:
                    self._release()
            if refusal:
                raise InputError(refusal)
            return result

    def _read(self, finish: Callable[[_native.Resident, int], Any]) -> Any:
        with self._dataset.reading():
            native = self._handle.next()
        if native is None:
            self._has_ended = True
            self._release()
            return None
        first_row = self._taken_rows
        self._taken_rows += native.num_rows()
        return finish(native, first_row)

    def _collect(self, importer: _native.Importer) -> Labelled:
        with self._turn:
            iter(self)
            first_row = self._taken_rows
            batches = list(iter(lambda: self._step(lambda native, _: native), None))
        first, *rest = batches or [self._handle.empty()]
        return self._dataset.rest(importer.stacked(first, rest), first_row)

    def close(self) -> None:
        """Stop reading, and release the batches that were not handed out. It blocks.

        A step that is under way on another thread releases them instead, and raises `InputError`.
        """
        self._refusal = self._refusal or "the batches are closed"
        if not self._is_reading:
            self._release()

    def _release(self) -> None:
        self._handle.close()
        self._dataset.release()

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _hides_labels(self) -> bool:
        return self._dataset.batch(self._handle.empty(), self._taken_rows).hides_labels

    def _template(self, requested_schema: object = None) -> _native.Resident:
        """A table without rows, whose schema is that of the remaining batches."""
        template = self._dataset.template(self._handle.empty(), self._taken_rows).described()
        template.check_request(requested_schema, False)
        return template

    def _new_consumer(self) -> Callable[[], _native.Resident | None]:
        """A stream may be opened only for its schema, so the first to ask for rows has them."""
        iter(self)
        if self._consumer is not None:
            raise InputError(SPENT)
        consumer = object()

        def next_table() -> _native.Resident | None:
            with self._turn:
                if self._consumer is None:
                    iter(self)
                    self._consumer = consumer
                if self._consumer is not consumer:
                    raise InputError(SPENT)
                table: Labelled | None = self._step(self._dataset.batch)
            return table.handle if table else None

        return next_table

    def __arrow_c_schema__(self) -> object:
        return self._template().schema(False)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """The remaining batches, each downloaded as it is asked for."""
        return self._template(requested_schema).host_stream(False, self._new_consumer())

    def __arrow_c_device_stream__(
        self, requested_schema: object = None, **keywords: object
    ) -> object:
        """The remaining batches, in the device's own memory."""
        refuse_keywords(keywords)
        return self._template(requested_schema).device_stream(self._new_consumer())

    def __repr__(self) -> str:
        rows = "an unknown number of" if self.num_rows is None else f"{self.num_rows:,}"
        return f"<pinframe.Batches of {rows} rows>"
