"""Time pinframe's Python package beside PyTorch, CuPy and cuDF. Prints one JSON object a case.

There are three workloads. The cases `table-*` move a real table that is repeated to 1 GB, the cases
`matrix-*` a row-major matrix of 4,000,000 by 32, and the others the 10 GB of `tall`.

The method is that of `pinframe bench`: whole calls with their allocation, results checked and
dropped outside the timing, and a pinned ceiling timed between the runs. A case's first call finds
the libraries loaded and their memory caches empty. Calls take turns among sources that differ, so
none finds its source in the CPU's cache, or the right answer left in the memory that it reuses.
All cases of a workload count the bytes that it has as Arrow.

It needs NumPy, pyarrow and pinframe. A case that lacks another library is skipped, and so is the
ceiling without PyTorch. At full scale, `tall` needs 25 GB on the GPU and 30 GB on the host.
"""

import argparse
import fnmatch
import functools
import importlib
import itertools
import json
import math
import os
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

# NumPy and pinframe ask for huge pages by themselves. PyTorch does only if told before it loads.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

try:
    import numpy as np
    import pyarrow as pa
    import pyarrow.dataset

    import pinframe
except ImportError as error:
    sys.exit(f"peers.py needs numpy, pyarrow and pinframe: {error}")

FLIGHTS = Path(__file__).resolve().parent.parent / "datasets/flights.parquet"
TALL_ROWS = 125_000_000
TABLE_BYTES = 1_000_000_000
CHUNK_ROWS = 8_192
MATRIX_ROWS, MATRIX_COLUMNS = 4_000_000, 32
# The sources that take turns have at least this many bytes together, which no CPU's cache holds.
ROTATED_BYTES = 500_000_000
# Smaller sources only show that a case runs, so there are just two of them.
SMALLEST_ROTATED_SOURCE = 1_000_000
CEILING_BYTES = 2 << 30
SMALLEST_CEILING_BYTES = 16 << 20
GPU_LIBRARIES = {"torch", "cupy", "pylibcudf"}

Direction = Literal["upload", "download"]


@functools.cache
def library(name: str) -> Any:
    """Import a library on first use, since some take seconds. A missing one gives None."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def source_count(size: int) -> int:
    return max(2, math.ceil(ROTATED_BYTES / size)) if size >= SMALLEST_ROTATED_SOURCE else 2


class Workload:
    """The same data in each library's form. A form is a list, with an item for each source."""

    # Each source as the table that a result must equal.
    arrow: list[Any]

    def matches(self, result: Any, turn: int) -> bool:
        raise NotImplementedError


class Tall(Workload):
    """5 Int64 columns, Poisson with mean 1,000, and 5 Float64 in [-1, 1), on both sides.

    It is so much larger than any cache that one source is enough.
    """

    def __init__(self, scale: float, _: Path) -> None:
        torch, rows = library("torch"), max(1, int(TALL_ROWS * scale))
        torch.manual_seed(0)
        means = torch.full((rows,), 1000.0, device="cuda")
        ints = [torch.poisson(means).long() for _ in range(5)]
        floats = [torch.rand(rows, dtype=torch.float64, device="cuda") * 2 - 1 for _ in range(5)]
        torch.cuda.synchronize()
        self.tensors = [ints + floats]
        self.arrow = [torch_download(self.tensors[0])]

    @property
    def arrays(self) -> list[Any]:
        return [[library("cupy").from_dlpack(tensor) for tensor in self.tensors[0]]]

    def matches(self, result: Any, turn: int) -> bool:
        torch = library("torch")
        if isinstance(result, pinframe.Table):
            columns = map(result.__getitem__, result.column_names)
            result = [torch.from_dlpack(column, copy=False) for column in columns]
        if isinstance(result, list):
            actual, expected = [torch.from_dlpack(column) for column in result], self.tensors[turn]
        else:
            actual, expected = to_tensors(result), to_tensors(self.arrow[turn])
        pairs = zip(actual, expected, strict=True)
        return all(left.dtype == right.dtype and torch.equal(left, right) for left, right in pairs)


