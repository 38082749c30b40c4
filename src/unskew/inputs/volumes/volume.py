"""A volume as slices that lie the same way, and look the same, however it was saved."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, Self

import numpy as np
from PIL import Image

from unskew.errors import InputError
from unskew.inputs.images.formats import resize
from unskew.inputs.masks import values_of
from unskew.inputs.spec import InputSpec
from unskew.inputs.stacks import Source
from unskew.inputs.volumes.nifti import SUFFIXES, nifti_file, read_nifti
from unskew.inputs.volumes.scan import Scan
from unskew.metrics import Array

CT_WINDOWS = ((50, 400), (-200, 1600), (40, 120))
"""The centre and width of red, green and blue: soft tissue, air to bone, and brain or liver."""
PERCENTILES = (0.5, 99.5)
AIR = -500
"""In Hounsfield units. No MR image has values below it."""
THICK = 1.2
"""Slices are axial, unless another axis is this much coarser."""


@dataclass(frozen=True, eq=False)
class Volume(Source):
    path: str
    digest: str
    shape: tuple[int, ...]
    """In the file's order of axes."""
    affine: Array
    header: Any = None
    windows: tuple[tuple[float, float], ...] = ()
    is_ct: bool = False
    mask_suffix, unit = ".nii.gz", "mm3"

    @classmethod
    def of(cls, path: str, scan: Scan, window: tuple[float, float] | None, is_ct: bool) -> Self:
        """`is_ct` says that the model takes CT, which a NIfTI file need not show."""
        volume = cls(path, "", scan.values.shape, scan.affine, scan.header)
        state, planes = hashlib.sha256(), volume._upright(scan.values)
        for plane in map(scan.scaled, planes):
            if not np.isfinite(plane).all():
                raise InputError(f"{path} holds NaN or infinity. Fill those voxels, or remove it.")
            state.update(plane.astype(np.float32).tobytes())
        step = 1 + int((planes.size / 1e6) ** (1 / 3))
        low, high = np.percentile(scan.scaled(planes[::step, ::step, ::step]), PERCENTILES)
        if is_ct and not (window or scan.modality) and (low >= 0 or high - low < 50):
            raise InputError(f"{path} is not in Hounsfield units, and the model takes CT.")
        is_ct = scan.modality == "CT" if scan.modality else is_ct or low < AIR
        own = CT_WINDOWS if is_ct else (((low + high) / 2, high - low or 1),)
        return replace(
            volume,
            digest=state.hexdigest()[:32],
            windows=(window,) if window else own,
            is_ct=bool(is_ct or window),
        )

    @property
    def count(self) -> int:
        return self._extents[0]

    @property
    def size(self) -> tuple[int, int]:
        return self._extents[1], self._extents[2]

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(self._steps[self._axes].tolist())

    def pictures(self, spec: InputSpec, places: Array) -> Array:
        return self.pictures_in(_last_read(self.path, self.digest), spec, places)

    def pictures_in(self, scan: Scan, spec: InputSpec, places: Array) -> Array:
        """For one who has just read its file."""
        planes, (centres, widths) = self._upright(scan.values), np.transpose(self.windows)
        pictures = np.empty((len(places), *spec.shape), np.uint8)
        for picture, place in zip(pictures, places, strict=True):
            shares = (scan.scaled(planes[place])[..., None] - centres) / widths + 0.5
            shown = np.broadcast_to((255 * shares.clip(0, 1)).round(), (*self.size, 3))
            picture[:] = resize(Image.fromarray(shown.astype(np.uint8)), spec)
        return pictures

    def read_mask(self, path: str) -> Array:
        if not path.lower().endswith(SUFFIXES):
            raise InputError(f"{path} is the mask of a volume, so save it as one NIfTI file.")
        scan = read_nifti(path)
        is_unplaced = np.array_equal(scan.affine, np.eye(4)) or not (
            scan.header["qform_code"] or scan.header["sform_code"]
        )
        mask = replace(self, shape=scan.values.shape, affine=scan.affine)
        if is_unplaced and self.header and not mask._lies_on(self):
            if not np.array_equal(self._turns, [[0, 1], [1, 1], [2, 1]]):
                raise InputError(
                    f"The mask {path} does not say how it lies, and its voxels may be in the order "
                    f"of {self.path} or mirrored. Save it with that image's affine."
                )
            mask = replace(mask, affine=self.affine)
        if sorted(mask.shape) != sorted(self.shape) or not mask._lies_on(self):
            raise InputError(
                f"The mask {path} does not lie on the grid of {self.path}: they have "
                f"{mask._described} and {self._described}. Resample it to the image's."
            )
        return scan.as_mask(mask._upright(scan.values, self._axes))

    def as_stored(self, numbers: Array) -> Array:
        stored = np.zeros(self.shape, numbers.dtype, "F")
        self._upright(stored)[:] = numbers
        return stored

    def mask_file(self, numbers: Array, classes: Sequence[str]) -> bytes:
        values = values_of(classes, 2**15)
        values = values.astype(np.uint8 if values.max() < 256 else np.int16)
        return nifti_file(values[self.as_stored(numbers)], self.affine, self.header)

    @cached_property
    def _turns(self) -> Array:
        """For each axis of the file, which of right, front and head it is, and whether reversed."""
        from nibabel.orientations import io_orientation

        if np.isnan(turns := io_orientation(self.affine)).any():  # type: ignore[no-untyped-call]
            raise InputError(f"{self.path} has a spacing of 0, so it is unknown how it lies.")
        return np.asarray(turns, int)

    @property
    def _steps(self) -> Array:
        """Toward the right, the front and the head."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0)[self._turns[:, 0].argsort()])

    @cached_property
    def _axes(self) -> list[int]:
        """Which of those three the slices, the rows and the columns follow."""
        lengths = np.array(self.shape)[self._turns[:, 0].argsort()]
        across = int(
            np.argmax(np.where(lengths == 1, np.inf, self._steps.round(3) * [1, 1, THICK]))
        )
        return [across, *(axis for axis in (2, 1, 0) if axis != across)]

    @property
    def _extents(self) -> list[int]:
        return list(np.array(self.shape)[self._turns[:, 0].argsort()][self._axes].tolist())

    def _upright(self, values: Array, axes: list[int] | None = None) -> Array:
        """A view, as a radiologist has it: the front or head on top, and the right on the left."""
        values = np.flip(values, tuple(np.flatnonzero(self._turns[:, 1] < 0)))
        values = values.transpose(self._turns[:, 0].argsort()).transpose(axes or self._axes)
        return values[:, ::-1, ::-1]

    def _lies_on(self, other: Self) -> bool:
        def corners(volume: Volume) -> Array:
            indices = np.array([*product(*((0, n - 1) for n in volume.shape), [1])])
            return np.asarray(indices @ volume.affine.T)

        apart = np.linalg.norm(corners(self)[:, None] - corners(other), axis=-1).min(0)
        is_alike = np.allclose(self._steps, other._steps, 0.01) or 1 in self.shape
        return bool(is_alike and apart.max() < other._steps.min() / 2)

    @property
    def _described(self) -> str:
        corner = ", ".join(f"{value:z.1f}" for value in self.affine[:3, 3])
        return f"{' x '.join(map(str, self.shape))} voxels from ({corner})"


def read_scan(path: str) -> Scan:
    if path.lower().endswith(SUFFIXES):
        return read_nifti(path)
    from unskew.inputs.volumes.series import read_series  # pydicom is slow to import

    return read_series(path)


@lru_cache(1)
def _last_read(path: str, digest: str) -> Scan:
    """A volume's slices are asked for in turn, and only one volume is ever held."""
    return read_scan(path)
