"""3DShapes: a coloured object in a coloured room. The label is the shape."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from unskew.config.data import DataSettings
from unskew.data.benchmarks.factors import FactorData
from unskew.data.benchmarks.partition import choose_skew
from unskew.data.benchmarks.published_files import PublicFile
from unskew.data.federation import Federation
from unskew.inputs import InputSpec
from unskew.inputs.images.formats import Pixels

_FILE = PublicFile(
    "shapes3d",
    "https://storage.googleapis.com/3d-shapes/3dshapes.h5",
    "sha256:0a0f6ed98baff276a50f3a081a7434d788da63cb135a98189b2a5b5769be1785",
)
_SHAPES = ("cube", "cylinder", "sphere", "capsule")
_COLUMNS = ("floor-hue", "wall-hue", "object-hue", "scale", "shape", "orientation")
_SKEWS = ("background", *(column for column in _COLUMNS if column != "shape"))
_PUBLISHED_CLIENTS = {"background": 50, "scale": 10}
_SLAB = 2048


def load_shapes3d(settings: DataSettings, spec: InputSpec) -> Federation:
    import h5py

    skew = choose_skew(settings, "shapes3d", _SKEWS, "background")
    path = _FILE.locate(settings.data_dir)
    try:
        with h5py.File(path, "r") as file:
            images, labels = file["images"], file["labels"]
            if images.shape != (len(labels), 64, 64, 3) or labels.shape[1:] != (len(_COLUMNS),):
                raise _FILE.damaged(path, "its arrays have other shapes than 3DShapes")
            if len(labels) > 480_000 or not np.isin(labels[:, 4], range(len(_SHAPES))).all():
                raise _FILE.damaged(path, "its labels are not those of 3DShapes")
            columns = dict(zip(_COLUMNS, labels[:].T, strict=True))
            shapes = columns.pop("shape").astype(np.int64)
            factors = {k: np.unique(v, return_inverse=True)[1] for k, v in columns.items()}
            factors["background"] = 10 * factors["wall-hue"] + factors["floor-hue"]
            name = "shapes3d (rendered)" if file.attrs.get("rendered") else "shapes3d"
            data = FactorData(name, _SHAPES, shapes, factors, _slabs(images))
            return data.federation(skew, settings, spec, _PUBLISHED_CLIENTS.get(skew))
    except (OSError, KeyError) as error:
        raise _FILE.damaged(path, error) from error


def _slabs(images: Any) -> Iterator[Pixels]:
    """Read whole chunks of the file, so that each is unpacked once."""
    chunk = images.chunks[0] if images.chunks else 1
    length = chunk * max(1, _SLAB // chunk)
    for start in range(0, len(images), length):
        yield images[start : start + length]
