"""Learn taxi tips from a folder of Parquet that is larger than the device's budget.

    python examples/make_training_data.py trips trips/
    python examples/train_parquet.py trips/

The files need the columns of New York's taxi trips that FEATURES and TARGET name. If the checkpoint
exists, the run goes on from it, even in the middle of an epoch:

    python examples/train_parquet.py trips/ --checkpoint tips.pt --stop-after 500
    python examples/train_parquet.py trips/ --checkpoint tips.pt

Two ranks on this machine share each epoch's rows:

    torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
        --local-addr 127.0.0.1 examples/train_parquet.py trips/

Without a GPU, or with PINFRAME_DEVICE=host, it runs on the CPU.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
from gpu_wait import WaitMeter
from torch import distributed, nn

import pinframe

FEATURES = [
    "trip_distance",
    "fare_amount",
    "extra",
    "tolls_amount",
    "congestion_surcharge",
    "passenger_count",
    "payment_type",
]
TARGET = "tip_amount"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="the Parquet files")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8192, help="rows in one rank's step")
    parser.add_argument("--width", type=int, default=768, help="units in a hidden layer")
    parser.add_argument("--budget-mb", type=int, default=1000, help="pinframe's device memory")
    parser.add_argument("--checkpoint", type=Path, help="the file to save to and resume from")
    parser.add_argument("--save-every", type=int, default=1000, metavar="STEPS")
    parser.add_argument("--stop-after", type=int, metavar="STEPS", help="save and stop early")
    return parser.parse_args()


def join_ranks() -> torch.device:
    """Choose this process's device, and under torchrun connect it to the other ranks."""
    gpus = 0 if os.environ.get("PINFRAME_DEVICE") == "host" else torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
        torch.cuda.set_device(device)
    if "LOCAL_WORLD_SIZE" in os.environ:
        # NCCL refuses ranks that share a GPU.
        has_own_gpu = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
        distributed.init_process_group("nccl" if has_own_gpu else "gloo")
    return device


def make_model(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(len(FEATURES), width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 1),
        nn.Flatten(0),
    )


def save(path: Path, parts: dict[str, Any]) -> None:
    """Replace the checkpoint in one go, so that a crash leaves either the old one or the new."""
    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def restore(path: Path, parts: dict[str, Any]) -> None:
    states = torch.load(path, map_location="cpu")
    for name, part in parts.items():
        part.load_state_dict(states[name])


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    # The loader learns its rank from torch.distributed, so that must have started by now.
    selector = str(device) if device.type == "cuda" else "host"
    data_device = pinframe.Device(selector, device_budget=arguments.budget_mb * 10**6)
    loader = pinframe.DataLoader(
        arguments.folder,
        arguments.batch_size,
        shuffle=True,
        seed=3,
        tensors={"x": FEATURES, "y": TARGET},
        dtype="float32",
        lossy=True,
        fill=0,
        device=data_device,
    )

    torch.manual_seed(0)
    model = make_model(arguments.width).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if arguments.checkpoint and arguments.checkpoint.exists():
        restore(arguments.checkpoint, parts)
    rank = 0
    if distributed.is_initialized():
        rank, model = distributed.get_rank(), nn.parallel.DistributedDataParallel(model)
    # All ranks have the same state, so one checkpoint serves them all.
    checkpoint = arguments.checkpoint if rank == 0 else None

    meter, steps = WaitMeter(device), 0
    while loader.epoch < arguments.epochs and steps != arguments.stop_after:
        epoch, first_step = loader.epoch, steps
        # The sum stays on the device, since reading it in each step would stall the GPU.
        loss_sum = torch.zeros((), device=device)
        with meter.epoch():
            for batch in loader:
                x, y = torch.from_dlpack(batch["x"]), torch.from_dlpack(batch["y"])
                with meter.step():
                    # Real trips have wild outliers, which asinh and this loss both tame.
                    loss = nn.functional.smooth_l1_loss(model(x.asinh()), y)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    loss_sum += loss.detach()
                    steps += 1
                    if checkpoint and steps % arguments.save_every == 0:
                        save(checkpoint, parts)
                if steps == arguments.stop_after:
                    break
        if checkpoint:
            save(checkpoint, parts)
        mean_loss = (loss_sum / (steps - first_step)).item()
        print(f"rank {rank}, epoch {epoch}: loss {mean_loss:.4f}, {meter.last_epoch()}")

    peak_mb = data_device.statistics().device.peak / 10**6
    print(f"rank {rank}, in all: {meter.all_epochs()}")
    print(f"rank {rank}: {loader.num_rows:,} rows took at most {peak_mb:.0f} MB on {selector}")


if __name__ == "__main__":
    train(parse_arguments(), join_ranks())
    if distributed.is_initialized():
        distributed.destroy_process_group()
