"""The list of classes that a user's labels make, and signs that they are not what was meant."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from unskew.data.sources.raw import Datasets
from unskew.errors import InputError
from unskew.names import find_twins, flag, order_classes, refuse_twins, warn
from unskew.tasks import Task
from unskew.text import some

_NUMBER = re.compile(r"[-+]?([0-9]{1,18}([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MANY_FRACTIONS = 10
_MANY_CLASSES = 20


def settle_classes(datasets: Datasets, known: Sequence[str] | None, task: Task) -> tuple[str, ...]:
    """The `known` classes of a trained model, or else those that the data holds."""
    if not task.has_classes:
        return task.outputs
    _warn_of_conflicts(datasets)
    if known is not None:
        return tuple(known)
    places: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for dataset in datasets.values():
        examples = [each for each, info in dataset.described() if not info.problem]
        firsts = {each.label: each.name for each in reversed(examples)}
        for label, count in Counter(each.label for each in examples).items():
            for name in task.classes_in(label):
                places.setdefault(name, firsts[label])
                counts[name] += count
    if not places:
        raise InputError("No example has any label. Check the column of labels.")
    refuse_twins(places, "classes", " --class-map {name}={twin} joins them.")
    if not task.is_multi_label:
        _warn_of_measurements(counts)
        _warn_of_lists(places)
    return order_classes(places)


def doubtful_classes(datasets: Datasets, classes: Sequence[str], task: Task) -> Iterator[str]:
    """A sentence for each sign that the classes are not what the user means."""
    for first, second in find_twins(classes):
        yield (
            f"The classes {first!r} and {second!r} look alike. If they are the same, pass "
            f"{flag('--class-map', f'{second}={first}')}. If not, give one another name that way."
        )
    if not task.is_single_label:
        return
    if len(fractions := [*filter(_is_fraction, classes)]) >= _MANY_FRACTIONS:
        yield (
            f"The labels look like measurements ({some(fractions, 4)}). To predict the number, "
            "pass --task regression. If they are codes of classes, put a letter before each."
        )
    yield from _numbers_among_names(datasets)


def _is_fraction(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label)) and not float(label.replace(",", ".")).is_integer()


def _warn_of_conflicts(datasets: Datasets) -> None:
    """Of images only, since equal vectors may well have different outcomes."""
    pictures: dict[str, dict[str, str]] = defaultdict(dict)
    for dataset in datasets.values():
        for annotation, info in dataset.described():
            if info.picture:
                pictures[info.picture].setdefault(annotation.label, annotation.name)
    if conflicts := [labels for labels in pictures.values() if len(labels) > 1]:
        first = " and ".join(f"{name} ({label})" for label, name in [*conflicts[0].items()][:2])
        warn(
            f"{len(conflicts)} images have more than one label, such as {first}. Each counts as "
            "an example of its own. Keep one label, or list them all in one row of a manifest and "
            "pass --task multi-label."
        )


def _warn_of_measurements(counts: Counter[str]) -> None:
    numbers = [label for label in counts if _NUMBER.fullmatch(label) and not _is_fraction(label)]
    whole = [int(float(label.replace(",", "."))) for label in numbers]
    # Classes are numbered from 0 or 1 with few gaps, which ages and sizes are not.
    is_numbering = bool(whole) and min(whole) in (0, 1) and max(whole) < 2 * len(whole)
    if len(whole) >= _MANY_CLASSES and not is_numbering:
        warn(
            f"The labels look like measurements ({some(sorted(numbers), 4)}), and each value "
            "becomes a class. To predict the number, pass --task regression."
        )
    elif len(counts) >= _MANY_CLASSES and 2 * [*counts.values()].count(1) > len(counts):
        warn(f"Most of the {len(counts)} classes have one example. Check that labels are classes.")


def _warn_of_lists(places: Mapping[str, str]) -> None:
    for label, place in places.items():
        parts = {part.strip(" '\"") for part in re.split(r"[|;,+]", label.strip("[]()"))}
        is_list = len(parts) > 1 and not _NUMBER.fullmatch(label)
        if is_list and (parts <= places.keys() or "|" in label or label.startswith("[")):
            warn(
                f"The label {label!r} ({place}) looks like several, but becomes a class of its "
                "own. To keep them apart, pass --task multi-label."
            )
            return


def _numbers_among_names(datasets: Datasets) -> Iterator[str]:
    parts: dict[str, set[str]] = defaultdict(set)
    for name, dataset in datasets.items():
        for annotation in dataset.annotations:
            parts[f"{name} {annotation.split}".strip()].add(annotation.label)
    numbered = [part for part, labels in parts.items() if all(map(_NUMBER.fullmatch, labels))]
    named = [part for part, labels in parts.items() if not any(map(_NUMBER.fullmatch, labels))]
    if numbered and named:
        yield (
            f"{named[0]} names its classes ({some(sorted(parts[named[0]]), 4)}) and {numbered[0]} "
            f"numbers them ({some(sorted(parts[numbered[0]]), 4)}), so they share none. Label "
            "them alike, as --class-map NUMBER=NAME does."
        )
