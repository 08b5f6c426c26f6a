"""Time PyTorch, CuPy and pinframe's package moving the workload `tall` to and from pyarrow.

The method is that of `pinframe bench`: whole calls with their allocation, results checked and
dropped outside the timing, and a pinned ceiling timed between the runs. A case's first call finds
the libraries loaded and their memory caches empty. Prints one JSON object a case.

Needs torch, cupy, pandas, pyarrow and pinframe and, at full scale, 25 GB on the GPU and 30 GB on
the host.
"""

import argparse
import json
import os
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

# NumPy and pinframe ask for huge pages by themselves. PyTorch does only if told before it loads.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

try:
    import cupy
    import cupyx
    import pyarrow as pa
    import torch

    import pinframe
except ImportError as error:
    sys.exit(f"peers.py needs torch, cupy, pyarrow and pinframe: {error}")

TALL_ROWS = 125_000_000
CEILING_BYTES = 2 << 30
SMALLEST_CEILING_BYTES = 16 << 20

Direction = Literal["upload", "download"]


def to_batch(arrays: Iterable[Any]) -> pa.RecordBatch:
    """Wrap NumPy arrays without copying them."""
    return pa.record_batch({f"c{index}": pa.array(array) for index, array in enumerate(arrays)})


def to_tensors(frame: Any) -> list[torch.Tensor]:
    """View the columns of pyarrow or pandas as host tensors, without copying them."""
    return [torch.from_numpy(frame[f"c{index}"].to_numpy()) for index in range(frame.shape[1])]


class Tall:
    """5 Int64 columns, Poisson with mean 1,000, and 5 Float64 in [-1, 1), on both sides."""

    def __init__(self, rows: int) -> None:
        torch.manual_seed(0)
        means = torch.full((rows,), 1000.0, device="cuda")
        ints = [torch.poisson(means).long() for _ in range(5)]
        floats = [torch.rand(rows, dtype=torch.float64, device="cuda") * 2 - 1 for _ in range(5)]
        torch.cuda.synchronize()
        self.tensors = ints + floats
        self.arrays = [cupy.from_dlpack(tensor) for tensor in self.tensors]
        self.batch = to_batch(cupy.asnumpy(array) for array in self.arrays)
        self.table: pinframe.Table

    def matches(self, result: Any, direction: Direction) -> bool:
        if direction == "download":
            actual, expected = to_tensors(result), to_tensors(self.batch)
        else:
            if isinstance(result, pinframe.Table):
                columns = map(result.__getitem__, result.column_names)
                result = [torch.from_dlpack(column, copy=False) for column in columns]
            actual, expected = [torch.from_dlpack(column) for column in result], self.tensors
        pairs = zip(actual, expected, strict=True)
        return all(left.dtype == right.dtype and torch.equal(left, right) for left, right in pairs)


# The calls leave their copies queued where they can. `timed` waits once, for all of them.


def torch_download(tall: Tall) -> pa.RecordBatch:
    return to_batch(tensor.cpu().numpy() for tensor in tall.tensors)


def torch_download_pinned(tall: Tall) -> pa.RecordBatch:
    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    return to_batch(fetch(tensor).numpy() for tensor in tall.tensors)


def torch_upload(tall: Tall) -> list[torch.Tensor]:
    return [tensor.cuda(non_blocking=True) for tensor in to_tensors(tall.batch)]


def torch_upload_pin_memory(tall: Tall) -> list[torch.Tensor]:
    return [tensor.pin_memory().cuda(non_blocking=True) for tensor in to_tensors(tall.batch)]


def cupy_download(tall: Tall) -> pa.RecordBatch:
    return to_batch(cupy.asnumpy(array) for array in tall.arrays)


def cupy_download_pinned(tall: Tall) -> pa.RecordBatch:
    return to_batch(
        cupy.asnumpy(array, out=cupyx.empty_pinned(array.shape, array.dtype), blocking=False)
        for array in tall.arrays
    )


def cupy_upload(tall: Tall) -> list[cupy.ndarray]:
    return [cupy.asarray(column.to_numpy(zero_copy_only=True)) for column in tall.batch.columns]


@dataclass(frozen=True)
class Case:
    name: str
    direction: Direction
    call: Callable[[Tall], Any]

    def prepare(self, tall: Tall) -> Tall:
        """For pinframe, a new device with empty pools, and what it is to download."""
        if self.name.startswith("pinframe"):
            pinframe.set_default_device(pinframe.Device(f"cuda:{torch.cuda.current_device()}"))
            if self.direction == "download":
                tall.table = pinframe.upload(tall.batch)
        return tall


