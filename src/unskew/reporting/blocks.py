"""What a report is made of, and how its numbers are worded."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes

UNDEFINED = "\N{EN DASH}"

Drawing = Callable[[Axes], None]


@dataclass(frozen=True)
class Figure:
    title: str
    draw: Drawing
    height: float = 2.7
    """In inches. All figures have one width, so that each is readable on a phone."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    @classmethod
    def of(cls, title: str, columns: Mapping[str, Sequence[str]], note: str = "") -> "Table":
        """From the cells of each column. Columns that hold nothing are left out."""
        kept = {name: cells for name, cells in columns.items() if set(cells) - {UNDEFINED}}
        return cls(title, list(kept), list(zip(*kept.values(), strict=True)), note)


@dataclass(frozen=True)
class Topic:
    """Some figures and tables under one explanation."""

    title: str
    text: str = ""
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    link: str | None = None


@dataclass(frozen=True)
class Page:
    title: str
    facts: Sequence[str] = ()
    headline: str = ""
    answer: Sequence[str] = ()
    warnings: Sequence[str] = ()
    sections: Mapping[str, Sequence[Topic]] = field(default_factory=dict)

    def topics(self) -> Iterator[Topic]:
        return (topic for topics in self.sections.values() for topic in topics)


def with_content(sections: Mapping[str, Iterable[Topic]]) -> dict[str, list[Topic]]:
    kept = {name: [t for t in topics if t.figures or t.tables] for name, topics in sections.items()}
    return {name: topics for name, topics in kept.items() if topics}


def percent(value: float | None) -> str:
    return UNDEFINED if value is None else f"{100 * value:.1f}"


def with_interval(estimate: Mapping[str, Any] | None, sign: str = "") -> str:
    if estimate is None:
        return UNDEFINED
    interval = "" if estimate["interval"] is None else f" ± {percent(estimate['interval'])}"
    return f"{100 * estimate['mean']:{sign}.1f}{interval}"


def amount(value: float | None, decimals: int = 0) -> str:
    return UNDEFINED if value is None else f"{value:,.{decimals}f}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def metric_name(metric: str) -> str:
    return "AUROC" if metric == "auroc" else metric.replace("-", " ")
