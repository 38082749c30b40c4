"""A column's quantiles over all sites, from the means of blocks of each site's sorted values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.inputs.example import Indices
from unskew.inputs.tables.ranks import SHARES

FEWEST_BLOCKS, MOST_BLOCKS = 4, 50
CLIPPED = 2
"""So many values at each end count as the next one, since they may be slips."""


def blocks_of(values: NDArray[Any], patients: Indices, floor: int) -> list[float]:
    """Each has at least `floor` patients, who count once, by their median."""
    filled = np.flatnonzero(~np.isnan(values))
    if len(filled) > np.count_nonzero(np.bincount(patients[filled])):
        order = filled[np.lexsort((values[filled], patients[filled]))]
        _, firsts, counts = np.unique(patients[order], return_index=True, return_counts=True)
        filled = order[firsts + (counts - 1) // 2]
    count = min(len(filled) // floor, MOST_BLOCKS)
    if count < FEWEST_BLOCKS:
        return []
    ordered = np.sort(values[filled])
    is_rare = ordered.searchsorted(ordered, "right") - ordered.searchsorted(ordered) < floor
    ordered = ordered.clip(ordered[CLIPPED], ordered[-1 - CLIPPED])
    blocks = zip(np.array_split(ordered, count), np.array_split(is_rare, count), strict=True)
    # Beside a value that many have, such as 0, the mean would tell the few others' values.
    kept = (block[~rare] if rare.sum() < floor else block for block, rare in blocks)
    return [float(block.mean(dtype=float)) for block in kept]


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
