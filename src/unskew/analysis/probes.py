"""What a set of feature vectors holds, measured by fresh probes that never saw training."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.inputs.example import Indices

Features = NDArray[np.float64]

FOLDS = 5
RIDGE = 0.01
MOST_DIMENSIONS = 256


def probe(
    features: Features, targets: Indices, given: Indices | None = None
) -> dict[str, float] | None:
    """The cross-validated balanced accuracy of a linear discriminant, beside chance.

    With `given`, each of its groups is centred first, so the probe cannot reach the target by way
    of it. None unless two values of the target have an example for every fold.
    """
    x = (features - features.mean(0)) / (features.std(0) + 1e-9)
    if given is not None:
        x = x - _group_means(x, given)
    frequent = np.bincount(targets)[targets] >= FOLDS
    values, targets = np.unique(targets[frequent], return_inverse=True)
    if len(values) < 2:
        return None
    return {"accuracy": float(recalls(x[frequent], targets).mean()), "chance": 1 / len(values)}


def recalls(x: Features, targets: Indices) -> NDArray[np.float64]:
    """For each target 0, 1, ..., the share of its examples that are recognised when held out."""
    if x.shape[1] > MOST_DIMENSIONS:
        x = principal_components(x, MOST_DIMENSIONS)
    shuffle = np.random.default_rng(0).random(len(targets))
    folds = np.argsort(np.lexsort([shuffle, targets])) % FOLDS  # each target is dealt out evenly
    predicted = np.empty_like(targets)
    for fold in range(FOLDS):
        held = folds == fold
        predicted[held] = _discriminate(x[~held], targets[~held], x[held])
    return np.asarray(np.bincount(targets, predicted == targets) / np.bincount(targets))


def variance_share(features: Features, targets: Indices, given: Indices | None = None) -> float:
    """The share of the variance that the target explains, beyond what `given` does.

    A probe finds even a faint trace; this says how much room the target takes up.
    """
    x = features - features.mean(0)
    total = (x**2).sum()
    if given is not None:
        x = x - _group_means(x, given)
    return float((_group_means(x, targets) ** 2).sum() / total) if total else 0.0


def effective_dimensions(features: Features) -> float:
    """The participation ratio of the covariance's eigenvalues; 0 for constant features."""
    x = features - features.mean(0)
    if (x**2).sum() <= 1e-10 * (features**2).sum():
        return 0.0
    gram = _smaller_gram(x)
    return float(np.trace(gram) ** 2 / (gram**2).sum())


def principal_components(features: Features, count: int) -> Features:
    """Each example's coordinates along the `count` directions of most variance."""
    x = features - features.mean(0)
    variances, vectors = np.linalg.eigh(_smaller_gram(x))
    scores = x @ vectors if len(vectors) == x.shape[1] else vectors * variances.clip(0) ** 0.5
    scores = scores[:, ::-1][:, :count]
    return np.pad(scores, [(0, 0), (0, count - scores.shape[1])])


def _discriminate(x: Features, targets: Indices, queries: Features) -> NDArray[Any]:
    means = np.stack([x[targets == value].mean(0) for value in range(targets.max() + 1)])
    within = x - means[targets]
    covariance = within.T @ within / len(x) + RIDGE * np.eye(x.shape[1])
    weights = np.linalg.solve(covariance, means.T)
    return np.asarray((queries @ weights - (means * weights.T).sum(1) / 2).argmax(1))


def _group_means(x: Features, groups: Indices) -> Features:
    """For each example, the mean of its group."""
    values, places = np.unique(groups, return_inverse=True)
    return np.stack([x[groups == value].mean(0) for value in values])[places]


def _smaller_gram(x: Features) -> Features:
    return x.T @ x if x.shape[1] <= len(x) else x @ x.T
