"""CT and MR volumes, from NIfTI and DICOM. A model sees their slices."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from unskew.errors import InputError
from unskew.inputs.example import ExampleInfo
from unskew.inputs.images import Images, previewing
from unskew.inputs.input import INPUTS, Input
from unskew.inputs.spec import InputSpec
from unskew.inputs.stacks import spread
from unskew.inputs.volumes.nifti import SUFFIXES
from unskew.inputs.volumes.volume import CT_WINDOWS, PERCENTILES, Volume, read_scan
from unskew.metrics import Array
from unskew.progress import advance

MOST_PEEKED = 9


class Volumes(Images):
    """MR has no unit, so each volume is scaled by itself. Only its middle slice is stored."""

    name = "volumes"
    suffixes = SUFFIXES
    has_slices = True

    def read_files(
        self, paths: Sequence[str], spec: InputSpec, owner: str | None = None
    ) -> tuple[Array, list[ExampleInfo]]:
        spec, infos = previewing(spec), []
        middles = np.zeros((len(paths), *spec.shape), np.uint8)
        for row, path in enumerate(paths):
            try:
                middles[row], info = _previewed(path, spec)
            except InputError as error:
                info = ExampleInfo(problem=str(error))
            infos.append(info)
            advance("volumes", row + 1, len(paths))
        return middles, infos

    def kind_of(self, infos: Sequence[ExampleInfo]) -> Input:
        firsts = {i.mode: i.stack.path for i in infos[::-1] if isinstance(i.stack, Volume)}
        if len(firsts) > 1:
            raise InputError(
                f"{firsts[CtVolumes.name]} is CT, but {firsts[Volumes.name]} does not seem to be. "
                "Give one kind. If all are in Hounsfield units, pass a --window, such as 40,400."
            )
        return INPUTS[next(iter(firsts), self.name)]

    def describe(self, shape: tuple[int, ...]) -> str:
        return f"{self.name} in slices of {shape[0]} px"

    def preprocessing(self, spec: InputSpec) -> Iterator[str]:
        yield (
            "Cut the volume into axial slices, or across its coarsest axis if that is 1.2 times as "
            "coarse. Put the front or the head on top, and the right or the front on the left."
        )
        if spec.window:
            yield "Show its values in grey, in the window {:g}, {:g}.".format(*spec.window)
        else:
            yield self._scaling
        side = spec.shape[0]
        yield f"Resize each to {side} by {side} pixels with Pillow's {spec.interpolation} filter."
        yield f"The input is uint8 RGB of shape (slices, {side}, {side}, 3)."

    @property
    def _scaling(self) -> str:
        return "Take the volume's percentiles {:g} and {:g} for black and white.".format(
            *PERCENTILES
        )


class CtVolumes(Volumes):
    name = "CT volumes"

    @property
    def _scaling(self) -> str:
        windows = ", ".join(f"{centre}/{width}" for centre, width in CT_WINDOWS)
        return f"Red, green and blue show Hounsfield units in the windows {windows}."


def are_dicom_volumes(paths: Sequence[str]) -> bool:
    """Whether most of some files are folders of slices, or have frames."""
    from unskew.inputs.volumes.series import has_frames  # pydicom is slow to import

    peeked = [paths[place] for place in spread(np.arange(len(paths)), MOST_PEEKED)]
    return 2 * sum(Path(path).is_dir() or has_frames(path) for path in peeked) > len(peeked)


def _previewed(path: str, spec: InputSpec) -> tuple[Array, ExampleInfo]:
    scan = read_scan(path)
    volume = Volume.of(path, scan, spec.window, spec.kind == CtVolumes.name)
    mode = CtVolumes.name if volume.is_ct else Volumes.name
    if spec.input.has_slices and mode != spec.kind:
        raise InputError(
            f"{path} {'is' if volume.is_ct else 'is not'} CT, unlike the model's data."
        )
    size = "x".join(map(str, volume.shape))
    info = ExampleInfo(volume.digest, size, mode, picture=volume.digest, stack=volume)
    (middle,) = volume.pictures_in(scan, spec, np.array([volume.count // 2]))
    return middle, info._replace(is_dicom=scan.header is None, patient=scan.patient)
