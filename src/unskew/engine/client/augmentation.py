"""Random changes to training inputs, drawn for a whole round at once."""

import math
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.data import Examples
from unskew.engine.client.inputs import Hardware, chunks
from unskew.errors import InputError
from unskew.methods.styles import STYLE_FLOOR
from unskew.tensors import Tensors, Transform

MOST_SHIFT = 1 / 12
MOST_ROTATION = math.radians(30)
MOST_COLOUR, MOST_CAST = 0.3, 0.1
"""Of brightness, contrast and saturation, and of each channel on its own."""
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


def draw_colours(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
    """Affine maps (*shape, 4, 3) from a pixel (red, green, blue, 1) to its new colour."""
    brightness, contrast, saturation = 1 + MOST_COLOUR * rng.uniform(-1, 1, (3, *shape, 1, 1))
    gains = brightness * (1 + MOST_CAST * rng.uniform(-1, 1, (*shape, 1, 3)))
    mix = contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA[:, None])
    offset = np.broadcast_to((1 - contrast) * 127.5, gains.shape)
    return np.asarray(np.concatenate([mix, offset], -2) * gains, np.float32)


def recolour(images: Tensor, colours: Tensor) -> Tensor:
    pixels = torch.baddbmm(colours[:, 3:], images.flatten(1, 2).float(), colours[:, :3])
    return _as_bytes(pixels).view_as(images)


def transformed(inputs: Tensor, transform: Transform) -> Tensor:
    """A user's function gets one input at a time, on the CPU, as the network would get it."""
    is_image = inputs.ndim == 4
    given = inputs.cpu().movedim(-1, 1) / 255 if is_image else inputs.cpu().clone()
    try:
        changed = [transform(each) for each in given]
    except Exception as error:
        raise InputError(
            f"The transform fails on a tensor of shape {tuple(given.shape[1:])}: {error!r}"
        ) from error
    for each in changed:
        if not (
            isinstance(each, Tensor) and each.shape == given.shape[1:] and each.is_floating_point()
        ):
            found = (
                f"{each.dtype} {tuple(each.shape)}"
                if isinstance(each, Tensor)
                else type(each).__name__
            )
            raise InputError(
                f"The transform must give floats of shape {tuple(given.shape[1:])}, not {found}."
            )
    x = torch.stack(changed).detach()
    if is_image and not -0.5 <= x.mean() <= 1.5:
        raise InputError("The transform must keep images between 0 and 1. Do not normalise in it.")
    return (_as_bytes(255 * x.movedim(1, -1)).contiguous() if is_image else x).to(inputs)


def _as_bytes(pixels: Tensor) -> Tensor:
    return pixels.round().clamp(0, 255).to(torch.uint8)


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
