"""Survival curves from counts in a few intervals of time, so that no event's time leaves."""

import numpy as np

from unskew.metrics import Array

MOST_INTERVALS = 12
Curve = list[tuple[float, float, float, float]]


def round_times(end: float) -> list[float]:
    if end <= 0:
        return []
    power = 10 ** np.floor(np.log10(end / MOST_INTERVALS))
    step = next(s * power for s in (1, 2, 2.5, 5, 10) if end / (s * power) < MOST_INTERVALS + 1)
    return [float(f"{step * number:.6g}") for number in range(1, int(end / step) + 1)]


def interval_counts(times: list[Array], events: Array, ends: list[float]) -> Array:
    """For each interval, its events and the number at risk that gives Kaplan and Meier's drop.

    Only the ratio of the two is a hazard, so the sum over sites gives their pooled curve nearly.
    """
    *starts, stops = times
    moments, deaths = np.unique(stops[events], return_counts=True)
    at_risk = len(stops) - np.sort(stops).searchsorted(moments)
    at_risk -= len(stops) - np.sort(starts[0]).searchsorted(moments) if starts else 0
    counts = np.zeros((2, len(ends)))
    for place, (low, high) in enumerate(zip([-np.inf, *ends], ends, strict=False)):
        inside = (moments > low) & (moments <= high)
        if died := deaths[inside].sum():
            counts[:, place] = died, died / (1 - np.prod(1 - deaths[inside] / at_risk[inside]))
        else:
            low, entered = (
                max(low, 0),
                np.maximum(starts[0], max(low, 0)) if starts else max(low, 0),
            )
            counts[1, place] = (stops.clip(max=high) - entered).clip(0).sum() / (high - low)
    return counts


def floored(counts: Array, patients: list[int], floor: int) -> Array:
    """With each run of intervals that has enough events as one, spread evenly over them.

    `patients` have had an event by each interval's end, and lastly in all. The curve stops while
    enough are left, or it would tell how many there are.
    """
    spread, begin, before = np.zeros_like(counts), 0, 0
    for end, so_far in enumerate(patients[:-1], 1):
        if so_far - before >= floor and (floor == 1 or patients[-1] - so_far >= floor):
            died, at_risk = counts[:, begin:end]
            kept = np.prod(1 - died / at_risk.clip(1e-300)) ** (1 / (end - begin))
            spread[0, begin:end] = died.mean()
            spread[1, begin:end] = died.mean() / (1 - kept)
            begin, before = end, so_far
    return spread


def rounded(counts: Array, floor: int, offset: int) -> Array:
    """The events so far go to a multiple of the floor, and a random `offset` makes that fair."""
    died, at_risk = counts * (counts[1] >= floor)
    died = np.diff((died.cumsum() + offset) // floor * floor, prepend=0)
    return np.stack([died, np.maximum(at_risk.round(), died)])


def curve_of(counts: Array, ends: list[float], patients: int, floor: int) -> Curve:
    """With Greenwood's interval on the scale of log(-log). It is rounded to the floor's share."""
    length = int((counts[1] >= max(floor, 1e-9)).cumprod().sum())
    died, at_risk = counts[:, :length]
    alive = np.cumprod(1 - died / at_risk).clip(1e-12, 1 - 1e-12)
    error = np.cumsum(died / (at_risk * (at_risk - died)).clip(1e-12)) ** 0.5 / -np.log(alive)
    shares = alive ** np.exp(np.outer([0, 1.96, -1.96], error).clip(-50, 50))
    step = max(0.001, round(floor / patients, 3)) if floor > 1 else 1e-6
    middle, low, high = ((shares / step).round() * step).clip(0, 1).round(6).tolist()
    return [*zip(ends, middle, low, high, strict=False)]
