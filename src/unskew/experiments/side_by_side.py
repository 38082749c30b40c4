"""The tables and curves of a reproduction, from the comparisons in its folder."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unskew.analysis.summary import estimate
from unskew.metrics import mean_of_defined
from unskew.runs.files import read_json
from unskew.runs.folder import COMPARISON, RunFolder

Published = Mapping[str, str | Mapping[str, str]]
ABSENT = "-"
CURVE_LABELS = {"validation": "validation accuracy", "validation_loss": "validation cross-entropy"}


def table_of(title: str, folder: Path, published: Published, per_client: bool) -> dict[str, Any]:
    """A published figure always stands in a column or row that says so."""
    runs = _runs(folder)
    results = {method: [read_json(run.results) for run in each] for method, each in runs.items()}
    clients = list(next(iter(results.values()))[0]["clients"]) if results and per_client else []
    rows = []
    for method, seeds in results.items():
        theirs = published.get(method, {})
        cells = {"mean": theirs} if isinstance(theirs, str) else theirs
        ours = [_cell([each["clients"][c]["accuracy"] for each in seeds]) for c in clients]
        ours += [_cell([each["accuracy"]["own"] for each in seeds]), str(len(seeds))]
        if not per_client:
            rows.append([method, cells.get("mean", ABSENT), *ours])
            continue
        rows.append([method, "measured", *ours])
        if cells:
            # A mean over clients that were not measured would not compare.
            mean = cells.get("mean", ABSENT) if cells.keys() <= {*clients, "mean"} else ABSENT
            figures = [cells.get(client, ABSENT) for client in clients]
            rows.append([method, "published", *figures, mean, ABSENT])
    middle = ["figure", *clients, "mean"] if per_client else ["published", "measured"]
    return {
        "title": f"{title}: test accuracy in % (mean ± deviation) on {data_of(folder)}",
        "columns": ["method", *middle, "seeds"],
        "rows": rows,
    }


def data_of(*folders: Path) -> str:
    """What the runs say they read, which tells rendered or swapped-in data from the official."""
    runs = (run for folder in folders for each in _runs(folder).values() for run in each)
    read = [run.read_manifest()["data"] for run in runs]
    names = {data["benchmark"] or Path(data["source"] or "your own data").name for data in read}
    return ", ".join(sorted(names))


def curves_of(name: str, folders: Mapping[str, Path], key: str) -> list[dict[str, Any]]:
    """One figure with a line per method or, for a sweep, one per method with a line per value."""
    figures: dict[str, dict[str, Any]] = defaultdict(dict)
    for label, folder in folders.items():
        for method, runs in _runs(folder).items():
            rounds = zip(*(run.read_history() for run in runs), strict=True)
            means = {same[0]["round"]: mean_of_defined(r[key] for r in same) for same in rounds}
            title, line = (f"{name} of {method}", label) if len(folders) > 1 else (name, method)
            figures[title][line] = _series(means)
    axes = {"x_label": "round", "y_label": CURVE_LABELS[key]}
    return [{"title": title, **axes, "series": series} for title, series in figures.items()]


def sweep_of(
    name: str, folders: Mapping[str, Path], setting: str, values: Sequence[Any]
) -> dict[str, Any]:
    means: dict[str, dict[Any, float | None]] = defaultdict(dict)
    for value, folder in zip(values, folders.values(), strict=True):
        for method, runs in _runs(folder).items():
            scores = (read_json(run.results)["accuracy"]["own"] for run in runs)
            means[method][value] = mean_of_defined(scores)
    series = {method: _series(points) for method, points in means.items()}
    return {"title": name, "x_label": setting, "y_label": "test accuracy", "series": series}


def _runs(folder: Path) -> dict[str, list[RunFolder]]:
    runs = defaultdict(list)
    for run in read_json(folder / COMPARISON)["runs"]:
        runs[run["method"]].append(RunFolder(folder / run["run"]))
    return runs


def _series(points: Mapping[Any, float | None]) -> dict[str, list[Any]]:
    defined = {x: y for x, y in points.items() if y is not None}
    return {"x": list(defined), "y": list(defined.values())}


def _cell(values: Sequence[float | None]) -> str:
    found = estimate([100 * value for value in values if value is not None])
    if found is None:
        return ABSENT
    spread = "" if found["deviation"] is None else f" ± {found['deviation']:.2f}"
    return f"{found['mean']:.2f}{spread}"
