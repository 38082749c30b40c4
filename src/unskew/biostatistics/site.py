"""A site's half of a regression: what it says of its cohort, and its sums at each point."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from unskew.biostatistics import curves
from unskew.biostatistics.cohort import Cohort
from unskew.biostatistics.design import Levels, columns_of, knots_of, ordered, variables_by_column
from unskew.biostatistics.expressions import Categories
from unskew.biostatistics.families import FAMILIES
from unskew.biostatistics.likelihood import PATIENTS_FOR_A_TERM, SLIGHT, WEAK, Likelihood
from unskew.biostatistics.messages import Description, Details, Estimates, Plan, Question, Sums
from unskew.biostatistics.options import RegressionOptions
from unskew.biostatistics.planning import described, event_of, first_levels, usual_family
from unskew.biostatistics.table_one import counts_of, mean_of, off_the_usual, outline_of
from unskew.errors import InputError
from unskew.metrics import Array
from unskew.names import code_of
from unskew.text import some

MOST_LEVELS = 100
_MERGE = "Join it with another category or leave the term out, or lower --min-count."


@dataclass
class Site:
    name: str
    cohort: Cohort
    options: RegressionOptions
    floor: int
    is_real: bool = False
    """Otherwise all the data is on one machine, and only what is published needs the floor."""
    is_masked: bool = True
    _model: tuple[Plan, Likelihood] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if 0 < self.cohort.size < self.floor:
            raise InputError(
                f"{self.name} has only {self.cohort.size} patients without a gap, which is below "
                f"--min-count {self.floor}. Leave that site out, or lower it."
            )
        for name, levels in self._levels.items():
            if len(levels) > MOST_LEVELS:
                raise InputError(
                    f"{name} has {len(levels):,} categories, and the most is {MOST_LEVELS}."
                )

    def describe(self) -> Description:
        cohort, floor, is_open = self.cohort, self.floor, not self.is_real
        variables = [*described(cohort.formula), *cohort.formula.compared] if len(cohort) else []
        outlines = {
            v.name: outline_of(cohort, cohort.values[v.name], floor, is_open) for v in variables
        }
        return Description(
            floor=floor,
            rows=len(cohort),
            patients=cohort.size,
            lost=None if 0 < cohort.lost < floor else cohort.lost,
            variables=outlines,
            varied={n: min(c, floor) for n, c in self._differing.items() if is_open or c >= floor},
            thin=sorted(self._thin),
            estimates=self._first_estimates() if self.is_real and len(cohort) else {},
        )

    def answer(self, question: Question) -> tuple[Sums, Details | None]:
        plan, point = question.plan, np.array(question.point)
        if not (self._model and self._model[0] == plan):
            self._model = plan, self._checked_model(plan)
        model = self._model[1]
        if question.precision is None:
            return model.sums(point, plan.is_robust), None
        fit = model.best(point, np.zeros(len(point)), SLIGHT)
        estimates = model.estimates(self.floor, plan.is_robust, fit)
        beta, sums = fit
        if any(question.precision) or len(estimates) < len(point):
            beta, sums = model.best(point, np.array(question.precision), WEAK)
        # Where this site's parabola points, as a gradient at zero.
        sums = {
            "information": sums["information"],
            "gradient": sums["gradient"] + sums["information"] @ beta,
        }
        for_total, for_anyone = self._intervals(plan)
        sums["intervals"] = for_total if self.is_masked else for_anyone
        return sums | self._first_sums(plan, model), self._details(plan, estimates, for_anyone)

    @cached_property
    def _levels(self) -> dict[str, list[str]]:
        return {
            v.name: ordered(values.levels, first_levels(v, self.options))
            for v in self.cohort.formula.predictors
            if isinstance(values := self.cohort.values[v.name], Categories)
        }

    @cached_property
    def _differing(self) -> dict[str, int]:
        """A sum with a column in which one patient differs from the rest is that patient's."""
        columns = columns_of(self.cohort, self._levels, {}, True) if len(self.cohort) else ()
        return {n.casefold(): self.cohort.patients_among(off_the_usual(v)) for n, v in columns}

    @cached_property
    def _thin(self) -> set[str]:
        held = variables_by_column(self.cohort.formula, self._levels, every_level=True)
        few = (each for each in held if 0 < self._differing.get(each.casefold(), 0) < self.floor)
        return {name for column in few for name in held[column]}

    def _outcome(self, family: str, event: str | None) -> Array:
        outcome = self.cohort.formula.outcome
        if event is not None:
            return Categories.of(self.cohort.values[outcome.name]).has(event).astype(float)
        y = self.cohort.numbers(outcome) if len(self.cohort) else np.zeros(0)
        if family == "poisson" and ((y < 0) | (y % 1 > 0)).any():
            raise InputError(
                f"At {self.name}, {outcome.name} is no count, as Poisson regression needs."
            )
        return y

    def _first_estimates(self) -> Estimates:
        cohort, formula = self.cohort, self.cohort.formula
        outline = outline_of(cohort, cohort.values[formula.outcome.name], 1, True)
        values = ordered([*outline.levels], formula.outcome.order) if outline.levels else None
        family = self.options.family or usual_family(formula, values)
        knots = {v.name: knots_of(v, cohort.numbers(v)) for v in formula.predictors if v.freedom}
        is_unsure = any(not (np.diff(each) > 0).all() for each in knots.values())
        if family == "linear" or is_unsure or (family == "logistic" and len(values or ()) != 2):
            return {}
        y = self._outcome(family, event_of(formula, values or ()) if family == "logistic" else None)
        model = Likelihood(cohort, FAMILIES[family], y, self._levels, knots)
        zeros = np.zeros(len(model.names))
        fit = model.best(zeros, zeros, SLIGHT)
        estimates = self._without(model.estimates(self.floor, False, fit), self._levels, ())
        # Exact ones, taken from the total, would leave the part of another site's few patients.
        errors = {name: 2 ** (round(2 * np.log2(e)) / 2) for name, (_, e) in estimates.items()}
        return {name: (round(estimates[name][0] / e) * e, e) for name, e in errors.items()}

    def _without(self, estimates: Estimates, levels: Levels, withheld: Iterable[str]) -> Estimates:
        held = variables_by_column(self.cohort.formula, levels, every_level=False)
        hidden = {*self._thin, *withheld}
        return {name: each for name, each in estimates.items() if not held[name] & hidden}

    def _checked_model(self, plan: Plan) -> Likelihood:
        cohort, floor = self.cohort, self.floor
        for name, levels in (plan.counted | plan.levels).items():
            known = {*map(code_of, levels)}
            if rare := [
                v for v in Categories.of(cohort.values[name]).levels if code_of(v) not in known
            ]:
                raise InputError(
                    f"At {self.name}, {name} is {some(rare)} for fewer than {floor} patients, and "
                    f"no site has more. Check its spelling. {_MERGE}"
                )
        covered = {name for name, count in plan.varied.items() if self.is_masked and count >= floor}
        few = (name for name, count in self._differing.items() if 0 < count < floor)
        for name in (name for name in few if name not in covered):
            raise InputError(
                f"At {self.name}, {name} singles out fewer than {floor} patients. {_MERGE}"
            )
        y = self._outcome(plan.family, plan.event)
        model = Likelihood(cohort, FAMILIES[plan.family], y, plan.levels, plan.knots)
        if not self.is_masked and floor > 1:
            self._check_alone(model)
        return model

    def _check_alone(self, model: Likelihood) -> None:
        cohort, unmasked = self.cohort, "Sums are masked only among three or more sites"
        if 0 < cohort.size < PATIENTS_FOR_A_TERM * len(model.names):
            raise InputError(
                f"{unmasked}, and {self.name} has only {cohort.size} patients for "
                f"{len(model.names)} terms. Use at most a third as many terms."
            )
        is_rare = any(
            0 < cohort.patients_among(s) < self.floor for s in model.family.sides(model.y)
        )
        for name in [cohort.formula.outcome.name] if is_rare else model.scarce(self.floor, 1):
            raise InputError(
                f"{unmasked}, and at {self.name} those of {name} would tell a count of fewer than "
                f"{self.floor} patients by the outcome. {_MERGE}"
            )

    def _first_sums(self, plan: Plan, model: Likelihood) -> Sums:
        cohort, sides = self.cohort, model.family.sides(model.y)
        counts = [
            [*counts_of(cohort.values[n], levels).values()] for n, levels in plan.counted.items()
        ]
        shown = [
            count * (level not in plan.hidden[name].get("", ()))
            for (name, levels), each in zip(plan.counted.items(), counts, strict=True)
            for level, count in zip(levels, each, strict=True)
        ]
        # Whether the groups of each column, with it and without, have each kind of outcome.
        seen = [
            [[(group & side).any() for side in sides] for group in (values != 0, values != 1)]
            for _, values in columns_of(cohort, plan.levels, {}, True)
        ]
        sums = {
            "powers": model.powers,
            "strata": len(cohort.strata()),
            "sides": [*map(cohort.patients_among, sides)],
            "seen": seen,
            "counts": shown,
        }
        return {name: np.array(value, float) for name, value in sums.items()}

    def _intervals(self, plan: Plan) -> tuple[Array, Array]:
        """The counts of the survival curve, for the masked total and for anyone."""
        cohort, formula = self.cohort, self.cohort.formula
        if not (formula.times and len(cohort)):
            return np.zeros((2, len(plan.times))), np.zeros((2, len(plan.times)))
        times, events = [*map(cohort.numbers, formula.times)], cohort.numbers(formula.outcome) == 1
        counts = curves.interval_counts(times, events, plan.times)
        patients = [cohort.patients_among(events & (times[-1] <= t)) for t in (*plan.times, np.inf)]
        alone = curves.floored(counts, patients, self.floor)
        if self.is_real and self.floor > 1:
            counts = curves.rounded(counts, self.floor, int(cohort.hashes().sum()) % self.floor)
        return counts, alone

    def _details(self, plan: Plan, estimates: Estimates, intervals: Array) -> Details:
        cohort = self.cohort
        numbers = [
            v for v in described(cohort.formula) if v.name not in plan.counted and len(cohort)
        ]

        def shown(name: str, levels: list[str]) -> dict[str, int]:
            """Whatever the plan says, no small count leaves."""
            values, hidden = (
                Categories.of(cohort.values[name]),
                plan.hidden[name].get(self.name, ()),
            )
            small = [v for v in levels if 0 < cohort.patients_among(values.has(v)) < self.floor]
            return counts_of(values, [v for v in levels if v not in (*hidden, *small)])

        return Details(
            estimates=self._without(estimates, plan.levels, plan.withheld.get(self.name, ())),
            means={
                v.name: m for v in numbers if (m := mean_of(cohort, cohort.numbers(v), self.floor))
            },
            counts={name: shown(name, levels) for name, levels in plan.counted.items()},
            curve=curves.curve_of(intervals, plan.times, max(cohort.size, 1), self.floor),
        )
