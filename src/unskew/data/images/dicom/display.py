"""From a frame's stored values to the bytes that a viewer shows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.multival import MultiValue
from pydicom.pixels.processing import (
    apply_color_lut,
    apply_modality_lut,
    apply_voi,
    apply_windowing,
)

from unskew.data.images.scales import Levels, to_bytes

_GREY = ("MONOCHROME1", "MONOCHROME2")
_PALETTE = "PALETTE COLOR"
COLOUR_SPACES = (*_GREY, _PALETTE, "RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")


def display(
    frame: NDArray[Any], header: Dataset, index: int, window: tuple[float, float] | None
) -> NDArray[np.uint8]:
    """Grey or RGB. `index` is the frame's place in its file, and `window` replaces the file's."""
    space = header.PhotometricInterpretation
    if space == _PALETTE:
        return _from_palette(frame, header)
    if space not in _GREY:  # YBR has become RGB in decoding
        return _from_bits(frame, header.BitsStored)
    values = _rescaled(frame, _part(header, index, "PixelValueTransformationSequence"))
    if window:
        grey = _through_window(values, *window, "LINEAR")
    else:
        grey = _as_the_file_says(values, _part(header, index, "FrameVOILUTSequence"))
    # Files that say both mean one inversion.
    is_negative = space == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return 255 - grey if is_negative else grey


def _part(header: Dataset, index: int, name: str) -> Dataset:
    """An enhanced file keeps a step of the display with one frame, or with all of them."""
    own = (header.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    groups = [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]
    return next((group[name][0] for group in groups if group.get(name)), header)


def _rescaled(frame: NDArray[Any], part: Dataset) -> NDArray[Any]:
    if part.get("ModalityLUTSequence"):
        return apply_modality_lut(frame.astype(np.int64), _table(part, "ModalityLUTSequence"))
    slope, intercept = _number(part, "RescaleSlope"), _number(part, "RescaleIntercept")
    return frame.astype(np.float64) * (slope or 1) + intercept


def _as_the_file_says(values: NDArray[Any], part: Dataset) -> NDArray[np.uint8]:
    if (tables := part.get("VOILUTSequence")) and tables[0].get("LUTData"):
        entries, first, bits = tables[0].LUTDescriptor
        places = values.astype(np.int64).clip(first, first + (entries or 2**16) - 1)
        return _from_bits(apply_voi(places, _table(part, "VOILUTSequence")), bits)
    if (width := _number(part, "WindowWidth")) > 0:
        function = part.get("VOILUTFunction")
        if function not in ("LINEAR_EXACT", "SIGMOID"):
            function = "LINEAR" if width >= 1 else "LINEAR_EXACT"
        return _through_window(values, _number(part, "WindowCenter"), width, function)
    low, high = float(values.min()), float(values.max())
    return to_bytes(values - low, Levels("float", 0, high - low or 1))


def _through_window(
    values: NDArray[Any], centre: float, width: float, function: str
) -> NDArray[np.uint8]:
    # pydicom maps a window to the range of the stored values, so they are described as bytes.
    view = Dataset()
    view.PhotometricInterpretation, view.BitsStored, view.PixelRepresentation = "MONOCHROME2", 8, 0
    view.WindowCenter, view.WindowWidth, view.VOILUTFunction = centre, width, function
    with np.errstate(over="ignore"):  # far below the centre of a sigmoid
        return np.asarray(apply_windowing(values, view).round(), np.uint8)


def _table(part: Dataset, name: str) -> Dataset:
    """The first table, in 16 bits. With 8, pydicom would find only its first 256 entries."""
    stored = part[name][0]
    entries, first, _ = stored.LUTDescriptor
    values = stored.LUTData
    if isinstance(values, bytes):
        word = "<u2" if stored.original_encoding[1] else ">u2"
        values = np.frombuffer(values, word if len(values) >= 2 * (entries or 2**16) else "u1")
    table, holder = Dataset(), Dataset()
    table.add_new("LUTDescriptor", "SS" if first < 0 else "US", [entries, first, 16])
    table.add_new("LUTData", "US", np.atleast_1d(values).tolist())
    setattr(holder, name, [table])
    return holder


def _from_palette(frame: NDArray[Any], header: Dataset) -> NDArray[np.uint8]:
    entries, first, _ = header.RedPaletteColorLookupTableDescriptor
    header.pop("PixelPresentation", None)  # pydicom would take the palette for a supplement
    palette = apply_color_lut(first + np.arange(entries or 2**16), header)[:, :3]
    if "RedPaletteColorLookupTableData" in header and not header.original_encoding[1]:
        palette = palette.byteswap()  # pydicom reads these as little-endian in any file
    # Some scanners put bytes into entries of 16 bits.
    colours = _from_bits(palette, 16 if palette.max() > 255 else 8)
    return np.asarray(colours.take(frame.astype(np.int64) - first, axis=0, mode="clip"))


def _from_bits(values: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    return to_bytes(values, Levels("integer", 0, 2**bits - 1))


def _number(part: Dataset, name: str) -> float:
    """The first, where there are several, and 0 where there is none."""
    value = part.get(name)
    return float((value[0] if isinstance(value, MultiValue) else value) or 0)
