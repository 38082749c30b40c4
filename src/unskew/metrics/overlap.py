"""How well a predicted mask matches the true one."""

from collections.abc import Sequence

import numpy as np

from unskew.metrics import Array

ABSENT = -1.0
"""In place of a measure that has no meaning for an example."""
MOST_POINTS = 50_000


def overlap(predicted: Array, true: Array, classes: int, spacing: Sequence[float] = ()) -> Array:
    """Each class's Dice, then its boundary distance, and then whether it was predicted at all.

    The masks number their classes from 1. Without a `spacing`, no distance is measured.
    """
    measures = np.full((3, classes), ABSENT)
    for place in range(classes):
        said, held = predicted == place + 1, true == place + 1
        measures[2, place] = said.any()
        if both := np.count_nonzero(said) + np.count_nonzero(held):
            measures[0, place] = 2 * np.count_nonzero(said & held) / both
        if spacing and held.any():
            measures[1, place] = hd95(said, held, spacing)
    return measures.ravel()


def hd95(said: Array, held: Array, spacing: Sequence[float]) -> float:
    """The larger of the two 95th percentiles of the distance from one outline to the other.

    What was missed altogether counts as the diagonal, so that missing it never lowers a mean.
    """
    from scipy.spatial import KDTree

    if not said.any():
        return float(np.linalg.norm((np.array(held.shape) - 1) * spacing))
    outlines = [np.argwhere(rim_of(each)) * spacing for each in (said, held)]
    return max(
        float(np.percentile(KDTree(b).query(a[:: 1 + len(a) // MOST_POINTS])[0], 95))
        for a, b in (outlines, outlines[::-1])
    )


def rim_of(region: Array) -> Array:
    """Its points that touch the outside. A flat picture has no top or bottom."""
    inside = region.copy()
    for axis in (axis for axis in range(region.ndim) if region.shape[axis] > 1):
        lines, rest = np.moveaxis(region, axis, 0), np.moveaxis(inside, axis, 0)
        rest[1:] &= lines[:-1]
        rest[:-1] &= lines[1:]
        rest[[0, -1]] = False
    return region ^ inside if region.size > 1 else region
