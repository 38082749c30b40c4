"""How far a score, or the difference of two, may be the luck of which examples were tested."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unskew.metrics import Array

NORMAL_95 = 1.96
TRAINING_NOISE = 1.2
"""Errors are not independent where the folds share their training examples."""
UNSEEN_DISAGREEMENT = {"auroc": 0.125, "c-index": 0.125, "dice": 0.125}
"""The squared difference that one more example might be expected to show, if not a half."""


@dataclass(frozen=True)
class Tested:
    """What each test example did to one model's score."""

    labels: Array
    groups: Array
    influences: Array
    """To first order, the score's error is the sum of these."""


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
    unseen = (
        UNSEEN_DISAGREEMENT.get(metric, 0.5) * np.sum(1 / (sizes * (sizes + 1))) / len(sizes) ** 2
    )
    return float(np.sqrt(observed + unseen))


def gain_interval(metric: str, gain: float, ours: Tested, theirs: Tested) -> list[float]:
    """Of two models whose folds share their training examples."""
    half = NORMAL_95 * TRAINING_NOISE * standard_error(metric, [(ours, theirs)])
    most = math.inf if metric == "r2" else 1.0
    return [max(gain - half, -most), min(gain + half, most)]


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


def class_influences(metric: str, probabilities: Array, decided: Array, labels: Array) -> Array:
    if metric == "auroc":
        return _auroc_influences(probabilities, labels)
    correct = (decided == labels).astype(float)
    _, strata, sizes = np.unique(_strata(metric, labels), False, True, True)
    means = np.bincount(strata, correct, len(sizes)) / sizes
    return np.asarray((correct - means[strata]) / sizes[strata] / max(len(sizes), 1))


def _auroc_influences(probabilities: Array, labels: Array) -> Array:
    """From each example's rank among those of the other side, as in DeLong et al. (1988)."""
    influences, present = np.zeros(len(labels)), np.unique(labels)
    for label in present if len(present) > 1 else ():
        for side, sign in ((labels == label, 1), (labels != label, -1)):
            ours, theirs = probabilities[side, label], np.sort(probabilities[~side, label])
            below = np.mean([np.searchsorted(theirs, ours, end) for end in ("left", "right")], 0)
            influences[side] += sign * (below - below.mean()) / len(theirs) / len(ours)
    return influences / max(len(present), 1)