CASES = (
    Case("pinframe-download", "download", lambda tall: tall.table.to_arrow()),
    Case("pinframe-download-pandas", "download", lambda tall: tall.table.to_pandas()),
    Case("pinframe-upload", "upload", lambda tall: pinframe.upload(tall.batch)),
    Case("torch-download", "download", torch_download),
    Case("torch-download-pinned", "download", torch_download_pinned),
    Case("torch-upload", "upload", torch_upload),
    Case("torch-upload-pin-memory", "upload", torch_upload_pin_memory),
    Case("cupy-download", "download", cupy_download),
    Case("cupy-download-pinned", "download", cupy_download_pinned),
    Case("cupy-upload", "upload", cupy_upload),
)


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds until the GPU has finished a call, and its result, so that no drop is timed."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    # All of them use the primary context, so this waits for CuPy's copies too.
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


class Ceiling:
    """One large copy of random bits with pinned memory."""

    def __init__(self, size: int) -> None:
        self.resident = torch.empty(size // 8, dtype=torch.int64, device="cuda").random_()
        self.pinned = torch.empty(size // 8, dtype=torch.int64, pin_memory=True)
        self.pinned.copy_(self.resident)

    def gb_per_s(self, direction: Direction) -> float:
        source, target = self.pinned, self.resident
        if direction == "download":
            source, target = target, source
        seconds, _ = timed(lambda: target.copy_(source, non_blocking=True))
        return int(source.nbytes) / seconds / 1e9


def empty_caches(tall: Tall) -> None:
    vars(tall).pop("table", None)
    pinframe.set_default_device(None)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()  # PyTorch 2.11 has no public call for its pinned cache.
    cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


def measure(case: Case, tall: Tall, ceiling: Ceiling, runs: int) -> dict[str, object]:
    def run(*, check: bool) -> float:
        seconds, result = timed(lambda: case.call(tall))
        if check and not tall.matches(result, case.direction):
            raise ValueError("the columns came back changed")
        return seconds

    timed(lambda: case.call(case.prepare(Tall(rows=1024))))  # Loads what the call imports lazily.
    empty_caches(tall)
    case.prepare(tall)
    first = run(check=True)
    ceilings, warm = [], []
    for number in range(1, runs + 1):
        ceilings.append(ceiling.gb_per_s(case.direction))
        warm.append(run(check=number == runs))

    size: int = tall.batch.nbytes
    seconds, ceiling_gb_per_s = statistics.median(warm), statistics.median(ceilings)
    return {
        "case": case.name,
        "direction": case.direction,
        "bytes": size,
        "seconds": seconds,
        "min_seconds": min(warm),
        "max_seconds": max(warm),
        "runs": runs,
        "gb_per_s": size / seconds / 1e9,
        "of_ceiling": size / seconds / 1e9 / ceiling_gb_per_s,
        "ceiling_gb_per_s": ceiling_gb_per_s,
        "first_seconds": first,
        "first_gb_per_s": size / first / 1e9,
    }


def parse_arguments() -> argparse.Namespace:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(names)}")
    parser.add_argument("--device", default="cuda:0", help="cuda:N (default: cuda:0)")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the rows (default: 1)")
    parser.add_argument("--runs", type=int, default=5, help="warm calls a case (default: 5)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in names]:
        parser.error(f"no such case: {', '.join(unknown)}")
    if not re.fullmatch(r"cuda(:\d+)?", arguments.device):
        parser.error(f"--device must be cuda:N, not {arguments.device!r}")
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    return arguments


def open_gpu(device: str) -> dict[str, str | bool]:
    """Make the GPU current in both libraries, and name it as `pinframe bench` does."""
    ordinal, count = int(device.partition(":")[2] or 0), torch.cuda.device_count()
    if ordinal >= count:
        sys.exit(f"there is no cuda:{ordinal}: PyTorch sees {count} GPUs")
    torch.cuda.set_device(ordinal)
    cupy.cuda.Device(ordinal).use()
    return {
        "device": f"cuda:{ordinal}",
        "device_name": torch.cuda.get_device_name(ordinal),
        "gpu": True,
    }


def main() -> None:
    arguments = parse_arguments()
    # Arrow's buffers are read-only, and nothing here writes to them.
    warnings.filterwarnings("ignore", message="The given NumPy array is not writable")
    conditions = {
        **open_gpu(arguments.device),
        "scale": arguments.scale,
        "torch_threads": torch.get_num_threads(),
        "torch_huge_pages": os.environ["THP_MEM_ALLOC_ENABLE"] == "1",
        "versions": {module.__name__: str(module.__version__) for module in (torch, cupy, pa)},
    }
    tall = Tall(rows=max(1, int(TALL_ROWS * arguments.scale)))
    ceiling = Ceiling(max(SMALLEST_CEILING_BYTES, int(CEILING_BYTES * arguments.scale)))

    failed = []
    for case in CASES:
        if arguments.cases and case.name not in arguments.cases:
            continue
        try:
            print(json.dumps(measure(case, tall, ceiling, arguments.runs) | conditions), flush=True)
        except Exception as error:  # One case that fails should not cost the others' results.
            print(f"{case.name}: {error!r}", file=sys.stderr)
            failed.append(case.name)
    if failed:
        sys.exit(f"failed cases: {', '.join(failed)}")


if __name__ == "__main__":
    main()
