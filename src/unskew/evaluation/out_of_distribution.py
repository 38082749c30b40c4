"""Whether new inputs look like a site's training data."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from unskew.metrics import Array
from unskew.randomness import generator

DIRECTIONS = 32
FEWEST_EXAMPLES = 20
USUAL_SHARE = 0.95
"""Of the site's own held-out examples, this many lie within `usual`."""
MANY = 0.25
CHANCE = 0.001
FAR = 2.0
"""An input this many times as far out as the furthest held-out example is strange by itself."""


@dataclass(frozen=True)
class TrainingDistribution:
    """A Gaussian with a few main directions and even noise (Tipping and Bishop, 1999)."""

    centre: Array
    scale: Array
    directions: Array
    variances: Array
    """Along each direction, and last that of the noise."""
    usual: Array
    furthest: Array

    @classmethod
    def of(cls, examples: Array) -> Self | None:
        """From descriptions of examples in random order. A third of them sets the limits."""
        fitting, held_out = np.split(examples.astype(float), [2 * len(examples) // 3])
        if len(held_out) < FEWEST_EXAMPLES or not np.isfinite(examples).all():
            return None
        centre, deviations = fitting.mean(0), examples.std(0, dtype=float)
        scale = 1 / np.maximum(deviations, 0.1 * np.median(deviations) + 1e-6)
        x = (fitting - centre) * scale
        count = min(DIRECTIONS, len(x) // 4, x.shape[1])
        basis = generator(0, "directions").standard_normal((x.shape[1], count))
        for _ in range(3):
            basis, _ = np.linalg.qr(x.T @ (x @ basis))
        _, lengths, turn = np.linalg.svd(x @ basis, full_matrices=False)
        noise = (np.square(x).sum() - np.square(lengths).sum()) / max(x.shape[1] - count, 1)
        variances = np.maximum(np.append(np.square(lengths), noise) / len(x), 0.01)
        fitted = cls(centre, scale, basis @ turn.T, variances, np.ones(()), np.ones(()))
        distances = fitted.distances(held_out)
        usual = np.quantile(distances, USUAL_SHARE, method="higher")
        return replace(fitted, usual=np.asarray(usual), furthest=np.asarray(distances.max()))

    def distances(self, examples: Array) -> Array:
        x = (examples - self.centre) * self.scale
        along = np.square(x @ self.directions)
        rest = (np.square(x).sum(1) - along.sum(1)).clip(0)
        return np.asarray(np.sqrt(np.column_stack([along, rest]) @ (1 / self.variances)))

    def strange(self, distances: Array) -> Array:
        """The inputs to warn of: all the unusual ones if they are many, and else those far out."""
        from scipy.special import bdtrc

        unusual = distances > self.usual
        is_chance = bdtrc(unusual.sum() - 1, len(unusual), 2 * (1 - USUAL_SHARE)) > CHANCE
        are_many = unusual.mean() >= MANY and not is_chance
        return np.asarray(unusual if are_many else distances > FAR * self.furthest + 1e-3)
