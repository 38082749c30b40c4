"""The scale of a table's columns and of a regression's target, agreed from the sites' sums."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.data.cells import patients_off_the_usual
from unskew.data.federation import Client, Examples, Federation
from unskew.data.identities import group_numbers, patients_in
from unskew.data.patients.words import is_personal
from unskew.data.quantiles import blocks_of, pooled_quantiles
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.example import Indices
from unskew.inputs.spec import Feature
from unskew.inputs.stacks import Stored
from unskew.inputs.tables.encoding import Cells, Encoded
from unskew.inputs.tables.ranks import HIGH, LOW, MEDIAN
from unskew.names import key_of
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.tasks import TASKS

MOST_LEVELS = 100
MANY_LEVELS = 30
_UNNAMED = ""
"""Stands for the rare categories, whose rows are no gaps."""
NO_CELLS = Cells(np.empty((1, 0), np.float32), ())


class Spread(NamedTuple):
    examples: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """About the mean, which keeps the digits of a column such as a year."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Spread":
        values = values[~np.isnan(values)].astype(float)
        if not len(values):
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
    blocks: dict[str, list[float]] = {}  # noqa: RUF012 (a tuple's default, which nothing changes)
    """Of each column of numbers, unless the run is private."""


def cells_in(examples: Examples) -> Cells | None:
    store = examples.store.cells if isinstance(examples.store, Encoded) else examples.store
    return store if isinstance(store, Cells) else None


def sums_of(train: Examples, task: str, withheld: Collection[str] = (), floor: int = 1) -> Sums:
    """Without the columns that are `withheld`, or that name a person."""
    train = train.tabular
    numbers, categories, cells = {}, {}, cells_in(train)
    for field, values in cells.filled(train.rows) if cells else ():
        if field.column in withheld or (field.levels and is_personal(field.column)):
            continue
        if field.levels is None:
            numbers[field.column] = Spread.of(values)
            continue
        counts = np.bincount(values.astype(int))
        held = {field.levels[code]: int(counts[code]) for code in np.flatnonzero(counts)}
        categories[field.column] = commonest(held)
    target = Spread.of(train.truth) if TASKS[task].is_standardised else Spread()
    blocks, patients = {}, group_numbers(train) if numbers else train.rows
    for place, field in enumerate(cells.fields if cells else ()):
        if cells and field.levels is None and field.column in numbers:
            values = cells.values[train.rows, place]
            blocks[field.column] = blocks_of(values, patients, max(floor, FEWEST_PATIENTS))
    for name, means in blocks.items() if floor > 1 else ():
        if means:  # an exact mean beside them would tell what they leave out
            told, count = Spread.of(np.array(means)), numbers[name].examples
            numbers[name] = Spread(count, told.mean, told.squares * count / len(means))
    return Sums(len(train), numbers, categories, target, blocks)


def agreed(spec: InputSpec, sums: Sequence[Sums], is_table: bool) -> InputSpec:
    if TASKS[spec.task].is_standardised:
        target = Spread.pooled([each.target for each in sums])
        spec = replace(spec, target=(target.mean, target.deviation or 1.0))
    if not is_table:
        return replace(spec, beside=tuple(_features(sums, TASKS[spec.task].has_classes)))
    if not (table := tuple(_features(sums, TASKS[spec.task].has_classes))):
        raise InputError(
            "The table has no column to learn from: each has a role, is constant, or has no value "
            f"that {FEWEST_PATIENTS} patients have, or under --epsilon enough to show. If it "
            "lists images, pass --column path=NAME."
        )
    return replace(spec, shape=(len(table),), columns=tuple(f.name for f in table), table=table)


def in_form(federation: Federation, spec: InputSpec) -> Federation:
    """With the scale of `spec`, and with its side if masks decide that."""
    if spec.has_masks:
        return replace(federation, spec=replace(federation.spec, shape=spec.shape))
    federation = _encoded_beside(federation, spec.beside)
    own, clients = (
        replace(federation.spec, target=spec.target, is_declared=spec.is_declared),
        dict(federation.clients),
    )
    for name, client in federation.clients.items():
        if spec.table and (cells := cells_in(client.train)):
            store = Encoded(cells, spec.table)
            clients[name] = Client(*(replace(e, store=store) for e in client.splits().values()))
            own = replace(own, shape=(len(spec.table),), columns=spec.columns, table=spec.table)
    return replace(federation, clients=clients, spec=own)


def _encoded_beside(federation: Federation, features: tuple[Feature, ...]) -> Federation:
    """A site without those columns gets gaps."""

    def encoded(examples: Examples, store: Encoded) -> Examples:
        rows = examples.columns.rows if examples.columns else np.zeros_like(examples.rows)
        return replace(examples, columns=Stored(store, rows) if features else None)

    clients = {}
    for name, client in federation.clients.items():
        cells = client.train.columns and cells_in(client.train.tabular)
        store = Encoded(cells or NO_CELLS, features)
        clients[name] = Client(*(encoded(each, store) for each in client.splits().values()))
    return replace(federation, clients=clients, spec=replace(federation.spec, beside=features))


def sums_by_site(federation: Federation) -> dict[str, Sums]:
    task = federation.spec.task
    return {name: sums_of(client.train, task) for name, client in federation.clients.items()}


