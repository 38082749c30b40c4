"""The tables and curves of a reproduction, from the comparisons in its folder."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unskew.analysis.summary import Estimate, draws_with, explain_partial, over_seeds
from unskew.metrics import PARTIAL, mean_of_defined
from unskew.reporting.stored import Json, StoredComparison, site_scores
from unskew.reporting.wording import PAIRED, PLUS_MINUS, metric_name, with_interval

Published = Mapping[str, str | Mapping[str, str]]
ABSENT = "-"
BRACKETS = "A spread in brackets is as its authors gave it."


def table_of(
    title: str, comparison: StoredComparison, published: Published, per_client: bool
) -> Json:
    """A published figure always stands in a column or row that says so."""
    metric = _published_metric(comparison)
    scores, rows = comparison.scores(metric), []
    clients = [*dict.fromkeys(c for run in comparison.runs for c in run.results["clients"])]
    planned = {c: len(draws_with(c, comparison.planned)) for c in clients if per_client}
    for method, mine in scores.items():
        theirs = published.get(method, {})
        given = {"mean": theirs} if isinstance(theirs, str) else theirs
        # A published spread is not our interval, so it does not follow a ±.
        cells = {key: re.sub(r"\s*±\s*([\w.]+)", r" (\1)", cell) for key, cell in given.items()}
        own = site_scores(comparison.methods.get(method, []), metric)
        ours = [_cell(over_seeds(own[c]), len(own[c]) < runs) for c, runs in planned.items()]
        ours += [_cell(mine["own"], "own" in mine["partial"]), str(mine["seeds"])]
        if not per_client:
            rows.append([method, cells.get("mean", ABSENT), *ours])
            continue
        rows.append([method, "measured", *ours])
        if cells:
            # A mean over sites that were not measured would not compare.
            mean = cells.get("mean", ABSENT) if cells.keys() <= {*clients, "mean"} else ABSENT
            figures = [cells.get(client, ABSENT) for client in clients]
            rows.append([method, "published", *figures, mean, ABSENT])
    middle = ["figure", *clients, "mean"] if per_client else ["published", "measured"]
    text = "".join(cell for row in rows for cell in row[1:])
    notes = [
        note
        for sign, note in {"±": f"{PLUS_MINUS} {PAIRED}", "(": BRACKETS}.items()
        if sign in text
    ]
    notes += [f"{PARTIAL} {sentence}" for sentence in explain_partial(scores, ["own"])]
    return {
        "title": f"{title}: test {metric_name(metric)} in % on {data_of(comparison)}",
        "columns": ["method", *middle, "seeds"],
        "rows": rows,
        "note": " ".join(notes),
    }


def scores_of(title: str, comparison: StoredComparison, kinds: Sequence[str]) -> Json:
    """Each method's scores, and its lead on the best baseline."""
    summary = comparison.summary
    methods, best = summary["methods"], summary["best_baseline"]
    rows = [
        [
            method,
            *(with_interval(scores[kind], kind in scores["partial"]) for kind in kinds),
            with_interval(scores["difference"], "own" in scores["partial"], "+"),
            scores["chosen"],
        ]
        for method, scores in methods.items()
    ]
    notes = [PLUS_MINUS, PAIRED, *(f"{PARTIAL} {each}" for each in explain_partial(methods, kinds))]
    return {
        "title": f"{title}: test {metric_name(summary['metric'])} in % on {data_of(comparison)}",
        "columns": ["method", *kinds, f"vs {best or 'a baseline'}", "tuned"],
        "rows": rows,
        "note": " ".join(notes),
    }


def data_of(*comparisons: StoredComparison) -> str:
    """What the runs say they read, which tells rendered or swapped-in data from the official."""
    read = [run.manifest["data"] for each in comparisons for run in each.runs]
    names = {data["benchmark"] or Path(data["source"] or "your own data").name for data in read}
    return ", ".join(sorted(names))


def curves_of(name: str, comparisons: Mapping[str, StoredComparison], key: str) -> list[Json]:
    """One figure with a line per method or, for a sweep, one per method with a line per value."""
    figures: dict[str, Json] = defaultdict(dict)
    for label, comparison in comparisons.items():
        for method, runs in comparison.methods.items():
            # Under several hold-outs, tuning may choose different numbers of rounds.
            rounds = zip(*(run.history for run in runs), strict=False)
            means = {same[0]["round"]: mean_of_defined(r[key] for r in same) for same in rounds}
            title, line = (f"{name} of {method}", label) if len(comparisons) > 1 else (name, method)
            figures[title][line + PARTIAL * (len(runs) < len(comparison.planned))] = _series(means)
            loss = runs[0].task.loss_name.replace("_", "-")
            quantity = metric_name(comparison.summary["metric"]) if key == "validation" else loss
    return [
        {"title": title, "x_label": "round", "y_label": f"validation {quantity}", "series": series}
        for title, series in figures.items()
    ]


def sweep_of(
    name: str, comparisons: Mapping[str, StoredComparison], setting: str, values: Sequence[Any]
) -> Json:
    """Means that lack something form a marked series of their own."""
    metric = _published_metric(*comparisons.values())
    means: dict[str, dict[Any, float | None]] = defaultdict(dict)
    for value, comparison in zip(values, comparisons.values(), strict=True):
        for method, scores in comparison.scores(metric).items():
            if own := scores["own"]:
                means[method + PARTIAL * ("own" in scores["partial"])][value] = own["mean"]
    series = {method: _series(points) for method, points in means.items()}
    y_label = f"test {metric_name(metric)}"
    return {"title": name, "x_label": setting, "y_label": y_label, "series": series}


def _published_metric(*comparisons: StoredComparison) -> str:
    """The paper reports accuracy, whatever metric chose the models. Not every task has one."""
    runs = (run for each in comparisons for run in each.runs)
    others = (run.config["metric"] for run in runs if "accuracy" not in run.task.choices)
    return next(others, "accuracy")


def _series(points: Mapping[Any, float | None]) -> dict[str, list[Any]]:
    defined = {x: y for x, y in points.items() if y is not None}
    return {"x": list(defined), "y": list(defined.values())}


def _cell(estimate: Estimate | None, partial: bool) -> str:
    return with_interval(estimate, partial, decimals=2) if estimate else ABSENT
