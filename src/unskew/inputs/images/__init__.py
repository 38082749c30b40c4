"""Pictures, stored as RGB bytes. The other files here read their pixels."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from unskew.config.plugins import NATIVE
from unskew.errors import InputError
from unskew.inputs.example import ExampleInfo
from unskew.inputs.images.augmentation import as_bytes, draw_colours, draw_motions, move, recolour
from unskew.inputs.images.cache import cached_images
from unskew.inputs.images.decoding import decode_files
from unskew.inputs.images.formats import IMAGE_SUFFIXES
from unskew.inputs.images.rescaling import rescale
from unskew.inputs.input import Augmenter, Input
from unskew.inputs.spec import InputSpec
from unskew.metrics import Array

MOST_BYTES_IN_MEMORY = 256 << 20
THUMBNAIL, GRID, PREVIEW = 4, 5, 64


class Images(Input):
    name = "images"
    suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES
    has_pixels = True
    stack_dim = 3  # beside the channels

    def read_files(
        self, paths: Sequence[str], spec: InputSpec, owner: str | None = None
    ) -> tuple[Array, list[ExampleInfo]]:
        pixels, infos = self._read(paths, previewing(spec), owner)
        if not spec.has_masks:
            return pixels, infos
        from unskew.inputs.images.image_file import ImageFile  # its masks may be NIfTI

        pairs = zip(paths, infos, strict=True)
        return pixels, [info._replace(stack=ImageFile(path, info.scale)) for path, info in pairs]

    def _read(
        self, paths: Sequence[str], spec: InputSpec, owner: str | None
    ) -> tuple[Array, list[ExampleInfo]]:
        if owner or len(paths) * np.prod(spec.shape) > MOST_BYTES_IN_MEMORY:
            return cached_images(owner or f"new in {Path(paths[0]).resolve().parent}", paths, spec)
        batches = list(decode_files(paths, spec))
        pixels = np.concatenate([batch for batch, _ in batches])
        return pixels, rescale(pixels, [info for _, infos in batches for info in infos], spec)

    def describe(self, shape: tuple[int, ...]) -> str:
        return f"images of {shape[0]} px"

    def appearance(self, stored: Array) -> Array:
        """A thumbnail, and each channel's median, spread and edges."""
        planes = np.moveaxis(stored, -1, 1).astype(np.float32, order="C")
        count, cell = len(planes), planes.shape[-1] // THUMBNAIL
        side = cell * THUMBNAIL
        blocks = planes[..., :side, :side].reshape(count, 3, THUMBNAIL, cell, THUMBNAIL, cell)
        thumbnails = blocks.mean(axis=3).mean(axis=-1).reshape(count, -1)
        edges = [np.abs(np.diff(planes, axis=axis)).mean(axis=(2, 3)) for axis in (2, 3)]
        colours = [np.median(planes, axis=(2, 3)), planes.std(axis=(2, 3))]
        return np.concatenate([thumbnails, *colours, *edges], axis=1, dtype=np.float64)

    def traits(self, stored: Array) -> Array:
        rows, columns = (((np.arange(GRID) + 0.5) * n // GRID) for n in stored.shape[1:3])
        points = stored[:, rows.astype(int)[:, None], columns.astype(int)]
        return np.asarray(points.mean(axis=-1).reshape(len(stored), -1))

    @property
    def backbone(self) -> str:
        return "small"

    def takes(self, backbone: str) -> bool:
        return backbone not in ("mlp", NATIVE)

    def network_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[-1], *shape[:-1])

    def network_input(self, stored: Tensor) -> Tensor:
        """From 0 to 1, with the channels first in shape and still last in memory.

        It works in place, since the floats are a copy of the bytes.
        """
        return stored.div_(255).movedim(-1, -3)

    def stored(self, x: Tensor) -> Tensor:
        if not -0.5 <= x.mean() <= 1.5:
            raise InputError(
                "The transform must keep images between 0 and 1. Do not normalise in it."
            )
        return as_bytes(255 * x.movedim(1, -1)).contiguous()

    def augmenter(
        self,
        kinds: Collection[str],
        shape: tuple[int, ...],
        rng: np.random.Generator,
        device: torch.device,
    ) -> Augmenter:
        steps, side = shape[:2], shape[2]
        motions = torch.from_numpy(draw_motions(kinds, steps, side, rng)).to(device)
        if not {"colour", "grey"} & set(kinds):
            return lambda x, step: move(x, motions[step])
        colours = torch.from_numpy(draw_colours(kinds, steps, rng)).to(device)
        return lambda x, step: recolour(move(x, motions[step]), colours[step])

    def preprocessing(self, spec: InputSpec) -> Iterator[str]:
        side, resize = spec.shape[0], spec.interpolation
        yield "Turn the image upright as its EXIF data says, and lay any transparency over white."
        window = "the window {:g}, {:g}".format(*spec.window) if spec.window else "its own window"
        yield f"Show a DICOM file as a viewer does: after its modality table, in {window}."
        for low, high in _ranges(spec):
            yield f"In an image of more than 8 bits, take {low:g} for black and {high:g} for white."
        yield f"Resize all of it to {side} by {side} pixels with Pillow's {resize} filter."
        shape = f"(batch, {side}, {side}, 3)"
        yield f"The input is uint8 RGB of shape {shape}. The graph does the scaling."

    def metadata(self, spec: InputSpec) -> dict[str, str]:
        values = {"black_and_white": _ranges(spec), "window": spec.window}
        given = {key: json.dumps(value) for key, value in values.items() if value}
        return given | {"resize": spec.interpolation}

    def sample(self, spec: InputSpec, count: int, rng: np.random.Generator) -> Array:
        return rng.integers(256, size=(count, *spec.shape), dtype=np.uint8)


def previewing(spec: InputSpec) -> InputSpec:
    """Masks decide the side, so until they have all been read it is unknown."""
    return replace(spec, shape=(PREVIEW, PREVIEW, 3)) if spec.has_masks else spec


def _ranges(spec: InputSpec) -> list[tuple[float, float]]:
    return sorted({scale[1:] for _, scale in spec.scales})
