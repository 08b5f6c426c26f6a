"""Train a model in several processes, each of which gets its own share of the shuffled rows.

It needs PyTorch. Run it from the repository's root, here with two processes:

    torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
        --local-addr 127.0.0.1 recipes/python/train_with_torchrun.py

examples/train_parquet.py adds checkpoints and a memory budget.
"""

import os

import torch
from torch import distributed, nn

import pinframe
from pinframe import col

FLIGHTS = "datasets/flights.parquet"


def join_ranks() -> torch.device:
    """Connect this process to the others, and return the device that it trains on."""
    gpus = 0 if os.environ.get("PINFRAME_DEVICE") == "host" else torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    # NCCL refuses ranks that share a GPU.
    has_own_gpu = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
    distributed.init_process_group("nccl" if has_own_gpu else "gloo")
    return device


def train(device: torch.device) -> None:
    # The loader takes its rank from torch.distributed, so make it after `init_process_group`.
    loader = pinframe.DataLoader(
        FLIGHTS,
        batch_size=4096,
        shuffle=True,
        filter=col("arr_delay").is_not_null(),
        tensors={"x": ["dep_delay", "hour"], "y": ["arr_delay"]},
        dtype="float32",
        lossy=True,  # Most float64 columns must be rounded.
        fill=0,  # Without this, a null feature becomes NaN, and so does the loss.
        device=pinframe.Device(str(device) if device.type == "cuda" else "host"),
    )
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    for epoch in range(3):
        # The totals stay on the device, since reading them in each step would stall the GPU.
        error, rows = torch.zeros((), device=device), torch.tensor(0, device=device)
        for batch in loader:
            x, y = torch.from_dlpack(batch["x"]), torch.from_dlpack(batch["y"])
            loss = nn.functional.l1_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            error += loss.detach() * len(y)
            rows += len(y)
        distributed.all_reduce(error)
        distributed.all_reduce(rows)
        if distributed.get_rank() == 0:
            print(f"epoch {epoch}: {rows:,} rows, off by {error / rows:.1f} minutes on average")

    # Together the ranks took one epoch's rows.
    assert rows == loader.num_rows
    # This holds only for the flights, where the best constant guess is off by 25 minutes.
    assert error / rows < 15


if __name__ == "__main__":
    train(join_ranks())
    distributed.destroy_process_group()
