"""Each model's likelihood at one site. The site's intercept or baseline never shows in it."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, logit, logsumexp

from unskew.metrics import Array

BLOCK = 1 << 14
"""Rows at a time, which keeps the temporary copies small."""


@dataclass(frozen=True)
class Stratum:
    """Some rows that have an intercept or a baseline hazard of their own."""

    x: Array
    y: Array
    offset: Array
    times: list[Array] = field(default_factory=list)


class Derivatives(NamedTuple):
    likelihood: float
    gradient: Array
    information: Array
    squares: float = 0.0
    """Of Pearson's residuals."""
    scores: Array | None = None
    """Each row's part in the gradient, where that was asked for."""


class Family:
    name: ClassVar[str]
    title: ClassVar[str]
    ratio: ClassVar[str] = ""
    """What the exponential of a coefficient is called."""
    counts_events: ClassVar[bool] = True

    def is_informative(self, y: Array) -> bool:
        return bool(y.any())

    def sides(self, y: Array) -> list[Array]:
        """The kinds of outcome of which a group must have some, or its ratio is 0 or infinite."""
        return [y > 0]

    def derivatives(self, stratum: Stratum, beta: Array, scores: bool) -> Derivatives:
        """With the intercept at its best for `beta`."""
        x, y = stratum.x, stratum.y
        likelihood, mean, weights = self.fitted(x @ beta + stratum.offset, y)
        centre, residuals = weights @ x / max(weights.sum(), 1e-300), y - mean
        information = _products(x, weights) - weights.sum() * np.outer(centre, centre)
        squares = float(residuals**2 @ (1 / weights.clip(1e-100)))
        parts = (x - centre) * residuals[:, None] if scores else None
        return Derivatives(likelihood, residuals @ x, information, squares, parts)

    def fitted(self, predictor: Array, y: Array) -> tuple[float, Array, Array]:
        """The log-likelihood, and each row's mean and variance."""
        raise NotImplementedError


class Linear(Family):
    name, title, counts_events = "linear", "linear regression", False

    def is_informative(self, y: Array) -> bool:
        return True

    def sides(self, y: Array) -> list[Array]:
        return []

    def fitted(self, predictor: Array, y: Array) -> tuple[float, Array, Array]:
        mean = predictor + (y - predictor).mean()
        return -float(np.square(y - mean).sum()) / 2, mean, np.ones(len(y))


class Logistic(Family):
    name, title, ratio = "logistic", "logistic regression", "odds ratio"

    def is_informative(self, y: Array) -> bool:
        return bool(y.any() and not y.all())

    def sides(self, y: Array) -> list[Array]:
        return [y == 1, y == 0]

    def fitted(self, predictor: Array, y: Array) -> tuple[float, Array, Array]:
        predictor, events = predictor - predictor.mean() + logit(y.mean()), y.sum()
        for attempt in range(200):
            mean = expit(predictor)
            step = (events - mean.sum()) / max(mean @ (1 - mean), 1e-300)
            if abs(step) < 1e-12:
                break
            predictor = predictor + np.clip(step, *np.array([-4, 4]) * 0.97**attempt)
        return float(y @ predictor - np.logaddexp(0, predictor).sum()), mean, mean * (1 - mean)


class Poisson(Family):
    name, title, ratio = "poisson", "Poisson regression", "rate ratio"

    def fitted(self, predictor: Array, y: Array) -> tuple[float, Array, Array]:
        predictor = predictor - logsumexp(predictor) + np.log(y.sum())
        return float(y @ predictor - y.sum()), np.exp(predictor), np.exp(predictor)


class Cox(Family):
    """Efron's rule takes the tied events of one time out of the risk set a fraction at a time."""

    name, title, ratio = "cox", "Cox proportional hazards regression", "hazard ratio"

    def derivatives(self, stratum: Stratum, beta: Array, scores: bool) -> Derivatives:
        x, has_event, (*starts, stops) = stratum.x, stratum.y == 1, stratum.times
        predictor = x @ beta + stratum.offset
        predictor = (predictor - predictor.max()).clip(-600)
        risks, (times, tied) = np.exp(predictor), np.unique(stops[has_event], return_counts=True)
        # A row is at risk at the event times from its first place up to, but without, its last.
        last = times.searchsorted(stops, "right")
        first = times.searchsorted(starts[0], "right") if starts else np.zeros_like(last)

        def by_place(places: Array, weights: Array) -> Array:
            adding = sparse.csc_array(
                (weights, places, np.arange(len(x) + 1)), (len(times) + 1, len(x))
            )
            return np.column_stack([adding.sum(1), adding @ x])

        leaving = by_place(last, risks) - (by_place(first, risks) if starts else 0)
        at_risk, dying = leaving[::-1].cumsum(0)[-2::-1], by_place(last, risks * has_event)[1:]
        when, begins = np.repeat(np.arange(len(times)), tied), tied.cumsum() - tied
        fraction = ((np.arange(len(when)) - begins[when]) / tied[when])[:, None]
        sums = at_risk[when] - fraction * dying[when]
        sizes = sums[:, :1].clip(1e-300)
        means = sums[:, 1:] / sizes

        def while_at_risk(values: Array) -> Array:
            """Each row's sum over the events, of which those tied with its own count in part."""
            zeros = np.zeros((1, values.shape[1]))
            whole = np.vstack([zeros, np.add.reduceat(values, begins).cumsum(0)])
            spared = np.vstack([zeros, np.add.reduceat(fraction * values, begins)])
            return np.asarray(whole[last] - whole[first] - has_event[:, None] * spared[last])

        expected = risks * while_at_risk(1 / sizes)[:, 0]
        residuals, parts = has_event - expected, None
        if scores:
            usual = (np.add.reduceat(means, begins) / tied[:, None])[last - 1]
            parts = residuals[:, None] * x - has_event[:, None] * usual
            parts += risks[:, None] * while_at_risk(means / sizes)
        likelihood = float(predictor[has_event].sum() - np.log(sizes).sum())
        information = _products(x, expected) - means.T @ means
        return Derivatives(likelihood, residuals @ x, information, 0.0, parts)


FAMILIES: dict[str, Family] = {each.name: each() for each in (Linear, Logistic, Poisson, Cox)}


def _products(x: Array, weights: Array) -> Array:
    total, roots = np.zeros((x.shape[1],) * 2), weights.clip(0)[:, None] ** 0.5
    for start in range(0, len(x), BLOCK):
        block = x[start : start + BLOCK] * roots[start : start + BLOCK]
        total += block.T @ block
    return total
