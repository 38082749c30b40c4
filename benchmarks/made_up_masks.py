"""Segmentation of what no data set at hand has: thin structures, and a full-size CT.

    python benchmarks/made_up_masks.py vessels [--image-size 336]
    python benchmarks/made_up_masks.py ct

`vessels` gives three sites 20 pictures each of branching lines, 1 to 5 pixels wide in 576, under
their own tints. `ct` trains briefly on three volumes of 512 x 512 x 500, to measure memory.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

import unskew

SIDE = 576
TINTS = {"red": (190, 80, 50), "orange": (200, 130, 60), "dim": (110, 60, 45)}


def tree(rng: np.random.Generator) -> np.ndarray:
    mask = Image.new("L", (SIDE, SIDE))
    root = rng.uniform(0.3, 0.7, 2) * SIDE
    tips = [(root, angle, 5) for angle in rng.uniform(0, 2 * np.pi, 5)]
    while tips:
        start, angle, width = tips.pop()
        angles = angle + rng.normal(0, 0.15, 10).cumsum()
        points = start + 7 * np.c_[np.cos(angles), np.sin(angles)].cumsum(0)
        ImageDraw.Draw(mask).line([*start, *points.ravel()], 255, width)
        if width > 1:
            tips += [(points[-1], angles[-1] + turn, width - 1) for turn in (-0.5, 0.5)]
    return np.asarray(mask)


def vessels(root: Path) -> None:
    rng = np.random.default_rng(0)
    for site, tint in TINTS.items():
        for folder in ("images", "masks"):
            (root / site / folder).mkdir(parents=True)
        for number in range(20):
            mask, clouds = tree(rng), gaussian_filter(rng.normal(0, 2, (SIDE, SIDE)), 6)
            light = 1 + clouds - 0.3 * gaussian_filter(mask / 255, 0.8)
            pixels = light[..., None] * tint + rng.normal(0, 5, (SIDE, SIDE, 3))
            for folder, values in {"images": pixels.clip(0, 255), "masks": mask}.items():
                Image.fromarray(values.astype(np.uint8)).save(
                    root / site / folder / f"{number}.png"
                )


def ct(root: Path) -> None:
    rng, (x, y, z) = np.random.default_rng(0), np.ogrid[-256:256, -256:256, -250:250]
    for split in ("train", "val", "test"):
        mask = (x - rng.integers(60)) ** 2 + y**2 + z**2 < 80**2
        values = rng.integers(40, size=mask.shape, dtype=np.int16) + np.int16(150) * mask
        values[(x**2 + y**2 > 220**2)[..., 0]] = -1000
        for folder, each in {"images": values, "masks": mask.astype(np.uint8)}.items():
            (root / split / folder).mkdir(parents=True)
            image = nibabel.Nifti1Image(each, np.diag([0.8, 0.8, 1, 1]))
            image.to_filename(root / split / folder / f"{split}.nii")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", choices=["vessels", "ct"])
    parser.add_argument("--image-size", type=int)
    given = parser.parse_args()
    is_ct = given.data == "ct"
    with tempfile.TemporaryDirectory() as name:
        data, began = Path(name, "data"), time.monotonic()
        # In a process of its own, so that its memory does not count.
        maker = multiprocessing.Process(target=ct if is_ct else vessels, args=(data,))
        maker.start()
        maker.join()
        brief = {"rounds": 1, "local_steps": 20, "diagnostics": False} if is_ct else {}
        run = unskew.train(
            data, out=Path(name, "run"), image_size=given.image_size, workers=1, **brief
        )
        if is_ct:
            print(*unskew.predict(run, data / "test/images", out=Path(name, "outlines")))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"Side {run.input_shape[-1]}, Dice {run.results['dice']}")
    print(f"{time.monotonic() - began:.0f} s, and {peak:.1f} GB")


if __name__ == "__main__":
    main()
