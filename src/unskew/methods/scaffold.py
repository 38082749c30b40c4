"""SCAFFOLD (Karimireddy et al., 2020)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from unskew.errors import InputError
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, LocalResult, Part, Update
from unskew.methods.phase import Batch, Phase, classification_loss
from unskew.tasks import TASKS
from unskew.tensors import Tensors, prefixed, section, weights_in


class Scaffold(Method):
    """FedAvg in which a local step follows `gradient - c_k + c`, which undoes a site's drift.

    The control `c_k` is site k's mean gradient in its last round. The server's `c` is the mean
    of all sites' controls, weighted by examples as the weights are.
    """

    tasks = TASKS

    def __init__(self, options: Method.Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        if task.settings.optimizer != "sgd":
            raise InputError("scaffold reads gradients off the steps of SGD. Set optimizer = sgd.")
        self.trained = [name for name, w in self.network().named_parameters() if w.requires_grad]

    def exchanges(self) -> Exchanges:
        control = Part("sum", "control")
        parts = {"": Part("mean"), "change/": control}
        return Exchanges(
            opening=[Exchange("count", {"all/examples": control}, reply=_count)],
            round=Exchange("train", parts, reply=self._reply, update=_update),
        )

    def start(self, weights: Tensors) -> Tensors:
        control = {name: torch.zeros_like(weights[name]) for name in self.trained}
        return super().start(weights) | prefixed(control, "control/")

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return weights_in(server) | prefixed(section(server, "control/"), "control/")

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss)]

    def loss(self, model: nn.Module, batch: Batch) -> Tensors:
        """The second term has the gradient `c - c_k`."""
        own, weights = section(batch.private, "control/"), dict(model.named_parameters())
        terms = [
            ((weights[name] - batch.message[name]) * (c - own.get(name, 0))).sum()
            for name, c in section(batch.message, "control/").items()
        ]
        return classification_loss(model, batch) | {"correction": torch.stack(terms).sum()}

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        kept, sent = self.reply(result.weights, result.private, result.class_counts)
        # How far a constant gradient of 1 moves a weight. Without momentum it is steps * rate.
        momentum = self.task.settings.momentum
        reach = result.rate * sum(1 - momentum ** (t + 1) for t in range(result.steps))
        reach /= 1 - momentum
        for name, c in section(result.message, "control/").items():
            change = (result.message[name] - result.weights[name]) / reach - c
            kept[f"control/{name}"] = result.private.get(f"control/{name}", 0) + change
            sent[f"change/{name}"] = result.examples * change
        return kept, sent


def _count(result: LocalResult) -> tuple[Tensors, Tensors]:
    return {}, {"all/examples": torch.tensor(result.examples)}


def _update(
    server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
) -> Tensors:
    """Sites that sat the round out still count, since their controls stay as they were."""
    control = {
        name: server[f"control/{name}"] + change / server["all/examples"]
        for name, change in section(total, "change/").items()
    }
    return server | weights_in(total) | prefixed(control, "control/")
