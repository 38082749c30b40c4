"""A site's headline: its score with an interval, beside training alone and a constant answer."""

from collections.abc import Mapping
from typing import Any, Literal, cast

import numpy as np
from typing_extensions import TypedDict

from unskew.evaluation.rule import Answer, is_one_class
from unskew.metrics import Array, metric_key
from unskew.metrics.uncertainty import (
    gain_interval,
    score_interval,
)
from unskew.tasks import Task

CROSS_VALIDATION, TEST = "cross-validation", "test"


class Estimate(TypedDict):
    """The run's metric at one site, as well as its data can tell. Intervals are of 95%."""

    by: Literal["cross-validation", "test"]
    examples: int
    """The number that were scored."""
    groups: int
    """The number of patients or other groups among them. An example without a group is one."""
    score: float | None
    interval: list[float] | None
    constant: float | None
    """The score of always giving the commonest answer."""
    alone: float | None
    """The score of the closed form from this site's data alone. None for a trained method."""
    gain_interval: list[float] | None
    """Of `score` less `alone`."""


def estimate(
    by: Any,
    task: Task,
    metric: str,
    answers: tuple[Answer, Answer | None],
    truth: Array,
    groups: Array,
    constant: float | None,
) -> Estimate:
    """`answers` are those of the site's model, and of the one that it would have had alone."""
    key = metric_key(metric)
    score, alone = (each and task.scores(*each, truth, key)[key] for each in answers)
    if (metric == "balanced-accuracy" and is_one_class(truth)) or not task.is_scorable(
        truth, groups
    ):
        score = alone = constant = None
    tested = [
        None if value is None or each is None else task.tested(metric, *each, truth, groups)
        for each, value in zip(answers, (score, alone), strict=True)
    ]
    interval = gain = None
    if score is not None and tested[0]:
        interval = score_interval(metric, score, tested[0], refitted=by == CROSS_VALIDATION)
    if score is not None and alone is not None and tested[0] and tested[1]:
        gain = gain_interval(metric, score - alone, tested[0], tested[1])
    return {
        "by": by,
        "examples": len(truth),
        "groups": len(np.unique(groups)),
        "score": score,
        "interval": interval,
        "constant": constant,
        "alone": alone,
        "gain_interval": gain,
    }


def estimate_of(scores: Mapping[str, Any], metric: str) -> Estimate:
    """From a site's scores in results.json. Where they hold none, it is the bare test score."""
    lacking = dict.fromkeys(["interval", "constant", "alone", "gain_interval"])
    tested = {"by": TEST, "examples": scores["test"], "groups": scores["test"], **lacking}
    return cast(Estimate, scores.get("estimate") or tested | {"score": scores[metric_key(metric)]})


def beats_a_constant(found: Estimate) -> bool:
    """Beyond chance, where there is an interval to tell that by."""
    low = found["interval"][0] if found["interval"] else found["score"]
    return low is None or found["constant"] is None or low > found["constant"]
