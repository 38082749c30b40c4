"""The tables of a comparison, from the runs that have finished."""

from typing import Any

from unskew.analysis.summary import KINDS, summarise
from unskew.experiments.plan import Plan
from unskew.experiments.trials import Trial
from unskew.methods import BASELINES
from unskew.metrics import METRICS, metric_key
from unskew.runs.files import read_json, write_csv, write_json
from unskew.runs.folder import COMPARISON, FORMAT

TABLES = ("results.csv", "clients.csv", "tuning.csv", COMPARISON)
RUN = ("method", "seed", "hold_out")
RESULT_COLUMNS = (*RUN, "metric", *KINDS, "steps", "seconds", "megabytes")
CLIENT_COLUMNS = (*RUN, "client", *METRICS, "train", "validation", "test")
TUNING_COLUMNS = (*RUN, "setting", "validation", "validation_loss", "chosen", "run")


def tabulate(plan: Plan) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Write the tables, and return the rows of results.csv and the content of comparison.json."""
    rows, clients, tuning, finals, diverged = [], [], [], [], []
    for tuned in plan.tuned_methods:
        tried, final = tuned.runs()
        for run in filter(lambda run: run.over, tried):
            results = read_json(run.folder.results) if run.folder.finished else {}
            tuning.append(results | _identity(run) | {"chosen": run in final})
        diverged += [str(run) for run in final if run.folder.diverged.exists()]
        for run in filter(lambda run: run.folder.finished, final):
            results = read_json(run.folder.results)
            finals.append(run)
            rows.append(results | results[metric_key(results["metric"])] | _identity(run))
            clients += [s | _identity(run) | {"client": c} for c, s in results["clients"].items()]

    baselines = {run.label for run in finals if run.run_config.settings.method in BASELINES}
    summary = summarise(rows, baselines)
    for label, method in summary["methods"].items():
        mine = [row for row in rows if row["method"] == label]
        method |= {key: any(row[key] for row in mine) for key in ("reestimate", "restyle")}
        method["chosen"] = " / ".join(dict.fromkeys(row["setting"] for row in mine))
    summary = {
        "format": FORMAT,
        "metric": plan.tuned_methods[0].first_run().run_config.settings.metric,
        **summary,
        "diverged": diverged,
        "runs": [_identity(run) for run in finals],
    }
    rows = [{column: row[column] for column in RESULT_COLUMNS} for row in rows]
    write_csv(plan.root / "results.csv", RESULT_COLUMNS, rows)
    write_csv(plan.root / "clients.csv", CLIENT_COLUMNS, clients)
    write_csv(plan.root / "tuning.csv", TUNING_COLUMNS, tuning)
    write_json(plan.root / COMPARISON, summary)
    return rows, summary


def _identity(run: Trial) -> dict[str, Any]:
    return {
        "method": run.label,
        "seed": run.run_config.settings.seed,
        "hold_out": ";".join(run.run_config.settings.hold_out),
        "setting": " ".join(f"{key}={value}" for key, value in run.point.items()),
        "run": run.folder.path.relative_to(run.root).as_posix(),
    }
