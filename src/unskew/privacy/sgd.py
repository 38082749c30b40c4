"""DP-SGD (Abadi et al., 2016) for a linear head, with the noise that Opacus's accountant asks."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from unskew.privacy.frame import Frame, Sample
from unskew.privacy.gaussian import clipped, mu_for, normal

SAMPLING = 0.5
"""The chance of each unit to be in a step's batch. Under noise, large batches learn most."""
CLIP = 0.5
BIAS = 0.2
"""The constant feature, beside a vector whose length is about 1."""


@cache
def noise_for(epsilon: float, delta: float, steps: int, spent: float) -> float:
    """The noise multiplier, after Gaussian releases with a joint mu of `spent`."""
    from opacus.accountants import PRVAccountant

    def is_enough(noise: float) -> bool:
        accountant = PRVAccountant()
        accountant.history = [(1 / spent, 1.0, 1), (noise, SAMPLING, steps)]
        with warnings.catch_warnings(action="ignore"):  # of the logarithm of a rate of 1
            return bool(accountant.get_epsilon(delta, eps_error=epsilon / 200) <= epsilon)

    # The accountant is slow for little noise, so the search starts from the Gaussian limit.
    low = SAMPLING * (steps / (mu_for(epsilon, delta) ** 2 - spent**2)) ** 0.5
    high = 1.05 * low
    while not is_enough(high):
        low, high = high, 1.3 * high
    while high > 1.01 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return float(high)


@dataclass(frozen=True)
class Descent:
    sample: Sample
    frame: Frame
    errors: Callable[[Tensor, Tensor], Tensor]
    """From some examples' outputs and their numbers to the gradient of each one's loss."""
    noise: float

    def noisy_gradient(self, head: Tensor) -> Tensor:
        """The sum over a Poisson sample of the units, to which each adds a length of at most 1."""
        units, total, done = self.sample.units, torch.zeros_like(head), 0
        is_drawn = (torch.special.ndtr(normal([int(units.max()) + 1])) < SAMPLING)[units]
        for x, _, weights in self.sample:
            drawn = is_drawn[done : done + len(x)].nonzero()[:, 0]
            z = torch.cat([self.frame.place(x[drawn]), x.new_full((len(drawn), 1), BIAS)], 1)
            lengths = z.norm(dim=1, keepdim=True)
            errors = clipped(self.errors(z @ head.T, done + drawn) * lengths / CLIP)
            total += (errors * weights[drawn, None]).T @ clipped(z / lengths)
            done += len(x)
        return total + self.noise * normal(head.shape)

    def run(self, weight: Tensor, bias: Tensor, steps: int, rate: float) -> tuple[Tensor, Tensor]:
        """The head takes vectors that are placed in the frame."""
        head = torch.cat([weight, bias[:, None] / BIAS], 1)
        for _ in range(steps):
            head = head - rate * self.noisy_gradient(head)
        return head[:, :-1], head[:, -1] * BIAS
