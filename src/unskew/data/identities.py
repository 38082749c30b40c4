"""Keys that an example shares with its copies and with the rest of its group."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.images.decoding import digest
from unskew.data.names import likeness
from unskew.data.sources.raw import Annotation, RawDataset

_NO_GROUP = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "-", "--", "?", "."}
_NO_GROUP |= {"\u2013", "\u2014", "\\n", "unknown", "missing"}
_FEWEST_ROWS = 20
"""A smaller table says too little about how likely equal rows are."""
_SAMPLE = 1000


def identities_of(dataset: RawDataset) -> NDArray[Any]:
    """A tuple of keys for each row."""
    if dataset.inputs.ndim == 2:
        copies = _vector_keys(dataset)
    else:
        copies = [(info.picture or info.digest,) for info in dataset.infos]
    groups = {group: f"#{likeness(group)}" for group in set(map(group_of, dataset.annotations))}
    keys = (
        (*own, groups[group]) if group else own
        for own, group in zip(copies, map(group_of, dataset.annotations), strict=True)
    )
    return np.fromiter(keys, object)


def identities_of_pixels(images: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """For a benchmark's images as published, which its settings do not change."""
    return np.fromiter(((digest(image.tobytes()),) for image in images), object)


def group_of(annotation: Annotation) -> str:
    """Empty for a cell such as NA, which is how many programs write an empty one."""
    return "" if annotation.group.casefold() in _NO_GROUP else annotation.group


def _vector_keys(dataset: RawDataset) -> list[tuple[str, ...]]:
    """Equal vectors are copies only where chance cannot explain them, or whole tables are equal."""
    digests = [info.digest for info in dataset.infos]
    telling = _telling(dataset.inputs, digests)
    table = digest("".join(digests).encode())
    if len(digests) < _FEWEST_ROWS or len(set(digests)) == 1:
        table = digest(f"{table} {dataset.where!a}".encode())
    return [(key,) if key in telling else (f"{table} {row}",) for row, key in enumerate(digests)]


def _telling(vectors: NDArray[Any], digests: list[str]) -> set[str]:
    """The vectors that a second observation would hardly repeat."""
    counts = Counter(digests)
    rows = list({key: row for row, key in enumerate(digests)}.values())
    sample = vectors[rows[:: 1 + len(rows) // _SAMPLE]].astype(np.float64)
    # For each column, the chance that two different rows agree in it.
    tallies = [np.unique(column, return_counts=True)[1] for column in sample.T]
    pairs = max(1, len(sample) * (len(sample) - 1))
    chances = np.array([(tally * (tally - 1)).sum() / pairs for tally in tallies])

    unrounded = (np.abs(sample - sample.round(2)) > 1e-4).mean(axis=0) > 0.5
    continuous = unrounded & (chances * len(sample) < 0.1)
    if continuous.sum() >= 2 and np.median(list(counts.values())) <= 5:
        return set(counts)
    seldom_repeats = len(rows) >= max(_FEWEST_ROWS, 0.98 * len(digests))
    if seldom_repeats and chances.prod() * len(rows) ** 2 < 0.01:
        return {key for key, count in counts.items() if count == 1}
    return set()
