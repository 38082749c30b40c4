"""Scores of one model on one client's examples. An undefined score is None."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error")
LOWER_IS_BETTER = frozenset({"calibration_error"})
CALIBRATION_BINS = 15

Array = NDArray[Any]


def metric_key(metric: str) -> str:
    """The key in results of a `--metric` value."""
    return metric.replace("-", "_")


def score(metric: str, probabilities: Array, labels: Array) -> float | None:
    if not len(labels) or not np.isfinite(probabilities).all():
        return None
    if metric == "auroc":
        return _auroc(probabilities, labels)
    predicted = probabilities.argmax(1)
    correct = predicted == labels
    if metric == "accuracy":
        return float(correct.mean())
    if metric == "calibration_error":
        return _calibration_error(probabilities.max(1), correct)
    classes = probabilities.shape[1]
    hits = np.bincount(labels, correct, classes)
    actual = np.bincount(labels, minlength=classes)
    if metric == "balanced_accuracy":
        return float((hits[actual > 0] / actual[actual > 0]).mean())
    either = actual + np.bincount(predicted, minlength=classes)
    return float((2 * hits[either > 0] / either[either > 0]).mean())


def all_scores(probabilities: Array, labels: Array) -> dict[str, float | None]:
    return {metric: score(metric, probabilities, labels) for metric in METRICS}


def confusion(probabilities: Array, labels: Array) -> list[list[int]]:
    """Counts with a row per true class and a column per predicted class."""
    classes = probabilities.shape[1]
    cells = np.bincount(labels * classes + probabilities.argmax(1), minlength=classes**2)
    counts: list[list[int]] = cells.reshape(classes, classes).tolist()
    return counts


def mean_of_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return sum(defined) / len(defined) if defined else None


def _auroc(probabilities: Array, labels: Array) -> float | None:
    """The mean, over the classes present, of each one's area against the rest."""
    present = np.unique(labels)
    if len(present) < 2:
        return None
    areas = []
    for label in present:  # scikit-learn's takes seconds to import, in every worker
        positives = probabilities[labels == label, label]
        negatives = np.sort(probabilities[labels != label, label])
        beaten = [np.searchsorted(negatives, positives, side) for side in ("left", "right")]
        areas.append(np.mean(beaten) / len(negatives))
    return float(np.mean(areas))


def _calibration_error(confidence: Array, correct: Array) -> float:
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))
