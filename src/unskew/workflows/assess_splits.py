"""Each site's examples as predicted alone and after joining, over repeated splits."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.config.settings import Settings
from unskew.data import Examples, Federation, concatenate, group_numbers
from unskew.data.federation import Client
from unskew.engine.client.folds import head_outputs, local_data
from unskew.heads.head import Head
from unskew.heads.moments import Totals
from unskew.heads.stacking import deal
from unskew.inputs.example import Indices
from unskew.progress import advance
from unskew.runs.run_config import InitialModel
from unskew.tasks import TASKS
from unskew.tensors import Tensors, section
from unskew.workflows.disclosure import USUAL_FLOOR, sent_moments

CURVE_TENTHS = (1, 3)
"""The shares of a site's training examples on its learning curve, besides all of them."""
MOST_DROPPED = 4
"""A site is solved without each of this many others, so that the work grows only linearly."""
MOST_THREADS = 8

Model = tuple[str, int | str | None]
"""("alone" or "joined", tenths of the data), ("without", a site), or ("stranger", None)."""
ALONE, JOINED, STRANGER = ("alone", 10), ("joined", 10), ("stranger", None)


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
    model: InitialModel, federation: Federation, splits: int, outside: Tensors | None = None
) -> dict[str, Predictions]:
    """`federation` holds features. Its own splits are set aside, so that all of it is tested.

    `outside` is the total of any sites whose examples are not at hand.
    """
    found, settings = (
        {name: Predictions() for name in federation.clients},
        model.method.task.settings,
    )
    before = torch.get_num_threads()
    by_name = settings.class_weights if isinstance(settings.class_weights, dict) else {}
    weights = torch.tensor([by_name.get(name, 1.0) for name in federation.classes])
    assert model.method.final_head
    try:
        torch.set_num_threads(1)
        with ThreadPoolExecutor(min(before, MOST_THREADS)) as threads:
            for done, shares in enumerate(split_anew(federation, settings, splits)):
                split = _Split(
                    shares, _sent(model, federation, shares), weights, model.method.final_head
                )
                split.total = {n: v + (outside or {}).get(n, 0) for n, v in split.total.items()}
                for count, _ in enumerate(
                    threads.map(split.add, shares, [found[n] for n in shares]), 1
                ):
                    advance("site and split", done * len(found) + count, splits * len(found))
    finally:
        torch.set_num_threads(before)
    return found


def _sent(
    model: InitialModel, federation: Federation, shares: dict[str, _Share]
) -> dict[str, Tensors]:
    """The moments that each site would send in a real study."""
    clients = {name: Client(each.train, each.test, each.test) for name, each in shares.items()}
    spec = replace(federation.spec, target=None)  # the shares are standardised already
    split = replace(federation, clients=clients, spec=spec)
    ((_, replies),) = sent_moments(model, split, USUAL_FLOOR)
    return {reply.client: section(reply.tensors, "moments/") for reply in replies}


def split_anew(
    federation: Federation, settings: Settings, count: int
) -> Iterator[dict[str, _Share]]:
    """The test parts do not overlap until every example has been in one.

    A group that several sites hold is tested at all of them at once.
    """
    sites = {
        name: concatenate(list(c.splits().values())).learned(federation.spec)
        for name, c in federation.clients.items()
    }
    everything = concatenate(list(sites.values()))
    owners = np.repeat(np.arange(len(sites)), [len(examples) for examples in sites.values()])
    strata = owners * (len(federation.classes) + 1) + TASKS[settings.task].strata(everything.truth)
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


class _Split:
    def __init__(
        self,
        shares: dict[str, _Share],
        sent: dict[str, Tensors],
        class_weights: Tensor,
        head: Head,
    ) -> None:
        self.shares, self.sent = shares, sent
        self.class_weights, self.head = class_weights, head
        names = next(iter(sent.values()), {})
        self.total = {n: reduce(add, (each[n].double() for each in sent.values())) for n in names}

    def add(self, site: str, found: Predictions) -> None:
        share = self.shares[site]
        if not len(share.test):
            return
        found.truth.append(share.test.truth)
        found.groups.append(share.test_groups)
        for model, head in self._heads(site, found):
            found.outputs[model].append(head_outputs(self.head, head, share.test).astype("f"))

    def _heads(self, site: str, found: Predictions) -> Iterator[tuple[Model, Tensor]]:
        share, names = self.shares[site], list(self.sent)
        others = Totals.of_others(self.total, self.sent[site])
        labels = torch.tensor(share.train.labels)
        tenths = deal(labels, share.train_groups, 10)
        for size in (*CURVE_TENTHS, 10):
            rows = (tenths < size).nonzero()[:, 0]
            kept = share.train.take(rows.numpy())
            fit = self.head.personalise(
                local_data(kept, share.train_groups[rows], self.class_weights)
            )
            mixture = fit.cross_validate(others)
            found.trained_on[size].append(len(rows))
            yield ("alone", size), (alone := fit.head(None))
            yield ("joined", size), fit.head(others, mixture)
        if others:
            yield STRANGER, self.head.shared(others)
        place = names.index(site)
        for dropped in (names[place + 1 :] + names[:place])[:MOST_DROPPED]:
            rest = Totals.of_others(self.total, self.sent[site], self.sent[dropped])
            yield ("without", dropped), fit.head(rest, mixture) if rest else alone
