"""A DICOM file's one picture. Of the header's text, only a hash of the patient ID leaves here."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from pydicom import Dataset, FileDataset, dcmread, uid
from pydicom.encaps import generate_fragments, parse_basic_offsets
from pydicom.filereader import read_partial
from pydicom.pixels.utils import as_pixel_options
from pydicom.tag import Tag

from unskew.errors import InputError
from unskew.inputs.images.dicom.compression import SYNTAXES, decoder_for
from unskew.inputs.images.dicom.display import COLOUR_SPACES, display, padding_in
from unskew.inputs.images.dicom.log_filter import silence
from unskew.inputs.images.dicom.patients import patient_key
from unskew.inputs.images.raster import MODES, Raster, check_size

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_CLASS = Tag("SOPClassUID")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_PLAIN_SYNTAXES: dict[tuple[bool | None, bool | None], uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
"""For a file that names none, by whether it is implicit and whether it is little-endian."""


def kind_of(path: str) -> Literal["image", "index", "without pixels"]:
    """A damaged file counts as an image, so that it is refused by name and not passed over."""
    with suppress(Exception), silence(), Path(path).open("rb") as file:
        start = read_partial(file, lambda tag, *_: tag > _CLASS, force=True)
        stated = start.file_meta.get("MediaStorageSOPClassUID") or start.SOPClassUID
        if stated == uid.MediaStorageDirectoryStorage:
            return "index"
        if _CLASS in start and "Image Storage" not in stated.name:
            header = _header(file)
            if header and not any(name in header for name in _PIXELS):
                return "without pixels"
    return "image"


def read_dicom(path: str, window: tuple[float, float] | None) -> Raster:
    """As a viewer shows it."""
    with silence(), Path(path).open("rb") as file:
        try:
            return _read(path, file, window)
        except (InputError, MemoryError):
            raise
        except Exception:  # its text may quote the header
            is_damaged = kind_of(path) == "image"
    if is_damaged:
        raise InputError(f"{path} is a damaged or incomplete DICOM file. Replace or remove it.")
    raise InputError(f"{path} is a DICOM file without pixels, such as a report. Leave it out.")


def _read(path: str, file: BinaryIO, window: tuple[float, float] | None) -> Raster:
    header = _header(file)
    (keyword,) = (name for name in _PIXELS if name in header)
    check_size(path, header.Rows * header.Columns)
    syntax = syntax_of(header)
    if feature := _unsupported(header, syntax):
        raise InputError(
            f"{path} is a DICOM file with {feature} that is not supported. Export it again, "
            "uncompressed and in grey or RGB."
        )
    source: Any = header.buffer if syntax.is_deflated else file
    pixels: Any = header.get_item(keyword, keep_deferred=True)
    if (frames := _count_frames(source, pixels, header, syntax)) > 1:
        raise InputError(
            f"{path} holds {frames} frames, and this model takes one image, and no volume. Save "
            "the frames that you mean as DICOM files of their own, with its window and patient ID, "
            "for example with pydicom's `set_pixel_data`."
        )
    source.seek(pixels.value_tell)
    options = as_pixel_options(header, pixel_keyword=keyword, pixel_vr=pixels.VR)
    frame, _ = decoder_for(syntax).as_array(source, index=0, **options)
    if frame.dtype.kind == "f" and not (np.isfinite(frame) | padding_in(frame, header)).all():
        raise InputError(f"{path} holds NaN or infinity. Replace or remove it.")
    samples = np.atleast_3d(display(frame, header, window))
    ids = (str(header.get(tag) or "") for tag in ("PatientID", "StudyInstanceUID"))
    return Raster(samples, MODES[samples.shape[-1]], is_dicom=True, patient=patient_key(*ids))


def syntax_of(header: Dataset) -> uid.UID:
    return header.file_meta.get("TransferSyntaxUID") or _PLAIN_SYNTAXES[header.original_encoding]


def _header(file: BinaryIO) -> FileDataset:
    """Long values, such as the pixels, stay in the file until they are asked for."""
    file.seek(0)
    return dcmread(file, defer_size=4096, force=True)


def _unsupported(header: Dataset, syntax: uid.UID) -> str | None:
    if syntax not in SYNTAXES:
        return "a compression, such as video,"
    return None if header.PhotometricInterpretation in COLOUR_SPACES else "a colour space"


def _count_frames(source: BinaryIO, pixels: Any, header: Dataset, syntax: uid.UID) -> int:
    """By the pixels as well as the header, from which an anonymiser may have dropped the count."""
    stated = int(header.get("NumberOfFrames") or 1)
    if syntax.is_encapsulated:
        source.seek(pixels.value_tell)
        parse_basic_offsets(source)
        # A frame may come in several fragments, and only its first has the codec's signature.
        starts = [fragment[:3] for fragment in generate_fragments(source)]
        return max(stated, starts.count(starts[0]))
    samples = 2 if header.PhotometricInterpretation == "YBR_FULL_422" else header.SamplesPerPixel
    bits: int = header.Rows * header.Columns * samples * header.BitsAllocated
    held: int = 8 * min(pixels.length, source.seek(0, os.SEEK_END) - pixels.value_tell)
    if pixels.length == _UNDEFINED_LENGTH or held < bits * stated:  # pydicom takes it on trust
        raise ValueError("the pixels do not fit the header")
    return stated if held < bits * stated + 16 else held // bits  # lengths are padded to be even
