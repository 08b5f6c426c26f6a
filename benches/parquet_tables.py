"""Write the Parquet files of real tables that load_peers.py times.

Each table is written as it is, and repeated to 1.5 GB with pyarrow's defaults, with Snappy and with
Zstandard. Polars and DuckDB each write the repeated table with their own defaults, if they are
installed. The embeddings are random, since no codec shrinks real ones by much.
"""

import argparse
import importlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EMBEDDING_LEN = 384


def embeddings(size: float) -> pa.Table:
    rows = max(1, int(size / 4 / EMBEDDING_LEN))
    values = np.random.default_rng(0).standard_normal(rows * EMBEDDING_LEN, np.float32)
    return pa.table({"embedding": pa.FixedSizeListArray.from_arrays(values, EMBEDDING_LEN)})


def with_polars(table: pa.Table, path: Path) -> None:
    importlib.import_module("polars").from_arrow(table).write_parquet(path)


def with_duckdb(table: pa.Table, path: Path) -> None:
    importlib.import_module("duckdb").connect().from_arrow(table).write_parquet(str(path))


def writers(source: Path, folder: Path, size: float) -> Iterator[Callable[[], None]]:
    table = pq.read_table(source)
    repeated = pa.concat_tables([table] * max(1, round(size / table.nbytes)))

    def path(kind: str) -> Path:
        return folder / f"{source.stem}-{kind}.parquet"

    yield partial(pq.write_table, table, path("once"))
    for codec in ("snappy", "zstd"):
        yield partial(pq.write_table, repeated, path(codec), compression=codec)
    for library, write in (("polars", with_polars), ("duckdb", with_duckdb)):
        if find_spec(library):
            yield partial(write, repeated, path(library))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("tables", type=Path, nargs="*", help="Parquet files of real tables")
    parser.add_argument("--size", type=float, default=1.5e9, help="the bytes to repeat each to")
    arguments = parser.parse_args()
    folder, size = arguments.folder, arguments.size
    folder.mkdir(parents=True, exist_ok=True)
    jobs: list[Callable[[], None]] = []
    for source in arguments.tables:
        jobs += writers(source, folder, size)
    jobs.append(partial(pq.write_table, embeddings(size), folder / "embeddings.parquet"))
    with ThreadPoolExecutor() as pool:
        for written in [pool.submit(job) for job in jobs]:
            written.result()


if __name__ == "__main__":
    main()
