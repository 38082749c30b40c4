"""dSprites: white shapes on black. The label is the shape."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unskew.config.data import DataSettings
from unskew.data.benchmarks.factors import FactorData
from unskew.data.benchmarks.partition import choose_skew
from unskew.data.benchmarks.published_files import PublicFile
from unskew.data.federation import Federation
from unskew.data.sources.npz import open_npz, read_array, read_header
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.images.formats import Pixels

_FILE = PublicFile(
    "dsprites",
    "https://github.com/deepmind/dsprites-dataset/raw/master/"
    "dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz",
    "md5:7da33b31b13a06f4b04a70402ce90c2e",
)
_SHAPES = ("square", "ellipse", "heart")
_FACTORS = ("scale", "orientation", "x", "y")
_SLAB = 2048


def load_dsprites(settings: DataSettings, spec: InputSpec) -> Federation:
    skew = choose_skew(settings, "dsprites", _FACTORS, "orientation")
    path = _FILE.locate(settings.data_dir, "dsprites_subset.npz")
    try:
        latents = read_array(path, "latents_classes")
    except InputError as error:
        raise _FILE.damaged(path, "`latents_classes` cannot be read") from error
    if latents.shape[1:] not in [(5,), (6,)] or not np.isin(latents[:, -5], range(3)).all():
        raise _FILE.damaged(path, "`latents_classes` does not hold the factors")
    shapes, *factors = latents[:, -5:].astype(np.int64).T  # a subset may lack the colour column
    by_name = dict(zip(_FACTORS, factors, strict=True))
    data = FactorData("dsprites", _SHAPES, shapes, by_name, _slabs(path, len(shapes)))
    return data.federation(skew, settings, spec)


def _slabs(path: Path, count: int) -> Iterator[Pixels]:
    """Unpack the images as a stream: all at once they take 3 GB."""
    try:
        with open_npz(path) as archive, archive.open("imgs.npy") as stream:
            if read_header(stream) != ((count, 64, 64), False, np.dtype(np.uint8)):
                raise ValueError("`imgs` does not hold one 64x64 image per row of factors")
            for start in range(0, count, _SLAB):
                length = min(_SLAB, count - start)
                bits = np.frombuffer(stream.read(length * 64 * 64), np.uint8)
                yield bits.reshape(length, 64, 64) * np.uint8(255)
    except (InputError, KeyError) as error:
        raise _FILE.damaged(path, error.__cause__ or error) from error
