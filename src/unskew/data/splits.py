"""Which of a user's examples go to train, validation and test.

Examples that must stay together form a unit. A hash of its content or group gives each unit a
place between 0 and 1, and two cuts divide that line into train, validation and test. No unit's
place depends on another's, so adding data moves nothing. Only where chance leaves a class with
under half or over one and a half times its share of a split does a cut shift, as little as it can.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.config.data import DataSettings
from unskew.data.federation import SPLITS
from unskew.data.sources.raw import Annotation, Datasets, RawDataset, group_of
from unskew.inputs.example import Indices
from unskew.names import find_twins, likeness, warn

NUMBERED_ALIKE = "If each site numbers its own patients, pass --column group=per-client."
_TOLERANCE = 0.5

_Identities = Mapping[str, NDArray[Any]]
_Units = dict[int, str]
"""The unit of each readable row of a site."""
_Splits = dict[str, list[int]]


def split_datasets(
    datasets: Datasets, identities: _Identities, settings: DataSettings, trains: bool = True
) -> dict[str, dict[str, Indices]]:
    """The rows of each split of each site, in the order in which they were read.

    Where a model `trains`, the copies of its training examples are in no split.
    """
    units = related = _find_units(datasets, identities)
    if settings.epsilon is not None:
        units = {name: _lone_units(name, dataset) for name, dataset in datasets.items()}
    settled: dict[str, str] = {}
    for name, dataset in datasets.items():
        for row, unit in units[name].items():
            if split := dataset.annotations[row].split:
                settled.setdefault(unit, split)  # the first, if the user gave a unit several
    chosen = {}
    for name, dataset in datasets.items():
        splits = _split_client(dataset, units[name], settled, settings)
        if not splits["train"] and not any(annotation.split for annotation in dataset.annotations):
            # All that it holds is held out by other sites, and it must train on something.
            splits = {"train": dataset.readable, "validation": [], "test": []}
        chosen[name] = splits
    _clear_tests(datasets, units, chosen)
    if trains:
        _leave_out_trained(datasets, related, chosen, "test")
    if trains and settings.epsilon is None:  # or one unit could take another out of training
        _leave_out_trained(datasets, related, chosen, "validation")
    groups = {group for dataset in datasets.values() for group in dataset.groups}
    if twins := find_twins(sorted(groups - {""})):
        first, second = twins[0]
        warn(f"Groups that look alike, such as {first!r} and {second!r}, share a split.")
    if (most := settings.examples_per_client) is not None:
        for name, splits in chosen.items():
            _cap(datasets[name], splits, most, settings.split_seed)
    return {
        name: {split: np.array(rows, np.int64) for split, rows in splits.items()}
        for name, splits in chosen.items()
    }


def _clear_tests(datasets: Datasets, units: dict[str, _Units], chosen: dict[str, _Splits]) -> None:
    """Move to train what we put in test and some site trains on all the same."""
    trainers = {
        units[name][row]: name
        for name, splits in chosen.items()
        for row in splits["train"] + splits["validation"]
    }
    for name, splits in chosen.items():
        annotations = datasets[name].annotations
        leaked = {row: trainers[u] for row in splits["test"] if (u := units[name][row]) in trainers}
        if ours := [row for row in leaked if not annotations[row].split]:
            splits["train"] = sorted(splits["train"] + ours)
            splits["test"] = sorted(set(splits["test"]) - set(ours))
            warn(
                f"{len(ours)} test examples of {name}, such as {annotations[ours[0]].name}, go to "
                f"train, because {leaked[ours[0]]} trains on copies of them or on their groups."
            )


def _leave_out_trained(
    datasets: Datasets, units: dict[str, _Units], chosen: dict[str, _Splits], split: str
) -> None:
    """Take out of `split` what cannot be moved, as where the user put it there."""
    seen = {
        units[name][row]: datasets[name].annotations[row].name
        for name, splits in chosen.items()
        for part in SPLITS[: SPLITS.index(split)]
        for row in splits[part]
    }
    for name, splits in chosen.items():
        annotations = datasets[name].annotations
        rows = [row for row in splits[split] if split == "test" or annotations[row].split == split]
        if leaked := [row for row in rows if units[name][row] in seen]:
            warn(
                f"{len(leaked)} of the {len(splits[split])} {split} examples of {name} are left "
                f"out, because copies of them or members of their groups are trained on, such as "
                f"{seen[units[name][leaked[0]]]} for {annotations[leaked[0]].name}."
                + f" {NUMBERED_ALIKE}"
                * bool(group_of(annotations[leaked[0]]))
            )
            splits[split] = sorted(set(splits[split]) - set(leaked))


def torn_groups(dataset: RawDataset) -> Iterator[str]:
    """A sentence, if the user's splits separate a group. It never quotes the ID."""
    firsts: dict[str, Annotation] = {}
    for each in (dataset.annotations[row] for row in dataset.readable):
        group = each.split and group_of(each)
        if group and (first := firsts.setdefault(group, each)).split != each.split:
            by = f", going by {dataset.grouped_by!r}" * bool(dataset.grouped_by)
            yield (
                f"{dataset.where}: {first.name} ({first.split}) and {each.name} ({each.split}) "
                f"are of one patient or group{by}. Keep each group within one split, or pass "
                "--column split=none to have the data split anew. If they are unrelated, pass "
                "--column group=none."
            )
            return


def _place(key: str, seed: int) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed} {key!a}".encode()).digest()[:6]) / 2**48


