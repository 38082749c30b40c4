"""The one way from an image to the pixels that a model sees, in training and prediction alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from unskew.data.federation import InputSpec
from unskew.errors import InputError

Pixels = NDArray[np.uint8]

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp")
_HOW_TO_CONVERT = {
    (".dcm", ".dicom", ".ima"): (
        "DICOM is not supported yet. Convert it to PNG, for example with DCMTK's "
        "`dcmj2pnm +on IN.dcm OUT.png`"
    ),
    (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"): (
        "3-D volumes are not supported yet. Save their slices as PNG, for example with SimpleITK"
    ),
    (".gif", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".pgm", ".ppm", ".svs"): (
        "this image format is not supported. Convert it to PNG, for example with ImageMagick"
    ),
}


def is_image_name(name: str) -> bool:
    """Whether a file claims to be an image, in a supported format or not."""
    return name.lower().endswith(sum(_HOW_TO_CONVERT, IMAGE_SUFFIXES))


def refuse_unsupported(path: str) -> None:
    for suffixes, advice in _HOW_TO_CONVERT.items():
        if path.lower().endswith(suffixes):
            raise InputError(f"{path}: {advice}.")


@contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    """Open a file without unpacking it. Any failure, in the body too, becomes an InputError."""
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it or cut it into tiles."
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
                raise InputError(
                    f"{path} has several pages, and 3-D images are not supported yet. Save each "
                    "page by itself, for example with `magick IN.tif OUT-%d.png`."
                )
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except UnidentifiedImageError:
        raise InputError(_explain_unidentified(path)) from None
    except Exception as error:  # on damaged files, Pillow's parsers raise almost anything
        raise InputError(f"{path} cannot be read ({error}). Replace or remove it.") from error


def to_pixels(image: Image.Image, spec: InputSpec) -> Pixels:
    return resize(to_picture(image), spec)


def to_picture(image: Image.Image) -> Image.Image:
    """Turn an image upright, and bring it to 8-bit RGB."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_to_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def resize(picture: Image.Image, spec: InputSpec) -> Pixels:
    resample = Image.Resampling[spec.interpolation.upper()]
    return np.asarray(picture.resize((spec.shape[1], spec.shape[0]), resample))


def resize_all(images: Pixels, spec: InputSpec) -> Pixels:
    """`to_pixels` for an array of grey, RGB or RGBA images."""
    if images.shape[1:] == spec.shape:
        return images
    if images.shape[1:] == spec.shape[:2]:
        return np.repeat(images[..., None], 3, axis=-1)
    resized = np.empty((len(images), *spec.shape), np.uint8)
    for row, image in enumerate(images):
        resized[row] = to_pixels(Image.fromarray(image), spec)
    return resized


def _to_eight_bits(values: NDArray[Any]) -> Pixels:
    """Scale a 16-bit, 32-bit or float image. Pillow's own conversion would clip it at 255."""
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinity")
    black = min(float(values.min()), 0)
    white = max(float(values.max()), 1 if values.dtype.kind == "f" else 65535)
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    return np.asarray(scaled.round(), np.uint8)


def _explain_unidentified(path: str) -> str:
    with Path(path).open("rb") as file:
        if file.read(132)[128:] == b"DICM":  # scanners often leave the suffix out
            return f"{path}: {next(iter(_HOW_TO_CONVERT.values()))}."
    return f"{path} is not a JPEG, PNG, TIFF, BMP or WebP image. Replace or remove it."
