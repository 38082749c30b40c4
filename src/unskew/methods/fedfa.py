"""FedFA (Zhou and Konukoglu, 2023)."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from unskew.errors import InputError
from unskew.methods.contract import Method, ModelSpec
from unskew.methods.exchange import Exchange, Exchanges, LocalResult, Part, Update
from unskew.methods.phase import Batch, Phase
from unskew.tasks import TASKS
from unskew.tensors import Tensors, prefixed, section, weights_in

ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Hardswish)
FLOOR = 1e-6
"""Added to each variance, since the slope of a square root is not finite at 0."""


class FedFA(Method):
    """FedAvg in which each feature map's mean and deviation are drawn anew, around their values.

    A channel is shaken the more, the more its statistics differ between the sites.
    """

    tasks = TASKS

    class Options(Method.Options):
        probability: float = Field(
            0.5, ge=0, le=1, description="Share of batches perturbed at each stage."
        )

    def __init__(self, options: Options, task: ModelSpec) -> None:
        super().__init__(options, task)
        self.channels = _stages(self.network(), task.input_shape)
        if not self.channels:
            raise InputError(
                "fedfa changes feature maps, and this network trains none. Use images and a "
                "convolutional backbone such as small, without --freeze, --unfreeze or --lora."
            )

    def exchanges(self) -> Exchanges:
        parts = {"": Part("mean"), "maps/": Part("sum", "statistics")}
        round = Exchange("train", parts, measure=self._measure, reply=self._reply, update=_update)
        return Exchanges(round=round)

    def send(self, server: Tensors, client: str, rng: np.random.Generator) -> Tensors:
        return server

    def phases(self, round: int, message: Tensors) -> Sequence[Phase]:
        return [Phase("train", self.loss, noise=sum(1 + 2 * c for c in self.channels.values()))]

    def loss(self, model: nn.Module, batch: Batch) -> Tensors:
        sizes = [1 + 2 * count for count in self.channels.values()]
        noises = dict(zip(self.channels, batch.noise.split(sizes, 1), strict=True))

        def augment(stage: str, maps: Tensor) -> Tensor:
            coin, noise = noises[stage][0, 0], noises[stage][:, 1:].unflatten(1, (2, -1))
            old = _statistics(maps)
            variance = (1 + batch.message.get(f"gamma/{stage}", 1)) * (old.var(0) + FLOOR)
            is_drawn = torch.special.ndtr(coin) < self.options.probability
            new = old + is_drawn * noise * variance.sqrt()
            scale = new[:, 1] / old[:, 1]
            shift = new[:, 0] - scale * old[:, 0]
            return torch.addcmul(shift[..., None, None], maps, scale[..., None, None])

        return {batch.loss_name: batch.loss(self._through(model, batch.x, augment))}

    def _measure(self, model: nn.Module, batch: Batch) -> Tensors:
        sums: Tensors = {}

        def add_up(stage: str, maps: Tensor) -> Tensor:
            sums[f"sum/{stage}"] = _statistics(maps).sum(0)
            return maps

        self._through(model, batch.x, add_up)
        return sums | {"examples": torch.tensor(len(batch.x))}

    def _reply(self, result: LocalResult) -> tuple[Tensors, Tensors]:
        sent = {"maps/clients": torch.tensor(int(bool(result.measured)))}
        for stage, count in self.channels.items():
            total = result.measured.get(f"sum/{stage}", torch.zeros(2, count))
            mean = total / result.measured.get("examples", 1)
            sent |= {f"maps/sum/{stage}": mean, f"maps/squares/{stage}": mean.square()}
        return {}, result.weights | sent

    def _through(
        self, model: nn.Module, x: Tensor, change: Callable[[str, Tensor], Tensor]
    ) -> Tensor:
        """The logits, with `change` applied to the output of each stage."""
        stages = {model.get_submodule(name): name for name in self.channels}
        with ExitStack() as hooks:
            for layer in stages:
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, _, y: change(stages[m], y))
                )
            logits: Tensor = model(x)
        return logits


def _statistics(maps: Tensor) -> Tensor:
    """(example, mean or deviation, channel)"""
    mean = maps.mean((2, 3))
    variance = (maps - mean[..., None, None]).square().mean((2, 3))
    return torch.stack([mean, (variance + FLOOR).sqrt()], 1)


def _update(
    server: Tensors, total: Tensors, each: Sequence[Update], rng: np.random.Generator
) -> Tensors:
    gammas, clients = {}, total["maps/clients"].clamp(min=1)
    for stage, sums in section(total, "maps/sum/").items():
        variance = (total[f"maps/squares/{stage}"] / clients - (sums / clients) ** 2).clamp(min=0)
        share = (variance + FLOOR) / (1 + variance + FLOOR)
        gammas[stage] = share / share.mean(1, keepdim=True)
    return weights_in(server | total) | prefixed(gammas, "gamma/")


@torch.no_grad()
def _stages(network: nn.Module, shape: tuple[int, ...]) -> dict[str, int]:
    """The last activation at each size of feature map, with its number of channels."""
    names = {m: name for name, m in network.named_modules() if isinstance(m, ACTIVATIONS)}
    calls: list[tuple[str, torch.Size]] = []
    for layer in names:
        layer.register_forward_hook(lambda m, _, y: calls.append((names[m], y.shape)))
    network.eval()(torch.zeros(2, *shape))
    uses = Counter(name for name, _ in calls)
    last = {
        size[2]: (name, size[1])
        for name, size in calls
        if uses[name] == 1 and len(size) == 4 and size[2] == size[3] > 1
    }
    return dict(last.values())
