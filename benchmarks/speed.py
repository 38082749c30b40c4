"""Seconds per round of unskew against a plain PyTorch loop, timed in turns in one process.

    python benchmarks/speed.py [--device cuda] [--backbones tiny small cnn]

The work: 20 clients of 320 images (3x32x32), batch 32, one local epoch, every client each round,
SGD, aggregation included and evaluation left out. Run it on an otherwise idle machine.
"""

import argparse
import statistics
import tempfile
import time
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import unskew
from unskew.encoders.backbones import small

CLIENTS, IMAGES, BATCH, CLASSES, LR = 20, 320, 32, 10, 0.01
WARM_UP = 2

Data = dict[str, tuple[np.ndarray, np.ndarray]]


def plain_network(backbone: str) -> nn.Module:
    """The same networks, as one would write them by hand."""
    if backbone == "small":
        return nn.Sequential(small((32, 32, 3), 1), nn.Linear(160, CLASSES))
    if backbone == "tiny":
        return nn.Sequential(
            *(nn.Conv2d(3, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU()),
            *(nn.Conv2d(6, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(1024, 32), nn.Linear(32, CLASSES)),
        )
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1600, 512), nn.ReLU(), nn.Linear(512, CLASSES)),
    )


def clients(count: int) -> Data:
    rng = np.random.default_rng(0)
    return {
        f"client-{k:03}": (
            rng.integers(256, size=(IMAGES, 32, 32, 3), dtype=np.uint8),
            rng.integers(CLASSES, size=IMAGES),
        )
        for k in range(count)
    }


def as_tensors(x: np.ndarray, y: np.ndarray, device: str = "cpu") -> list[torch.Tensor]:
    images = (torch.from_numpy(x).permute(0, 3, 1, 2) / 255).contiguous()
    return [images.to(device), torch.from_numpy(y).to(device)]


def train_one_epoch(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    optimiser = torch.optim.SGD(model.parameters(), LR)
    for index in torch.randperm(len(x), device=x.device).split(BATCH):
        optimiser.zero_grad()
        F.cross_entropy(model(x[index]), y[index]).backward()
        optimiser.step()


def plain_loop(data: Data, backbone: str, rounds: int, device: str) -> list[float]:
    """FedAvg on all cores, one client after another, with the data in memory as floats."""
    tensors = [as_tensors(x, y, device) for x, y in data.values()]
    model = plain_network(backbone).to(device)
    server = {name: value.clone() for name, value in model.state_dict().items()}
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        total = {name: torch.zeros_like(value) for name, value in server.items()}
        for x, y in tensors:
            model.load_state_dict(server)
            train_one_epoch(model, x, y)
            for name, value in model.state_dict().items():
                total[name] += value
        server = {name: (value / len(data)).to(value.dtype) for name, value in total.items()}
        if device != "cpu":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return seconds[WARM_UP:]


def ours(data: Data, backbone: str, rounds: int, device: str, method: str) -> list[float]:
    with tempfile.TemporaryDirectory() as out:
        run = unskew.train(
            data,
            out=out,
            method=method,
            backbone=backbone,
            rounds=rounds,
            device=device,
            batch_size=BATCH,
            lr=LR,
            momentum=0,
            weight_decay=0,
            augment=[],
            restyle=False,
            validation_share=0,
            test_share=0,
            diagnostics=False,
        )
        return [record["seconds"] for record in run.history[WARM_UP:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backbones", nargs="+", default=["tiny", "small", "cnn"])
    parser.add_argument("--turns", type=int, default=2, help="times that each contender runs")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)

    data = clients(CLIENTS)
    print("backbone  plain loop  fedavg  speed-up     dfl  dfl/fedavg   (median seconds per round)")
    for backbone in arguments.backbones:
        work = (data, backbone, WARM_UP + (8 if backbone == "tiny" else 2), arguments.device)
        timings: list[list[float]] = [[], [], []]
        for _ in range(arguments.turns):
            timings[0] += plain_loop(*work)
            timings[1] += ours(*work, "fedavg")
            timings[2] += ours(*work, "dfl")
        plain, fedavg, dfl = map(statistics.median, timings)
        print(
            f"{backbone:8}  {plain:10.3f}  {fedavg:6.3f}  {plain / fedavg:8.2f}  {dfl:6.3f}  "
            f"{dfl / fedavg:10.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
