"""Thresholds that reach a sensitivity, from a site's held-out cases.

A group, such as a patient, counts once however many examples it has.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unskew.evaluation.conformal import one_per_group
from unskew.metrics import Array

CONFIDENCE = 0.95
"""That a threshold's true sensitivity is at least the one asked for."""
MARGIN = 1e-4
"""A threshold lies this share below the case that set it, so rounding cannot lose its ties."""


@dataclass(frozen=True)
class Cases:
    """All that a threshold at any sensitivity takes. An entry is one class of one example."""

    classes: Array
    probabilities: Array
    groups: Array
    ordinary: Array
    """For each class, the least probability at which it is named without a threshold."""
    spreads: Array
    """For each class, the deviation of its log odds among the examples that lack it."""

    @classmethod
    def of(cls, probabilities: Array, held: Array, said: Array, groups: Array) -> Self:
        """The first three have a row per example and a column per class."""
        probabilities = np.nan_to_num(probabilities)
        rows, classes = held.nonzero()
        spreads = np.ma.array(_log_odds(probabilities), mask=held).std(0) if len(held) else 0.0
        return cls(
            classes,
            probabilities[held],
            groups[rows],
            probabilities.min(0, where=said, initial=1),
            np.ma.filled(spreads, 0) + np.zeros(held.shape[1]),
        )

    def operating_point(self, place: int, sensitivity: float) -> dict[str, Any]:
        """The threshold is the highest order statistic that the binomial distribution allows."""
        from scipy.special import bdtr

        own = self.classes == place
        lowest = -one_per_group(-self.probabilities[own], self.groups[own])[::-1]
        count = len(lowest)
        misses = np.sum(bdtr(np.arange(count), count, 1 - sensitivity) <= 1 - CONFIDENCE) - 1
        threshold = lowest[misses] if misses >= 0 else self._cautious(place, sensitivity, lowest)
        return {
            "class": place,
            "sensitivity": sensitivity,
            "examples": count,
            "needed": needed_for_sensitivity(sensitivity),
            "threshold": float(threshold) * (1 - MARGIN),
        }

    def _cautious(self, place: int, sensitivity: float, lowest: Array) -> float:
        """Below all of the few cases, and below the tolerance limit of normal log odds."""
        from scipy.special import expit, nctdtrit, ndtri

        if (count := len(lowest)) < 2:
            return 0.0
        factor = nctdtrit(count - 1, ndtri(sensitivity) * count**0.5, CONFIDENCE) / count**0.5
        odds = _log_odds(lowest)
        limit = expit(odds.mean() - factor * max(odds.std(ddof=1), self.spreads[place]))
        return float(min(limit, lowest[0], self.ordinary[place]))


def needed_for_sensitivity(sensitivity: float) -> int:
    """With fewer cases, even a threshold that finds them all may be lucky."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(sensitivity))


def _log_odds(probabilities: Array) -> Array:
    kept = probabilities.clip(1e-12, 1 - 1e-12)
    return np.asarray(np.log(kept / (1 - kept)))
