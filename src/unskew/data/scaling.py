"""The scale of a table's columns and of a regression's target, agreed from the sites' sums."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.data.federation import Client, Examples, Federation
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.spec import Feature
from unskew.inputs.tables.encoding import Cells, Encoded
from unskew.names import key_of
from unskew.tasks import TASKS

FEWEST = 5
"""A category, or a column's gaps, must occur this often in all to get a feature."""
MOST_LEVELS = 100


class Spread(NamedTuple):
    examples: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """About the mean, which keeps the digits of a column such as a year."""

    @classmethod
    def of(cls, values: NDArray[Any], min_count: int = 1) -> "Spread":
        values = values[~np.isnan(values)].astype(float)
        if len(values) < max(min_count, 1):
            return cls()
        return cls(len(values), float(values.mean()), float(values.var() * len(values)))

    @classmethod
    def pooled(cls, parts: Sequence["Spread"]) -> "Spread":
        examples = sum(part.examples for part in parts)
        mean = sum(part.examples * part.mean for part in parts) / max(examples, 1)
        squares = sum(part.squares + part.examples * (part.mean - mean) ** 2 for part in parts)
        return cls(examples, mean, squares)

    @property
    def deviation(self) -> float:
        """0 for a constant, whatever the rounding."""
        deviation = float((self.squares / max(self.examples, 1)) ** 0.5)
        return deviation * (deviation > 1e-9 * abs(self.mean))


class Sums(NamedTuple):
    """All that a site tells of its training rows, by column."""

    rows: int
    numbers: dict[str, Spread]
    categories: dict[str, dict[str, int]]
    target: Spread


def cells_in(examples: Examples) -> Cells | None:
    store = examples.store.cells if isinstance(examples.store, Encoded) else examples.store
    return store if isinstance(store, Cells) else None


def sums_of(train: Examples, task: str, min_count: int = 1) -> Sums:
    """Whatever rests on fewer than `min_count` rows is left out."""
    numbers, categories, cells = {}, {}, cells_in(train)
    for field, values in cells.filled(train.rows) if cells else ():
        if field.levels is None:
            numbers[field.column] = Spread.of(values, min_count)
            continue
        counts = np.bincount(values.astype(int))
        common = {field.levels[c]: int(counts[c]) for c in np.flatnonzero(counts >= min_count)}
        categories[field.column] = commonest(common)
    target = Spread.of(train.truth, min_count) if TASKS[task].is_standardised else Spread()
    return Sums(len(train), numbers, categories, target)


def agreed(spec: InputSpec, sums: Sequence[Sums], is_table: bool) -> InputSpec:
    if TASKS[spec.task].is_standardised:
        target = Spread.pooled([each.target for each in sums])
        spec = replace(spec, target=(target.mean, target.deviation or 1.0))
    if not is_table:
        return spec
    if not (table := tuple(_features(sums))):
        raise InputError(
            "The table has no column to learn from: each has a role, is constant, or has no value "
            f"that occurs {FEWEST} times, or under --epsilon often enough to show. If it "
            "lists images, pass --column path=NAME."
        )
    return replace(spec, shape=(len(table),), columns=tuple(f.name for f in table), table=table)


def in_form(federation: Federation, spec: InputSpec) -> Federation:
    """With the scale of `spec`. Only a table's inputs change."""
    own, clients = replace(federation.spec, target=spec.target), dict(federation.clients)
    for name, client in federation.clients.items():
        if spec.table and (cells := cells_in(client.train)):
            store = Encoded(cells, spec.table)
            clients[name] = Client(*(replace(e, store=store) for e in client.splits().values()))
            own = replace(own, shape=(len(spec.table),), columns=spec.columns, table=spec.table)
    return replace(federation, clients=clients, spec=own)


def scaled_anew(federation: Federation) -> Federation:
    trains, spec = [client.train for client in federation.clients.values()], federation.spec
    is_table = any(map(cells_in, trains))
    if not (is_table or TASKS[spec.task].is_standardised):
        return federation
    return in_form(federation, agreed(spec, [sums_of(t, spec.task) for t in trains], is_table))


def _features(sums: Sequence[Sums]) -> Iterator[Feature]:
    names: dict[str, str] = {}
    spreads: dict[str, list[Spread]] = defaultdict(list)
    levels: dict[str, Counter[str]] = defaultdict(Counter)
    holders: Counter[str] = Counter()
    for each in sums:
        for name in each.numbers | each.categories:
            names.setdefault(key := key_of(name), name)
            spreads[key].append(each.numbers.get(name, Spread()))
            levels[key].update(each.categories.get(name, {}))
            holders[key] += 1
    rows = sum(each.rows for each in sums)
    for key, name in sorted(names.items()):
        optional, number = holders[key] < len(sums), Spread.pooled(spreads[key])
        common = sorted((v, n) for v, n in commonest(levels[key]).items() if FEWEST <= n < rows)
        texts = sum(levels[key].values())
        if number.deviation:
            yield Feature(name, False, "", False, number.mean, number.deviation, optional)
        for level, count in common:
            yield Feature(name, True, level, False, count / texts, 1.0, optional)
        gaps = rows - (number.examples or texts)
        if (number.examples or common) and FEWEST <= gaps <= rows - FEWEST:
            yield Feature(name, not number.examples, "", True, gaps / rows, 1.0, optional)


def commonest(counts: dict[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MOST_LEVELS])
