"""The tables and curves of a reproduction, from the comparisons in its folder."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unskew.analysis.summary import (
    Draw,
    Estimate,
    MethodScores,
    draws_with,
    explain_partial,
    figures_of,
    over_seeds,
    summarise,
)
from unskew.metrics import PARTIAL, mean_of_defined
from unskew.reporting.wording import PAIRED, PLUS_MINUS, bracketed, metric_name, with_interval
from unskew.runs.folder import COMPARISON, RunFolder
from unskew.runs.results_file import read_scores
from unskew.runs.storage import read_json

Published = Mapping[str, str | Mapping[str, str]]
ABSENT = "-"
BRACKETS = "A spread in brackets is as its authors gave it."


def table_of(title: str, folder: Path, published: Published, per_client: bool) -> dict[str, Any]:
    """A published figure always stands in a column or row that says so."""
    scores, by_client = _accuracies(folder), _client_accuracies(folder) if per_client else {}
    clients, rows = list(by_client), []
    for method, mine in scores.items():
        theirs = published.get(method, {})
        given = {"mean": theirs} if isinstance(theirs, str) else theirs
        cells = {key: bracketed(cell) for key, cell in given.items()}
        ours = [by_client[client].get(method, ABSENT) for client in clients]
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
    notes = [note for sign, note in {"±": PLUS_MINUS, "(": BRACKETS}.items() if sign in text]
    notes += [f"{PARTIAL} {sentence}" for sentence in explain_partial(scores, ["own"])]
    return {
        "title": f"{title}: test accuracy in % on {data_of(folder)}",
        "columns": ["method", *middle, "seeds"],
        "rows": rows,
        "note": " ".join(notes),
    }


def scores_of(title: str, folder: Path, kinds: Sequence[str]) -> dict[str, Any]:
    """Each method's scores, and its lead on the best baseline."""
    summary = read_json(folder / COMPARISON)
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
        "title": f"{title}: test {metric_name(summary['metric'])} in % on {data_of(folder)}",
        "columns": ["method", *kinds, f"vs {best or 'a baseline'}", "tuned"],
        "rows": rows,
        "note": " ".join(notes),
    }


def data_of(*folders: Path) -> str:
    """What the runs say they read, which tells rendered or swapped-in data from the official."""
    read = [run["folder"].read_manifest()["data"] for folder in folders for run in _runs(folder)]
    names = {data["benchmark"] or Path(data["source"] or "your own data").name for data in read}
    return ", ".join(sorted(names))


def curves_of(name: str, folders: Mapping[str, Path], key: str) -> list[dict[str, Any]]:
    """One figure with a line per method or, for a sweep, one per method with a line per value."""
    figures: dict[str, dict[str, Any]] = defaultdict(dict)
    for label, folder in folders.items():
        listing, histories = read_json(folder / COMPARISON), defaultdict(list)
        for run in _runs(folder):
            histories[run["method"]].append(run["folder"].read_history())
        for method, mine in histories.items():
            # Under several hold-outs, tuning may choose different numbers of rounds.
            rounds = zip(*mine, strict=False)
            means = {same[0]["round"]: mean_of_defined(r[key] for r in same) for same in rounds}
            title, line = (f"{name} of {method}", label) if len(folders) > 1 else (name, method)
            figures[title][line + PARTIAL * (len(mine) < len(listing["planned"]))] = _series(means)
    quantity = metric_name(listing["metric"]) if key == "validation" else "cross-entropy"
    axes = {"x_label": "round", "y_label": f"validation {quantity}"}
    return [{"title": title, **axes, "series": series} for title, series in figures.items()]


def sweep_of(
    name: str, folders: Mapping[str, Path], setting: str, values: Sequence[Any]
) -> dict[str, Any]:
    """Means that lack something form a marked series of their own."""
    means: dict[str, dict[Any, float | None]] = defaultdict(dict)
    for value, folder in zip(values, folders.values(), strict=True):
        for method, scores in _accuracies(folder).items():
            if scores["own"]:
                means[method + PARTIAL * ("own" in scores["partial"])][value] = scores["own"][
                    "mean"
                ]
    series = {method: _series(points) for method, points in means.items()}
    return {"title": name, "x_label": setting, "y_label": "test accuracy", "series": series}


def _runs(folder: Path) -> list[dict[str, Any]]:
    runs = read_json(folder / COMPARISON)["runs"]
    return [run | {"folder": RunFolder(folder / run["run"])} for run in runs]


def _planned(folder: Path) -> list[Draw]:
    return [(seed, hold_out) for seed, hold_out in read_json(folder / COMPARISON)["planned"]]


def _accuracies(folder: Path) -> dict[str, MethodScores]:
    """The paper reports accuracy, whatever metric chose the models."""
    rows = [run | figures_of(read_scores(run["folder"]), "accuracy") for run in _runs(folder)]
    methods = read_json(folder / COMPARISON)["methods"]
    return summarise(rows, (), _planned(folder), methods)["methods"]


def _client_accuracies(folder: Path) -> dict[str, dict[str, str]]:
    """By site and method, a cell of the table."""
    found: dict[str, dict[str, dict[Draw, float]]] = {}
    for run in _runs(folder):
        for client, scores in read_scores(run["folder"])["clients"].items():
            values = found.setdefault(client, {}).setdefault(run["method"], {})
            if scores["accuracy"] is not None:
                values[run["seed"], run["hold_out"]] = scores["accuracy"]
    planned = _planned(folder)
    return {
        client: {
            method: _cell(over_seeds(values), len(values) < len(draws_with(client, planned)))
            for method, values in methods.items()
        }
        for client, methods in found.items()
    }


def _series(points: Mapping[Any, float | None]) -> dict[str, list[Any]]:
    defined = {x: y for x, y in points.items() if y is not None}
    return {"x": list(defined), "y": list(defined.values())}


def _cell(estimate: Estimate | None, partial: bool) -> str:
    return with_interval(estimate, partial, decimals=2) if estimate else ABSENT
