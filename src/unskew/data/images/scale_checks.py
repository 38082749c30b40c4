"""What a user must be told about the scales at which images were read."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from unskew.data.federation import InputSpec
from unskew.data.images.decoding import ExampleInfo
from unskew.data.images.scales import UNIT, USUAL, Levels, own_scale, stored_scales
from unskew.errors import InputError, UnskewWarning
from unskew.text import printable, some

_NEARLY_BLACK = 1 / 16
_UNREMARKED_OVERSHOOT = 0.05
_MOST_NORMALISED = 16
"""Standardised pixels stay well within this many deviations, and CT values go far beyond it."""
_MISREAD = (
    "some TIFF files come out inverted or scrambled, because a run of format 1 reads them as it "
    "always did. Convert them to PNG, or train a new run."
)


class _Image(NamedTuple):
    name: str
    extent: Levels
    scale: Levels


def check_scales(
    clients: Mapping[str, tuple[Iterable[str], Sequence[ExampleInfo], InputSpec]],
) -> None:
    """Refuse normalised images, and give one warning for all that cannot be taken for granted.

    By its place, each client has its examples' names and infos, and the spec that it was read with.
    """
    remarks = defaultdict(list)
    for where, (names, infos, spec) in clients.items():
        images = [
            _Image(name, info.extent, info.scale)
            for name, info in zip(names, infos, strict=True)
            if info.extent and info.scale
        ]
        if spec.edition > 1:
            _refuse_normalised(images, where)
        stored = {scale for _, scale in spec.scales}
        for remark in dict.fromkeys([*_on_stored(images, stored), *_on_scales(images, stored)]):
            remarks[remark].append(where)
        if any(info.misread for info in infos):
            remarks[_MISREAD].append(where)
    if remarks:
        message = " ".join(f"{some(places)}: {remark}" for remark, places in remarks.items())
        warnings.warn(message, UnskewWarning, stacklevel=2)


def _refuse_normalised(images: Sequence[_Image], where: str) -> None:
    signed = [i for i in images if i.extent.kind == "float" and own_scale(i.extent).low < 0]
    if signed and all(max(-i.extent.low, i.extent.high) <= _MOST_NORMALISED for i in signed):
        name, (_, low, high), _ = signed[0]
        raise InputError(
            f"{where}: the pixel values of {printable(name)} run from {low:g} to {high:g}, and "
            "should be unnormalised: from 0 to 1, from 0 to 255, or whole numbers."
        )


def _on_stored(images: Sequence[_Image], stored: set[Levels]) -> Iterator[str]:
    if not stored:
        return
    choices = [{s[1:] for s in stored_scales(image.extent, stored)} for image in images]
    ranges = some([f"{low:g} to {high:g}" for low, high in sorted({s[1:] for s in stored})])
    if beyond := [image.name for image, fits in zip(images, choices, strict=True) if not fits]:
        yield (
            f"the run was trained on values from {ranges}, so each image that goes far beyond "
            f"was read at a range of its own: {some(beyond, 3)}. For a new scanner, use `adapt`."
        )
    if any(len(fits) > 1 for fits in choices):
        yield (
            f"the run's clients have different ranges ({ranges}), so each image was read at the "
            "narrowest that holds it. Name the client to use its range."
        )


def _on_scales(images: Sequence[_Image], stored: set[Levels]) -> Iterator[str]:
    by_scale = defaultdict(list)
    for image in images:
        by_scale[image.scale].append(image)
    if UNIT in by_scale and any(scale.kind == "float" for scale in by_scale.keys() - {UNIT}):
        yield "some float images run from 0 to 1, but some run further. Give them one scale."
    for scale, members in by_scale.items():
        span = scale.high - scale.low
        bits = int(span).bit_length()
        reading = f"{bits} bits, with {scale.low:g} as black and {scale.high:g} as white"
        peaks = [i.extent.high - scale.low for i in members if i.extent.high > scale.low]
        if scale != UNIT and 2 * sum(peak <= _NEARLY_BLACK * span for peak in peaks) > len(peaks):
            yield (
                f"most images are nearly black when read at {reading}. If they have fewer bits, "
                "scale their values up to that range."
            )
        elif not stored and scale not in USUAL and span == 2**bits - 1 and bits >= 8:
            yield f"the images were read at {reading}."
        elif scale != UNIT and scale.kind == "float" and min(peaks, default=2) <= 1:
            yield "some float images end at 1 and are black beside the rest. Give them one scale."
        if clipped := [image.name for image in members if _is_clipped(image)]:
            limits = f"{scale.low:g} to {scale.high:g}"
            yield f"values outside {limits} were clipped in {some(clipped, 3)}."


def _is_clipped(image: _Image) -> bool:
    unremarked = _UNREMARKED_OVERSHOOT if image.extent.kind == "float" else 0
    return image.scale.excess(image.extent) > unremarked
