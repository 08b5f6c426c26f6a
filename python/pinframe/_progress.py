"""Showing how far a load has come."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from ._errors import WrongTypeError

Progress: TypeAlias = "bool | Callable[[int, int | None], object] | None"

BAR_WIDTH = 30
REDRAW_SECONDS = 0.1


def wants_progress(progress: Progress) -> bool:
    if not (isinstance(progress, bool | None) or callable(progress)):
        raise WrongTypeError(f"progress is True, False or a callable, and not {progress!r}")
    return progress is not None and progress is not False


class Reporter:
    """The callable that the native module reports to. A bar appears with the first report."""

    def __init__(self, progress: Progress, known_total: int | None) -> None:
        self._callable = progress if callable(progress) else None
        self._known_total = known_total
        self._bar: Any = None

    def __call__(self, rows: int, total: int | None) -> None:
        total = self._known_total if total is None else total
        if self._callable is None:
            if self._bar is None:
                self._bar = _new_bar(total)
            self._bar.update(rows - self._bar.n)
            return
        try:
            self._callable(rows, total)
        except StopIteration as error:
            # A loop over batches would take it for their end.
            raise RuntimeError("the progress callable raised StopIteration") from error

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()


def _new_bar(total: int | None) -> Any:
    try:
        tqdm = importlib.import_module("tqdm.auto").tqdm
    except ImportError:
        return _PlainBar(total)
    return tqdm(total=total, desc="Loading", unit=" rows", unit_scale=True)


class _PlainBar:
    """One line on standard error, with the part of tqdm's interface that `Reporter` uses."""

    def __init__(self, total: int | None) -> None:
        self.n, self._total = 0, total
        self._draw()

    def update(self, rows: int) -> None:
        self.n += rows
        if time.monotonic() - self._drawn_at >= REDRAW_SECONDS:
            self._draw()

    def close(self) -> None:
        self._draw(end="\n")

    def _draw(self, end: str = "") -> None:
        line = f"{self.n:,}"
        if self._total:
            filled = "#" * (BAR_WIDTH * self.n // self._total)
            line = f"[{filled:{BAR_WIDTH}}] {line} of {self._total:,}"
        print(f"\rLoading {line} rows", end=end, file=sys.stderr, flush=True)
        self._drawn_at = time.monotonic()
