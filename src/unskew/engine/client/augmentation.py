"""Random changes to training inputs, drawn for a whole round at once."""

import math
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.data import Examples
from unskew.engine.client.inputs import Hardware, chunks
from unskew.tensors import Tensors

MOST_SHIFT = 1 / 12
MOST_ROTATION = math.radians(30)
STYLE_FLOOR = 0.02
"""Added to each deviation, so that a flat channel's noise is not blown up."""


def draw_motions(
    kinds: Collection[str], shape: tuple[int, ...], side: int, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Affine maps (*shape, 2, 3) from centred output pixels (row, column, 1) to input pixels."""
    reach = round(side * MOST_SHIFT) * ("shift" in kinds)
    down, right = rng.integers(-reach, reach + 1, (2, *shape)) + (side - 1) / 2
    mirror = rng.choice([1, -1 if "flip" in kinds else 1], shape)
    angle = rng.uniform(-1, 1, shape) * MOST_ROTATION * ("rotate" in kinds)
    cos, sin = np.cos(angle), np.sin(angle)
    maps = np.stack([cos, -sin * mirror, down, sin, cos * mirror, right], axis=-1)
    return maps.reshape(*shape, 2, 3).astype(np.float32)


def move(images: Tensor, motions: Tensor) -> Tensor:
    """Apply affine maps to uint8 (N, H, W, 3) images: nearest pixel, edges repeated."""
    count, side = images.shape[:2]
    line = torch.arange(side, device=images.device) - (side - 1) / 2
    by_row, by_column, offset = motions[..., None, None].unbind(2)
    source = (by_row * line[:, None] + offset + by_column * line).round_().clamp_(0, side - 1)
    pixel = source[:, 1].add_(source[:, 0], alpha=side).int().flatten(1)
    pixel += side * side * torch.arange(count, device=images.device, dtype=torch.int32)[:, None]
    return images.view(-1, 3).index_select(0, pixel.view(-1)).view_as(images)


def measure_style(examples: Examples, hardware: Hardware) -> Tensors:
    """The mean and deviation of each colour channel, or of each column of vectors."""
    moments = [
        (len(x), *torch.var_mean(x.transpose(0, 1).flatten(1).double(), dim=1, correction=0))
        for x in chunks(examples, hardware)
    ]
    mean = sum(n * m for n, _, m in moments) / len(examples)
    variance = sum(n * (v + (m - mean) ** 2) for n, v, m in moments) / len(examples)
    style = {"mean": torch.as_tensor(mean), "deviation": torch.as_tensor(variance).sqrt()}
    return {name: value.float().cpu() for name, value in style.items()}


def style_changes(own: Tensors, others: Tensors) -> tuple[Tensor, Tensor]:
    """A scale and a shift per style, which give inputs that style's mean and deviation."""
    scale = (others["deviation"] + STYLE_FLOOR) / (own["deviation"] + STYLE_FLOOR)
    return scale, others["mean"] - own["mean"] * scale
