"""A site's moments under differential privacy.

A release holds noisy sums in the site's own frame. Releases can be added, so sites can share their
noise. `as_contribution` needs no more privacy, and makes one or a total pass for exact moments.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from unskew.heads.blurring import denoised, edge_of
from unskew.heads.moments import MOST_EXACT, Moments, symmetric, triangle
from unskew.privacy.frame import Frame, Sample
from unskew.privacy.gaussian import Budget, clipped
from unskew.tensors import Tensors

SUMS_SHARE = 0.75
"""Of what the frame leaves. With one class the sums are only a mean, and take the other part."""
SHARED_SUMS_SHARE = 0.5
"""Under shared noise, more of the second moments shows."""
CENTRE_SHARE = 0.15
MEAN_VARIANCE = 0.3
"""Of the class means, beside that of the examples."""
Reference = Callable[[], Tensor | None]
"""Gives the correlations of the features on inputs that are nobody's, if there are any."""


def noisy_release(sample: Sample, classes: int, budget: Budget, sharers: int = 1) -> Tensors:
    """It spends the whole budget. The noise of any `sharers` sites together is what that asks."""
    frame = Frame.of(sample, classes, budget)
    side, size = len(frame.centre), frame.counts.sum()
    if sharers > 1:  # the total's sums cannot correct one site's centre
        error = budget.release(sample.total(frame.place), CENTRE_SHARE) / size.clamp(min=1)
        frame = replace(frame, centre=frame.centre + error * frame.scale * bool(size))

    sums, squares = torch.zeros(classes, side).double(), torch.zeros(side, side).double()
    for x, y, weights in sample if size else ():
        z = clipped(frame.place(x))
        sums += (F.one_hot(y, classes) * weights[:, None]).T @ z
        squares += z.T * weights @ z
    share = SHARED_SUMS_SHARE if sharers > 1 else SUMS_SHARE
    first = budget.left * (share if classes > 1 else 1 - SUMS_SHARE)
    shares, budget.sharers = (first, budget.left - first), sharers
    sums, squares = map(budget.release, (sums, squares), shares)
    bulk = {
        "squares": (squares + squares.T) / 2,
        "offsets": size * frame.centre.outer(frame.centre),
    }
    return {
        "counts": frame.counts,
        "centres": frame.counts.outer(frame.centre),
        "scales": size * frame.scale,
        "sums": sums,
        "variances": torch.tensor([budget.deviation(s) ** 2 for s in shares]).double(),
        **{n: triangle(v if side <= MOST_EXACT else v.float()) for n, v in bulk.items()},
    }


def is_release(tensors: Tensors) -> bool:
    return "variances" in tensors


def as_contribution(release: Tensors, reference: Reference) -> Tensors:
    counts, (classes, side) = release["counts"].clamp(min=0), release["sums"].shape
    size, each = max(float(counts.sum()), 1), counts.clamp(min=1)[:, None]
    sums, scale, centres = release["sums"], release["scales"] / size, release["centres"] / each
    sums_noise, squares_noise = release["variances"].sqrt().tolist()
    is_hidden = counts.any() and edge_of(squares_noise, side) > size / side
    usual = reference() if is_hidden else None
    # Only the means' signal is taken out of the squares, and not their noise.
    trust = 1 - side * sums_noise**2 / sums.square().sum(1).clamp(min=side * sums_noise**2)
    squares = symmetric(release["squares"].double()) - sums.T * trust @ (sums / each)
    scatter = denoised(squares, squares_noise, 0.1 * size, usual)
    means, dimensions = sums / each, torch.full([classes], side).double()
    if usual is not None:
        means, dimensions = _filtered(means, sums_noise / each, usual)
    # A noisy mean is as good as the exact mean of fewer examples.
    worth = counts**2 / (counts + dimensions * sums_noise**2)
    worth = worth.where(worth >= 1, 0) if classes > 1 else counts
    means = means * scale + centres
    scatter *= scale.outer(scale) * (worth - 1).clamp(min=0).sum() / size
    apart = symmetric(release["offsets"].double()) - centres.T * counts @ centres
    between = means.T * worth @ means + apart * worth.sum() / size
    moments = Moments(worth, worth[:, None] * means, scatter)
    return moments.contribution(scatter, between) | {"examples": counts}


def _filtered(means: Tensor, noise: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
    """Wiener's filter: the noisier a mean, the fewer of the usual directions it keeps.

    Also gives how many directions' worth of noise each mean is left with.
    """
    values, vectors = torch.linalg.eigh(usual)
    along, signal = means @ vectors, MEAN_VARIANCE * (values.clamp(min=0) + 0.1) / len(usual)
    kept = signal / (signal + noise**2)
    return along * kept @ vectors.T, kept.square().sum(1)
