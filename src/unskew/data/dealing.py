"""A user's own data, pooled and dealt to simulated sites with a known skew."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from unskew.config.data import DataSettings
from unskew.data.benchmarks.partition import numbered, share_out
from unskew.data.corruptions import Corrupted
from unskew.data.federation import SPLITS, Client, Examples, Federation
from unskew.data.fingerprint import fingerprint
from unskew.data.identities import group_numbers
from unskew.data.stores import concatenate
from unskew.errors import InputError
from unskew.inputs.example import Indices
from unskew.randomness import generator
from unskew.tasks import TASKS

MOST_DRAWS = 100
FEWEST_TO_TRAIN_ON = 2


def deal(whole: Federation, settings: DataSettings) -> Federation:
    """Each example keeps its split, and a group goes to one site."""
    assert settings.deal
    _check(whole, settings)
    pools = [concatenate([getattr(c, split) for c in whole.clients.values()]) for split in SPLITS]
    rng = generator(settings.split_seed, "deal")
    hands = _hands(pools, len(whole.classes), settings, rng)
    kinds: Sequence[str] = settings.corruptions or ()

    def client(number: int) -> Client:
        parts = [pool.take(hand[number]) for pool, hand in zip(pools, hands, strict=True)]
        if (most := settings.examples_per_client) and most < len(parts[0]) + len(parts[1]):
            train = max(1, round(most * len(parts[0]) / (len(parts[0]) + len(parts[1]))))
            for split, count in enumerate([train, most - train]):
                parts[split] = parts[split].take(rng.permutation(len(parts[split]))[:count])
        if kinds:
            parts = [_corrupted(part, kinds, number, settings.split_seed) for part in parts]
        return Client(*parts)

    clients = numbered([client(number) for number in range(settings.deal)])
    origin = f"{whole.fingerprint} {kinds}".encode()
    identity = fingerprint(
        clients, whole.classes, whole.spec, lambda _, e: origin + e.rows.tobytes()
    )
    attribute = "corruption" if kinds else whole.attribute
    return replace(whole, clients=clients, fingerprint=identity, attribute=attribute)


def _corrupted(examples: Examples, kinds: Sequence[str], site: int, seed: int) -> Examples:
    store = Corrupted(examples.store, kinds[site % len(kinds)], seed)
    attributes = np.full(len(examples), kinds.index(store.kind))
    return replace(examples, store=store, attributes=attributes)


def _check(whole: Federation, settings: DataSettings) -> None:
    spec = whole.spec
    if settings.corruptions and (not spec.input.has_pixels or spec.is_pooled or spec.has_masks):
        raise InputError("Corruptions are for images that each have a label. Leave them out.")
    if settings.label_skew and not TASKS[settings.task].is_single_label:
        raise InputError(f"label_skew needs classes, which {settings.task} lacks. Leave it out.")
    if settings.epsilon:
        raise InputError(
            "Dealing makes each example's site depend on the others, so leave out --epsilon."
        )


def _hands(
    pools: Sequence[Examples], classes: int, settings: DataSettings, rng: np.random.Generator
) -> list[list[Indices]]:
    """By split and site, the rows. Shares are drawn again while a site is left too few."""
    count, groups = settings.deal or 1, [group_numbers(pool) for pool in pools]
    is_possible = len(pools[0]) >= count * FEWEST_TO_TRAIN_ON
    for _ in range(MOST_DRAWS * is_possible):
        sizes = _dirichlet(settings.quantity_skew, (count,), rng)
        mixes = _dirichlet(settings.label_skew, (count, classes), rng)
        hands = [_hand(*each, sizes, mixes, rng) for each in zip(pools, groups, strict=True)]
        if min(map(len, hands[0])) >= FEWEST_TO_TRAIN_ON:
            return hands
    raise InputError(
        f"{len(pools[0]):,} training examples dealt to {count} sites leave one with fewer than "
        f"{FEWEST_TO_TRAIN_ON}. Lower --deal, or raise label_skew and quantity_skew."
    )


def _hand(
    pool: Examples,
    groups: Indices,
    sizes: NDArray[np.float64],
    mixes: NDArray[np.float64],
    rng: np.random.Generator,
) -> list[Indices]:
    if not len(pool):
        return [groups] * len(sizes)
    labels = pool.labels[np.unique(groups, return_index=True)[1]]
    order, alike = rng.permutation(len(labels)), np.zeros_like(labels)
    piles = share_out(order, labels, alike, sizes[:, None], mixes)
    return [np.flatnonzero(np.isin(groups, pile)) for pile in piles]


def _dirichlet(
    alpha: float | None, shape: tuple[int, ...], rng: np.random.Generator
) -> NDArray[np.float64]:
    if alpha is None:
        return np.ones(shape)
    return rng.dirichlet(np.full(shape[-1], alpha), shape[:-1]).clip(1e-12)
