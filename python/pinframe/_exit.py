"""Telling pinframe's threads when the interpreter goes down."""

import atexit

from . import _native
from ._batches import close_readers


class _Exit:
    """`atexit` drops its handlers once all have run, so that the others can still use pinframe."""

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
