"""What a comparison or a reproduction says when it ends."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unskew.analysis.summary import KINDS, explain_partial
from unskew.cli.printing.tables import print_filled, print_table, switches
from unskew.errors import UnskewError
from unskew.metrics import PARTIAL
from unskew.reporting.wording import PAIRED, UNDEFINED, with_interval
from unskew.research.tables import table_of

if TYPE_CHECKING:
    from unskew.research.comparison import Comparison


def print_comparison(summary: Mapping[str, Any]) -> None:
    def cell(row: Mapping[str, Any], key: str, sign: str = "") -> str:
        partial = (key if key in KINDS else "own") in row["partial"]
        return with_interval(row[key] or None, partial, sign)

    rows, baseline = summary["methods"], summary["best_baseline"]
    columns = {
        "method": list(rows),
        **{kind: [cell(row, kind) for row in rows.values()] for kind in KINDS},
        f"vs {baseline}": [cell(row, "difference", "+") for row in rows.values()],
        "with": [switches(row) for row in rows.values()],
        "tuned": [row["chosen"] or UNDEFINED for row in rows.values()],
    }
    print_filled(list(columns), list(zip(*columns.values(), strict=True)))
    seeds = len({seed for seed, _ in summary["planned"]})
    spread = (
        f"mean ± 95% interval over {seeds} seeds"
        if seeds > 1
        else "of one seed, with its 95% interval"
    )
    marked = explain_partial(rows)
    print(f"\nTest {summary['metric']} in %, {spread}{', except where marked' * bool(marked)}.")
    print(PAIRED, "That of worst never does. The lead is in own.")
    for sentence in marked:
        print(PARTIAL, sentence)


def print_held_out(results: Path) -> None:
    found = table_of([results], "unseen")
    print(f"\n{found.title}")
    print_table(found.columns, found.rows)
    print(found.note)


def print_plan(comparisons: Collection["Comparison"]) -> None:
    print(
        f"{sum(each.planned for each in comparisons)} runs, "
        f"{sum(each.finished for each in comparisons)} of them finished. They need about "
        f"{sum(each.disk_megabytes or 0 for each in comparisons):,.0f} MB of disk in all."
    )


def check_complete(comparisons: Collection["Comparison"]) -> None:
    if waiting := sum(each.planned - each.finished for each in comparisons):
        print(f"Not complete: {waiting} runs are left to the other shards.")
    if diverged := [run for each in comparisons for run in each.summary["diverged"]]:
        raise UnskewError(f"These runs diverged and are left out: {'; '.join(diverged)}.")
