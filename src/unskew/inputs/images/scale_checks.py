"""Which scales are too doubtful to read images at, and what a user must be told of the rest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from unskew.errors import InputError
from unskew.inputs.example import ExampleInfo, Levels
from unskew.inputs.images.scales import UNIT, USUAL, own_scale, stored_scales
from unskew.inputs.spec import InputSpec
from unskew.names import warn
from unskew.text import printable, some

_NEARLY_BLACK = 1 / 16
_DARK_BY_CHANCE = 8
"""Fewer images than this may all be dark, and still come from the scanner that a run knows."""
_UNREMARKED_OVERSHOOT = 0.05
_MOST_NORMALISED = 16
"""Standardised pixels stay well within this many deviations, and CT values go far beyond it."""
_MISREAD = (
    "some TIFF files come out inverted or scrambled, because this model learned from them as "
    "Pillow reads them. Convert them to PNG, or train a new run."
)


class _Image(NamedTuple):
    name: str
    extent: Levels
    scale: Levels


class _Remark(NamedTuple):
    text: str
    refuses: bool = False


def check_scales(
    clients: Mapping[str, tuple[Iterable[str], Sequence[ExampleInfo], InputSpec]],
) -> None:
    """Refuse images whose black and white would be a guess, and give one warning for the rest.

    By its place, each site has its examples' names and infos, and the spec that it was read with.
    """
    remarks = defaultdict(list)
    for where, (names, infos, spec) in clients.items():
        images = [
            _Image(name, info.extent, info.scale)
            for name, info in zip(names, infos, strict=True)
            if info.extent and info.scale
        ]
        if not spec.plain_reading:
            _refuse_normalised(images, where)
        stored = {scale for _, scale in spec.scales}
        for remark in dict.fromkeys([*_on_stored(images, stored), *_on_scales(images, stored)]):
            if remark.refuses and not spec.plain_reading:
                raise InputError(f"{where}: {remark.text}")
            remarks[remark.text].append(where)
        if any(info.misread for info in infos):
            remarks[_MISREAD].append(where)
    if remarks:
        warn(" ".join(f"{some(places)}: {remark}" for remark, places in remarks.items()))


def _refuse_normalised(images: Sequence[_Image], where: str) -> None:
    signed = [i for i in images if i.extent.kind == "float" and own_scale(i.extent).low < 0]
    if signed and all(max(-i.extent.low, i.extent.high) <= _MOST_NORMALISED for i in signed):
        name, (_, low, high), _ = signed[0]
        raise InputError(
            f"{where}: the pixel values of {printable(name)} run from {low:g} to {high:g}, and "
            "should be unnormalised: from 0 to 1, from 0 to 255, or whole numbers."
        )


def _on_stored(images: Sequence[_Image], stored: set[Levels]) -> Iterator[_Remark]:
    if not stored:
        return
    ranges = some([f"{low:g} to {high:g}" for low, high in sorted({s[1:] for s in stored})])
    for image in images:
        name, fits = printable(image.name), stored_scales(image.extent, stored)
        if not fits:
            yield _Remark(
                f"the run was trained on values from {ranges}, and {name} goes far beyond. Scale "
                "it to that range or to 8 bits. For a new scanner, use `adapt`.",
                refuses=True,
            )
        elif wider := [scale for scale in fits if scale[1:] != fits[0][1:]]:
            differ = f"the run's sites have different ranges ({ranges})"
            if not all(_is_nearly_black(image.extent, scale) for scale in wider):
                yield _Remark(
                    f"{differ}, and {name} could have more than one. Name its site with "
                    "--client, or save it in 8 bits. For a new scanner, use `adapt`.",
                    refuses=True,
                )
            yield _Remark(
                f"{differ}, so each image was read at the only one that does not leave it nearly "
                "black. Name the site to use its range."
            )


def _on_scales(images: Sequence[_Image], stored: set[Levels]) -> Iterator[_Remark]:
    floats = [image for image in images if image.extent.kind == "float" and image.extent.high > 0]
    small = [image for image in floats if own_scale(image.extent) == UNIT]
    if small and len(small) < len(floats):
        largest = max(floats, key=lambda image: image.extent.high)
        yield _Remark(
            f"some float images end at 1, such as {printable(small[0].name)}, but "
            f"{printable(largest.name)} runs to {largest.extent.high:g}. Divide each by the value "
            "that is white in it, so that all run from 0 to 1.",
            refuses=True,
        )
    by_scale = defaultdict(list)
    for image in images:
        by_scale[image.scale].append(image)
    for scale, members in by_scale.items():
        span = scale.high - scale.low
        bits = int(span).bit_length()
        reading = f"{bits} bits, with {scale.low:g} as black and {scale.high:g} as white"
        lit = [image for image in members if image.extent.high > scale.low]
        if scale != UNIT and 2 * sum(_is_nearly_black(i.extent, scale) for i in lit) > len(lit):
            widest = max(lit, key=lambda image: image.extent.high - image.extent.low)
            yield _Remark(
                f"most images are nearly black when read at {reading}. The widest, "
                f"{printable(widest.name)}, runs from {widest.extent.low:g} to "
                f"{widest.extent.high:g}. Clip any stray values, or save the images in 8 bits.",
                refuses=not stored or len(lit) >= _DARK_BY_CHANCE,
            )
        elif not stored and scale not in USUAL and span == 2**bits - 1 and bits >= 8:
            yield _Remark(f"the images were read at {reading}.")
        if clipped := [image.name for image in members if _is_clipped(image)]:
            limits = f"{scale.low:g} to {scale.high:g}"
            yield _Remark(f"values outside {limits} were clipped in {some(clipped, 3)}.")


def _is_nearly_black(extent: Levels, scale: Levels) -> bool:
    return extent.high - scale.low <= _NEARLY_BLACK * (scale.high - scale.low)


def _is_clipped(image: _Image) -> bool:
    unremarked = _UNREMARKED_OVERSHOOT if image.extent.kind == "float" else 0
    return image.scale.excess(image.extent) > unremarked
