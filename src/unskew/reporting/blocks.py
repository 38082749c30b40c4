"""What a report is made of."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from matplotlib.axes import Axes

from unskew.reporting.wording import UNDEFINED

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
    strong: Collection[tuple[int, int]] = ()
    """The rows and columns of cells in bold."""
    rule_before: int | None = None
    """The row that begins a second part."""
    colours: Mapping[str, str] = field(default_factory=dict)
    """Of the names in the first column."""

    @property
    def span(self) -> int:
        """The number of figures, up to three, whose room it needs."""
        letters = sum(max(map(len, cells)) + 2 for cells in zip(*self.rows, strict=False))
        return 3 if letters > 82 else 2 if letters > 38 or len(self.columns) > 3 else 1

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
    anchor: str | None = None


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    detail: str = ""
    colour: str | None = None


@dataclass(frozen=True)
class Card:
    """One site at a glance."""

    title: str
    size: str
    score: str
    caption: str
    verdict: str = ""
    tone: str = "plain"
    groups: Mapping[str, Sequence[Fact]] = field(default_factory=dict)
    note: str = ""
    anchor: str | None = None
    """That of the topic with the site's details."""


@dataclass(frozen=True)
class Page:
    title: str
    facts: Sequence[str] = ()
    headline: str = ""
    answer: Sequence[str] = ()
    warnings: Sequence[str] = ()
    sections: Mapping[str, Sequence[Topic]] = field(default_factory=dict)
    cards: Sequence[Card] = ()
    notes: Sequence[str] = ()
    """For the foot of the page."""
    has_numbers: bool = True
    """Whether report.json lies beside it."""

    def topics(self) -> Iterator[Topic]:
        return (topic for topics in self.sections.values() for topic in topics)


def with_content(sections: Mapping[str, Iterable[Topic]]) -> dict[str, list[Topic]]:
    kept = {name: [t for t in topics if t.figures or t.tables] for name, topics in sections.items()}
    return {name: topics for name, topics in kept.items() if topics}
