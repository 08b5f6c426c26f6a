"""Telling pinframe's threads that the interpreter exits."""

import atexit

from . import _native
from ._batches import close_readers


class _Exit:
    """Shuts pinframe down when it is dropped.

    `atexit` drops its handlers once all have run, so every other handler can still use pinframe.
    """

    is_under_way = False

    def begin(self) -> None:
        self.is_under_way = True

    def __del__(self) -> None:
        # multiprocessing drops the handlers of a forked child without running them.
        if self.is_under_way:
            close_readers()
            _native.shut_down()


def register() -> None:
    atexit.register(_Exit().begin)
