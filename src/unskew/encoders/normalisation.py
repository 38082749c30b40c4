"""BatchNorm statistics, which under attribute skew often matter more than the method does."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

USUAL_MEAN, USUAL_DEVIATION = 0.45, 0.25
VARIANCE_FLOOR = 1e-4
RECENT = 4
"""A young moving average reaches back over the last quarter of its steps."""
YOUNG = 40


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    """Found by type, since names miss some (such as those in a ResNet's shortcuts)."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}


def is_statistic(name: str) -> bool:
    """Whether a weight of this name is one that BatchNorm measures, and does not learn."""
    return name.endswith((".running_mean", ".running_var", ".num_batches_tracked"))


def keep_statistics(model: nn.Module) -> nn.Module:
    """Exempt the model's layers from `reestimate`, so that it is one function at every site."""
    for layer in batch_norms(model).values():
        vars(layer)["keeps_statistics"] = True
    return model


def ages(weights: Mapping[str, Tensor]) -> dict[str, int]:
    """The steps of each layer whose moving averages are still young."""
    suffix = ".num_batches_tracked"
    steps = {name.removesuffix(suffix): int(weights[name]) for name in weights if suffix in name}
    return {name: count for name, count in steps.items() if count < YOUNG}


@contextmanager
def keeping_up(model: nn.Module, ages: Mapping[str, int], step: int) -> Iterator[None]:
    """At their usual pace, young moving averages would still describe the random start."""
    layers = {model.get_submodule(name): age for name, age in ages.items()}
    usual = {layer: getattr(layer, "momentum", None) for layer in layers}
    for layer, momentum in usual.items():
        if momentum:
            vars(layer)["momentum"] = min(1.0, max(momentum, RECENT / (layers[layer] + step + 1)))
    try:
        yield
    finally:
        for layer, momentum in usual.items():
            vars(layer)["momentum"] = momentum


def standardise_images(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """A hook that gives each channel of each image the mean and deviation of a usual photograph."""
    (x,) = inputs
    centred = x - x.mean((-2, -1), keepdim=True)
    variance = centred.square().mean((-2, -1), keepdim=True)
    x = centred * (USUAL_DEVIATION * (variance + VARIANCE_FLOOR).rsqrt()) + USUAL_MEAN
    return x.movedim(-3, -1).contiguous().movedim(-1, -3)  # convolutions are quicker channels-last


@torch.no_grad()
def reestimate(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Replace the running statistics by their mean over `batches`. Ends in evaluation mode."""
    model.eval()
    layers = [layer for layer in batch_norms(model).values() if layer.track_running_stats]
    layers = [layer for layer in layers if "keeps_statistics" not in vars(layer)]
    if not layers:
        return
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None
        layer.train()
    for x in batches:
        model(x)
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.momentum = momentum
    model.eval()


@contextmanager
def frozen_mode(model: nn.Module, own_statistics: bool) -> Iterator[None]:
    """Run a model that is in training without gradients, dropout or any change to its buffers.

    With `own_statistics`, BatchNorm normalises by the data at hand in place of stored statistics,
    which are stale after a short round and wrong for another site's data.
    """
    layers = list(batch_norms(model).values()) if own_statistics else []
    tracking = [layer.track_running_stats for layer in layers]
    model.eval()
    for layer in layers:
        layer.training, layer.track_running_stats = True, False
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, tracks in zip(layers, tracking, strict=True):
            layer.track_running_stats = tracks
        model.train()
