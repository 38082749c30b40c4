"""What held-out examples let a site promise of later ones, whatever the model is."""

import math

import numpy as np

from unskew.objectives import Array

CONFIDENCE = 0.95
"""That a threshold's true sensitivity is at least the one asked for."""


def needed_for_sensitivity(sensitivity: float) -> int:
    """With fewer examples of the class, even a threshold that finds them all may be lucky."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(sensitivity))


def threshold_for(sensitivity: float, probabilities: Array, groups: int) -> float | None:
    """From the probabilities that examples of the class got. None if they are too few.

    It is the highest order statistic that the binomial distribution allows. The examples of one
    group count as one.
    """
    from scipy.special import bdtr

    misses = int(np.sum(bdtr(np.arange(groups), groups, 1 - sensitivity) <= 1 - CONFIDENCE)) - 1
    if misses < 0:
        return None
    return float(np.sort(probabilities)[misses * len(probabilities) // groups])


def needed_for_coverage(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)


def reach_for(coverage: float, strangeness: Array) -> float:
    """The quantile of split conformal prediction. It is infinite with too few examples."""
    rank = math.ceil((len(strangeness) + 1) * coverage - 1e-9)
    return float(np.sort(strangeness)[rank - 1]) if rank <= len(strangeness) else math.inf
