"""One table over several data sets, ready for a paper."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from unskew.analysis.summary import KINDS, Summary, explain_partial, summarise
from unskew.config.base import one_or_many
from unskew.data.sheets.batches import read_records
from unskew.errors import InputError, explaining_failures
from unskew.methods import BASELINES
from unskew.metrics import PARTIAL
from unskew.reporting.blocks import Table
from unskew.reporting.formats import latex, markdown
from unskew.reporting.wording import PLUS_MINUS, UNDEFINED, metric_name, with_interval
from unskew.text import suggest

FORMATS = {"latex": latex, "markdown": markdown}
MEANINGS = {
    "own": "of each site's own model",
    "worst": "at the worst site",
    "shared": "of the shared model",
    "unseen": "at sites that never trained",
}
NEEDED = ("method", "seed", "hold_out", "metric", *KINDS)

Rows = list[dict[str, Any]]
Results = str | os.PathLike[str]


@explaining_failures()
def table(
    results: Results | Sequence[Results],
    *,
    score: str = "own",
    methods: Sequence[str] | None = None,
    baselines: Sequence[str] | None = None,
    format: str = "latex",
) -> str:
    """A table with a row per method and a column per data set, with the best of each in bold.

    Below it stands the lead of each other method on the best baseline of each column.

    Args:
        results: Folders of comparisons or reproductions, or their results.csv files.
        score: `own`, `worst`, `shared` or `unseen`.
        methods: The rows, in this order. By default they are all methods that have the score.
        baselines: The methods that leads are measured against, in place of each comparison's.
        format: `latex`, which needs the packages booktabs and graphicx, or `markdown`.

    Returns:
        The text of the table.
    """
    _check([score], KINDS, "score")
    _check([format], FORMATS, "format")
    columns = _read(one_or_many(results))
    known = list(dict.fromkeys(row["method"] for rows in columns.values() for row in rows))
    _check([*(methods or ()), *(baselines or ())], known, "method")
    every = [row for rows in columns.values() for row in rows if row[score] is not None]
    if not every:
        raise InputError(f"No run has the score {score!r}. For `unseen`, compare with --hold-out.")
    rivals = {
        name: set(baselines or (row["method"] for row in rows if row["baseline"]))
        for name, rows in columns.items()
    }
    summaries = {name: _summary(rows, score, rivals[name]) for name, rows in columns.items()}
    challengers = {r["method"] for n in columns for r in columns[n] if r["method"] not in rivals[n]}
    shown = methods or [method for method in known if any(r["method"] == method for r in every)]

    rows = [[method, *_cells(summaries, method, "own")] for method in shown]
    strong = set(_best_cells(rows))
    leads = [
        [f"lead of {m}", *_cells(summaries, m, "difference", "+")]
        for m in shown
        if m in challengers
    ]
    leads = [lead for lead in leads if set(lead[1:]) != {UNDEFINED}]
    headings = ["method", *columns, *["mean"] * (len(columns) > 1)]
    note = _note(columns, summaries, shown, bool(leads))
    title = f"Test scores {MEANINGS[score]}, in %"
    return FORMATS[format](Table(title, headings, rows + leads, note, strong, len(rows)))


def _check(names: Sequence[str], known: Collection[str], kind: str) -> None:
    for name in (name for name in names if name not in known):
        raise InputError(
            f"Unknown {kind} {name!r}.{suggest(name, known)} Use one of {', '.join(known)}."
        )


def _read(places: Sequence[Results]) -> dict[str, Rows]:
    """By data set. Only rows that name their benchmark join those of another file."""
    columns: dict[str, dict[tuple[str, ...], dict[str, Any]]] = defaultdict(dict)
    files = [place / "results.csv" if place.is_dir() else place for place in map(Path, places)]
    for file, name in zip(files, _names(files), strict=True):
        if not file.is_file():
            raise InputError(
                f"There is no {file}. Give the folder of a comparison or reproduction."
            )
        for row in read_records(file, NEEDED):
            if not (row["method"] and row["seed"] and row["metric"]):
                raise InputError(f"{file} has a row without a method, seed or metric. Remove it.")
            column = row.get("benchmark") or name
            runs, run = columns[column], (row["method"], row["seed"], row["hold_out"])
            if run in runs:
                raise InputError(f"{file} repeats seed {run[1]} of {run[0]} on {column}.")
            runs[run] = _parsed(row, file)
    for name, runs in columns.items():
        if len(metrics := {row["metric"] for row in runs.values()}) > 1:
            raise InputError(f"The runs on {name} mix the metrics {', '.join(sorted(metrics))}.")
    return {name: list(runs.values()) for name, runs in columns.items()}


def _names(files: Sequence[Path]) -> list[str]:
    """Each one's folder or stem, with as many folders above it as tell it from the others."""
    paths = [file.resolve() for file in files]
    parts = [(p.parent if p.name == "results.csv" else p.with_suffix("")).parts for p in paths]

    def name(own: tuple[str, ...]) -> str:
        others = set(parts) - {own}
        depth = next(k for k in itertools.count(1) if all(o[-k:] != own[-k:] for o in others))
        return "/".join(own[-depth:])

    return list(map(name, parts))


