"""Inputs without labels, for prediction and for adapting statistics."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unskew.data.arrays import read_inputs
from unskew.data.benchmarks import BENCHMARKS
from unskew.data.cache import cached_images
from unskew.data.decoding import decode_files, refuse_unreadable
from unskew.data.federation import Examples, Federation, InputSpec, Store
from unskew.data.folders import contents, images_under
from unskew.data.images import is_image_name, refuse_unsupported
from unskew.data.npz import array_names, read_array
from unskew.data.sources import npz_files
from unskew.data.stores import concatenate
from unskew.errors import InputError, UnskewWarning

_MOST_BYTES_IN_MEMORY = 256 << 20


def has_labels(source: Any) -> bool:
    """False for image files, a flat folder of them, .npz files without `y`, and a bare array."""
    if isinstance(source, Federation | Mapping) or (
        isinstance(source, str) and source in BENCHMARKS
    ):
        return True
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.exists() and (files := npz_files(path)):
            return any("y" in array_names(file) for file in files)
        if path.is_dir():
            return any(next(images_under(subfolder), None) for subfolder in contents(path)[0])
        return not is_image_name(path.name)
    if hasattr(source, "shape") or _are_paths(source):
        return False
    if isinstance(source, list):
        return bool(source) and isinstance(source[0], tuple)
    return True


def load_unlabelled(inputs: Any, spec: InputSpec, *, skip_unreadable: bool = False) -> Examples:
    """Image files, folders of them, .npz files with `x`, or an array. Every label is -1."""
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if not _are_paths(inputs):
        is_one_image = isinstance(inputs, Image.Image) or (
            spec.is_image and _is_one_colour_image(getattr(inputs, "shape", ()))
        )
        if is_one_image:  # else each row of pixels would pass for a grey image
            raise InputError(
                "This is a single image. Give its path, or an array with an image per row, "
                "such as numpy.asarray(image)[None]."
            )
        return _from_array(inputs, spec, "The array", "")

    parts: list[Examples] = []
    images: list[str] = []  # neighbouring images are decoded together
    for path in (path for given in inputs for path in _expand(os.fspath(given))):
        if path.lower().endswith(".npz"):
            parts += _from_images(images, spec, skip_unreadable)
            parts.append(_from_array(read_array(Path(path), "x"), spec, path, path))
            images = []
        else:
            images.append(path)
    parts += _from_images(images, spec, skip_unreadable)
    if not sum(map(len, parts)):
        raise InputError(f"No image in {inputs[0]} can be read. Replace them.")
    return parts[0] if len(parts) == 1 else concatenate(parts)


def _is_one_colour_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[-1] in (3, 4)


def _are_paths(inputs: Any) -> bool:
    is_filled_list = isinstance(inputs, list | tuple) and len(inputs) > 0
    return is_filled_list and all(isinstance(item, str | os.PathLike) for item in inputs)


def _expand(given: str) -> list[str]:
    path = Path(given)
    if not path.exists():
        raise InputError(f"{given} does not exist. Give images, folders of them, or .npz files.")
    if not path.is_dir():
        return [given]
    if found := list(images_under(path)) or [str(file) for file in npz_files(path)]:
        return found
    raise InputError(f"{given} holds no images. Give JPEG, PNG, TIFF, BMP, WebP or .npz files.")


def _from_array(x: Any, spec: InputSpec, where: str, prefix: str) -> Examples:
    # A model of vectors has no image size, but images must be read before they can be refused.
    values, _ = read_inputs(x, spec if spec.is_image else InputSpec((8, 8, 3)), where)
    if not len(values):
        raise InputError(f"{where} is empty. Give at least one example.")
    if values.shape[1:] != spec.shape:
        raise InputError(
            f"{where} holds {_kind(values.shape[1:])}, but the model takes {_kind(spec.shape)}. "
            "Give it those, one per row."
        )
    return _without_labels(values, [f"{prefix}[{row}]" for row in range(len(values))])


def _from_images(paths: list[str], spec: InputSpec, skip_unreadable: bool) -> list[Examples]:
    if not paths:
        return []
    if not spec.is_image:
        raise InputError(f"{paths[0]}: the model takes {_kind(spec.shape)}. Give an .npz with `x`.")
    for path in paths:
        refuse_unsupported(path)
    if len(paths) * np.prod(spec.shape) > _MOST_BYTES_IN_MEMORY:
        pixels, infos = cached_images(f"unlabelled {Path(paths[0]).resolve().parent}", paths, spec)
    else:
        batches = list(decode_files(paths, spec))
        pixels = np.concatenate([batch for batch, _ in batches])
        infos = [info for _, batch_infos in batches for info in batch_infos]
    if not skip_unreadable:
        refuse_unreadable(infos)
    if problems := [info.problem for info in infos if info.problem]:
        message = f"Unreadable images were skipped: {len(problems)}. The first: {problems[0]}"
        warnings.warn(message, UnskewWarning, stacklevel=3)
    readable = np.flatnonzero([not info.problem for info in infos])
    return [_without_labels(pixels, paths).take(readable)]


def _without_labels(store: Store, names: list[str]) -> Examples:
    return Examples(store, np.arange(len(names)), np.full(len(names), -1), np.array(names, object))


def _kind(shape: tuple[int, ...]) -> str:
    return "images" if len(shape) == 3 else f"vectors of {shape[0]} features"
