"""torchvision's loader makes bytes of an image with Pillow, which clips what is over 255."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from unskew.data.sources.class_names import parts_of
from unskew.errors import InputError


def refuse_clipping(data: Any, where: str) -> None:
    if path := next(filter(_is_spoilt, _files(data, frozenset())), None):
        raise InputError(
            f"{where}: torchvision's loader cuts pixel values to whole numbers from 0 to 255, so "
            f"deeper images such as {path} would be nearly white or black. Give unskew the folder "
            "itself, or give the ImageFolder `loader=PIL.Image.open`."
        )


def _files(data: Any, above: frozenset[int]) -> Iterator[str]:
    """Those that go through that loader, however the data set is wrapped or joined."""
    if getattr(getattr(data, "loader", None), "__module__", "") == "torchvision.datasets.folder":
        yield from (path for path, *_ in getattr(data, "samples", ()))
    for part in parts_of(data):
        if id(part) not in above:
            yield from _files(part, above | {id(data)})


def _is_spoilt(path: str) -> bool:
    with suppress(OSError), Image.open(path) as image:  # a Subset may leave out a damaged file
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)
            return bool(values.min() < 0 or values.max() > 255 or 0 < values.max() <= 1)
    return False
