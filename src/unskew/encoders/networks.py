"""The networks that methods train."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from unskew.tensors import Tensors


class Classifier(nn.Module):
    """An extractor under a linear head."""

    def __init__(self, extractor: nn.Module, features: int, classes: int) -> None:
        super().__init__()
        self.extractor = extractor
        self.head = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.extractor(x))
        return logits


class TwoBranch(Classifier):
    """DFL's network: `extractor` and `head` are the invariant branch, `specific` the other.

    A linear predictor on two concatenated feature vectors is the sum of two heads. In an ensemble
    each branch is a whole model, so their logits are averaged.
    """

    specific_weight: Tensor

    def __init__(
        self,
        extractor: nn.Module,
        specific: Classifier,
        critics: nn.ModuleDict,
        is_ensemble: bool = False,
    ) -> None:
        super().__init__(extractor, specific.head.in_features, specific.head.out_features)
        self.specific = specific
        self.critics, self.is_ensemble = critics, is_ensemble
        self.register_buffer("specific_weight", torch.tensor(1.0))

    def branches(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The invariant logits and the specific ones."""
        return super().forward(x), self.specific(x)

    def combine(self, invariant: Tensor, specific: Tensor, weight: Tensor | float) -> Tensor:
        total = invariant + weight * specific
        return total / (1 + weight) if self.is_ensemble else total

    def forward(self, x: Tensor) -> Tensor:
        return self.combine(*self.branches(x), self.specific_weight)


def call_with(module: nn.Module, weights: Tensors, *arguments: Any) -> Any:
    """The module's output under other weights, in which a tied weight has all its names.

    A layer that has two names is given its weights once, or PyTorch would not put its own back.
    """
    names = (
        name
        for prefix, layer in module.named_modules()
        for members in (layer.named_parameters, layer.named_buffers)
        for name, _ in members(prefix, recurse=False, remove_duplicate=False)
    )
    once = {name: weights[name] for name in names if name in weights}
    return functional_call(module, once, arguments, tie_weights=False)


class Standardise(nn.Module):
    """Its centre and scale are stored times `weight`, so that their mean over sites is weighted."""

    weight: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.ones(1))
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight - self.centre) / self.scale


class Joined(nn.Module):
    """A whole model, whose network takes more than one input's features."""

    def __init__(self, trunk: nn.Module, network: nn.Module, is_pooled: bool, unused: int) -> None:
        """`unused` counts the columns, if the network makes no use of them."""
        super().__init__()
        self.unused = unused
        self.trunk, self.network, self.is_pooled = trunk, network, is_pooled

    def forward(self, x: Tensor, columns: Tensor | None = None) -> Tensor:
        """If it `is_pooled`, the batch is one example's pictures."""
        features = self.trunk(x)
        features = features.mean(0, keepdim=True) if self.is_pooled else features
        if columns is None:
            columns = features.new_zeros(features.shape[0], self.unused)
        features = torch.cat([features, columns], 1)
        outputs: Tensor = self.network(features)
        return outputs