class RealTable(Workload):
    """A file's rows, repeated to size. Each source starts at another row."""

    def __init__(self, scale: float, path: Path) -> None:
        kind = "parquet" if path.suffix == ".parquet" or path.is_dir() else path.suffix[1:]
        table = pyarrow.dataset.dataset(path, format=kind).to_table().replace_schema_metadata()
        size = max(1, int(TABLE_BYTES * scale))
        rows, count = max(1, size * len(table) // table.nbytes), source_count(size)
        repeated = pa.concat_tables([table] * (rows // len(table) + 3))
        starts = [len(table) * turn // count for turn in range(count)]
        self.arrow = [copied(repeated.slice(start, rows)) for start in starts]

    @functools.cached_property
    def chunks(self) -> list[Any]:
        """Each chunk has memory of its own, as when a reader made it."""
        starts = range(0, len(self.arrow[0]), CHUNK_ROWS)
        return [
            pa.concat_tables(copied(table.slice(start, CHUNK_ROWS)) for start in starts)
            for table in self.arrow
        ]

    @functools.cached_property
    def pandas(self) -> list[Any]:
        return [table.to_pandas() for table in self.arrow]

    @functools.cached_property
    def polars(self) -> list[Any]:
        return [library("polars").from_arrow(table) for table in self.arrow]

    def on_cudf(self) -> list[Any]:
        return [cudf_upload(table) for table in self.arrow]

    def matches(self, result: Any, turn: int) -> bool:
        maker = type(result).__module__.partition(".")[0]
        if maker == "pandas":
            return bool(result.equals(self.pandas[turn]))
        if maker == "polars":
            return bool(result.equals(self.polars[turn]))
        # pandas and cuDF change some types, such as integers with nulls and the zones of times.
        actual = result if maker == "pyarrow" else result.to_arrow()
        pairs = zip(actual.columns, self.arrow[turn].columns, strict=True)
        return all(has_same_values(left, right) for left, right in pairs)


class Matrix(Workload):
    """Float64, uniform in [0, 1), in row-major order."""

    def __init__(self, scale: float, _: Path) -> None:
        shape = max(2, int(MATRIX_ROWS * scale)), MATRIX_COLUMNS
        seeds = range(source_count(8 * math.prod(shape)))
        self.numpy = [np.random.default_rng(seed).random(shape) for seed in seeds]
        self.arrow = [pa.array(matrix.ravel()) for matrix in self.numpy]

    @property
    def pandas(self) -> list[Any]:
        return [library("pandas").DataFrame(matrix, copy=False) for matrix in self.numpy]

    def matches(self, result: Any, turn: int) -> bool:
        if isinstance(result, pinframe.Table):
            actual = result.matrix("float64").to_numpy()
        elif isinstance(result, pinframe.Column):
            actual = result.to_numpy()
        else:
            actual = result.cpu().numpy()
        return bool(np.array_equal(actual, self.numpy[turn]))


def copied(table: Any) -> Any:
    """Copy a table into one chunk."""
    return pa.table([pa.concat_arrays(it.chunks) for it in table.columns], schema=table.schema)


def has_same_values(actual: Any, expected: Any) -> bool:
    if pa.types.is_null(expected.type):
        return bool(actual.null_count == len(expected))
    return bool(actual.cast(expected.type).equals(expected))


def to_batch(arrays: Iterable[Any]) -> Any:
    """Wrap NumPy arrays without copying them."""
    return pa.record_batch({f"c{index}": pa.array(array) for index, array in enumerate(arrays)})


def to_tensors(frame: Any) -> list[Any]:
    """View the columns of pyarrow or pandas as host tensors, without copying them."""
    columns = (frame[f"c{index}"].to_numpy() for index in range(frame.shape[1]))
    return list(map(library("torch").from_numpy, columns))


# The calls leave their copies queued where they can. `timed` waits once, for all of them.


def torch_download(tensors: list[Any]) -> Any:
    return to_batch(tensor.cpu().numpy() for tensor in tensors)


def torch_download_pinned(tensors: list[Any]) -> Any:
    def fetch(tensor: Any) -> Any:
        pinned = library("torch").empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    return to_batch(fetch(tensor).numpy() for tensor in tensors)


def torch_upload(batch: Any) -> list[Any]:
    return [tensor.cuda(non_blocking=True) for tensor in to_tensors(batch)]


def torch_upload_pin_memory(batch: Any) -> list[Any]:
    return [tensor.pin_memory().cuda(non_blocking=True) for tensor in to_tensors(batch)]


def torch_upload_matrix(matrix: Any) -> Any:
    return library("torch").from_numpy(matrix).cuda(non_blocking=True)


def cupy_download(arrays: list[Any]) -> Any:
    return to_batch(map(library("cupy").asnumpy, arrays))


def cupy_download_pinned(arrays: list[Any]) -> Any:
    cupy, cupyx = library("cupy"), library("cupyx")
    return to_batch(
        cupy.asnumpy(array, out=cupyx.empty_pinned(array.shape, array.dtype), blocking=False)
        for array in arrays
    )


def cupy_upload(batch: Any) -> list[Any]:
    return [library("cupy").asarray(it.to_numpy(zero_copy_only=True)) for it in batch.columns]


@functools.cache
def pooled_cudf() -> Any:
    """pylibcudf with a memory pool, as cuDF's guide advises."""
    resources = library("rmm.mr")
    pool = resources.PoolMemoryResource(resources.CudaMemoryResource(), 0)
    resources.set_current_device_resource(pool)
    return library("pylibcudf")


def cudf_upload(table: Any) -> Any:
    return pooled_cudf().Table.from_arrow(table)


@dataclass(frozen=True)
class Case:
    name: str
    workload: Callable[[float, Path], Workload]
    # This makes the sources, outside the timing. The call takes one of them.
    sources: Callable[[Any], Sequence[Any]]
    call: Callable[[Any], Any]
    needs: tuple[str, ...] = ()
    # The case that this one's rate is compared with.
    reference: str | None = None

    @property
    def direction(self) -> Direction:
        return "upload" if "upload" in self.name else "download"


def tall_cases() -> list[Case]:
    def case(name: str, sources: Callable[[Tall], Any], call: Any, *needs: str) -> Case:
        return Case(name, Tall, sources, call, ("torch", *needs))

    def resident(tall: Tall) -> list[Any]:
        return list(map(pinframe.upload, tall.arrow))

    return [
        case("pinframe-download", resident, pinframe.Table.to_arrow),
        case("pinframe-download-pandas", resident, pinframe.Table.to_pandas, "pandas"),
        case("pinframe-upload", lambda it: it.arrow, pinframe.upload),
        case("torch-download", lambda it: it.tensors, torch_download),
        case("torch-download-pinned", lambda it: it.tensors, torch_download_pinned),
        case("torch-upload", lambda it: it.arrow, torch_upload),
        case("torch-upload-pin-memory", lambda it: it.arrow, torch_upload_pin_memory),
        case("cupy-download", lambda it: it.arrays, cupy_download, "cupy"),
        case("cupy-download-pinned", lambda it: it.arrays, cupy_download_pinned, "cupy"),
        case("cupy-upload", lambda it: it.arrow, cupy_upload, "cupy"),
    ]


def table_cases() -> list[Case]:
    def case(name: str, sources: Any, call: Any, *needs: str, versus: str | None = None) -> Case:
        reference = versus and f"table-{versus}"
        return Case(f"table-{name}", RealTable, sources, call, needs, reference)

    def on_host(form: str) -> Callable[[RealTable], Any]:
        return lambda table: getattr(table, form)

    def resident(form: str) -> Callable[[RealTable], Any]:
        return lambda table: list(map(pinframe.upload, getattr(table, form)))

    table, upload = pinframe.Table, pinframe.upload
    up, down, cudf = "arrow-upload", "arrow-download", "pylibcudf"
    return [
        case(up, on_host("arrow"), upload),
        case(down, resident("arrow"), table.to_arrow),
        case("chunks-upload", on_host("chunks"), upload, versus=up),
        case("pandas-upload", on_host("pandas"), upload, "pandas", versus=up),
        case("pandas-download", resident("pandas"), table.to_pandas, "pandas", versus=down),
        case("polars-download", resident("polars"), table.to_polars, "polars"),
        case(
            "arrow-to-polars-download",
            resident("arrow"),
            table.to_polars,
            "polars",
            versus="polars-download",
        ),
        case("cudf-upload", on_host("arrow"), cudf_upload, cudf, versus=up),
        case("cudf-download", RealTable.on_cudf, lambda it: it.to_arrow(), cudf, versus=down),
        case(
            "cudf-pandas-upload",
            on_host("pandas"),
            lambda frame: cudf_upload(pa.Table.from_pandas(frame)),
            cudf,
            "pandas",
            versus=up,
        ),
    ]


def matrix_cases() -> list[Case]:
    plain = "matrix-numpy-upload"
    return [
        Case(plain, Matrix, lambda it: it.numpy, pinframe.upload),
        Case(
            "matrix-pandas-upload",
            Matrix,
            lambda it: it.pandas,
            pinframe.upload,
            ("pandas",),
            plain,
        ),
        Case(
            "matrix-torch-upload",
            Matrix,
            lambda it: it.numpy,
            torch_upload_matrix,
            ("torch",),
            plain,
        ),
    ]


CASES = (*tall_cases(), *table_cases(), *matrix_cases())


class Bench:
    """A device, and its ceiling: one large copy of random bits with pinned memory."""

    def __init__(self, selector: str, scale: float, runs: int) -> None:
        self.selector, self.scale, self.runs = selector, scale, runs
        self.is_gpu = selector != "host"
        self.torch = library("torch") if self.is_gpu else None
        self.name = pinframe.Device(selector).info.name
        if self.torch:
            # CuPy and cuDF use the thread's current GPU too.
            self.torch.cuda.set_device(int(selector.partition(":")[2] or 0))
            words = max(SMALLEST_CEILING_BYTES, int(CEILING_BYTES * scale)) // 8
            self.resident = self.torch.empty(words, dtype=self.torch.int64, device="cuda").random_()
            self.pinned = self.torch.empty(words, dtype=self.torch.int64, pin_memory=True)
            self.pinned.copy_(self.resident)

    def reason_to_skip(self, case: Case) -> str | None:
        if not self.is_gpu and GPU_LIBRARIES.intersection(case.needs):
            return "it needs a GPU"
        # Only PyTorch waits for the copies that another library has queued.
        needs = {*case.needs, "torch"} if GPU_LIBRARIES.intersection(case.needs) else case.needs
        missing = sorted(name for name in needs if not library(name))
        return f"it needs {', '.join(missing)}" if missing else None

    def timed(self, call: Callable[[], Any]) -> tuple[float, float, Any]:
        """The seconds and the CPU seconds until the GPU has finished a call, and its result."""
        self.synchronize()
        cpu_start, start = time.process_time(), time.perf_counter()
        result = call()
        self.synchronize()
        return time.perf_counter() - start, time.process_time() - cpu_start, result

    def synchronize(self) -> None:
        # All of them use the primary context, so this waits for the others' copies too.
        if self.torch:
            self.torch.cuda.synchronize()

    def ceiling_gb_per_s(self, direction: Direction) -> float:
        source, target = self.pinned, self.resident
        if direction == "download":
            source, target = target, source
        seconds, _, _ = self.timed(lambda: target.copy_(source, non_blocking=True))
        return int(source.nbytes) / seconds / 1e9

    def empty_caches(self) -> None:
        pinframe.set_default_device(None)
        pinframe.set_default_device(pinframe.Device(self.selector))
        if self.torch:
            self.torch.cuda.synchronize()
            self.torch.cuda.empty_cache()
            # PyTorch 2.11 has no public call for its pinned cache.
            self.torch._C._host_emptyCache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()

    def measure(self, case: Case, workload: Workload, sample: Workload) -> dict[str, Any]:
        # A call on a few rows loads what it imports lazily.
        self.empty_caches()
        self.timed(lambda: case.call(case.sources(sample)[0]))
        self.empty_caches()
        turns = itertools.cycle(enumerate(case.sources(workload)))

        def run(*, check: bool = False) -> tuple[float, float]:
            turn, source = next(turns)
            seconds, cpu_seconds, result = self.timed(lambda: case.call(source))
            if check and not workload.matches(result, turn):
                raise ValueError("the columns came back changed")
            return seconds, cpu_seconds

        first, _ = run()
        # The first download leaves some pinning to the second.
        if case.direction == "download":
            run()
        ceilings, warm = [], []
        for number in range(1, self.runs + 1):
            if self.torch:
                ceilings.append(self.ceiling_gb_per_s(case.direction))
            warm.append(run(check=number == self.runs))

        times, cpu_times = zip(*warm, strict=True)
        size, seconds = workload.arrow[0].nbytes, statistics.median(times)
        ceiling = statistics.median(ceilings) if ceilings else None
        return {
            "direction": case.direction,
            "bytes": size,
            "seconds": seconds,
            "min_seconds": min(times),
            "max_seconds": max(times),
            "cpu_seconds": statistics.median(cpu_times),
            "gb_per_s": size / seconds / 1e9,
            "of_ceiling": ceiling and size / seconds / 1e9 / ceiling,
            "ceiling_gb_per_s": ceiling,
            "first_seconds": first,
            "first_gb_per_s": size / first / 1e9,
        }

    def conditions(self) -> dict[str, Any]:
        names = ("torch", "cupy", "pylibcudf", "pandas", "polars", "pyarrow")
        loaded = [name for name in names if name in sys.modules]
        return {
            "runs": self.runs,
            "device": self.selector,
            "device_name": self.name,
            "gpu": self.is_gpu,
            "scale": self.scale,
            "torch_threads": self.torch and self.torch.get_num_threads(),
            "torch_huge_pages": os.environ["THP_MEM_ALLOC_ENABLE"] == "1",
            "versions": {name: getattr(sys.modules[name], "__version__", None) for name in loaded},
        }


def run_cases(bench: Bench, cases: list[Case], path: Path) -> list[str]:
    """Print a row for each of these cases, which have one workload. Return those that failed."""
    make = cases[0].workload
    workloads = functools.cache(lambda: (make(bench.scale, path), make(1e-5, path)))
    failed, rates = [], dict[str, float]()
    for case in cases:
        row: dict[str, Any] = {"case": case.name}
        if make is RealTable:
            row["data"] = path.name
        if reason := bench.reason_to_skip(case):
            row["skipped"] = reason
        else:
            try:
                row |= bench.measure(case, *workloads())
            except Exception as error:  # One case that fails should not cost the others' results.
                print(f"{case.name}: {error!r}", file=sys.stderr)
                failed.append(case.name)
                continue
            rates[case.name] = row["gb_per_s"]
            if case.reference in rates:
                share = rates[case.name] / rates[case.reference]
                row |= {"reference": case.reference, "of_reference": share}
        print(json.dumps(row | bench.conditions()), flush=True)
    return failed


def parse_arguments() -> argparse.Namespace:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"a pattern such as 'table-*', or any of {', '.join(names)}",
    )
    parser.add_argument(
        "--data",
        action="append",
        type=Path,
        metavar="FILE",
        help="Parquet, Arrow or CSV for the cases table-*; may be repeated (default: the flights)",
    )
    parser.add_argument("--device", default="cuda:0", help="cuda:N or host (default: cuda:0)")
    parser.add_argument(
        "--scale",
        action="append",
        type=float,
        help="share of the rows; may be repeated (default: 1)",
    )
    parser.add_argument("--runs", type=int, default=5, help="warm calls a case (default: 5)")
    arguments = parser.parse_args()
    if unknown := [pattern for pattern in arguments.cases if not fnmatch.filter(names, pattern)]:
        parser.error(f"no such case: {', '.join(unknown)}")
    if missing := [str(path) for path in arguments.data or [] if not path.exists()]:
        parser.error(f"no such file: {', '.join(missing)}")
    if not re.fullmatch(r"cuda(:\d+)?|host", arguments.device):
        parser.error(f"--device must be cuda:N or host, not {arguments.device!r}")
    arguments.scale = arguments.scale or [1.0]
    if not all(0 < scale <= 1 for scale in arguments.scale):
        parser.error("--scale must be above 0 and at most 1")
    if arguments.runs < 1:
        parser.error("--runs must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Arrow's buffers are read-only, and nothing here writes to them.
    warnings.filterwarnings("ignore", message="The given NumPy array is not writable")
    selector = "cuda:0" if arguments.device == "cuda" else arguments.device
    patterns = arguments.cases or ["*"]
    chosen = [it for it in CASES if any(fnmatch.fnmatch(it.name, name) for name in patterns)]

    failed = []
    for scale in arguments.scale:
        try:
            bench = Bench(selector, scale, arguments.runs)
        except pinframe.Error as error:
            sys.exit(str(error))
        for workload, group in itertools.groupby(chosen, lambda case: case.workload):
            cases = list(group)
            for path in (workload is RealTable and arguments.data) or [FLIGHTS]:
                failed += run_cases(bench, cases, path)
    if failed:
        sys.exit(f"failed cases: {', '.join(failed)}")


if __name__ == "__main__":
    main()
