"""Tables, and the cells of scores in them."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from unskew.metrics import PARTIAL
from unskew.reporting.wording import UNDEFINED, percent
from unskew.tasks import TASKS

HEADINGS = {"accuracy": "accuracy", "balanced_accuracy": "balanced", "macro_f1": "macro F1"}
HEADINGS |= {"auroc": "AUROC", "average_precision": "avg. precision", "r2": "R2", "rmse": "RMSE"}
HEADINGS |= {"calibration_error": "calib. error", "c_index": "C-index"}
HEADINGS |= {"dice": "Dice", "hd95": "HD95"}


def print_table(columns: Sequence[str], *sections: Iterable[Sequence[Any]]) -> None:
    """Cells are shown as they are, never read as markup, and never cut short."""
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    for index, heading in enumerate(columns):
        table.add_column(Text(heading), justify="right" if index else "left", no_wrap=True)
    for rows in sections:
        for row in rows:  # not every terminal has an en dash
            table.add_row(*(Text("-" if cell == UNDEFINED else str(cell)) for cell in row))
        table.add_section()
    Console(width=1000).print(table)


def print_filled(columns: Sequence[str], *sections: Sequence[Sequence[str]]) -> None:
    """A table without the columns in which its first section has nothing."""
    kept = [i for i in range(len(columns)) if any(row[i] != UNDEFINED for row in sections[0])]
    shown = ([[row[i] for i in kept] for row in rows] for rows in sections)
    print_table([columns[i] for i in kept], *shown)


def headings(task: str) -> list[str]:
    return [HEADINGS.get(metric, metric) for metric in TASKS[task].shown]


def score_cells(scores: Mapping[str, Any], task: str, partial: Container[str] = ()) -> list[str]:
    """`partial` holds the metrics whose mean lacks some sites."""

    def cell(metric: str, value: float | None) -> str:
        return (
            f"{value:.4g}" if metric in TASKS[task].errors and value is not None else percent(value)
        )

    return [cell(m, scores[m]) + PARTIAL * (m in partial) for m in TASKS[task].shown]


def in_units(task: str) -> str:
    errors = " and ".join(HEADINGS.get(metric, metric) for metric in TASKS[task].errors)
    units = "pixels, or for volumes in mm" if TASKS[task].has_masks else "the label's units"
    return "in %" + f" ({errors} in {units})" * bool(errors)


def switches(settings: Mapping[str, Any]) -> str:
    """Both can change a result by more than the method does, so every table names them."""
    labels = {"reestimate": "own statistics", "restyle": "restyled"}
    return ", ".join(label for key, label in labels.items() if settings[key]) or UNDEFINED