def _find_units(datasets: Datasets, identities: _Identities) -> dict[str, _Units]:
    """Rows that share a key, or a chain of keys, are one unit."""
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)
            key = parent
        return key

    keys = {name: _content_keys(name, dataset) for name, dataset in datasets.items()}
    firsts: dict[str, str] = {}
    for name, dataset in datasets.items():
        for row, key in keys[name].items():
            group = group_of(dataset.annotations[row])
            copies = [firsts.setdefault(identity, key) for identity in identities[name][row]]
            for other in [*copies, f"#{group}"] if group else copies:
                if other is key:
                    continue
                # "#" sorts before any digest, so a growing group keeps its name and its place.
                first, second = sorted([root(other), root(key)])
                parents[second] = first
    if not parents:
        return keys
    return {name: {row: root(key) for row, key in keys[name].items()} for name in datasets}


def _lone_units(client: str, dataset: RawDataset) -> _Units:
    """For differential privacy, under which no unit's place may depend on another unit.

    Nothing is chained, and only rows that are equal in their label too are numbered.
    """
    units, seen = {}, Counter[str]()
    for row in dataset.readable:
        annotation, key = dataset.annotations[row], dataset.infos[row].digest
        if group := group_of(annotation):
            key = f"#{likeness(group)}"
        elif dataset.input.is_features:
            seen[key := f"{key} {client} {annotation.label!a} {annotation.split}"] += 1
            key = f"{key} {seen[key]}"
        units[row] = key
    return units


def _content_keys(client: str, dataset: RawDataset) -> _Units:
    """What gives a row its place. Equal vectors get places of their own, unless they are copies."""
    keys = {row: dataset.infos[row].digest for row in dataset.readable}
    if dataset.input.is_features:
        seen: dict[str, int] = {}
        for row, key in keys.items():
            seen[key] = count = seen.get(key, 0) + 1
            keys[row] = f"{key} {client} {count}"
    return keys


def _split_client(
    dataset: RawDataset, units: _Units, settled: dict[str, str], settings: DataSettings
) -> _Splits:
    """Split one site. `settled` holds the units already placed, and gains this site's."""
    annotations = dataset.annotations
    open_rows = [row for row in units if not annotations[row].split]
    free = {row: units[row] for row in open_rows if units[row] not in settled}
    settled |= _assign(dataset, free, settings)
    splits = {row: annotations[row].split or settled[unit] for row, unit in units.items()}

    if not open_rows and "validation" not in splits.values():
        train = {row: units[row] for row, split in splits.items() if split == "train"}
        carved = _assign(dataset, train, settings.model_copy(update={"test_share": 0}))
        splits |= {row: carved[unit] for row, unit in train.items()}
    return {split: [row for row in units if splits[row] == split] for split in SPLITS}


def _assign(dataset: RawDataset, units: _Units, settings: DataSettings) -> dict[str, str]:
    """The split of each unit. A unit of several classes counts toward the rarest."""
    by_label = defaultdict(list)
    for row, unit in units.items():
        by_label[dataset.annotations[row].label].append(unit)

    assigned: dict[str, str] = {}
    for label in sorted(by_label, key=lambda label: (len(by_label[label]), label)):
        members = [unit for unit in dict.fromkeys(by_label[label]) if unit not in assigned]
        if members:
            places = np.array([_place(unit, settings.split_seed) for unit in members])
            splits = np.array(SPLITS, object).repeat(_count(places, settings))
            assigned.update(zip(members, splits[places.argsort().argsort()], strict=True))
    return assigned


def _count(places: NDArray[np.float64], settings: DataSettings) -> tuple[int, int, int]:
    """How many units of a class go to each split. Train is served first, then test."""
    total = len(places)

    def bounds(share: float) -> tuple[int, int]:
        if share == 0:
            return 0, 0
        expected = total * share
        return max(1, int(expected * (1 - _TOLERANCE))), math.ceil(expected * (1 + _TOLERANCE))

    least_train, _ = bounds(1 - settings.validation_share - settings.test_share)
    least_validation, most_validation = bounds(settings.validation_share)
    least_test, most_test = bounds(settings.test_share)
    room = total - least_train

    test = int((places >= 1 - settings.test_share).sum())
    held_out = int((places >= 1 - settings.test_share - settings.validation_share).sum())
    if settings.epsilon is not None:  # no cut shifts, or one unit could move another
        return total - held_out, held_out - test, test
    test = min(max(min(test, most_test, room - least_validation), least_test), room)
    validation = min(max(min(held_out - test, most_validation), least_validation), room - test)
    return total - validation - test, validation, test


def _cap(dataset: RawDataset, splits: _Splits, most: int, seed: int) -> None:
    """Thin train and validation to `most` examples in all, keeping their proportions."""
    train, validation = splits["train"], splits["validation"]
    if len(train) + len(validation) > most:
        kept = min(round(most * len(validation) / (len(train) + len(validation))), most - 1)
        splits["train"] = sample(dataset, train, most - kept, seed)
        splits["validation"] = sample(dataset, validation, kept, seed)


def sample(dataset: RawDataset, rows: list[int], count: int, seed: int) -> list[int]:
    """A stratified sample that starts with one of each class, and holds every smaller sample."""
    by_class = defaultdict(list)
    for row in sorted(rows, key=lambda row: _place(f"cap {dataset.infos[row].digest}", seed)):
        by_class[dataset.annotations[row].label].append(row)
    turns = [
        (rank / len(members), label, row)
        for label, members in by_class.items()
        for rank, row in enumerate(members)
    ]
    return sorted(row for _, _, row in sorted(turns)[:count])
