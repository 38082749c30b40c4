"""The closed form for one class per example. A site mixes the discriminants of gaussians.py."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from unskew.heads.gaussians import MODESTY, NEVER, balanced_prior, own_heads, shared_head
from unskew.heads.head import Head
from unskew.heads.moments import Totals
from unskew.heads.stacking import EVEN_MIXTURE, LocalFit, Mixture, Trial, known_classes

FEW = 10
"""In a balanced loss, a class of fewer examples counts for less, since it is mostly noise."""


LACKING = 0.1
"""Where classes count equally, the prior of one that the site has never seen."""


class DiscriminantFit(LocalFit):
    def candidates(self, others: Totals | None) -> Tensor:
        return own_heads(self.moments, others)

    def beside(self, straight: Tensor, columns: Tensor, others: Totals | None) -> Tensor:
        """The mixture adds up logits as it sees fit, so the columns' can stand by themselves."""
        known = known_classes(self.moments, others)
        return (columns - columns[:, known].mean(1, keepdim=True)) * known[:, None]

    def mixed(self, candidates: Tensor, mixture: Mixture, others: Totals | None) -> Tensor:
        head: Tensor = torch.tensordot(mixture.weights, candidates, 1)
        prior = self._log_prior(others)
        head[:, -1] += prior
        head *= mixture.temperature
        head[~known_classes(self.moments, others), -1] = NEVER + float(prior.min())
        return head

    def choose(self, trials: Sequence[Trial], others: Totals | None) -> Mixture:
        counts, parts = self.moments.counts, []
        for trial in trials:
            rows = trial.fold.rows
            kept = trial.known[self.labels[rows]]
            mask = torch.where(trial.known, 0, -1e4).expand(int(kept.sum()), -1)
            parts.append((trial.outputs()[:, kept], mask, rows[kept]))
        if not sum(len(rows) for _, _, rows in parts):
            count = len(trials[0].heads if trials else self.candidates(others))
            return Mixture(torch.full([count], MODESTY / count).double(), 1.0)
        logits = torch.cat([each for each, _, _ in parts], 1)
        masks, rows = (torch.cat([part[index] for part in parts]) for index in (1, 2))
        y = self.labels[rows]

        # Each held-out example stands for those of its class that the sample left out.
        stands_for = (counts / y.bincount(minlength=len(counts)))[y]
        emphasis = 1 / (counts + FEW) if self.solver.is_balanced else torch.ones_like(counts)
        offsets = (emphasis * (counts + 0.5)).log() + masks
        weights, temperature = torch.full([len(logits)], MODESTY / len(logits)).double(), 1.0
        can_choose = counts.count_nonzero() > 1  # one class would only ask never to name another
        if can_choose:
            weights = _mix(logits, offsets, y, stands_for * emphasis[y], MODESTY)
        mixed = torch.tensordot(weights, logits, 1) + self._log_prior(others)
        worth = stands_for if self.solver.is_balanced else stands_for * self.class_weights[y]
        if can_choose:
            temperature = float(_mix(mixed[None], masks, y, worth, 1.0))
        outputs = (temperature * mixed).where(masks == 0, NEVER)
        losses = F.cross_entropy(torch.tensordot(weights, logits, 1) + offsets, y, reduction="none")
        losses *= stands_for * emphasis[y]
        return Mixture(weights, temperature, rows, outputs, losses)

    def _log_prior(self, others: Totals | None) -> Tensor:
        counts = self.moments.counts
        if self.solver.is_balanced:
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


class Discriminants(Head):
    name = "discriminants"
    fit = DiscriminantFit

    def solve(self, totals: Totals) -> Tensor:
        return shared_head(totals, self.is_balanced)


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
