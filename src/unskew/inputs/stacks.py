"""An example's pictures, where one stored picture does not do: slices, views, or finer detail."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from unskew.metrics import Array

if TYPE_CHECKING:
    from unskew.inputs.spec import InputSpec


class Stack:
    """They are read when they are asked for, at the side that the sites have agreed on by then."""

    @property
    def count(self) -> int:
        return 1

    def pictures(self, spec: "InputSpec", places: Array) -> Array:
        raise NotImplementedError


class Source(Stack):
    """A file, on whose own grid masks are read and written."""

    path: str
    mask_suffix: ClassVar[str]
    unit: ClassVar[str]
    """Of the size of what is outlined."""

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of a picture."""
        raise NotImplementedError

    @property
    def spacing(self) -> tuple[float, ...]:
        """Between pictures, rows and columns."""
        return 1.0, 1.0, 1.0

    def read_mask(self, path: str) -> Array:
        """Its values, as (picture, row, column). It refuses one that lies on another grid."""
        raise NotImplementedError

    def mask_file(self, numbers: Array, classes: Sequence[str]) -> bytes:
        """From 0 for the background and the classes' numbers from 1."""
        raise NotImplementedError

    def as_stored(self, numbers: Array) -> Array:
        """With the axes of the file."""
        return np.asarray(numbers[0])


@dataclass(frozen=True, eq=False)
class Stored(Stack):
    store: Any
    rows: Array

    @property
    def count(self) -> int:
        return len(self.rows)

    def pictures(self, spec: "InputSpec", places: Array) -> Array:
        return np.asarray(self.store[self.rows[places]])


@dataclass(frozen=True, eq=False)
class Several(Stack):
    """Those of a group's examples, one after the other."""

    members: Sequence[Stack]

    @property
    def count(self) -> int:
        return sum(each.count for each in self.members)

    def pictures(self, spec: "InputSpec", places: Array) -> Array:
        starts = np.cumsum([0, *(each.count for each in self.members)])
        owners = starts.searchsorted(places, "right") - 1
        parts = ((self.members[k], places[owners == k] - starts[k]) for k in np.unique(owners))
        return np.concatenate([stack.pictures(spec, own) for stack, own in parts])


def spread(places: Array, most: int) -> Array:
    """At most so many of them, at even steps."""
    return (
        places[((np.arange(most) + 0.5) * len(places) // most).astype(int)]
        if len(places) > most
        else places
    )
