"""Time whole loads of datasets at two sizes, of which one has ten times the parts of the other.

The rows of each part are few, so the time is what pinframe spends on the parts themselves. Prints
one JSON object a case. Needs pyarrow and pinframe.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import pinframe

OPEN_FILES = 256
ROWS = pa.table({"n": range(10), "x": [0.5] * 10, "text": list("abcdefghij")})


def files(path: Path, count: int) -> int:
    for file in range(count):
        folder = path / f"day={file // 10}"
        folder.mkdir(parents=True, exist_ok=True)
        # Every other file needs converting to the common schema.
        rows = ROWS.set_column(0, "n", ROWS["n"].cast("int32")) if file % 2 else ROWS
        pq.write_table(rows, folder / f"{file}.parquet")
    return count * len(ROWS)


def columns(path: Path, count: int) -> int:
    pq.write_table(pa.table({f"c{column}": ROWS["x"] for column in range(count)}), path)
    return len(ROWS)


def row_groups(path: Path, count: int) -> int:
    pq.write_table(pa.concat_tables([ROWS] * count), path, row_group_size=len(ROWS))
    return count * len(ROWS)


def dictionary_deltas(path: Path, count: int) -> int:
    added = 1000
    words = pa.array(f"word {word}" for word in range(count * added))
    schema = pa.schema({"word": pa.dictionary(pa.int32(), pa.string())})
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_stream(path, schema, options=options) as writer:
        for end in range(added, len(words) + 1, added):
            keys = pa.array(range(end - added, end), pa.int32())
            writer.write(
                pa.record_batch([pa.DictionaryArray.from_arrays(keys, words[:end])], schema)
            )
    return len(words)


# Each writes a dataset of that many parts, and gives its rows. The number is the smaller size.
CASES: list[tuple[Callable[[Path, int], int], int]] = [
    (files, 1000),
    (columns, 2000),
    (row_groups, 1000),
    (dictionary_deltas, 60),
]


def median_seconds(write: Callable[[Path, int], int], count: int, runs: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path, seconds = Path(folder, "data"), []
        rows = write(path, count)
        for _ in range(runs + 1):
            start = time.perf_counter()
            table = pinframe.load(path)
            seconds.append(time.perf_counter() - start)
            if len(table) != rows:
                raise SystemExit(f"{write.__name__} gave {len(table)} of {rows} rows")
    return statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="timed runs, after one that is not")
    runs = parser.parse_args().runs
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    for write, count in CASES:
        counts = [count, 10 * count]
        small, large = (median_seconds(write, it, runs) for it in counts)
        result = {"case": write.__name__, "counts": counts, "seconds": [small, large]}
        device = str(pinframe.default_device())
        print(json.dumps(result | {"ratio": large / small, "device": device}), flush=True)


if __name__ == "__main__":
    main()
