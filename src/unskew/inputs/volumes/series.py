"""A folder of DICOM slices, or one file of many frames, put in order by where each lies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset, dcmread

from unskew.errors import InputError
from unskew.inputs.images.dicom import is_dicom
from unskew.inputs.images.dicom.compression import decoder_for
from unskew.inputs.images.dicom.display import GREY, part_of, rescaled
from unskew.inputs.images.dicom.log_filter import silence
from unskew.inputs.images.dicom.patients import patient_key
from unskew.inputs.images.dicom.reader import kind_of, syntax_of
from unskew.inputs.volumes.scan import Scan, check_voxels
from unskew.metrics import Array

FEWEST_SLICES = 5
"""Fewer are taken for single images, unless a mask or a manifest says that they belong together."""
UNEVEN = 0.25
"""The share by which the step between two slices may differ from the usual one."""
AS_IMAGES = "To take each slice as an image of its own, pass --per example."


class _Frame(NamedTuple):
    file: str
    header: Dataset
    place: int

    def geometry(self, group: str, name: str) -> Array | None:
        value = part_of(self.header, group, self.place).get(name)
        return np.array(value, float) if value else None


def is_series(files: Sequence[str]) -> bool:
    """Whether they hold several slices of one scan."""
    places = defaultdict(set)
    for file in files:
        with suppress(Exception):  # it is refused by name when it is read
            header = _header(file)
            if header.Modality in ("CT", "MR", "PT"):
                places[str(header.SeriesInstanceUID)].add(tuple(header.ImagePositionPatient))
    return any(len(each) >= FEWEST_SLICES for each in places.values())


def uid_of(file: str) -> str:
    with suppress(Exception):
        return str(_header(file).SeriesInstanceUID)
    return file


def has_frames(file: str) -> bool:
    with suppress(Exception):
        header = _header(file)
        return int(header.NumberOfFrames) > 1 and header.PhotometricInterpretation in GREY
    return False


def read_series(path: str) -> Scan:
    try:
        with silence():
            return _read(path)
    except (InputError, MemoryError):
        raise
    except Exception:  # its text may quote the header
        raise InputError(
            f"{path} holds damaged DICOM data, or a compression that is not supported. Export it "
            "again, uncompressed, or remove it."
        ) from None


def _read(path: str) -> Scan:
    frames = [*_frames(path)]
    if not frames or (len(frames) == 1 and not Path(path).is_dir()):
        raise InputError(f"{path} is no DICOM series, as the others are. Move it elsewhere.")
    first = frames[0].header
    if (count := len({str(each.header.get("SeriesInstanceUID")) for each in frames})) > 1:
        raise InputError(f"{path} holds {count} DICOM series. Give each a folder of its own.")
    if first.PhotometricInterpretation not in GREY:
        raise InputError(f"{path} is in colour, and a volume must be grey. {AS_IMAGES}")
    check_voxels(path, shape := (len(frames), first.Rows, first.Columns))
    order, affine = _laid_out(path, frames)
    values, turns = np.empty(shape, np.float32), iter(order.argsort())
    for file in dict.fromkeys(each.file for each in frames):
        whole = dcmread(file, force=True)
        whole.file_meta.TransferSyntaxUID = syntax = syntax_of(whole)
        sign = -1 if whole.PhotometricInterpretation == "MONOCHROME1" else 1
        for place, (frame, _) in enumerate(decoder_for(syntax).iter_array(whole)):
            values[next(turns)] = sign * rescaled(frame, whole, place)[0]
    if next(turns, None) is not None:
        raise ValueError("frames are missing")
    ids = (str(first.get(tag) or "") for tag in ("PatientID", "StudyInstanceUID"))
    return Scan(values.T, affine, modality=first.get("Modality") or "", patient=patient_key(*ids))


def _frames(path: str) -> Iterator[_Frame]:
    """Less the scout pictures and reports that lie beside a series."""
    for file in sorted(Path(path).iterdir()) if Path(path).is_dir() else [Path(path)]:
        if file.is_file() and not file.name.startswith(".") and _is_image(file):
            header = _header(str(file))
            if "LOCALIZER" not in (header.get("ImageType") or ()):
                count = int(header.get("NumberOfFrames") or 1)
                yield from (_Frame(str(file), header, place) for place in range(count))


def _laid_out(path: str, frames: Sequence[_Frame]) -> tuple[Array, Array]:
    """The frames' order, and the affine from a column, a row and a place in that order."""
    axes: Any = [f.geometry("PlaneOrientationSequence", "ImageOrientationPatient") for f in frames]
    corners: Any = [f.geometry("PlanePositionSequence", "ImagePositionPatient") for f in frames]
    spacing = frames[0].geometry("PixelMeasuresSequence", "PixelSpacing")
    if any(each is None for each in (*axes, *corners)):
        if len({each.file for each in frames}) > 1:
            raise InputError(f"The slices in {path} do not say where they lie. {AS_IMAGES}")
        step = float(frames[0].header.get("SpacingBetweenSlices") or 1)
        axes, corners = [[1, 0, 0, 0, 1, 0]], [[0, 0, step * each.place] for each in frames]
    if np.ptp(axes, axis=0).max() > 0.01:
        raise InputError(f"The slices in {path} are not parallel. Keep those of one stack.")
    across, down = np.reshape(axes[0], (2, 3))
    heights = np.array(corners) @ (normal := np.cross(across, down))
    steps, order = np.diff(np.sort(heights)), heights.argsort()
    usual = np.sort(steps)[(len(steps) - 1) // 2] if len(steps) else 1.0
    for place in np.flatnonzero((steps < 1e-3) | (abs(steps - usual) > UNEVEN * usual)):
        pair = " and ".join(Path(frames[k].file).name for k in order[place : place + 2])
        fault = "lie at one place" if steps.min() < 1e-3 else "are not a usual step apart"
        raise InputError(
            f"{path} has a slice missing or twice: {pair} {fault}. Export the whole series again. "
            + AS_IMAGES
        )
    start, end = np.array(corners)[order[[0, -1]]]
    rows, columns = (1, 1) if spacing is None else spacing
    along = (end - start) / len(steps) if len(steps) else normal
    affine = np.vstack([np.stack([across * columns, down * rows, along, start], 1), [0, 0, 0, 1]])
    return order, np.diag([-1, -1, 1, 1]) @ affine  # DICOM counts toward the left and the back


def _is_image(file: Path) -> bool:
    with file.open("rb") as opened:
        return is_dicom(file.name, opened.read(132)) and kind_of(str(file)) == "image"


def _header(file: str) -> Dataset:
    with silence():
        return dcmread(file, stop_before_pixels=True, force=True)
