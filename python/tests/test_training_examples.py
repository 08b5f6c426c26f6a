"""The training examples, as whole programs at tiny sizes."""

import os
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

torch = pytest.importorskip("torch")

FILES, FILE_ROWS, BATCH_SIZE, BUDGET_MB = 5, 60_001, 2048, 16
ROWS = FILES * FILE_ROWS
SMALL = ["--width", 16, "--batch-size", BATCH_SIZE, "--budget-mb", BUDGET_MB]
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"),
    *("--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
]

# This runs an example as it is, and saves the first feature of each row that reaches PyTorch.
RECORDER = """
import os, runpy, sys
import numpy, torch

folder, sys.argv = os.path.dirname(sys.argv[0]), sys.argv[1:]
seen, from_dlpack = [], torch.from_dlpack

def record(source):
    tensor = from_dlpack(source)
    if tensor.ndim == 2:
        seen.append(tensor[:, 0].cpu().numpy().copy())
    return tensor

torch.from_dlpack = record
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
numpy.save(f"{folder}/rank-{os.environ.get('RANK', 0)}.npy", numpy.concatenate(seen))
"""


def python(*arguments):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | settings
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_learns_and_reports(output, epochs):
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", output)]
    assert len(losses) == epochs and losses[-1] < 0.8 * losses[0], output
    shares = [float(share) for share in re.findall(r"waited for data (\S+)%", output)]
    assert len(shares) == epochs + 1 and all(0 <= share <= 100 for share in shares), output


@pytest.fixture(scope="module")
def trips(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic") / "trips"
    maker = root / "examples/make_training_data.py"
    python(maker, "trips", folder, "--files", FILES, "--rows", FILE_ROWS)
    assert pq.read_table(folder).nbytes > BUDGET_MB * 10**6
    return folder


@pytest.fixture
def train_on_numbered_trips(root, trips, tmp_path):
    """Trains where a trip's distance is its number, and returns the numbers that each rank saw."""
    table = pq.read_table(trips)
    table = table.set_column(0, "trip_distance", pa.array(np.arange(ROWS, dtype=float)))
    folder, recorder = tmp_path / "numbered", tmp_path / "recorder.py"
    folder.mkdir()
    for index, rows in enumerate([table[:1000], table[1000:100_000], table[100_000:]]):
        pq.write_table(rows, folder / f"{index}.parquet", row_group_size=25_000)
    recorder.write_text(RECORDER)

    def train(*options, ranks=1):
        launcher = TORCHRUN if ranks == 2 else []
        python(*launcher, recorder, root / "examples/train_parquet.py", folder, *SMALL, *options)
        return [np.load(tmp_path / f"rank-{rank}.npy") for rank in range(ranks)]

    return train


def test_the_loss_on_trips_falls(root, trips):
    output = python(root / "examples/train_parquet.py", trips, *SMALL, "--epochs", 3)
    assert_learns_and_reports(output, epochs=3)


def test_the_loss_on_images_falls(root, tmp_path):
    pytest.importorskip("h5py")
    file = tmp_path / "images.h5"
    python(root / "examples/make_training_data.py", "images", file, "--count", 1000)
    small = ["--width", 8, "--batch-size", 32, "--window-mb", 1, "--epochs", 3]
    assert_learns_and_reports(python(root / "examples/train_images.py", file, *small), epochs=3)


def test_two_ranks_see_every_row_once_across_a_stop(train_on_numbered_trips, tmp_path):
    options = ["--epochs", 1, "--checkpoint", tmp_path / "tips.pt"]
    before = train_on_numbered_trips(*options, "--stop-after", 30, ranks=2)
    after = train_on_numbered_trips(*options, ranks=2)
    assert [len(rows) for rows in before] == [30 * BATCH_SIZE] * 2
    assert abs(len(after[0]) - len(after[1])) <= 1
    np.testing.assert_array_equal(np.sort(np.concatenate(before + after)), np.arange(ROWS))


def test_a_resumed_run_ends_as_an_unbroken_one(train_on_numbered_trips, tmp_path, device):
    whole, broken = tmp_path / "whole.pt", tmp_path / "broken.pt"
    [expected] = train_on_numbered_trips("--epochs", 2, "--checkpoint", whole)
    options = ["--epochs", 2, "--checkpoint", broken, "--save-every", 40]
    [before] = train_on_numbered_trips(*options, "--stop-after", 70)
    [after] = train_on_numbered_trips(*options)
    assert (len(before), len(expected)) == (70 * BATCH_SIZE, 2 * ROWS)
    np.testing.assert_array_equal(np.concatenate([before, after]), expected)

    # A GPU need not add in the same order twice. One step moves a weight by up to about 1e-3.
    tolerance = 1e-4 if device.is_gpu else 0
    weights = [torch.load(path, map_location="cpu")["model"] for path in (broken, whole)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
