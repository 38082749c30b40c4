"""Seconds from image files to a frozen trunk's features, against a plain script, in turns.

    python benchmarks/features.py [--device cuda] [--images 10000]

The work: JPEG files of 227 px, as in PACS, through ResNet-18 at 128 px, from an empty cache. The
weights are random, which costs the same and needs no download. Run it on an idle machine.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

from unskew.config.data import DataSettings
from unskew.config.settings import Settings
from unskew.data import load_federation
from unskew.encoders.pretrained import timm_backbone
from unskew.engine.client.features import embed
from unskew.engine.client.inputs import Hardware
from unskew.engine.simulation.executors import cores

SIDE, STORED_SIDE, BATCH = 128, 227, 256


def write_images(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        path = root / f"site-{number % 4}" / f"class-{number % 7}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8))
        coarse.resize((STORED_SIDE, STORED_SIDE), Image.Resampling.BICUBIC).save(path)


@torch.no_grad()
def plain_script(root: Path, trunk: torch.nn.Module, device: str) -> None:
    """A DataLoader with a worker for each core, and float32."""
    resize = transforms.Resize((SIDE, SIDE), transforms.InterpolationMode.BICUBIC)
    images = datasets.ImageFolder(root, transforms.Compose([resize, transforms.ToTensor()]))
    loader = torch.utils.data.DataLoader(images, BATCH, num_workers=cores())
    torch.cat([trunk(x.to(device)).cpu() for x, _ in loader])


def ours(root: Path, trunk: torch.nn.Module, device: str) -> None:
    with tempfile.TemporaryDirectory() as os.environ["UNSKEW_CACHE"]:
        federation = load_federation(root, DataSettings(image_size=SIDE), interpolation="bicubic")
        embed(
            federation,
            trunk,
            Hardware.for_trunk(Settings(device=device, feature_precision="bfloat16")),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=3, help="times that each contender runs")
    arguments = parser.parse_args()

    trunk = timm_backbone("resnet18", SIDE, False, None).eval().to(arguments.device)
    seconds = {plain_script: [], ours: []}
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder), arguments.images)
        for _ in range(arguments.turns):
            for contender, timings in seconds.items():
                began = time.perf_counter()
                contender(Path(folder), trunk, arguments.device)
                timings.append(time.perf_counter() - began)
    plain, unskew = map(statistics.median, seconds.values())
    print(f"plain script {plain:.1f} s, unskew {unskew:.1f} s, speed-up {plain / unskew:.2f}")


if __name__ == "__main__":
    main()
