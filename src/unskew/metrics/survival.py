"""Scores and curves of times to an event, some of which are censored."""

import numpy as np

from unskew.metrics import Array

BLOCK = 512


def risk_sets(times: Array, events: Array) -> tuple[Array, Array]:
    """Each time of an event, and the share of those at risk who had it then."""
    moments, counts = np.unique(times[events == 1], return_counts=True)
    return moments, counts / (len(times) - np.sort(times).searchsorted(moments))


def cumulative_hazard(times: Array, events: Array) -> Array:
    """Nelson and Aalen's, at each of the times."""
    moments, hazards = risk_sets(times, events)
    return np.asarray(np.append(0, hazards.cumsum())[moments.searchsorted(times, "right")])


def kaplan_meier(times: Array, events: Array, at: Array, before: bool = False) -> Array:
    moments, hazards = risk_sets(times, events)
    places = moments.searchsorted(at, "left" if before else "right")
    return np.asarray(np.append(1, np.cumprod(1 - hazards))[places])


def censoring_weights(times: Array, events: Array, horizon: float) -> Array:
    """With these, those whose state at the horizon is known stand for everyone."""
    is_known = (times >= horizon) | (events == 1)
    followed = kaplan_meier(times, 1 - events, np.minimum(times, horizon), before=True)
    return np.asarray(is_known / followed.clip(1e-3))


def concordant_pairs(risks: Array, times: Array, events: Array) -> tuple[Array, Array]:
    """For each example, how many of its comparable pairs are in order, and how many there are.

    As Harrell counts: a tie in risk is half right, and an event precedes a censoring at its time.
    """
    order, has_event = 2 * np.unique(times, return_inverse=True)[1] + 1 - events, events == 1
    pairs = _later_and_lower(-order, -risks, -order[has_event], -risks[has_event])
    pairs[:, has_event] += _later_and_lower(order[has_event], risks[has_event], order, risks)
    return pairs[0], pairs[1]


def _later_and_lower(keys: Array, values: Array, other_keys: Array, others: Array) -> Array:
    """Of the others with a greater key: how many have a lower value, and how many there are."""
    others, starts = others[other_keys.argsort()], np.sort(other_keys).searchsorted(keys, "right")
    lower, block = np.zeros(len(keys)), max(BLOCK, int(len(others) ** 0.5) * 2)
    for number in np.unique(starts // block):
        rows, end = np.flatnonzero(starts // block == number), (number + 1) * block
        rest, near = np.sort(others[end:]), others[end - block : end]
        lower[rows] = np.mean([rest.searchsorted(values[rows], s) for s in ("left", "right")], 0)
        for part in np.array_split(rows, len(rows) // BLOCK + 1):
            is_later = end - block + np.arange(len(near)) >= starts[part, None]
            lower[part] += (is_later * (1 + np.sign(values[part, None] - near))).sum(1) / 2
    return np.stack([lower, len(others) - starts])


def cox_slope(risks: Array, times: Array, events: Array, usual: float, doubt: float) -> float:
    """The factor that makes `risks` log hazard ratios, under a log-normal prior about `usual`."""
    from scipy.optimize import minimize_scalar

    # Unclipped, one survivor with an extreme risk would fill every risk set.
    order, risks = times.argsort(), risks.clip(*np.quantile(risks, [0.01, 0.99]))
    risks, firsts = risks[order], times[order].searchsorted(times[order])

    def loss(change: float) -> float:
        scaled = usual * np.exp(change) * risks
        at_risk = np.logaddexp.accumulate(scaled[::-1])[::-1][firsts]
        return float(events[order] @ (at_risk - scaled) + (change / doubt) ** 2 / 2)

    return float(usual * np.exp(minimize_scalar(loss, bounds=(-8, 3), method="bounded").x))
