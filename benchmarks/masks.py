"""Segmentation with no flags, against training alone, at a new site, and against a U-Net.

    python benchmarks/masks.py DATA_FOLDER polyps [--splits 0 1 2] [--runs dfl local new]
    python benchmarks/masks.py DATA_FOLDER hippocampus
    python benchmarks/masks.py DATA_FOLDER unet [--minutes 20]    # it needs MONAI

DATA_FOLDER holds polyps/manifest.csv and volumes/hippocampus/. The decoder was designed on the
polyps that split 0 does not test. The hippocampus has one real site, so it is dealt to three
simulated ones, each with its own curve and scale of intensities. Rows go to results/masks.csv.
"""

import argparse
import csv
import resource
import tempfile
import time
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import torch

import unskew

RESULTS = Path(__file__).parent / "results" / "masks.csv"
LARGE = ("kvasir", "clinicdb", "colondb")
INTENSITIES = {"plain": (1.0, 1.0), "dark": (2.0, 30.0), "pale": (0.5, 0.01)}
"""A power and a factor."""


def record(*row) -> None:
    is_new = not RESULTS.exists()
    with RESULTS.open("a", newline="") as file:
        header = [["data", "split", "model", "site", "dice", "hd95"]] * is_new
        csv.writer(file, lineterminator="\n").writerows([*header, row])
    print(*row, flush=True)


def rounded(scores: dict) -> list[float]:
    return [round(scores["dice"], 4), round(scores["hd95"], 2)]


def manifest(root: Path) -> pd.DataFrame:
    rows = pd.read_csv(root / "polyps/manifest.csv")
    return rows.assign(
        **{c: [str(root / "polyps" / p) for p in rows[c]] for c in ("image", "mask")}
    )


def in_splits(rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """With the splits that `train` makes."""
    from unskew.config.data import DataSettings
    from unskew.data import load_federation

    settings = DataSettings(task="segmentation", split_seed=seed, validation_share=0.1)
    sites = load_federation(rows, settings).clients.values()
    splits = {name: split for c in sites for split, e in c.splits().items() for name in e.names}
    return rows.assign(split=rows["image"].map(splits))


def polyps(root: Path, seed: int, name: str, out: Path, **settings) -> None:
    rows, settings = manifest(root), settings | {"seed": seed, "split_seed": seed}
    if name != "new":
        began = time.monotonic()
        run = unskew.train(rows, out=out, method=name, **settings)
        peak = max(resource.getrusage(who).ru_maxrss for who in (0, -1)) / 1e6
        print(f"{time.monotonic() - began:.0f} s, and {peak:.1f} GB in the largest process")
        for site, scores in run.results["clients"].items():
            record("polyps", seed, name, site, *rounded(scores))
            if scores["shared"]:
                record("polyps", seed, "shared", site, *rounded(scores["shared"]))
        return
    rows = in_splits(rows, seed)
    for site in LARGE:
        others = rows.query("site != @site and split != 'test'")
        run = unskew.train(others, out=out / site, method="fedavg", diagnostics=False, **settings)
        scores = unskew.evaluate(run, rows.query("site == @site and split == 'test'"))
        record("polyps", seed, name, site, *rounded(scores["mean"]))


def hippocampus(root: Path, seed: int, out: Path, **settings) -> None:
    source = root / "volumes/hippocampus"
    for number, file in enumerate(sorted((source / "images").glob("*.nii.gz"))):
        site, (power, factor) = [*INTENSITIES.items()][number % len(INTENSITIES)]
        image, mask = nibabel.load(file), source / "masks" / file.name
        values = factor * image.get_fdata(dtype=np.float32).clip(0) ** power
        for folder in ("images", "masks"):
            (out / "data" / site / folder).mkdir(parents=True, exist_ok=True)
        nibabel.Nifti1Image(values, image.affine).to_filename(
            out / "data" / site / "images" / file.name
        )
        (out / "data" / site / "masks" / file.name).symlink_to(mask)
    for name, class_map in {"whole": {"2": "1"}, "two parts": None}.items():
        run = unskew.train(
            out / "data", out=out / name, class_map=class_map, split_seed=seed, **settings
        )
        for site, scores in run.results["clients"].items():
            record("hippocampus", seed, name, site, *rounded(scores))


def unet(root: Path, seed: int, minutes: float) -> None:
    """MONAI's usual U-Net on the pooled images at 176 px, with the same splits."""
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet
    from PIL import Image

    rows, began = in_splits(manifest(root), seed), time.monotonic()

    def read(paths, mode: str) -> torch.Tensor:
        pictures = [np.atleast_3d(Image.open(p).convert(mode).resize((176, 176))) for p in paths]
        return torch.tensor(np.stack(pictures)).movedim(-1, 1)

    def said(model, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, torch.cpu.get_capabilities()["avx512_bf16"]):
            return model(x / 64 - 1.7).float()

    train = rows[rows["split"] == "train"]
    x, y = read(train["image"], "RGB"), read(train["mask"], "L") > 127
    torch.manual_seed(seed)
    model = UNet(2, 3, 1, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")
    optimiser, loss = torch.optim.AdamW(model.parameters(), 2e-3), DiceCELoss(sigmoid=True)
    while (done := (time.monotonic() - began) / 60 / minutes) < 1:
        optimiser.param_groups[0]["lr"] = 2e-3 * min(1, 3 * (1 - done))
        batch, flips = torch.randint(len(x), (16,)), [d for d in (2, 3) if torch.rand(()) < 0.5]
        brightness = 0.8 + 0.4 * torch.rand(16, 3, 1, 1)
        loss(
            said(model, x[batch].flip(flips) * brightness), y[batch].flip(flips).float()
        ).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval().requires_grad_(False)
    for site, test in rows[rows["split"] == "test"].groupby("site"):
        found, held = said(model, read(test["image"], "RGB")) > 0, read(test["mask"], "L") > 127
        dice = 2 * (found & held).sum((1, 2, 3)) / (found.sum((1, 2, 3)) + held.sum((1, 2, 3)))
        record(
            "polyps", seed, f"unet in {minutes:g} minutes", site, round(float(dice.mean()), 4), ""
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("data", choices=["polyps", "hippocampus", "unet"])
    parser.add_argument("--splits", type=int, nargs="+", default=[0])
    parser.add_argument("--runs", nargs="+", default=["dfl", "local", "new"])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--workers", type=int)
    given = parser.parse_args()
    warnings.simplefilter("ignore", unskew.UnskewWarning)
    root = given.root.resolve()
    for seed in given.splits:
        with tempfile.TemporaryDirectory() as folder:
            if given.data == "unet":
                unet(root, seed, given.minutes)
            elif given.data == "hippocampus":
                hippocampus(root, seed, Path(folder), workers=given.workers)
            else:
                for name in given.runs:
                    polyps(root, seed, name, Path(folder) / name, workers=given.workers)


if __name__ == "__main__":
    main()
