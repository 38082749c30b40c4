"""A column's quantiles over all sites, from the means of blocks of each site's sorted values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.inputs.example import Indices
from unskew.inputs.tables.ranks import SHARES

FEWEST_BLOCKS, MOST_BLOCKS = 4, 50


def blocks_of(values: NDArray[Any], patients: Indices, floor: int) -> list[float]:
    """Each has at least `floor` patients, who count once, by their median."""
    filled = np.flatnonzero(~np.isnan(values))
    if len(filled) > np.count_nonzero(np.bincount(patients[filled])):
        order = filled[np.lexsort((values[filled], patients[filled]))]
        _, firsts, counts = np.unique(patients[order], return_index=True, return_counts=True)
        filled = order[firsts + (counts - 1) // 2]
    count = min(len(filled) // floor, MOST_BLOCKS)
    blocks = np.array_split(np.sort(values[filled]), count) if count >= FEWEST_BLOCKS else []
    return [float(block.mean(dtype=float)) for block in blocks]


def pooled_quantiles(sites: Sequence[tuple[Sequence[float], int]]) -> tuple[float, ...]:
    """From each site's blocks and number of values. Empty if most values are in no block."""
    known = [(blocks, count) for blocks, count in sites if blocks]
    if 2 * sum(count for _, count in known) <= sum(count for _, count in sites):
        return ()
    values = np.concatenate([blocks for blocks, _ in known])
    weights = np.concatenate([np.full(len(blocks), count / len(blocks)) for blocks, count in known])
    weights = weights[order := values.argsort(kind="stable")] / weights.sum()
    found = np.interp(SHARES, weights.cumsum() - weights / 2, values[order])
    return tuple(found.astype(np.float32).tolist())
