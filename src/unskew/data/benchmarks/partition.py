"""Deals any factor-labelled data to sites, skewed by that factor and optionally by label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unskew.config.data import DataSettings
from unskew.data.federation import Client, Examples, Federation
from unskew.data.fingerprint import fingerprint
from unskew.errors import InputError
from unskew.inputs import InputSpec
from unskew.inputs.example import Indices

DEFAULT_TEST_PER_CLIENT = 500


@dataclass(frozen=True)
class Partition:
    """The rows of a data set that one site gets."""

    train: Indices
    validation: Indices
    test: Indices

    @property
    def rows(self) -> Indices:
        return np.concatenate([self.train, self.validation, self.test])

    def client(self, examples: Examples) -> Client:
        """Split examples that are in the order of `rows`."""
        first, second = len(self.train), len(self.train) + len(self.validation)
        parts = slice(first), slice(first, second), slice(second, None)
        return Client(*map(examples.take, parts))


def partition(
    labels: Indices,
    settings: DataSettings,
    *,
    clients: int,
    factor: Indices | None = None,
    is_test: NDArray[np.bool_] | None = None,
    default_examples: int | None = None,
) -> list[Partition]:
    """Give each site its own rows, none of them twice.

    Each site owns a run of the factor's values, or shares one value if there are more sites
    than values. A share `skew_strength` of a value's examples goes to its owners, and the rest to
    all sites alike. Test rows are drawn the same way, from `is_test` if the data has such a part.
    """
    _refuse_impossible(settings, clients, len(labels), is_test)
    random = np.random.default_rng([settings.split_seed, 0])
    values = np.unique(np.zeros_like(labels) if factor is None else factor, return_inverse=True)[1]
    strength = 1 if settings.skew_strength is None else settings.skew_strength
    value_shares = _value_shares(clients, values.max() + 1, strength)
    class_shares = None
    if settings.label_skew is not None:
        alpha = np.full(labels.max() + 1, settings.label_skew)
        class_shares = random.dirichlet(alpha, clients).clip(1e-12)

    def deal(rows: Indices) -> list[Indices]:
        piles = share_out(random.permutation(rows), labels, values, value_shares, class_shares)
        mixes = [None] * clients if class_shares is None else class_shares
        return [_interleave(p, labels, mix, random) for p, mix in zip(piles, mixes, strict=True)]

    most = settings.examples_per_client or default_examples
    if is_test is None:
        pairs = [_set_test_aside(pile, most, settings) for pile in deal(np.arange(len(labels)))]
    else:
        tests = settings.test_per_client
        tests = DEFAULT_TEST_PER_CLIENT if tests is None else tests
        both = zip(deal(np.flatnonzero(~is_test)), deal(np.flatnonzero(is_test)), strict=True)
        pairs = [(pile, test[:tests]) for pile, test in both]

    parts = []
    for pile, test in pairs:
        if not len(kept := pile[:most]):
            raise InputError(
                f"With {clients} sites, one is left with nothing to train on. Lower clients or "
                "test_per_client, or raise label_skew."
            )
        train = max(1, len(kept) - round(len(kept) * settings.validation_share))
        parts.append(Partition(kept[:train], kept[train:], test))
    return parts


def choose_skew(settings: DataSettings, benchmark: str, skews: Sequence[str], default: str) -> str:
    if (skew := settings.skew or default) not in skews:
        raise InputError(f"{benchmark} has no skew {skew!r}. Choose one of: {', '.join(skews)}.")
    return skew


def federate(
    clients: Sequence[Client], classes: Sequence[str], spec: InputSpec, name: str, attribute: str
) -> Federation:
    named = numbered(clients)
    identity = fingerprint(named, classes, spec, lambda _, examples: examples.inputs().tobytes())
    return Federation(named, tuple(classes), spec, identity, name, attribute)


def numbered(clients: Sequence[Client]) -> dict[str, Client]:
    """Name the sites so that name order is their order."""
    digits = len(str(len(clients) - 1))
    return {f"client-{number:0{digits}}": client for number, client in enumerate(clients)}


def _refuse_impossible(
    settings: DataSettings, clients: int, total: int, is_test: NDArray[np.bool_] | None
) -> None:
    examples, tests = settings.examples_per_client or 1, settings.test_per_client or 0
    if is_test is None:
        needs = [(examples + tests, total, "images")]
    else:
        held_out = int(is_test.sum())
        needs = [(examples, total - held_out, "training images"), (tests, held_out, "test images")]
    for each, available, kind in needs:
        if clients * each > available:
            raise InputError(
                f"{clients} sites with {each:,} {kind} each need {clients * each:,}, but there "
                f"are {available:,}. Lower clients, examples_per_client or test_per_client."
            )


def _value_shares(clients: int, values: int, strength: float) -> NDArray[np.float64]:
    """The share of each value's examples (columns) that each site (rows) gets."""
    owns = np.zeros((clients, values))
    steps = np.arange(max(clients, values))
    owns[steps * clients // len(steps), steps * values // len(steps)] = 1
    return np.asarray(strength * owns / owns.sum(axis=0) + (1 - strength) / clients)


def share_out(
    rows: Indices,
    labels: Indices,
    values: Indices,
    value_shares: NDArray[np.float64],
    class_shares: NDArray[np.float64] | None,
) -> list[Indices]:
    """Share out each (value, class) cell. Rounding errors are carried on, so totals come even."""
    clients = len(value_shares)
    cells = values[rows] * (labels.max() + 1) + labels[rows]
    order = np.argsort(cells, kind="stable")
    owners = np.empty(len(rows), np.int64)
    owed = np.zeros(clients)
    for cell in np.split(order, np.flatnonzero(np.diff(cells[order])) + 1):
        shares = value_shares[:, values[rows[cell[0]]]]
        if class_shares is not None:
            shares = shares * class_shares[:, labels[rows[cell[0]]]]
        quotas = len(cell) * shares / shares.sum()
        counts = quotas.astype(np.int64)
        owed += quotas - counts
        rounded_up = np.lexsort((-owed, shares == 0))[: len(cell) - counts.sum()]
        counts[rounded_up] += 1
        owed[rounded_up] -= 1
        owners[cell] = np.repeat(np.arange(clients), counts)
    return [rows[owners == client] for client in range(clients)]


def _interleave(
    pile: Indices, labels: Indices, shares: NDArray[np.float64] | None, random: np.random.Generator
) -> Indices:
    """Order a pile so that any stretch has the class shares, ending where a class runs out."""
    if not len(pile):
        return pile
    pile = random.permutation(pile)
    classes, members, counts = np.unique(labels[pile], return_inverse=True, return_counts=True)
    rates = counts if shares is None else shares[classes]
    ranks = np.empty(len(pile))
    ranks[np.argsort(members, kind="stable")] = np.concatenate([np.arange(n) for n in counts])
    turns = (ranks + random.random(len(classes))[members]) / rates[members]
    in_time = int((turns < ((counts + 1) / rates).min()).sum())
    return pile[np.argsort(turns, kind="stable")[:in_time]]


def _set_test_aside(
    pile: Indices, most: int | None, settings: DataSettings
) -> tuple[Indices, Indices]:
    count = settings.test_per_client
    if count is None:
        spare = len(pile) - (most or len(pile))
        if spare <= 0 or settings.examples_per_client is None:
            spare = max(spare, int(len(pile) * settings.test_share))
        count = min(DEFAULT_TEST_PER_CLIENT, spare)
    return pile[count:], pile[:count]
