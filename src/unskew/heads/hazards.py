"""The closed form for survival: one step of Cox's model from zero, under a ridge.

That step is ridge regression on each patient's events less those expected at the site.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unskew.heads.gaussians import standardising
from unskew.heads.head import Head
from unskew.heads.moments import Totals
from unskew.heads.stacking import LocalFit, Mixture, Trial

RIDGES = torch.logspace(-3, 2, 26).double()


class HazardFit(LocalFit):
    """A site has too few events to choose by. It pools its sums, and keeps its own baseline."""

    def choose(self, trials: Sequence[Trial], others: Totals | None) -> Mixture:
        """The last candidate: the one that bends, where there is one."""
        mixture = super().choose(trials, others)
        mixture = replace(mixture, weights=torch.eye(len(mixture.weights))[-1].double())
        if len(trials) < 2:
            return mixture
        outputs = torch.cat([trial.outputs()[-1] for trial in trials])
        residuals = torch.cat([trial.fold.held_out[:, -1] for trial in trials])
        losses = (residuals - residuals.var() * (outputs[:, 0] - outputs.mean())).square()
        rows = torch.cat([trial.fold.rows for trial in trials])
        return replace(mixture, rows=rows, outputs=outputs, losses=losses)


class Hazards(Head):
    name = "hazards"
    fit = HazardFit

    def solve(self, totals: Totals) -> Tensor:
        """The ridges count by how likely each makes the training data, as in empirical Bayes."""
        size, means, scatter = float(totals.counts), totals.means[0, :-1], totals.scatter
        scale = standardising(scatter.diag()[:-1] / size, means, size)
        values, axes = torch.linalg.eigh(scatter[:-1, :-1] * scale * scale[:, None] / size)
        values, signal = values.clamp(min=0), axes.T @ (scatter[:-1, -1] * scale) / size
        # The residuals' variance is the share of patients with an event, and so Cox's information.
        rate = (scatter[-1, -1] / size).clamp(min=1e-6)
        widened = values + RIDGES[:, None]
        evidence = size * (signal**2 / widened).sum(1) / rate - (
            widened / RIDGES[:, None]
        ).log().sum(1)
        weights = axes @ ((evidence / 2).softmax(0) @ (signal / widened)) * scale / rate
        return torch.cat([weights, -(weights @ means)[None]])[None]
