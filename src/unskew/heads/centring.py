"""A new site's offset, from the shared head's logits on its unlabelled examples.

The offset moves the site's mean, and so does another mix of classes. The mean is taken for an
offset only if that explains the logits better than any mix of classes does.
"""

import torch
from torch import Tensor

from unskew.heads.moments import Totals

STEPS = 60
FAINTEST = 0.2
"""At a new site the classes lie closer together, but by no more than this factor."""


def offset_of(logits: Tensor, head: Tensor, totals: Totals) -> Tensor | None:
    """What to take off the logits. None if the site's classes seem unlike the federation's."""
    known = totals.known
    weights, logits = head[known, :-1].double(), logits[:, known].double()
    means = totals.means[known] @ weights.T + head[known, -1]
    shares = totals.examples[known] / totals.examples[known].sum()
    variances, axes = torch.linalg.eigh(weights @ totals.scatter @ weights.T)
    if not (varies := variances > 1e-6 * variances.max()).any():
        return None
    whitening = axes[:, varies] * (variances[varies] / max(totals.freedom, 1)).rsqrt()
    offset, centre = logits.mean(0) - shares @ means, means.mean(0)
    centred, plain, classes = ((z - centre) @ whitening for z in (logits - offset, logits, means))
    if _likelihood(centred, classes, shares) <= _likelihood(plain, classes, None):
        return None
    return torch.zeros(len(head)).double().masked_scatter(known, offset)


def _likelihood(points: Tensor, means: Tensor, shares: Tensor | None) -> float:
    """Of a mixture of round Gaussians. EM fits its scale, its variance and any unknown shares."""
    mix = torch.full([len(means)], 1 / len(means)).double() if shares is None else shares
    scale = variance = torch.ones(()).double()
    for _ in range(STEPS):
        distances = torch.cdist(points, scale * means).square()
        joint = mix.log() - (distances / variance + points.shape[1] * variance.log()) / 2
        members = joint.softmax(1)
        if shares is None:
            mix = (members.sum(0) + 0.5) / (len(points) + len(means) / 2)
        length = (members @ means.square().sum(1)).sum()
        scale = ((points * (members @ means)).sum() / length).clamp(min=FAINTEST)
        variance = ((members * distances).sum() / points.numel()).clamp(min=1e-6)
    return float(joint.logsumexp(1).mean())
