"""Images are first read each at its own scale. Here a client's are brought to a common one."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from unskew.data.federation import InputSpec
from unskew.data.images.decoding import THREADS, ExampleInfo
from unskew.data.images.scales import UNIT, USUAL, Levels, common_scales, to_bytes
from unskew.errors import UnskewWarning
from unskew.text import some

_NEARLY_BLACK = 1 / 16
_UNREMARKED_OVERSHOOT = 0.05
_MISREAD = (
    "some TIFF files come out inverted or scrambled, because a run of format 1 reads them as it "
    "always did. Convert them to PNG, or train a new run."
)


def rescale(
    pixels: NDArray[Any], infos: Sequence[ExampleInfo], spec: InputSpec
) -> list[ExampleInfo]:
    """Write over the rows of `pixels` that are not at the common scale yet."""
    infos = list(infos)
    extents = {row: info.extent for row, info in enumerate(infos) if info.extent}
    if spec.edition == 1 or not extents:
        return infos
    known = [scale for _, scale in spec.scales]
    wanted = dict(zip(extents, common_scales(list(extents.values()), known), strict=True))

    def redo(row: int) -> None:
        info, scale = infos[row], wanted[row]
        if info.read_at:
            pixels[row], again = info.read_at(scale)
            infos[row] = again._replace(picture=info.picture)
        else:  # floats from 0 to 1, of which next to nothing is left
            pixels[row] = to_bytes(pixels[row] / 255, scale)
            infos[row] = info._replace(scale=scale)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(redo, [row for row in wanted if wanted[row] != infos[row].scale]))
    return infos


def scales_in(infos: Sequence[ExampleInfo], spec: InputSpec) -> list[Levels]:
    """Those that later images must be read at too. Floats from 0 to 1 are told by their values."""
    return sorted({info.scale for info in infos if info.scale and spec.edition > 1} - {UNIT})


def warn_of_scales(clients: Mapping[str, Sequence[ExampleInfo]]) -> None:
    """One warning for all that a user could not take for granted. The keys name the clients."""
    remarks = defaultdict(list)
    for where, infos in clients.items():
        read = [(info.extent, info.scale) for info in infos if info.extent and info.scale]
        for remark in dict.fromkeys(_remarks(read)):
            remarks[remark].append(where)
        if any(info.misread for info in infos):
            remarks[_MISREAD].append(where)
    if remarks:
        message = " ".join(f"{some(places)}: {remark}" for remark, places in remarks.items())
        warnings.warn(message, UnskewWarning, stacklevel=2)


def _remarks(read: Sequence[tuple[Levels, Levels]]) -> Iterator[str]:
    by_scale = defaultdict(list)
    for extent, scale in read:
        by_scale[scale].append(extent)
    if UNIT in by_scale and any(scale.kind == "float" for scale in by_scale.keys() - {UNIT}):
        yield "most float images run from 0 to 1, but some run further. Give them one scale."
    for scale, extents in by_scale.items():
        span = scale.high - scale.low
        bits = int(span).bit_length()
        reading = f"{bits} bits, with {scale.low:g} as black and {scale.high:g} as white"
        peaks = [extent.high - scale.low for extent in extents if extent.high > scale.low]
        if scale != UNIT and 2 * sum(peak <= _NEARLY_BLACK * span for peak in peaks) > len(peaks):
            yield (
                f"most images are nearly black when read at {reading}. If they have fewer bits, "
                "scale their values up to that range."
            )
        elif scale not in USUAL and span == 2**bits - 1 and bits >= 8:
            yield f"the images were read at {reading}."
        elif scale != UNIT and scale.kind == "float" and min(peaks, default=2) <= 1:
            yield "some float images end at 1 and are black beside the rest. Give them one scale."
        excess = max(max(scale.low - extent.low, extent.high - scale.high) for extent in extents)
        if excess > _UNREMARKED_OVERSHOOT * span:
            yield f"values outside {scale.low:g} to {scale.high:g} were clipped."
