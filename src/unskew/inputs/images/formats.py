"""Image files and Pillow's images: what is accepted, and how their samples are got at."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from unskew.errors import InputError
from unskew.inputs.example import Levels
from unskew.inputs.images import bmp, dicom, plain_pillow, tiff
from unskew.inputs.images.raster import MODES, Raster, check_size, several_pages, too_large
from unskew.inputs.spec import InputSpec

Pixels = NDArray[np.uint8]

FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp")
_HOW_TO_CONVERT = {
    (".nrrd", ".mha", ".mhd"): (
        "this format of volumes is not supported. Convert it to NIfTI, for example with SimpleITK"
    ),
    (".gif", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".pgm", ".ppm", ".svs"): (
        "this image format is not supported. Convert it to PNG, for example with ImageMagick"
    ),
}
_SIGNATURES = {b"\xff\xd8\xff": "JPEG", b"\x89PNG": "PNG"} | dict.fromkeys(tiff.SIGNATURES, "TIFF")
SKETCH_FROM_PIXELS = 2_000_000
SKETCH_SIDE = 360
"""A JPEG is decoded at a half, a quarter or an eighth of its size, but to no less than this."""
_PNG_DEPTH = 24
"""The place of the byte that holds it."""


def is_image_name(name: str) -> bool:
    """Whether a file claims to be an image, in a supported format or not."""
    return name.lower().endswith(sum(_HOW_TO_CONVERT, IMAGE_SUFFIXES + dicom.SUFFIXES))


def refuse_unsupported(path: str) -> None:
    for suffixes, advice in _HOW_TO_CONVERT.items():
        if path.lower().endswith(suffixes):
            raise InputError(f"{path}: {advice}.")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Any failure to read an image becomes an InputError."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large(name) from None
    except UnidentifiedImageError:
        raise InputError(_explain_unidentified(name)) from None
    except Exception as error:  # on damaged files, parsers raise almost anything
        raise InputError(f"{name} cannot be read ({error}). Replace or remove it.") from error


def read_file(
    path: str,
    is_plain: bool = False,
    window: tuple[float, float] | None = None,
    sketch: bool = False,
) -> tuple[Raster, Levels | None]:
    """A file's samples, and their scale if plain reading leaves no choice. Call it in `reading`.

    With `sketch`, a large JPEG is decoded at a fraction of its size, in a fraction of the time.
    The fraction depends on the file alone, so that its sketch can stand for its picture.
    """
    head = _head(path)
    if dicom.is_dicom(path, head):
        from unskew.inputs.images.dicom.reader import read_dicom

        return read_dicom(path, window), None
    if not is_plain and head.startswith(tiff.SIGNATURES):
        return tiff.read_tiff(path), None
    try:
        opened = Image.open(path, formats=FORMATS)
    except OSError:
        if is_plain or not bmp.has_bit_fields(head):
            raise
        return bmp.read_bit_fields(path, head), None
    with opened as image:
        check_size(path, image.width * image.height)
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise several_pages(path)
        if _has_frames(image):
            raise InputError(
                f"{path} is an animation, which is not supported. Save each frame by itself, for "
                "example with `magick IN -coalesce OUT-%d.png`."
            )
        if is_plain:
            return plain_pillow.from_pillow(image)
        width, height = image.size
        if sketch and image.format in ("JPEG", "MPO") and width * height >= SKETCH_FROM_PIXELS:
            image.draft(None, (SKETCH_SIDE, SKETCH_SIDE))
            return replace(from_pillow(image), whole_size=f"{width}x{height}"), None
        raster = from_pillow(image)
        if image.format == "PNG" and head[_PNG_DEPTH] == 16:  # Pillow drops half of each colour
            from imagecodecs import png_decode

            samples = np.atleast_3d(png_decode(Path(path).read_bytes()))
            raster = Raster(samples, MODES[samples.shape[-1]], raster.orientation)
        return raster, None


def suits_sketches(spec: InputSpec) -> bool:
    """Whether resizing a sketch gives nearly the pixels that resizing the whole image would."""
    return 1.5 * spec.shape[0] <= SKETCH_SIDE


def from_pillow(image: Image.Image) -> Raster:
    image.load()
    if not image.mode.startswith(("I", "F")):
        return Raster(image, image.mode, _orientation(image))
    # Pillow inverts a TIFF in which white is zero only if it has 8 bits or fewer.
    is_negative = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    return Raster(np.asarray(image)[..., None], "L", _orientation(image), is_negative)


def refuse_unchosen_frame(image: Image.Image) -> None:
    """Pillow opens a stack or an animation at its first frame."""
    if not image.tell() and _has_frames(image):
        raise InputError(
            f"{getattr(image, 'filename', '') or 'A PIL image'} has several frames, and a model "
            "takes one image. Give those that you mean, from `ImageSequence.all_frames(image)`."
        )


def resize(picture: Image.Image, spec: InputSpec) -> Pixels:
    """The whole of a picture, without cropping."""
    resample = Image.Resampling[spec.interpolation.upper()]
    return np.asarray(picture.resize((spec.shape[1], spec.shape[0]), resample))


def resize_all(images: Pixels, spec: InputSpec) -> Pixels:
    """`resize` for an array of grey or RGB images."""
    if images.shape[1:] == spec.shape:
        return images
    if images.shape[1:] == spec.shape[:2]:
        return np.repeat(images[..., None], 3, axis=-1)
    resized = np.empty((len(images), *spec.shape), np.uint8)
    for row, image in enumerate(images):
        resized[row] = resize(Image.fromarray(image).convert("RGB"), spec)
    return resized


def _has_frames(image: Image.Image) -> bool:
    """A camera's JPEG often has further frames too, but they are previews and depth maps."""
    try:
        return image.format != "MPO" and getattr(image, "is_animated", False)
    except ValueError:  # a GIF whose file is closed is only the frame that was loaded
        return False


def _orientation(image: Image.Image) -> Any:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers, too, show an image with damaged EXIF as it lies
        return None


def _head(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(132)


def _explain_unidentified(path: str) -> str:
    head = _head(path)
    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            return f"{path} is a {name} that is damaged, or of a rare kind. Save it again as PNG."
    return f"{path} is not a JPEG, PNG, TIFF, BMP, WebP or DICOM image. Replace or remove it."
