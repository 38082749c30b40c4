"""Scores of one model on one site's examples. An undefined score is None."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

METRICS = ("accuracy", "balanced_accuracy", "macro_f1", "auroc", "calibration_error")
CALIBRATION_BINS = 15
MANY_CLASSES = 100
PARTIAL = "*"
"""Follows a mean that lacks some of its seeds or sites, wherever one is shown."""

Array = NDArray[Any]
Cells = list[tuple[int, int, int]]
"""A confusion matrix as (true class, predicted class, count), for each count that is not 0."""


class _EmptyRow(list[int]):
    """One row of zeros that stands in several places of a matrix."""

    def __setitem__(self, *_: Any) -> NoReturn:
        raise TypeError("This row is shared. Change a copy, such as numpy.array(confusion).")


def metric_key(metric: str) -> str:
    """The key in results of a `--metric` value."""
    return metric.replace("-", "_")


def score(
    metric: str, probabilities: Array, labels: Array, decided: Array | None = None
) -> float | None:
    """`decided` is the class that each example was given. By default it is the likeliest."""
    if not len(labels) or not np.isfinite(probabilities).all():
        return None
    if metric == "auroc":
        return _auroc(probabilities, labels)
    if metric == "calibration_error":
        return calibration_error(probabilities.max(1), probabilities.argmax(1) == labels)
    predicted = probabilities.argmax(1) if decided is None else decided
    correct = predicted == labels
    if metric == "accuracy":
        return float(correct.mean())
    classes = probabilities.shape[1]
    hits = np.bincount(labels, correct, classes)
    actual = np.bincount(labels, minlength=classes)
    if metric == "balanced_accuracy":
        return float((hits[actual > 0] / actual[actual > 0]).mean())
    either = actual + np.bincount(predicted, minlength=classes)
    return float((2 * hits[either > 0] / either[either > 0]).mean())


def binary_score(metric: str, probabilities: Array, said: Array, held: Array) -> float | None:
    """Of one label among several, which some examples must hold for all but two metrics."""
    if metric == "calibration_error":
        return calibration_error(probabilities, held)
    if metric == "macro_f1":
        return float(2 * (said & held).sum() / (said.sum() + held.sum()))
    if metric == "average_precision":
        every, positives = np.sort(probabilities), np.sort(probabilities[held])
        found, named = (len(each) - each.searchsorted(positives) for each in (positives, every))
        return float(np.mean(found / named))
    both = np.stack([-probabilities, probabilities], 1)
    return score(metric, both, held.astype(int), said.astype(int))


def predicted_classes(outputs: Array) -> Array:
    """From logits or probabilities. An example whose outputs are not finite gets -1."""
    return np.where(np.isfinite(outputs).all(1), outputs.argmax(1), -1)


def confusion(decided: Array, labels: Array, classes: int) -> list[list[int]]:
    """Counts with a row per true class and a column per predicted class, where there is one."""
    pairs = Counter(zip(labels.tolist(), decided.tolist(), strict=True))
    cells = [(true, taken, count) for (true, taken), count in pairs.items() if taken >= 0]
    return matrix_of(cells, classes)


def matrix_of(cells: Cells, classes: int) -> list[list[int]]:
    """With many classes, those without examples share a row, so that memory follows the data."""
    own = {true for true, _, _ in cells} if classes > MANY_CLASSES else range(classes)
    empty = _EmptyRow([0] * classes)
    matrix = [[0] * classes if true in own else empty for true in range(classes)]
    for true, taken, count in cells:
        matrix[true][taken] = count
    return matrix


def cells_of(matrix: Sequence[Sequence[int]]) -> Cells:
    rows = ((true, row) for true, row in enumerate(matrix) if any(row))
    return [(true, taken, count) for true, row in rows for taken, count in enumerate(row) if count]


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


def calibration_error(confidence: Array, correct: Array) -> float:
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(correct))
