"""`compare` at real sites: a run for each method and seed, and the tables of all of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unskew.analysis.summary import figures_of, summarise
from unskew.config.data import DataSettings
from unskew.deploy.study.settings import draft
from unskew.errors import InputError
from unskew.methods import BASELINES, METHODS
from unskew.research.tabulation import RESULT_COLUMNS
from unskew.runs.folder import COMPARISON, RunFolder, safe_name
from unskew.runs.migrate import FORMAT
from unskew.runs.results_file import read_scores
from unskew.runs.storage import write_csv, write_json
from unskew.workflows.preparation import check_tables_vacant
from unskew.workflows.train import leave_report

MOST_RUNS = 100


def draft_trials(values: Mapping[str, Any], methods: Sequence[str], seeds: int) -> dict[str, str]:
    """Each run's settings, by its folder. All have the same splits."""
    if "method" in values or not set(methods) <= METHODS.keys() or len({*methods}) < len(methods):
        raise InputError(
            f"--methods takes different ones of {', '.join(METHODS)}, and no --method."
        )
    if not 1 <= len(methods) * seeds <= MOST_RUNS:
        raise InputError(f"A comparison at real sites has from 1 to {MOST_RUNS} runs.")
    common = {"validation_share": DataSettings().validation_share, **values}
    first = values.get("seed", 0)
    return {
        f"{safe_name(method)}/seed{seed}": draft(common | {"method": method, "seed": seed})
        for method in methods
        for seed in range(first, first + seeds)
    }


def check_vacant(root: Path, trials: Sequence[str]) -> None:
    ours = any(RunFolder(root / "runs" / trial).started for trial in trials)
    check_tables_vacant(root, ["results.csv", COMPARISON], ours, "comparison")


def tabulate(root: Path, trials: Sequence[str]) -> None:
    """No site's single predictions are here, so the intervals count only the seeds."""
    rows: list[dict[str, Any]] = []
    for trial in trials:
        results = read_scores(RunFolder(root / "runs" / trial))
        place = {"hold_out": "", "setting": "", "run": f"runs/{trial}"}
        rows.append(results | figures_of(results, results["metric"]) | place)
    methods, draws = [*{row["method"]: 0 for row in rows}], sorted({(r["seed"], "") for r in rows})
    scores = summarise(rows, set(methods) & set(BASELINES), draws, methods)
    summaries = {
        row["method"]: {**scores["methods"][row["method"]], "chosen": ""}
        | {key: row[key] for key in ("reestimate", "restyle")}
        for row in rows
    }
    runs = [{key: row[key] for key in ("method", "seed", *place)} for row in rows]
    listing = {"format": FORMAT, "metric": rows[0]["metric"], "planned": draws, "diverged": []}
    write_csv(root / "results.csv", RESULT_COLUMNS, rows)
    write_json(root / COMPARISON, {**listing, **scores, "methods": summaries, "runs": runs})
    leave_report(root)
