"""Small generated sites, and ways to call the product on them."""

import csv
import io

import numpy as np
from PIL import Image
from typer.testing import CliRunner

import unskew
from unskew.cli import app

CLASSES = ("benign", "malignant")


def images(count, seed, brightness=0, side=16):
    """Noisy images that are brighter in the top half (class 0) or the bottom half (class 1)."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 2
    lit = (np.arange(side) >= side // 2) == y[:, None]
    x = rng.normal(60 + brightness + 30 * lit[:, :, None, None], 25, (count, side, side, 3))
    return x.clip(0, 255).astype(np.uint8), np.array(CLASSES)[y]


def vectors(count, seed, offset=0.0):
    """Four features, of which the first tells the class nine times in ten."""
    rng = np.random.default_rng(seed)
    y = np.arange(count) % 2
    x = rng.normal(offset, 1, (count, 4)) + np.outer(y, [2.6, 0, 0, 0])
    return x.astype(np.float32), y


def write_site(folder, x, y):
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / label / f"{index:04}.png")
    return folder


def train(source, out, **settings):
    quick = {"rounds": 2, "workers": 1, "threads": 1, "diagnostics": False, "device": "cpu"}
    return unskew.train(source, out=out, **quick | settings)


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def stdout(*words):
    result = command(*words)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def probabilities(rows):
    return np.array([[float(v) for k, v in row.items() if k.startswith("p_")] for row in rows])


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
