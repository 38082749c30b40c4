"""A site's model under one coding: its sums at a point, and its own best fit."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from unskew.biostatistics.cohort import Cohort
from unskew.biostatistics.design import Knots, Levels, column_names, columns_of, variables_by_column
from unskew.biostatistics.families import Family, Stratum
from unskew.biostatistics.messages import Estimates, Sums
from unskew.metrics import Array

SLIGHT, WEAK = 1e-6, 1.0
"""Ridges, for a column whose values are about 1. Both keep a separated fit finite."""
FLAT = 20.0
"""A standard error, on that scale, at which the data says nothing."""
PATIENTS_FOR_A_TERM = 3
"""With fewer, sums of products could be solved for the rows. DataSHIELD has the same limit."""


class Likelihood:
    def __init__(
        self, cohort: Cohort, family: Family, y: Array, levels: Levels, knots: Knots
    ) -> None:
        self.cohort, self.family, self.y, formula = cohort, family, y, cohort.formula
        self.names = column_names(formula, levels)
        self.rows = [rows for rows in cohort.strata() if family.is_informative(y[rows])]
        offset = sum(map(cohort.numbers, formula.specials["offset"]), np.zeros(len(y)))
        times = [*map(cohort.numbers, formula.times)]
        self.strata = [
            Stratum(
                np.empty((len(r), len(self.names)), order="F"),
                y[r],
                offset[r],
                [t[r] for t in times],
            )
            for r in self.rows
        ]
        self.levels = levels
        for place, (_, values) in enumerate(columns_of(cohort, levels, knots)):
            for stratum, rows in zip(self.strata, self.rows, strict=True):
                own = np.asarray(values if len(rows) == len(y) else values[rows], float)
                # So that the products lose no digits, and a constant is exactly 0.
                column = np.subtract(own, own[0], out=stratum.x[:, place])
                column -= column.mean()

    def sums(self, beta: Array, is_robust: bool = False) -> Sums:
        side, size = len(self.names), self.cohort.size
        sums = {"likelihood": np.zeros(()), "gradient": np.zeros(side), "squares": np.zeros(())}
        sums["information"], scores = np.zeros((side, side)), np.zeros((size * is_robust, side))
        for stratum, rows in zip(self.strata, self.rows, strict=True):
            found = self.family.derivatives(stratum, beta, is_robust)._asdict()
            sums = {name: total + found[name] for name, total in sums.items()}
            if is_robust:
                places = np.ones(len(rows)), self.cohort.patients[rows], np.arange(len(rows) + 1)
                scores += sparse.csc_array(places, (size, len(rows))) @ found["scores"]
        return sums | ({"scores": scores.T @ scores} if is_robust else {})

    @cached_property
    def powers(self) -> Array:
        """The sums of each column's second and fourth powers."""
        powers = np.zeros((2, len(self.names)))
        for stratum in self.strata:
            for place, values in enumerate(stratum.x.T):
                powers[:, place] += (squares := values * values).sum(), squares @ squares
        return powers

    def best(self, centre: Array, precision: Array, ridge: float) -> tuple[Array, Sums]:
        """Newton's method under a Gaussian prior, as far as a thousandth of a standard error."""
        pull, beta = precision + ridge * reach_of(self.powers) ** 2, centre

        def merit(beta: Array, sums: Sums) -> float:
            return float(sums["likelihood"] - pull @ (beta - centre) ** 2 / 2)

        sums = self.sums(beta)
        for _ in range(50):
            gradient = sums["gradient"] - pull * (beta - centre)
            step = inverse_of(sums["information"] + np.diag(pull)) @ gradient
            if step @ gradient < 1e-6 * self.dispersion(sums):
                break
            for shorter in (step / 2**halvings for halvings in range(20)):
                if merit(beta + shorter, tried := self.sums(beta + shorter)) >= merit(beta, sums):
                    break
            beta, sums = beta + shorter, tried
        return beta, sums

    def dispersion(self, sums: Sums) -> float:
        freedom = len(self.cohort) - len(self.strata) - len(self.names)
        return 1.0 if self.family.counts_events else float(sums["squares"]) / max(freedom, 1)

    def estimates(self, floor: int, is_robust: bool, fit: tuple[Array, Sums]) -> Estimates:
        """Of a fit under the slight ridge, less those that rest on few patients."""
        fewest = min(
            [self.cohort.size, *map(self.cohort.patients_among, self.family.sides(self.y))]
        )
        if fewest < max(floor, 1) or self.cohort.size < PATIENTS_FOR_A_TERM * len(self.names):
            return {}
        (beta, sums), reach = fit, reach_of(self.powers)
        inverse = inverse_of(sums["information"] + np.diag(SLIGHT * reach**2))
        is_known = inverse.diagonal() ** 0.5 * reach < FLAT
        covariance = inverse * self.dispersion(sums)
        if is_robust:
            covariance = inverse @ self.sums(beta, True)["scores"] @ inverse
        scarce = {*self.scarce(max(floor, 1), 0)}
        held = variables_by_column(self.cohort.formula, self.levels, every_level=True)
        references = [held[name] for name in scarce - {*self.names}]  # which all are set against
        scarce |= {name for name, variables in held.items() if variables in references}
        return {
            name: (float(f"{value:.4g}"), float(f"{error:.3g}"))
            for name, value, error, shown in zip(
                self.names, beta, covariance.diagonal().clip(0) ** 0.5, is_known, strict=True
            )
            if shown and error > 0 and name not in scarce
        }

    def scarce(self, floor: int, least: int) -> Iterator[str]:
        """The columns of 0 and 1 in which some cell by the outcome has from `least` to few."""
        sides = self.family.sides(self.y) or [np.ones(len(self.y), bool)]
        for name, has in self._indicators.items():
            cells = (self.cohort.patients_among(h & side) for h in (has, ~has) for side in sides)
            if any(least <= cell < floor for cell in cells):
                yield name

    @cached_property
    def _indicators(self) -> dict[str, Array]:
        columns = columns_of(self.cohort, self.levels, {}, every_level=True)
        return {name: v == 1 for name, v in columns if ((v == 0) | (v == 1)).all()}


def reach_of(powers: Array) -> Array:
    """How far each column's values lie from their mean where they do differ, as 1 for a flag."""
    return np.where(powers[0] > 0, np.sqrt(powers[1] / powers[0].clip(1e-300)), 1.0)


def inverse_of(information: Array) -> Array:
    """Whatever the columns' units."""
    scale = information.diagonal().clip(1e-300) ** -0.5
    unit = np.linalg.pinv(information * scale * scale[:, None], 1e-15, hermitian=True)
    return np.asarray(unit * scale * scale[:, None])
