"""Masks: the values that their files hold, and the classes that those stand for."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from PIL import Image, ImageOps

from unskew.errors import InputError
from unskew.inputs.example import digest
from unskew.inputs.images.formats import FORMATS, reading
from unskew.inputs.images.raster import check_size, several_pages
from unskew.inputs.stacks import Source
from unskew.metrics import Array

MOST_CLASSES = 32
WHITE, COLOUR = 255, 1 << 24
"""A colour's value is this, plus its three bytes."""
NEAR, MOST_SHADES = 32, 8
"""How far noise may lie from black or white, and the most shades that are surely classes."""


@dataclass(frozen=True)
class Mask:
    path: str
    source: Source | None = None
    classes: Mapping[int, str] = field(default_factory=dict)
    """By each value that it holds, except the background's."""
    digest: str = ""
    thickness: float = 0.0
    """Of what it marks, as a share of the picture's side."""
    surround: int = 0
    """The value of nearly all the picture's rim, if that fills most of the picture too."""

    @classmethod
    def of(cls, path: str, source: Source) -> Self:
        held: set[int] = set()
        area = edges = 0.0
        digests, rims, planes = [], [], source.read_mask(path)
        for plane in planes:
            held |= set(np.unique(plane[plane != 0]).tolist())
            if len(held) > MOST_CLASSES or any(value % 1 or value < 0 for value in held):
                raise InputError(
                    f"{path} is no mask: it must hold up to {MOST_CLASSES} whole numbers or "
                    "colours, one for each class. Save it without smoothing, as PNG or NIfTI."
                )
            area += np.count_nonzero(plane)
            edges += np.sum(plane[1:] != plane[:-1]) + np.sum(plane[:, 1:] != plane[:, :-1])
            rims += [*plane[[0, -1]], *plane.T[[0, -1]]]
            digests.append(digest(plane.astype(np.int32).tobytes()))
        usual = int(np.median(rim := np.concatenate(rims)))
        is_around = usual and np.mean(rim == usual) > 0.9 and 0.5 < np.mean(planes == usual) < 1
        return cls(
            path,
            source,
            {int(value): name_of(int(value)) for value in sorted(held)},
            digest("".join(digests).encode()),
            float(2 * area / max(edges, 1) / max(source.size)),
            usual if is_around else 0,
        )

    def numbers(self, classes: Sequence[str]) -> Array:
        """As (picture, row, column), with 0 for the background and the classes counted from 1."""
        assert self.source
        values = self.source.read_mask(self.path)
        numbers = np.zeros(values.shape, np.uint8)
        for value, name in self.classes.items():
            numbers[values == value] = classes.index(name) + 1
        return numbers


def name_of(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def values_of(classes: Sequence[str], most: int) -> Array:
    """The background's and each class's own. If one has none up to `most`, they are counted."""
    values = [
        COLOUR + int(name[1:], 16)
        if re.fullmatch(r"#[0-9a-f]{6}", name)
        else int(name) * (int(name) < 2**15)
        if re.fullmatch(r"[0-9]{1,9}", name)
        else 0
        for name in classes
    ]
    is_kept = all(0 < value <= most for value in values)
    return np.array([0, *values]) if is_kept else np.arange(len(classes) + 1)


def read_picture(path: str) -> Array:
    """A mask that is saved as an image, upright."""
    with reading(path), Image.open(path, formats=(*FORMATS, "GIF")) as opened:
        check_size(path, opened.width * opened.height)
        if getattr(opened, "n_frames", 1) > 1:
            raise several_pages(path)
        is_lossy, image = opened.format == "JPEG", ImageOps.exif_transpose(opened)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        return np.where(values == 2**16 - 1, WHITE, values)
    values = _colours(image.convert("L") if is_lossy and _is_grey(image) else image)
    if is_lossy or _is_smoothed(values):
        return _without_soft_edges(values, path)
    is_stray = (values >= WHITE - 4) & (values < WHITE)
    values[is_stray & (100 * is_stray.sum() <= np.sum(values == WHITE))] = WHITE
    if image.mode == "P" and not (values.any() or any(image.getpalette() or ())):
        return np.asarray(image)  # its palette is blank
    return values


def picture_file(numbers: Array, classes: Sequence[str]) -> bytes:
    values = values_of(classes, 2 * COLOUR)
    if values.tolist() == [0, 1]:  # or a viewer would show nothing
        values[1] = WHITE
    if values.max() >= COLOUR:
        values = np.where(values >= COLOUR, values, values * 0x010101)
        values = (values[:, None] >> np.array([16, 8, 0])) & 255
    file = io.BytesIO()
    kind = np.uint8 if values.max() <= WHITE else np.uint16
    Image.fromarray(values.astype(kind)[numbers]).save(file, "PNG")
    return file.getvalue()


def _is_grey(image: Image.Image) -> bool:
    return bool(np.ptp(np.asarray(image.convert("RGB")), axis=-1).max() < NEAR)


def _colours(image: Image.Image) -> Array:
    """A palette counts by its colours, since programs number those in any order."""
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA"), np.int32), -1, 0)
    is_grey = (red == green) & (green == blue)
    values = np.where(is_grey, red, COLOUR + (red << 16) + (green << 8) + blue) * (alpha > 0)
    return np.asarray(alpha if alpha.min() == 0 and not values.any() else values)  # black on clear


def _is_smoothed(values: Array) -> bool:
    """Classes fill areas, or are small numbers. The shades of an edge are neither."""
    from scipy.ndimage import maximum_filter, minimum_filter

    shades = np.unique(values)
    if len(shades) <= MOST_SHADES or not WHITE - NEAR < shades[-1] <= WHITE:
        return False
    is_solid = maximum_filter(values, 3) == minimum_filter(values, 3)
    return bool(np.median(shades) > NEAR and np.isin(values[is_solid], [0, shades[-1]]).all())


def _without_soft_edges(values: Array, path: str) -> Array:
    """Smoothing and JPEG leave shades along an outline, but no area of one."""
    from scipy.ndimage import binary_erosion

    is_between = (values >= NEAR) & (values <= WHITE - NEAR)
    is_faint = 0 < values.max() < NEAR
    if values.max() > WHITE or is_faint or binary_erosion(is_between, np.ones((5, 5))).any():
        raise InputError(
            f"{path} has blurred values other than black and white, so its classes cannot be told. "
            "Save it as PNG, without smoothing, with one value for each class."
        )
    return np.asarray(WHITE * (values > WHITE // 2))
