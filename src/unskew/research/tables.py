"""One table over several data sets, ready for a paper."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from unskew.analysis.summary import KINDS, Summary, explain_partial
from unskew.config.base import one_or_many
from unskew.errors import InputError, explaining_failures
from unskew.metrics import PARTIAL
from unskew.reporting.blocks import Table
from unskew.reporting.formats import latex, markdown
from unskew.reporting.wording import PLUS_MINUS, UNDEFINED, metric_name, with_interval
from unskew.research.result_files import Column, Results, read_columns
from unskew.text import suggest

FORMATS = {"latex": latex, "markdown": markdown}
MEANINGS = {
    "own": "of each site's own model",
    "worst": "at the worst site",
    "shared": "of the shared model",
    "unseen": "at sites that never trained",
}
SIGNIFICANT = "\N{DAGGER}"
MEAN = "mean"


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

    Below it stands the lead of each other method on the best baseline of each column, with a dagger
    if it is significant. For `unseen` on one data set, each held-out site has a column.

    Args:
        results: Folders of comparisons or reproductions, or their results.csv files.
        score: `own`, `worst`, `shared` or `unseen`.
        methods: The rows, in this order. By default they are all methods that have the score.
        baselines: The methods that leads are measured against, in place of each comparison's.
        format: `latex`, which needs the packages booktabs and graphicx, or `markdown`.

    Returns:
        The text of the table.
    """
    _check([format], FORMATS, "format")
    return FORMATS[format](table_of(one_or_many(results), score, methods, baselines))


def table_of(
    results: Sequence[Results],
    score: str,
    methods: Sequence[str] | None = None,
    baselines: Sequence[str] | None = None,
) -> Table:
    _check([score], KINDS, "score")
    columns = read_columns(results)
    runs = [row for column in columns.values() for row in column.rows]
    known = list(dict.fromkeys(row["method"] for row in runs))
    _check([*(methods or ()), *(baselines or ())], known, "method")
    if not (scored := {row["method"] for row in runs if row[score] is not None}):
        raise InputError(f"No run has the score {score!r}. For `unseen`, compare with --hold-out.")
    first, has_mean = next(iter(columns.values())), len(columns) > 1
    if score == "unseen" and not has_mean and len(parts := first.by_hold_out()) > 1:
        columns = parts | {MEAN + " " * (MEAN in parts): first}
    rivals = {
        name: set(baselines or (row["method"] for row in column.rows if row["baseline"]))
        for name, column in columns.items()
    }
    summaries = {name: column.summary(score, rivals[name]) for name, column in columns.items()}
    others = {r["method"] for n in columns for r in columns[n].rows if r["method"] not in rivals[n]}
    shown = methods or [method for method in known if method in scored]

    def is_significant(name: str, method: str) -> bool:
        found = summaries[name]["methods"].get(method)
        lead = found["difference"] if found else None
        error = columns[name].error(score, method, summaries[name]["best_baseline"] or "")
        return (
            lead is not None and error is not None and abs(lead["mean"]) > (lead["interval"] or 0)
        )

    rows = [[method, *_cells(summaries, method, "own", has_mean)] for method in shown]
    leads = []
    for method in (method for method in shown if method in others):
        cells = _cells(summaries, method, "difference", has_mean)
        for place, name in enumerate(columns):
            cells[place] += SIGNIFICANT * is_significant(name, method)
        leads += [[f"lead of {method}", *cells]] * (set(cells) != {UNDEFINED})
    note = _note(columns, summaries, shown, score, bool(leads))
    title, headings = (
        f"Test scores {MEANINGS[score]}, in %",
        ["method", *columns, *[MEAN] * has_mean],
    )
    return Table(title, headings, rows + leads, note, set(_best_cells(rows)), len(rows))


def _check(names: Sequence[str], known: Collection[str], kind: str) -> None:
    for name in (name for name in names if name not in known):
        raise InputError(
            f"Unknown {kind} {name!r}.{suggest(name, known)} Use one of {', '.join(known)}."
        )


def _cells(summaries: Mapping[str, Any], method: str, key: str, has_mean: bool) -> list[str]:
    """One for each column, and then any for the mean of them all."""
    scores = [summary["methods"].get(method, {}) for summary in summaries.values()]
    found = [(each.get(key), not each.get("ranked", True)) for each in scores]
    if has_mean:
        means = [estimate["mean"] for estimate, _ in found if estimate]
        mean = {"mean": fmean(means), "interval": None} if len(means) == len(found) else None
        found.append((mean, any(is_partial for _, is_partial in found)))
    return [with_interval(*each, "+" * (key == "difference")) for each in found]


def _best_cells(rows: Sequence[Sequence[str]]) -> Iterator[tuple[int, int]]:
    """As printed, so that cells which look equal are bold alike. A marked mean does not rank."""
    for column, cells in list(enumerate(zip(*rows, strict=True)))[1:]:
        whole = {k: c for k, c in enumerate(cells) if c != UNDEFINED and not c.endswith(PARTIAL)}
        means = {row: float(cell.split()[0]) for row, cell in whole.items()}
        yield from ((row, column) for row, mean in means.items() if mean == max(means.values()))


def _note(
    columns: Mapping[str, Column],
    summaries: Mapping[str, Summary],
    shown: Sequence[str],
    score: str,
    leads: bool,
) -> str:
    by_metric = defaultdict(list)
    for name, column in columns.items():
        by_metric[metric_name(column.rows[0]["metric"])].append(name)
    usual, *others = sorted(by_metric, key=lambda metric: -len(by_metric[metric]))
    exceptions = "".join(f", and {metric} on {', '.join(by_metric[metric])}" for metric in others)
    notes = [f"The metric is {usual}{exceptions}."]
    bare = [name for name, c in columns.items() if all(key[0] != score for key in c.errors)]
    if len(bare) < len(columns):
        notes.append("± is the half-width of a 95% interval, over seeds and test examples.")
        notes += [f"On {', '.join(bare)} it counts only the seeds."] * bool(bare)
    elif any(scores["seeds"] > 1 for s in summaries.values() for scores in s["methods"].values()):
        notes.append(f"{PLUS_MINUS} It leaves out the luck of which examples were tested.")
    if leads:
        best = [f"{s['best_baseline']} on {n}" for n, s in summaries.items() if s["best_baseline"]]
        notes.append(f"A lead is paired by seed with the best baseline: {', '.join(best)}.")
        mark = f"A {SIGNIFICANT} marks one whose interval excludes zero."
        notes += [mark] * (len(bare) < len(columns))
    for name, summary in summaries.items():
        mine = {method: scores for method, scores in summary["methods"].items() if method in shown}
        notes += [f"{PARTIAL} On {name}, {each}" for each in explain_partial(mine, ["own"])]
    return " ".join(notes)
