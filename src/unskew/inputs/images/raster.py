"""The one rule from an image's samples to its picture, whichever way they came in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unskew.errors import InputError
from unskew.inputs.example import Levels
from unskew.inputs.images.scales import extent_of, own_scale, to_bytes

MAX_PIXELS = 80_000_000
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
"""By the number of channels."""
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Raster:
    """An image as it is stored."""

    samples: Image.Image | NDArray[Any]
    """An image of bytes, or an array (height, width, channels) of any type."""
    mode: str
    """What the channels mean, by Pillow's name. A small `a` is premultiplied alpha."""
    orientation: Any = 1
    """As in EXIF. Any value that is not one leaves the image as it lies."""
    white_is_zero: bool = False
    is_dicom: bool = False
    patient: str = ""
    """A hash of a DICOM file's patient ID, if it has a real one."""
    whole_size: str = ""
    """Of an image that was decoded at a fraction of it."""

    @property
    def size(self) -> str:
        if self.whole_size:
            return self.whole_size
        if isinstance(self.samples, Image.Image):
            return f"{self.samples.width}x{self.samples.height}"
        return f"{self.samples.shape[1]}x{self.samples.shape[0]}"

    @property
    def stored_mode(self) -> str:
        """Such as "RGB" for bytes, and "RGB uint16" for any other type."""
        if isinstance(self.samples, Image.Image) or self.samples.dtype == np.uint8:
            return self.mode
        return f"{self.mode} {self.samples.dtype.name}"

    def extent(self) -> Levels | None:
        if isinstance(self.samples, Image.Image):
            return None
        return extent_of(self.samples[..., :-1] if self._has_alpha else self.samples)

    def in_bytes(self, scale: Levels | None) -> NDArray[np.uint8]:
        samples = np.asarray(self.samples)
        values = to_bytes(samples, scale)
        if self._has_alpha and scale and (alpha := extent_of(samples[..., -1])):
            opaque = max(scale.high, own_scale(alpha).high)  # 12-bit colours, 16-bit alpha
            values[..., -1] = to_bytes(samples[..., -1], Levels(scale.kind, 0, opaque))
        return np.dstack([255 - values[..., 0], values[..., 1:]]) if self.white_is_zero else values

    def picture(self, scale: Levels | None) -> Image.Image:
        """Upright and in 8-bit RGB, with white behind whatever is transparent."""
        image = self.samples
        if not isinstance(image, Image.Image):
            image = Image.frombytes(self.mode, image.shape[1::-1], self.in_bytes(scale).tobytes())
        if self.orientation in _TURNS:
            image = image.transpose(_TURNS[self.orientation])
        if image.mode == "La":  # Pillow has no direct way from it to RGBA
            image = image.convert("LA")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")

    @property
    def _has_alpha(self) -> bool:
        return self.mode.upper() in ("LA", "RGBA")


def check_size(path: str, pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise too_large(path)


def too_large(path: str) -> InputError:
    return InputError(
        f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it or cut it into tiles."
    )


def several_pages(path: str) -> InputError:
    return InputError(
        f"{path} has several pages, and a volume must be NIfTI or DICOM. Convert it, or save each "
        "page by itself, for example with `magick IN.tif OUT-%d.png`."
    )
