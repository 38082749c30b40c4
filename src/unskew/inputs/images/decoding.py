"""Image files decoded in threads, with what is worth knowing about each."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unskew.data.federation import InputSpec
from unskew.errors import InputError
from unskew.inputs.images.formats import Pixels, read_file, reading, resize, suits_sketches
from unskew.inputs.images.raster import Raster
from unskew.inputs.images.scales import Levels, own_scale

THREADS = min(8, os.cpu_count() or 1)
_BATCH_BYTES = 8 << 20
_MISREAD_FROM = 4
"""In grey levels, on average. Decoders may round differently."""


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
    misread: bool = False
    """Whether edition 1's rules give another picture than the file holds."""
    frames: int = 0
    """1 for a DICOM file, and 0 for any other example."""
    patient: str = ""
    """A hash of a DICOM file's patient ID, if it has a real one."""
    extent: Levels | None = None
    """The values in an image that does not hold bytes."""
    scale: Levels | None = None
    """The values that were taken for black and white."""
    read_at: Callable[[Levels], tuple[Pixels, "ExampleInfo"]] | None = None
    """Reads such an image again, at another scale."""
    columns: tuple[str, ...] = ()
    """The names of a vector's features, if it came from a table."""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def render(raster: Raster, spec: InputSpec, scale: Levels | None) -> tuple[Pixels, ExampleInfo]:
    """What a model sees of an image, at `scale` or else at its own. It has no `digest` yet."""
    extent = raster.extent()
    scale = scale or (extent and own_scale(extent))
    picture = raster.picture(scale)
    shown = digest(ascii(picture.size).encode() + picture.tobytes())
    info = ExampleInfo(
        "", raster.size, raster.stored_mode, picture=shown, extent=extent, scale=scale
    )
    return resize(picture, spec), info._replace(frames=raster.frames, patient=raster.patient)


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
            pixels[row], info = _decode(path, spec)
        except InputError as error:
            info = ExampleInfo(problem=str(error))
        infos.append(info)
    return pixels, infos


def _decode(path: str, spec: InputSpec, scale: Levels | None = None) -> tuple[Pixels, ExampleInfo]:
    with reading(path), Path(path).open("rb") as file:
        raster, fixed = read_file(path, spec.edition, spec.window, sketch=True)
        pixels, info = render(raster, spec, scale or fixed)
        if raster.whole_size and not suits_sketches(spec):
            pixels = resize(read_file(path, spec.edition)[0].picture(None), spec)
        stored = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if spec.edition == 1 and path.lower().endswith((".tif", ".tiff")):
        info = info._replace(misread=_is_misread(path, spec, pixels, fixed))
    return pixels, info._replace(
        digest=stored, read_at=info.extent and partial(_decode, path, spec)
    )


def _is_misread(path: str, spec: InputSpec, pixels: Pixels, scale: Levels | None) -> bool:
    try:
        with reading(path):
            raster, _ = read_file(path, edition=2)
            right, _ = render(raster, spec, raster.extent() and scale)
    except InputError:
        return False
    return bool(np.abs(right.astype(int) - pixels).mean() > _MISREAD_FROM)


def refuse_unreadable(infos: Sequence[ExampleInfo]) -> None:
    if problems := [info.problem for info in infos if info.problem]:
        raise InputError(
            f"{problems[0]} To leave out unreadable images ({len(problems)} here), "
            "set skip_unreadable."
        )
