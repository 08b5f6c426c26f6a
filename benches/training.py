"""Time shuffled epochs through to PyTorch tensors, by pinframe and by PyTorch's own means.

train-resident and train-parquet are the twins of `pinframe bench`'s cases, and train-hdf5 reads
2 GB of images as bytes and scales them on the device. Their peers, torch-*, have the same data. An
untimed epoch is checked first. A run is one epoch, from its start until the device is idle.

mixing times nothing. It says how well the steps mix data that is sorted by its label.

Prints one JSON object a case. One that fails has an `error`, and makes the exit status 1. It needs
NumPy, pyarrow, PyTorch and pinframe, and h5py for HDF5. PINFRAME_DEVICE chooses the device.
"""

import argparse
import importlib
import json
import math
import os
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

try:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch

    import pinframe
except ImportError as error:
    sys.exit(f"training.py needs numpy, pyarrow, torch and pinframe: {error}")

Figures: TypeAlias = dict[str, Any]
Array: TypeAlias = np.ndarray[Any, Any]
Steps: TypeAlias = Iterable[Sequence[torch.Tensor]]

FLIGHTS = Path(__file__).resolve().parent.parent / "datasets/flights.parquet"
STEP_ROWS = 8192
RESIDENT_BYTES = 1e9
BUDGET_BYTES = 1.5e9
DATA_PER_BUDGET = 4
GROUP_ROWS = 1e6
# The budget of a smaller scale would not hold a few steps and the scratch of a load.
MIN_SCALE = 0.01

IMAGE_SHAPE = (32, 32, 3)
IMAGE_BYTES = 2e9
STEP_IMAGES = 512
# A step of images is 6 MB as floats, and a budget must hold several.
MIN_IMAGE_BUDGET = 100_000_000
# A worker of PyTorch's reads and mixes this many neighbouring images, which are 25 MB.
PART_IMAGES = 8192

# Each item costs PyTorch's DataLoader a trip between processes, which a block of steps shares.
BLOCK_STEPS = 16
WORKER_TIMEOUT_SECONDS = 60
# This many rows stay in the cache while they are transposed, which more than halves the time.
TRANSPOSED_ROWS = 4096

LABELS = 100
MIXING_WINDOW_STEPS = 128
# The default window holds this many row groups, where each has a million rows of 64 bytes.
GROUPS_PER_WINDOW = 16


