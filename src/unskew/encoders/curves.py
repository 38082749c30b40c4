"""Fixed curves and interactions of a table's features, on which a linear head can bend.

Stored models rest on these rules, so a change needs a migration.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice, product

import torch
from torch import Tensor, nn

from unskew.inputs.spec import Feature

MOST_FEATURES = 500
"""With the table's own. The moments then stay small, and a million rows take under a minute."""
BENDS = (-1.0, 0.0, 1.0)
STEEP = 10.0
UNITS_PER_COLUMN = 10
INPUTS_PER_UNIT = 4
FEWEST_GRADES = 5


class Curves(nn.Module):
    """The features, then hinges of each number, sparse random hinges, and products of pairs."""

    left: Tensor
    right: Tensor
    weights: Tensor
    offsets: Tensor

    def __init__(self, table: Sequence[Feature]) -> None:
        super().__init__()
        self.inputs, room = len(table), max(MOST_FEATURES - len(table), 0)
        numbers = [i for i, f in enumerate(table) if not (f.is_text or f.marks_gap)]
        graded = [i for i in numbers if len(set(table[i].quantiles)) >= FEWEST_GRADES]
        hinges = [({i: 1.0}, bend) for bend, i in product(BENDS, graded)][: room // 2]
        # Factors past the features are their steps, which tell the halves of a column apart.
        steps = combinations([len(table) + i for i in graded], 2)
        every = chain(combinations(numbers, 2), _with_categories(table, numbers), steps)
        pairs = list(islice(every, room - len(hinges)))
        columns = len({feature.column for feature in table})
        units = min(room - len(hinges) - len(pairs), UNITS_PER_COLUMN * (columns - 1))
        hinges += [_unit(number, table, numbers) for number in range(units)]
        weights = torch.zeros(len(table), len(hinges))
        for place, (terms, _) in enumerate(hinges):
            weights[list(terms), place] = torch.tensor(list(terms.values()))
        left, right = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T
        offsets = torch.tensor([bend for _, bend in hinges])
        for name, value in {
            "left": left,
            "right": right,
            "weights": weights,
            "offsets": offsets,
        }.items():
            self.register_buffer(name, value.contiguous(), persistent=False)
        self.features = len(table) + len(hinges) + len(pairs)

    def forward(self, x: Tensor) -> Tensor:
        hinges = (x @ self.weights.to(x) - self.offsets.to(x)).relu()
        factors = torch.cat([x, (STEEP * x).clamp(-1, 1)], 1)
        products = factors.index_select(1, self.left) * factors.index_select(1, self.right)
        return torch.cat([x, hinges, products], 1)


def _with_categories(table: Sequence[Feature], numbers: list[int]) -> Iterator[tuple[int, int]]:
    """Pairs with the categories of columns that have only a few."""
    levels = Counter(feature.column for feature in table if feature.level)
    seen: set[str] = set()
    few = []
    for place, feature in enumerate(table):
        if feature.level and levels[feature.column] <= 4 and feature.column in seen:
            few.append(place)
        seen |= {feature.column} if feature.level else set()  # its first follows from the others
    yield from product(few, numbers)
    yield from ((i, j) for i, j in combinations(few, 2) if table[i].column != table[j].column)


def _unit(
    number: int, table: Sequence[Feature], numbers: list[int]
) -> tuple[dict[int, float], float]:
    """Its inputs and its bend come from a hash, which no library's version changes."""
    draws = iter(hashlib.sha256(f"unit {number}".encode()).digest())
    terms = {}
    for turn in range(INPUTS_PER_UNIT):
        choices = numbers if numbers and turn else range(len(table))
        place = choices[(256 * next(draws) + next(draws)) % len(choices)]
        terms[place] = (next(draws) / 127.5 - 1) * (2 if table[place].is_text else 1)
    return terms, 1.5 * next(draws) / 255 - 0.5
