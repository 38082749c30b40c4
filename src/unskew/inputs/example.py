"""What is known of one example besides its values."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.inputs.stacks import Stack

Indices = NDArray[np.int64]


class Levels(NamedTuple):
    """A range of values: either those that an image holds, or those from black to white."""

    kind: str
    """One of "16-bit", "integer" (any other width) and "float"."""
    low: float
    high: float

    def excess(self, extent: "Levels") -> float:
        """How far an image's values pass this scale, as a share of it."""
        return max(0, self.low - extent.low, extent.high - self.high) / (self.high - self.low)


class ExampleInfo(NamedTuple):
    """What an example was before it was resized."""

    digest: str = ""
    """Equal for byte-identical examples."""
    size: str = ""
    mode: str = ""
    problem: str = ""
    """Why it could not be read, if so."""
    picture: str = ""
    """Equal for images that show the same pixels, however they are stored."""
    misread: bool = False
    """Whether `plain_reading` gives another picture than the file holds."""
    is_dicom: bool = False
    patient: str = ""
    """A hash of a DICOM file's patient ID, if it has a real one."""
    extent: Levels | None = None
    """The values in an image that does not hold bytes."""
    scale: Levels | None = None
    """The values that were taken for black and white."""
    read_at: Callable[[Levels], tuple[NDArray[Any], "ExampleInfo"]] | None = None
    """Reads such an image again, at another scale."""
    columns: tuple[str, ...] = ()
    """The names of a vector's features, if it came from a table."""
    stack: Stack | None = None
    """Its pictures, where the stored one is only a preview."""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def stacks_in(infos: Sequence[ExampleInfo], rows: Iterable[int]) -> NDArray[Any] | None:
    has_stacks = any(info.stack for info in infos)
    return np.fromiter((infos[row].stack for row in rows), object) if has_stacks else None
