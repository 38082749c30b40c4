"""What a reviewer asks of a model: its score by subgroup, its calibration and its net benefit."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from unskew.data import Examples, group_numbers
from unskew.evaluation.estimate import TEST, estimate
from unskew.evaluation.rule import Answer
from unskew.evaluation.usefulness import calibration_line, decision_curve, straight_line
from unskew.metrics import Array
from unskew.names import GAPS, code_of
from unskew.privacy.floor import FEWEST_PATIENTS
from unskew.tasks import Task

MOST_OUTCOMES, MOST_LEVELS = 10, 20
FEWEST_FOR_BANDS = 8
"""Different numbers. With fewer, each is a subgroup."""
Json = dict[str, Any]


def appraisal(
    task: Task, metric: str, answer: Answer, examples: Examples, classes: Sequence[str]
) -> Json:
    """It leaves out whatever fewer than five patients, or events, would stand behind."""
    truth, groups = examples.truth, np.unique(group_numbers(examples), return_inverse=True)[1]
    if not len(truth) or not np.isfinite(answer.predicted).all():
        return {}
    judged: Json = {}
    outcomes = task.outcomes(answer.predicted, truth, classes)
    for name, each in sorted(outcomes.items(), key=lambda item: -item[1].happened.sum()):
        sides = (groups[(each.happened == side) & (each.weights > 0)] for side in (0, 1))
        if len(judged) < MOST_OUTCOMES and min(len(np.unique(s)) for s in sides) >= FEWEST_PATIENTS:
            judged[name] = calibration_line(each, groups) | {
                "decisions": decision_curve(each, groups, FEWEST_PATIENTS),
                "patients": int(groups.max()) + 1,
            }
    if task.is_standardised and groups.max() + 1 >= FEWEST_PATIENTS:
        judged[task.outputs[0]] = straight_line(answer.predicted[:, 0], truth[:, 0], groups)
    subgroups = [
        {"column": column, "level": level, **scored}
        for column, level, rows in _subgroups(examples)
        if (scored := _scored(task, metric, answer, truth, groups, rows))
    ]
    return {"outcomes": judged, "subgroups": subgroups}


def _scored(
    task: Task, metric: str, answer: Answer, truth: Array, groups: Array, rows: Array
) -> Json | None:
    strata = task.strata(truth)
    if task.is_single_label:  # a class of one patient would tell how they fared
        patients = np.bincount(
            np.unique([strata[rows], groups[rows]], axis=1)[0], minlength=strata.max() + 1
        )
        rows = rows & (patients[strata] >= FEWEST_PATIENTS)
        if len(np.unique(strata[rows])) < 2:
            return None
    if len(np.unique(groups[rows])) < FEWEST_PATIENTS:
        return None
    part = Answer(answer.predicted[rows], answer.decided[rows])
    found = estimate(TEST, task, metric, (part, None), truth[rows], groups[rows], None)
    if found["score"] is None:
        return None
    return {"patients": found["groups"], "score": found["score"], "interval": found["interval"]}


def _subgroups(examples: Examples) -> Iterator[tuple[str, str, Array]]:
    every = [dict(each) for each in (() if examples.subgroups is None else examples.subgroups)]
    for asked in {name: 0 for each in every for name in each}:
        texts, codes = np.unique(
            [code_of(each.get(asked, "")) for each in every], return_inverse=True
        )
        spelt = {code_of(text): text for text in sorted({e.get(asked, "") for e in every})[::-1]}
        column, _, cuts = asked.partition("=")
        numbers, is_gap = np.array([*map(_number, texts)]), np.isin(texts, [*GAPS])
        if cuts or np.isfinite(numbers).sum() >= FEWEST_FOR_BANDS:
            yield from ((column, *band) for band in _bands(numbers[codes], cuts))
        elif len(texts) <= MOST_LEVELS:
            yield from (
                (column, spelt[texts[k]].strip(), codes == k) for k in np.flatnonzero(~is_gap)
            )


def _bands(values: Array, given: str) -> Iterator[tuple[str, Array]]:
    """By default there are three of about equal size, between round numbers."""
    if given:
        cuts = [*map(_number, given.split(","))]
    else:
        cuts = [float(f"{cut:.2g}") for cut in np.nanquantile(values, [1 / 3, 2 / 3])]
    ends = [-np.inf, *sorted({*cuts}), np.inf]
    for low, high in pairwise(ends):
        words = [f"from {low:g}"] * (low > -np.inf) + [f"below {high:g}"] * (high < np.inf)
        yield ", ".join(words), (low <= values) & (values < high)


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.nan
