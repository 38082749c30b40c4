"""BMP files whose colours lie in bit fields that Pillow has no unpacker for."""

import struct
from pathlib import Path

import numpy as np

from unskew.inputs.example import Levels
from unskew.inputs.images.raster import MODES, Raster, check_size
from unskew.inputs.images.scales import to_bytes

_BIT_FIELDS, _ALPHA_BIT_FIELDS = 3, 6
HEADER = struct.Struct("<2s8xIIii2xHI20x4I")


def has_bit_fields(head: bytes) -> bool:
    if len(head) < HEADER.size:
        return False
    signature, _, header_size, _, _, bits, compression, *_ = HEADER.unpack_from(head)
    is_masked = compression in (_BIT_FIELDS, _ALPHA_BIT_FIELDS) and bits in (16, 32)
    return bool(signature == b"BM" and header_size >= 40 and is_masked)


def read_bit_fields(path: str, head: bytes) -> Raster:
    _, start, header_size, width, height, bits, compression, *masks = HEADER.unpack_from(head)
    check_size(path, abs(width * height))
    if not masks[3] or (header_size < 56 and compression != _ALPHA_BIT_FIELDS):
        del masks[3]
    stride = (width * bits + 31) // 32 * 32 // bits
    words = np.fromfile(Path(path), f"<u{bits // 8}", abs(height) * stride, offset=start)
    if len(words) < abs(height) * stride:
        raise ValueError("part of its data is missing")
    rows = words.reshape(-1, stride)[:: -1 if height > 0 else 1, :width]
    bands = [to_bytes(rows & mask, Levels("integer", 0, mask or 1)) for mask in masks]
    return Raster(np.dstack(bands), MODES[len(bands)])
