"""What a head must say: how linear weights follow from the sites' moments."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from unskew.heads.moments import Totals
from unskew.heads.stacking import FOLDS, LocalData, LocalFit
from unskew.registry import Registry
from unskew.tasks import Task


@dataclass(frozen=True)
class Head:
    """The base of every head. A subclass with a `name` and a `solve` is one.

    A task names its usual head, and `methods.dfl-linear.head` chooses another. Weights have a row
    per output, whose last value is the bias.

    Attributes:
        task: What the outputs stand for.
        outputs: Their number.
        is_balanced: Whether the classes count equally.
    """

    name: ClassVar[str]
    fit: ClassVar[type[LocalFit]] = LocalFit
    """How a site comes to its own weights. By default it pools its moments with the others'."""

    task: Task
    outputs: int
    is_balanced: bool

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
        return features if targets is None else torch.cat([features, targets.to(features)], 1)

    def solve(self, totals: Totals) -> Tensor:
        """The shared weights."""
        raise NotImplementedError

    def personalise(self, data: LocalData, folds: int = FOLDS) -> LocalFit:
        return self.fit(self, data, folds)


HEADS: Registry[type[Head]] = Registry("head", "unskew.heads")
