"""Whether new inputs look like a site's training data."""

from dataclasses import dataclass, field, replace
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
SHIFT = 0.2
"""A mean that moves by fewer deviations than this has not drifted, however sure the move is."""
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
    count: Array = field(default_factory=lambda: np.array(2 * FEWEST_EXAMPLES))
    """The number of examples behind `centre`, or the least that it can be."""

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
        limits = {"usual": usual, "furthest": distances.max(), "count": len(fitting)}
        return replace(fitted, **{name: np.asarray(value) for name, value in limits.items()})

    def distances(self, examples: Array) -> Array:
        x = (examples - self.centre) * self.scale
        along = np.square(x @ self.directions)
        rest = (np.square(x).sum(1) - along.sum(1)).clip(0)
        return np.asarray(np.sqrt(np.column_stack([along, rest]) @ (1 / self.variances)))

    def strange(self, distances: Array) -> Array:
        """The inputs to warn of: all the unusual ones if they are many, and else those far out."""
        limit = self.usual if self.are_many_unusual(distances) else FAR * self.furthest + 1e-3
        return np.asarray(distances > limit)

    def are_many_unusual(self, distances: Array) -> bool:
        from scipy.special import bdtrc

        unusual = distances > self.usual
        is_chance = bdtrc(unusual.sum() - 1, len(unusual), 2 * (1 - USUAL_SHARE)) > CHANCE
        return bool(unusual.mean() >= MANY and not is_chance)

    def shifts(self, examples: Array) -> Array:
        """How far each mean of some independent examples has moved, in deviations. Chance is 0."""
        from scipy.special import ndtri

        x = (examples - self.centre) * self.scale
        error = np.sqrt(np.maximum(x.var(0), 1) * (1 / len(x) + 1 / self.count))
        least = np.maximum(SHIFT, -ndtri(10 * CHANCE / 2 / x.shape[1]) * error)
        return np.asarray(x.mean(0) * (np.abs(x.mean(0)) > least))
