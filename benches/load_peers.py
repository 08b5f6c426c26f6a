"""Time NumPy, h5py and pyarrow loading into CuPy the files that `pinframe bench --files` left.

A run opens the cached file, reads it and uploads it, after one run that is not timed. The gzip
case, which is slow, has only that first run. Prints one JSON object a case.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import cupy
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Loader = Callable[[Path], list[cupy.ndarray]]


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


def timed(load: Loader, path: Path) -> float:
    start = time.perf_counter()
    arrays = load(path)
    cupy.cuda.runtime.deviceSynchronize()
    seconds = time.perf_counter() - start
    del arrays
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder given to --files")
    parser.add_argument("--runs", type=int, default=3, help="timed runs a case (default: 3)")
    arguments = parser.parse_args()
    cupy.asarray(np.zeros(1 << 20)).sum()
    for case, (name, load) in CASES.items():
        path = arguments.folder / name
        if path.exists():
            runs = [timed(load, path)]
            if not case.endswith("gzip"):
                runs = [timed(load, path) for _ in range(arguments.runs)]
            figures = {"seconds": statistics.median(runs), "runs": len(runs)}
            print(json.dumps({"case": case, **figures, "file_bytes": path.stat().st_size}))


if __name__ == "__main__":
    main()
