"""What a head must say: how linear weights follow from the sites' moments."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.encoders.curves import Curves
from unskew.heads.bending import curves_pay, tell_classes
from unskew.heads.moments import Moments, Totals
from unskew.heads.stacking import FOLDS, LocalData, LocalFit
from unskew.registry import Registry
from unskew.tasks import Task


class Beside(NamedTuple):
    """In place of curves: the columns beside an image, which come after its features."""

    inputs: int
    features: int

    def forward(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class Head:
    """The base of every head. A subclass with a `name` and a `solve` is one.

    A task names its usual head, and `methods.dfl-linear.head` chooses another. Weights have a row
    per output, whose last value is the bias.

    Attributes:
        task: What the outputs stand for.
        outputs: Their number.
        is_balanced: Whether the classes count equally.
        curves: Of a table. The head is then solved both with them and without. The columns beside
            an image are treated likewise, but are solved by themselves.
        span: The features that it takes, of so many, if it is a part of such a head.
    """

    name: ClassVar[str]
    fit: ClassVar[type[LocalFit]] = LocalFit
    """How a site comes to its own weights. By default it pools its moments with the others'."""

    task: Task
    outputs: int
    is_balanced: bool
    curves: Curves | Beside | None = None
    span: tuple[slice, int] | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            HEADS.add(cls.name, cls)

    def __post_init__(self) -> None:
        """The place to refuse a task."""

    @property
    def classes(self) -> int:
        """How many the moments tell apart."""
        return self.outputs if self.task.is_single_label else 1

    def columns(self, features: Tensor, targets: Tensor | None) -> Tensor:
        """What the moments are of."""
        features = self.expanded(features)
        if targets is None:
            return features
        return torch.cat([features, targets[:, -self.outputs :].to(features)], 1)

    def expanded(self, features: Tensor) -> Tensor:
        if self.span:
            return features[:, self.span[0]]
        return self.curves.forward(features) if self.curves else features

    @property
    def plain(self) -> Self:
        if not self.curves:
            return self
        return replace(self, curves=None, span=(slice(self.curves.inputs), self.curves.features))

    @property
    def second(self) -> Self:
        """The head whose moments are sent beside the `plain` one's."""
        if not isinstance(self.curves, Beside):
            return self
        return replace(self, curves=None, span=(slice(*self.curves), self.curves.features))

    def of(self, moments: Moments) -> Moments:
        """Those of its span, and of any targets."""
        if not self.span:
            return moments
        is_kept = torch.arange(len(moments.squares)) >= self.span[1]
        is_kept[self.span[0]] = True
        return moments.narrowed(is_kept)

    def padded(self, weights: Tensor) -> Tensor:
        """From weights for its span, to weights for all features."""
        if not self.span:
            return weights
        start, stop, _ = self.span[0].indices(self.span[1])
        return torch.cat(
            [F.pad(weights[..., :-1], (start, self.span[1] - stop)), weights[..., -1:]], -1
        )

    def shared(self, totals: Totals) -> Tensor:
        """It bends only if the sums show that this pays."""
        targets = 0 if self.task.is_single_label else self.outputs
        straight = self.plain.padded(self.plain.solve(totals))
        if isinstance(self.curves, Beside):
            return straight + self._of_columns(totals)
        if not (totals.curved and self.curves and curves_pay(totals, self.curves.inputs, targets)):
            return straight
        bent, has_curves = self.solve(totals.curved), totals.curved.known
        if not targets:  # a class too small for curves keeps its straight lead on the others
            small = totals.known & ~has_curves
            bent[small] = straight[small] + (bent - straight)[has_curves].mean(0)
        return bent

    def _of_columns(self, totals: Totals) -> Tensor | float:
        """What they add to the logits of classes, if they tell those apart beyond doubt."""
        curved, second = totals.curved, replace(self.second, is_balanced=True)
        if not (curved and self.task.is_single_label and tell_classes(curved)):
            return 0.0
        weights = second.solve(curved)
        return second.padded((weights - weights[curved.known].mean(0)) * curved.known[:, None])

    def solve(self, totals: Totals) -> Tensor:
        """The shared weights."""
        raise NotImplementedError

    def personalise(self, data: LocalData, folds: int = FOLDS) -> LocalFit:
        return self.fit(self, data, folds)


HEADS: Registry[type[Head]] = Registry("head", "unskew.heads")
