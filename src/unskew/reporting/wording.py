"""How numbers are worded, in a report and on the terminal."""

import re
from collections.abc import Mapping
from typing import Any

from unskew.metrics import PARTIAL

UNDEFINED = "\N{EN DASH}"
PLUS_MINUS = "± is the half-width of the 95% interval of the mean over seeds."
MARKED = f"A {PARTIAL} marks a mean that lacks some of its runs or clients."


def percent(value: float | None) -> str:
    return UNDEFINED if value is None else f"{100 * value:.1f}"


def with_interval(
    estimate: Mapping[str, Any] | None, partial: bool, sign: str = "", decimals: int = 1
) -> str:
    """In %. Every number after a ± is written here, so that it has one meaning."""
    if estimate is None:
        return UNDEFINED
    text = f"{100 * estimate['mean']:{sign}.{decimals}f}"
    if estimate["interval"] is not None:
        text += f" ± {100 * estimate['interval']:.{decimals}f}"
    return text + PARTIAL * partial


def bracketed(text: str) -> str:
    """For a spread that is not our interval, such as a published one."""
    return re.sub(r"\s*±\s*([\w.]+)", r" (\1)", text)


def amount(value: float | None, decimals: int = 0) -> str:
    return UNDEFINED if value is None else f"{value:,.{decimals}f}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def metric_name(metric: str) -> str:
    return "AUROC" if metric == "auroc" else metric.replace("-", " ")
