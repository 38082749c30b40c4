"""A site's own head: the mixture of candidates that predicts its held-out examples best."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.heads.discriminants import MODESTY, NEVER, balanced_prior, own_heads
from unskew.heads.moments import Moments, Totals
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

    def held_out(self) -> dict[str, Tensor]:
        if self.rows is None or self.outputs is None:
            return {}
        return {"rows": self.rows, "outputs": self.outputs}


class Fold(NamedTuple):
    moments: Moments
    rows: Tensor
    """A sample of the fold's examples."""
    held_out: Tensor
    """Their features."""
    patients: Tensor
    """The number of groups in each class."""


class Trial(NamedTuple):
    """A fold, and the candidates that were solved without it."""

    fold: Fold
    heads: Tensor
    known: Tensor

    def outputs(self) -> Tensor:
        """As (candidate, example, output)."""
        return applied(self.heads, self.fold.held_out[:, : self.heads.shape[-1] - 1])


class LocalFit:
    """A site's training examples, as moments for each fold and a sample of each fold's features."""

    def __init__(
        self,
        features: Callable[[Tensor], Iterable[Tensor]],
        labels: Tensor,
        groups: Tensor,
        class_weights: Tensor | None,
        classes: int,
        folds: int = FOLDS,
    ) -> None:
        """`features` gives some rows in batches. Without `class_weights`, classes count equally."""
        self.class_weights, self.labels = class_weights, labels
        self.dealt, is_sampled = deal(labels, groups, folds), _sample(labels, classes)
        self.folds: list[Fold] = []
        for fold in self.dealt.unique():
            rows = (self.dealt == fold).nonzero()[:, 0]
            moments, held_out, left = None, [], rows
            for x in features(rows):
                batch, left = left[: len(x)], left[len(x) :]
                measured = Moments.of(x, labels[batch], classes)
                moments = moments + measured if moments else measured
                held_out.append(x[is_sampled[batch]])
            assert moments is not None
            pairs = torch.stack([labels[rows], groups[rows]]).unique(dim=1)
            patients = pairs[0].bincount(minlength=classes)
            self.folds.append(Fold(moments, rows[is_sampled[rows]], torch.cat(held_out), patients))
        self.moments = reduce(add, (fold.moments for fold in self.folds))

    def head(self, others: Totals | None, mixture: Mixture | None = None) -> Tensor:
        """Alone, or with what the other sites know. A given `mixture` saves most of the time."""
        return self._mixed(self._candidates(others), mixture or self.cross_validate(others), others)

    def cross_validate(self, others: Totals | None) -> Mixture:
        folds = self.folds if len(self.folds) > 1 else ()
        return self._choose([self._without(fold)._trial(fold, others) for fold in folds], others)

    def fold_heads(self, company: Sequence[Totals | None]) -> list[Tensor]:
        """In each company, the head that the site would have had without each fold.

        Its mixture too is chosen on the other folds, so a fold's outputs can be scored.
        """
        rests, heads = [self._without(fold) for fold in self.folds], []
        for others in company:
            trials = [r._trial(fold, others) for r, fold in zip(rests, self.folds, strict=True)]
            for rest, trial in zip(rests, trials, strict=True):
                mixture = rest._choose([each for each in trials if each is not trial], others)
                heads.append(rest._mixed(trial.heads, mixture, others))
        return list(torch.stack(heads).split(len(self.folds)))

    def _without(self, fold: Fold) -> Self:
        """Subtracting the fold would leave its rounding, which passes for a constant's spread."""
        rest = copy.copy(self)
        rest.folds = [each for each in self.folds if each is not fold]
        rest.moments = reduce(add, (each.moments for each in rest.folds))
        return rest

    def _trial(self, fold: Fold, others: Totals | None) -> Trial:
        return Trial(fold, self._candidates(others), _known(self.moments, others))

    def _candidates(self, others: Totals | None) -> Tensor:
        return own_heads(self.moments, others)

    def _mixed(self, candidates: Tensor, mixture: Mixture, others: Totals | None) -> Tensor:
        head: Tensor = torch.tensordot(mixture.weights, candidates, 1)
        prior = self._log_prior(others)
        head[:, -1] += prior
        head *= mixture.temperature
        head[~_known(self.moments, others), -1] = NEVER + float(prior.min())
        return head

    def _choose(self, trials: Sequence[Trial], others: Totals | None) -> Mixture:
        counts, parts = self.moments.counts, []
        for trial in trials:
            rows = trial.fold.rows
            kept = trial.known[self.labels[rows]]
            mask = torch.where(trial.known, 0, -1e4).expand(int(kept.sum()), -1)
            parts.append((trial.outputs()[:, kept], mask, rows[kept]))
        if not sum(len(rows) for _, _, rows in parts):
            count = len(self._candidates(others))
            return Mixture(torch.full([count], MODESTY / count).double(), 1.0)
        logits = torch.cat([each for each, _, _ in parts], 1)
        masks, rows = (torch.cat([part[index] for part in parts]) for index in (1, 2))
        y = self.labels[rows]

        # Each held-out example stands for those of its class that the sample left out.
        stands_for = (counts / y.bincount(minlength=len(counts)))[y]
        emphasis = 1 / (counts + FEW) if self.class_weights is None else torch.ones_like(counts)
        offsets = (emphasis * (counts + 0.5)).log() + masks
        weights, temperature = torch.full([len(logits)], MODESTY / len(logits)).double(), 1.0
        can_choose = counts.count_nonzero() > 1  # one class would only ask never to name another
        if can_choose:
            weights = _mix(logits, offsets, y, stands_for * emphasis[y], MODESTY)
        mixed = torch.tensordot(weights, logits, 1) + self._log_prior(others)
        worth = stands_for if self.class_weights is None else stands_for * self.class_weights[y]
        if can_choose:
            temperature = float(_mix(mixed[None], masks, y, worth, 1.0))
        return Mixture(weights, temperature, rows, (temperature * mixed).where(masks == 0, NEVER))

    def _log_prior(self, others: Totals | None) -> Tensor:
        counts = self.moments.counts
        if self.class_weights is None:
            patients = reduce(add, (fold.patients for fold in self.folds))
            # The other sites count rows, and are taken to have as many for a patient as this one.
            everywhere = (
                patients + (others.examples if others else 0) * patients.sum() / counts.sum()
            )
            # A site of one class has a model only for the sake of the others.
            lacking = LACKING if counts.count_nonzero() > 1 else 1.0
            return (torch.where(counts > 0, 1, lacking) * balanced_prior(everywhere)).log()
        prior = (counts + 0.5) * self.class_weights
        return (prior / prior.max()).log()


def applied(heads: Tensor, x: Tensor) -> Tensor:
    """The outputs of one head, or of several stacked ones."""
    flat = heads.flatten(0, -2)
    outputs = torch.addmm(flat[:, -1], x.double(), flat[:, :-1].T)
    return outputs.view(len(x), *heads.shape[:-1]).movedim(0, -2)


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
