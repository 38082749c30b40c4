"""Images are decoded once, into a file that later runs map into memory."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs

from unskew.data.decoding import ExampleInfo, decode_files, digest
from unskew.data.federation import InputSpec
from unskew.data.images import Pixels
from unskew.errors import UnskewError

_FORMAT = 2  # Raise it whenever the same file would decode to other pixels.


def cache_folder() -> Path:
    """Where decoded images and downloads are kept. Anything in it can be deleted between runs."""
    return Path(os.environ.get("UNSKEW_CACHE") or platformdirs.user_cache_path("unskew"))


def cached_images(
    owner: str, paths: Sequence[str], spec: InputSpec
) -> tuple[Pixels, list[ExampleInfo]]:
    """The mapped pixels of `paths`. An owner has one entry per spec, replaced when files change."""
    from filelock import FileLock

    entry = cache_folder() / "images" / digest(ascii((owner, spec)).encode())
    stamp = _stamp(paths)
    shape = (len(paths), *spec.shape)
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "lock"):
            infos = _read_entry(entry, stamp, int(np.prod(shape)))
            if infos is None:
                infos = _write_entry(entry, stamp, paths, spec)
            return np.asarray(np.memmap(entry / "pixels", np.uint8, "r", shape=shape)), infos
    except OSError as error:
        raise UnskewError(
            f"The image cache in {cache_folder()} cannot be written ({error}). Make room there, "
            "or set UNSKEW_CACHE to another folder."
        ) from error


def _stamp(paths: Sequence[str]) -> str:
    """Changes with any file. The change time catches a copy that keeps the modification time."""
    states = [f"format {_FORMAT}"]
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116 (three times faster than through Path)
            states.append(f"{path!a} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
        except OSError:
            states.append(f"{path!a} missing")
    return digest("\n".join(states).encode())


def _read_entry(entry: Path, stamp: str, size: int) -> list[ExampleInfo] | None:
    try:
        index = json.loads((entry / "index.json").read_bytes())
        is_current = index["stamp"] == stamp and (entry / "pixels").stat().st_size == size
    except (FileNotFoundError, ValueError):
        return None
    return [ExampleInfo(*row) for row in index["facts"]] if is_current else None


def _write_entry(
    entry: Path, stamp: str, paths: Sequence[str], spec: InputSpec
) -> list[ExampleInfo]:
    # The index goes first and comes last, so an interrupted entry is simply absent. The pixels are
    # unlinked, not overwritten, because a running process may have them mapped.
    (entry / "index.json").unlink(missing_ok=True)
    (entry / "pixels").unlink(missing_ok=True)
    infos = []
    with (entry / "pixels").open("wb") as file:
        for pixels, batch_infos in decode_files(paths, spec):
            file.write(pixels.data)
            infos += batch_infos
        file.flush()
        os.fsync(file.fileno())
    (entry / "index.json").write_text(json.dumps({"stamp": stamp, "facts": infos}))
    return infos
