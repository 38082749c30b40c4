"""The networks that methods train."""

import torch
from torch import Tensor, nn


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

    A linear predictor on two concatenated feature vectors is the sum of two heads.
    """

    specific_weight: Tensor

    def __init__(self, extractor: nn.Module, specific: Classifier, critics: nn.ModuleDict) -> None:
        super().__init__(extractor, specific.head.in_features, specific.head.out_features)
        self.specific = specific
        self.critics = critics
        self.register_buffer("specific_weight", torch.tensor(1.0))

    def branches(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The invariant logits and the specific ones."""
        return super().forward(x), self.specific(x)

    def forward(self, x: Tensor) -> Tensor:
        invariant, specific = self.branches(x)
        return invariant + self.specific_weight * specific
