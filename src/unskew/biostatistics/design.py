"""From a cohort's variables to the columns of the model, coded alike at every site."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product

import numpy as np

from unskew.biostatistics.cohort import Cohort
from unskew.biostatistics.expressions import Categories
from unskew.biostatistics.formula import Formula, Variable
from unskew.metrics import Array
from unskew.names import code_of

Levels = Mapping[str, Sequence[str]]
"""Of each variable that has categories. The first is the reference."""
Knots = Mapping[str, Sequence[float]]
"""Of each spline, with a boundary at either end."""


def ordered(levels: Sequence[str], first: Sequence[str]) -> list[str]:
    """Those that were named come first. Numbers go by their value, and the rest by the alphabet."""
    places = {code_of(level): place for place, level in reversed([*enumerate(first)])}

    def rank(level: str) -> tuple[int, float, str]:
        try:
            value = float(level.strip("([").partition(",")[0])  # a band goes by its start
        except ValueError:
            value = np.inf
        return places.get(code_of(level), len(first)), value, code_of(level)

    return sorted(
        {code_of(level): level for level in sorted(levels, reverse=True)}.values(), key=rank
    )


def knots_of(variable: Variable, values: Array, weights: Array | None = None) -> list[float]:
    """As R places them: at equal steps of the quantiles, within the range of the values."""
    shares = np.linspace(0, 1, variable.freedom + (-1 if variable.kind == "bs" else 1))
    if weights is None:
        low, *inner, high = np.quantile(values, shares).tolist()
    else:
        weights = weights[order := values.argsort(kind="stable")] / weights.sum()
        low, *inner, high = np.interp(
            shares, weights.cumsum() - weights / 2, values[order]
        ).tolist()
    low, high = variable.boundary or (low, high)
    return [low, *(variable.knots or inner), high]


def column_names(formula: Formula, levels: Levels, every_level: bool = False) -> list[str]:
    return [":".join(map(_name, factors)) for factors in _layout(formula, levels, every_level)]


def variables_by_column(formula: Formula, levels: Levels, every_level: bool) -> dict[str, set[str]]:
    """The names of the variables that each column multiplies."""
    layout = _layout(formula, levels, every_level)
    return {":".join(map(_name, factors)): {v.name for v, _ in factors} for factors in layout}


def columns_of(
    cohort: Cohort, levels: Levels, knots: Knots, every_level: bool = False
) -> Iterator[tuple[str, Array]]:
    """With `every_level`, a reference gets a column too, and a spline only its plain values."""
    splines = {
        v.name: _spline(v.kind, cohort.numbers(v), knots[v.name])
        for v in cohort.formula.predictors
        if v.freedom and not every_level
    }

    def column(variable: Variable, part: str) -> Array:
        values = cohort.values[variable.name]
        if isinstance(values, Categories):
            return values.has(part)
        return splines[variable.name][:, int(part) - 1] if part else values

    for factors in _layout(cohort.formula, levels, every_level):
        yield ":".join(map(_name, factors)), reduce(np.multiply, (column(*f) for f in factors))


def _layout(
    formula: Formula, levels: Levels, every_level: bool
) -> Iterator[tuple[tuple[Variable, str], ...]]:
    """By R's rule, a factor drops its reference where the rest of its term is in the model too."""
    present = [{v.name for v in term} for term in formula.terms] + [set()]

    def parts(variable: Variable, term: Sequence[Variable]) -> list[tuple[Variable, str]]:
        names: Sequence[str] = [""]
        if variable.name in levels:
            drops = {v.name for v in term} - {variable.name} in present and not every_level
            names = levels[variable.name][drops:]
        elif variable.freedom and not every_level:
            names = [str(number + 1) for number in range(variable.freedom)]
        return [(variable, name) for name in names]

    for term in formula.terms:
        yield from product(*(parts(variable, term) for variable in term))


def _name(factor: tuple[Variable, str]) -> str:
    variable, part = factor
    return f"{variable.name}[{part}]" if part else variable.name


def _spline(kind: str, x: Array, knots: Sequence[float]) -> Array:
    """The bases of R's `bs` and `ns`. A natural spline is straight beyond its boundaries."""
    from scipy.interpolate import BSpline  # slow to import

    ends, padded = [knots[0], knots[-1]], [*knots[:1]] * 3 + [*knots] + [*knots[-1:]] * 3
    basis = BSpline(padded, np.eye(len(padded) - 4)[:, 1:], 3)
    if kind == "bs":
        return np.asarray(basis(x))
    inside = x.clip(ends[0], ends[1])
    values = basis(inside) + (x - inside)[:, None] * basis(inside, 1)
    return np.asarray(values @ np.linalg.qr(basis(ends, 2).T, "complete")[0][:, 2:])
