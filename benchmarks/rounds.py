"""What a round costs under the usual settings. Run it on an otherwise idle machine.

python benchmarks/rounds.py tuned     an epoch of `--preset tuned`, against a plain loop
python benchmarks/rounds.py scratch   `dfl` against FedAvg, with six sites of 600 images
"""

import statistics
import sys
import tempfile
import time
import warnings

import numpy as np
import timm
import torch
import torch.nn.functional as F

import unskew

BATCH, CLASSES, ROUNDS = 32, 7, 4


def sites(count: int, images: int, side: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    rng, shape = np.random.default_rng(0), (images, side, side, 3)
    return {
        f"site-{k}": (rng.integers(256, size=shape, dtype=np.uint8), np.arange(images) % CLASSES)
        for k in range(count)
    }


def timed(data: dict, **settings: object) -> tuple[float, float]:
    """The seconds of a middle round, and of the whole run."""
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        run = unskew.train(data, out=out, device="cpu", diagnostics=False, **settings)
        whole = time.perf_counter() - began
        return statistics.median(record["seconds"] for record in run.history[1:]), whole


def plain_epoch(data: dict, in_bfloat16: bool) -> float:
    """The same layers, with BatchNorm fixed, on all cores and without augmentation."""
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=CLASSES).eval()
    model = model.to(memory_format=torch.channels_last).requires_grad_(False)
    parts = torch.nn.ModuleList([model.layer2, model.layer3, model.layer4, model.fc])
    optimiser, seconds = torch.optim.AdamW(parts.requires_grad_().parameters(), 2e-4), []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for x, y in data.values():
            for index in torch.randperm(len(x)).split(BATCH):
                optimiser.zero_grad()
                with torch.autocast("cpu", torch.bfloat16, in_bfloat16):
                    logits = model(torch.from_numpy(x[index]).permute(0, 3, 1, 2) / 255)
                F.cross_entropy(logits.float(), torch.from_numpy(y[index])).backward()
                optimiser.step()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def tuned() -> None:
    data = sites(2, 320, 128)
    plain = plain_epoch(data, torch.cpu._is_avx512_bf16_supported())
    whole = {"validation_share": 0, "test_share": 0}
    ours = timed(data, preset="tuned", rounds=ROUNDS, local_epochs=1, **whole)[0]
    print(f"plain loop {plain:.2f} s, tuned {ours:.2f} s: {ours / plain:.2f} times as long")


def scratch() -> None:
    data, usual = sites(6, 600, 32), {"backbone": "small", "rounds": ROUNDS}
    first = timed(data, method="fedavg", **usual)
    print("fedavg: {:.2f} s a round, {:.1f} s in all".format(*first))
    for name, changes in {"dfl": {}, "dfl without reestimate": {"reestimate": False}}.items():
        ratios = np.divide(timed(data, method="dfl", **usual | changes), first)
        print("{}: {:.2f} times as long a round, {:.2f} times in all".format(name, *ratios))


if __name__ == "__main__":
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    {"tuned": tuned, "scratch": scratch}[sys.argv[1]]()
