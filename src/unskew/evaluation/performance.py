"""How a site's answers did on held-out examples, in the terms that a clinic uses."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from unskew.evaluation.rule import Answer
from unskew.metrics import Array
from unskew.metrics.uncertainty import wilson
from unskew.tasks import Task
from unskew.tasks.task import Outcome

RATES = ("sensitivity", "specificity", "ppv", "npv")
COUNTS = ("true_positives", "false_negatives", "false_positives", "true_negatives")
CURVES = ("false_positive_rates", "precisions")
MOST_CURVES = 10
STEPS = np.linspace(0, 1, 51)
BINS, EVENTS_IN_A_BIN = 10, 5


def performance(
    task: Task,
    answer: Answer,
    truth: Array,
    groups: Array,
    trained: Array,
    classes: Sequence[str],
    watched: Collection[int] = (),
) -> dict[str, Any]:
    """`trained` is the truth of the training examples, which says what the commonest answer is.

    The commonest classes get curves, and so do those that are `watched`.
    """
    (predicted, decided), (guess, always) = answer, task.constant(trained, len(classes))
    constant = task.scores(guess.repeat(len(truth), 0), always.repeat(len(truth), 0), truth)
    found = {
        "examples": len(truth),
        "patients": len(np.unique(groups)),
        "scores": task.scores(predicted, decided, truth),
        "always": {"answer": task.texts(always, tuple(classes))[0], **constant},
    }
    if not len(truth) or not np.isfinite(predicted).all():
        return found | {"classes": {}, "reliability": []}
    if task.label_roles:
        last = [*task.outcomes(predicted, truth, classes).values()][-1:]
        return found | {
            "classes": {},
            "reliability": [b for o in last for b in _bins_of(o, groups)],
        }
    if not task.has_classes:
        order = np.array_split(predicted[:, 0].argsort(), min(BINS, len(truth)))
        return found | {
            "classes": {},
            "reliability": [_bin(predicted, truth, groups, r) for r in order],
        }

    held = task.marked(truth, len(classes))
    drawn = {*watched, *np.argsort(-held.sum(0), kind="stable")[:MOST_CURVES]}
    by_class = class_rates(held, task.marked(decided, len(classes)), groups, classes)
    for place in (place for place in drawn if classes[place] in by_class):
        by_class[classes[place]] |= _curves(held[:, place], predicted[:, place])
    bins = np.minimum(predicted * BINS, BINS - 1).astype(int)
    reliability = [_bin(predicted, held, groups, bins == each) for each in np.unique(bins)]
    return found | {"classes": by_class, "reliability": reliability}


def class_rates(held: Array, said: Array, groups: Array, classes: Sequence[str]) -> dict[str, Any]:
    """The counts and rates of each class that some example has or was given."""
    _, groups = np.unique(groups, return_inverse=True)
    return {
        classes[place]: _rates(held[:, place], said[:, place], groups)
        for place in np.flatnonzero(held.any(0) | said.any(0)).tolist()
    }


def worst_class(found: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """From a `performance`, the class that is found least often, and its sensitivity."""
    held = {name: c["sensitivity"] for name, c in found["classes"].items() if c["sensitivity"]}
    return min(held.items(), key=lambda item: item[1]["value"], default=None)


def _rates(held: Array, said: Array, groups: Array) -> dict[str, Any]:
    cells = held & said, held & ~said, ~held & said, ~held & ~said
    among = dict(zip(RATES, (held, ~held, said, ~said), strict=True))
    return {
        **{name: int(cell.sum()) for name, cell in zip(COUNTS, cells, strict=True)},
        **{name: _share((held == said)[rows], groups[rows]) for name, rows in among.items()},
        "referred": _share(said, groups),
    }


def _share(right: Array, groups: Array) -> dict[str, Any] | None:
    """With Wilson's 95% interval, on as many examples as the groups are worth (Kish, 1965)."""
    if not len(right):
        return None
    share = float(right.mean())
    spread = np.square(np.bincount(groups, right - share)).sum() / len(right) ** 2
    worth = min(len(right), share * (1 - share) / spread) if spread else len(np.unique(groups))
    return {
        "value": share,
        "interval": wilson(share, worth),
        "of": len(right),
        "patients": len(np.unique(groups)),
    }


def _curves(held: Array, probabilities: Array) -> dict[str, Any]:
    """The false positive rate and the precision at each of `STEPS` of sensitivity, and AUROC."""
    if held.all() or not held.any():
        return {}
    positives, negatives = (np.sort(probabilities[side]) for side in (held, ~held))
    thresholds = positives[-np.ceil(STEPS * len(positives)).clip(1).astype(int)]
    true, false = (len(side) - side.searchsorted(thresholds) for side in (positives, negatives))
    beaten = [negatives.searchsorted(positives, side) for side in ("left", "right")]
    return {
        "auroc": float(np.mean(beaten) / len(negatives)),
        "false_positive_rates": (false / len(negatives) * (STEPS > 0)).round(4).tolist(),
        "precisions": (true / (true + false)).round(4).tolist(),
    }


def _bin(predicted: Array, truth: Array, groups: Array, chosen: Array) -> dict[str, Any]:
    """`chosen` are some rows, or some cells."""
    patients = len(np.unique(groups[chosen.any(1) if chosen.ndim > 1 else chosen]))
    means = {"predicted": float(predicted[chosen].mean()), "true": float(truth[chosen].mean())}
    return means | {"of": truth[chosen].size, "patients": patients}


def _bins_of(outcome: Outcome, groups: Array) -> Iterator[dict[str, Any]]:
    """With about as many events each, since a bin's are all that it can be judged by."""
    order, events = outcome.probabilities.argsort(), outcome.happened.sum()
    count = int(min(BINS, events // EVENTS_IN_A_BIN))
    before = outcome.happened[order].cumsum() - outcome.happened[order]
    places = np.minimum(before * count // max(events, 1), count - 1)
    for rows in (order[places == place] for place in range(count)):
        said, happened, weights = (values[rows] for values in outcome)
        means = {
            "predicted": float(said.mean()),
            "true": float(np.average(happened, weights=weights)),
        }
        yield means | {"of": len(rows), "patients": len(np.unique(groups[rows][happened == 1]))}
