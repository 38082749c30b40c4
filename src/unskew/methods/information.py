"""Interchangeable estimates of the mutual information (MI) between two batches of features.

Each reads about 0 on independent features and rises with dependence.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EstimatorName = Literal["cka", "hsic", "infonce", "jensen-shannon"]
WHITENING_RIDGE = 0.2


class Estimator(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()

    def forward(self, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def penalty(self, a: Tensor, b: Tensor, labels: Tensor, weight: float) -> Tensor:
        """A loss term that lowers the MI under a positive weight, and raises it otherwise."""
        return weight * self.forward(a, b, labels)


class HSIC(Estimator):
    """Linear HSIC, the squared norm of the cross-covariance, given the class.

    Both branches predict the label, so class means are taken out first. For the Gram matrices K
    and L of the residuals, with r degrees of freedom left, `tr(KL) - tr(K) tr(L) / r` is unbiased
    for Gaussian features up to a constant. `tr(KL)` alone is far from 0 at batch 32.
    """

    def forward(self, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
        k, m, freedom = _residual_grams(a, b, labels)
        return _unbiased(k, m, freedom) / ((freedom - 1) * (freedom + 2)).clamp(min=1)


class CKA(Estimator):
    """HSIC over its largest possible value, so that shrinking the features gains nothing."""

    def forward(self, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
        return _normalised(*_residual_grams(a, b, labels))


class InfoNCE(Estimator):
    """A lower bound by cosine similarity; raising it keeps a and b in the same coordinates."""

    temperature = 0.5

    def forward(self, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
        similarity = F.normalize(a, dim=1) @ F.normalize(b, dim=1).T / self.temperature
        return math.log(len(a)) + similarity.log_softmax(1).diagonal().mean()


class JensenShannon(Estimator):
    """The bound of Deep InfoMax: a critic tells true pairs from mismatched ones."""

    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.critic = nn.Sequential(nn.Linear(2 * features, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, a: Tensor, b: Tensor, labels: Tensor) -> Tensor:
        paired = self.critic(torch.cat([a, b], dim=1))
        mismatched = self.critic(torch.cat([a, b.roll(1, 0)], dim=1))
        return math.log(4) - F.softplus(-paired).mean() - F.softplus(mismatched).mean()

    def penalty(self, a: Tensor, b: Tensor, labels: Tensor, weight: float) -> Tensor:
        # A game: whatever the features want, the critic tightens the bound at full strength.
        bound = self.forward(_scale_gradient(a, -weight), _scale_gradient(b, -weight), labels)
        return weight * bound.detach() + (bound.detach() - bound)


ESTIMATORS: dict[EstimatorName, type[Estimator]] = {
    "cka": CKA,
    "hsic": HSIC,
    "infonce": InfoNCE,
    "jensen-shannon": JensenShannon,
}


def whitened_cka(features: Tensor, cause: Tensor, labels: Tensor) -> Tensor:
    """CKA given the class, with the features whitened first.

    Plain CKA is content with a trace that is faint beside the other features. A probe is not.
    """
    with torch.autocast(features.device.type, enabled=False):
        k, m, freedom = _residual_grams(features.to(cause.dtype), cause, labels)
        ridge = WHITENING_RIDGE * k.diagonal().mean() + 1e-6
        identity = torch.eye(len(k), dtype=k.dtype, device=k.device)
        k = torch.linalg.solve_ex(k + ridge * identity, k)[0]
        return _normalised(k, m, freedom)


def _normalised(k: Tensor, m: Tensor, freedom: Tensor) -> Tensor:
    scale = (_unbiased(k, k, freedom) * _unbiased(m, m, freedom)).clamp(min=1e-4).sqrt()
    return _unbiased(k, m, freedom) / scale


def _residual_grams(a: Tensor, b: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    same = labels[:, None] == labels
    # An example that is alone in its class would vanish, so those form one group together.
    alone = same.sum(1) == 1
    same = (same | (alone[:, None] & alone)).to(a.dtype)
    means = same / same.sum(1, keepdim=True)
    a, b = a - means @ a, b - means @ b
    return a @ a.T, b @ b.T, (len(labels) - means.diagonal().sum()).clamp(min=1)


def _unbiased(k: Tensor, m: Tensor, freedom: Tensor) -> Tensor:
    return (k * m).sum() - k.diagonal().sum() * m.diagonal().sum() / freedom


def _scale_gradient(x: Tensor, factor: float) -> Tensor:
    return x.detach() + factor * (x - x.detach())
