"""What every source becomes: named clients, each with train, validation and test examples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from unskew.inputs.images.scales import Levels

Indices = NDArray[np.int64]
SPLITS = ("train", "validation", "test")


class Feature(NamedTuple):
    """One input of a model of tables: a column's number, one of its categories, or its gaps."""

    column: str
    is_text: bool
    level: str
    marks_gap: bool
    centre: float
    deviation: float
    optional: bool
    """Whether some client trained without the column."""

    @property
    def name(self) -> str:
        return self.column + (f"={self.level}" if self.level else " is missing" * self.marks_gap)


@dataclass(frozen=True)
class InputSpec:
    """The form of one example, and how an image file is brought to it."""

    shape: tuple[int, ...]
    """(height, width, 3) for images, which are uint8; (features,) for vectors, float32."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    edition: int = 2
    """The rules by which pixels are read."""
    scales: tuple[tuple[str, Levels], ...] = ()
    """What was black and white at each client whose images are not bytes."""
    columns: tuple[str, ...] = ()
    """The names of a vector's features, if they came from a table."""
    window: tuple[float, float] | None = None
    """The centre and the width that grey DICOM images are shown at, in place of their own."""
    task: str = "classification"
    table: tuple[Feature, ...] = ()
    """How a table's raw cells become the features."""
    target: tuple[float, float] | None = None
    """The mean and the deviation of a regression's values. Networks learn them standardised."""

    @classmethod
    def in_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        """The spec that a run's run.json records. Format 1 has only the first two fields."""
        stored = manifest["input"]
        return cls(
            tuple(stored["shape"]),
            stored["interpolation"],
            stored.get("edition", 1),
            tuple((client, Levels(*scale)) for client, scale in stored.get("scales", ())),
            tuple(stored.get("columns", ())),
            stored.get("window") and tuple(stored["window"]),
            stored.get("task", "classification"),
            tuple(Feature(*feature) for feature in stored.get("table", ())),
            stored.get("target") and tuple(stored["target"]),
        )

    def of_client(self, client: str | None) -> Self:
        """With only that client's scales, if it has any."""
        own = tuple(entry for entry in self.scales if entry[0] == client)
        return replace(self, scales=own or self.scales)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def table_columns(self) -> list[str]:
        return list(dict.fromkeys(feature.column for feature in self.table))


class Store(Protocol):
    """Rows of inputs: an array in memory, a mapped file, or images decoded on demand."""

    def __getitem__(self, rows: Indices, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Examples:
    """Some rows of a store, with their labels."""

    store: Store
    rows: Indices
    labels: Indices
    """Indices into the federation's classes. They are all 0 where there are `targets`."""
    names: NDArray[Any]
    """What a user calls each example: a path within the source, or a position in an array."""
    attributes: Indices | None = None
    """Each example's value of the skewed attribute, where a benchmark knows it."""
    identities: NDArray[Any] | None = None
    """Per example, a tuple of keys. Examples that share one are copies, or of one group."""
    targets: NDArray[Any] | None = None
    """Per example, a regression's value, or 1 for each of its several labels."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def truth(self) -> NDArray[Any]:
        return self.labels if self.targets is None else self.targets

    def inputs(self, index: Indices | slice = slice(None)) -> NDArray[Any]:
        return self.store[self.rows[index]]

    def standardised(self, target: tuple[float, float] | None) -> Self:
        """With a regression's values as networks learn them."""
        if target is None or self.targets is None:
            return self
        return replace(self, targets=(self.targets - target[0]) / target[1])

    def take(self, index: Indices | slice) -> Self:
        return replace(
            self,
            rows=self.rows[index],
            labels=self.labels[index],
            names=self.names[index],
            attributes=None if self.attributes is None else self.attributes[index],
            identities=None if self.identities is None else self.identities[index],
            targets=None if self.targets is None else self.targets[index],
        )


@dataclass(frozen=True)
class Client:
    """One site's data. Only `train` is sure to hold an example."""

    train: Examples
    validation: Examples
    test: Examples

    def splits(self) -> dict[str, Examples]:
        return {split: getattr(self, split) for split in SPLITS}


@dataclass(frozen=True)
class Federation:
    """Clients in name order, over one list of classes."""

    clients: Mapping[str, Client]
    classes: tuple[str, ...]
    spec: InputSpec
    fingerprint: str
    """A hash of inputs, labels and splits, which does not depend on where the files lie."""
    benchmark: str | None = None
    """The name of the public benchmark; None for a user's own data."""
    attribute: str | None = None
    """What `Examples.attributes` holds, such as "background colour"."""
    skipped: tuple[str, ...] = ()
    """Unreadable files that were left out."""
    split_at_random: frozenset[str] = frozenset()
    """The clients whose splits are ours, so that any of their examples may be scored."""
