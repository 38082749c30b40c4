"""What a reader must know before trusting a finished run's scores."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from unskew.evaluation.estimate import CROSS_VALIDATION, beats_a_constant
from unskew.metrics import Cells, metric_key
from unskew.tasks import TASKS
from unskew.text import some

Json = Mapping[str, Any]

FEWEST_OF_A_CLASS = 3
RARE_SHARE = 0.1
"""A smaller share of rare classes can hardly move a mean over classes."""
MEANS_OVER_CLASSES = {"balanced-accuracy": "balanced accuracy", "auroc": "AUROC"}
FAR_ABOVE_A_GUESS = 2
"""Times the cross-entropy of giving every class the same probability."""


def weak_spots(
    results: Json, members: Sequence[str], confusions: Mapping[str, Cells]
) -> dict[str, Any]:
    """The last keys of `Results`. `members` are those of run.json."""
    left_out = {
        metric: _left_out(results, metric, members) for metric in TASKS[results["task"]].shown
    }
    rare, withheld = [], []
    for name, cells in confusions.items():
        sizes: Counter[int] = Counter()
        for true, _, count in cells:
            sizes[true] += count
        if lacking := uncounted(results, name, cells):
            # Each example that the matrix lacks may be the only one of its class.
            unseen = min(lacking, len(_scores(results)[name]["confusion"]) - len(sizes))
            withheld += [name] * _has_rare([*sizes.values(), *[1] * unseen])
        else:
            rare += [name] * _has_rare(list(sizes.values()))
    return {
        "left_out": {metric: figures for metric, figures in left_out.items() if figures},
        "rare_test_classes": rare,
        **({"withheld_test_classes": withheld} if withheld else {}),
    }


def uncounted(results: Json, name: str, cells: Cells) -> int:
    """The number of a site's test examples that its confusion matrix lacks."""
    return _tested(_scores(results)[name]) - sum(count for *_, count in cells)


def score_warnings(results: Json, history: Sequence[Json], classes: int) -> dict[str, str]:
    """A plain sentence for each kind of trouble. Only validation data leads to advice."""
    found, metric, task = {}, results["metric"], TASKS[results["task"]]
    defined = task.always_defined
    scored = _scores(results)
    tested = [name for name, scores in scored.items() if _tested(scores)]
    if broken := [name for name in tested if defined and scored[name][defined] is None]:
        found["not finite"] = (
            f"The model's outputs are not finite on test data of {some(broken)}, so there is no "
            "score for that data."
        )
    shared = {name: scored[name].get("shared") for name in tested if defined}
    if broken := [name for name, scores in shared.items() if scores and scores[defined] is None]:
        found["shared not finite"] = (
            f"The shared model's outputs are not finite on test data of {some(broken)}, so it has "
            "no score for that data."
        )
    figures = results["left_out"].get(metric_key(metric), {})
    if lacking := sorted({name for names in figures.values() for name in names}):
        found["left out"] = (
            f"There is no test {metric} for {some(lacking)}, so the means of test scores cover "
            "only the other sites."
        )
    estimates = {name: s["estimate"] for name, s in results["clients"].items() if s.get("estimate")}
    if useless := [name for name, each in estimates.items() if not beats_a_constant(each)]:
        found["constant"] = (
            f"At {some(useless)}, the model does not beat a constant answer beyond chance. Do not "
            "use it there until more examples show that it does."
        )
    useful = {name: each for name, each in estimates.items() if name not in useless}
    lags = [_lags(each, shared.get(name), metric) for name, each in useful.items()]
    if history and lags and all(lags):
        found["shared constant"] = (
            "The shared model is hardly better than a constant answer, though the sites' own are. "
            "Predict with --site, and give a new site labels."
        )
    folded = {name for name, each in estimates.items() if each["by"] == CROSS_VALIDATION}
    if task.is_single_label and classes > 1:
        found |= _scarce_classes(results, [name for name in tested if name not in folded])
    # The last round's, and that of the models which were kept.
    losses = [record["validation_loss"] or 0.0 for record in [*history[-1:], results]]
    if (
        task.is_single_label
        and history
        and classes > 1
        and max(losses) > FAR_ABOVE_A_GUESS * math.log(classes)
    ):
        found["divergence"] = (
            f"The validation loss of {results['method']} ended at {max(losses):.3g}, far above the "
            f"{math.log(classes):.3g} of a uniform guess, so training was unstable or overfitted. "
            "Try a lower --lr."
        )
    return found


def _left_out(results: Json, metric: str, members: Sequence[str]) -> dict[str, list[str]]:
    own = {name: results["clients"].get(name, {}) for name in [*members, *results["clients"]]}
    shared = {name: scores.get("shared") or {} for name, scores in own.items()}
    sources = {"own": own, "worst": own, "shared": shared, "unseen": results["held_out"]}
    lacking = {
        figure: [name for name, scores in source.items() if scores.get(metric) is None]
        for figure, source in sources.items()
        if results[metric][figure] is not None
    }
    return {figure: names for figure, names in lacking.items() if names}


def _lags(own: Json, shared: Json | None, metric: str) -> bool:
    """Whether the shared model has under a fifth of the own one's lead on a constant answer."""
    score, constant = (shared or {}).get(metric_key(metric)), own["constant"]
    if score is None or constant is None or own["score"] is None:
        return False
    return bool(score - constant < (own["score"] - constant) / 5)


def _scarce_classes(results: Json, sites: Sequence[str]) -> dict[str, str]:
    """Of the `sites` that are judged by their test split."""
    found, scored = {}, _scores(results)
    # Only a single class leaves AUROC undefined beside an accuracy, whatever counts are withheld.
    for name in (name for name in sites if name in results["clients"]):
        if scored[name]["auroc"] is None and scored[name]["accuracy"] is not None:
            found[f"one class at {name}"] = (
                f"{some([name])} is tested on one class, so its scores and its confidence say "
                "little."
            )
    if metric := MEANS_OVER_CLASSES.get(results["metric"]):
        if rare := [name for name in results["rare_test_classes"] if name in sites]:
            found["rare classes"] = (
                f"The test {metric} of {some(rare)} rests on classes with only one or two test "
                "examples, so a single example can move it by many points."
            )
        if withheld := [name for name in results.get("withheld_test_classes", ()) if name in sites]:
            found["withheld classes"] = (
                f"The test {metric} of {some(withheld)} may leave out classes with very few test "
                "examples, whose counts were withheld."
            )
    return found


def _scores(results: Json) -> dict[str, Json]:
    return {**results["clients"], **results["held_out"]}


def _tested(scores: Json) -> int:
    return int(scores.get("test", scores.get("examples", 0)))


def _has_rare(sizes: Sequence[int]) -> bool:
    rare = sum(size < FEWEST_OF_A_CLASS for size in sizes)
    return bool(rare) and rare / len(sizes) >= RARE_SHARE
