"""Train a small CNN on images in HDF5, which cross to the GPU as bytes and are scaled there.

    python examples/make_training_data.py images images.h5
    python examples/train_images.py images.h5

The file needs two datasets: `images`, of uint8 in the shape (count, height, width, 3), and
`labels`, of integers from zero. Images that fit the window stay on the GPU after the first epoch.
Without a GPU, or with PINFRAME_DEVICE=host, it runs on the CPU.
"""

import argparse
from pathlib import Path

import torch
from gpu_wait import WaitMeter
from torch import nn

import pinframe


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="the HDF5 file")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--width", type=int, default=64, help="channels in the first layer")
    parser.add_argument("--window-mb", type=int, default=1000, help="images shuffled at once")
    return parser.parse_args()


def make_model(width: int, classes: int) -> nn.Module:
    def layer(inputs: int, outputs: int, stride: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        layer(3, width, stride=1),
        layer(width, 2 * width, stride=2),
        layer(2 * width, 4 * width, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, classes),
    )


def train(arguments: argparse.Namespace) -> None:
    data_device = pinframe.Device("auto" if torch.cuda.is_available() else "host")
    device = torch.device(data_device.info.selector if data_device.is_gpu else "cpu")
    if data_device.is_gpu:
        torch.cuda.set_device(device)
    loader = pinframe.DataLoader(
        arguments.file,
        arguments.batch_size,
        shuffle=True,
        drop_last=True,
        tensors={
            # This maps the bytes to floats from -1 to 1.
            "x": pinframe.TensorSpec.column("images", dtype="float32", scale=2 / 255, shift=-1),
            "y": pinframe.TensorSpec.column("labels", dtype="int64"),
        },
        window_bytes=arguments.window_mb * 10**6,
        device=data_device,
    )

    torch.manual_seed(0)
    model = make_model(arguments.width, arguments.classes)
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)

    meter = WaitMeter(device)
    for epoch in range(arguments.epochs):
        # The sum stays on the device, since reading it in each step would stall the GPU.
        loss_sum = torch.zeros((), device=device)
        with meter.epoch():
            for batch in loader:
                x, y = torch.from_dlpack(batch["x"]), torch.from_dlpack(batch["y"])
                with meter.step():
                    # PyTorch names the channels first. This view of the images copies nothing.
                    loss = nn.functional.cross_entropy(model(x.permute(0, 3, 1, 2)), y)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    loss_sum += loss.detach()
        print(f"epoch {epoch}: loss {(loss_sum / len(loader)).item():.4f}, {meter.last_epoch()}")
    print(f"in all: {meter.all_epochs()}")


if __name__ == "__main__":
    train(parse_arguments())
