"""Running a function on the GPUs of a Spark cluster. Each executor needs this package."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from . import Device, Table, list_devices, set_default_device, upload
from ._arguments import require
from ._errors import DeviceUnavailableError, InputError, WrongTypeError
from ._spark_resources import Resources
from ._spark_schema import ResultSchema

__all__ = ["map_in_arrow"]

# Spark takes no batch of over 2 GiB, and can start sooner on a small one.
RETURNED_BATCH_BYTES = 32 << 20
# Decoding a dictionary can make a batch far larger, so its rows are limited too.
RETURNED_BATCH_ROWS = 1 << 15


def map_in_arrow(
    frame: Any,
    function: Callable[[Table], Table],
    schema: Any,
    *,
    batch_bytes: int = 256 << 20,
    selector: str | None = None,
    device_budget: int | None = None,
    host_budget: int | None = None,
) -> Any:
    """Run `frame.mapInArrow` with the rows on a GPU. It starts no job.

    Each Python worker opens one `Device`, which is its default device. The budgets are divided
    evenly among the tasks that can run at once.

    Args:
        frame: A PySpark DataFrame.
        function: It maps a `Table` of some rows of one partition to a `Table` of any length. It
            must compute on the GPU `table.device.info.ordinal`.
        schema: The result's schema, as a DDL string or a `StructType`. Columns and fields are
            matched to it by name, and converted on the host where no value changes. Any other
            difference fails the task with a `pinframe.Error` that names the column.
        batch_bytes: Spark's small batches are merged up to this size, and at most a quarter of a
            task's budgets.
        selector: As for `Device`, such as `"host"`. By default the GPU that Spark assigned to the
            task, and without one the first GPU.
        device_budget: The budget for all tasks on one GPU. By default its memory.
        host_budget: The budget for all tasks of one executor. By default half of the memory that
            the executor has beside its JVM's heap.
    """
    if batch_bytes < 1:
        raise InputError("batch_bytes must be at least 1")
    setting = frame.sparkSession.conf.get
    # The frame's own session parses and checks the schema here, also through Spark Connect.
    struct = frame.mapInArrow(lambda batches: batches, schema).schema
    job = _Job(
        function,
        ResultSchema.of(struct, setting),
        batch_bytes,
        selector,
        device_budget,
        host_budget,
        Resources.of(setting),
    )
    return frame.mapInArrow(job.run, schema)


def _selector_of(address: str) -> str:
    """Translate Spark's address of a GPU to CUDA's ordinal, which counts only visible GPUs."""
    visible = [it.strip() for it in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if it]
    if address in visible:
        return f"cuda:{visible.index(address)}"
    if not address.isdecimal() or (visible and all(it.isdecimal() for it in visible)):
        raise DeviceUnavailableError(
            f"Spark assigned the GPU {address!r}, which CUDA_VISIBLE_DEVICES does not list"
        )
    return f"cuda:{address}"


def _gpu_memory(selector: str) -> int:
    sizes = {info.selector: info.total_memory for info in list_devices()}
    if selector not in sizes:
        raise DeviceUnavailableError(f"this worker has no {selector}; it sees {len(sizes)} GPUs")
    return sizes[selector]


@functools.lru_cache(maxsize=1)
def _worker_device(selector: str, device_budget: int, host_budget: int, threads: int) -> Device:
    return Device(
        selector,
        device_budget=device_budget,
        host_budget=host_budget,
        pinned_budget=host_budget * 2 // 3,
        threads=threads,
    )


@dataclass(frozen=True)
class _Job:
    function: Callable[[Table], Table]
    schema: ResultSchema
    batch_bytes: int
    selector: str | None
    device_budget: int | None
    host_budget: int | None
    resources: Resources

    def run(self, batches: Iterable[Any]) -> Iterator[Any]:
        task = require("pyspark").TaskContext.get()
        assigned = task.resources().get("gpu")
        selector = self.selector or (_selector_of(assigned.addresses[0]) if assigned else "cuda:0")
        device_budget, host_budget = self._budgets(task, selector)
        device = _worker_device(selector, device_budget, host_budget, task.cpus())
        set_default_device(device)

        limit = min(self.batch_bytes, device_budget // 4, host_budget // 4)
        for group in _grouped(batches, limit):
            result = self._apply(group, device)
            group.clear()
            yield from map(self.schema.conform, _downloaded(result, host_budget // 4))
            del result

    def _budgets(self, task: Any, selector: str) -> tuple[int, int]:
        """Return this task's budgets on the device and on the host."""
        # `cpus` rounds a fraction up. Only a Spark that allows fractions has `cpuAmount`.
        share = self.resources.share(
            task.cpuAmount() if hasattr(task, "cpuAmount") else task.cpus()
        )
        # The rest is for Python, Spark's batches, the function's libraries and the JVM's buffers.
        host = self.host_budget // share.executor_tasks if self.host_budget else share.memory // 2
        if selector == "host" and not self.device_budget:
            return share.memory // 4, host
        return (self.device_budget or _gpu_memory(selector)) // share.gpu_tasks, host

    def _apply(self, group: list[Any], device: Device) -> Table:
        result = self.function(upload(require("pyarrow").Table.from_batches(group), device=device))
        if not isinstance(result, Table):
            raise WrongTypeError(f"the function must return a pinframe.Table, not {type(result)}")
        return result


def _downloaded(table: Table, limit: int) -> Iterator[Any]:
    """Yield a table's rows as batches for Spark, with about `limit` bytes in each download."""
    size = max(table.nbytes, 1)
    step = max(limit * table.num_rows // size, 1)
    rows = max(min(RETURNED_BATCH_BYTES * table.num_rows // size, RETURNED_BATCH_ROWS), 1)
    for start in range(0, table.num_rows, step):
        yield from table[start : start + step].to_arrow().to_batches(max_chunksize=rows)


def _grouped(batches: Iterable[Any], limit: int) -> Iterator[list[Any]]:
    group: list[Any] = []
    size = 0
    for batch in batches:
        if group and size + batch.nbytes > limit:
            yield group
            group, size = [], 0
        group.append(batch)
        size += batch.nbytes
    if group:
        yield group
