"""Which equal rows of a table are copies of one patient, and which are equal by chance."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

UNLIKELY = 1e-4
"""Equal rows count as copies where chance would repeat fewer than one such row in 10,000."""
FEWEST_DISTINCT = 10
"""Fewer different rows than this are a few categories."""
FEWEST_REPEATED = 3
MOST_CLASSES = 20
"""More labels than this are numbers, and the table is judged as a whole."""
EXCESS = 0.25
"""The share of a class's rows that must repeat beyond chance, and beyond their own noise."""
FEWEST_RETURNS = 5
"""How often a row must come back later, which it never does in a sorted table."""
NEIGHBOURS = 0.4
"""The share of rows that must equal the one before, beyond chance."""
AGREEMENT = 0.5
"""How far repeated rows must agree in their labels, from chance at 0 to always at 1."""


def is_unlikely(vectors: NDArray[Any], distinct: list[int]) -> NDArray[np.bool_]:
    """For each distinct row, whether another observation would hardly equal it.

    The columns are taken to be independent. Repeats are left out, so that copies cannot make
    themselves look likely.
    """
    rows = np.array(distinct)
    matches = np.full(len(rows), float(len(rows)))
    values = np.empty(0, np.intp)
    for column in vectors.T:
        before = values
        _, values, counts = np.unique(column[rows], return_inverse=True, return_counts=True)
        if np.array_equal(values, 1 - before):  # the second half of a one-hot yes or no
            continue
        # The values that no other row holds share the weight of one row, since none is impossible.
        others = np.maximum(counts - 1, 1 / max(1, int(np.sum(counts == 1))))
        matches *= others[values] / len(rows)
        if matches.max() < UNLIKELY:  # further columns could only lower it
            break
    return matches < UNLIKELY


def habitual_copies(
    vectors: NDArray[Any], digests: Sequence[str], labels: Sequence[str]
) -> set[str]:
    """The digests of copies among coarse columns, where no one pair of equal rows proves anything.

    A whole class can: its rows repeat far more than chance explains, and equal rows share a label.
    """
    rows = _rows_by(digests, range(len(digests)))
    repeated = [[labels[row] for row in each] for each in rows.values() if len(each) > 1]
    if len(rows) < FEWEST_DISTINCT or not _agree(repeated, labels):
        return set()
    anywhere, copies = _chances_of_a_twin(vectors, rows), set[str]()
    classes = _rows_by(labels, range(len(labels))).values()
    for members in classes if len(classes) <= MOST_CLASSES else [range(len(labels))]:
        rows = _rows_by(digests, members)
        sizes = np.array([len(each) for each in rows.values()])
        # Columns that follow the class depend on each other less within it.
        chances = [max(p, anywhere[key]) for key, p in _chances_of_a_twin(vectors, rows).items()]
        excess = np.average((sizes > 1) - np.array(chances), weights=sizes)
        if excess >= EXCESS + len(members) ** -0.5 and np.sum(sizes > 1) >= FEWEST_REPEATED:
            copies |= {key for key, chance in zip(rows, chances, strict=True) if chance < 1}
    return copies


def comes_in_runs(digests: Sequence[str], labels: Sequence[str]) -> bool:
    """Whether equal rows follow each other as a patient's visits do, in a table that is not sorted.

    Only this shows copies where the columns are so coarse that most possible rows occur anyway.
    """
    pairs = list(zip(digests, labels, strict=True))
    runs = [sum(1 for _ in groupby(keys)) for keys in (digests, pairs)]
    if min(runs[0] - len(set(digests)), runs[1] - len(set(pairs))) < FEWEST_RETURNS:
        return False
    by_chance = sum((count / len(pairs)) ** 2 for count in Counter(pairs).values())
    return 1 - runs[1] / len(pairs) > by_chance + NEIGHBOURS


def _rows_by(keys: Sequence[str], rows: Iterable[int]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = defaultdict(list)
    for row in rows:
        found[keys[row]].append(row)
    return found


def _agree(repeated: Sequence[Sequence[str]], labels: Sequence[str]) -> bool:
    """By pairs, since a long record seldom has one label throughout."""

    def pairs_alike(among: Sequence[str]) -> float:
        return sum(n * (n - 1) for n in Counter(among).values()) / len(among) / (len(among) - 1)

    if not repeated:
        return False
    by_chance = pairs_alike(labels)
    return fmean(map(pairs_alike, repeated)) - by_chance > AGREEMENT * (1 - by_chance)


def _chances_of_a_twin(vectors: NDArray[Any], rows: dict[str, list[int]]) -> dict[str, float]:
    """How much of the space around each row is taken, if the columns are independent."""
    distinct = vectors[[each[0] for each in rows.values()]]
    chances = np.full(len(distinct), float(len(distinct)))
    variables = [each for each in _variables(distinct) if len(np.unique(each)) > 1]
    for column in variables if len(variables) > 1 else ():  # one alone leaves no space to see
        _, values, counts = np.unique(column, return_inverse=True, return_counts=True)
        seen = 1 - np.sum(counts == 1) / len(distinct)  # Good and Turing's estimate
        chances *= seen * counts[values] / len(distinct)
    return dict(zip(rows, chances.clip(max=1).tolist(), strict=True))


def _variables(vectors: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The columns, with each run of one-hot ones as one."""
    codes = np.zeros(len(vectors))
    for place, column in enumerate(vectors.T, 1):
        if not np.isin(column, (0, 1)).all():
            yield column
        elif (codes * column).any():
            yield codes
            codes = place * column
        else:
            codes = codes + place * column
    yield codes
