"""Each site's examples as predicted alone and after joining, over repeated splits."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.config.settings import Settings
from unskew.data import Examples, Federation, Indices, concatenate, group_numbers
from unskew.engine.client.inputs import Hardware, chunks
from unskew.engine.client.scoring import outputs
from unskew.heads.head import Solver
from unskew.heads.moments import Moments, Totals
from unskew.heads.stacking import applied, deal
from unskew.objectives import OBJECTIVES
from unskew.progress import advance
from unskew.tensors import Tensors

CURVE_TENTHS = (1, 3)
"""The shares of a site's training examples on its learning curve, besides all of them."""
MOST_DROPPED = 4
"""A site is solved without each of this many others, so that the work grows only linearly."""
MOST_THREADS = 8

Model = tuple[str, int | str | None]
"""("alone" or "joined", tenths of the data), ("without", a site), or ("stranger", None)."""
ALONE, JOINED, STRANGER = ("alone", 10), ("joined", 10), ("stranger", None)

_CPU = Hardware(torch.device("cpu"))


@dataclass
class Predictions:
    """For a site's test examples of all splits, end to end."""

    truth: list[NDArray[Any]] = field(default_factory=list)
    groups: list[Indices] = field(default_factory=list)
    outputs: dict[Model, list[NDArray[np.float32]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    trained_on: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    """By tenths, the number of training examples in each split."""


@dataclass(frozen=True)
class _Share:
    """One site's part of one split."""

    train: Examples
    train_groups: Tensor
    test: Examples
    test_groups: Indices


def predict_splits(
    federation: Federation, settings: Settings, splits: int, outside: Tensors | None = None
) -> dict[str, Predictions]:
    """`federation` holds features. Its own splits are set aside, so that all of it is tested.

    `outside` is the total of any sites whose examples are not at hand.
    """
    found = {name: Predictions() for name in federation.clients}
    before = torch.get_num_threads()
    by_name = settings.class_weights if isinstance(settings.class_weights, dict) else {}
    weights = torch.tensor([by_name.get(name, 1.0) for name in federation.classes])
    solver = Solver(settings.task, len(weights), settings.class_weights == "balanced")
    try:
        torch.set_num_threads(1)
        with ThreadPoolExecutor(min(before, MOST_THREADS)) as threads:
            for done, shares in enumerate(_splits(federation, settings, splits)):
                each = threads.map(partial(_contribution, solver), shares.values())
                split = _Split(shares, dict(zip(shares, each, strict=True)), weights, solver)
                split.total = {n: v + (outside or {}).get(n, 0) for n, v in split.total.items()}
                for count, _ in enumerate(threads.map(lambda n: split.add(n, found[n]), shares), 1):  # noqa: B023
                    advance("site and split", done * len(found) + count, splits * len(found))
    finally:
        torch.set_num_threads(before)
    return found


def _splits(federation: Federation, settings: Settings, count: int) -> Iterator[dict[str, _Share]]:
    """The test parts do not overlap until every example has been in one.

    A group that several sites hold is tested at all of them at once.
    """
    sites = {
        name: concatenate(list(c.splits().values())).standardised(federation.spec.target)
        for name, c in federation.clients.items()
    }
    everything = concatenate(list(sites.values()))
    owners = np.repeat(np.arange(len(sites)), [len(examples) for examples in sites.values()])
    strata = owners * (len(federation.classes) + 1) + OBJECTIVES[settings.task].strata(
        everything.truth
    )
    groups = group_numbers(everything)
    parts = max(2, round(1 / settings.test_share))
    for split in range(count):
        seed = settings.split_seed + split // parts
        is_test = deal(torch.tensor(strata), torch.tensor(groups), parts, seed) == split % parts
        shares = {}
        for owner, (name, examples) in enumerate(sites.items()):
            mine = groups[owners == owner]
            test, train = (np.flatnonzero(is_test[owners == owner] == side) for side in (1, 0))
            if len(train):
                train_groups = torch.tensor(mine[train])
                shares[name] = _Share(
                    examples.take(train), train_groups, examples.take(test), mine[test]
                )
        yield shares


def _contribution(solver: Solver, share: _Share) -> Tensors:
    moments: list[Moments] = []
    rest = share.train
    for x in chunks(share.train, _CPU):
        batch, rest = rest.take(slice(len(x))), rest.take(slice(len(x), None))
        moments = [reduce(add, moments, solver.moments(x, *_labels_and_targets(batch)))]
    return moments[0].contribution()


def _labels_and_targets(examples: Examples) -> tuple[Tensor, Tensor | None]:
    targets = None if examples.targets is None else torch.tensor(examples.targets)
    return torch.tensor(examples.labels), targets


class _Split:
    def __init__(
        self,
        shares: dict[str, _Share],
        sent: dict[str, Tensors],
        class_weights: Tensor,
        solver: Solver,
    ) -> None:
        self.shares, self.sent = shares, sent
        self.class_weights, self.solver = class_weights, solver
        names = next(iter(sent.values()), {})
        self.total = {n: reduce(add, (each[n].double() for each in sent.values())) for n in names}

    def add(self, site: str, found: Predictions) -> None:
        share = self.shares[site]
        if not len(share.test):
            return
        found.truth.append(share.test.truth)
        found.groups.append(share.test_groups)
        for model, head in self._heads(site, found):
            logits = outputs(partial(applied, head), share.test, _CPU)
            found.outputs[model].append(logits.float().numpy())

    def _heads(self, site: str, found: Predictions) -> Iterator[tuple[Model, Tensor]]:
        share, names = self.shares[site], list(self.sent)
        others = Totals.of_others(self.total, self.sent[site])
        labels = torch.tensor(share.train.labels)
        tenths = deal(labels, share.train_groups, 10)
        for size in (*CURVE_TENTHS, 10):
            rows = (tenths < size).nonzero()[:, 0]
            kept = share.train.take(rows.numpy())
            fit = self.solver.fit(
                partial(_batches, kept),
                *_labels_and_targets(kept),
                share.train_groups[rows],
                self.class_weights,
            )
            mixture = fit.cross_validate(others)
            found.trained_on[size].append(len(rows))
            yield ("alone", size), (alone := fit.head(None))
            yield ("joined", size), fit.head(others, mixture)
        if others:
            yield STRANGER, self.solver.shared_head(others)
        place = names.index(site)
        for dropped in (names[place + 1 :] + names[:place])[:MOST_DROPPED]:
            rest = Totals.of_others(self.total, self.sent[site], self.sent[dropped])
            yield ("without", dropped), fit.head(rest, mixture) if rest else alone


def _batches(examples: Examples, rows: Tensor) -> Iterator[Tensor]:
    return chunks(examples.take(rows.numpy()), _CPU)
