"""A robust scale for a column of numbers, from a few quantiles that all sites agree on.

Stored models rest on these rules, so a change needs a migration.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.inputs.spec import Feature

SHARES = (0.01, 0.025, 0.06, 0.15, 0.3, 0.5, 0.7, 0.85, 0.94, 0.975, 0.99)
LOW, MEDIAN, HIGH = (SHARES.index(share) for share in (0.15, 0.5, 0.85))
MOST_SCORE = 3.5
FENCE = 8
"""A number that keeps its units is clipped this many steps between quantiles beyond the 94th."""
MANY_VALUES, FAR_OFF = 30, 3
"""Among so many others, a value is alone this many times their range away."""
Knots = tuple[NDArray[np.float64], NDArray[np.float64]]


def knots_of(feature: Feature) -> Knots | None:
    """Values and what they become. Those between are interpolated, and those beyond are clipped."""
    if len(set(feature.quantiles)) < 2:
        return None
    if feature.is_ranked:
        return _normal_scores(feature.quantiles)
    ends = np.array(fences(feature.quantiles))
    return ends, (ends - feature.centre) / feature.deviation


def as_if_normal(mean: float, deviation: float) -> tuple[float, ...]:
    """Stands in for the quantiles of sites that are too small to tell any."""
    return tuple(mean + deviation * NormalDist().inv_cdf(share) for share in SHARES)


def usual_values(number: Feature) -> tuple[float, ...]:
    return number.quantiles or as_if_normal(number.centre, number.deviation)


def fences(quantiles: Sequence[float]) -> tuple[float, float]:
    """Where most rows hold one value, the furthest quantile tells how far the others go."""
    low, high = quantiles[LOW - 1], quantiles[HIGH + 1]
    span = quantiles[-1] - quantiles[0]
    below = quantiles[LOW] - low if low < quantiles[LOW] < quantiles[MEDIAN] else span
    above = high - quantiles[HIGH] if high > quantiles[HIGH] > quantiles[MEDIAN] else span

    return low - FENCE * below, high + FENCE * above


def plausible(quantiles: Sequence[float]) -> tuple[float, float]:
    """Only slips, codes and other units lie outside. A skewed value reaches far."""
    low, high = fences(quantiles)
    if quantiles[0] > 0:
        high = max(high, quantiles[-3] * (quantiles[-3] / quantiles[LOW]) ** 2)
    elif quantiles[HIGH] > 0:
        high = max(high, 4 * quantiles[-1] * min((quantiles[-3] / quantiles[HIGH]) ** 2, 10))
    return low, high


def lone_value(values: NDArray[Any]) -> float | None:
    """One at either end, other than 0, that lies far off by itself, as a code for unknown does."""
    distinct = np.unique(values[~np.isnan(values)])
    ends = ((0, slice(1, None)), (-1, slice(-1))) if len(distinct) > MANY_VALUES else ()
    for end, others in ends:
        odd, rest = distinct[end], distinct[others]
        if odd and np.abs(rest - odd).min() > FAR_OFF * np.ptp(rest):
            return float(odd)
    return None


def _normal_scores(quantiles: Sequence[float]) -> Knots:
    """A value that fills several quantiles gets the middle of its ranks."""
    values, firsts, counts = np.unique(quantiles, return_index=True, return_counts=True)
    edges = np.concatenate([[0], np.convolve(SHARES, [0.5, 0.5], "valid"), [1]])
    shares = np.where(
        counts > 1, (edges[firsts] + edges[firsts + counts]) / 2, np.take(SHARES, firsts)
    )
    scores = np.array([NormalDist().inv_cdf(share) for share in shares])
    slopes = np.diff(values) / np.diff(scores)
    first = values[0] - slopes[0] * (MOST_SCORE + scores[0])
    last = values[-1] + slopes[-1] * (MOST_SCORE - scores[-1])
    return np.r_[first, values, last], np.r_[-MOST_SCORE, scores, MOST_SCORE]
