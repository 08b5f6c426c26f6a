"""Time other loaders on the files that `pinframe bench --files` and parquet_tables.py left.

NumPy, h5py and pyarrow load the benchmark's files into CuPy. Every Parquet file and folder is also
loaded by pinframe, with either decoder, and by pylibcudf, as far as those are installed.

A run opens the cached file and loads it, after one run that is not timed. The gzip case, which is
slow, has only that first run. Prints one JSON object a case.
"""

import argparse
import importlib
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cupy
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Loader = Callable[[Path], list[cupy.ndarray]]

CUDF_THREADS = 4


def upload_buffers(table: pa.Table) -> list[cupy.ndarray]:
    """A buffer that several chunks share goes up once."""
    chunks = (chunk for column in table.columns for chunk in column.chunks)
    buffers = {(it.address, it.size): it for chunk in chunks for it in chunk.buffers() if it}
    return [cupy.asarray(np.frombuffer(buffer, np.uint8)) for buffer in buffers.values()]


def load_ipc(path: Path) -> list[cupy.ndarray]:
    return upload_buffers(pa.ipc.open_file(pa.memory_map(str(path))).read_all())


def load_hdf5(path: Path) -> list[cupy.ndarray]:
    with h5py.File(path) as file:
        return [cupy.asarray(file["x"][:])]


CASES: dict[str, tuple[str, Loader]] = {
    "pyarrow-ipc": ("tall.arrow", load_ipc),
    "numpy-npy": ("matrix.npy", lambda path: [cupy.asarray(np.load(path))]),
    "h5py-hdf5": ("matrix.h5", load_hdf5),
    "h5py-hdf5-gzip": ("matrix-gzip.h5", load_hdf5),
    "pyarrow-parquet": ("lineitem.parquet", lambda path: upload_buffers(pq.read_table(path))),
}


def files_of(path: Path) -> list[Path]:
    return sorted(path.iterdir()) if path.is_dir() else [path]


@cache
def pooled_cudf() -> Any:
    """pylibcudf with a memory pool, and with as many threads for reading as do it good."""
    os.environ.setdefault("KVIKIO_NTHREADS", "16")
    resources = importlib.import_module("rmm.mr")
    pool = resources.PoolMemoryResource(resources.CudaMemoryResource(), 0)
    resources.set_current_device_resource(pool)
    return importlib.import_module("pylibcudf")


def cudf_read(files: list[Path], row_groups: list[int] | None = None, stream: Any = None) -> Any:
    io = pooled_cudf().io
    options = io.parquet.ParquetReaderOptions.builder(io.SourceInfo(list(map(str, files)))).build()
    if row_groups is not None:
        options.set_row_groups([row_groups])
    return io.parquet.read_parquet(options, stream)


def cudf_on_threads(path: Path) -> Callable[[], object]:
    """Each thread reads a run of the files or of the row groups, and the parts are not joined."""
    pooled_cudf()
    parts: list[tuple[list[Path], list[int] | None]]
    if path.is_dir():
        runs = np.array_split(np.array(files_of(path)), CUDF_THREADS)
        parts = [(run.tolist(), None) for run in runs if run.size]
    else:
        runs = np.array_split(np.arange(pq.read_metadata(path).num_row_groups), CUDF_THREADS)
        parts = [([path], run.tolist()) for run in runs if run.size]
    streams = [importlib.import_module("rmm.pylibrmm.stream").Stream() for _ in parts]
    pool = ThreadPoolExecutor(CUDF_THREADS)
    return lambda: list(pool.map(cudf_read, *zip(*parts, strict=True), streams))


def cases(folder: Path) -> Iterator[tuple[str, Path, Callable[[], object]]]:
    for case, (name, load) in CASES.items():
        if (folder / name).exists():
            yield case, folder / name, partial(load, folder / name)
    for path in sorted([*folder.glob("*.parquet"), *folder.glob("*-folder")]):
        if find_spec("pinframe"):
            own = importlib.import_module("pinframe").load
            yield f"{path.stem}/pinframe", path, partial(own, path)
            yield f"{path.stem}/pinframe-host", path, partial(own, path, decoder="host")
        if find_spec("pylibcudf"):
            yield f"{path.stem}/cudf", path, partial(cudf_read, files_of(path))
            yield f"{path.stem}/cudf-threads", path, cudf_on_threads(path)


def timed(load: Callable[[], object]) -> tuple[float, float]:
    """Returns the seconds that a load takes, and the CPU's seconds of all the process's threads."""
    start, cpu_start = time.perf_counter(), time.process_time()
    loaded = load()
    cupy.cuda.runtime.deviceSynchronize()
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    del loaded
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder given to --files")
    parser.add_argument("patterns", nargs="*", default=["*"], help="the cases, such as 'taxi-*'")
    parser.add_argument("--runs", type=int, default=3, help="timed runs a case (default: 3)")
    arguments = parser.parse_args()
    cupy.asarray(np.zeros(1 << 20)).sum()
    for case, path, load in cases(arguments.folder):
        if not any(fnmatch(case, pattern) for pattern in arguments.patterns):
            continue
        runs = [timed(load)]
        if not case.endswith("gzip"):
            runs = [timed(load) for _ in range(arguments.runs)]
        seconds, cpu_seconds = map(statistics.median, zip(*runs, strict=True))
        figures = {"seconds": seconds, "cpu_seconds": cpu_seconds, "runs": len(runs)}
        file_bytes = sum(file.stat().st_size for file in files_of(path))
        print(json.dumps({"case": case, **figures, "file_bytes": file_bytes}), flush=True)


if __name__ == "__main__":
    main()
