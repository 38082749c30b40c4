"""Image files decoded in threads, with what is worth knowing about each."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from unskew.data.federation import InputSpec
from unskew.data.images import Pixels, open_image, resize, to_picture
from unskew.errors import InputError

THREADS = min(8, os.cpu_count() or 1)
_BATCH_BYTES = 8 << 20


class ExampleInfo(NamedTuple):
    """What an example was before it was resized."""

    digest: str = ""
    """Equal for byte-identical examples."""
    size: str = ""
    mode: str = ""
    problem: str = ""
    """Why it could not be read, if so."""
    picture: str = ""
    """Equal for images that show the same pixels, however they are stored."""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def picture_digest(picture: Image.Image) -> str:
    return digest(ascii(picture.size).encode() + picture.tobytes())


def decode_files(
    paths: Sequence[str], spec: InputSpec
) -> Iterator[tuple[Pixels, list[ExampleInfo]]]:
    """Decode files in order, a few megabytes at a time. An unreadable file becomes black."""
    length = max(1, min(64, _BATCH_BYTES // int(np.prod(spec.shape))))
    batches = [paths[start : start + length] for start in range(0, len(paths), length)]
    with ThreadPoolExecutor(THREADS) as threads:
        # A window at a time, so that a slow disk cannot make decoded batches pile up.
        for start in range(0, len(batches), 4 * THREADS):
            window = batches[start : start + 4 * THREADS]
            yield from threads.map(lambda batch: _decode_batch(batch, spec), window)


def _decode_batch(paths: Sequence[str], spec: InputSpec) -> tuple[Pixels, list[ExampleInfo]]:
    pixels = np.zeros((len(paths), *spec.shape), np.uint8)
    infos = []
    for row, path in enumerate(paths):
        try:
            with open_image(path) as image, Path(path).open("rb") as file:
                size, mode = f"{image.width}x{image.height}", image.mode
                picture = to_picture(image)
                pixels[row] = resize(picture, spec)
                stored = hashlib.file_digest(file, "sha256").hexdigest()[:32]
                infos.append(ExampleInfo(stored, size, mode, picture=picture_digest(picture)))
        except InputError as error:
            infos.append(ExampleInfo(problem=str(error)))
    return pixels, infos


def refuse_unreadable(infos: Sequence[ExampleInfo]) -> None:
    if problems := [info.problem for info in infos if info.problem]:
        raise InputError(
            f"{problems[0]} To leave out unreadable images ({len(problems)} here), "
            "set skip_unreadable."
        )
