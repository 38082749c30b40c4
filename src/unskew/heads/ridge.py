"""The closed form for a number or for several labels: ridge regression with an offset per site.

Its moments are those of one class, over the features with the targets after them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unskew.errors import InputError
from unskew.heads.gaussians import factorised, standardising
from unskew.heads.head import Head
from unskew.heads.moments import Moments, Totals
from unskew.heads.stacking import EVEN_MIXTURE, LocalFit, Mixture, Trial
from unskew.tasks import Task

POOLING = (0.0, 0.1, 1.0)
"""What another site's example counts for, beside one of the site's own."""
NOISE_RATIOS = (0.03, 0.3, 3.0, 30.0)
"""Of the target's noise to its signal. The best ridge is that times features over examples."""
MOST_EXPLAINED = 0.9


class RidgeFit(LocalFit):
    def candidates(self, others: Totals | None) -> Tensor:
        return _heads(self.moments, others, self.solver.outputs)

    def mixed(self, candidates: Tensor, mixture: Mixture, others: Totals | None) -> Tensor:
        slopes, shifts = self._line(others, mixture.temperature)
        head: Tensor = torch.tensordot(mixture.weights, candidates, 1) * slopes[:, None]
        head[:, -1] += shifts
        return head

    def choose(self, trials: Sequence[Trial], others: Totals | None) -> Mixture:
        """The mixture's temperature is the share of the variance that it explains."""
        from scipy.optimize import nnls

        count = (
            len(trials[0].heads) if trials else len(NOISE_RATIOS) * (len(POOLING) if others else 1)
        )
        if len(trials) < 2:
            return Mixture(torch.full([count], 1 / count).double(), 0.0)
        predicted = torch.cat([trial.outputs() for trial in trials], 1)
        y = torch.cat([trial.fold.held_out[:, -self.solver.outputs :] for trial in trials]).double()
        deviations = y.std(0).clamp(min=0.1 * float(y.std(0).max()) + 1e-9)
        errors = ((predicted - y) / deviations).flatten(1).T.numpy()

        # Least squares with weights that add up to 1, and a pull toward an even mixture.
        pull = (EVEN_MIXTURE * self.solver.outputs * np.square(errors).mean(0).min() + 1e-9) ** 0.5
        root = np.asarray(np.linalg.qr(np.vstack([errors, pull * np.eye(count)]), "r"))
        system = np.vstack([root / np.abs(root).max(), np.ones(count)])
        found = nnls(system, np.eye(count + 1)[-1], maxiter=1000)[0]
        weights = torch.from_numpy(found / found.sum())

        mixed = torch.tensordot(weights, predicted, 1)
        explained = 1 - float(((mixed - y) / deviations).square().mean())
        slopes, shifts = self._line(others, explained)
        rows = torch.cat([trial.fold.rows for trial in trials])
        losses = ((mixed - y) / deviations).square().sum(1)
        return Mixture(weights, explained, rows, mixed * slopes + shifts, losses)

    def _line(self, others: Totals | None, explained: float) -> tuple[Tensor, Tensor]:
        if not self.solver.task.has_classes:
            return torch.ones(self.solver.outputs).double(), torch.zeros(
                self.solver.outputs
            ).double()
        own, last = self.moments, slice(-self.solver.outputs, None)
        squares = own.scatter.diag()[last] + (others.scatter.diag()[last] if others else 0)
        size = own.counts.sum() + (others.counts.sum() if others else 0)
        return _to_logits(own.sums[0, last], float(own.counts), squares / size, explained)


class Ridge(Head):
    name = "ridge"
    fit = RidgeFit

    def __post_init__(self) -> None:
        if not self.task.has_classes and type(self.task).link is not Task.link:
            raise InputError(
                f"Ridge regression fits the values themselves, and {self.task.name} has a `link`. "
                "Give the task another head, or none."
            )

    def solve(self, totals: Totals) -> Tensor:
        """Its slopes hold within sites, so a difference between sites is not taken for a cause."""
        outputs = self.outputs
        size, means, last = float(totals.counts), totals.means[0], slice(-outputs, None)
        head = _solved(totals.scatter, size, means, outputs, (1.0,))[0]
        if not self.task.has_classes:
            return head
        squares = totals.scatter.diag()[last]
        fitted = (head[:, :-1] * totals.scatter[last, :-outputs]).sum() / squares.sum().clamp(
            min=1e-9
        )
        explained = float(fitted) * size / (size + len(means))
        slopes, shifts = _to_logits(means[last] * size, size, squares / size, explained)
        head = head * slopes[:, None]
        head[:, -1] += shifts
        return head


def _heads(own: Moments, others: Totals | None, outputs: int) -> Tensor:
    heads = []
    for pooling in POOLING if others else (0.0,):
        scatter = own.scatter + (pooling * others.scatter if others else 0)
        size = float(own.counts) + (pooling * float(others.counts) if others else 0)
        heads.append(_solved(scatter, size, own.means[0], outputs, NOISE_RATIOS))
    return torch.cat(heads)


def _solved(
    scatter: Tensor, size: float, means: Tensor, outputs: int, ratios: tuple[float, ...]
) -> Tensor:
    """A head for each ratio, as (ratio, output, feature), whose last value is the bias."""
    side = len(scatter) - outputs
    scale = standardising(scatter.diag()[:side] / size, means[:side], size)
    correlations = scatter[:side, :side] * scale * scale[:, None] / size
    wanted = scatter[:side, side:] * scale[:, None] / size
    heads = []
    for ratio in ratios:
        ridge = ratio * side / size + 1e-6 * side**0.5
        factor = factorised(correlations, ridge)[0]
        weights = torch.cholesky_solve(wanted, factor).T * scale
        heads.append(torch.cat([weights, (means[side:] - weights @ means[:side])[:, None]], 1))
    return torch.stack(heads)


def _to_logits(
    positives: Tensor, size: float, variances: Tensor, explained: float
) -> tuple[Tensor, Tensor]:
    """Least squares on 0 and 1 points the way of the discriminant, whose logit is a line in it."""
    explained = min(max(explained, 0.0), MOST_EXPLAINED)
    shares = (positives.clamp(0, size) + 0.5) / (size + 1)
    slopes = 1 / (variances.maximum(shares * (1 - shares)) * (1 - explained))
    return slopes, shares.logit() - slopes * (positives / size + explained * (0.5 - shares))
