"""Devices, and the default one."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from . import _native
from ._arguments import check_count, warn
from ._errors import WrongTypeError
from ._statistics import MemoryUsage, Statistics, Traffic


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """A description of a device. Only pinframe makes one, and it may gain fields."""

    selector: str
    """`"cuda:N"` or `"host"`, as `Device` takes it. PyTorch names a GPU in the same way."""
    ordinal: int | None
    """CUDA's number for a GPU."""
    name: str
    total_memory: int
    fallback_reason: str | None
    """Why `"auto"` took the host device, if no GPU could be used."""


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    """What a `Device` runs with, which explains each field. It may gain fields."""

    device_budget: int
    host_budget: int
    pinned_budget: int
    device_cache: int
    threads: int
    streams: int
    staging_bytes: int
    packing: bool
    """It is false on the host device, which has no link to save."""
    unified: bool
    idle_time: float
    memory_timeout: float
    memory_limit: int
    """The bytes that this process may use, from which the default host budgets follow."""


class Device:
    """A GPU or the host device, with its pools and budgets. Open one, and share it among threads.

    Opening blocks for up to seconds, and starts threads. It closes with its last column.

    Args:
        selector: `"cuda:N"`, `"host"` or `"auto"`. The last is what `PINFRAME_DEVICE` names, else
            the first GPU, else the host device.
        device_budget: The most bytes on the device. By default all of its memory.
        host_budget: The most bytes in the host's pools, pinned included. By default three
            quarters of the machine's or the container's memory, for all devices together.
        pinned_budget: The most bytes of pinned memory, beyond which transfers use ordinary memory.
            By default half of the machine's or the container's memory.
        device_cache: The unused bytes that are kept on the device. By default 64 MiB.
        threads: The number of threads that stage and pack data. As many again decode files, for
            all loads together. By default the CPU quota less an eighth, and at most 14.
        streams: The number of streams in each direction, from 1 to 64. By default 2, of which one
            fills the link, and the other lets further transfers in between.
        staging_bytes: The most bytes for the ring that stages transfers, at least 64 KiB. By
            default 6 MiB a thread and 48 MiB more, up to 198 MiB or half the pinned budget.
        packing: Whether narrow values may be packed in transit.
        unified: Whether columns lie in CUDA's unified memory. The default budget is then what the
            GPU has free. A higher one evicts pages, which is slow and has been seen to hang GPUs.
        idle_time: The seconds without work after which all cached memory is given back, except
            what `reserve` asked for. By default 60.
        memory_timeout: The seconds for which a call waits for memory when a budget is short.

    Rust's `accountant` has no counterpart. It must not wait for a lock that any thread holds while
    it drops a column, and a Python callback would wait for just such a lock, the GIL.
    """

    __slots__ = ("_handle",)

    def __init__(
        self,
        selector: str = "auto",
        *,
        device_budget: int | None = None,
        host_budget: int | None = None,
        pinned_budget: int | None = None,
        device_cache: int | None = None,
        threads: int | None = None,
        streams: int | None = None,
        staging_bytes: int | None = None,
        packing: bool = True,
        unified: bool = False,
        idle_time: float | None = None,
        memory_timeout: float = 0,
    ) -> None:
        choices = {
            "device_budget": check_count("device_budget", device_budget),
            "host_budget": check_count("host_budget", host_budget),
            "pinned_budget": check_count("pinned_budget", pinned_budget),
            "device_cache": check_count("device_cache", device_cache),
            "threads": check_count("threads", threads),
            "streams": check_count("streams", streams),
            "staging_bytes": check_count("staging_bytes", staging_bytes),
            "packing": bool(packing),
            "unified": bool(unified),
            "idle_time": None if idle_time is None else float(idle_time),
            "memory_timeout": float(memory_timeout),
        }
        self._handle = _native.Device(selector, choices)

    @classmethod
    def _wrap(cls, native: _native.Device) -> Device:
        device = cls.__new__(cls)
        device._handle = native
        return device

    @property
    def info(self) -> DeviceInfo:
        """Its selector, name and size."""
        return DeviceInfo(**self._handle.describe())

    @property
    def settings(self) -> DeviceSettings:
        """The settings that it runs with, with the defaults filled in."""
        return DeviceSettings(**self._handle.settings())

    @property
    def is_gpu(self) -> bool:
        """Whether it is a GPU, and not the host device."""
        return self.info.ordinal is not None

    def statistics(self) -> Statistics:
        """Report its memory and traffic. It asks the driver for free memory, which may block."""
        figures = self._handle.statistics()
        for memory in ("device", "pinned", "host"):
            figures[memory] = MemoryUsage(**figures[memory])
        for direction in ("uploads", "downloads"):
            figures[direction] = Traffic(**figures[direction])
        return Statistics(**figures)

    def reserve(self, *, device_bytes: int = 0, pinned_bytes: int = 0) -> None:
        """Warm the pools with memory that they keep until `trim`.

        It blocks, and pinning stalls every CUDA call in the process, so do it at start-up.
        """
        self._handle.reserve(
            check_count("device_bytes", device_bytes), check_count("pinned_bytes", pinned_bytes)
        )

    def trim(self) -> None:
        """Give cached and reserved memory back, for other libraries. It blocks."""
        self._handle.trim()

    def __eq__(self, other: object) -> bool:
        return self._handle == other._handle if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._handle)

    def __repr__(self) -> str:
        return f"<pinframe.Device {self.info.selector} ({self.info.name})>"


def list_devices() -> list[DeviceInfo]:
    """List the GPUs without opening any. It blocks while the driver starts."""
    return [DeviceInfo(**info) for info in _native.list_devices()]


_default: Device | None = None
_default_lock = threading.RLock()


def default_device() -> Device:
    """Return the device of calls that name none. Unless one is set, this first opens `Device()`.

    It warns if that falls back to the host device.
    """
    global _default
    with _default_lock:
        if _default is None:
            device = Device()
            if reason := device.info.fallback_reason:
                warn(f"pinframe runs on the host device, since {reason}", RuntimeWarning)
            _default = device
        return _default


def set_default_device(device: Device | None) -> None:
    """Choose the device of calls that name none. After `None`, the next of them opens one."""
    global _default
    if device is not None and not isinstance(device, Device):
        raise WrongTypeError(f"expected a pinframe.Device, not {device!r}")
    with _default_lock:
        _default = device


def native_device(device: Device | None) -> _native.Device:
    if device is not None and not isinstance(device, Device):
        raise WrongTypeError(f"device must be a pinframe.Device, such as Device({device!r})")
    return (device or default_device())._handle
