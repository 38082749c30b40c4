"""Dice and the boundary distance of each class of a mask, with intervals over patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unskew.metrics import Array
from unskew.metrics.overlap import ABSENT
from unskew.metrics.uncertainty import Tested, score_interval


def by_structure(overlaps: Array, groups: Array, classes: Sequence[str]) -> dict[str, Any]:
    """Dice is of the examples in which a class is or was found, and the distance of the first."""
    dice, distances, _ = np.split(overlaps, 3, 1)
    return {
        name: {
            metric: _mean(metric, values[is_held], groups[is_held])
            for metric, values in {"dice": dice[:, place], "hd95": distances[:, place]}.items()
            if (is_held := values != ABSENT).any()
        }
        for place, name in enumerate(classes)
    }


def _mean(metric: str, values: Array, groups: Array) -> dict[str, Any]:
    from scipy.special import stdtrit

    mean, groups = float(values.mean()), np.unique(groups, return_inverse=True)[1]
    influences, count, interval = (values - mean) / len(values), int(groups.max()) + 1, None
    if metric == "dice":
        interval = score_interval(metric, mean, Tested(0 * groups, groups, influences), False)
    elif count > 1:
        variance = np.square(np.bincount(groups, influences)).sum() * count / (count - 1)
        half = float(stdtrit(count - 1, 0.975) * variance**0.5)
        interval = [max(mean - half, 0.0), mean + half]
    return {"value": mean, "interval": interval, "of": len(values), "patients": count}
