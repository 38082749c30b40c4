"""What the sites' masks mean by their values, and how fine a grid they need."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np

from unskew.data.sources.raw import Datasets, RawDataset
from unskew.errors import HoldsMasks, InputError
from unskew.inputs.masks import MOST_CLASSES, WHITE, Mask
from unskew.names import flag, key_of, order_classes, tidy
from unskew.tasks.classification import SEPARATOR
from unskew.tasks.segmentation import Segmentation
from unskew.text import some

BACKGROUND, FOREGROUND = "0", "1"
SIDES, USUAL_SIDE = (112, 168, 224, 336, 448, 672), 336
STEP = 28
"""A side must hold whole cells of the encoder and of the decoder."""
ENLARGED = 3
"""The encoder has one vector for 14 pixels, so a small picture is enlarged about so often."""
THIN = 8
"""In pixels. What is thinner gets a larger side, if its pictures have the detail."""
NO_CHANCE = 0.01
P = ParamSpec("P")
R = TypeVar("R")


def with_named_values(
    datasets: Datasets, class_map: Mapping[str, str], known: Sequence[str] | None
) -> dict[str, RawDataset]:
    """Where each of a site's masks marks one thing, 255 and 1 are the same."""
    spellings = {key_of(old): tidy(new) for old, new in class_map.items()}
    if spellings.get(BACKGROUND, BACKGROUND) != BACKGROUND:
        raise InputError("In a mask 0 is the background, so --class-map cannot rename it.")
    found = {}
    for name, dataset in datasets.items():
        held = {tuple(mask.classes) for mask in _masks(dataset)}
        is_binary = held <= {(), (1,), (WHITE,)} and str(WHITE) not in (known or ())
        own = spellings
        if is_binary:
            meant = spellings.get(str(WHITE)) or spellings.get(FOREGROUND, FOREGROUND)
            own = dict.fromkeys([str(WHITE), FOREGROUND], meant) | spellings
        annotations = list(dataset.annotations)
        for row, each in enumerate(annotations):
            assert each.mask
            names = {value: own.get(old, old) for value, old in each.mask.classes.items()}
            mask = replace(each.mask, classes={v: n for v, n in names.items() if n != BACKGROUND})
            label = SEPARATOR.join(order_classes(mask.classes.values()))
            annotations[row] = replace(each, label=label, mask=mask)
        found[name] = replace(dataset, annotations=annotations)
    every = [mask for each in found.values() for mask in _masks(each)]
    if every and not (known or any(mask.classes for mask in every)):
        raise InputError("Every mask is empty, so there is nothing to learn. Check the masks.")
    return found


def doubtful_masks(datasets: Datasets, class_map: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each sign that sites use the values differently, or that one is reversed."""
    counts = {
        name: Counter(each for mask in _masks(dataset) for each in {*mask.classes.values()})
        for name, dataset in datasets.items()
    }
    sizes = {name: sum(bool(m.classes) for m in _masks(each)) for name, each in datasets.items()}
    if len(sum(counts.values(), Counter())) > MOST_CLASSES:
        yield f"The masks hold over {MOST_CLASSES} values. Give each class one value in all masks."
    vouched = {tidy(new) for old, new in class_map.items() if key_of(old) == key_of(new)}
    for name, own in counts.items():
        for other, theirs in counts.items():
            for value in sorted(theirs.keys() - own.keys() - vouched):
                if (1 - theirs[value] / sizes[other]) ** sizes[name] < NO_CHANCE:
                    yield (
                        f"The masks of {name} hold the values {some(order_classes(own))}, but "
                        f"those of {other} hold {some(order_classes(theirs))}. Say which are the "
                        f"same, as in --class-map OLD=NEW, where 0 is the background. If {name} "
                        f"truly has no {value}, pass {flag('--class-map', f'{value}={value}')}."
                    )
    for dataset in datasets.values():
        binary = [mask for mask in _masks(dataset) if len(mask.classes) == 1]
        inverted = [mask for mask in _masks(dataset) if mask.is_inverted and mask.classes]
        if 2 * len(inverted) > max(len(binary), len(dataset.readable) / 2) and not vouched:
            value = next(iter(inverted[0].classes.values()))
            yield (
                f"The masks of {dataset.where}, such as {inverted[0].path}, seem to mark the "
                "background, which must be 0. Invert them, or give the background's value as in "
                f"--class-map VALUE=0. If they are right, pass --class-map {value}={value}."
            )


def side_for(datasets: Datasets, asked: int | None) -> int:
    """The largest that any site wants, which is also what real sites agree on."""
    if asked and asked % STEP:
        raise InputError(f"For segmentation --image-size must be a multiple of {STEP}, as 336 is.")
    return asked or max(map(_side, datasets.values()))


def _side(dataset: RawDataset) -> int:
    masks = _masks(dataset)
    native = np.median([max(mask.source.size) for mask in masks if mask.source])
    thickness = np.median([mask.thickness for mask in masks if mask.classes] or 1)
    wanted = max(min(ENLARGED * native, USUAL_SIDE), min(THIN / thickness, native))
    return next((side for side in SIDES if side >= wanted), SIDES[-1])


def _masks(dataset: RawDataset) -> list[Mask]:
    return [mask for row in dataset.readable if (mask := dataset.annotations[row].mask)]


def or_segmentation(workflow: Callable[P, R]) -> Callable[P, R]:
    """Data with masks needs no `task`. That shows before any of it is decoded."""

    @wraps(workflow)
    def either(*arguments: P.args, **settings: P.kwargs) -> R:
        try:
            return workflow(*arguments, **settings)
        except HoldsMasks:
            if settings.get("task"):
                raise
        settings["task"] = Segmentation.name
        return workflow(*arguments, **settings)

    return either