def scaled_anew(federation: Federation, sums: Mapping[str, Sums] | None = None) -> Federation:
    trains, spec = [client.train for client in federation.clients.values()], federation.spec
    is_table = any(map(cells_in, trains))
    if not (is_table or TASKS[spec.task].is_standardised or any(each.columns for each in trains)):
        return federation
    common = _of_enough_patients([*(sums or sums_by_site(federation)).values()], trains)
    return in_form(federation, agreed(spec, common, is_table))


def _of_enough_patients(sums: list[Sums], trains: list[Examples]) -> list[Sums]:
    """Less what rests on few patients of all the sites, since every model's file names it."""
    numbers: dict[str, list[tuple[NDArray[Any], Indices]]] = defaultdict(list)
    holders: dict[str, Counter[str]] = defaultdict(Counter)
    first = everyone = 0
    for train in (each.tabular for each in trains):
        if cells := cells_in(train):
            patients, first = group_numbers(train) + first, first + len(train)
            everyone += patients_in(patients)
            for place, field in enumerate(cells.fields):
                values = cells.values[train.rows, place]
                if field.levels is None:
                    numbers[field.key[0]].append((values, patients))
                else:
                    holders[field.key[0]].update(_holders(values, patients, field.levels))
    fewest = min(FEWEST_PATIENTS, everyone // 2)  # a toy table has no column of more
    common = {
        key
        for key, parts in numbers.items()
        if patients_off_the_usual(*map(np.concatenate, zip(*parts, strict=True))) >= fewest
    }

    def of_many(name: str, counts: dict[str, int]) -> dict[str, int]:
        patients = holders[key_of(name)]
        if _tells_apart(patients):
            return {}
        named = {level: n for level, n in counts.items() if patients[level] >= FEWEST_PATIENTS}
        return named | {_UNNAMED: sum(counts.values()) - sum(named.values())}

    return [
        each._replace(
            numbers={
                name: spread if key_of(name) in common else Spread(spread.examples)
                for name, spread in each.numbers.items()
            },
            categories={name: of_many(name, counts) for name, counts in each.categories.items()},
        )
        for each in sums
    ]


def _holders(codes: NDArray[Any], patients: Indices, levels: Sequence[str]) -> dict[str, int]:
    """The number of patients in each category."""
    filled = ~np.isnan(codes)
    pairs = np.unique(patients[filled] * len(levels) + codes[filled].astype(np.int64))
    counts = np.bincount(pairs % len(levels))
    return {levels[code]: int(counts[code]) for code in np.flatnonzero(counts).tolist()}


def _tells_apart(holders: Mapping[str, int]) -> bool:
    """Whether most patients have a rare value, as with names, of which a few are common."""
    rare = sum(count for count in holders.values() if count < FEWEST_PATIENTS)
    return len(holders) >= MANY_LEVELS and 2 * rare > sum(holders.values())


def identifying_columns(train: Examples) -> set[str]:
    """The columns of text whose values tell this site's patients apart."""
    if not (cells := cells_in(train := train.tabular)):
        return set()
    patients = group_numbers(train)
    return {
        field.column
        for place, field in enumerate(cells.fields)
        if field.levels
        and _tells_apart(_holders(cells.values[train.rows, place], patients, field.levels))
    }


def _features(sums: Sequence[Sums], ranks: bool) -> Iterator[Feature]:
    names: dict[str, str] = {}
    spreads: dict[str, list[Spread]] = defaultdict(list)
    levels: dict[str, Counter[str]] = defaultdict(Counter)
    blocks: dict[str, list[tuple[Sequence[float], int]]] = defaultdict(list)
    holders: Counter[str] = Counter()
    for each in sums:
        for name in each.numbers | each.categories:
            names.setdefault(key := key_of(name), name)
            spreads[key].append(each.numbers.get(name, Spread()))
            blocks[key].append((each.blocks.get(name, ()), spreads[key][-1].examples))
            levels[key].update(each.categories.get(name, {}))
            holders[key] += 1
    rows = sum(each.rows for each in sums)
    for key, name in sorted(names.items()):
        optional, number = holders[key] < len(sums), Spread.pooled(spreads[key])
        texts = sum(levels[key].values())
        del levels[key][_UNNAMED]
        common = sorted(
            (v, n) for v, n in commonest(levels[key]).items() if FEWEST_PATIENTS <= n < rows
        )
        if number.deviation:
            plain = Feature(name, False, "", False, number.mean, number.deviation, optional)
            yield robust(plain, pooled_quantiles(blocks[key]), ranks)
        for level, count in common:
            yield Feature(name, True, level, False, count / texts, 1.0, optional)
        gaps = rows - (number.examples or texts)
        if (number.examples or common) and FEWEST_PATIENTS <= gaps <= rows - FEWEST_PATIENTS:
            yield Feature(name, not number.examples, "", True, gaps / rows, 1.0, optional)


def robust(number: Feature, quantiles: tuple[float, ...], ranks: bool) -> Feature:
    """Classes are told from ranks. A value may well be proportional to a column, so not that."""
    if len(set(quantiles)) < 2:
        return number
    deviation = (quantiles[HIGH] - quantiles[LOW]) / 2 or (quantiles[-1] - quantiles[0]) / 4
    return number._replace(
        centre=quantiles[MEDIAN], deviation=deviation, quantiles=quantiles, is_ranked=ranks
    )


def commonest(counts: dict[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MOST_LEVELS])
