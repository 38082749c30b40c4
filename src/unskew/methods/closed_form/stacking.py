"""A site's own head: the mixture of candidates that predicts its held-out examples best."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.methods.closed_form.discriminants import MODESTY, NEVER, own_heads
from unskew.methods.closed_form.moments import Moments, Totals
from unskew.randomness import generator

FOLDS = 3
MOST_HELD_OUT = 3000
MOST_HELD_OUT_LOGITS = 400_000
FEW = 10
"""In a balanced loss, a class of fewer examples counts for less, since it is mostly noise."""
EVEN_MIXTURE = 3.0
"""The pull toward an even mixture, in examples. It decides for a site that has almost none."""
LACKING = 0.1
"""Where classes count equally, the prior of one that the site has never seen."""


@dataclass(frozen=True)
class Mixture:
    """What cross-validation chose."""

    weights: Tensor
    temperature: float
    rows: Tensor | None = None
    outputs: Tensor | None = None
    """For those training examples, what the mixture said while they were held out."""


class Fold(NamedTuple):
    moments: Moments
    rows: Tensor
    """A sample of the fold's examples."""
    held_out: Tensor
    """Their features."""


class LocalFit:
    """A site's training examples, as moments for each fold and a sample of each fold's features."""

    def __init__(
        self,
        features: Callable[[Tensor], Iterable[Tensor]],
        labels: Tensor,
        groups: Tensor,
        class_weights: Tensor | None,
        classes: int,
    ) -> None:
        """`features` gives some rows in batches. Without `class_weights`, classes count equally."""
        self.class_weights, self.labels = class_weights, labels
        folds, is_sampled = deal(labels, groups, FOLDS), _sample(labels, classes)
        self.folds: list[Fold] = []
        for fold in folds.unique():
            rows = (folds == fold).nonzero()[:, 0]
            moments, held_out, left = None, [], rows
            for x in features(rows):
                batch, left = left[: len(x)], left[len(x) :]
                measured = Moments.of(x, labels[batch], classes)
                moments = moments + measured if moments else measured
                held_out.append(x[is_sampled[batch]])
            assert moments is not None
            self.folds.append(Fold(moments, rows[is_sampled[rows]], torch.cat(held_out)))
        self.moments = reduce(add, (fold.moments for fold in self.folds))

    def head(self, others: Totals | None, mixture: Mixture | None = None) -> Tensor:
        """Alone, or with what the other sites know. A given `mixture` saves most of the time."""
        mixture = mixture or self.cross_validate(others)
        head: Tensor = torch.tensordot(mixture.weights, own_heads(self.moments, others), 1)
        head[:, -1] += self._log_prior()
        head *= mixture.temperature
        head[~_known(self.moments, others), -1] = NEVER + float(self._log_prior().min())
        return head

    def cross_validate(self, others: Totals | None) -> Mixture:
        counts, parts = self.moments.counts, []
        for fold in self.folds if len(self.folds) > 1 else ():
            rest, rows, x = self._without(fold), fold.rows, fold.held_out
            known, heads = _known(rest, others), own_heads(rest, others)
            x, rows = x[known[self.labels[rows]]].double(), rows[known[self.labels[rows]]]
            logits = x @ heads[..., :-1].mT + heads[:, None, :, -1]
            parts.append((logits, torch.where(known, 0, -1e4).expand(len(x), -1), rows))
        if not sum(len(rows) for _, _, rows in parts):
            count = len(own_heads(self.moments, others))
            return Mixture(torch.full([count], MODESTY / count).double(), 1.0)
        logits = torch.cat([each for each, _, _ in parts], 1)
        masks, rows = (torch.cat([part[index] for part in parts]) for index in (1, 2))
        y = self.labels[rows]

        # Each held-out example stands for those of its class that the sample left out.
        stands_for = (counts / y.bincount(minlength=len(counts)))[y]
        emphasis = 1 / (counts + FEW) if self.class_weights is None else torch.ones_like(counts)
        offsets = (emphasis * (counts + 0.5)).log() + masks
        weights = _mix(logits, offsets, y, stands_for * emphasis[y], MODESTY)
        mixed = torch.tensordot(weights, logits, 1) + self._log_prior()
        worth = stands_for if self.class_weights is None else stands_for * self.class_weights[y]
        temperature = float(_mix(mixed[None], masks, y, worth, 1.0))
        return Mixture(weights, temperature, rows, (temperature * mixed).where(masks == 0, NEVER))

    def _without(self, fold: Fold) -> Moments:
        """Subtracting the fold would leave its rounding, which passes for a constant's spread."""
        return reduce(add, (each.moments for each in self.folds if each is not fold))

    def _log_prior(self) -> Tensor:
        counts = self.moments.counts
        if self.class_weights is None:
            return torch.where(counts > 0, 1, LACKING).log().double()
        prior = (counts + 0.5) * self.class_weights
        return (prior / prior.max()).log()


def deal(labels: Tensor, groups: Tensor, folds: int, seed: int = 0) -> Tensor:
    """A fold for each example. A group stays whole, and each class is spread evenly."""
    _, groups = groups.unique(return_inverse=True)
    by_rarity = labels.bincount().argsort(stable=True).argsort()[labels]
    count = int(groups.max()) + 1
    rarest = by_rarity.new_zeros(count).scatter_reduce(
        0, groups, by_rarity, "amin", include_self=False
    )
    shuffled = torch.from_numpy(generator(seed, "folds").permutation(count))
    places = shuffled[rarest[shuffled].argsort(stable=True)].argsort()
    return places[groups] % folds


def _known(own: Moments, others: Totals | None) -> Tensor:
    return (own.counts > 0) | (others.known if others else False)


def _sample(labels: Tensor, classes: int) -> Tensor:
    """Which examples are scored when held out. Only common classes are thinned."""
    shuffled = torch.from_numpy(generator(0, "held out").permutation(len(labels)))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    ranks = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    most = min(MOST_HELD_OUT, MOST_HELD_OUT_LOGITS // classes)
    is_sampled = torch.zeros(len(labels), dtype=torch.bool)
    is_sampled[by_class[ranks.argsort(stable=True)[:most]]] = True
    return is_sampled


def _mix(logits: Tensor, offsets: Tensor, y: Tensor, weights: Tensor, usual_total: float) -> Tensor:
    """Positive weights for (candidate, example, class) logits, of the least cross-entropy."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    count, labels = len(logits), y.numpy()
    flat, shift, rows = logits.flatten(1).numpy(), offsets.numpy(), np.arange(len(y))
    worth = (weights * weights.sum() / weights.square().sum()).numpy()  # in equal examples

    def objective(logs: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        mixture = np.exp(logs)
        predicted = log_softmax((mixture @ flat).reshape(shift.shape) + shift, 1)
        errors = np.exp(predicted)
        errors[rows, labels] -= 1
        shares, excess = mixture / mixture.sum(), np.log(mixture.sum() / usual_total)
        prior = excess**2 / 8 - EVEN_MIXTURE * np.log(shares).mean()
        slope = excess / 4 * shares - EVEN_MIXTURE * (1 / count - shares)
        gradient = flat @ (errors * worth[:, None]).ravel() * mixture + slope
        return prior - worth @ predicted[rows, labels], gradient

    start = np.full(count, np.log(usual_total / count))
    found = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=[(-15, 5)] * count)
    return torch.from_numpy(np.exp(found.x))
