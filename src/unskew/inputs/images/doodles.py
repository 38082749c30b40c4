"""Pictures of random shapes and strokes. They show how a backbone's features vary."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from unskew.metrics import Array


def doodle(side: int, rng: np.random.Generator) -> Array:
    """Small shapes lie on large ones, which gives the statistics of natural scenes."""
    base, contrast = rng.uniform(40, 230) + rng.normal(0, 30, 3), rng.uniform(20, 100)
    saturation, is_grey = rng.uniform(0.1, 1), rng.random() < 0.25

    def colour() -> tuple[int, ...]:
        rgb = (base + contrast * (saturation * rng.normal(size=3) + rng.normal())).clip(0, 255)
        return tuple(int(rgb.mean() if is_grey else value) for value in rgb)

    picture = Image.new("RGB", (side, side), colour())
    pen, kinds, reach = ImageDraw.Draw(picture), rng.dirichlet([0.5] * 4), rng.uniform(0.12, 0.5)
    sizes = side * 2 ** rng.uniform(-6, -1, int(np.exp(rng.uniform(1, 5.3))))
    for size, kind in zip(np.sort(sizes)[::-1], rng.choice(4, len(sizes), p=kinds), strict=True):
        centre = rng.normal(side / 2, side * reach, 2)
        if kind == 0:
            corners = centre + rng.normal(0, 0.7 * size, (rng.integers(3, 7), 2))
            pen.polygon(corners.ravel().tolist(), colour())
        elif kind == 1:
            angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.6, 12).cumsum()
            path = centre + np.column_stack([np.cos(angles), np.sin(angles)]).cumsum(0) * size / 4
            pen.line(path.ravel().tolist(), colour(), int(rng.integers(1, 4)))
        else:
            half = size * rng.uniform(0.2, 1, 2)
            draw = pen.ellipse if kind == 2 else pen.rectangle
            draw([*(centre - half), *(centre + half)], colour(), colour())
    blurred = np.asarray(picture.filter(ImageFilter.GaussianBlur(rng.exponential(0.6))))
    grain = rng.normal(0, rng.exponential(10), 2 * [2 ** rng.integers(2, 8)]).astype(np.float32)
    texture = np.asarray(Image.fromarray(grain).resize((side, side), Image.Resampling.BICUBIC))
    return np.asarray((blurred + texture[..., None]).clip(0, 255), np.uint8)
