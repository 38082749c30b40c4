"""A pretrained backbone of which only a small change trains: its last stages, or LoRA."""

import copy
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from unskew.encoders.layers import stages_of
from unskew.encoders.networks import call_with
from unskew.errors import InputError
from unskew.tensors import Tensors


class Change(nn.Module):
    """What is added to one weight: all of it, or a product of two thin matrices (LoRA)."""

    def __init__(self, weight: Tensor, rank: int | None) -> None:
        super().__init__()
        self.shape, inputs = weight.shape, weight[0].numel()
        self.up = nn.Parameter(torch.zeros((len(weight), rank) if rank else self.shape))
        self.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5) if rank else None

    def forward(self) -> Tensor:
        return self.up if self.down is None else (self.up @ self.down).view(self.shape)


class Adapted(nn.Module):
    """Its weights are the changes alone, so nothing else is sent, averaged or stored per site.

    The trunk is shared by all extractors of a process. It stays in evaluation mode, so its
    BatchNorm statistics are constant too.
    """

    trunk: nn.Module

    def __init__(self, trunk: nn.Module, last_stages: int | None, rank: int | None) -> None:
        super().__init__()
        vars(self)["trunk"] = trunk  # not as a submodule
        is_matrix = rank is not None
        weights = {} if last_stages == 0 else _weights_to_change(trunk, last_stages, is_matrix)
        self.names = list(weights)
        self.changes = nn.ModuleList(Change(weight, rank) for weight in weights.values())

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = call_with(self.trunk, self._changed(), x)
        return features

    def merged(self) -> nn.Module:
        """A plain backbone that computes the same."""
        backbone = copy.deepcopy(self.trunk)
        backbone.load_state_dict(self._changed(), strict=False)
        for hook in self._forward_pre_hooks.values():
            backbone.register_forward_pre_hook(hook, prepend=True)
        return backbone

    def _changed(self) -> Tensors:
        changes = zip(self.names, self.changes, strict=True)
        return {name: self.trunk.get_parameter(name) + change() for name, change in changes}

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """PyTorch's way to move a module, which must take the trunk along."""
        for module in (self.trunk, super()):
            cast(Any, module)._apply(fn, recurse)
        return self


def merge_adapters(network: nn.Module) -> nn.Module:
    """In place, so that the network's weights are whole."""
    for name, module in list(network.named_modules()):
        if isinstance(module, Adapted):
            network.set_submodule(name, module.merged())
    return network


def _weights_to_change(trunk: nn.Module, last_stages: int | None, matrices: bool) -> Tensors:
    modules, stages = dict(trunk.named_modules()), stages_of(trunk)
    if last_stages and last_stages > len(stages):
        raise InputError(f"--unfreeze is {last_stages}, but the backbone has {len(stages)} stages.")
    if last_stages and last_stages < len(stages):
        *_, end_of_frozen = stages[-last_stages - 1].modules()
        first = list(modules.values()).index(end_of_frozen) + 1
        modules = dict(list(modules.items())[first:])
    weights: Tensors = {
        name: weight
        for prefix, module in modules.items()
        for name, weight in module.named_parameters(prefix, recurse=False)
        if not matrices or (isinstance(module, nn.Linear | nn.Conv2d) and weight.ndim > 1)
    }
    if not weights:
        raise InputError("That part of the backbone has no weights to train. Raise --unfreeze.")
    return weights
