"""All that passes between a regression's coordinator and its sites, besides the sums."""

from typing import Annotated, Protocol

from pydantic import BaseModel, ConfigDict, Field

from unskew.biostatistics.curves import MOST_INTERVALS
from unskew.biostatistics.options import FamilyName
from unskew.metrics import Array

Count = Annotated[int, Field(ge=0, le=10**10)]
Estimates = dict[str, tuple[float, Annotated[float, Field(gt=0)]]]
"""By column, a coefficient and its standard error."""
Sums = dict[str, Array]


class _Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)


class Outline(_Message):
    """One variable at one site."""

    is_text: bool
    levels: dict[str, Count] | None = None
    """Of categories, or of a number with at most two values: the patients, up to the floor."""
    has_unnamed: bool = False
    blocks: list[float] = []
    """Of other numbers, the means of bands from low to high."""


class Description(_Message):
    """A site's first message."""

    floor: Annotated[int, Field(ge=1)]
    rows: Count
    patients: Count
    lost: Count | None
    """The rows that had a gap. None for fewer than the floor."""
    variables: dict[str, Outline]
    varied: dict[str, Count]
    """By column, the patients who differ from the rest in it, up to the floor."""
    thin: list[str] = []
    """The variables of the columns in which fewer do."""
    estimates: Estimates = {}
    """Under its own coding, and rough, for the fit to start from."""


class Plan(_Message):
    """What the sites must do alike."""

    family: FamilyName
    event: str | None
    """The outcome's value whose odds are modelled."""
    levels: dict[str, list[str]]
    knots: dict[str, list[float]]
    is_robust: bool
    varied: dict[str, Count]
    """By column, how many patients are known to differ in it at all the sites together."""
    counted: dict[str, list[str]]
    """The levels of each variable that Table 1 counts."""
    hidden: dict[str, dict[str, list[str]]]
    """By variable and by site, the levels that Table 1 hides. The whole study is the site ''."""
    withheld: dict[str, list[str]] = {}
    """By site, the variables of which it gives no estimate of its own."""
    times: Annotated[list[float], Field(max_length=MOST_INTERVALS)]
    """At which the survival curves are given."""


class Question(_Message):
    plan: Plan
    point: list[float]
    precision: list[float] | None = None
    """Only in the first: how sure `point` is. Each site then answers near its own best fit."""


class Details(_Message):
    """What a site says of itself in its first answer."""

    estimates: Estimates
    means: dict[str, tuple[float, float]]
    """With the standard deviation."""
    counts: dict[str, dict[str, Count]]
    curve: list[tuple[float, float, float, float]]
    """A time, the share without an event by then, and the ends of its interval."""


class Sites(Protocol):
    def describe(self) -> dict[str, Description]: ...

    def ask(self, question: Question) -> tuple[Sums, dict[str, Details]]:
        """The total of the sites' sums, and to the first question their details."""
