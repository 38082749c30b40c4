"""Arrays of inputs, checked and brought to the form that a model takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unskew.data.decoding import ExampleInfo, digest, picture_digest
from unskew.data.federation import InputSpec
from unskew.data.images import Pixels, resize, resize_all, to_picture
from unskew.errors import InputError

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_inputs(x: Any, spec: InputSpec, where: str) -> tuple[NDArray[Any], list[ExampleInfo]]:
    """Images become uint8 in the spec's shape. Vectors become float32, whatever the spec."""
    if isinstance(x, list | tuple) and x and (isinstance(x[0], Image.Image) or np.ndim(x[0]) > 1):
        return stack(
            [read_item(item, spec, f"{where}, item {i}") for i, item in enumerate(x)], where
        )
    values = to_numpy(x, where)
    if values.dtype.kind not in "buif" or values.ndim == 0 or 0 in values.shape[1:]:
        raise InputError(
            f"{where}: x has type {values.dtype} and shape {values.shape}. Give numbers, with one "
            "row per example."
        )
    if values.ndim <= 2:
        with np.errstate(over="ignore"):
            vectors = (values[:, None] if values.ndim == 1 else values).astype(np.float32)
        _refuse_non_finite(vectors, where)
        return vectors, _describe(vectors, str(vectors.shape[1]), "vector")
    _refuse_non_finite(values, where)
    images = _to_eight_bits(_channels_last(values, where), where)
    _, height, width, channels = images.shape
    infos = _describe(images, f"{width}x{height}", _MODES[channels])
    images = images[..., 0] if channels == 1 else images
    return resize_all(images, spec), [
        info._replace(picture=picture_digest(to_picture(Image.fromarray(image))))
        for info, image in zip(infos, images, strict=True)
    ]


def read_item(item: Any, spec: InputSpec, where: str) -> tuple[NDArray[Any], list[ExampleInfo]]:
    if isinstance(item, Image.Image):
        infos = ExampleInfo(digest(item.tobytes()), f"{item.width}x{item.height}", item.mode)
        picture = to_picture(item)
        return resize(picture, spec)[None], [infos._replace(picture=picture_digest(picture))]
    return read_inputs(to_numpy(item, where)[None], spec, where)


def stack(
    read: list[tuple[NDArray[Any], list[ExampleInfo]]], where: str
) -> tuple[NDArray[Any], list[ExampleInfo]]:
    return join([inputs for inputs, _ in read], where), [infos for _, (infos,) in read]


def join(parts: list[NDArray[Any]], where: str) -> NDArray[Any]:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(f"{where} mixes inputs of shapes {sorted(shapes)}. Give them one shape.")
    return np.concatenate(parts) if parts else np.empty(0)


def to_numpy(values: Any, where: str) -> NDArray[Any]:
    if hasattr(values, "detach"):  # a torch tensor, wherever it lies
        values = values.detach().cpu()
        return np.asarray((values.float() if values.is_floating_point() else values).numpy())
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{where} has rows of different lengths. Give them one shape.") from None


def _refuse_non_finite(values: NDArray[Any], where: str) -> None:
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        row = np.unravel_index(finite.argmin(), finite.shape)[0]
        raise InputError(f"{where}: x[{row}] holds NaN or infinity. Fill it in, or drop that row.")


def _channels_last(images: NDArray[Any], where: str) -> NDArray[Any]:
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in _MODES:
        return images
    if images.ndim == 4 and images.shape[1] in _MODES:
        return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{where}: x has shape {images.shape}, and 3-D data is not supported yet. Give 2-D slices "
        "as (N, H, W), (N, H, W, C) or (N, C, H, W), with 1, 3 or 4 channels."
    )


def _to_eight_bits(images: NDArray[Any], where: str) -> Pixels:
    if images.dtype == np.uint8 or not len(images):
        return np.ascontiguousarray(images, np.uint8)
    low, high = float(images.min()), float(images.max())
    if images.dtype.kind == "u" and images.dtype.itemsize == 2:
        scale = 1 / 257
    elif images.dtype.kind in "bf" and low >= -1e-3 and high <= 1 + 1e-3:
        scale = 255
    elif low >= 0 and high <= 255:
        scale = 1
    else:
        raise InputError(
            f"{where}: pixel values run from {low:g} to {high:g}. Give them unnormalised: from 0 "
            "to 1, from 0 to 255, or as uint16."
        )
    return np.ascontiguousarray((images.astype(np.float32) * scale).round(), np.uint8)


def _describe(rows: NDArray[Any], size: str, mode: str) -> list[ExampleInfo]:
    return [ExampleInfo(digest(row.tobytes()), size, mode) for row in rows]
