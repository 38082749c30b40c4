"""A new site's offset, from the shared head's logits on its unlabelled examples.

The offset moves the site's mean, and so does another mix of classes. The two are therefore fitted
together, and what either could explain is put down to the mix, which leaves the model as it is.
"""

import torch
from torch import Tensor

from unskew.heads.moments import Totals

STEPS = 60
FAINTEST = 0.2
"""At a new site the classes lie closer together, but by no more than this factor."""
TRUST = 0.75
"""The share of the apparent offset that is taken out. With all of it, any class could be any."""
FARTHEST = 4.0
"""In median distances from the site's middle. An odd image beyond that has no say."""


def offset_of(logits: Tensor, head: Tensor, totals: Totals) -> Tensor:
    """What to take off the logits."""
    known = totals.known
    weights, logits = head[known, :-1].double(), logits[:, known].double()
    means = totals.means[known] @ weights.T + head[known, -1]
    variances, axes = torch.linalg.eigh(weights @ totals.scatter @ weights.T)
    varies = variances > 1e-6 * variances.max()
    roots = (variances[varies] / max(totals.freedom, 1)).sqrt()
    points, classes = ((z - means.mean(0)) @ axes[:, varies] / roots for z in (logits, means))
    offset = _fitted(points[is_usual(points)], classes)
    return torch.zeros(len(head)).double().masked_scatter(known, axes[:, varies] @ (offset * roots))


def is_usual(points: Tensor) -> Tensor:
    distances: Tensor = (points - points.median(0).values).norm(dim=1)
    return distances <= FARTHEST * distances.median()


def _fitted(points: Tensor, means: Tensor) -> Tensor:
    """The offset of a mixture of round Gaussians, by EM with its shares, scale and variance."""
    mix, offset = torch.ones(len(means)).double(), torch.zeros_like(points[0])
    scale = variance = torch.ones(()).double()
    for _ in range(STEPS):
        distances = torch.cdist(points - offset, scale * means).square()
        members = (mix.log() - distances / variance / 2).softmax(1)
        mix, expected = members.sum(0) + 0.5, members @ means
        offset = TRUST * (points - scale * expected).mean(0)
        length = (members @ means.square().sum(1)).sum()
        scale = (((points - offset) * expected).sum() / length).clamp(min=FAINTEST)
        variance = ((members * distances).sum() / points.numel()).clamp(min=1e-6)
    return offset
