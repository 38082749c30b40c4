"""What every source becomes: named sites, each with train, validation and test examples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from unskew.inputs import INPUTS, Input, InputSpec
from unskew.inputs.example import Indices
from unskew.inputs.stacks import Stored
from unskew.inputs.tables import Tables
from unskew.tasks import TASKS

SPLITS = ("train", "validation", "test")
PER_EXAMPLE = (
    *("labels", "names", "attributes", "identities"),
    *("targets", "subgroups", "stacks", "masks"),
)


class Store(Protocol):
    """Rows of inputs: an array in memory, a mapped file, or images decoded on demand."""

    def __getitem__(self, rows: Indices, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Examples:
    """Some rows of a store, with their labels."""

    input: Input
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
    subgroups: NDArray[Any] | None = None
    """Per example, a tuple of the columns that scores are broken down by, each with its cell."""
    stacks: NDArray[Any] | None = None
    """Per example, its `Stack`, where what is stored is only a preview of that."""
    masks: NDArray[Any] | None = None
    """Per example, its `Mask`."""
    columns: Stored | None = None
    """The cells beside each image or text."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def truth(self) -> NDArray[Any]:
        return self.labels if self.targets is None else self.targets

    def inputs(self, index: Indices | slice = slice(None)) -> NDArray[Any]:
        values = self.store[self.rows[index]]
        if self.columns and self.input.is_features:
            return np.hstack([values, self.tabular.inputs(index)])
        return values

    @property
    def tabular(self) -> Self:
        """With any `columns` in place of the inputs."""
        if not self.columns:
            return self
        store, rows = self.columns.store, self.columns.rows
        return replace(self, input=INPUTS[Tables.name], store=store, rows=rows, columns=None)

    def learned(self, spec: InputSpec) -> Self:
        """One site's examples, with their targets as models learn them."""
        if self.targets is None:
            return self
        mean, deviation = spec.target or (0, 1)
        targets = (self.targets - mean) / deviation if spec.target else self.targets
        return replace(self, targets=TASKS[spec.task].learned(targets))

    def take(self, index: Indices | slice) -> Self:
        fields = {field: getattr(self, field) for field in ("rows", *PER_EXAMPLE)}
        taken: dict[str, Any] = {k: each[index] for k, each in fields.items() if each is not None}
        columns = self.columns and Stored(self.columns.store, self.columns.rows[index])
        return replace(self, columns=columns, **taken)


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
    """Sites in name order, over one list of classes."""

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
    """The sites whose splits are ours, so that any of their examples may be scored."""
