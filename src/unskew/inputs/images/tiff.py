"""A TIFF file's one image. tifffile unpacks the samples, and its tags say what they mean."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from unskew.errors import InputError
from unskew.inputs.example import Levels
from unskew.inputs.images.raster import Raster, check_size, several_pages
from unskew.inputs.images.scales import to_bytes

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_COLOURS = {  # the mode, and how many samples it takes
    PHOTOMETRIC.MINISWHITE: ("L", 1),
    PHOTOMETRIC.MINISBLACK: ("L", 1),
    PHOTOMETRIC.PALETTE: ("RGB", 1),
    PHOTOMETRIC.RGB: ("RGB", 3),
    PHOTOMETRIC.SEPARATED: ("CMYK", 4),
    PHOTOMETRIC.YCBCR: ("RGB", 3),
    PHOTOMETRIC.CIELAB: ("LAB", 3),
}
_JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)

# Without a handler, its remarks on odd tags would be printed, once for every file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(path: str) -> Raster:
    with TiffFile(path) as tiff:
        page = _main_page(tiff, path)
        check_size(path, max(page.imagewidth * page.imagelength, page.tilewidth * page.tilelength))
        if feature := _unsupported(page):
            raise InputError(
                f"{path} is a TIFF with {feature}, which is not supported. Save it as grey or "
                "RGB, for example with `magick IN.tif OUT.png`."
            )
        if _is_cut(page, tiff.filehandle.size):
            raise ValueError("part of its data is missing")
        if page.photometric == PHOTOMETRIC.YCBCR and not _is_decoded_to_rgb(page):
            return _read_ycbcr(path, page)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        return _interpret(np.dstack(list(planes)), page)


def _main_page(tiff: TiffFile, path: str) -> TiffPage:
    """The largest image, provided that the others are only its previews and masks."""
    if not tiff.pages:
        raise ValueError("it holds no image")
    main = tiff.pages.first
    for others in (main.pages or (), tiff.pages):
        for other in others:
            if (page := other.aspage()).offset == main.offset or page.is_mask:
                continue
            if page.imagewidth * page.imagelength > main.imagewidth * main.imagelength:
                main, page = page, main
            if not page.is_reduced and not _is_smaller_copy(page, main):
                raise several_pages(path)
    # These programs may describe only the first image of a stack, and put the rest behind it.
    may_hide = tiff.is_imagej or tiff.is_stk or tiff.is_shaped
    if main.imagedepth > 1 or (may_hide and tiff.series[0].size > main.size):
        raise several_pages(path)
    return main


def _is_smaller_copy(page: TiffPage, main: TiffPage) -> bool:
    """Many programs do not mark the levels of a pyramid."""
    factor = main.imagewidth / page.imagewidth
    return factor >= 1.9 and abs(main.imagelength / factor - page.imagelength) <= 2


def _unsupported(page: TiffPage) -> str | None:
    if page.photometric not in _COLOURS:
        return f"the colour space {getattr(page.photometric, 'name', page.photometric)}"
    # Not imported by name: its caches fill as files are read, which would change the code hash.
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return f"the compression {getattr(page.compression, 'name', page.compression)}"
    if page.dtype is None or page.dtype.kind not in "buif":
        return f"{page.bitspersample}-bit samples of type {page.dtype or page.sampleformat}"
    mode, colours = _COLOURS[PHOTOMETRIC(page.photometric)]
    extra = page.samplesperpixel - colours
    if extra not in (0, 1) or (extra and mode != "RGB" and not (mode == "L" and _alpha(page))):
        return f"{page.samplesperpixel} bands"
    if mode == "LAB" and page.bitspersample != 8:
        return f"{page.bitspersample}-bit Lab"
    return None


def _is_cut(page: TiffPage, size: int) -> bool:
    """tifffile would leave the missing part black."""
    if page.is_contiguous and not page.is_subsampled:
        return page.dataoffsets[0] + page.nbytes > size
    ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)))
    return len(ends) < math.prod(page.chunked) or max(ends) > size


def _read_ycbcr(path: str, page: TiffPage) -> Raster:
    """tifffile leaves this conversion to its user. libtiff makes it, and flips but never turns."""
    from imagecodecs import tiff_decode

    samples = tiff_decode(Path(path).read_bytes(), index=page.index, asrgb=True)
    turn_left_to_do = {5: 5, 6: 7, 7: 5, 8: 7}.get(page.tags.valueof("Orientation"))
    return Raster(samples[..., :3], "RGB", turn_left_to_do)


def _interpret(samples: NDArray[Any], page: TiffPage) -> Raster:
    mode, colours = _COLOURS[PHOTOMETRIC(page.photometric)]
    alpha = _alpha(page) if samples.shape[-1] > colours else ""
    samples = samples[..., : colours + len(alpha)]
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).T
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        opacity = _unpacked(samples[..., 1:], page).astype(np.uint8)
        samples = np.dstack([palette.take(samples[..., 0], axis=0), opacity])
    else:
        samples = _unpacked(samples, page)
    is_negative = page.photometric == PHOTOMETRIC.MINISWHITE
    return Raster(samples, mode + alpha, page.tags.valueof("Orientation"), is_negative)


def _unpacked(samples: NDArray[Any], page: TiffPage) -> NDArray[Any]:
    """A depth such as 4 or 12 bits is stated, so nothing about it is left to be worked out."""
    bits = page.bitspersample
    if samples.dtype.kind == "u" and isinstance(bits, int) and bits < 8 * samples.itemsize:
        return to_bytes(samples, Levels("integer", 0, 2**bits - 1))
    return samples


def _alpha(page: TiffPage) -> str:
    meaning = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
    return {EXTRASAMPLE.ASSOCALPHA: "a", EXTRASAMPLE.UNASSALPHA: "A"}.get(EXTRASAMPLE(meaning), "")


def _is_decoded_to_rgb(page: TiffPage) -> bool:
    return page.compression in _JPEG and page.planarconfig == 1
