"""FedProto (Tan et al., 2022)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, LocalResult, Part, Update
from unskew.methods.phase import Batch, Phase
from unskew.tensors import Tensors


class NearestPrototype(nn.Module):
    """A head that predicts the nearest prototype among the site's own classes."""

    def __init__(self, task: ModelSpec) -> None:
        super().__init__()
        self.prototypes = nn.Buffer(torch.zeros(task.classes, task.features))
        self.has_prototype = nn.Buffer(torch.zeros(task.classes, dtype=torch.bool))
        self.has_class = nn.Buffer(torch.ones(task.classes, dtype=torch.bool))

    def forward(self, features: Tensor) -> Tensor:
        distances = (features[:, None] - self.prototypes).square().mean(2)
        beyond_all = distances.amax(1, keepdim=True) + 10  # finite, so that losses are too
        return -distances.where(self.has_prototype & self.has_class, beyond_all)


class FedProto(Method):
    """Sites share no weights, only their mean feature vector of each class: its prototype."""

    class Options(Method.Options):
        weight: float = Field(1.0, ge=0, description="Pull of features toward their prototype.")

    def network(self) -> nn.Module:
        network = self.shared_network()
        network.linear = network.head  # it only trains the extractor
        network.head = NearestPrototype(self.task)
        return network

    def is_private(self, name: str) -> bool:
        return name not in ("head.prototypes", "head.has_prototype")

    def exchanges(self) -> Exchanges:
        parts = {"class/": Part("sum", "prototypes")}
        round = Exchange("train", parts, measure=self._measure, reply=self._reply, update=_update)
        return Exchanges(round=round)

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss)]

    def loss(self, model: Any, batch: Batch) -> Tensors:
        features = model.extractor(batch.x)
        distances = (features - model.head.prototypes[batch.y]).square().mean(1)
        pull = (distances * model.head.has_prototype[batch.y]).mean()
        fit = batch.cross_entropy(model.linear(features))
        return {"cross_entropy": fit, "prototype": self.options.weight * pull}

    def _measure(self, model: Any, batch: Batch) -> Tensors:
        features, members = model.extractor(batch.x), F.one_hot(batch.y, self.task.classes)
        return {"sums": members.T.to(features) @ features, "counts": members.sum(0)}

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        kept, _ = self.reply(result.weights, result.private, result.class_counts)
        sums, counts = result.measured["sums"], result.measured["counts"]
        sent = {"class/means": sums / counts.clamp(min=1)[:, None], "class/held": counts > 0}
        return kept | {"head.has_class": result.class_counts > 0}, sent


def _update(
    server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
) -> Tensors:
    """Each site that holds a class counts once. A class that none holds keeps its prototype."""
    holders = total["class/held"]
    means = total["class/means"] / holders.clamp(min=1)[:, None]
    return {
        "head.prototypes": means.where(holders[:, None] > 0, server["head.prototypes"]),
        "head.has_prototype": server["head.has_prototype"] | (holders > 0),
    }
