"""A noisy centre and scale, in which a site's feature vectors have a length of about 1.

Clipping needs a bound, and reading that off the data would give the data away.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.privacy.gaussian import Budget, clipped

COUNTS, LENGTH, CENTRE, SPREAD = 0.02, 0.02, 0.04, 0.06
"""The share of the budget that each release takes."""
FRAME_SHARE = COUNTS + 3 * LENGTH + CENTRE + SPREAD
OCTAVES = 40
"""Lengths from 2^-40 to 2^40 can be found."""
STEPS = 4
"""Bins in an octave."""
SURE = 4.5
"""The deviations of noise by which the commonest length must stand out."""


@dataclass(frozen=True)
class Sample:
    """A site's training examples."""

    batches: Callable[[], Iterable[Tensor]]
    labels: Tensor
    units: Tensor
    """Equal for the examples that are protected as one."""

    @cached_property
    def size(self) -> int:
        """The number of units."""
        return len(self.units.unique())

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Batches of vectors, their labels, and weights that add up to 1 for each unit."""
        labels, weights = self.labels, 1 / self.units.bincount().double()[self.units]
        for x in self.batches():
            yield x.cpu().double(), labels[: len(x)], weights[: len(x)]
            labels, weights = labels[len(x) :], weights[len(x) :]

    def total(self, term: Callable[[Tensor], Tensor]) -> Tensor:
        """Of a row for each vector, clipped to a length of 1."""
        return torch.stack([weights @ clipped(term(x)) for x, _, weights in self]).sum(0)


@dataclass(frozen=True)
class Frame:
    counts: Tensor
    """The units of each class. They are all 0 where a site has too few to be told from noise."""
    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, sample: Sample, classes: int, budget: Budget) -> Self:
        exact = sum(weights @ F.one_hot(y, classes).double() for _, y, weights in sample)
        counts = budget.release(torch.as_tensor(exact), COUNTS).clamp(min=0)
        size, features = max(float(counts.sum()), 1), next(iter(sample))[0].shape[1]
        nothing = cls(0 * counts, torch.zeros(features).double(), torch.ones(features).double())

        def usual(vectors: Callable[[Tensor], Tensor]) -> float:
            return _usual_length(sample, vectors, budget)

        if not (length := 1.25 * usual(lambda x: x)):
            return nothing
        centre = budget.release(sample.total(lambda x: x / length), CENTRE) * length / size
        if not (length := 1.1 * usual(lambda x: x - centre)):
            return nothing
        spread = budget.release(sample.total(lambda x: (x - centre).abs() / length), SPREAD)
        doubt = 4 * budget.deviation(SPREAD) ** 2 + 0.05 * spread.mean() ** 2
        scale = (spread.clamp(min=0) ** 2 + doubt).sqrt()
        scale *= length / scale.square().mean().sqrt()
        length = usual(lambda x: (x - centre) / scale)
        return cls(counts, centre, scale * length) if length else nothing

    def place(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.scale


def _usual_length(sample: Sample, vectors: Callable[[Tensor], Tensor], budget: Budget) -> float:
    """The middle of the fullest octave of a noisy histogram, or 0 if none stands out."""
    bins = torch.zeros(2 * OCTAVES * STEPS).double()
    for x, _, weights in sample:
        logs = vectors(x).norm(dim=1).log2().nan_to_num(0).clamp(-OCTAVES, OCTAVES - 0.01)
        bins.index_add_(0, ((logs + OCTAVES) * STEPS).long(), weights)
    octaves = budget.release(bins, LENGTH).unfold(0, STEPS, 1)
    start = int(octaves.sum(1).argmax())
    if octaves[start].sum() < SURE * budget.deviation(LENGTH) * STEPS**0.5:
        return 0.0
    held = octaves[start].clamp(min=0)
    middle = start + 0.5 + float(held @ torch.arange(STEPS).double() / held.sum())
    return float(2 ** (middle / STEPS - OCTAVES))
