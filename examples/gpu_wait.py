"""Measures how long a training loop's GPU waits for data."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class WaitMeter:
    """Times epochs and their steps. All of an epoch that lies outside its steps is waiting.

    On a GPU the marks are CUDA events, so they lie on the GPU's own timeline, and a step never
    waits for them. Elsewhere they are readings of the wall clock.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._marks: list[torch.cuda.Event | float] = []
        # The steps, the seconds within them and all seconds, of each epoch.
        self._epochs: list[tuple[int, float, float]] = []

    @contextmanager
    def epoch(self) -> Iterator[None]:
        """Enclose the whole loop, so that the wait for its first batch counts. Its end blocks."""
        self._marks = [self._now()]
        yield
        end = self._now()
        if self._is_gpu:
            torch.cuda.synchronize()
        start, *steps = self._marks
        busy = sum(map(self._seconds, steps[::2], steps[1::2]))
        self._epochs.append((len(steps) // 2, busy, self._seconds(start, end)))

    @contextmanager
    def step(self) -> Iterator[None]:
        """Enclose the model's work, once the batch has been fetched and imported."""
        self._marks.append(self._now())
        yield
        self._marks.append(self._now())

    def last_epoch(self) -> str:
        return self._describe(self._epochs[-1:])

    def all_epochs(self) -> str:
        return self._describe(self._epochs)

    def _describe(self, epochs: list[tuple[int, float, float]]) -> str:
        if not any(steps for steps, _, _ in epochs):
            return "no steps"
        steps, busy, seconds = map(sum, zip(*epochs, strict=True))
        return (
            f"{steps} steps of {1000 * busy / steps:.2f} ms, "
            f"and the {'GPU' if self._is_gpu else 'CPU'} waited for data "
            f"{1 - busy / seconds:.1%} of {seconds:.2f} s"
        )

    def _now(self) -> "torch.cuda.Event | float":
        if not self._is_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @staticmethod
    def _seconds(start: "torch.cuda.Event | float", end: "torch.cuda.Event | float") -> float:
        return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1000)
