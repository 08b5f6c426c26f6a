"""The results of `Device.statistics`. Sizes are in bytes."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MemoryUsage:
    """One kind of memory. Only pinframe makes one, and it may gain fields."""

    used: int
    """The bytes that columns, results and transfers hold."""
    cached: int
    """The free bytes that are kept for the next call."""
    peak: int
    budget: int


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """One direction of the link, since opening. Only pinframe makes one, and it may gain fields."""

    transfers: int
    small_transfers: int
    """The number of transfers that ran on their caller's thread."""
    direct_bytes: int
    """The bytes that were copied straight from or into pinned memory."""
    staged_bytes: int
    """The bytes that were copied through the staging ring."""
    packed_bytes: int
    """The columns' bytes that were packed in transit."""
    wire_bytes: int
    """The bytes that crossed the link."""
    failures: int
    cancellations: int
    in_flight: int
    queued_bytes: int


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A device at one moment. Only pinframe makes one, and it may gain fields."""

    device: MemoryUsage
    pinned: MemoryUsage
    host: MemoryUsage
    """All of the pools' host memory, pinned included."""
    uploads: Traffic
    downloads: Traffic
    free_device_memory: int
    """The bytes that the driver has left for all processes, or 0 if it cannot be asked."""
    pin_fallbacks: int
    """The number of times that ordinary memory was used in place of pinned memory."""
    bytes_decoded_on_device: int
    """The bytes of loaded columns that the device has decoded from Parquet's pages."""
    bytes_decoded_on_host: int
    """The bytes of all other loaded columns, which crossed the link as columns."""
    waiting_for_memory: int
    is_healthy: bool
