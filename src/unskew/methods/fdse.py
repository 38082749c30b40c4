"""FDSE (Wang et al., 2025): federated learning with domain shift erasers."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from unskew.encoders.backbones import BACKBONES
from unskew.encoders.normalisation import is_statistic
from unskew.errors import InputError
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, Part, Update, section_name
from unskew.methods.phase import Batch, Phase, classification_loss
from unskew.tasks import TASKS
from unskew.tensors import Tensors, prefixed, section, weighted_mean, weights_in


class SplitLayer(nn.Module):
    """A shared layer makes half the channels, and a site's eraser the other half from those."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, norm: nn.Module) -> None:
        super().__init__()
        self.channels = len(layer.weight)
        half = -(-self.channels // 2)
        self.shared: nn.Module
        if isinstance(layer, nn.Conv2d):
            form: Any = {key: vars(layer)[key] for key in ("kernel_size", "stride", "padding")}
            self.shared = nn.Conv2d(layer.in_channels, half, bias=False, **form)
            spread: nn.Module = nn.Conv2d(half, half, 3, padding=1, groups=half, bias=False)
        else:
            self.shared, spread = nn.Linear(layer.in_features, half, bias=False), Scale(half)
        self.eraser = nn.ModuleDict({"norm": type(norm)(half), "spread": spread})
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        half = self.eraser["norm"](self.shared(x))
        both = torch.cat([half, self.eraser["spread"](half)], 1)
        output: Tensor = self.norm(both[:, : self.channels])
        return output


class Scale(nn.Module):
    """What a depthwise convolution comes to on vectors."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(features).uniform_(-1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x


class FDSE(Method):
    """Shared layers move where all sites agree, and erasers mix with those that are alike."""

    tasks = TASKS

    class Options(Method.Options):
        weight: float = Field(0.01, ge=0, description="Pull of statistics toward the global ones.")
        tau: float = Field(0.5, gt=0, description="Temperature at which erasers mix.")
        beta: float = Field(0.1, description="How much more each deeper layer's pull counts.")

    def __init__(self, options: Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        settings = task.settings
        is_new = settings.freeze or (settings.backbone in BACKBONES and not settings.weights)
        layers = self.network().named_modules() if is_new else ()
        self.norms = [f"{name}.norm" for name, layer in layers if isinstance(layer, SplitLayer)]
        if not self.norms:
            raise InputError(
                "fdse rebuilds each layer that has a BatchNorm, and so keeps no trained weights. "
                "Use the backbone small, tiny, alexnet or mlp, or --freeze."
            )

    def shared_network(self) -> nn.Module:
        network = super().shared_network()
        for layers in [m for m in network.modules() if isinstance(m, nn.Sequential)]:
            for index, (layer, norm) in enumerate(pairwise(list(layers))):
                is_normalised = isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)
                if isinstance(layer, nn.Conv2d | nn.Linear) and is_normalised:
                    layers[index], layers[index + 1] = SplitLayer(layer, norm), nn.Identity()
        return network

    def is_private(self, name: str) -> bool:
        return ".eraser.norm." in name and is_statistic(name)

    def disclose(self, weights: Tensors) -> Tensors:
        return {name: value for name, value in weights.items() if self.is_private(name)}

    def exchanges(self) -> Exchanges:
        return Exchanges(round=Exchange("train", {"": Part("each")}, update=self._update))

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return weights_in(server) | section(server, f"mixed/{section_name(client)}/")

    def _update(
        self, server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
    ) -> Tensors:
        # The plain mean stands for statistics, and for the erasers of a site that is new.
        state = server | weighted_mean([update.tensors for update in each], [1] * len(each))
        for name in (name for name in each[0].tensors if not is_statistic(name)):
            values = torch.stack([update.tensors[name].flatten() for update in each])
            if ".eraser." not in name:
                step = consensus(values - server[name].flatten())
                state[name] = server[name] + step.view_as(server[name])
                continue
            units = F.normalize(values)
            mixes = (units @ units.T / self.options.tau).softmax(1) @ values
            for update, mix in zip(each, mixes, strict=True):
                own = {name: mix.view_as(server[name]).clone()}
                state |= prefixed(own, f"mixed/{section_name(update.client)}/")
        return state

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss if round > 1 else classification_loss)]

    def loss(self, model: nn.Module, batch: Batch) -> Tensors:
        """The pull is the KL divergence from a channel's global normal distribution to its own."""
        inputs: dict[nn.Module, tuple[Tensor]] = {}
        norms = {name: model.get_submodule(name) for name in self.norms}
        with ExitStack() as hooks:
            for norm in norms.values():
                hooks.enter_context(norm.register_forward_pre_hook(inputs.__setitem__))
            terms = classification_loss(model, batch)
        divergences = []
        for name, norm in norms.items():
            (x,) = inputs[norm]
            over = [0, *range(2, x.ndim)]
            mean = x.mean(over)
            variance = (x.square().mean(over) - mean.square()).clamp(min=0) + 1e-5
            ratio = (batch.message[f"{name}.running_var"] + 1e-5) / variance
            gap = (batch.message[f"{name}.running_mean"] - mean).square() / variance
            divergences.append((ratio - 1 - ratio.log() + gap).mean() / 2)
        pulls = torch.stack(divergences)
        shares = (self.options.beta * torch.arange(len(pulls)).to(pulls)).softmax(0)
        return terms | {"consistency": self.options.weight * (shares * pulls).sum()}


def consensus(changes: Tensor) -> Tensor:
    """The shortest convex combination of the rows' directions, times the rows' mean length."""
    from scipy.optimize import nnls

    units = F.normalize(changes.double())
    # Least squares with a row that asks for a sum of 1 gives the same shares, up to a factor.
    triangle = torch.linalg.qr(units.T, mode="r").R
    system = torch.cat([triangle, triangle.new_ones(1, len(units))]).numpy()
    shares = torch.from_numpy(nnls(system, np.eye(len(system))[-1], maxiter=100 * len(units))[0])
    step: Tensor = changes.norm(dim=1).mean() * (shares / shares.sum() @ units).to(changes)
    return step
