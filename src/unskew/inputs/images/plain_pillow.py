"""Pixels for a model with `plain_reading`, to which our usual ones would look wrong."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from unskew.errors import InputError
from unskew.inputs.example import Levels
from unskew.inputs.images.raster import Raster


def from_pillow(image: Image.Image) -> tuple[Raster, Levels | None]:
    """Pillow reads every format, and an image with values past its type's usual ones is fitted."""
    image = ImageOps.exif_transpose(image) or image
    if not image.mode.startswith(("I", "F")):
        return Raster(image, image.mode), None
    raster = Raster(np.asarray(image)[..., None], "L")
    extent = raster.extent()
    assert extent is not None
    white = max(extent.high, 1 if extent.kind == "float" else 65535)
    return raster, Levels(extent.kind, min(extent.low, 0), white)


def array_scale(images: NDArray[Any], where: str) -> Levels | None:
    """One scale for each array, or for each item of a data set."""
    if images.dtype in (np.uint8, np.bool_) or not len(images):
        return None
    if images.dtype.kind == "u" and images.itemsize == 2:
        return Levels("16-bit", 0, 65535)
    low, high = float(images.min()), float(images.max())
    if images.dtype.kind == "f" and low >= -1e-3 and high <= 1 + 1e-3:
        return Levels("float", 0, 1)
    if low >= 0 and high <= 255:
        return Levels("float" if images.dtype.kind == "f" else "integer", 0, 255)
    raise InputError(
        f"{where}: pixel values run from {low:g} to {high:g}. Give them unnormalised: from 0 to "
        "1, from 0 to 255, or as uint16."
    )
