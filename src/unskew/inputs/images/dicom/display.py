"""From a frame's stored values to the bytes that a viewer shows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.multival import MultiValue
from pydicom.pixels.processing import apply_color_lut, apply_windowing

from unskew.inputs.example import Levels
from unskew.inputs.images.scales import to_bytes

GREY = ("MONOCHROME1", "MONOCHROME2")
_PALETTE = "PALETTE COLOR"
COLOUR_SPACES = (*GREY, _PALETTE, "RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")


def display(
    frame: NDArray[Any], header: Dataset, window: tuple[float, float] | None
) -> NDArray[np.uint8]:
    """Grey or RGB, with black for padding. `window` replaces the file's."""
    space = header.PhotometricInterpretation
    if space not in (*GREY, _PALETTE):  # YBR has become RGB in decoding
        return _from_bits(frame, header.BitsStored)
    native = ~padding_in(frame, header)
    shown = np.zeros((*frame.shape, 3) if space == _PALETTE else frame.shape, np.uint8)
    if space == _PALETTE:
        shown[native] = _from_palette(frame[native], header)
    elif native.any():
        shown[native] = _grey(frame[native], header, window)
    return shown


def padding_in(frame: NDArray[Any], header: Dataset) -> NDArray[np.bool_]:
    """The pixels that are no part of the image, by their stored values (PS3.3 C.7.5.1.1.2)."""
    kind = {"float32": "Float", "float64": "DoubleFloat"}.get(frame.dtype.name, "")
    value, limit = (header.get(f"{kind}PixelPadding{end}") for end in ("Value", "RangeLimit"))
    if value is None:
        return np.zeros(frame.shape, bool)
    # The cast mends a value that was written as unsigned for signed pixels, or the reverse.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(frame.dtype))
    if np.isnan(low):
        return np.asarray(np.isnan(frame))
    # Padding lies outside the image's range. A value inside it, such as 0 in CT, is tissue too.
    is_outside = not frame.min() < low <= high < frame.max()
    return np.asarray((low <= frame) & (frame <= high) & is_outside)


def _grey(
    stored: NDArray[Any], header: Dataset, window: tuple[float, float] | None
) -> NDArray[np.uint8]:
    values, is_signed = rescaled(stored, header)
    if window:
        grey = _through_window(values, *window, "LINEAR")
    else:
        grey = _as_the_file_says(values, is_signed, part_of(header, "FrameVOILUTSequence"))
    # Files that say both mean one inversion.
    is_inverse = header.get("PresentationLUTShape") == "INVERSE"
    return 255 - grey if is_inverse or header.PhotometricInterpretation == "MONOCHROME1" else grey


def part_of(header: Dataset, name: str, frame: int = 0) -> Dataset:
    """An enhanced file keeps a step of the display with its frame, or in a shared group."""
    own = (header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]
    return next((group[name][0] for group in groups if group.get(name)), header)


def rescaled(stored: NDArray[Any], header: Dataset, frame: int = 0) -> tuple[NDArray[Any], bool]:
    """With whether any value that the file could store would come out negative."""
    part, is_signed = (
        part_of(header, "PixelValueTransformationSequence", frame),
        stored.dtype.kind != "u",
    )
    if tables := part.get("ModalityLUTSequence"):
        return _looked_up(stored, is_signed, tables[0]), False
    slope, intercept = _number(part, "RescaleSlope") or 1, _number(part, "RescaleIntercept")
    count = 2 ** (header.get("BitsStored") or header.BitsAllocated)
    ends = (-count / 2, count / 2 - 1) if is_signed else (0, count - 1)
    lowest = min(end * slope for end in ends) + intercept
    return stored.astype(np.float64) * slope + intercept, lowest < 0


def _as_the_file_says(values: NDArray[Any], is_signed: bool, part: Dataset) -> NDArray[np.uint8]:
    if (tables := part.get("VOILUTSequence")) and tables[0].get("LUTData"):
        return _from_bits(_looked_up(values, is_signed, tables[0]), tables[0].LUTDescriptor[2])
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


def _looked_up(values: NDArray[Any], is_signed: bool, table: Dataset) -> NDArray[Any]:
    """pydicom would guess the sign of the table's start, and cut one of bytes at 256 entries."""
    count, start = table.LUTDescriptor[0] % 2**16 or 2**16, table.LUTDescriptor[1] % 2**16
    entries = table.LUTData
    if isinstance(entries, bytes):
        word = "<u2" if table.original_encoding[1] else ">u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * count else "u1")
    if start >= 2**15:
        # The start is signed if the input is (PS3.3 C.11.2.1.1). Some files break that rule, which
        # shows in a table that misses the image unless it is read the other way.
        starts = (start - 2**16, start) if is_signed else (start, start - 2**16)
        start = max(starts, key=lambda s: bool(s <= values.max() and values.min() < s + count))
    places = (values.astype(np.int64) - start).clip(0, count - 1)
    return np.asarray(np.atleast_1d(entries)[places])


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
