"""How a site's answers did on its test examples, in the terms that a clinic uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unskew.answers.rule import Answer, Rule
from unskew.objectives import Array
from unskew.uncertainty import NORMAL_95

RATES = ("sensitivity", "specificity", "ppv", "npv")
COUNTS = ("true_positives", "false_negatives", "false_positives", "true_negatives")
CURVES = ("false_positive_rates", "precisions")
MOST_CURVES = 10
STEPS = np.linspace(0, 1, 51)
BINS = 10


def performance(
    rule: Rule, answer: Answer, truth: Array, groups: Array, trained: Array, classes: Sequence[str]
) -> dict[str, Any]:
    """`trained` is the truth of the training examples, which says what the commonest answer is."""
    objective, (predicted, decided) = rule.objective, answer
    if rule.task == "classification":
        commonest = np.bincount(trained, minlength=len(classes)).argmax()
        guess = np.eye(len(classes))[[commonest]]
    else:
        guess = trained.mean(0, keepdims=True)
    always = objective.decided(guess - 0.5 * (rule.task != "regression"))
    constant = objective.scores(guess.repeat(len(truth), 0), always.repeat(len(truth), 0), truth)
    found = {
        "examples": len(truth),
        "scores": objective.scores(predicted, decided, truth),
        "always": {"answer": objective.texts(always, tuple(classes))[0], **constant},
    }
    if not len(truth) or not np.isfinite(predicted).all():
        return found | {"classes": {}, "reliability": []}
    if rule.task == "regression":
        order = np.array_split(predicted[:, 0].argsort(), min(BINS, len(truth)))
        return found | {"classes": {}, "reliability": [_bin(predicted[r], truth[r]) for r in order]}

    held, said = (objective.marked(each, len(classes)) for each in (truth, decided))
    _, groups = np.unique(groups, return_inverse=True)
    drawn = {*rule.thresholds, *np.argsort(-held.sum(0), kind="stable")[:MOST_CURVES]}
    by_class = {
        classes[place]: _rates(held[:, place], said[:, place], groups)
        | (_curves(held[:, place], predicted[:, place]) if place in drawn else {})
        for place in np.flatnonzero(held.any(0) | said.any(0)).tolist()
    }
    bins = np.minimum(predicted * BINS, BINS - 1).astype(int)
    reliability = [_bin(predicted[bins == each], held[bins == each]) for each in np.unique(bins)]
    return found | {"classes": by_class, "reliability": reliability}


def _rates(held: Array, said: Array, groups: Array) -> dict[str, Any]:
    cells = held & said, held & ~said, ~held & said, ~held & ~said
    among = dict(zip(RATES, (held, ~held, said, ~said), strict=True))
    return {name: int(cell.sum()) for name, cell in zip(COUNTS, cells, strict=True)} | {
        name: _share((held == said)[rows], groups[rows]) for name, rows in among.items()
    }


def _share(right: Array, groups: Array) -> dict[str, Any] | None:
    """With Wilson's 95% interval, on as many examples as the groups are worth (Kish, 1965)."""
    if not len(right):
        return None
    share, z = float(right.mean()), NORMAL_95
    spread = np.square(np.bincount(groups, right - share)).sum() / len(right) ** 2
    worth = min(len(right), share * (1 - share) / spread) if spread else len(np.unique(groups))
    centre = (share + z**2 / 2 / worth) / (1 + z**2 / worth)
    half = z * (share * (1 - share) / worth + (z / 2 / worth) ** 2) ** 0.5 / (1 + z**2 / worth)
    interval = [max(0.0, float(centre - half)), min(1.0, float(centre + half))]
    return {"value": share, "interval": interval, "of": len(right)}


def _curves(held: Array, probabilities: Array) -> dict[str, list[float]]:
    """At each of `STEPS` of sensitivity, the false positive rate and the precision."""
    if held.all() or not held.any():
        return {}
    positives, negatives = (np.sort(probabilities[side]) for side in (held, ~held))
    thresholds = positives[-np.ceil(STEPS * len(positives)).clip(1).astype(int)]
    true, false = (len(side) - side.searchsorted(thresholds) for side in (positives, negatives))
    return {
        "false_positive_rates": (false / len(negatives) * (STEPS > 0)).round(4).tolist(),
        "precisions": (true / (true + false)).round(4).tolist(),
    }


def _bin(predicted: Array, truth: Array) -> dict[str, Any]:
    return {"predicted": float(predicted.mean()), "true": float(truth.mean()), "of": truth.size}