@dataclass
class Source:
    """A case's data, with a key for each of its rows by which an epoch is checked."""

    data: Any
    keys: torch.Tensor
    keys_of_step: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def hash_rows(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    bits = torch.cat([x, y[:, None]], dim=1).view(torch.int32).long()
    weights = torch.arange(1, bits.shape[1] + 1, device=bits.device) * 0x1E3779B97F4A7C15
    return (bits * (weights ^ (weights >> 29) | 1)).sum(dim=1)


def image_keys(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """An image's label is its row's number, and its last byte shows that the two stay paired."""
    return y * 256 + (x[:, -1, -1, -1] * 255).round().long()


def matrix_of(table: pa.Table) -> Array:
    """Return a row-major matrix with zero for nulls."""
    columns = [column.fill_null(0).to_numpy() for column in table.columns]
    matrix = np.empty((len(table), len(columns)), np.float32)
    for start in range(0, len(table), TRANSPOSED_ROWS):
        rows = slice(start, start + TRANSPOSED_ROWS)
        np.stack([column[rows] for column in columns], axis=1, out=matrix[rows])
    return matrix


def h5py() -> Any:
    return importlib.import_module("h5py")


def write_back(paths: Iterable[Path]) -> None:
    """Otherwise the system would write the files to disk during the runs."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())


class Workloads:
    """The devices, and the data that each case shares with its peers."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self.folder = arguments, folder
        self.scale = max(arguments.scale, MIN_SCALE)
        self.budget = int(BUDGET_BYTES * self.scale)
        self.device = pinframe.Device()
        self.torch_device = torch.device(self.device.info.selector if self.device.is_gpu else "cpu")
        if self.device.is_gpu:
            torch.cuda.set_device(self.torch_device)

    def with_budget(self, least: int = 0) -> pinframe.Device:
        return pinframe.Device(self.device.info.selector, device_budget=max(self.budget, least))

    def synchronize(self) -> None:
        if self.device.is_gpu:
            torch.cuda.synchronize()

    @cached_property
    def numbers(self) -> pa.Table:
        table = pq.read_table(self.arguments.data)
        kinds = (pa.types.is_integer, pa.types.is_floating)
        names = [it.name for it in table.schema if any(is_kind(it.type) for is_kind in kinds)]
        if len(names) < 2 or len(table) == 0:
            raise ValueError("the table needs rows, and two columns of integers or floats")
        return pa.table({name: table[name].cast(pa.float32(), safe=False) for name in names})

    def repeated(self, rows: int) -> Source:
        copies = math.ceil(rows / len(self.numbers))
        table = pa.concat_tables([self.numbers] * copies)[:rows].combine_chunks()
        matrix = torch.tensor(matrix_of(self.numbers), device=self.torch_device)
        keys = hash_rows(matrix[:, :-1], matrix[:, -1])
        return Source(table, keys.repeat(copies)[:rows], hash_rows)

    @cached_property
    def table(self) -> Source:
        return self.repeated(int(RESIDENT_BYTES * self.scale) // (4 * self.numbers.num_columns))

    @cached_property
    def parquet(self) -> Source:
        rows = math.ceil(DATA_PER_BUDGET * self.budget / (4 * self.numbers.num_columns))
        files = math.ceil(rows / int(GROUP_ROWS * self.scale))
        group = self.repeated(math.ceil(rows / files))
        folder = self.folder / "numbers"
        folder.mkdir()
        paths = [folder / f"{index:04}.parquet" for index in range(files)]
        pq.write_table(group.data, paths[0], compression="snappy", row_group_size=len(group.data))
        for path in paths[1:]:
            shutil.copyfile(paths[0], path)
        write_back(paths)
        return Source(folder, group.keys.repeat(files), hash_rows)

    @cached_property
    def images(self) -> Source:
        count = int(IMAGE_BYTES * self.scale) // math.prod(IMAGE_SHAPE)
        part = np.random.default_rng(0).integers(256, size=(PART_IMAGES, *IMAGE_SHAPE), dtype="u1")
        path, labels = self.folder / "images.h5", np.arange(count)
        with h5py().File(path, "w") as file:
            file["labels"] = labels
            images = file.create_dataset("images", (count, *IMAGE_SHAPE), "u1")
            for start in range(0, count, PART_IMAGES):
                images[start : start + PART_IMAGES] = part[: count - start]
        write_back([path])
        keys = labels * 256 + np.resize(part[:, -1, -1, -1], count)
        return Source(path, torch.tensor(keys, device=self.torch_device), image_keys)


def measure(workloads: Workloads, source: Source, epoch: Callable[[], Steps]) -> Figures:
    """Check one epoch, which also warms the pools and starts any workers, and time the next."""
    by_step = [source.keys_of_step(x, y) for x, y in epoch()]
    steps, keys = len(by_step), torch.cat(by_step)
    if not torch.equal(keys.sort().values, source.keys.sort().values):
        raise AssertionError("an epoch does not hold each row once")
    if torch.equal(keys, source.keys) and (keys != keys[0]).any():
        raise AssertionError("an epoch is in the source's order")

    runs = []
    for _ in range(workloads.arguments.runs):
        workloads.synchronize()
        start = time.perf_counter()
        taken = sum(1 for _ in epoch())
        workloads.synchronize()
        runs.append(time.perf_counter() - start)
        if taken != steps:
            raise AssertionError(f"one epoch has {steps} steps, and another {taken}")
    seconds = statistics.median(runs)
    return {
        "p50_us": seconds / steps * 1e6,
        "rows_per_s": len(keys) / seconds,
        "rows": len(keys),
        "steps": steps,
        "seconds": seconds,
        "min_seconds": min(runs),
        "max_seconds": max(runs),
        "runs": len(runs),
    }


def as_torch(loader: pinframe.DataLoader) -> Steps:
    for batch in loader:
        yield torch.from_dlpack(batch["x"]), torch.from_dlpack(batch["y"])


def numbers_loader(workloads: Workloads, data: Any, device: pinframe.Device) -> pinframe.DataLoader:
    *others, last = workloads.numbers.column_names
    tensors = {"x": others, "y": last}
    return pinframe.DataLoader(
        data, STEP_ROWS, shuffle=True, tensors=tensors, dtype="float32", fill=0, device=device
    )


def train_resident(workloads: Workloads) -> Iterator[Figures]:
    table = pinframe.load(workloads.table.data, device=workloads.device)
    loader = numbers_loader(workloads, table, workloads.device)
    yield measure(workloads, workloads.table, partial(as_torch, loader))


def train_parquet(workloads: Workloads) -> Iterator[Figures]:
    loader = numbers_loader(workloads, workloads.parquet.data, workloads.with_budget())
    yield measure(workloads, workloads.parquet, partial(as_torch, loader))


def train_hdf5(workloads: Workloads) -> Iterator[Figures]:
    scaled = pinframe.TensorSpec.column("images", dtype="float32", scale=1 / 255)
    loader = pinframe.DataLoader(
        workloads.images.data,
        STEP_IMAGES,
        shuffle=True,
        tensors={"x": scaled, "y": "labels"},
        device=workloads.with_budget(MIN_IMAGE_BUDGET),
    )
    yield measure(workloads, workloads.images, partial(as_torch, loader))


def torch_resident(workloads: Workloads) -> Iterator[Figures]:
    matrix = torch.tensor(matrix_of(workloads.table.data), device=workloads.torch_device)
    x, y = matrix[:, :-1].contiguous(), matrix[:, -1].contiguous()

    def epoch() -> Steps:
        for rows in torch.randperm(len(y), device=y.device).split(STEP_ROWS):
            yield x[rows], y[rows]

    yield measure(workloads, workloads.table, epoch)


class ShuffledParts(torch.utils.data.IterableDataset):  # type: ignore[misc, unused-ignore]
    """Deals parts to the workers in random order. Each reads a part whole, and mixes its rows."""

    def __init__(self, readers: Sequence[Callable[[], list[Array]]], item_rows: int) -> None:
        self.readers, self.item_rows, self.epoch = readers, item_rows, 0

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        # The workers persist, so each counts the epochs in its own copy.
        self.epoch += 1
        worker = torch.utils.data.get_worker_info()
        order = np.random.default_rng(self.epoch).permutation(len(self.readers))
        for part in order[worker.id :: worker.num_workers]:
            arrays = self.readers[part]()
            rows = np.random.default_rng([self.epoch, part]).permutation(len(arrays[0]))
            for start in range(0, len(rows), self.item_rows):
                yield [take_shared(array, rows[start : start + self.item_rows]) for array in arrays]


def take_shared(array: Array, rows: Array) -> torch.Tensor:
    """Gather straight into shared memory, as PyTorch's own collation does, which saves a copy."""
    like = torch.from_numpy(array[:0].copy())
    shape = (len(rows), *array.shape[1:])
    taken = like.new(like._typed_storage()._new_shared(math.prod(shape))).view(shape)
    # NumPy's default mode would gather into a buffer first.
    array.take(rows, axis=0, out=taken.numpy(), mode="clip")
    return taken


def read_numbers(path: Path) -> list[Array]:
    """The last column travels in the matrix, since each tensor costs a trip between processes."""
    return [matrix_of(pq.ParquetFile(path).read_row_group(0, use_threads=False))]


def read_images(path: Path, start: int) -> list[Array]:
    with h5py().File(path) as file:
        return [file[name][start : start + PART_IMAGES] for name in ("images", "labels")]


def worker_items(workloads: Workloads, dataset: ShuffledParts) -> Callable[[], Steps]:
    """Return the epochs of PyTorch's DataLoader, with each item on its way to the device."""
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=None,
        num_workers=workloads.arguments.workers,
        pin_memory=workloads.device.is_gpu,
        persistent_workers=True,
        timeout=WORKER_TIMEOUT_SECONDS,
        in_order=False,
    )
    device = workloads.torch_device
    return lambda: ([it.to(device, non_blocking=True) for it in item] for item in loader)


def torch_parquet(item_steps: int, workloads: Workloads) -> Iterator[Figures]:
    readers = [partial(read_numbers, path) for path in sorted(workloads.parquet.data.iterdir())]
    items = worker_items(workloads, ShuffledParts(readers, item_steps * STEP_ROWS))

    def epoch() -> Steps:
        for (matrix,) in items():
            for step in matrix.split(STEP_ROWS):
                yield step[:, :-1], step[:, -1]

    yield measure(workloads, workloads.parquet, epoch) | {"workers": workloads.arguments.workers}


def torch_hdf5(item_steps: int, workloads: Workloads) -> Iterator[Figures]:
    source = workloads.images
    starts = range(0, len(source.keys), PART_IMAGES)
    readers = [partial(read_images, source.data, start) for start in starts]
    items = worker_items(workloads, ShuffledParts(readers, item_steps * STEP_IMAGES))

    def epoch() -> Steps:
        for images, labels in items():
            scaled = images / 255
            yield from zip(scaled.split(STEP_IMAGES), labels.split(STEP_IMAGES), strict=True)

    yield measure(workloads, source, epoch) | {"workers": workloads.arguments.workers}


def label_spread(labels: Array) -> tuple[float, float]:
    """Return the means over the steps of the number of distinct labels, and of their entropy."""
    steps = labels.reshape(-1, STEP_ROWS)
    shares = np.stack([np.bincount(step, minlength=LABELS) for step in steps]) / STEP_ROWS
    present = shares[shares > 0]
    return len(present) / len(steps), float((present * np.log2(1 / present)).sum()) / len(steps)


def loaded_labels(path: Path, window_bytes: int, device: pinframe.Device) -> Array:
    loader = pinframe.DataLoader(
        path,
        STEP_ROWS,
        shuffle=True,
        tensors={"y": "label"},
        window_bytes=window_bytes,
        device=device,
    )
    return np.asarray(torch.cat([torch.from_dlpack(batch["y"]) for batch in loader]).cpu())


def mixing(workloads: Workloads) -> Iterator[Figures]:
    window_rows = STEP_ROWS * max(int(MIXING_WINDOW_STEPS * workloads.scale), 4)
    for windows in (1, 4, 16):
        rows = windows * window_rows
        labels = np.arange(rows) * LABELS // rows
        paths = {"parquet": workloads.folder / "sorted.parquet"}
        table = pa.table([labels], pa.schema([pa.field("label", pa.int64(), nullable=False)]))
        pq.write_table(table, paths["parquet"], row_group_size=window_rows // GROUPS_PER_WINDOW)
        if find_spec("h5py"):
            paths["hdf5"] = workloads.folder / "sorted.h5"
            with h5py().File(paths["hdf5"], "w") as file:
                file["label"] = labels

        spreads = {"none": label_spread(labels)}
        for name, path in paths.items():
            loaded = loaded_labels(path, window_rows * labels.itemsize, workloads.device)
            if not np.array_equal(np.bincount(loaded), np.bincount(labels)):
                raise AssertionError(f"an epoch of {name} has other labels than its file")
            spreads[name] = label_spread(loaded)
        spreads["perfect"] = label_spread(np.random.default_rng(0).permutation(labels))
        for name, (distinct, entropy) in spreads.items():
            yield {
                "case": f"mixing/{name}",
                "windows": windows,
                "distinct_labels": distinct,
                "of_uniform_entropy": entropy / spreads["perfect"][1],
                "rows": rows,
            }


# The peers come last, so that their workers and pools do not disturb the other cases.
CASES: dict[str, Callable[[Workloads], Iterator[Figures]]] = {
    "train-resident": train_resident,
    "train-parquet": train_parquet,
    "train-hdf5": train_hdf5,
    "mixing": mixing,
    "torch-resident": torch_resident,
    "torch-parquet": partial(torch_parquet, 1),
    "torch-parquet-blocks": partial(torch_parquet, BLOCK_STEPS),
    "torch-hdf5": partial(torch_hdf5, 1),
    "torch-hdf5-blocks": partial(torch_hdf5, BLOCK_STEPS),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(CASES)}")
    parser.add_argument("patterns", nargs="*", default=["*"], help="the cases, such as 'train-*'")
    parser.add_argument("--data", type=Path, default=FLIGHTS, help="the Parquet file to repeat")
    parser.add_argument("--scale", type=float, default=1, help="shrink the data, down to 0.01")
    parser.add_argument("--runs", type=int, default=3, help="timed epochs a case (default: 3)")
    # The loop itself and the thread that pins each need a core.
    workers = min(max(len(os.sched_getaffinity(0)) - 2, 1), 14)
    parser.add_argument("--workers", type=int, default=workers, help="for PyTorch's DataLoader")
    arguments = parser.parse_args()
    if not 0 < arguments.scale <= 1 or min(arguments.runs, arguments.workers) < 1:
        parser.error("--scale is above 0 and at most 1, and --runs and --workers are 1 or more")
    for pattern in arguments.patterns:
        if not any(fnmatch(case, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        workloads = Workloads(arguments, Path(folder))
        conditions = {"scale": workloads.scale, "device_name": workloads.device.info.name}
        for case, work in CASES.items():
            if not any(fnmatch(case, pattern) for pattern in arguments.patterns):
                continue
            if "hdf5" in case and not find_spec("h5py"):
                print(f"{case} is skipped: it needs h5py", file=sys.stderr)
                continue
            try:
                rows = list(work(workloads))
            except Exception as error:
                # One case that fails should not cost the others' results.
                traceback.print_exc()
                rows, has_failed = [{"error": repr(error)}], True
            for figures in rows:
                print(json.dumps({"case": case} | figures | conditions), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
