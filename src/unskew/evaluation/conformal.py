"""Split conformal prediction, in which a group such as a patient counts once."""

import math

import numpy as np

from unskew.metrics import Array


def needed_for_coverage(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def reach_for(coverage: float, strangeness: Array) -> float:
    """The quantile of split conformal prediction. It is infinite with too few examples."""
    rank = math.ceil((len(strangeness) + 1) * coverage - 1e-9)
    return float(np.sort(strangeness)[rank - 1]) if rank <= len(strangeness) else math.inf


def one_per_group(values: Array, groups: Array) -> Array:
    """As many quantiles as there are groups, up to the highest value, with equal groups' weights.

    This is the hierarchical conformal prediction of Lee, Barber and Willett (2023).
    """
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = values.argsort()
    reached = np.cumsum(1 / sizes[groups[order]])
    return np.asarray(values[order][reached.searchsorted(np.arange(1, len(sizes) + 1) - 1e-6)])
