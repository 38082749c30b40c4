"""Arrays out of .npz files, with their size checked first and without any pickle."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from unskew.errors import InputError

MAX_ARRAY_BYTES = 4 << 30


@contextmanager
def open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    """Any failure to read, in the body too, becomes an InputError."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not a readable .npz file ({error}). Replace it, or write it again with "
            "numpy.savez."
        ) from error


def array_names(path: Path) -> list[str]:
    with open_npz(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Shape, whether the order is Fortran's, and type. Leaves the stream at the first value."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def read_array(path: Path, name: str) -> NDArray[Any]:
    if name not in (names := array_names(path)):
        raise InputError(
            f"{path} has no array `{name}`, only: {', '.join(names) or 'none'}. Save it under "
            f"that name, as in numpy.savez(file, {name}=...)."
        )
    with open_npz(path) as archive, archive.open(f"{name}.npy") as stream:
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{path}: `{name}` holds pickled Python objects, which are never loaded. Save it "
                f"as numbers or text, as in {name}.astype(str)."
            )
        if math.prod(shape) * max(dtype.itemsize, 1) > MAX_ARRAY_BYTES:
            raise InputError(
                f"{path}: `{name}` would unpack to more than {MAX_ARRAY_BYTES >> 30} GiB. Use "
                "image files, which need not fit in memory."
            )
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
