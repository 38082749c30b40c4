"""A site's moments under differential privacy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.heads.moments import Moments
from unskew.privacy.frame import Frame, Sample
from unskew.privacy.gaussian import Budget, clipped
from unskew.tensors import Tensors

SUMS_SHARE = 0.75
"""Of what the frame leaves. With one class the sums are only a mean, and take the other part."""


def noisy_sums(
    sample: Sample, frame: Frame, budget: Budget, sums_share: float
) -> tuple[Tensor, Tensor]:
    """The class sums and the second moments in the frame. They spend the rest of the budget."""
    classes, side = len(frame.counts), len(frame.centre)
    sums, squares = torch.zeros(classes, side).double(), torch.zeros(side, side).double()
    for x, y, weights in sample:
        z = clipped(frame.place(x))
        sums += (F.one_hot(y, classes) * weights[:, None]).T @ z
        squares += z.T * weights @ z
    sums = budget.release(sums, sums_share)
    squares = budget.release(squares, budget.left)
    return sums, (squares + squares.T) / 2


def noisy_contribution(sample: Sample, classes: int, budget: Budget) -> Tensors:
    """What follows the noise needs no more privacy. It makes the sums pass for exact ones."""
    frame = Frame.of(sample, classes, budget)
    share = budget.left * (SUMS_SHARE if classes > 1 else 1 - SUMS_SHARE)
    sums_noise, squares_noise = budget.deviation(share), budget.deviation(budget.left - share)
    sums, squares = noisy_sums(sample, frame, budget, share)

    counts, side = frame.counts, len(frame.centre)
    means = sums / counts.clamp(min=1)[:, None]
    size = max(float(counts.sum()), 1)
    # Only the means' signal is taken out of the squares, and not their noise.
    trust = 1 - side * sums_noise**2 / sums.square().sum(1).clamp(min=side * sums_noise**2)
    scatter = _denoised(squares - sums.T * trust @ means, squares_noise / 2**0.5, size)
    # A noisy mean is as good as the exact mean of fewer examples.
    worth = counts**2 / (counts + side * sums_noise**2)
    worth = worth.where(worth >= 1, 0) if classes > 1 else counts
    means = means * frame.scale + frame.centre
    scatter *= frame.scale.outer(frame.scale) * (worth - 1).clamp(min=0).sum() / size
    raw = Moments(worth, worth[:, None] * means, scatter + means.T * worth @ means)
    return raw.contribution() | {"examples": counts}


def _denoised(scatter: Tensor, deviation: float, size: float) -> Tensor:
    """Noise alone has eigenvalues up to `edge`. The directions below it share their variance."""
    values, vectors = torch.linalg.eigh(scatter)
    edge = 2 * deviation * len(scatter) ** 0.5
    strong = (values + (values**2 - edge**2).clamp(min=0).sqrt()) / 2 * (values > edge)
    rest = max(float(values.sum() - strong.sum()), 0.1 * size) / len(scatter)
    found: Tensor = vectors * (strong + rest) @ vectors.T
    return found
