"""The list of classes that a user's labels make, and signs that they are not what was meant."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from unskew.data.disagreements import SURE_FACTOR, other_spelling
from unskew.data.federation import Federation
from unskew.data.sources.raw import Datasets, Naming, RawDataset
from unskew.errors import InputError
from unskew.inputs.tables.ranks import lone_value
from unskew.names import code_of, find_twins, flag, key_of, order_classes, refuse_twins, warn
from unskew.tasks import TASKS, Task
from unskew.tasks.classification import SEPARATOR
from unskew.text import some

_NUMBER = re.compile(r"[-+]?([0-9]{1,18}([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MASKS = re.compile(r"\.(png|tiff?|nii(\.gz)?)$", re.I)
_MANY_FRACTIONS = 10
_MANY_CLASSES = 20
_MOST_NUMBERED = 1000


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


def with_one_spelling(
    datasets: Datasets, known: Sequence[str] | None, task: Task
) -> dict[str, RawDataset]:
    """In a table, Yes is yes and 1.0 is 1. Commas make a list if each part is a label."""
    if not task.has_classes or task.has_masks:
        return dict(datasets)
    labels = Counter(a.label for each in datasets.values() for a in each.annotations)
    names = Counter[str]()
    for label, count in labels.items():
        names.update(dict.fromkeys(task.classes_in(label), count))
    usual = {
        code_of(name): name
        for name in reversed([*(known or ()), *sorted(names, key=lambda n: (-names[n], n))])
    }
    meant = {}
    for name in names:
        parts = [usual.get(code_of(part)) for part in name.split(",")]
        if task.is_multi_label and len(parts) > 1 and all(parts):
            meant[name] = SEPARATOR.join(map(str, parts))
        elif name not in (known or ()) and usual[code_of(name)] != name:
            meant[name] = usual[code_of(name)]
    lists = {name: new for name, new in meant.items() if "," in name}
    return {
        site: each.renamed(changes, task) if (changes := meant if each.cells else lists) else each
        for site, each in datasets.items()
    }


def doubtful_values(federation: Federation, naming: Naming) -> Iterator[str]:
    """A regression's label that lies far off by itself is a code for unknown, or a slip."""
    entry = naming.label_entry
    if not TASKS[naming.task].is_standardised or (entry and entry.constraints.maximum is not None):
        return
    parts = [each for client in federation.clients.values() for each in client.splits().values()]
    truth, names = (
        np.concatenate([getattr(each, key) for each in parts]) for key in ("truth", "names")
    )
    if (odd := lone_value(values := truth[:, 0])) is not None:
        rows, rest = names[values == odd], values[values != odd]
        yield (
            f"The label is {odd:g} in {some(list(map(str, rows)), 5)}, and otherwise between "
            f"{rest.min():g} and {rest.max():g}. Correct it, or empty those cells if it means "
            "unknown. A --dictionary can state such a code, or a range that allows it."
        )


def doubtful_times(federation: Federation, naming: Naming) -> Iterator[str]:
    """Each site has its own baseline, but `times` must mean the same at all."""
    if "time" not in TASKS[naming.task].label_roles:
        return
    name, sites = naming.label.partition(",")[0], federation.clients.items()
    ends = {n: float(np.quantile(c.train.truth[:, 0], 0.9)) for n, c in sites if len(c.train) >= 20}
    if ends and key_of(name) not in naming.settled:
        short, long = min(ends, key=ends.__getitem__), max(ends, key=ends.__getitem__)
        if ends[long] >= SURE_FACTOR * ends[short]:
            yield (
                f"{name} reaches about {ends[short]:.3g} at {short}, and {ends[long]:.4g} at {long}"
                ", as if in other units. Convert it. If the times are right, pass "
                f"{flag('--column', f'feature={name}')}."
            )


def doubtful_classes(datasets: Datasets, classes: Sequence[str], task: Task) -> Iterator[str]:
    """A sentence for each sign that the classes are not what the user means."""
    for first, second in find_twins(classes):
        yield (
            f"The classes {first!r} and {second!r} look alike. If they are the same, pass "
            f"{flag('--class-map', f'{second}={first}')}. If not, give one another name that way."
        )
    if not task.is_single_label:
        return
    if masks := [name for name in classes if _MASKS.search(name)]:
        yield (
            f"The labels seem to be files of masks ({some(masks, 3)}). If so, pass --task "
            "segmentation. If they are classes, rename them, as in "
            f"{flag('--class-map', f'{masks[0]}=NAME')}."
        )
    if len(fractions := [*filter(_is_fraction, classes)]) >= _MANY_FRACTIONS:
        yield (
            f"The labels look like measurements ({some(fractions, 4)}). To predict the number, "
            "pass --task regression. If they are codes of classes, put a letter before each."
        )
    yield from _numbers_among_names(datasets)
    held = {name: sorted({each.label for each in d.annotations}) for name, d in datasets.items()}
    lists = list(held.values())
    for site, own in held.items():
        theirs = other_spelling(own, [each for name, each in held.items() if name != site])

        if theirs and datasets[site].cells and lists.count(own) <= lists.count(list(theirs)):
            yield (
                f"The classes of {site} are {some(own)}, but elsewhere {some(list(theirs))}. If "
                "those are the same, say which is which, as in --class-map OLD=NEW."
            )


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
    numbers = [label for label in counts if _NUMBER.fullmatch(label)]
    whole = [int(float(label.replace(",", "."))) for label in numbers if not _is_fraction(label)]
    # Classes are numbered from 0 or 1 with few gaps, which ages and sizes are not.
    is_numbering = bool(whole) and min(whole) in (0, 1) and max(whole) < 2 * len(whole)
    is_crowded = len(numbers) > _MOST_NUMBERED and counts.total() < 10 * len(counts)
    if is_crowded or (
        len(counts) > _MOST_NUMBERED and not is_numbering and len(numbers) > len(counts) / 2
    ):
        raise InputError(
            f"The labels are {len(counts):,} different numbers, so they look like measurements. To "
            "predict the number, pass --task regression. If they are classes, put a letter before "
            "each."
        )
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
