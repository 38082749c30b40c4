"""The form of a run's inputs, which every later input is brought to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from unskew.inputs.example import Levels
from unskew.inputs.input import INPUTS, Input
from unskew.tasks import TASKS


class Feature(NamedTuple):
    """One input of a model of tables: a column's number, one of its categories, or its gaps."""

    column: str
    is_text: bool
    level: str
    marks_gap: bool
    centre: float
    deviation: float
    optional: bool
    """Whether some site trained without the column."""
    quantiles: tuple[float, ...] = ()
    """Of a number, at the shares in ranks.py. Without them it is only standardised."""
    is_ranked: bool = False

    @property
    def is_number(self) -> bool:
        return not (self.is_text or self.marks_gap)

    @property
    def name(self) -> str:
        return self.column + (f"={self.level}" if self.level else " is missing" * self.marks_gap)


@dataclass(frozen=True)
class InputSpec:
    shape: tuple[int, ...]
    """Of one stored example: (height, width, 3) for images, and (features,) for vectors."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    kind: str = "vectors"
    """The name of its `Input`."""
    scales: tuple[tuple[str, Levels], ...] = ()
    """What was black and white at each site whose images are not bytes."""
    columns: tuple[str, ...] = ()
    """The names of a vector's features, if they came from a table."""
    window: tuple[float, float] | None = None
    """The centre and the width that grey DICOM images are shown at, in place of their own."""
    task: str = "classification"
    table: tuple[Feature, ...] = ()
    """How a table's raw cells become the features."""
    target: tuple[float, float] | None = None
    """The mean and the deviation of a regression's values. Networks learn them standardised."""
    plain_reading: bool = False
    """The model learned from pixels just as Pillow gives them, and from columns by position."""

    dictionary: str | None = None
    """Of a table, as the setting has it."""
    is_declared: bool = False
    """Whether `table` and `target` come from that alone."""
    per_group: bool = False
    """Whether a group's inputs give one answer."""
    beside: tuple[Feature, ...] = ()
    """As `table`, of the columns that join the features of an image or a text."""

    @property
    def has_masks(self) -> bool:
        return TASKS[self.task].has_masks

    @property
    def is_pooled(self) -> bool:
        """Whether an answer rests on the mean of several inputs' features."""
        return self.per_group or (self.input.has_slices and not self.has_masks)

    @property
    def of_columns(self) -> "InputSpec":
        """That of a table of the columns `beside`."""
        names = tuple(feature.name for feature in self.beside)
        table = replace(self, shape=(len(names),), kind="tables", columns=names, table=self.beside)
        return replace(table, beside=(), per_group=False, scales=())

    @property
    def needs_sums(self) -> bool:
        """Whether the sites must first agree on a scale."""
        return bool(self.table or self.target or self.beside) and not self.is_declared

    @classmethod
    def in_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        """The spec that a run's run.json records."""
        stored: dict[str, Any] = {
            key: tuple(v) if isinstance(v, list) else v for key, v in manifest["input"].items()
        }
        stored["scales"] = tuple((client, Levels(*scale)) for client, scale in stored["scales"])
        for key in ("table", "beside"):
            features = (Feature(*each) for each in stored.get(key, ()))
            stored[key] = tuple(f._replace(quantiles=tuple(f.quantiles)) for f in features)
        return cls(**stored)

    def of_client(self, client: str | None) -> Self:
        """With only that site's scales, if it has any."""
        own = tuple(entry for entry in self.scales if entry[0] == client)
        return replace(self, scales=own or self.scales)

    @property
    def input(self) -> Input:
        return INPUTS[self.kind]

    @property
    def network_shape(self) -> tuple[int, ...]:
        return self.input.network_shape(self.shape)

    @property
    def table_columns(self) -> list[str]:
        return list(dict.fromkeys(feature.column for feature in self.table))
