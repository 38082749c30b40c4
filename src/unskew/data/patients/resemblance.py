"""Whether the examples that share a value are alike, as one patient's are and one ward's are not.

Pairs that share the value are compared with pairs that do not. For a number, the second kind are
neighbours: two people aged 61 are as alike as one of 61 and one of 62, but patient 61 has nothing
to do with patient 62.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.data.patients.clues import Clue
from unskew.data.sources.raw import RawDataset, group_of
from unskew.inputs.example import Indices
from unskew.names import key_of
from unskew.tasks import TASKS

_MOST_PAIRS = 1000
_MOST_COLUMNS = 64
_FEWEST_PAIRS = 5
_CERTAIN = 4
"""In standard errors."""
_CLOSE_INPUTS = 0.7
_CLOSE_LABELS = 0.25
"""The distance within a value, as a share of that between values."""
_SOMEWHAT_CLOSE = 0.9

_Pairing = Callable[[Clue, Indices, NDArray[Any]], Iterator[Indices]]
_Distances = list[NDArray[np.float64]]
"""Of pairs that share a value, and of pairs that do not."""


class Resemblance(NamedTuple):
    in_inputs: bool
    in_labels: bool
    in_most_inputs: bool
    """A category, such as a band of ages, explains a few measurements. A patient explains most."""


class _Trait(NamedTuple):
    """One thing by which examples differ. It has a deviation of 1, or is a category's code."""

    name: str
    values: NDArray[Any]
    is_category: bool

    def distances(self, pairs: Indices) -> NDArray[np.float64]:
        gaps = np.abs(self.values[pairs[0]] - self.values[pairs[1]]).astype(float)
        return np.asarray(np.minimum(gaps[~np.isnan(gaps)], 1 if self.is_category else 2))


class Traits:
    """What one site's examples are compared by. Nothing is worked out until it is needed."""

    def __init__(self, dataset: RawDataset, task: str) -> None:
        self._dataset, self.task = dataset, TASKS[task]

    @cached_property
    def rows(self) -> Indices:
        """In a random order, and one of each group or set of copies, which are alike anyway."""
        annotations, infos = self._dataset.annotations, self._dataset.infos
        firsts = {group_of(annotations[r]) or infos[r].digest: r for r in self._dataset.readable}
        return np.random.default_rng(0).permutation(np.array([*firsts.values()], np.int64))

    @cached_property
    def labels(self) -> _Trait:
        labels = Clue.of("", "column", (each.label for each in self._dataset.annotations))
        return _Trait("", labels.codes, is_category=True)

    @cached_property
    def strata(self) -> NDArray[Any]:
        """Examples of one class are alike anyway."""
        return np.asarray(self.labels.values * self.task.is_single_label)

    @cached_property
    def inputs(self) -> list[_Trait]:
        inputs, fields = self._dataset.input.traits(self._dataset.inputs), self._dataset.fields
        traits = []
        for place in range(0, inputs.shape[1], inputs.shape[1] // _MOST_COLUMNS + 1):
            values, name = inputs[:, place], key_of(fields[place].column) if fields else str(place)
            if fields and fields[place].levels:
                traits.append(_Trait(name, values, is_category=True))
            elif deviation := np.nanstd(values, dtype=float):
                traits.append(_Trait(name, values / deviation, is_category=False))
        return traits


def resemblance(clients: Sequence[tuple[Clue, Traits]]) -> Resemblance:
    """Of one clue, over all the sites that have it. A pair never spans two."""
    in_labels = _is_closer(*_of_labels(clients, _pairs), share=_CLOSE_LABELS)
    close = [_is_closer(*each, share=_CLOSE_INPUTS) for each in _of_inputs(clients, _pairs)]
    return Resemblance(_are_several(close), in_labels, sum(close) >= max(4, 2 * len(close) / 3))


def could_inflate(clients: Sequence[tuple[Clue, Traits]]) -> bool:
    """Whether a model would gain by recognising an identifier's values, however few they are.

    A scanner that only changes the inputs gives it nothing, and neither does a ward that only has
    somewhat more cases.
    """
    labels = _of_labels(clients, _random_pairs)
    if _is_closer(*labels, share=_CLOSE_LABELS):
        return True
    is_number = not clients[0][1].task.has_classes  # whose labels may be near but never equal
    if not (is_number or _is_closer(*labels, share=_SOMEWHAT_CLOSE)):
        return False
    share = _CLOSE_INPUTS if is_number else _SOMEWHAT_CLOSE
    return _are_several([_is_closer(*d, share=share) for d in _of_inputs(clients, _random_pairs)])


def _are_several(close: Sequence[bool]) -> bool:
    return sum(close) >= max(2, len(close) / 3)


def _of_labels(clients: Sequence[tuple[Clue, Traits]], pairing: _Pairing) -> _Distances:
    paired = [(traits, pairing(clue, traits.rows, 0 * traits.strata)) for clue, traits in clients]
    return _pooled([[*map(traits.labels.distances, pairs)] for traits, pairs in paired])


def _of_inputs(clients: Sequence[tuple[Clue, Traits]], pairing: _Pairing) -> list[_Distances]:
    """For each input that varies."""
    found: dict[str, list[_Distances]] = defaultdict(list)
    for clue, traits in clients:
        pairs = list(pairing(clue, traits.rows, traits.strata))
        for trait in traits.inputs:
            if trait.name != key_of(clue.name):
                found[trait.name].append([trait.distances(each) for each in pairs])
    return [each for each in map(_pooled, found.values()) if each[1].any()]


def _pooled(clients: Sequence[_Distances]) -> _Distances:
    return [*map(np.concatenate, zip(*clients, strict=True))]


def _random_pairs(clue: Clue, rows: Indices, strata: NDArray[Any]) -> Iterator[Indices]:
    """As `_pairs`, but of any two values, since a few values have too few neighbours."""
    yield next(_pairs(clue, rows, strata))
    rows = rows[clue.codes[rows] >= 0]
    rows = rows[np.argsort(strata[rows], kind="stable")]
    pairs = np.stack([rows[:-1], rows[1:]])
    codes, classes = clue.codes[pairs], strata[pairs]
    pairs = pairs[:, (codes[0] != codes[1]) & (classes[0] == classes[1])]
    yield pairs[:, :: pairs.shape[1] // _MOST_PAIRS + 1]


def _pairs(clue: Clue, rows: Indices, strata: NDArray[Any]) -> Iterator[Indices]:
    """Pairs of rows that share a value, and then pairs that do not."""
    random, rows = np.random.default_rng(0), rows[clue.codes[rows] >= 0]
    is_measured = clue.kind == "column" and clue.numbers is not None
    order: Any = clue.numbers if is_measured else random.permutation(len(clue.values))
    rows = rows[np.lexsort((order[clue.codes[rows]], strata[rows]))]
    pairs = np.stack([rows[:-1], rows[1:]])
    pairs = pairs[:, strata[pairs[0]] == strata[pairs[1]]]
    is_shared = clue.codes[pairs[0]] == clue.codes[pairs[1]]
    for chosen in (pairs[:, is_shared], pairs[:, ~is_shared]):
        yield chosen[:, :: chosen.shape[1] // _MOST_PAIRS + 1]


def _is_closer(within: NDArray[np.float64], between: NDArray[np.float64], *, share: float) -> bool:
    if min(len(within), len(between)) < _FEWEST_PAIRS:
        return False
    error = np.concatenate([within, between]).std() * (1 / len(within) + 1 / len(between)) ** 0.5
    near, far = within.mean(), between.mean()
    return bool(near < share * far and far - near > _CERTAIN * error)
