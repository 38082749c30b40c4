"""An image file that is outlined, and so is needed at its own size too."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import ExifTags, Image

from unskew.errors import InputError
from unskew.inputs.example import Levels
from unskew.inputs.images.formats import read_file, reading, resize
from unskew.inputs.masks import picture_file, read_picture
from unskew.inputs.spec import InputSpec
from unskew.inputs.stacks import Source
from unskew.inputs.volumes.nifti import SUFFIXES, read_nifti
from unskew.metrics import Array


@dataclass(frozen=True)
class ImageFile(Source):
    path: str
    scale: Levels | None
    mask_suffix, unit = ".png", "pixels"

    @cached_property
    def _form(self) -> tuple[tuple[int, int], int]:
        """Its upright size, and its orientation as in EXIF."""
        with reading(self.path):
            raster, _ = read_file(self.path, sketch=True)
        width, height = map(int, raster.size.split("x"))
        turn = raster.orientation if raster.orientation in range(2, 9) else 1
        return (width, height) if turn >= 5 else (height, width), turn

    @property
    def size(self) -> tuple[int, int]:
        return self._form[0]

    def pictures(self, spec: InputSpec, places: Array) -> Array:
        with reading(self.path):
            raster, _ = read_file(self.path, window=spec.window)
            return resize(raster.picture(self.scale), spec)[None][places]

    def read_mask(self, path: str) -> Array:
        (height, width), turn = self._form
        is_nifti = path.lower().endswith(SUFFIXES)
        values = self._from_nifti(path) if is_nifti else read_picture(path)
        if values.shape != (height, width):
            raise InputError(
                f"The mask {path} has {' x '.join(map(str, values.shape[::-1]))} pixels, but its "
                f"image {self.path} has {width} x {height}. Give it the image's size."
            )
        if turn != 1 and (turn < 5 or height == width) and (is_nifti or _turn_of(path) != turn):
            raise InputError(
                f"{self.path} is turned by its EXIF data and its mask {path} is not, so it is "
                "unknown how they lie on each other. Save both upright, without EXIF data."
            )
        return values[None]

    def mask_file(self, numbers: Array, classes: Sequence[str]) -> bytes:
        return picture_file(numbers[0], classes)

    def _from_nifti(self, path: str) -> Array:
        """ITK writes the columns first, and shows that by two negative axes."""
        scan = read_nifti(path)
        values = np.squeeze(scan.as_mask(scan.values))
        is_of_itk = (np.diag(scan.affine)[:2] < 0).all()
        is_turned = is_of_itk if len({*self.size}) == 1 else values.shape == self.size[::-1]
        return values.T if is_turned else values


def _turn_of(path: str) -> object:
    with reading(path), Image.open(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation)
