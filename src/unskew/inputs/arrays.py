"""Arrays of inputs, checked and brought to the form that a model takes."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unskew.errors import InputError
from unskew.inputs.columns import align_columns
from unskew.inputs.example import ExampleInfo, Levels, digest
from unskew.inputs.images import Images, plain_pillow
from unskew.inputs.images.decoding import render
from unskew.inputs.images.formats import (
    Pixels,
    from_pillow,
    read_file,
    reading,
    refuse_unchosen_frame,
)
from unskew.inputs.images.raster import MODES, Raster
from unskew.inputs.images.rescaling import rescale
from unskew.inputs.images.scales import UNIT
from unskew.inputs.input import INPUTS, Input
from unskew.inputs.spec import InputSpec
from unskew.inputs.vectors import Vectors
from unskew.names import warn
from unskew.tensors import to_numpy

Read = tuple[NDArray[Any], list[ExampleInfo]]
"""A row of values for each example, and what else is known of it."""

_CHANNELS = (1, 3, 4)


def read_inputs(x: Any, spec: InputSpec, where: str) -> Read:
    """Images become uint8 in the spec's shape, each at its own scale. Vectors become float32."""
    first: Any = x[0] if isinstance(x, list | tuple) and x else None
    if isinstance(first, Image.Image) or _is_series(first) or np.ndim(first) > 1:
        return stack([read_item(v, spec, f"{where}, item {i}") for i, v in enumerate(x)], where)
    values = to_numpy(x, where)
    if values.dtype.kind not in "buif" or values.ndim == 0 or 0 in values.shape[1:]:
        raise InputError(
            f"{where}: x has type {values.dtype} and shape {values.shape}. Give numbers, with one "
            "row per example."
        )
    if values.ndim <= 2:
        return _read_vectors(values, tuple(map(str, getattr(x, "columns", ()))), where)
    _refuse_non_finite(values, where)
    return _read_images(_channels_last(values, spec.plain_reading, where), spec, where)


def conform(
    values: NDArray[Any], infos: list[ExampleInfo], spec: InputSpec, where: str
) -> list[ExampleInfo]:
    """Write over the rows whose columns or whose black and white are not those of `spec` yet."""
    return rescale(values, align_columns(values, infos, spec.columns, where), spec)


def input_of_array(inputs: NDArray[Any]) -> Input:
    """Of what `read_inputs` gives."""
    return INPUTS[Images.name if inputs.ndim == 4 else Vectors.name]


def check_is_batch(inputs: Any, spec: InputSpec) -> None:
    """The pixel rows or the channels of one image would pass for several grey images."""
    shape = list(getattr(inputs, "shape", ()))
    is_stack = spec.input.has_pixels and len(shape) == 3
    if isinstance(inputs, Image.Image) or (is_stack and shape[-1] in _CHANNELS):
        raise InputError(
            "This is a single image. Give its path, or an array with an image per row, "
            "such as numpy.asarray(image)[None]."
        )
    if is_stack and shape[0] == 3 and hasattr(inputs, "detach"):
        raise InputError(
            f"The tensor of shape {tuple(shape)} may be one colour image or three grey ones. Give "
            "x[None] for the first, or x[:, None] for the second."
        )


def read_item(item: Any, spec: InputSpec, where: str) -> Read:
    if isinstance(item, Image.Image):
        with reading(where):
            pixels, info = _read_pillow(item, spec)
        inputs = pixels[None]
    else:
        inputs, (info,) = read_inputs(to_numpy(item, where)[None], spec, where)
    if _is_series(item):
        info = info._replace(columns=tuple(map(str, item.index)))
    # Most data sets yield floats from 0 to 1, and all of those at full size would fill the memory.
    return inputs, [info._replace(read_at=None) if info.scale == UNIT else info]


def stack(read: list[Read], where: str) -> Read:
    return join([inputs for inputs, _ in read], where), [infos for _, (infos,) in read]


def join(parts: list[NDArray[Any]], where: str) -> NDArray[Any]:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(f"{where} mixes inputs of shapes {sorted(shapes)}. Give them one shape.")
    return np.concatenate(parts) if parts else np.empty(0)


def _is_series(item: Any) -> bool:
    """A row of a pandas table."""
    return hasattr(item, "iloc") and item.ndim == 1


def _refuse_non_finite(values: NDArray[Any], where: str) -> None:
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        row = np.unravel_index(finite.argmin(), finite.shape)[0]
        raise InputError(f"{where}: x[{row}] holds NaN or infinity. Fill it in, or drop that row.")


def _read_vectors(values: NDArray[Any], columns: tuple[str, ...], where: str) -> Read:
    with np.errstate(over="ignore"):
        vectors = (values[:, None] if values.ndim == 1 else values).astype(np.float32)
    _refuse_non_finite(vectors, where)
    size = str(vectors.shape[1])
    infos = [ExampleInfo(digest(row.tobytes()), size, "vector", columns=columns) for row in vectors]
    return vectors, infos


def _channels_last(images: NDArray[Any], is_plain: bool, where: str) -> NDArray[Any]:
    if images.ndim == 3:
        return images[..., None]
    _, first, middle, last, *more = images.shape
    if more or (first not in _CHANNELS and last not in _CHANNELS):
        raise InputError(
            f"{where}: x has shape {images.shape}, and 3-D data is not supported yet, nor are "
            "other numbers of channels than 1, 3 and 4. Give 2-D images as (N, H, W), "
            "(N, H, W, C) or (N, C, H, W)."
        )
    is_last = last in _CHANNELS
    if is_last and first in _CHANNELS and not is_plain:
        if (first == middle) != (middle == last):  # only one reading gives a square
            is_last = first == middle
        else:
            warn(
                f"Images of shape {images.shape[1:]} may have their channels first or last, and "
                "were read as (H, W, C). If that is wrong, move the channels to the end."
            )
    return images if is_last else images.transpose(0, 2, 3, 1)


def _read_images(images: NDArray[Any], spec: InputSpec, where: str) -> Read:
    scale = plain_pillow.array_scale(images, where) if spec.plain_reading else None
    pixels, infos = np.empty((len(images), *spec.shape), np.uint8), []
    for row, samples in enumerate(images):
        pixels[row], info = _render(Raster(samples, MODES[samples.shape[-1]]), spec, "", scale)
        infos.append(info)
    return pixels, infos


def _read_pillow(image: Image.Image, spec: InputSpec) -> tuple[Pixels, ExampleInfo]:
    path = getattr(image, "filename", "")
    is_unread = path and getattr(image, "tile", None) and not image.tell()
    if not spec.plain_reading and is_unread and image.format in ("PNG", "TIFF"):
        # Pillow would misread some of these. The user's image stays unread, for the next time.
        raster, scale = read_file(path)
        with Image.open(path) as copy:
            return _render(raster, spec, digest(copy.tobytes()), scale)
    refuse_unchosen_frame(image)
    stored = digest(image.tobytes())
    if not spec.plain_reading:
        return _render(from_pillow(image), spec, stored, None)
    raster, scale = plain_pillow.from_pillow(image)
    return _render(raster, spec, stored, scale)


def _render(
    raster: Raster, spec: InputSpec, stored: str, scale: Levels | None
) -> tuple[Pixels, ExampleInfo]:
    """Without a `stored` digest, that of the image in bytes is taken."""
    pixels, info = render(raster, spec, scale)
    return pixels, info._replace(
        digest=stored or digest(raster.in_bytes(info.scale).tobytes()),
        read_at=info.extent and partial(_render, raster, spec, stored),
    )
