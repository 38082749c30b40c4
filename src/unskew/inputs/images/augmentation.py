"""Random changes to training images, drawn for a whole round at once."""

import math
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MOST_SHIFT = 1 / 12
MOST_ROTATION = math.radians(30)
MOST_COLOUR, MOST_CAST = 0.3, 0.1
"""Of brightness, contrast and saturation, and of each channel on its own."""
GREY_SHARE = 0.1
LUMA = np.array([0.299, 0.587, 0.114])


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


def draw_colours(
    kinds: Collection[str], shape: tuple[int, ...], rng: np.random.Generator
) -> NDArray[np.float32]:
    """Affine maps (*shape, 4, 3) from a pixel (red, green, blue, 1) to its new colour."""
    jitters = "colour" in kinds
    changes = jitters * MOST_COLOUR * rng.uniform(-1, 1, (3, *shape, 1, 1))
    brightness, contrast, saturation = 1 + changes
    cast = jitters * MOST_CAST * rng.uniform(-1, 1, (*shape, 1, 3))
    if "grey" in kinds:
        keeps_colour = rng.random((*shape, 1, 1)) >= GREY_SHARE
        saturation, cast = saturation * keeps_colour, cast * keeps_colour
    gains = brightness * (1 + cast)
    mix = contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA[:, None])
    offset = np.broadcast_to((1 - contrast) * 127.5, gains.shape)
    return np.asarray(np.concatenate([mix, offset], -2) * gains, np.float32)


def recolour(images: Tensor, colours: Tensor) -> Tensor:
    pixels = torch.baddbmm(colours[:, 3:], images.flatten(1, 2).float(), colours[:, :3])
    return as_bytes(pixels).view_as(images)


def as_bytes(pixels: Tensor) -> Tensor:
    return pixels.round().clamp(0, 255).to(torch.uint8)
