"""Image files decoded in threads, with what is worth knowing about each."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from unskew.errors import InputError
from unskew.inputs.example import ExampleInfo, Levels, digest
from unskew.inputs.images.formats import Pixels, read_file, reading, resize, suits_sketches
from unskew.inputs.images.raster import Raster
from unskew.inputs.images.scales import own_scale
from unskew.inputs.spec import InputSpec

THREADS = min(8, os.cpu_count() or 1)
_BATCH_BYTES = 8 << 20
_MISREAD_FROM = 4
"""In grey levels, on average. Decoders may round differently."""


def render(raster: Raster, spec: InputSpec, scale: Levels | None) -> tuple[Pixels, ExampleInfo]:
    """What a model sees of an image, at `scale` or else at its own. It has no `digest` yet."""
    extent = raster.extent()
    scale = scale or (extent and own_scale(extent))
    picture = raster.picture(scale)
    shown = digest(ascii(picture.size).encode() + picture.tobytes())
    info = ExampleInfo("", raster.size, raster.stored_mode, "", shown, extent=extent, scale=scale)
    return resize(picture, spec), info._replace(is_dicom=raster.is_dicom, patient=raster.patient)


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
        raster, fixed = read_file(path, spec.plain_reading, spec.window, sketch=True)
        pixels, info = render(raster, spec, scale or fixed)
        if raster.whole_size and not suits_sketches(spec):
            pixels = resize(read_file(path, spec.plain_reading)[0].picture(None), spec)
        stored = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if spec.plain_reading and path.lower().endswith((".tif", ".tiff")):
        info = info._replace(misread=_is_misread(path, spec, pixels, fixed))
    read_at = info.extent and partial(_decode, path, spec)
    return pixels, info._replace(digest=stored, read_at=read_at)


def _is_misread(path: str, spec: InputSpec, pixels: Pixels, scale: Levels | None) -> bool:
    try:
        with reading(path):
            raster, _ = read_file(path)
            right, _ = render(raster, spec, raster.extent() and scale)
    except InputError:
        return False
    return bool(np.abs(right.astype(int) - pixels).mean() > _MISREAD_FROM)


def refuse_unreadable(infos: Sequence[ExampleInfo]) -> None:
    if problems := [info.problem for info in infos if info.problem]:
        raise InputError(
            f"{problems[0]} To leave out unreadable images ({len(problems)} here), "
            "pass --skip-unreadable. In a study only `deploy init` takes that, so at a site remove "
            "the files."
        )
