"""Score a Parquet file with a PyTorch model in batches, and write each score beside its row's keys.

It needs PyTorch and pyarrow. Run it from the repository's root:

    python recipes/python/score_with_pytorch.py
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import nn

import pinframe

FLIGHTS = "datasets/flights.parquet"
KEYS = ["time_hour", "carrier", "flight"]
FEATURES = ["dep_delay", "distance", "hour"]


def make_model() -> nn.Module:
    """Return an untrained model. Load your own here."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(len(FEATURES), 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))


def scored_batches(source: str, model: nn.Module) -> Iterator[pinframe.Table]:
    device = pinframe.default_device()
    model = model.to(device.info.selector if device.is_gpu else "cpu").eval()
    # This file is small, and so are its batches. For a large one, leave `batch_bytes` out.
    for batch in pinframe.load_batches(source, columns=KEYS + FEATURES, batch_bytes=2 << 20):
        features = torch.from_dlpack(batch[FEATURES].matrix("float32", fill=0, lossy=True))
        with torch.inference_mode():
            scores = model(features)
        yield batch[KEYS].with_column("score", scores)


def write_parquet(batches: Iterator[pinframe.Table], path: Path) -> None:
    first = next(batches).to_arrow()
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for batch in batches:
            writer.write_table(batch.to_arrow())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scores.parquet")
        write_parquet(scored_batches(FLIGHTS, make_model()), path)
        written = pq.read_table(path)
    print(f"wrote {written.num_rows:,} rows of {', '.join(written.column_names)}")

    # Check the file against the same model on the CPU.
    flights = pq.read_table(FLIGHTS)
    features = np.column_stack([flights[name].fill_null(0) for name in FEATURES])
    with torch.inference_mode():
        expected = make_model()(torch.tensor(features, dtype=torch.float32))
    assert written.select(KEYS).equals(flights.select(KEYS))
    np.testing.assert_allclose(written["score"], expected, rtol=1e-4, atol=1e-3)


if __name__ == "__main__":
    main()
