"""How far a score, or the difference of two, may be the luck of which examples were tested."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from unskew.objectives import OBJECTIVES

Array = NDArray[Any]
NORMAL_95 = 1.96
TRAINING_NOISE = 1.2
"""Errors are not independent where the folds share their training examples."""
UNSEEN_DISAGREEMENT = {"accuracy": 0.5, "balanced-accuracy": 0.5, "auroc": 0.125, "r2": 0.5}
"""The squared difference that one more example might be expected to show."""


@dataclass(frozen=True)
class Tested:
    """What each test example did to one model's score."""

    labels: Array
    groups: Array
    influences: Array
    """To first order, the score's error is the sum of these."""

    @classmethod
    def of(
        cls, metric: str, predicted: Array, decided: Array, truth: Array, groups: Array
    ) -> Self | None:
        """None for a metric whose error is not worked out."""
        if metric not in UNSEEN_DISAGREEMENT:
            return None
        if truth.ndim == 1:
            return cls(truth, groups, _influences(metric, predicted, decided, truth))
        if metric == "r2":
            strata = OBJECTIVES["regression"].strata(truth)
            return cls(strata, groups, _r2_influences(predicted[:, 0], truth[:, 0]))
        by_label = [
            _influences(metric, np.stack([-p, p], 1), said, held.astype(int))
            for p, said, held in zip(predicted.T, decided.T, truth.T, strict=True)
            if held.any() or metric == "accuracy"
        ]
        influences = np.mean(by_label or [np.zeros(len(truth))], 0)
        return cls(OBJECTIVES["multi-label"].strata(truth), groups, influences)


def standard_error(metric: str, pairs: Sequence[tuple[Tested, Tested]]) -> float:
    """Of the mean difference in score, over pairs of models that shared their test examples.

    A group counts once, however many examples it has and however many pairs tested it. Models
    that agree on all of a class's few examples may yet differ, so each class gets one more
    example, on which they disagree half the time. A single example's error consists of that alone.
    """
    labels, groups = (
        np.concatenate([getattr(ours, field) for ours, _ in pairs])
        for field in ("labels", "groups")
    )
    differences = np.concatenate([ours.influences - theirs.influences for ours, theirs in pairs])
    _, groups = np.unique(groups, return_inverse=True)
    observed = np.square(np.bincount(groups, differences) / len(pairs)).sum()
    strata, _ = np.unique([_strata(metric, labels), groups], axis=1)
    _, sizes = np.unique(strata, return_counts=True)
    unseen = UNSEEN_DISAGREEMENT[metric] * np.sum(1 / (sizes * (sizes + 1))) / len(sizes) ** 2
    return float(np.sqrt(observed + unseen))


def score_interval(metric: str, score: float, tested: Tested, refitted: bool) -> list[float]:
    """Wilson's interval, on as many examples as would leave the score as uncertain as it is."""
    nothing = replace(tested, influences=0 * tested.influences)
    error = standard_error(metric, [(tested, nothing)]) * (TRAINING_NOISE if refitted else 1)
    if metric == "r2":
        return [score - NORMAL_95 * error, min(score + NORMAL_95 * error, 1.0)]
    nudge = min(error, 0.5)  # a perfect score on few examples is not certain
    centred = min(max(score, nudge), 1 - nudge)
    return wilson(score, centred * (1 - centred) / error**2)


def wilson(share: float, examples: float) -> list[float]:
    ratio = NORMAL_95**2 / examples
    half = (ratio * share * (1 - share) + ratio**2 / 4) ** 0.5
    low, high = ((share + ratio / 2 + side) / (1 + ratio) for side in (-half, half))
    return [max(0.0, float(low)), min(1.0, float(high))]


def verdict_of(low: float, high: float) -> str:
    return "helps" if low > 0 else "hurts" if high < 0 else "unclear"


def _strata(metric: str, labels: Array) -> Array:
    """The parts of the test data that count equally in a metric."""
    return np.zeros_like(labels) if metric == "accuracy" else labels


def _influences(metric: str, probabilities: Array, decided: Array, labels: Array) -> Array:
    if metric == "auroc":
        return _auroc_influences(probabilities, labels)
    correct = (decided == labels).astype(float)
    _, strata, sizes = np.unique(_strata(metric, labels), False, True, True)
    means = np.bincount(strata, correct, len(sizes)) / sizes
    return np.asarray((correct - means[strata]) / sizes[strata] / max(len(sizes), 1))


def _r2_influences(predicted: Array, truth: Array) -> Array:
    if not len(truth) or not np.ptp(truth):
        return np.zeros(len(truth))
    errors, spread = np.square(predicted - truth), np.square(truth - truth.mean())
    return np.asarray((spread * errors.sum() / spread.sum() - errors) / spread.sum())


def _auroc_influences(probabilities: Array, labels: Array) -> Array:
    """From each example's rank among those of the other side, as in DeLong et al. (1988)."""
    influences, present = np.zeros(len(labels)), np.unique(labels)
    for label in present if len(present) > 1 else ():
        for side, sign in ((labels == label, 1), (labels != label, -1)):
            ours, theirs = probabilities[side, label], np.sort(probabilities[~side, label])
            below = np.mean([np.searchsorted(theirs, ours, end) for end in ("left", "right")], 0)
            influences[side] += sign * (below - below.mean()) / len(theirs) / len(ours)
    return influences / max(len(present), 1)
