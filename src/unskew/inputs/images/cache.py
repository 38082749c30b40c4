"""Images are decoded once, into a file that later runs map into memory."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import platformdirs

from unskew.errors import UnskewError
from unskew.inputs.example import ExampleInfo, Levels, digest
from unskew.inputs.images.decoding import decode_files
from unskew.inputs.images.formats import Pixels
from unskew.inputs.images.rescaling import rescale
from unskew.inputs.spec import InputSpec

_FORMAT = 7  # Raise it whenever the same file would decode to other pixels.


def cache_folder() -> Path:
    """Where decoded images and downloads are kept. They can be deleted between runs."""
    return Path(os.environ.get("UNSKEW_CACHE") or platformdirs.user_cache_path("unskew"))


def private_cache(kind: str) -> Path:
    """A part of the cache that holds patients' data, and so is closed to all but its owner."""
    (folder := cache_folder() / kind).mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):
        folder.chmod(0o700)
    return folder


def cached_images(
    owner: str, paths: Sequence[str], spec: InputSpec
) -> tuple[Pixels, list[ExampleInfo]]:
    """The mapped pixels of `paths`. An owner has one entry per spec, replaced when files change."""
    from filelock import FileLock

    entry = cache_folder() / "images" / digest(ascii((owner, spec)).encode())
    stamp = _stamp(paths)
    shape = (len(paths), *spec.shape)
    try:
        (private_cache("images") / entry.name).mkdir(exist_ok=True)
        with FileLock(entry / "lock"):
            if not _is_sound(entry, stamp):
                _write_entry(entry, stamp, paths, spec)
            pixels = np.memmap(entry / "pixels", np.uint8, "r", shape=shape)
            return np.asarray(pixels), _read_index(entry)
    except OSError as error:
        raise UnskewError(
            f"The image cache in {cache_folder()} cannot be written ({error}). Make room there, "
            "or set UNSKEW_CACHE to another folder."
        ) from error


def _stamp(paths: Sequence[str]) -> str:
    """Changes with any file. The change time catches a copy that keeps the modification time."""
    states = [_decoders()]
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116 (three times faster than through Path)
            states.append(f"{path!a} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
        except OSError:
            states.append(f"{path!a} missing")
    return digest("\n".join(states).encode())


@cache
def _decoders() -> str:
    return ascii([_FORMAT, *map(version, ("pillow", "tifffile", "imagecodecs", "pydicom"))])


def _is_sound(entry: Path, stamp: str) -> bool:
    """Whether an entry was made from these files, and every byte of it is as it was written."""
    try:
        seal = (entry / "seal").read_bytes()
        return seal.startswith(stamp.encode()) and seal == _seal(entry, stamp)
    except FileNotFoundError:
        return False


def _seal(entry: Path, stamp: str) -> bytes:
    parts = [stamp]
    for name in ("index.json", "pixels"):
        with (entry / name).open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(parts).encode()


def _read_index(entry: Path) -> list[ExampleInfo]:
    return [
        ExampleInfo(*texts)._replace(
            extent=extent and Levels(*extent), scale=scale and Levels(*scale)
        )
        for *texts, extent, scale in json.loads((entry / "index.json").read_bytes())
    ]


def _write_entry(entry: Path, stamp: str, paths: Sequence[str], spec: InputSpec) -> None:
    # The seal goes first and comes last, so an interrupted entry is simply absent. The pixels are
    # unlinked, not overwritten, because a running process may have them mapped.
    (entry / "seal").unlink(missing_ok=True)
    (entry / "pixels").unlink(missing_ok=True)
    infos = []
    with (entry / "pixels").open("wb") as file:
        for pixels, batch_infos in decode_files(paths, spec):
            file.write(pixels.data)
            infos += batch_infos
    mapped = np.memmap(entry / "pixels", np.uint8, "r+", shape=(len(paths), *spec.shape))
    infos = rescale(mapped, infos, spec)
    mapped.flush()
    (entry / "index.json").write_text(json.dumps([info[:-3] for info in infos]))  # up to `scale`
    (entry / "seal").write_bytes(_seal(entry, stamp))
