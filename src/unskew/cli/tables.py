"""Results on stdout."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from unskew.metrics import METRICS, PARTIAL, metric_key
from unskew.text import some

UNDEFINED = "-"
HEADINGS = ("accuracy", "balanced", "macro F1", "AUROC", "calib. error")


def percent(value: float | None) -> str:
    return UNDEFINED if value is None else f"{100 * value:.1f}"


def print_table(headings: Sequence[str], *sections: Iterable[Sequence[Any]]) -> None:
    """Cells are shown as they are, never read as markup, and never cut short."""
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(Text(heading), justify="right" if index else "left", no_wrap=True)
    for rows in sections:
        for row in rows:
            table.add_row(*(Text(str(cell)) for cell in row))
        table.add_section()
    Console(width=1000).print(table)


def score_cells(scores: Mapping[str, Any]) -> list[str]:
    return [percent(scores[metric]) for metric in METRICS]


def switches(settings: Mapping[str, Any]) -> str:
    """Both can change a result by more than the method does, so every table names them."""
    labels = {"reestimate": "own statistics", "restyle": "restyled"}
    return ", ".join(label for key, label in labels.items() if settings[key]) or UNDEFINED


def print_run(results: Mapping[str, Any]) -> None:
    clients = [
        [name, scores["train"], scores["test"], *score_cells(scores)]
        for name, scores in results["clients"].items()
    ]
    left_out = results["left_out"]

    def figure(metric: str, kind: str) -> str:
        return percent(results[metric][kind]) + PARTIAL * (kind in left_out.get(metric, {}))

    kinds = [
        kind
        for kind in ("own", "worst", "shared", "unseen")
        if kind == "own" or results[metric_key(results["metric"])][kind] is not None
    ]
    summary = [[kind, "", "", *(figure(metric, kind) for metric in METRICS)] for kind in kinds]
    print_table(["client", "train", "test", *HEADINGS], clients, summary)
    on = switches(results)
    stage = f"round {results['selected_round']} of {results['rounds']}"
    stage = stage if results["rounds"] else "without rounds"
    print(
        f"\nTest scores in %. {results['method']}{'' if on == UNDEFINED else f' ({on})'}, "
        f"{'adapted' if results.get('adapted') else stage}."
    )
    lacking = {name for each in left_out.values() for kind in kinds for name in each.get(kind, [])}
    if lacking:
        print(f"{PARTIAL} Over fewer clients, for lack of a score from {some(sorted(lacking))}.")
