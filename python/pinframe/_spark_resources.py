"""What one Spark task may use of the machine that it runs on."""

from __future__ import annotations

import contextlib
import math
import os
import re
import resource
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

from . import _native
from ._errors import InputError

CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Share:
    executor_tasks: int
    """The most tasks that run at once on the task's executor."""
    gpu_tasks: int
    """The most tasks that run at once on its GPU."""
    memory: int
    """The bytes of the host that its Python worker may use."""


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Spark's settings, which only the driver sees. Sizes are in bytes, for one executor."""

    manager: Literal["local", "standalone", "yarn", "k8s"]
    machine_cores: int | None
    executor_cores: int | None
    application_cores: int | None
    executor_gpus: float
    task_gpus: float
    jvm_memory: int
    overhead_memory: int
    python_memory: int

    @classmethod
    def of(cls, setting: Callable[[str, str | None], str | None]) -> Resources:
        def get(name: str, default: str = "0") -> str:
            return (setting(f"spark.{name}", None) or default).strip()

        manager: Literal["local", "standalone", "yarn", "k8s"] = "standalone"
        master, cores, machine_cores = get("master"), int(get("executor.cores")), None
        if local := re.fullmatch(r"local(?:\[(\d+|\*)(?: *, *\d+)?\])?", master):
            manager, cores = "local", 0 if local[1] == "*" else int(local[1] or 1)
        elif cluster := re.fullmatch(r"local-cluster\[ *(\d+) *, *(\d+) *,.*", master):
            cores, machine_cores = cores or int(cluster[2]), int(cluster[1]) * int(cluster[2])
        elif master.startswith(("yarn", "k8s")):
            manager, cores = "yarn" if master.startswith("yarn") else "k8s", cores or 1

        # In local mode the tasks run in the driver's JVM.
        heap = _size(get("driver.memory" if manager == "local" else "executor.memory", "1g"))
        has_off_heap = get("memory.offHeap.enabled").lower() == "true"
        overhead = _size(get("executor.memoryOverhead")) or max(
            int(heap * float(get("executor.memoryOverheadFactor", "0.1"))),
            _size(get("executor.minMemoryOverhead", "384m")),
        )
        return cls(
            manager=manager,
            machine_cores=machine_cores,
            executor_cores=cores or None,
            application_cores=int(get("cores.max")) or None,
            executor_gpus=float(get("executor.resource.gpu.amount")),
            task_gpus=float(get("task.resource.gpu.amount")),
            jvm_memory=heap + (_size(get("memory.offHeap.size"), "b") if has_off_heap else 0),
            overhead_memory=overhead,
            python_memory=_size(get("executor.pyspark.memory")),
        )

    def share(self, task_cores: Decimal | int) -> Share:
        """Return the share of a task with these cores. Call it on the task's own machine."""
        tasks = max(int((self.executor_cores or self._machine_cores()) // task_cores), 1)
        executors = self._executors()
        gpu_tasks = tasks * executors
        if self.task_gpus:
            per_gpu = max(math.floor(1 / self.task_gpus), 1)
            slots = max(int(self.executor_gpus * per_gpu // math.ceil(self.task_gpus)), 1)
            tasks, gpu_tasks = min(tasks, slots), min(tasks, per_gpu)

        memory = self._memory_beside_jvm(executors) // tasks
        # PySpark enforces `spark.executor.pyspark.memory` through this limit on each worker.
        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space != resource.RLIM_INFINITY:
            memory = min(memory, address_space)
        return Share(tasks, gpu_tasks, memory)

    def _machine_cores(self) -> int:
        offered = os.environ.get("SPARK_WORKER_CORES") if self.manager == "standalone" else None
        return self.machine_cores or int(offered or _available_cores())

    def _executors(self) -> int:
        """Count the executors on this machine. A standalone worker starts as many as fit."""
        if self.manager != "standalone" or not self.executor_cores:
            return 1
        cores = self._machine_cores()
        by_cores = min(cores, self.application_cores or cores) // self.executor_cores
        return max(min(by_cores, _native.memory_limit() // self.jvm_memory), 1)

    def _memory_beside_jvm(self, executors: int) -> int:
        limit = _native.memory_limit() // executors
        if self.manager == "yarn":
            # YARN kills a container that outgrows its request, often with no cgroup to show it.
            return min(self.overhead_memory + self.python_memory, limit)
        # A heap may be set to all of the memory. Spark still counts on its overhead being free.
        return min(max(limit - self.jvm_memory, self.overhead_memory), limit)


def _size(text: str, default_unit: str = "m") -> int:
    """Return the bytes of a size as Spark writes it, such as `512m` or `2GB`."""
    size = re.fullmatch(r"(\d+)(?:(b)|([kmgtp])i?b?)?", text.lower())
    if not size:
        raise InputError(f"Spark's settings give a memory size of {text!r}, which is not a size")
    return int(size[1]) << 10 * "bkmgtp".index(size[2] or size[3] or default_unit)


def _available_cores() -> int:
    """Count cores as a JVM does: those that it may run on, up to its container's quota."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # Each version of cgroups has its own files. No quota is written as "max" or -1.
        with contextlib.suppress(OSError):
            quota, period = " ".join((CGROUP / name).read_text() for name in files).split()
            if quota.isdecimal():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
