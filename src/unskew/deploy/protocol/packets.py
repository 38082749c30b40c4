"""The body of each packet.

    hello -> Description       once, to learn the input shape and the classes
    join  -> Joined            at each start of the coordinator, with the initial weights
    work  -> Answer            one request of the round loop
    close -> nothing           the run is over

A site may answer any of them with an objection instead.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StrictInt, model_validator

from unskew.data.scaling import Sums
from unskew.deploy.protocol.wire import Schema
from unskew.inputs.spec import Feature

MOST_EXAMPLES = 100_000_000

Count = Annotated[StrictInt, Field(ge=0, le=MOST_EXAMPLES)]
Score = Annotated[float, Field(ge=0, le=1.000001)] | None
R2 = Annotated[float, Field(ge=-1e30, le=1.000001)] | None
Loss = Annotated[float, Field(ge=-1e30, le=1e30)]
Interval = Annotated[list[Loss], Field(min_length=2, max_length=2)] | None
Label = Annotated[str, Field(min_length=1, max_length=500)]


class Terms(Schema):
    """What the coordinator and a site must have in common."""

    site: str
    version: str
    code: str
    """A hash of the code that decides a result."""
    settings: dict[str, Any]


class Hello(Terms):
    run: str
    keys: str | None = None
    """Under a secure sum, the fingerprint of the members' keys."""


class MaskingKey(Schema):
    """The public half of the key that a site made for its masks, signed with its other key."""

    public: Label
    signature: Label


class Description(Schema):
    kind: Label = ""
    """The name of the kind of input. A packet that lacks it is refused for its terms."""
    code: Label | None = None
    """A hash of the code that reads it."""
    shape: Annotated[tuple[Count, ...], Field(min_length=1, max_length=5)]
    classes: tuple[Label, ...]
    has_rare_classes: bool | None = None
    """Whether the site has others, of too few patients to be named."""
    columns: tuple[Label, ...] = ()
    """The names of a vector's features."""
    sums: Sums | None = None
    """From a site with a table of raw cells, or with a regression's values."""

    unit: Literal["example", "group"] | None = None
    """What differential privacy protects at the site."""
    masking_key: MaskingKey | None = None

    @property
    def is_table(self) -> bool:
        return bool(self.sums and (self.sums.numbers or self.sums.categories))

    @model_validator(mode="after")
    def _sums_fit(self) -> Self:
        if sums := self.sums:
            spreads = [*sums.numbers.values(), sums.target]
            counts = [s.examples for s in spreads] + [
                sum(c.values()) for c in sums.categories.values()
            ]
            rest = [s.squares for s in spreads] + [
                n for c in sums.categories.values() for n in c.values()
            ]
            values = [*(s.mean for s in spreads), *(v for b in sums.blocks.values() for v in b)]
            is_huge = max(map(abs, values)) > 1e38 or max(rest) > 1e100
            if min(counts + rest) < 0 or not max(counts) <= sums.rows <= MOST_EXAMPLES or is_huge:
                raise ValueError("the sums do not fit the number of rows")
        return self


class Join(Schema):
    run: str
    terms: Terms
    data: Description
    sites: tuple[str, ...]
    table: tuple[Feature, ...] = ()
    beside: tuple[Feature, ...] = ()
    target: tuple[float, Annotated[float, Field(gt=0)]] | None = None
    trunk: str | None = None
    """The hash of a published trunk that the site loads for itself."""
    masking_keys: dict[str, MaskingKey] = Field({})


class Joined(Schema):
    examples: Annotated[Count, Field(ge=1)]


class Work(Schema):
    run: str
    task: Label
    """The name of the stage. Stored answers are filed under a hash that includes this key."""
    round: Count
    version: Count
    keep: tuple[Count, ...]
    validates: bool
    candidate: StrictInt


class Validation(Schema):
    count: Annotated[Count, Field(ge=1)]
    metric: list[R2]
    loss: list[Loss]


class Scores(Schema):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Loss | None] = Field(init=False)
    """A task's own metrics."""

    accuracy: Score
    balanced_accuracy: Score
    macro_f1: Score
    auroc: Score
    calibration_error: Score
    average_precision: Score = None
    r2: R2 = None
    rmse: Annotated[float, Field(ge=0)] | None = None

    @property
    def metrics(self) -> set[str]:
        return self.model_fields_set & Scores.model_fields.keys() | {*self.__pydantic_extra__}


class Estimate(Schema):
    by: Literal["cross-validation", "test"]
    examples: Count
    groups: Count
    score: R2
    interval: Interval
    constant: R2
    alone: R2
    gain_interval: Interval


class Test(Scores):
    estimate: Estimate | None = None
    confusion: list[list[Count]] | None
    train: Count
    validation: Count
    test: Count
    shared: Scores | None


class Values(Schema):
    """Every number that a site reports."""

    losses: Annotated[dict[Label, Loss], Field(max_length=100)] | None = None
    steps: Annotated[StrictInt, Field(ge=0, le=10**12)] | None = None
    validation: Validation | None = None
    test: Test | None = None

    def given(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in self.model_dump(exclude_unset=True).items()
            if value is not None
        }


class Answer(Schema):
    run: str
    task: str
    round: Count
    examples: Count
    version: Count
    values: Values
    keys: str | None = None
    """Of a masked reply, the fingerprint of the keys that the masks were made with."""


class Close(Schema):
    run: str
    history: list[dict[str, Any]]
    facts: dict[str, Any]
    choice: dict[str, StrictInt]
    """What validation chose for this site; empty if the run ended without it."""
