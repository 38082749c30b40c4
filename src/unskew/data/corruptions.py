"""Changes that stand for another camera or scanner. An image is always changed in the same way."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter

from unskew.data.federation import Store
from unskew.inputs.example import Indices
from unskew.randomness import generator

Corruption = Callable[[Image.Image, np.random.Generator], Any]


def _noise(image: Image.Image, rng: np.random.Generator) -> NDArray[Any]:
    return np.asarray(np.asarray(image) + rng.normal(0, 25, (image.height, image.width, 3)))


def _pixelate(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    coarse = image.resize((image.width // 3, image.height // 3), Image.Resampling.BOX)
    return coarse.resize(image.size, Image.Resampling.NEAREST)


def _jpeg(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=10)
    return Image.open(file)


CORRUPTIONS: dict[str, Corruption] = {
    "none": lambda image, _: image,
    "noise": _noise,
    "blur": lambda image, _: image.filter(ImageFilter.GaussianBlur(image.width / 32)),
    "pixelate": _pixelate,
    "jpeg": _jpeg,
    "dark": lambda image, _: np.asarray(image) * 0.4,
    "faded": lambda image, _: np.asarray(image) * 0.4 + 0.6 * 127.5,
    "grey": lambda image, _: ImageEnhance.Color(image).enhance(0),
    "tint": lambda image, _: np.asarray(image) * (1.0, 0.8, 0.5),
}


@dataclass(frozen=True)
class Corrupted:
    """A store whose images are changed as they are read, so that no copy takes up memory."""

    store: Store
    kind: str
    seed: int

    def __getitem__(self, rows: Indices, /) -> NDArray[Any]:
        images = self.store[rows].copy()
        for index, row in enumerate(rows.tolist()):
            rng = generator(self.seed, "corruption", row)
            changed = CORRUPTIONS[self.kind](Image.fromarray(images[index]), rng)
            images[index] = np.asarray(changed).round().clip(0, 255)
        return images
