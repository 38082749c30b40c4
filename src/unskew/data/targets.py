"""Labels that are not one class: several of them, or a number."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.sources.raw import Annotation, RawDataset
from unskew.errors import InputError
from unskew.names import index_labels, key_of, tidy
from unskew.objectives import SEPARATOR

VALUE = "value"
"""The name of a regression's one output."""
RANGES = 4
"""A regression's splits are stratified by this many ranges of the value."""
_MARKS = dict.fromkeys(["1", "1.0", "yes", "true", "y", "x"], True)
_MARKS |= dict.fromkeys(["0", "0.0", "no", "false", "n", ""], False)


def labels_in(label: str) -> list[str]:
    """`a|b` and `a; b`, or a list as Python and JSON write it."""
    if is_list := label.startswith("[") and label.endswith("]"):
        label = label[1:-1]
    parts = re.split("," if is_list else r"[|;]", label)
    return [name for part in parts if (name := tidy(part.strip(" '\"" if is_list else "")))]


def joined_labels(marks: Mapping[str, Any], where: Callable[[int], str]) -> NDArray[Any]:
    """From a column of yes or no for each class."""
    joined = []
    for row, cells in enumerate(zip(*marks.values(), strict=True)):
        held = {name: _MARKS.get(key_of(str(c))) for name, c in zip(marks, cells, strict=True)}
        for name in (name for name in held if held[name] is None):
            cell = marks[name][row]
            raise InputError(f"{where(row)}: {name} is '{cell}'. Mark each label with 1 or 0.")
        joined.append(SEPARATOR.join(filter(held.get, held)))
    return np.array(joined, object)


def renamed(dataset: RawDataset, class_map: Mapping[str, str], task: str) -> RawDataset:
    spellings = {key_of(old): tidy(new) for old, new in class_map.items()}

    def rename(label: str) -> str:
        names = labels_in(label) if task == "multi-label" else [label]
        return SEPARATOR.join(spellings.get(key_of(name), name) for name in names)

    labels = {label: rename(label) for label in {each.label for each in dataset.annotations}}
    annotations = [replace(each, label=labels[each.label]) for each in dataset.annotations]
    return replace(dataset, annotations=annotations)


def targets_of(dataset: RawDataset, classes: Sequence[str], task: str) -> NDArray[Any]:
    """A row per example: its value, or 1 for each label that it has."""
    if task == "regression":
        return np.array([[_value(each, dataset.where)] for each in dataset.annotations])
    targets = np.zeros((len(dataset.annotations), len(classes)), np.float32)
    places: dict[str, Any] = {}
    for row in dataset.readable:
        if (label := dataset.annotations[row].label) not in places:
            places[label] = index_labels(labels_in(label), classes, dataset.where)
        targets[row, places[label]] = 1
    return targets


def stratified(dataset: RawDataset, task: str) -> RawDataset:
    """With the label that the splits go by: an example's rarest, or the range of its value."""
    if task == "regression":
        values = targets_of(dataset, (), task)[:, 0]
        cuts = np.quantile(values, np.arange(1, RANGES) / RANGES)
        strata = list(map(str, cuts.searchsorted(values)))
    else:
        held = [labels_in(each.label) for each in dataset.annotations]
        counts = Counter(name for names in held for name in names)
        strata = [min(names, key=lambda n: (counts[n], n), default="") for names in held]
    pairs = zip(dataset.annotations, strata, strict=True)
    return replace(dataset, annotations=[replace(each, label=stratum) for each, stratum in pairs])


def _value(annotation: Annotation, where: str) -> float:
    try:
        # A comma before three digits may mark thousands as well.
        value = float(re.sub(r",(?!\d{3}$)(?=\d+$)", ".", annotation.label))
    except ValueError:
        value = math.nan
    if not abs(value) < 1e30:
        raise InputError(
            f"{where}: the label of {annotation.name} is {annotation.label!r}, but regression "
            "needs a number. Correct it, or remove that example."
        )
    return value
