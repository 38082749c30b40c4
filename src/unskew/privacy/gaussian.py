"""The analytic Gaussian mechanism (Balle and Wang, 2018).

A release's `mu` is its sensitivity over its noise. The squares of the releases' `mu` add up.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

SCALING_SHARE = 0.25
"""Of the budget, what a table's columns and a regression's values take before any method."""


def mu_for(epsilon: float, delta: float) -> float:
    from scipy.optimize import brentq
    from scipy.special import log_ndtr, ndtr

    def excess(mu: float) -> float:
        ratio = epsilon / mu
        return float(ndtr(mu / 2 - ratio) - math.exp(epsilon + log_ndtr(-mu / 2 - ratio)) - delta)

    return float(brentq(excess, 1e-6, 1e3))


def normal(shape: Sequence[int]) -> Tensor:
    """From the system's randomness, so that no seed gives it away."""
    bits = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    noise: Tensor = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52))
    return noise.reshape(tuple(shape))


def clipped(rows: Tensor, length: float = 1.0) -> Tensor:
    """Each row is at most this long. One that is not finite counts as zero."""
    shortened: Tensor = rows * (length / rows.norm(dim=1, keepdim=True)).clamp(max=1)
    return shortened.where(shortened.isfinite().all(1, keepdim=True), 0)


class Budget:
    """Adds the noise, and refuses to spend more than it has."""

    def __init__(self, mu: float, left: float = 1.0) -> None:
        self.mu, self.left = mu, left
        self.sharers = 1
        """With more, a release is private only within a secure sum of so many."""

    def deviation(self, share: float) -> float:
        return 1 / (self.mu * math.sqrt(share * self.sharers))

    def release(self, total: Tensor, share: float) -> Tensor:
        """One unit must move `total` by a length of at most 1."""
        self.left -= share
        if self.left < -1e-9:
            raise RuntimeError("The privacy budget is overspent.")
        return total + self.deviation(share) * normal(total.shape)


@dataclass(frozen=True)
class Guarantee:
    """For all that one site releases in one study."""

    epsilon: float
    delta: float
    scales: bool = False
    """Whether the study begins with a histogram, whose threshold takes half of `delta`."""

    @property
    def gaussian_delta(self) -> float:
        return self.delta / 2 if self.scales else self.delta

    @property
    def mu(self) -> float:
        return mu_for(self.epsilon, self.gaussian_delta)

    @property
    def scaling_mu(self) -> float:
        return self.mu * math.sqrt(SCALING_SHARE)

    def budget(self, parts: int = 1) -> Budget:
        """One of so many equal parts of what is left for the stages."""
        return Budget(self.mu / math.sqrt(parts), 1 - SCALING_SHARE * self.scales)
