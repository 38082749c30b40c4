"""Which equal rows of a table are copies of one patient, and which are equal by chance."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

UNLIKELY = 1e-4
"""Equal rows count as copies where chance would repeat fewer than one such row in 10,000."""
FEWEST_REPEATED = 10
"""Fewer repeated rows than this are a few categories, and show no habit of the table."""
EXCESS = 0.25
"""The share of a table's rows that must repeat beyond what chance explains."""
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

    The table as a whole can: its rows repeat far more than chance explains, each with one label.
    """
    rows: dict[str, list[int]] = defaultdict(list)
    for row, key in enumerate(digests):
        rows[key].append(row)
    repeated = [[labels[row] for row in each] for each in rows.values() if len(each) > 1]
    if len(repeated) < FEWEST_REPEATED or not _agree(repeated, labels):
        return set()
    sizes = np.array([len(each) for each in rows.values()])
    chances = _chances_of_a_twin(vectors[[each[0] for each in rows.values()]])
    if np.average((sizes > 1) - chances, weights=sizes) < EXCESS:
        return set()
    return {key for key, chance in zip(rows, chances, strict=True) if chance < 1}


def _agree(repeated: Sequence[Sequence[str]], labels: Sequence[str]) -> bool:
    shares = np.array(list(Counter(labels).values())) / len(labels)
    sizes = Counter(map(len, repeated))
    by_chance = sum(count * (shares**size).sum() for size, count in sizes.items())
    unanimous = sum(len(set(each)) == 1 for each in repeated)
    return bool(unanimous - by_chance > AGREEMENT * (len(repeated) - by_chance))


def _chances_of_a_twin(distinct: NDArray[Any]) -> NDArray[np.float64]:
    """How much of the space around each row is taken, if the columns are independent."""
    chances = np.full(len(distinct), float(len(distinct)))
    variables = [each for each in _variables(distinct) if len(np.unique(each)) > 1]
    for column in variables if len(variables) > 1 else ():  # one alone leaves no space to see
        _, values, counts = np.unique(column, return_inverse=True, return_counts=True)
        seen = 1 - np.sum(counts == 1) / len(distinct)  # Good and Turing's estimate
        chances *= seen * counts[values] / len(distinct)
    return chances.clip(max=1)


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
