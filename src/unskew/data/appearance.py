"""A short description of how each input looks."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import Examples
from unskew.data.stores import Streamed

_THUMBNAIL = 4
_AT_ONCE = 25


def appearance(examples: Examples) -> NDArray[np.float64]:
    """A vector as it is. Of an image: a thumbnail, and each channel's median, spread and edges."""
    # For each of these scattered rows, the system may map megabytes of the file around it.
    rows = replace(examples, store=Streamed(examples.store, resident_bytes=0))
    parts = (rows.inputs(slice(at, at + _AT_ONCE)) for at in range(0, len(rows), _AT_ONCE))
    return np.concatenate([x if x.ndim == 2 else _of_images(x) for x in parts], dtype=float)


def _of_images(images: NDArray[Any]) -> NDArray[np.float64]:
    planes = np.moveaxis(images, -1, 1).astype(np.float32, order="C")
    count, cell = len(planes), planes.shape[-1] // _THUMBNAIL
    side = cell * _THUMBNAIL
    blocks = planes[..., :side, :side].reshape(count, 3, _THUMBNAIL, cell, _THUMBNAIL, cell)
    thumbnails = blocks.mean(axis=3).mean(axis=-1).reshape(count, -1)
    edges = [np.abs(np.diff(planes, axis=axis)).mean(axis=(2, 3)) for axis in (2, 3)]
    colours = [np.median(planes, axis=(2, 3)), planes.std(axis=(2, 3))]
    return np.concatenate([thumbnails, *colours, *edges], axis=1, dtype=np.float64)
