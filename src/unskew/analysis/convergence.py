"""The quantities of DFL's convergence theorem, measured while a simulation trains."""

import copy
import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor, nn

from unskew.analysis.sampling import draw, spread
from unskew.encoders.networks import TwoBranch
from unskew.encoders.normalisation import batch_norms
from unskew.engine.client.groups import ReusedModel
from unskew.engine.client.runtime import ClientRuntime
from unskew.engine.messages import VALIDATE, Request
from unskew.methods.exchange import Update
from unskew.runs.checkpoint import Record, ServerState
from unskew.runs.snapshots import START
from unskew.tasks import TASKS
from unskew.tensors import Tensors

MEASUREMENTS = 10
FEWEST_ROUNDS_BETWEEN = 4
GRADIENT_CLIENTS = 8
INFORMATION_CLIENTS = 2
EXAMPLES = 32


class ConvergenceWatcher:
    """Measures a few rounds, always on the same examples, with a network of its own."""

    def __init__(self, runtime: ClientRuntime) -> None:
        self.runtime = runtime
        self.every = max(FEWEST_ROUNDS_BETWEEN, math.ceil(runtime.settings.rounds / MEASUREMENTS))
        self.reused = ReusedModel(copy.deepcopy(runtime.reused.network))
        clients = runtime.federation.clients
        self.clients = [name for name in clients if len(clients[name].train) > 1]  # for BatchNorm

    def __call__(self, stage: ServerState, updates: Sequence[Update]) -> Record:
        round = stage.round + 1
        averaged = [name for name in self.runtime.reused.trainable if name in stage.server]
        if not (averaged and self.clients) or (round > 1 and round % self.every):
            return {}
        with torch.enable_grad():
            measured = {"gradient_norm": self._gradient_norm(stage, averaged)}
            if isinstance(self.reused.network, TwoBranch) and self.reused.network.critics:
                measured |= self._information_moments(stage, updates, averaged)
        if not self.runtime.method.pools_data and set(averaged) <= set(updates[0].tensors):
            measured["drift"] = drift(stage.server, updates, averaged)
        return {"convergence": {key: v for key, v in measured.items() if math.isfinite(v)}}

    def _gradient_norm(self, stage: ServerState, averaged: list[str]) -> float:
        """`norm(grad f(w_c))`, where f is the unweighted mean of the sites' losses."""
        clients = spread(self.clients, GRADIENT_CLIENTS)
        total = torch.zeros(())
        for client in clients:
            model = self._load(client, stage.versions.get(client, START), stage.server, averaged)
            x, y = self._batch(client)
            weights = self.runtime.hardware.place(self.runtime.trainer.balance(client).weights)
            loss = TASKS[self.runtime.settings.task].loss(model(x), y, weights)
            total = total + self._gradient(loss, averaged)
        return float(total.norm()) / len(clients)

    def _information_moments(
        self, stage: ServerState, updates: Sequence[Update], averaged: list[str]
    ) -> dict[str, float]:
        """The mean squared norms of `grad I_s` and `grad I_c`, where local training ended.

        Where it begins, the invariant extractor is the global one and I_c is at its peak.
        """
        squares: dict[str, list[float]] = {}
        usable = [update for update in updates if update.client in self.clients]
        for update in spread(usable, INFORMATION_CLIENTS):
            x, y = self._batch(update.client)
            version = stage.round + 1
            with torch.no_grad():
                model = self._load(update.client, version, stage.server, averaged)
                assert isinstance(model, TwoBranch)
                specific, global_ = model.specific.extractor(x), model.extractor(x)
            self._load(update.client, version, stage.server | update.tensors, averaged)
            invariant = model.extractor(x)
            estimates = {
                "separation_moment": model.critics["separation"](specific, invariant, y),
                "alignment_moment": model.critics["alignment"](invariant, global_, y),
            }
            for key, estimate in estimates.items():
                gradient = self._gradient(estimate, averaged)
                squares.setdefault(key, []).append(float(gradient.square().sum()))
        return {key: fmean(values) for key, values in squares.items()}

    def _load(self, client: str, version: int, shared: Tensors, averaged: list[str]) -> nn.Module:
        """The site's model as training sees it, with the batch's statistics, but no dropout."""
        request = Request(client, VALIDATE, version, version, tensors=shared)
        model = self.reused.load(self.runtime.weights(request)).eval().requires_grad_(False)
        for layer in batch_norms(model).values():
            layer.train()
        for name in averaged:
            model.get_parameter(name).requires_grad_()
        return model

    def _batch(self, client: str) -> tuple[Tensor, Tensor]:
        examples = draw(self.runtime.federation.clients[client].train, EXAMPLES)
        hardware = self.runtime.hardware
        return hardware.network_input(examples), hardware.place(examples.labels)

    def _gradient(self, value: Tensor, names: list[str]) -> Tensor:
        if not value.requires_grad:  # an extractor without weights
            return torch.zeros(1)
        weights = [self.reused.network.get_parameter(name) for name in names]
        parts = torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])


def drift(server: Tensors, updates: Sequence[Update], names: Sequence[str]) -> float:
    """The root mean square distance that a round's sites moved from the server's weights."""
    squares = [
        sum(float(torch.dist(update.tensors[name], server[name])) ** 2 for name in names)
        for update in updates
    ]
    return math.sqrt(fmean(squares))
