"""The coordinator's half: Newton's method on the sum of the sites' likelihoods."""

from dataclasses import dataclass

import numpy as np

from unskew.biostatistics.design import column_names
from unskew.biostatistics.families import FAMILIES
from unskew.biostatistics.formula import Formula
from unskew.biostatistics.likelihood import PATIENTS_FOR_A_TERM, inverse_of, reach_of
from unskew.biostatistics.messages import Details, Question, Sites, Sums
from unskew.errors import InputError
from unskew.metrics import Array
from unskew.text import some

CONVERGED, NEAR_ENOUGH = 1e-9, 0.05
"""In standard errors. The second spares the sites of a study by files some trips."""
MOST_STEPS = 30
LONGEST, SHORT = 4.0, 0.3
"""What a step does to the linear predictor. A short one leaves the curvature as it was."""
COLLINEAR = 1e-10
"""The share of a column's variance that the columns before it must leave."""


@dataclass(frozen=True)
class Fit:
    names: list[str]
    estimates: Array
    inverse: Array
    """Of the information."""
    first: Sums
    last: Sums
    details: dict[str, Details]
    questions: int
    distance: float
    """About how far the estimates may be from those on pooled rows, in standard errors."""


def fit(formula: Formula, first: Question, sites: Sites, patients: int, tolerance: float) -> Fit:
    plan, family = first.plan, FAMILIES[first.plan.family]
    names = column_names(formula, plan.levels)
    if patients < PATIENTS_FOR_A_TERM * len(names):
        raise InputError(
            f"{patients} patients are too few for the {len(names)} terms {some(names)}. Use at "
            "most a third as many terms as patients."
        )
    opening, details = sites.ask(first)
    _check_events(opening, names, column_names(formula, plan.levels, every_level=True))
    _check_collinear(opening["information"], opening["powers"][0], names)
    reach = reach_of(opening["powers"]) * family.counts_events  # a parabola is solved in one step
    point, step = inverse_of(opening["information"]) @ opening["gradient"], np.zeros(len(names))
    best = -np.inf
    for questions in range(2, MOST_STEPS):
        sums, _ = sites.ask(Question(plan=plan, point=point.tolist()))
        if sums["likelihood"] < best - 1e-9 * abs(best):
            point = point - (step := step / 2)
            continue
        best, inverse = float(sums["likelihood"]), inverse_of(sums["information"])
        step = inverse @ sums["gradient"]
        length = max(float(step @ sums["gradient"]), 0) ** 0.5
        change = float(np.abs(step * reach).max())
        # The curvature changes by about as much as the predictor does, and half of that is missed.
        # A step changes it most in a rare group, and everywhere by its length over the events.
        in_groups = (step**2 * reach / inverse.diagonal() ** 0.5).max()
        distance = float(in_groups + length**2 / opening["sides"].min(initial=np.inf) ** 0.5) / 2
        if distance < tolerance and change < min(SHORT, 100 * tolerance):
            return Fit(names, point + step, inverse, opening, sums, details, questions, distance)
        if change > SHORT and length < 0.02:
            break
        point = point + (step := step * min(1, LONGEST / change))
    raise _separation(names[int(np.abs(point * reach).argmax())], "tells the outcome")


def _check_events(sums: Sums, names: list[str], every: list[str]) -> None:
    if len(sums["sides"]) and sums["sides"].min() <= len(names):
        raise InputError(
            f"There are too few events for the {len(names)} terms {some(names)}. A model needs "
            "more events than terms, and ten for each are usual. Use fewer terms."
        )
    for name, seen in zip(every, sums["seen"], strict=True):
        if not seen.all() and seen.any(1).all():
            raise _separation(name, "tells the outcome of a group")


def _separation(name: str, how: str) -> InputError:
    return InputError(
        f"{name} {how} without fail, so its ratio would be 0 or infinite. This is called "
        "separation. Join some of its categories, or leave it out."
    )


def _check_collinear(information: Array, squares: Array, names: list[str]) -> None:
    for name in (name for name, each in zip(names, squares, strict=True) if not each > 0):
        raise InputError(
            f"{name} varies within no site that has the outcome, so it cannot be told from the "
            "sites' own intercepts. Leave it out."
        )
    scale = information.diagonal().clip(1e-300) ** -0.5
    unit = information * scale * scale[:, None]
    left = unit.copy()
    for place, name in enumerate(names):
        if left[place, place] < COLLINEAR:
            weights = np.linalg.solve(unit[:place, :place], unit[:place, place])
            others = [names[k] for k in np.flatnonzero(np.abs(weights) > 1e-4)]
            raise InputError(
                f"{name} is collinear: within the sites it follows from {some(others) or 'nothing'}"
                ", so their effects cannot be told apart. Leave one of them out."
            )
        left -= np.outer(left[place], left[place]) / left[place, place]
