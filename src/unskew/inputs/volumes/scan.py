"""A volume as its file holds it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from unskew.errors import InputError
from unskew.metrics import Array

MOST_VOXELS = 400_000_000


@dataclass(frozen=True)
class Scan:
    values: Array
    """In the file's own type, since floats would take up to eight times the memory."""
    affine: Array
    """From a voxel's indices to millimetres toward the right, the front and the head."""
    slope: float = 1.0
    intercept: float = 0.0
    modality: str = ""
    """As DICOM names it. NIfTI does not."""
    patient: str = ""
    header: Any = None
    """NIfTI's, so that a mask can be written with the same."""

    def scaled(self, values: Array) -> Array:
        if (self.slope, self.intercept) == (1, 0):
            return values
        return np.asarray(values * np.float32(self.slope) + np.float32(self.intercept))

    def as_mask(self, values: Array) -> Array:
        """A mask that was saved with an image's header has been scaled, and rounded on the way."""
        values = self.scaled(values)
        is_whole = values.dtype.kind == "f" and all(abs(v - v.round()).max() < 0.02 for v in values)
        return values.round() if is_whole else values


def check_voxels(path: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VOXELS:
        raise InputError(f"{path} has more than {MOST_VOXELS:,} voxels. Crop or resample it.")
