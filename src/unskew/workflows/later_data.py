"""Later data beside the training data: whether the score has changed, and the inputs drifted."""

from itertools import compress
from typing import Any

import numpy as np

from unskew.data import Examples, appearance, group_numbers
from unskew.evaluation.estimate import TEST, Estimate, estimate, estimate_of
from unskew.evaluation.rule import Rule
from unskew.metrics import Array, metric_key
from unskew.randomness import generator
from unskew.runs.answers_file import best_known, read_answers, read_familiarity
from unskew.runs.trained import StoredRun
from unskew.tasks import TASKS

MOST_COMPARED = 5000


def change_in_score(
    stored: StoredRun, client: str | None, site: str, rule: Rule, outputs: Array, examples: Examples
) -> dict[str, Any] | None:
    """Of `client`'s model at `site`. None without a score then and now under the same rule."""
    metric, then = stored.results["metric"], _in_training(stored, client, site)
    if not (then and len(examples)) or rule.thresholds != stored.rule(client).thresholds:
        return None
    answers, groups = (rule.answer(outputs), None), group_numbers(examples)
    now = estimate(TEST, rule.kind, metric, answers, examples.truth, groups, None)
    if now["score"] is None or then["score"] is None:
        return None
    scores = {"metric": metric, "then": then["score"], "now": now["score"]}
    if metric != "accuracy" and _has_other_classes(stored, site, examples, then["by"]):
        return scores | {"same_classes": False, "change": None, "interval": None}
    change, interval = now["score"] - then["score"], None
    if now["interval"] and (limits := then["interval"] or _like(now, then)):
        # Newcombe's interval of a difference, from those of two independent scores.
        below, above = np.abs(np.subtract(now["interval"], now["score"]))
        under, over = np.abs(np.subtract(limits, then["score"]))
        interval = [change - float(np.hypot(below, over)), change + float(np.hypot(above, under))]
    return scores | {"same_classes": True, "change": change, "interval": interval}


def drift(stored: StoredRun, site: str, examples: Examples) -> dict[str, Any] | None:
    """None where the site's private folder is not at hand, or it had too few examples."""
    known = read_familiarity(stored.folder.client(site)) if site in stored.clients else None
    if known is None or not len(examples):
        return None
    order = generator(0, "drift").permutation(len(examples))
    firsts = order[np.sort(np.unique(group_numbers(examples)[order], return_index=True)[1])]
    described = appearance(examples.take(np.sort(firsts[:MOST_COMPARED])))
    distances, shifts = known.distances(described), known.shifts(described)
    moved = [place for place in np.argsort(-np.abs(shifts)) if shifts[place]]
    names = stored.spec.columns
    return {
        "drifted": bool(moved) or known.are_many_unusual(distances),
        "unusual": float((distances > known.usual).mean()),
        "moved": {names[place]: float(shifts[place]) for place in moved if names},
    }


def _in_training(stored: StoredRun, client: str | None, site: str) -> Estimate | None:
    metric, scores = stored.results["metric"], stored.results["clients"].get(site)
    if not scores or not (own := scores if client else scores["shared"]):
        return None
    return estimate_of({"test": scores["test"], metric_key(metric): None} | own, metric)


def _has_other_classes(stored: StoredRun, site: str, examples: Examples, by: str) -> bool:
    """A mean over other classes says nothing of a change."""
    task = TASKS[stored.spec.task]
    if task.has_masks or not (
        task.has_classes and (answers := read_answers(stored.folder.client(site)))
    ):
        return False
    scored = answers if by == TEST else best_known(answers)
    held = task.marked(examples.truth, len(stored.classes)).any(0)
    then = {name for name, rates in scored["classes"].items() if rates["sensitivity"]}
    return then != set(compress(stored.classes, np.ravel(held)))


def _like(now: Estimate, then: Estimate) -> list[float] | None:
    """For a test score without an interval, today's is scaled to its number of examples."""
    if not (now["interval"] and then["examples"]):
        return None
    half = np.ptp(now["interval"]) / 2 * (now["examples"] / then["examples"]) ** 0.5
    return [float((then["score"] or 0) + side) for side in (-half, half)]
