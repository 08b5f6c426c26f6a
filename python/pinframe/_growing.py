"""A table that gains rows at its end and loses them at its start."""

from __future__ import annotations

import operator
import sys
import threading
from typing import Any

from . import _native
from ._device import Device
from ._errors import InputError, WrongTypeError
from ._pandas import LabelledTable
from ._table import Table
from ._upload import upload


class GrowingTable:
    """A table on a device that any threads can append to, trim and read at the same time.

    Readers take a `snapshot`, which later changes never touch, so nobody waits for anybody's work.
    Its columns are those of the first rows that it gets. It keeps no labels or dtypes of pandas,
    but an index that arrives as a column stays one.

    Args:
        data: The first rows, as for `append`.
        device: By default that of the first rows, if they are a `Table`, else `default_device()`.
    """

    def __init__(self, data: Any = None, *, device: Device | None = None) -> None:
        self._device = device
        self._native: _native.Growing | None = None
        self._starting = threading.Lock()
        if data is not None:
            self.append(data)

    def append(self, data: Any) -> None:
        """Add a `Table`, or anything that `upload` makes one of, at the end. It blocks.

        A `Table` is shared. Small appends are joined as they gather, so each row is copied few
        times. After an error, the table has the rows that it had.
        """
        rows = upload(data, device=self._device)
        if not isinstance(rows, Table):
            raise WrongTypeError(f"a table is appended, and not a {type(rows).__name__}")
        handle = rows._labelled.handle_without_periods()
        with self._starting:
            if self._native is None:
                first = _native.Growing(handle)
                first.append(handle)
                self._native, self._device = first, rows.device
                return
        self._native.append(handle)

    def drop_oldest(self, rows: int) -> None:
        """Drop that many rows from the start, or all if there are fewer. It copies nothing.

        A chunk's memory is freed once its last row is gone from here and from every snapshot.
        """
        count = _row_count(rows)
        if self._native:
            self._native.drop_oldest(count)

    def keep_newest(self, rows: int) -> None:
        """Drop all but that many rows from the start, as `drop_oldest` does."""
        count = _row_count(rows)
        if self._native:
            self._native.keep_newest(count)

    def snapshot(self) -> Table:
        """Return the rows that it has now. It copies nothing."""
        if self._native is None:
            raise InputError("it has no columns before its first append")
        return Table._wrap(LabelledTable.plain(self._native.snapshot()))

    def __len__(self) -> int:
        return self._native.num_rows() if self._native else 0

    def __repr__(self) -> str:
        return f"<pinframe.GrowingTable of {len(self):,} rows>"


def _row_count(rows: int) -> int:
    if operator.index(rows) < 0:
        raise InputError(f"expected a number of rows, and not {rows}")
    return min(rows, sys.maxsize)
