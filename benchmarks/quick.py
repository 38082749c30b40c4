"""Seconds from image folders to each site's model, and to predictions, against plain scripts.

    python benchmarks/quick.py SITES [--images 1200] [--megapixels 12] [--avx2] [--turns 1]

SITES is SITE/CLASS/ folders such as PACS, of which an even sample is taken. With --megapixels, the
sample is first enlarged to JPEG files of that size. Each contender is a new process with an empty
cache, so its imports count. With --avx2, PyTorch is held to those instructions, as on an older
processor, and so to float32. ONNX Runtime is not, so add --no-predict. Run it on an idle machine.

- train: `unskew train`, against timm, a DataLoader, float32 and scikit-learn.
- predict: `unskew.predict`, against ONNX Runtime on the exported model with a Pillow loop.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, BATCH = 128, 64
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def plain_train(sites: str, run: str) -> None:
    import timm
    import torch
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from torchvision import datasets, transforms

    network = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    resize = transforms.Resize((SIDE, SIDE), transforms.InterpolationMode.BICUBIC)
    scale = transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    steps = transforms.Compose([resize, transforms.ToTensor(), scale])
    for site in sorted(Path(sites).iterdir()):
        images = datasets.ImageFolder(site, steps)
        loader = torch.utils.data.DataLoader(images, BATCH, num_workers=os.cpu_count())
        with torch.no_grad():
            features = torch.cat([network(x) for x, _ in loader])
        LinearDiscriminantAnalysis("lsqr", shrinkage=0.3).fit(features, images.targets)


def our_train(sites: str, run: str) -> None:
    import unskew

    older = {"feature_precision": "float32"} if AVX2.items() <= os.environ.items() else {}
    unskew.train(sites, out=run, diagnostics=False, overwrite=True, **older)


def export(sites: str, run: str) -> None:
    import unskew

    unskew.export(run, out=f"{run}.onnx", overwrite=True)


def plain_predict(sites: str, run: str) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session, files = onnxruntime.InferenceSession(f"{run}.onnx"), sorted(Path(sites).rglob("*.jpg"))
    for start in range(0, len(files), BATCH):
        images = [Image.open(file).convert("RGB") for file in files[start : start + BATCH]]
        x = np.stack([image.resize((SIDE, SIDE), Image.Resampling.BICUBIC) for image in images])
        session.run(None, {"input": x})


def our_predict(sites: str, run: str) -> None:
    import unskew

    list(unskew.predict(run, sites))


def write_sample(source: Path, sites: Path, count: int, megapixels: float | None) -> None:
    files = sorted(source.glob("*/*/*"))

    def write(number: int) -> None:
        file, rng = files[number], np.random.default_rng(number)
        image = Image.open(file).convert("RGB")
        if megapixels:  # with a sensor's noise, or the file would be far smaller than a camera's
            height = round((megapixels * 750_000) ** 0.5)
            pixels = np.asarray(image.resize((height * 4 // 3, height))).clip(0, 247)
            image = Image.fromarray(
                pixels + rng.integers(8, size=(*pixels.shape[:2], 1), dtype="B")
            )
        target = (sites / file.relative_to(source)).with_suffix(".jpg")
        target.parent.mkdir(parents=True, exist_ok=True)
        image.save(target, quality=90)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(write, np.unique(np.linspace(0, len(files) - 1, count).astype(int))))


def seconds(step: str, scratch: Path) -> float:
    call = f"import quick, sys; quick.{step}(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-W", "ignore", "-c", call, scratch / "sites", scratch / "run"]
        environment, began = os.environ | {"UNSKEW_CACHE": cache}, time.perf_counter()
        subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sites", type=Path)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--megapixels", type=float)
    parser.add_argument("--turns", type=int, default=3, help="times that each contender runs")
    parser.add_argument("--no-predict", action="store_true")
    parser.add_argument("--avx2", action="store_true")
    arguments = parser.parse_args()
    os.environ |= AVX2 if arguments.avx2 else {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        write_sample(arguments.sites, scratch / "sites", arguments.images, arguments.megapixels)
        for work in ["train"] if arguments.no_predict else ["train", "predict"]:
            if work == "predict":
                seconds("export", scratch)
            turns = [
                (seconds(f"plain_{work}", scratch), seconds(f"our_{work}", scratch))
                for _ in range(arguments.turns)
            ]
            plain, ours = map(statistics.median, zip(*turns, strict=True))
            print(f"{work}: plain {plain:.1f} s, unskew {ours:.1f} s, speed-up {plain / ours:.2f}")


if __name__ == "__main__":
    main()
