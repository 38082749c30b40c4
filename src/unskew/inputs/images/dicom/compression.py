"""A pydicom plug-in that unpacks the JPEG family with imagecodecs, so no GPL decoder is needed."""

from functools import cache
from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

_END_OF_IMAGE = b"\xff\xd9"
_JPEG_2000 = uid.JPEG2000TransferSyntaxes
_JPEG_FAMILY = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *_JPEG_2000)
SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *_JPEG_FAMILY)


@cache
def decoder_for(syntax: uid.UID) -> Decoder:
    """Apart from pydicom's own, so that the pixels do not depend on what else is installed."""
    decoder = Decoder(syntax)
    if syntax == uid.RLELossless:
        decoder.add_plugin("pydicom", ("pydicom.pixels.decoders.rle", "_decode_frame"))
    elif is_available(syntax):
        decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder


def is_available(syntax: str) -> bool:
    """pydicom asks this of every plug-in."""
    return syntax in _JPEG_FAMILY


def decode_frame(content: bytes, runner: DecodeRunner) -> bytes:
    # With only this much room, a frame that is larger than the header says fails at once.
    count = int(runner.frame_length(unit="pixels"))
    room: Any = bytearray(count * max(2, runner.pixel_dtype.itemsize))
    if runner.transfer_syntax in _JPEG_2000:
        samples = imagecodecs.jpeg2k_decode(content, out=room)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(content, out=room)
        # The sign is the highest stored bit, even where the codec was given wider samples.
        precision = min(runner.get_option("jls_precision"), runner.bits_stored)
        runner.set_option("jls_precision", precision)
    elif _END_OF_IMAGE not in content:  # libjpeg would make up the rest
        raise ValueError("the frame is cut short")
    else:  # one colour space in and out leaves the conversion of YBR to pydicom
        space = "RGB" if runner.samples_per_pixel == 3 else None
        samples = imagecodecs.jpeg8_decode(content, colorspace=space, outcolorspace=space, out=room)
    if samples.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("the frame has another size than the header says")
    runner.set_option("planar_configuration", 0)
    return samples.astype(runner.pixel_dtype).tobytes()
