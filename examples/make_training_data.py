"""Make sample data for train_parquet.py and train_images.py.

The images are synthetic, and so are the trips unless --repeat names a file of real ones. Either way
the folder's files are copies of each other. They show the loader at work, and teach a model nothing
of use. It needs NumPy, and pyarrow or h5py.
"""

import argparse
import math
import shutil
from pathlib import Path

import numpy as np

CLASSES, PHASES, SIDE = 10, 16, 32
IMAGES_PER_WRITE = 10_000


def write_trips(folder: Path, files: int, rows: int, real: Path | None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if real:
        table = pq.read_table(real)
        table = table.take(np.arange(rows) % len(table))
    else:
        table = pa.table(synthetic_trips(rows))
    folder.mkdir(parents=True)
    first = folder / "0000.parquet"
    pq.write_table(table, first)
    for index in range(1, files):
        shutil.copyfile(first, folder / f"{index:04}.parquet")
    kind = f"trips repeated from {real}" if real else "synthetic trips"
    print(f"{folder} has {files * rows:,} {kind}")


def synthetic_trips(rows: int) -> dict[str, object]:
    """Those who pay by card, which is type 1, tip about a fifth of the fare."""
    random = np.random.default_rng(0)
    distance = random.lognormal(0.7, 0.8, rows).round(2)
    fare = (3 + distance * random.uniform(2.5, 4, rows)).round(1)
    payment = random.choice([1.0, 2.0], rows, p=[0.6, 0.4])
    return {
        "trip_distance": distance,
        "fare_amount": fare,
        "extra": random.choice([0, 0.5, 1], rows),
        "tolls_amount": random.choice([0, 6.55], rows, p=[0.95, 0.05]),
        "congestion_surcharge": random.choice([0, 2.75], rows, p=[0.75, 0.25]),
        "passenger_count": random.integers(1, 5, rows),
        "payment_type": payment,
        "tip_amount": ((payment == 1) * fare * random.uniform(0.1, 0.3, rows)).round(2),
    }


def write_images(path: Path, count: int) -> None:
    """Each image has stripes under noise, and its label is their direction."""
    import h5py

    angle = np.linspace(0, math.pi, CLASSES, endpoint=False).reshape(-1, 1, 1, 1)
    phase = np.linspace(0, math.tau, PHASES, endpoint=False).reshape(-1, 1, 1)
    y, x = np.mgrid[:SIDE, :SIDE]
    stripes = (32 + 32 * np.sin(x * np.cos(angle) + y * np.sin(angle) + phase)).astype(np.uint8)

    random = np.random.default_rng(0)
    with h5py.File(path, "x") as file:
        images = file.create_dataset("images", (count, SIDE, SIDE, 3), np.uint8)
        file["labels"] = labels = random.integers(CLASSES, size=count)
        for start in range(0, count, IMAGES_PER_WRITE):
            some = labels[start : start + IMAGES_PER_WRITE]
            grey = stripes[some, random.integers(PHASES, size=len(some))]
            noise = random.integers(192, size=(*grey.shape, 3), dtype=np.uint8)
            images[start : start + len(some)] = grey[..., np.newaxis] + noise
    print(f"{path} has {count:,} synthetic images in {CLASSES} classes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = parser.add_subparsers(dest="kind", required=True)
    trips = kinds.add_parser("trips", help="a new folder of Parquet")
    trips.add_argument("path", type=Path)
    trips.add_argument("--files", type=int, default=32)
    trips.add_argument("--rows", type=int, default=1_000_000, help="rows in each file")
    trips.add_argument("--repeat", type=Path, metavar="FILE", help="real trips, in Parquet")
    images = kinds.add_parser("images", help="a new HDF5 file")
    images.add_argument("path", type=Path)
    images.add_argument("--count", type=int, default=300_000)
    arguments = parser.parse_args()

    if arguments.path.exists():
        parser.error(f"{arguments.path} exists already")
    if arguments.kind == "trips":
        write_trips(arguments.path, arguments.files, arguments.rows, arguments.repeat)
    else:
        write_images(arguments.path, arguments.count)


if __name__ == "__main__":
    main()
