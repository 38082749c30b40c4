"""Keys that an example shares with its copies and with the rest of its group."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress, count, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import Examples
from unskew.data.repeats import habitual_copies, is_unlikely
from unskew.data.sources.raw import RawDataset
from unskew.inputs.example import Indices, digest
from unskew.names import likeness, warn

_FEWEST_ROWS = 22
"""From this many rows on, two columns of measurements show that chance would not repeat one."""


def identities_of(dataset: RawDataset) -> NDArray[Any]:
    """A tuple of keys for each row."""
    copies = copy_keys(dataset)
    if dataset.keys_as_read:
        copies = [(*read, *own) for read, own in zip(dataset.keys_as_read, copies, strict=True)]
    groups = dataset.groups
    marks = {group: (f"#{likeness(group)}",) if group else () for group in set(groups)}
    keys = (own + marks[group] for own, group in zip(copies, groups, strict=True))
    return np.fromiter(keys, object)


def copy_keys(dataset: RawDataset) -> list[tuple[str, ...]]:
    """For each row, what it shares with its copies."""
    if dataset.input.is_features:
        return _vector_keys(dataset)
    return [(info.picture or info.digest,) for info in dataset.infos]


def identities_of_pixels(images: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """For a benchmark's images as published, which its settings do not change."""
    return np.fromiter(((digest(image.tobytes()),) for image in images), object)


def group_numbers(examples: Examples) -> Indices:
    """Equal for examples that share a key, or a chain of keys."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    if examples.identities is None or not len(examples):
        return np.arange(len(examples))
    firsts: dict[str, int] = {}
    links = np.array(
        [(row, firsts.setdefault(k, row)) for row, ks in enumerate(examples.identities) for k in ks]
    )
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(len(examples),) * 2)
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def patients_in(groups: Indices) -> int:
    """How many different numbers some of the `group_numbers` hold."""
    return int(np.count_nonzero(np.bincount(groups)))


def group_keys(examples: Examples) -> Indices:
    """Like `group_numbers`, but the same under any split, so that runs can be matched."""
    every = zip(examples.names) if examples.identities is None else examples.identities
    hashes = np.array([int(digest(ascii(keys[-1]).encode())[:15], 16) for keys in every], np.int64)
    groups, least = group_numbers(examples), np.full(len(hashes), np.iinfo(np.int64).max)
    np.minimum.at(least, groups, hashes)
    return least[groups]


def units_of(examples: Examples) -> Indices:
    """What differential privacy protects as one: a group, or else an example."""
    every = [("",)] * len(examples) if examples.identities is None else examples.identities
    keys = [each[-1] if each[-1].startswith("#") else str(row) for row, each in enumerate(every)]
    return np.unique(keys, return_inverse=True)[1]


def has_groups(examples: Examples) -> bool:
    every = () if examples.identities is None else examples.identities
    return any(keys[-1].startswith("#") for keys in every)


def _vector_keys(dataset: RawDataset) -> list[tuple[str, ...]]:
    """A row's digest, unless chance may repeat it. Then only its place in the same table counts."""
    digests = [info.digest for info in dataset.infos]
    distinct = {key: row for row, key in enumerate(digests)}
    if len(distinct) == len(digests) < _FEWEST_ROWS:  # too small to tell, so a leak is assumed
        return [(key,) for key in digests]
    unlikely = is_unlikely(dataset.inputs, list(distinct.values()))
    telling = set(compress(distinct, unlikely))
    table, unordered = (digest("".join(each).encode()) for each in (digests, sorted(digests)))
    copies = set() if all(unlikely) else _habitual_copies(dataset, telling)
    turns: dict[str, Iterator[int]] = defaultdict(count, dict.fromkeys(copies, repeat(0)))
    # Stored records know a row by its place. The last key, which picks its fold, needs no order.
    return [
        (key,) if key in telling else (f"{table} {row}", f"{unordered} {key} {next(turns[key])}")
        for row, key in enumerate(digests)
    ]


def _habitual_copies(dataset: RawDataset, telling: set[str]) -> set[str]:
    rows, digests, labels = dataset.ungrouped()
    copies = habitual_copies(dataset.inputs[rows], digests, labels) - telling
    if copies:
        warn(
            f"{dataset.where}: equal rows count as one patient, because they repeat far more often "
            "than chance would have it, each with one label. If they are different patients, give "
            "each an ID in a column named group."
        )
    return copies
