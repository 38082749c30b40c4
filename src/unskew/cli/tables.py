"""Results on stdout."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from unskew.metrics import PARTIAL, metric_key
from unskew.tasks import TASKS
from unskew.text import some

UNDEFINED = "-"
HEADINGS = {"accuracy": "accuracy", "balanced_accuracy": "balanced", "macro_f1": "macro F1"}
HEADINGS |= {"auroc": "AUROC", "average_precision": "avg. precision", "r2": "R2", "rmse": "RMSE"}
HEADINGS |= {"calibration_error": "calib. error"}


def percent(value: float | None) -> str:
    return UNDEFINED if value is None else f"{100 * value:.1f}"


def print_table(columns: Sequence[str], *sections: Iterable[Sequence[Any]]) -> None:
    """Cells are shown as they are, never read as markup, and never cut short."""
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for index, heading in enumerate(columns):
        table.add_column(Text(heading), justify="right" if index else "left", no_wrap=True)
    for rows in sections:
        for row in rows:
            table.add_row(*(Text(str(cell)) for cell in row))
        table.add_section()
    Console(width=1000).print(table)


def headings(task: str) -> list[str]:
    return [HEADINGS.get(metric, metric) for metric in TASKS[task].shown]


def score_cell(metric: str, value: float | None) -> str:
    return f"{value:.4g}" if metric == "rmse" and value is not None else percent(value)


def score_cells(scores: Mapping[str, Any], task: str) -> list[str]:
    return [score_cell(metric, scores[metric]) for metric in TASKS[task].shown]


def in_units(task: str) -> str:
    return "in %" + ", and RMSE in the label's units" * ("rmse" in TASKS[task].shown)


def switches(settings: Mapping[str, Any]) -> str:
    """Both can change a result by more than the method does, so every table names them."""
    labels = {"reestimate": "own statistics", "restyle": "restyled"}
    return ", ".join(label for key, label in labels.items() if settings[key]) or UNDEFINED


def print_test_scores(results: Mapping[str, Any]) -> None:
    """Every metric over the sites, for their own models and for the shared one."""
    task = results["task"]
    left_out = results["left_out"]

    def figure(metric: str, kind: str) -> str:
        return score_cell(metric, results[metric][kind]) + PARTIAL * (
            kind in left_out.get(metric, {})
        )

    kinds = [
        kind
        for kind in ("own", "worst", "shared", "unseen")
        if kind == "own" or results[metric_key(results["metric"])][kind] is not None
    ]
    summary = [[kind, *(figure(metric, kind) for metric in TASKS[task].shown)] for kind in kinds]
    on = switches(results)
    stage = f"round {results['selected_round']} of {results['rounds']}"
    stage = stage if results["rounds"] else "without rounds"
    method = results["method"] + f" ({on})" * (on != UNDEFINED)
    stage = "adapted" if results.get("adapted") else stage
    tested = sum(each["test"] or 0 for each in results["clients"].values())
    print(f"\nScores {in_units(task)} on the {tested} test examples alone. {method}, {stage}.")
    print_table(["model", *headings(task)], summary)
    print("own is the mean of the sites' own models, and worst the worst of them.")
    if privacy := results.get("privacy"):
        print(
            "The shared model is private at epsilon {epsilon:g} and delta {delta:g}, for each "
            "{unit}. Own models and scores are not, so a real site keeps them.".format(**privacy)
        )
    lacking = {name for each in left_out.values() for kind in kinds for name in each.get(kind, [])}
    if lacking:
        print(f"{PARTIAL} Over fewer sites, for lack of that score from {some(sorted(lacking))}.")
