"""What passes between the server and a site: named tensors and JSON values, nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from unskew.tensors import Tensors, prefixed

POOL = "\0pooled"
"""The site that holds everybody's data, under a name that no source can give."""

# The stages that are not a method's exchange. Their replies hold scores and no tensor.
VALIDATE, PERSONALISE, FINISH = "validate", "personalise", "finish"

SHARED = "shared/"
"""The section in which the final request carries the shared model, beside the site's weights."""

LOSS_WEIGHT = 0.05
"""The metric moves in coarse steps on a small set, so the loss breaks near ties."""


@dataclass(frozen=True)
class Request:
    client: str
    stage: str
    """The name of an exchange, or one of the three above."""
    round: int = 0
    version: int = 0
    """The snapshot of private state to start from. Past `round` it is a whole personal model."""
    keep: tuple[int, ...] = ()
    """The snapshots that the server may still name; the site drops the others."""
    validate: bool = False
    """Before training, validate the model of the round before, so a round is one exchange."""
    candidate: int = 0
    """For the final test: the variant that validation chose."""
    tensors: Tensors = field(default_factory=dict)

    @property
    def validates(self) -> bool:
        return self.validate or self.stage in (VALIDATE, PERSONALISE)

    def final(self, personal_rounds: int, candidate: int, shared: Tensors) -> Self:
        """The test that follows this request to personalise, of the model that was chosen."""
        version = self.round + personal_rounds if personal_rounds else self.version
        tensors = self.tensors | prefixed(shared, SHARED)
        return replace(self, stage=FINISH, version=version, candidate=candidate, tensors=tensors)


@dataclass(frozen=True)
class Reply:
    client: str
    examples: int
    """The size of the site's training set."""
    version: int = 0
    """The snapshot that now holds the site's private state."""
    values: dict[str, Any] = field(default_factory=dict)
    tensors: Tensors = field(default_factory=dict)


def merits(validation: Mapping[str, Any]) -> NDArray[np.float64]:
    """How good each candidate is, by a reply's `metric` and `loss`."""
    metric = np.array([value or 0.0 for value in validation["metric"]])
    return np.asarray(metric - LOSS_WEIGHT * np.array(validation["loss"]))


class Executor(Protocol):
    def exchange(self, requests: Sequence[Request]) -> list[Reply]:
        """Replies in any order. Over a network, some sites' may be missing."""
