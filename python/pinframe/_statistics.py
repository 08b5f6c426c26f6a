"""What `Device.statistics` gives. Sizes are bytes."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MemoryUsage:
    """One kind of memory. Only pinframe makes one, and it may gain fields."""

    used: int
    """Held by columns, results and transfers."""
    cached: int
    """Free, and kept for the next call."""
    peak: int
    budget: int


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """One direction of the link, since opening. Only pinframe makes one, and it may gain fields."""

    transfers: int
    small_transfers: int
    """Those that ran on their caller's thread."""
    direct_bytes: int
    """Copied straight from or into pinned memory."""
    staged_bytes: int
    """Copied through the staging ring."""
    packed_bytes: int
    """The columns' bytes that were packed in transit."""
    wire_bytes: int
    """What crossed the link."""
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
    """What the driver has left for every library and process, or 0 if it cannot be asked."""
    pin_fallbacks: int
    """How often ordinary memory stood in for pinned memory."""
    waiting_for_memory: int
    is_healthy: bool
