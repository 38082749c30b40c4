"""A scale and shifts that make a model's probabilities true of one site's examples."""

from collections.abc import Callable

import numpy as np

from unskew.metrics import Array

SCALE_DOUBT = 0.7
"""The prior deviation of the scale's logarithm. It decides where there are few examples."""
SHIFT_DOUBT = 2.0
MOST_LOGITS = 500_000
CHANCE = 0.001
"""Shifts are kept only if chance would improve the fit as much less often than this."""


def fit_classes(logits: Array, labels: Array, offsets: Array) -> tuple[float, Array]:
    """For `softmax(scale * logits + offsets + shifts)`."""
    from scipy.special import chdtri, log_softmax

    classes = logits.shape[1]
    stride = -(-logits.size // MOST_LOGITS) or 1
    logits, labels = logits[::stride], labels[::stride]
    held = labels[:, None] == np.arange(classes)

    def loss(z: Array) -> tuple[float, Array]:
        logs = log_softmax(z + offsets, 1)
        return -logs[held].sum(), np.exp(logs) - held

    plain, shifted = (_fit(loss, logits, shifts) for shifts in (False, True))
    is_needed = classes > 1 and 2 * (plain[0] - shifted[0]) > chdtri(classes - 1, CHANCE)
    return (shifted if is_needed else plain)[1:]


def fit_label(logits: Array, held: Array) -> tuple[float, float]:
    """For `sigmoid(scale * logits + shift)`, as in Platt (1999)."""

    def loss(z: Array) -> tuple[float, Array]:
        errors = sigmoid(z) - held[:, None]
        return np.logaddexp(0, z).sum() - z[held].sum(), errors

    _, scale, shifts = _fit(loss, logits[:, None], True)
    return scale, float(shifts[0])


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _fit(
    loss: Callable[[Array], tuple[float, Array]], logits: Array, shifts: bool
) -> tuple[float, float, Array]:
    """The least penalised loss, with its scale and shifts. `loss` gives its gradient too."""
    from scipy.optimize import minimize

    doubts = np.array([SCALE_DOUBT, *[SHIFT_DOUBT] * logits.shape[1]])

    def penalised(values: Array) -> tuple[float, Array]:
        scaled = np.exp(values[0]) * logits
        value, slopes = loss(scaled + values[1:])
        gradient = np.concatenate([[(slopes * scaled).sum()], slopes.sum(0)])
        return value + np.square(values / doubts).sum() / 2, gradient + values / doubts**2

    bounds = [(-15, 5), *[(-20 * shifts, 20 * shifts)] * logits.shape[1]]
    found = minimize(penalised, np.zeros(len(doubts)), jac=True, method="L-BFGS-B", bounds=bounds)
    return float(found.fun), float(np.exp(found.x[0])), found.x[1:]
