"""The closed form of each task: what a site measures, and how heads follow from that."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from unskew.heads.discriminants import shared_head
from unskew.heads.moments import Moments, Totals
from unskew.heads.ridge import RidgeFit, shared_ridge
from unskew.heads.stacking import FOLDS, LocalFit


@dataclass(frozen=True)
class Solver:
    task: str
    outputs: int
    is_balanced: bool

    def moments(self, x: Tensor, labels: Tensor, targets: Tensor | None) -> Moments:
        if targets is None:
            return Moments.of(x, labels, self.outputs)
        return Moments.of(torch.cat([x, targets.to(x)], 1), labels, 1)

    def shared_head(self, totals: Totals) -> Tensor:
        if self.task == "classification":
            return shared_head(totals, self.is_balanced)
        return shared_ridge(totals, self.outputs, self.task == "multi-label")

    def fit(
        self,
        features: Callable[[Tensor], Iterable[Tensor]],
        labels: Tensor,
        targets: Tensor | None,
        groups: Tensor,
        class_weights: Tensor,
        folds: int = FOLDS,
    ) -> LocalFit:
        """`features` gives those of some rows, in batches."""
        if targets is None:
            weights = None if self.is_balanced else class_weights
            return LocalFit(features, labels, groups, weights, self.outputs, folds)
        return RidgeFit(features, targets, groups, self.task == "multi-label", folds)


@dataclass(frozen=True)
class Company:
    """What a site needs to solve again for itself, with the other sites' help or without it."""

    solver: Solver
    others: Totals | None
