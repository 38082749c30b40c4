"""Table 1, and which of its cells must be hidden so that none can be worked out."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from unskew.biostatistics.cohort import Cohort
from unskew.biostatistics.expressions import Categories, Values
from unskew.biostatistics.messages import Description, Outline
from unskew.data.quantiles import blocks_of
from unskew.metrics import Array
from unskew.names import code_of

MOST_SORTED = 10_000
STUDY = ""
"""Stands for the whole study among the sites."""


def outline_of(cohort: Cohort, values: Values, floor: int, names_all: bool) -> Outline:
    if not isinstance(values, Categories) and len(values):
        low, high = values.min(), values.max()
        if ((values != low) & (values != high)).any():
            patients = cohort.patients
            if cohort.size == len(cohort) > MOST_SORTED:
                values = np.sort(values)[:: len(values) // MOST_SORTED]
                patients = np.arange(len(values))
            blocks = blocks_of(values, patients, floor)
            return Outline(is_text=False, blocks=blocks)
    found = Categories.of(values)
    pairs = np.unique(cohort.patients * max(len(found.levels), 1) + found.codes)
    sizes = dict(
        zip(found.levels, np.bincount(pairs % max(len(found.levels), 1)).tolist(), strict=True)
    )
    named = {
        level: min(size, floor)
        for level, size in sorted(sizes.items())
        if names_all or size >= floor
    }
    is_text = isinstance(values, Categories)
    return Outline(is_text=is_text, levels=named, has_unnamed=len(named) < len(sizes))


def off_the_usual(values: Array, among: Array | slice = slice(None)) -> Array:
    """The rows that differ from the commonest value of some, as far as a sample tells that."""
    sample = values[among]
    distinct, counts = np.unique(sample[:: -(-len(sample) // 1000)], return_counts=True)
    return np.asarray(values != distinct[counts.argmax()])


def hidden_cells(
    name: str, levels: Sequence[str], sites: Mapping[str, Description], has_total: bool
) -> dict[str, list[str]]:
    """The small cells, and enough others to fill a rectangle of levels and sites.

    Each of its rows and columns holds a large cell, so the margins leave every cell a range of at
    least the floor. Where no such rectangle exists, the whole study's cells are hidden too.
    """
    large, small = set[tuple[str, str]](), set[tuple[str, str]]()
    for site, described in sites.items():
        outline = described.variables[name]
        sizes = {code_of(level): size for level, size in (outline.levels or {}).items()}
        for level in levels:
            if (size := sizes.get(code_of(level), 0)) or outline.has_unnamed:
                (large if size >= described.floor else small).add((level, site))
    rows, columns = {level for level, _ in small}, {site for _, site in small}
    for site in sorted(columns):
        own = [level for level in levels if (level, site) in large]
        rows |= set() if rows & {*own} else {*(own[-1:] or levels)}
    for level in sorted(rows):
        holders = [site for site in sites if (level, site) in large]
        columns |= set() if columns & {*holders} else {*(holders[-1:] or [STUDY])}
    columns |= {STUDY} if rows and not has_total else set()
    return {site: [level for level in levels if level in rows] for site in sorted(columns)}


def counts_of(values: Values, levels: Sequence[str]) -> dict[str, int]:
    found = Categories.of(values)
    return {level: int(found.has(level).sum()) for level in levels}


def mean_of(cohort: Cohort, values: Array, floor: int) -> tuple[float, float] | None:
    """With the standard deviation. None where the two would tell of a few values among many."""
    rest = np.ones(len(values), bool)
    for _ in range(3):  # with the number of rows, they give the counts of up to three values
        if 0 < cohort.patients_among(rest) < floor:
            return None
        rest &= off_the_usual(values, rest) if rest.any() else rest
    deviation = float(values.std(ddof=len(values) > 1))
    digits = 3 - math.floor(math.log10(deviation)) if deviation else 12
    return round(float(values.mean()), digits), round(deviation, digits)


def pooled_mean(parts: Sequence[tuple[int, tuple[float, float]]]) -> tuple[float, float]:
    """From each site's number of rows, and its mean and standard deviation."""
    sizes, (means, deviations) = np.array([n for n, _ in parts]), np.array([m for _, m in parts]).T
    mean = sizes @ means / sizes.sum()
    squares = (sizes - 1) @ deviations**2 + sizes @ (means - mean) ** 2
    return float(mean), float(squares / max(sizes.sum() - 1, 1)) ** 0.5
