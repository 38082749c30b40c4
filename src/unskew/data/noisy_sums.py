"""What a site tells of a table's columns under differential privacy: one noisy histogram.

A number falls in a bin of its logarithm, and a category is a bin of its own. A bin is named only
if its noisy count is beyond what one row could reach.
"""

from collections import Counter, defaultdict

import numpy as np
import torch
from numpy.typing import NDArray

from unskew.data.federation import Examples
from unskew.data.identities import units_of
from unskew.data.patients.words import is_personal
from unskew.data.scaling import Spread, Sums, cells_in, commonest
from unskew.privacy.gaussian import Budget
from unskew.tasks import TASKS

BINS_PER_OCTAVE = 2
_BIN_DEVIATION = np.log(2) / BINS_PER_OCTAVE / 12**0.5
_ROWS, _TARGET = "\0rows", "\0target"


def noisy_sums_of(train: Examples, task: str, mu: float, delta: float) -> Sums:
    """`delta` is the chance that a value which only one unit has is named all the same."""
    from scipy.special import ndtri

    firsts = np.unique(units_of(train), return_index=True)[1]
    bins: Counter[tuple[str, str | float]] = Counter({(_ROWS, ""): len(firsts)})
    cells = cells_in(train)
    for field, values in cells.filled(train.rows[firsts]) if cells else ():
        if field.levels and is_personal(field.column):
            continue
        keys = [field.levels[int(code)] for code in values] if field.levels else _binned(values)
        bins.update((field.column, key) for key in keys)
    if has_target := TASKS[task].is_standardised:
        bins.update((_TARGET, key) for key in _binned(train.truth[firsts].ravel()))

    columns = 1 + has_target + len({f.column for f in (cells.fields if cells else ())})
    budget, length = Budget(mu), columns**0.5
    noisy = budget.release(torch.tensor([*bins.values()]).double() / length, 1) * length
    least = 1 - length * budget.deviation(1) * ndtri(delta / columns)
    numbers, categories = defaultdict(list), defaultdict[str, dict[str, int]](dict)
    # Sorted, since the order in which bins were met would tell of the first rows.
    for (column, key), count in sorted(zip(bins, noisy.round().tolist(), strict=True), key=str):
        if count > least + 0.5 and isinstance(key, str):
            categories[column][key] = int(count)
        elif count > least + 0.5:
            assert isinstance(key, float)
            numbers[column].append(Spread(int(count), key, count * (key * _BIN_DEVIATION) ** 2))
    spreads = {column: Spread.pooled(parts) for column, parts in numbers.items()}
    rows, target = categories.pop(_ROWS, {}).get("", 0), spreads.pop(_TARGET, Spread())
    counted = [s.examples for s in (*spreads.values(), target)]
    counted += [sum(counts.values()) for counts in categories.values()]
    common = {column: commonest(counts) for column, counts in categories.items()}
    return Sums(max(rows, *counted), spreads, common, target)


def _binned(values: NDArray[np.floating]) -> list[float]:
    with np.errstate(divide="ignore"):
        logs = np.round(np.log2(np.abs(values.astype(float))) * BINS_PER_OCTAVE)
    return list((np.sign(values) * 2 ** (logs / BINS_PER_OCTAVE) + 0.0).tolist())