def _parsed(row: Mapping[str, str], file: Path) -> dict[str, Any]:
    scores = {kind: _score(row, kind, file) for kind in KINDS}
    marked = row.get("baseline", str(row["method"] in BASELINES))  # the column is optional
    return {**row, **scores, "baseline": marked.lower() in ("true", "1")}


def _score(row: Mapping[str, str], kind: str, file: Path) -> float | None:
    if not row[kind]:
        return None
    with suppress(ValueError):
        if math.isfinite(score := float(row[kind].replace(",", "."))):
            return score
    raise InputError(
        f"In {file}, `{kind}` for seed {row['seed']} of {row['method']} is no number: "
        f"{row[kind]!r}."
    )


def _summary(rows: Rows, score: str, rivals: Collection[str]) -> Summary:
    """With `score` in the place of `own`, which is what ranks and leads go by."""
    scored = {row["method"] for row in rows if row[score] is not None}
    return summarise([r | {"own": r[score]} for r in rows if r["method"] in scored], rivals)


def _cells(summaries: Mapping[str, Any], method: str, key: str, sign: str = "") -> list[str]:
    """One for each data set and, where there are several, one for the mean of them all."""
    scores = [summary["methods"].get(method, {}) for summary in summaries.values()]
    found = [(each.get(key), not each.get("ranked", True)) for each in scores]
    if len(found) > 1:
        means = [estimate["mean"] for estimate, _ in found if estimate]
        mean = {"mean": fmean(means), "interval": None} if len(means) == len(found) else None
        found.append((mean, any(is_partial for _, is_partial in found)))
    return [with_interval(estimate, is_partial, sign) for estimate, is_partial in found]


def _best_cells(rows: Sequence[Sequence[str]]) -> Iterator[tuple[int, int]]:
    """As printed, so that cells which look equal are bold alike. A marked mean does not rank."""
    for column, cells in list(enumerate(zip(*rows, strict=True)))[1:]:
        whole = {k: c for k, c in enumerate(cells) if c != UNDEFINED and not c.endswith(PARTIAL)}
        means = {row: float(cell.split()[0]) for row, cell in whole.items()}
        yield from ((row, column) for row, mean in means.items() if mean == max(means.values()))


def _note(
    columns: Mapping[str, Rows], summaries: Mapping[str, Summary], shown: Sequence[str], leads: bool
) -> str:
    by_metric = defaultdict(list)
    for name, rows in columns.items():
        by_metric[metric_name(rows[0]["metric"])].append(name)
    usual, *others = sorted(by_metric, key=lambda metric: -len(by_metric[metric]))
    exceptions = "".join(f", and {metric} on {', '.join(by_metric[metric])}" for metric in others)
    notes = [f"The metric is {usual}{exceptions}."]
    if any(scores["seeds"] > 1 for s in summaries.values() for scores in s["methods"].values()):
        notes.append(PLUS_MINUS)
    if leads:
        best = [f"{s['best_baseline']} on {n}" for n, s in summaries.items() if s["best_baseline"]]
        notes.append(f"A lead is paired by seed with the best baseline: {', '.join(best)}.")
    for name, summary in summaries.items():
        mine = {method: scores for method, scores in summary["methods"].items() if method in shown}
        notes += [f"{PARTIAL} On {name}, {each}" for each in explain_partial(mine, ["own"])]
    return " ".join(notes)
