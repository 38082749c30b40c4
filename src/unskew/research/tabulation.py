"""The tables of a comparison, from the runs that have finished."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any, TypedDict, cast

from unskew.analysis.pairing import NOISY_KINDS, Pairing
from unskew.analysis.summary import KINDS, MethodScores, figures_of, summarise
from unskew.data import SPLITS
from unskew.research.plan import Plan
from unskew.research.trials import Trial
from unskew.runs.folder import COMPARISON
from unskew.runs.migrate import FORMAT
from unskew.runs.storage import write_csv, write_json
from unskew.tasks import TASKS

ERRORS = "errors.csv"
ERROR_COLUMNS = ("score", "hold_out", "method", "rival", "error")
TABLES = ("results.csv", "clients.csv", "tuning.csv", ERRORS, COMPARISON)
RUN = ("method", "seed", "hold_out")
RESULT_COLUMNS = (*RUN, "metric", *KINDS, "steps", "seconds", "megabytes", "rounds", "baseline")
TUNING_COLUMNS = (*RUN, "setting", "validation", "validation_loss", "chosen", "run")


class ResultRow(TypedDict):
    """A row of results.csv: the test scores of one final run, and what it cost."""

    method: str
    seed: int
    hold_out: str
    """The held-out sites, joined by semicolons."""
    metric: str
    own: float | None
    worst: float | None
    shared: float | None
    unseen: float | None
    steps: int
    seconds: float
    megabytes: float
    rounds: int
    baseline: bool
    """Whether leads are measured against this method."""


class MethodSummary(MethodScores):
    """A row of the printed table."""

    reestimate: bool
    restyle: bool
    chosen: str
    """The point of the grid that tuning chose."""


class ListedRun(TypedDict):
    """Where a run of the comparison lies."""

    method: str
    seed: int
    hold_out: str
    setting: str
    """Its point of the grid."""
    run: str
    """Its folder, relative to the comparison's."""


class ComparisonSummary(TypedDict):
    """The content of comparison.json, as a plain dictionary."""

    format: int
    metric: str
    best_baseline: str | None
    """The ranked baseline with the highest mean `own` score."""
    methods: dict[str, MethodSummary]
    planned: list[list[Any]]
    """The seed and the hold-out of each final run that a method should have."""
    diverged: list[str]
    """The final runs that diverged."""
    runs: list[ListedRun]
    """The final runs that finished."""


def tabulate(plan: Plan) -> tuple[list[ResultRow], ComparisonSummary]:
    """Write the tables, and return the rows of results.csv and the content of comparison.json."""
    settings = plan.tuned_methods[0].first_run().run_config.settings
    metric, metrics = settings.metric, TASKS[settings.task].shown
    tuning: list[dict[str, Any]] = []
    finals: list[Trial] = []
    for tuned in plan.tuned_methods:
        tried, final = tuned.runs()
        finals += final
        for run in filter(lambda run: run.over, tried):
            results = run.results if run.finished else {}
            tuning.append(results | _listed(run, plan) | {"chosen": run in final})
    finished = [run for run in finals if run.finished]
    rows = [run.results | figures_of(run.results, metric) | _listed(run, plan) for run in finished]
    clients = [
        scores | {key: row[key] for key in RUN} | {"client": client}
        for row in rows
        for client, scores in row["clients"].items()
    ]

    folders = {m: {r.draw: r.folder for r in finished if r.label == m} for m in plan.labels}
    pairing = Pairing(metric, folders)
    scores = summarise(rows, plan.baselines, plan.draws, plan.labels, pairing.error)
    summary = {
        "format": FORMAT,
        "metric": metric,
        "best_baseline": scores["best_baseline"],
        "methods": {name: {**m, **_choices(name, rows)} for name, m in scores["methods"].items()},
        "planned": [list(draw) for draw in plan.draws],
        "diverged": [str(run) for run in finals if run.over and not run.finished],
        "runs": [_listed(run, plan) for run in finished],
    }
    rows = [row | {"baseline": row["method"] in plan.baselines} for row in rows]
    rows = [{column: row[column] for column in RESULT_COLUMNS} for row in rows]
    write_csv(plan.root / "results.csv", RESULT_COLUMNS, rows)
    write_csv(plan.root / "clients.csv", (*RUN, "client", *metrics, *SPLITS), clients)
    write_csv(plan.root / "tuning.csv", TUNING_COLUMNS, tuning)
    write_csv(plan.root / ERRORS, ERROR_COLUMNS, _errors(plan, pairing))
    write_json(plan.root / COMPARISON, summary)
    return cast(list[ResultRow], rows), cast(ComparisonSummary, summary)


def _errors(plan: Plan, pairing: Pairing) -> Iterator[dict[str, Any]]:
    """Of every score and lead, so that `table` needs none of the sites' private records."""
    hold_outs = [*{hold_out: 0 for _, hold_out in plan.draws}]
    scores = [(kind, "") for kind in NOISY_KINDS]
    scores += [("unseen", each) for each in hold_outs if len(hold_outs) > 1]
    for (kind, hold_out), (rival, method) in product(scores, combinations(["", *plan.labels], 2)):
        if (error := pairing.error(kind, method, rival, hold_out)) is not None:
            yield dict(zip(ERROR_COLUMNS, (kind, hold_out, method, rival, error), strict=True))


def _choices(label: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    mine = [row for row in rows if row["method"] == label]
    return {
        **{key: any(row[key] for row in mine) for key in ("reestimate", "restyle")},
        "chosen": " / ".join(dict.fromkeys(row["setting"] for row in mine)),
    }


def _listed(run: Trial, plan: Plan) -> dict[str, Any]:
    seed, hold_out = run.draw
    place = {"setting": run.setting, "run": run.folder.path.relative_to(plan.root).as_posix()}
    return {"method": run.label, "seed": seed, "hold_out": hold_out, **place}
