"""What the sites' masks mean by their values, and how fine a grid they need."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from unskew.config.layers import gather
from unskew.data.sources.raw import Datasets, RawDataset
from unskew.errors import HoldsMasks, InputError
from unskew.inputs.masks import MOST_CLASSES, WHITE, Mask, name_of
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
    """Where every mask marks one thing, 255 and 1 are the same."""
    spellings = {key_of(old): tidy(new) for old, new in class_map.items()}
    if spellings.get(BACKGROUND, BACKGROUND) != BACKGROUND:
        raise InputError("In a mask 0 is the background, so --class-map cannot rename it.")
    held = {tuple(mask.classes) for dataset in datasets.values() for mask in _masks(dataset)}
    if held <= {(), (1,), (WHITE,)} and str(WHITE) not in (known or ()):
        named = (spellings.get(key, BACKGROUND) for key in (str(WHITE), FOREGROUND))
        meant = next((name for name in named if name != BACKGROUND), FOREGROUND)
        spellings = dict.fromkeys([str(WHITE), FOREGROUND], meant) | spellings
    found = {}
    for name, dataset in datasets.items():
        annotations = list(dataset.annotations)
        for row, each in enumerate(annotations):
            assert each.mask
            names = {value: spellings.get(old, old) for value, old in each.mask.classes.items()}
            mask = replace(each.mask, classes={v: n for v, n in names.items() if n != BACKGROUND})
            label = SEPARATOR.join(order_classes(mask.classes.values()))
            annotations[row] = replace(each, label=label, mask=mask)
        found[name] = replace(dataset, annotations=annotations)
    is_read = not any(info.problem for each in found.values() for info in each.infos)
    if is_read and not (known or any(m.classes for each in found.values() for m in _masks(each))):
        raise InputError("Every mask is empty, so there is nothing to learn. Check the masks.")
    return found


def doubtful_masks(datasets: Datasets, class_map: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each sign that sites use the values differently, or that one is reversed."""
    counts = {
        name: Counter(each for mask in _masks(dataset) for each in {*mask.classes.values()})
        for name, dataset in datasets.items()
    }
    sizes = {
        name: sum(bool(mask.classes) for mask in _masks(each)) or len(each.readable)
        for name, each in datasets.items()
    }
    if len(sum(counts.values(), Counter())) > MOST_CLASSES:
        yield f"The masks hold over {MOST_CLASSES} values. Give each class one value in all masks."
    vouched = vouched_for(class_map)
    for name, own in counts.items():
        for other, theirs in counts.items():
            for value in sorted(theirs.keys() - own.keys() - vouched):
                if (1 - theirs[value] / sizes[other]) ** sizes[name] < NO_CHANCE:
                    held = [some([BACKGROUND, *order_classes(each)]) for each in (own, theirs)]
                    yield (
                        f"The masks of {name} hold the values {held[0]}, but those of {other} "
                        f"{held[1]}. Say which are the same, as in --class-map OLD=NEW. If {name} "
                        f"truly has no {value}, pass {flag('--class-map', f'{value}={value}')}."
                    )
    for dataset in datasets.values():
        inverted = [mask for mask in _masks(dataset) if mask.classes.get(mask.surround)]
        value = inverted[0].classes[inverted[0].surround] if inverted else ""
        if 2 * len(inverted) > len(dataset.readable) and value not in vouched:
            yield (
                f"The masks of {dataset.where}, such as {inverted[0].path}, seem to mark the "
                "background, which must be 0. Correct them, or if another value marks the object, "
                f"pass {flag('--class-map', f'{name_of(inverted[0].surround)}=0')}. If they are "
                f"right, pass {flag('--class-map', f'{value}={value}')}."
            )


def vouched_for(class_map: Mapping[str, str]) -> set[str]:
    """The values that the user has confirmed, by mapping them to themselves."""
    return {tidy(new) for old, new in class_map.items() if key_of(old) == key_of(new)}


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
            config: Any = settings.get("config")
            if settings.get("task") or "task" in gather(config, {}):
                raise
        settings["task"] = Segmentation.name
        return workflow(*arguments, **settings)

    return either
