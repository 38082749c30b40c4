"""Which values are black and white in images that do not hold plain bytes.

A type does not tell: floats run to 1 or to 255, and scanners put 12 bits into 16. So the values
decide, and they decide for all of a site's images at once, which keeps a dark image dark.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.inputs.example import Levels

OVERSHOOT = 0.25
"""How far floats may pass 0 and their top, as they do after resampling. The excess is clipped.

Any image may pass a stored scale by as much.
"""
UNIT = Levels("float", 0, 1)
USUAL = (
    UNIT,
    Levels("float", 0, 255),
    Levels("integer", 0, 255),
    Levels("integer", 0, 65535),
    Levels("16-bit", 0, 65535),
)
"""The scales that go without saying."""


def extent_of(values: NDArray[Any]) -> Levels | None:
    """The values that an image holds. None for bytes and booleans, whose scale is fixed."""
    if values.dtype in (np.uint8, np.bool_):
        return None
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinity")
    if values.dtype.kind == "f":
        return Levels("float", low, high)
    # Bytes that were widened to 16 bits show it, however dark they are.
    if 257 < high < 65535 and low >= 0 and not (values % 257).any() and len(np.unique(values)) > 2:
        high = 65535
    return Levels("16-bit" if values.itemsize == 2 else "integer", low, high)


def own_scale(extent: Levels) -> Levels:
    """The narrowest scale for an image that stands alone."""
    kind, low, high = extent
    if kind == "float":
        is_positive = low >= -OVERSHOOT * max(high, 1)
        for white in (1, 255):
            if max(high, -low) <= white * (1 + OVERSHOOT) and is_positive:
                return Levels(kind, 0, white)
    return _whole_bits(extent)


def stored_scales(extent: Levels, stored: Iterable[Levels]) -> list[Levels]:
    """The stored scales that suit an image equally well, narrowest first.

    Any kind will do, but the image's own is preferred, and then a scale that clips nothing.
    """
    if own_scale(extent) == UNIT:
        return [UNIT]
    fits = {scale for scale in stored if scale.excess(extent) <= OVERSHOOT}
    fits = {scale for scale in fits if scale.kind == extent.kind} or fits
    fits = {scale for scale in fits if not scale.excess(extent)} or fits
    return sorted(fits, key=lambda scale: (scale.high - scale.low, scale))


def common_scales(extents: Sequence[Levels]) -> list[Levels]:
    """The scale of each of a site's images: the narrowest that holds all those of its kind.

    Floats from 0 to 1 keep their scale.
    """
    own = [own_scale(extent) for extent in extents]
    common = {UNIT: UNIT}
    for kind in {scale.kind for scale in own}:
        rows = [row for row, scale in enumerate(own) if scale.kind == kind and scale not in common]
        if not rows:
            continue
        # Overshoot that an image's own scale clips does not widen the others'.
        low = min(max(extents[row].low, own[row].low) for row in rows)
        high = max(min(extents[row].high, own[row].high) for row in rows)
        common |= dict.fromkeys((own[row] for row in rows), _whole_bits(Levels(kind, low, high)))
    return [common[scale] for scale in own]


def to_bytes(values: NDArray[Any], scale: Levels | None) -> NDArray[np.uint8]:
    if scale is None:
        return values * np.uint8(255) if values.dtype == np.bool_ else values
    scaled = (values.astype(np.float32) - scale.low) * (255 / (scale.high - scale.low))
    return np.asarray(scaled.round().clip(0, 255), np.uint8)


def _whole_bits(extent: Levels) -> Levels:
    """8, 10, 12 or more bits. They start at 0 or, as in CT, at a negative power of two."""
    kind, low, high = extent
    black = -(2 ** max(7, (int(np.ceil(-low)) - 1).bit_length())) if low < 0 else 0
    bits = max(8, int(max(high, 0) - black).bit_length())
    return Levels(kind, black, black + 2 ** (bits + bits % 2) - 1)
